package passes_test

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/nn"
)

// A rotation's grid halves the rows that a norm sums, so they cannot share a kernel. Only the gradient passes between them.
func TestKernelsPartWhereOpsDo(t *testing.T) {
	const tokens, heads, size = 512, 4, 64
	result := planOf(t, "cuda", func(s *sherd.Session) func() *sherd.Tensor {
		project, norm, out := nn.NewLinear(s, 32, heads*size), nn.NewRMSNorm(s, size), nn.NewLinear(s, heads*size, 8)
		project.Bias = nil
		return func() (loss *sherd.Tensor) {
			s.Autocast(sherd.BFloat16, func() {
				x := norm.Forward(project.Forward(variable(s, tokens, 32)).Reshape(1, tokens, heads, size))
				x = nn.NewRotary(sherd.Arange(s, tokens).Unsqueeze(0), make([]float32, size/2)).Forward(x)
				loss = out.Forward(x.Reshape(tokens, -1)).Square().Sum()
			})
			loss.Backward()
			return loss
		}
	})
	for i, step := range result.Plan.Steps {
		k, isLoop := step.Kernel.(*plan.Loop)
		if !isLoop || k.NumRows()*k.Cols != tokens*heads*size {
			continue
		}
		for _, arg := range k.Args {
			if arg.Written && arg.DType == ir.Float32 && arg.Col != 0 {
				t.Errorf("step %d stores float32 at every point", i)
			}
		}
	}
}

// A batch norm's kernels compute from the narrow images what they need, ReLU's mask included.
func TestNormsOfImagesStoreOnlyNarrowImages(t *testing.T) {
	const batch, side, width = 8, 32, 16
	result := planOf(t, "cuda", func(s *sherd.Session) func() *sherd.Tensor {
		conv := func() nn.Module { return nn.NewConv(s, width, width, []int{3, 3}, sherd.ConvOptions{Same: true}) }
		relu := nn.Func((*sherd.Tensor).ReLU)
		m := nn.Sequential{conv(), nn.NewImageBatchNorm(s, width), relu, conv(), nn.NewGroupNorm(s, 4, width), relu, conv()}
		return func() (loss *sherd.Tensor) {
			s.Autocast(sherd.BFloat16, func() { loss = m.Forward(variable(s, batch, width, side, side)).Sum() })
			loss.Backward()
			return loss
		}
	})
	convs := 0
	for i, step := range result.Plan.Steps {
		if _, isConv := step.Kernel.(*plan.Conv); isConv {
			convs++
		}
		k, isLoop := step.Kernel.(*plan.Loop)
		if !isLoop || k.NumRows()*k.Cols != batch*side*side*width || convs == 0 || convs > 6 {
			continue
		}
		for _, arg := range k.Args {
			if arg.Written && arg.DType != ir.BFloat16 && arg.Col != 0 {
				t.Errorf("step %d stores %s at every point", i, arg.DType)
			}
		}
	}
}

func TestAGPUScattersGatheredRowsWithoutStoringThem(t *testing.T) {
	const nodes, edges, width = 100, 5000, 32
	result := planOf(t, "cuda", func(s *sherd.Session) func() *sherd.Tensor {
		return func() *sherd.Tensor {
			x, ends := variable(s, nodes, width), sherd.From(s, make([]int32, 2*edges), 2, edges)
			return x.ScatterAdd(0, ends.At(0, 0).Unsqueeze(1), x.Take(0, ends.At(0, 1)).Sin())
		}
	})
	if result.Plan.ArenaBytes >= edges*width {
		t.Errorf("the arena has %d bytes", result.Plan.ArenaBytes)
	}
}
