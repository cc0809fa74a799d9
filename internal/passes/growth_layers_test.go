package passes_test

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// These programs of growth_test.go each have a kind of layer that a pass of its own rewrites.

// stack trains n/perLayer layers on an input.
func stack(perLayer int, dims []int, layer func(s *sherd.Session) (module any, forward nn.Func)) func(*sherd.Session, int) body {
	return func(s *sherd.Session, n int) body {
		modules, layers := make([]any, n/perLayer), make(nn.Sequential, n/perLayer)
		for i := range modules {
			modules[i], layers[i] = layer(s)
		}
		opt := optim.NewAdamW(nn.Params(&modules))
		return func() []*sherd.Tensor {
			results := backward(layers.Forward(variable(s, dims...)).Sum())
			opt.Step()
			return results
		}
	}
}

var (
	adapters = stack(8, []int{256, 256}, func(s *sherd.Session) (any, nn.Func) {
		frozen, low := weight(s, 256, 256), []*sherd.Param{weight(s, 8, 256), weight(s, 256, 8)}
		frozen.SetFrozen(true)
		return low, func(x *sherd.Tensor) *sherd.Tensor {
			x = x.Cast(sherd.BFloat16).GELU()
			return nn.Project(x, frozen.Tensor()).Add(nn.Project(nn.Project(x, low[0].Tensor()), low[1].Tensor()))
		}
	})
	convolutions = stack(16, []int{2, 8, 16, 16}, func(s *sherd.Session) (any, nn.Func) {
		m := nn.Sequential{nn.NewConv(s, 8, 8, []int{3, 3}, sherd.ConvOptions{Same: true}), nn.NewImageBatchNorm(s, 8)}
		return m, func(x *sherd.Tensor) *sherd.Tensor { return x.Add(m.Forward(x)).ReLU() }
	})
	mixtures = stack(32, []int{64, 32}, func(s *sherd.Session) (any, nn.Func) {
		m := nn.NewMixture(s, 32, 16, 8, 2)
		return m, func(x *sherd.Tensor) *sherd.Tensor { return x.Add(m.Forward(x)) }
	})
	messages = stack(16, []int{4096, 64}, func(s *sherd.Session) (any, nn.Func) {
		m := nn.NewLinear(s, 64, 64)
		return m, func(x *sherd.Tensor) *sherd.Tensor {
			edges := sherd.Arange(s, 1<<15).Mod(sherd.Scalar(s, int32(4096)))
			return m.Forward(x.ScatterAdd(0, edges.Unsqueeze(1), x.Take(0, edges.Flip(0)).ReLU()))
		}
	})
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func marked(s *sherd.Session, model any, _ []any) {
	mesh, marks := must(dist.NewMesh(must(dist.Fake(s, 0, 2)), dist.Dim{Name: "tensor", Size: 2})), dist.Marks{}
	for _, b := range model.(*testkit.Transformer).Blocks {
		marks[b.Up.Weight], marks[b.Down.Weight] = []dist.Placement{dist.Sharded(0)}, []dist.Placement{dist.Sharded(1)}
	}
	must(0, mesh.Place(model, marks))
}

// pipelined has either more layers or more micro-batches as n grows.
func pipelined(moreLayers bool) func(*sherd.Session, int) body {
	return func(s *sherd.Session, n int) body {
		layers, batches := 2, n/16
		if moreLayers {
			layers, batches = batches, layers
		}
		m := testkit.NewDeepTransformer(s, layers)
		loss := func(i int) *sherd.Tensor { return m.Loss(s, i, 0, 2) }
		p := must(dist.NewPipeline(m, m.Blocks, must(dist.Fake(s, 0, 2)), dist.PipelineOptions{Sample: func() *sherd.Tensor { return loss(0) }}))
		return func() []*sherd.Tensor { return []*sherd.Tensor{p.Backward(batches, loss)} }
	}
}
