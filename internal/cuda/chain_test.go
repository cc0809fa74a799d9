package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// layer is a product with adapters on some parts of its columns, and a function of its result.
type layer struct {
	rows, depth int
	varies      bool
	backward    bool  // the weights are not transposed
	parts       []int // of the columns
	rank        int
	then        string
}

func (l layer) String() string {
	return fmt.Sprintf("%dx%dx%v_rank%d_%s", l.rows, l.depth, l.parts, l.rank, l.then)
}

func (l layer) build(s *sketch) {
	rows := func(cols int) ir.Val { return s.rows(ir.BFloat16, l.rows, cols, l.varies) }
	linear := func(x ir.Val, cols int) ir.Val {
		if depth := x.Type().Dim(1); l.backward {
			return s.MatMul(x, s.input(ir.BFloat16, depth, cols), false, ir.BFloat16)
		}
		return s.MatMul(x, s.input(ir.BFloat16, cols, x.Type().Dim(1)), true, ir.BFloat16)
	}
	cols := 0
	for _, part := range l.parts {
		cols += part
	}
	y := linear(rows(l.depth), cols)
	if l.rank > 0 {
		lows, changes := rows(l.rank*len(l.parts)), []ir.Val{}
		for i, part := range l.parts {
			changes = append(changes, linear(s.Slice(lows, 1, i*l.rank, (i+1)*l.rank), part))
		}
		y = s.Add(y, s.With(ir.Concat, ir.Attrs{Axis: 1}, changes...))
	}
	halves := func(x ir.Val) (ir.Val, ir.Val) {
		n := x.Type().Dim(1)
		return s.Slice(x, 1, 0, n/2), s.Slice(x, 1, n/2, n)
	}
	switch l.then {
	case "gate":
		gate, value := halves(y)
		s.output(y, s.Mul(s.Do(ir.SiLU, gate), value))
	case "gate_grad":
		saved := rows(2 * cols)
		gate, value := halves(saved)
		open := s.Do(ir.SiLU, gate)
		s.output(s.With(ir.Concat, ir.Attrs{Axis: 1}, s.Do(ir.SiLUGrad, gate, s.Mul(y, value)), s.Mul(y, open)), s.Mul(open, value))
	case "bias":
		bias := s.input(ir.BFloat16, cols)
		s.output(s.Do(ir.GELU, s.Add(y, s.Spread(bias, y))))
	case "plain_bias":
		s.output(s.Add(y, s.Spread(s.input(ir.BFloat16, cols), y)))
	case "flat":
		s.output(s.Do(ir.Max, y, s.Like(y, 0)))
	default:
		s.output(y)
	}
}

// compile moves the results into the arena, where they are within a step. Outputs then has their offsets.
func (l layer) compile(t testing.TB) (*sketch, *passes.Result) {
	s, result := workload{l.String(), l.build}.compile(t)
	p := result.Plan
	places := map[int]int64{}
	for i, base := range result.Outputs {
		places[base] = int64(roundUp(int(p.ArenaBytes), plan.Alignment))
		p.ArenaBytes = places[base] + s.graph.Outputs[i].Value.Of.Bytes()
		result.Outputs[i] = int(places[base])
	}
	for _, step := range p.Steps {
		for i, a := range step.Args {
			if by, moves := places[a.Base]; moves {
				step.Args[i] = plan.Arg{Offset: a.Offset + by, Low: a.Low + by, High: a.High + by, Written: a.Written}
			}
		}
	}
	return s, result
}

// newRun has NaN in the arena, and in the inputs past the live rows.
func (l layer) newRun(t testing.TB, d *testGPU, s *sketch, p *plan.Plan, live int) *device.Run {
	run := &device.Run{Bases: make([]device.Ptr, p.Bases), Counts: []int{live}}
	run.Bases[plan.ArenaBase] = noise(t, d, ir.BFloat16, int(p.ArenaBytes/2), math.NaN(), math.NaN())
	for i, input := range s.inputs {
		of := input.Type()
		at := noise(t, d, of.DType, of.Elements(), -0.3, 0.3)
		if dead := int64(2 * (l.rows - live) * of.Dim(-1)); of.Varies() && dead > 0 {
			must(t, d.Copy(at+device.Ptr(of.Bytes()-dead), noise(t, d, ir.BFloat16, int(dead/2), math.NaN(), math.NaN()), dead))
		}
		run.Bases[plan.FirstInputBase+i] = at
	}
	return run
}

