package dist_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/quantize"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

const codedWidth = 32

// coded has rows of one half so much greater than those of the other, that the codes show whether a scale is that of both.
type coded struct {
	Up, Down, Odd *nn.Linear
	Experts       *nn.Experts
}

func uneven(rows, width int) []float32 {
	values := make([]float32, rows*width)
	for i := range values {
		values[i] = float32(math.Sin(float64(i * i)))
		if i%width < width/2 {
			values[i] *= 0x1p15
		}
	}
	return values
}

func newCoded(t *testing.T, s *sherd.Session, opts nn.FP8Options) *coded {
	weight := func(shape ...int) *sherd.Param {
		whole := ir.Dims(shape...)
		values := uneven(whole.Elements()/whole.Dim(-1), whole.Dim(-1))
		for i := range values[:len(values)/2] {
			values[i] *= 0x1p-15
		}
		return sherd.NewParam(s, sherd.Values(values), shape...)
	}
	layer := func(in, out int) *nn.Linear { return &nn.Linear{Weight: weight(out, in)} }
	m := &coded{layer(codedWidth, 2*codedWidth), layer(2*codedWidth, codedWidth), layer(codedWidth, 3),
		&nn.Experts{Up: weight(5, 2*codedWidth, codedWidth), Down: weight(5, codedWidth, 2*codedWidth), Activation: (*sherd.Tensor).Neg}}
	testkit.Must(t, nn.UseFP8(m, opts))
	return m
}

func (m *coded) Forward(x *sherd.Tensor) *sherd.Tensor {
	s := x.Session()
	routing := nn.Routing{Experts: sherd.From(s, []int32{4, 0, 2, 4, 0}, 5, 1), Weights: sherd.Ones(s, sherd.Float32, 5, 1)}
	return nn.Call(m.Odd, sherd.Concat(0, nn.Call(m.Down, nn.Call(m.Up, x)), m.Experts.Forward(x, routing)))
}

// pass returns the results of a training pass and an evaluation, and the gradients.
func (m *coded) pass(s *sherd.Session, f *sherd.Compiled) history {
	h := history{}
	results := must(f.RunAll(func() []*sherd.Tensor {
		x := sherd.From(s, uneven(5, codedWidth), 5, codedWidth).RequireGrad()
		y := nn.Call(m, x)
		y.Sum().Backward()
		results := []*sherd.Tensor{y.Detach(), x.Grad()}
		for _, p := range []*sherd.Param{m.Up.Weight, m.Down.Weight, m.Experts.Up, m.Experts.Down} {
			results = append(results, dist.Whole(p, p.Grad()))
		}
		s.NoGrad(func() { results = append(results, nn.Call(m, x)) })
		return results
	}))
	for i, name := range []string{"y", "dx", "up", "down", "experts up", "experts down", "evaluated"} {
		h[name] = results[i].Floats()
	}
	return h
}

func allowNarrowFP8(t *testing.T) {
	usual := quantize.NarrowestFP8
	quantize.NarrowestFP8 = codedWidth
	t.Cleanup(func() { quantize.NarrowestFP8 = usual })
}

func TestWeightsAreGatheredInFP8(t *testing.T) {
	allowNarrowFP8(t)
	s := testkit.Open(t, sherd.Options{Device: "cpu"})
	want := newCoded(t, s, nn.FP8Options{}).pass(s, s.Compile())
	if near(want["y"], want["evaluated"], 1e-3) {
		t.Error("an evaluation gives what FP8 does")
	}
	resharding := func(name string, when dist.Reshard) strategy {
		return strategy{name: name, apply: dist.Shard, policy: dist.Policy{Reshard: when}}
	}
	for _, st := range []strategy{full, flat, resharding("always", dist.ReshardAlways), resharding("never", dist.ReshardNever)} {
		for _, backend := range []sherd.Builtin{sherd.Fused, sherd.Eager} {
			onRanks(t, 3, func(s *sherd.Session, world *dist.Group) {
				m, f := newCoded(t, s, nn.FP8Options{}), s.Compile(sherd.WithBackend(backend))
				st.spread(world, m)
				m.pass(s, f).compare(t, fmt.Sprint(st.name, backend), want, 1e-6)
				if backend == sherd.Eager {
					return
				}
				codes := 0
				for _, step := range bridge.Compiled(f).LastCall()[0].Plan.Plan.Steps {
					if k, is := step.Kernel.(*plan.Collective); is {
						for _, part := range k.Parts {
							if ir.IsFP8(part.DType) {
								codes++
							}
						}
					}
				}
				if want := map[string]int{full.name: 4, flat.name: 2, "always": 8, "never": 4}[st.name]; codes != want {
					t.Errorf("%s gathers %d tensors in FP8, want %d", st.name, codes, want)
				}
			})
		}
	}
}

func TestInvariantFP8HasTheSameScalesOnAMesh(t *testing.T) {
	allowNarrowFP8(t)
	s := testkit.Open(t, sherd.Options{Device: "cpu"})
	for _, opts := range []nn.FP8Options{{Invariant: true}, {}} {
		want := newCoded(t, s, opts).pass(s, s.Compile())
		for axis := range 2 {
			onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
				m := newCoded(t, s, opts)
				mesh := must(dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2}))
				check(mesh.Place(m, dist.Marks{
					m.Up.Weight: {dist.Sharded(axis)}, m.Down.Weight: {dist.Sharded(1 - axis)},
					m.Experts.Up: {dist.Sharded(1 + axis)}, m.Experts.Down: {dist.Sharded(2 - axis)},
				}))
				worst := map[bool]float64{} // by whether it is the experts'
				for name, values := range m.pass(s, s.Compile()) {
					for i, x := range values {
						ofExperts := strings.HasPrefix(name, "experts")
						worst[ofExperts] = max(worst[ofExperts], math.Abs(float64(x-want[name][i]))/(math.Abs(float64(want[name][i]))+1e-30))
					}
				}
				// An expert's gradient has one or two terms, so it shows where a sum in another order has cancelled.
				if worst[false] < 1e-4 != opts.Invariant || worst[true] < 1e-3 != opts.Invariant {
					t.Errorf("with %+v and cut along axis %d, an element is off by %v of itself", opts, axis, worst)
				}
			})
		}
	}
}
