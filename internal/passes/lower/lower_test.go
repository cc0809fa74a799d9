package lower

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/sketch"
)

func lowered(t *testing.T, fusion Fusion, build func(s *sketch.Sketch) []ir.Val) *Result {
	t.Helper()
	result, err := Plan(sketch.Of(build), &Options{Target: cpu.Target(), Fusion: fusion, Effort: new(int)})
	if err == nil {
		err = result.Plan.Verify()
	}
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func expectSteps(t *testing.T, r *Result, want string) {
	t.Helper()
	var steps []string
	for i, nodes := range r.Nodes {
		if nodes == nil {
			steps = append(steps, r.Plan.Steps[i].Kernel.Name())
		} else {
			steps = append(steps, sketch.Ops(nodes))
		}
	}
	if got := strings.Join(steps, ", "); got != want {
		t.Errorf("the steps are %q, want %q", got, want)
	}
}

// aroundASum has a sum between two ops on the same elements.
func aroundASum(axis int) func(s *sketch.Sketch) []ir.Val {
	return func(s *sketch.Sketch) []ir.Val {
		x := s.Do(ir.Exp, s.Floats(8, 16))
		return []ir.Val{s.Div(x, s.Spread(s.Reduce(ir.Sum, x, axis, axis+1), x))}
	}
}

func TestFuse(t *testing.T) {
	expectSteps(t, lowered(t, Everywhere, aroundASum(1)), "exp sum div")
	expectSteps(t, lowered(t, Everywhere, aroundASum(0)), "exp sum, div")
	expectSteps(t, lowered(t, Never, aroundASum(1)), "exp, sum, div")
	// The sine and the last sum could share a kernel, but the cosine must run between them.
	expectSteps(t, lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
		x := s.Do(ir.Sin, s.Floats(8, 8))
		return []ir.Val{s.Add(x, s.Transpose(s.Do(ir.Cos, s.Transpose(x))))}
	}), "sin, cos, add")
	expectSteps(t, lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(8, 8)
		return []ir.Val{s.Do(ir.Sin, x), s.Do(ir.Cos, x), s.Do(ir.Exp, s.Times(x, x))}
	}), "sin cos, matmul, exp")
}

// Whatever is merged in a tangle of values that cannot all share a kernel, each step must find its operands computed.
func TestFusedStepsCanRunInOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		result := lowered(t, Everywhere, func(s *sketch.Sketch) (outputs []ir.Val) {
			values := []ir.Val{s.Floats(4, 4), s.Floats(4, 4)}
			for range 60 {
				x, y := values[random.IntN(len(values))], values[len(values)-1-random.IntN(2)]
				if random.IntN(4) == 0 {
					x = s.Transpose(x)
				}
				values = append(values, s.Add(x, y))
			}
			return values[len(values)-3:]
		})
		done := map[*ir.Node]bool{}
		for _, nodes := range result.Nodes {
			for _, n := range nodes {
				for _, v := range n.In {
					if v.Is(ir.Permute) {
						v = v.Node.In[0]
					}
					if !v.Is(ir.Input) && !done[v.Node] {
						t.Fatalf("%s runs before %s", n, v)
					}
				}
				done[n] = true
			}
		}
	}
}

func TestWaits(t *testing.T) {
	expectSteps(t, lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
		x := s.Floats(4, 4)
		first, second := s.Among(ir.AllReduce, ir.Activations, x), s.Among(ir.AllReduce, ir.Activations, x)
		return []ir.Val{s.Times(s.Times(s.Times(x, x), second), first)}
	}), "all_reduce, all_reduce, matmul, wait, matmul, matmul")
	expectSteps(t, lowered(t, Everywhere, func(s *sketch.Sketch) (outputs []ir.Val) {
		for range ScattersInFlight + 1 {
			outputs = append(outputs, s.Among(ir.ReduceScatter, ir.ReduceGrads, s.Floats(4)))
		}
		return outputs
	}), "reduce_scatter, reduce_scatter, wait, reduce_scatter, wait")
}