var chainedLayers = []layer{
	{rows: 8200, depth: 1024, varies: true, parts: []int{1920, 1920}, rank: 16, then: "gate"},
	{rows: 4100, depth: 1928, varies: true, backward: true, parts: []int{3080}, rank: 72, then: "gate_grad"},
	{rows: 8200, depth: 1024, varies: true, parts: []int{5200, 520, 72}, rank: 8},
	{rows: 5100, depth: 1928, parts: []int{3080}, then: "bias"},
	{rows: 3300, depth: 4104, varies: true, parts: []int{2048, 1024, 1000}, rank: 16},
	{rows: 4224, depth: 20000, varies: true, backward: true, parts: []int{2048}, rank: 8},
	{rows: 4400, depth: 4096, varies: true, backward: true, parts: []int{2048}, rank: 16, then: "gate_grad"},
	{rows: 4100, depth: 1024, backward: true, parts: []int{3072}, then: "flat"},
	{rows: 4100, depth: 264, parts: []int{1032}, then: "plain_bias"},
	{rows: 4100, depth: 264, varies: true, backward: true, parts: []int{1032}, then: "plain_bias"},
}

func TestAChainIsOneLaunchOnHopperAlone(t *testing.T) {
	for _, l := range chainedLayers {
		_, result := l.compile(t)
		for arch, want := range map[int]int{80: len(result.Plan.Steps), 90: 1} {
			steps, err := lowerPlan(result.Plan, emit.Arch(arch), false, nil)
			must(t, err)
			if got := len(slices.Concat(steps...)); got != want || len(steps) < 2 {
				t.Errorf("%v: %d steps take %d launches on sm_%d", l, len(steps), got, arch)
			}
		}
	}
}

func TestChainsEqualTheirSteps(t *testing.T) {
	for _, l := range chainedLayers {
		t.Run(l.String(), func(t *testing.T) {
			t.Parallel()
			d, apart := openGPU(t, false), openGPU(t, true)
			s, result := l.compile(t)
			programs, lives := []*program{d.load(t, result.Plan), apart.load(t, result.Plan)}, []int{l.rows}
			if l.varies {
				lives = append(lives, 2, l.rows/3, l.rows*3/4) // whose last waves are shared in different ways
			}
			for _, live := range lives {
				var arenas [2][]uint16
				for i, on := range []*testGPU{d, apart} {
					run := l.newRun(t, on, s, result.Plan, live)
					programs[i].runAll(t, run)
					arenas[i] = read[uint16](t, on, run.Bases[plan.ArenaBase], int(result.Plan.ArenaBytes/2))
				}
				for n, out := range s.graph.Outputs {
					of := func(i int) []uint16 { return arenas[i][result.Outputs[n]/2:][:out.Value.Of.Elements()] }
					expectAlike(t, fmt.Sprintf("result %d of %d rows", n, live), of(0), of(1), out.Value.Of.Dim(1))
				}
			}
		})
	}
}

// expectAlike allows bfloat16 numbers a few roundings, of their own size and of the usual one.
func expectAlike(t *testing.T, name string, got, want []uint16, cols int) {
	t.Helper()
	value := func(bits uint16) float64 { return float64(math.Float32frombits(uint32(bits) << 16)) }
	var squares, count float64
	for _, bits := range want {
		if x := value(bits); !math.IsNaN(x) {
			squares, count = squares+x*x, count+1
		}
	}
	usual, wrong := math.Sqrt(squares/count), 0
	for i := range want {
		g, w := value(got[i]), value(want[i])
		if got[i] != want[i] && !(math.Abs(g-w) <= (math.Abs(w)+usual)/32) {
			wrong++
			if wrong <= 3 {
				t.Errorf("%s: [%d, %d] is %g, want %g", name, i/cols, i%cols, g, w)
			}
		}
	}
	if wrong > 0 || !(usual > 0) {
		t.Errorf("%s: %d of %d numbers near %g are wrong", name, wrong, len(want), usual)
	}
}
