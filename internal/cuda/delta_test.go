package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// modelDelta is the delta rule and its gradient on the examples and heads of some attention. Argument i has base i+1.
type modelDelta struct{ modelAttention }

func (m modelDelta) typeOf(arg int) (dtype ir.DType, elements int) {
	tokens := m.batch * m.length
	switch arg {
	case plan.DeltaState, plan.DeltaFinal, plan.DeltaDState:
		return ir.Float32, 0
	case plan.DeltaStarts:
		return ir.Bool, tokens
	case plan.DeltaDecay, plan.DeltaBeta, plan.DeltaDDecay, plan.DeltaDBeta:
		return ir.Float32, tokens * m.heads
	}
	return ir.BFloat16, tokens * m.heads * m.size
}

func (m modelDelta) plan() *plan.Plan {
	l := plan.Heads{Batch: m.length * m.heads * m.size, Position: m.heads * m.size, Head: m.size}
	var steps []plan.Step
	for _, backward := range []bool{false, true} {
		step := plan.Step{Args: make([]plan.Arg, plan.DeltaArgs), Kernel: &plan.DeltaRule{
			Batch: m.batch, Positions: m.length, Heads: m.heads, KeyHeads: m.kvHeads, KeySize: m.size, ValueSize: m.size,
			DType: ir.BFloat16, HasStarts: true, Backward: backward, Q: l, K: l, V: l, Out: l,
		}}
		for arg := range step.Args {
			if dtype, elements := m.typeOf(arg); backward || arg < plan.DeltaDQ {
				step.Args[arg] = span(1+arg, 0, elements*dtype.Size(), arg >= plan.DeltaDQ || arg == plan.DeltaOut && !backward)
			}
		}
		steps = append(steps, step)
	}
	return planOf(1+plan.DeltaArgs, steps...)
}

func (m modelDelta) newRun(t testing.TB, d *testGPU) *device.Run {
	run := &device.Run{Bases: []device.Ptr{noise(t, d, ir.Float32, int(m.plan().ArenaBytes/4), math.NaN(), math.NaN())}}
	for arg := range plan.DeltaArgs {
		dtype, elements := m.typeOf(arg)
		low, high := -1/math.Sqrt(float64(m.size)), 1/math.Sqrt(float64(m.size))
		switch arg {
		case plan.DeltaDecay:
			low, high = -0.1, 0
		case plan.DeltaBeta:
			low, high = 0, 1
		}
		run.Bases = append(run.Bases, noise(t, d, dtype, elements+4, low, high))
	}
	starts := make([]byte, m.batch*m.length+1)
	for _, offset := range m.offsets {
		starts[offset] = 1
	}
	must(t, d.Write(run.Bases[1+plan.DeltaStarts], starts))
	return run
}

// The lists of examples and chunks have another order in each run, and the other examples hold NaN in the second.
func TestDeltaRuleRepeatsWhateverTheOtherExamplesHold(t *testing.T) {
	d, m := openGPU(t, false), modelDelta{packedAttention(40, 40, 100, 1000, 4, 2, 128)}
	p, first, end := d.load(t, m.plan()), int(m.offsets[10]), int(m.offsets[30])
	results := func(run *device.Run) (all []byte) {
		p.runAll(t, run)
		for _, arg := range []int{plan.DeltaOut, plan.DeltaDQ, plan.DeltaDK, plan.DeltaDV, plan.DeltaDDecay, plan.DeltaDBeta} {
			dtype, elements := m.typeOf(arg)
			row := elements / m.length * dtype.Size()
			all = append(all, read[byte](t, d, run.Bases[1+arg]+device.Ptr(first*row), (end-first)*row)...)
		}
		return all
	}
	want, run := results(m.newRun(t, d)), m.newRun(t, d)
	for arg := range plan.DeltaStarts {
		dtype, elements := m.typeOf(arg)
		row := elements / m.length * dtype.Size()
		must(t, d.Write(run.Bases[1+arg], slices.Repeat([]byte{0xff}, first*row)))
		must(t, d.Write(run.Bases[1+arg]+device.Ptr(end*row), slices.Repeat([]byte{0xff}, (m.length-end)*row)))
	}
	if !slices.Equal(results(run), want) {
		t.Error("the results differ")
	}
}

func BenchmarkDeltaRule(b *testing.B) {
	d := openGPU(b, false)
	for _, a := range []modelAttention{
		packedAttention(32, 32, 300, 2048, 16, 16, 128), causalAttention(2, 8192, 16, 16, 128), packedAttention(32, 32, 300, 2048, 32, 32, 64),
	} {
		p, run := d.load(b, modelDelta{a}.plan()), modelDelta{a}.newRun(b, d)
		for step, pass := range []string{"forward", "backward"} {
			b.Run(fmt.Sprintf("%v/%s", a, pass), func(b *testing.B) { timeSteps(b, d, p, run, step, step+1) })
		}
	}
}
