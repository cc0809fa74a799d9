package passes_test

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

// adapterStyles are ways in which people write a low-rank adapter's result.
var adapterStyles = map[string]func(x, a, b *sherd.Tensor) *sherd.Tensor{
	"scaled inside":  func(x, a, b *sherd.Tensor) *sherd.Tensor { return nn.Project(nn.Project(x, a).MulScalar(1.5), b) },
	"scaled outside": func(x, a, b *sherd.Tensor) *sherd.Tensor { return nn.Project(nn.Project(x, a), b).MulScalar(1.5) },
	"transposed": func(x, a, b *sherd.Tensor) *sherd.Tensor {
		return x.MatMul(a.Transpose(0, 1)).MatMul(b.Transpose(0, 1))
	},
}

func TestAnyAdapterIsFoldedAndSavesNoInput(t *testing.T) {
	const rows, width, rank, layers = 96, 64, 4, 3
	for name, adapter := range adapterStyles {
		var grads [2][]float32
		for i, backend := range []sherd.Backend{sherd.Eager, sherd.Fused} {
			s := testkit.Open(t, sherd.Options{})
			var trained []*sherd.Param
			var stack []func(*sherd.Tensor) *sherd.Tensor
			for range layers {
				base, a, b := nn.NewLinear(s, width, width), sherd.NewParam(s, sherd.Normal(0.2), rank, width), sherd.NewParam(s, sherd.Normal(0.2), width, rank)
				base.Weight.SetFrozen(true)
				base.Bias.SetFrozen(true)
				trained = append(trained, a, b)
				stack = append(stack, func(x *sherd.Tensor) *sherd.Tensor {
					return base.Forward(x).Add(adapter(x, a.Tensor(), b.Tensor())).SiLU()
				})
			}
			input, step := sherd.NewParam(s, sherd.Normal(1), 2, rows/2, width), s.Compile(sherd.FullGraph(), sherd.WithBackend(backend))
			_, err := step.Run(func() *sherd.Tensor {
				x := input.Tensor().Detach()
				s.Autocast(sherd.BFloat16, func() {
					for _, layer := range stack {
						x = layer(x)
					}
				})
				x.Cast(sherd.Float32).Square().Mean().Backward()
				return nil
			})
			testkit.Must(t, err)
			for _, p := range trained {
				grads[i] = append(grads[i], p.Grad().Floats()...)
			}
			if backend == sherd.Eager {
				continue
			}
			result, folded, again := bridge.Compiled(step).LastCall()[0].Plan, 0, 0
			for at, each := range result.Plan.Steps {
				if k, isProduct := each.Kernel.(*plan.MatMul); isProduct && k.Accumulate && k.K == width {
					folded++
				}
				if slices.ContainsFunc(result.Nodes[at], func(n *ir.Node) bool { return n.Site.Phase == ir.Recompute }) {
					again++
				}
			}
			// The first layer's input takes no gradient, and comes from no activation.
			if folded != 2*layers-1 || again != layers-1 {
				t.Errorf("%s: %d deep products start from a thin one, and %d kernels write an input again", name, folded, again)
			}
		}
		testkit.Close(t, name, grads[1], grads[0], float64(slices.Max(grads[0]))/50)
	}
}

func TestAdaptersOfExpertsAreFolded(t *testing.T) {
	const rows, width, rank, experts = 50, 64, 4, 3
	var results [2][]float32
	for i, backend := range []sherd.Backend{sherd.Eager, sherd.Fused} {
		s := testkit.Open(t, sherd.Options{})
		matrices := func(in, out int) *sherd.Param { return sherd.NewParam(s, sherd.Normal(0.2), experts, in, out) }
		base, a, b, input := matrices(width, width), matrices(width, rank), matrices(rank, width), sherd.NewParam(s, sherd.Normal(1), rows, width)
		step := s.Compile(sherd.FullGraph(), sherd.WithBackend(backend))
		y, err := step.Run(func() (y *sherd.Tensor) {
			s.Autocast(sherd.BFloat16, func() {
				x, sizes := input.Tensor().Cast(sherd.BFloat16), sherd.From(s, []int{30, 0, 15})
				y = x.GroupedMatMul(base.Tensor(), sizes).Add(x.GroupedMatMul(a.Tensor(), sizes).GroupedMatMul(b.Tensor(), sizes).MulScalar(1.5))
			})
			y.Cast(sherd.Float32).Square().Sum().Backward()
			return y
		})
		testkit.Must(t, err)
		results[i] = append(y.Floats(), input.Grad().Floats()...)
		if backend == sherd.Eager {
			continue
		}
		folded := 0
		for _, each := range bridge.Compiled(step).LastCall()[0].Plan.Plan.Steps {
			if k, isGrouped := each.Kernel.(*plan.Grouped); isGrouped && k.Accumulate && k.Shared == plan.Rows {
				folded++
			}
		}
		if folded != 2 {
			t.Errorf("%d deep products start from a thin one", folded)
		}
	}
	testkit.Close(t, "the rows and their gradient", results[1], results[0], float64(slices.Max(results[0]))/50)
}
