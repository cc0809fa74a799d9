package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// narrowLayer is a shallow product and its activation. Going backward that reads a saved value, and the columns are added up.
type narrowLayer struct {
	rows, depth, cols        int
	backward, varies, isKept bool // isKept has a later product read the result too
}

var narrowLayers = []narrowLayer{
	{rows: 30000, depth: 256, cols: 256, isKept: true},
	{rows: 20011, depth: 96, cols: 384, backward: true},
	{rows: 9001, depth: 312, cols: 1000, backward: true, varies: true},
	{rows: 60000, depth: 8, cols: 40, varies: true},
	{rows: 18000, depth: 200, cols: 288, backward: true, isKept: true},
}

func (l narrowLayer) String() string { return fmt.Sprintf("%dx%d_to_%d", l.rows, l.depth, l.cols) }

func (l narrowLayer) build(s *sketch) {
	rows := func(cols int) ir.Val { return s.rows(ir.BFloat16, l.rows, cols, l.varies) }
	sides := []int{l.cols, l.depth}
	if l.backward {
		slices.Reverse(sides)
	}
	x := rows(l.depth)
	product := s.MatMul(x, s.input(ir.BFloat16, sides...), !l.backward, ir.BFloat16)
	if l.backward {
		s.output(s.MatMul(s.Transpose(x), x, false, ir.BFloat16)) // as a weight's gradient, it comes between the two
	}
	y := s.Scale(s.Float(product), 1/math.Sqrt(float64(l.depth)))
	y = s.Do(ir.Tanh, s.Add(y, s.Spread(s.input(ir.Float32, l.cols), y)))
	if l.backward {
		y = s.Mul(y, s.Float(rows(l.cols)))
		s.output(s.Cast(s.Reduce(ir.Sum, y, 0, 1), ir.BFloat16))
	}
	stored := s.Do(ir.Barrier, s.Cast(y, ir.BFloat16)) // in the arena, which no input can share
	s.output(s.With(ir.Concat, ir.Attrs{Axis: 1}, stored, stored))
	if l.isKept {
		s.output(s.MatMul(product, s.input(ir.BFloat16, 8, l.cols), true, ir.BFloat16))
	}
}

func TestShallowProductsTakeTheirLoopsOnHopperAlone(t *testing.T) {
	for i, l := range narrowLayers {
		_, result := workload{l.String(), l.build}.compile(t)
		for arch, want := range map[emit.Arch]int{80: 0, 90: 1} {
			steps, err := lowerPlan(result.Plan, arch, false, nil)
			must(t, err)
			isOther := func(a action) bool { return a.linked == nil || !isProduct(result.Plan.Steps[a.linked.first]) }
			if got := len(slices.DeleteFunc(slices.Concat(steps...), isOther)); got != want {
				t.Errorf("%v has %d linked kernels on sm_%d", l, got, arch)
			}
		}
		if i < testenv.Effort(0, 2) {
			openCompiler(t)
			must(t, CompilePlan(result.Plan, "sm_90"))
		}
	}
}

func TestShallowProductsEqualTheirSteps(t *testing.T) {
	for _, l := range narrowLayers {
		t.Run(l.String(), func(t *testing.T) {
			t.Parallel()
			lives := []int{l.rows, l.rows}
			if l.varies {
				lives = []int{l.rows, 1, l.rows / 3}
			}
			expectLinksChangeNothing(t, workload{l.String(), l.build}, lives)
		})
	}
}

// expectLinksChangeNothing compares a workload's bfloat16 outputs with those of a deterministic device, which runs each step alone.
func expectLinksChangeNothing(t *testing.T, w workload, lives []int) {
	s, result := w.compile(t)
	p := result.Plan
	var results [2][][]uint16
	for i, d := range []*testGPU{openGPU(t, false), openGPU(t, true)} {
		loaded, run := d.load(t, p), &device.Run{Bases: make([]device.Ptr, p.Bases)}
		nan := func(bytes int64) device.Ptr { return noise(t, d, ir.BFloat16, int(bytes/2), math.NaN(), math.NaN()) }
		written := map[int]int64{plan.ArenaBase: p.ArenaBytes}
		for n, out := range s.graph.Outputs {
			written[result.Outputs[n]] = out.Value.Of.Bytes()
		}
		for n, input := range s.inputs {
			run.Bases[plan.FirstInputBase+n] = noise(t, d, input.Type().DType, input.Type().Elements(), -1, 1-0.01*float64(n))
		}
		for _, live := range lives {
			run.Counts = nil
			for _, length := range result.Lengths {
				run.Counts = append(run.Counts, length.At(ir.Counts{{N: live}}))
			}
			for base, bytes := range written {
				if run.Bases[base] == 0 {
					run.Bases[base] = nan(bytes)
				}
				must(t, d.Copy(run.Bases[base], nan(bytes), bytes))
			}
			loaded.runAll(t, run)
			for n, out := range s.graph.Outputs {
				results[i] = append(results[i], read[uint16](t, d, run.Bases[result.Outputs[n]], out.Value.Of.Elements()))
			}
		}
		d.expectSilence(t)
	}
	for n, got := range results[0] {
		run, output := n/len(s.graph.Outputs), n%len(s.graph.Outputs)
		expectAlike(t, fmt.Sprintf("output %d of run %d, of %d rows", output, run, lives[run]), got, results[1][n], s.graph.Outputs[output].Value.Of.Dim(-1))
	}
}