func TestAlias(t *testing.T) {
	const buffer = 4 * 64 * 64
	for name, test := range map[string]struct {
		steps string
		arena int64
		new   func(s *sketch.Sketch, x ir.Val) ir.Val
	}{
		"an update in place": {"sin", 0, func(s *sketch.Sketch, x ir.Val) ir.Val { return s.Do(ir.Sin, x) }},
		"an update that reads other places": {"sin, sin", buffer, func(s *sketch.Sketch, x ir.Val) ir.Val {
			return s.Do(ir.Sin, s.Transpose(x))
		}},
		"a result over its operand": {"matmul, sin, matmul", buffer, func(s *sketch.Sketch, x ir.Val) ir.Val {
			y := s.Do(ir.Sin, s.Times(x, x))
			return s.Times(y, y)
		}},
		"both halves of a result over both of its operand's": {"matmul, mul div add, matmul", buffer, func(s *sketch.Sketch, x ir.Val) ir.Val {
			y := s.Times(x, x)
			left, right := s.Slice(y, 1, 0, 32), s.Slice(y, 1, 32, 64)
			product := s.Mul(left, right)
			y = s.With(ir.Concat, ir.Attrs{Axis: 1}, s.Div(product, right), s.Add(product, left))
			return s.Times(y, y)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			result := lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
				x := s.Floats(64, 64)
				s.Update(x, test.new(s, x))
				return nil
			})
			expectSteps(t, result, test.steps)
			if result.Plan.ArenaBytes != test.arena || result.Outputs[0] != plan.FirstInputBase {
				t.Errorf("the arena has %d bytes, and the update ends in base %d", result.Plan.ArenaBytes, result.Outputs[0])
			}
		})
	}
}

func TestArenaTakesTheLowestGap(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, steps := range []int{1, 2, 17, 300} {
		use := newOccupancy(steps)
		var placed []buffer
		for range 200 {
			b := buffer{bytes: 1 + random.Int64N(20), first: random.IntN(steps)}
			b.busy = b.first + random.IntN(1+random.IntN(steps-b.first))
			for moved := true; moved; {
				moved = false
				for _, o := range placed {
					if o.first <= b.busy && b.first <= o.busy && o.offset < b.offset+b.bytes && b.offset < o.offset+o.bytes {
						b.offset, moved = o.offset+o.bytes, true
					}
				}
			}
			if got := use.take(b.first, b.busy, b.bytes, new(int)); got != b.offset {
				t.Fatalf("%+v was put at %d", b, got)
			}
			placed = append(placed, b)
		}
	}
}

func TestProductsOfARecurrenceSharePanels(t *testing.T) {
	for positions, want := range map[int]int{7: 0, 8: 8} {
		r := lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
			x, w := s.Floats(6, 70), s.Floats(70, 70)
			for range positions {
				x = s.MatMul(x, w, true, ir.Float32)
			}
			return []ir.Val{x}
		})
		got := 0
		for _, step := range r.Plan.Steps {
			if k, ok := step.Kernel.(*plan.MatMul); ok && k.InPanels {
				got++
			}
		}
		if got != want {
			t.Errorf("of %d products, %d read panels", positions, got)
		}
	}
}

func TestTheGradientOfATableWaitsForItsUse(t *testing.T) {
	expectSteps(t, lowered(t, Everywhere, func(s *sketch.Sketch) []ir.Val {
		table := func(rows int) ir.Val {
			terms := s.Floats(2, 4)
			return s.Do(ir.ScatterAdd, s.With(ir.Cast, ir.Attrs{DType: ir.Float32}, s.Full(ir.Float32, ir.Dims(rows, 4), 0)), s.Spread(s.Input(ir.Int32, 2, 1), terms), terms)
		}
		first, second := table(5), table(6)
		return []ir.Val{s.Do(ir.Sin, first), s.Do(ir.Cos, second)}
	}), "cast, scatter_add, sin, cast, scatter_add, cos")
}
