package dist_test

import (
	"path/filepath"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

type criticStem struct{ nn.Sequential }

type critic struct {
	Stem *criticStem
	Bare *nn.BatchNorm
	Head *nn.Linear
}

func newCritic(s *sherd.Session) *critic {
	conv := nn.NewConv(s, 2, 4, []int{3, 3}, sherd.ConvOptions{Stride: []int{2}, Padding: []int{1}})
	bare := nn.NewBatchNorm(s, 4) // only its states can tell it its ranks
	conv.Bias, bare.Weight, bare.Bias, bare.Epsilon = nil, nil, nil, 0.1
	return &critic{&criticStem{nn.Sequential{conv, nn.NewImageBatchNorm(s, 4), nn.Func((*sherd.Tensor).GELU)}}, bare, nn.NewLinear(s, 4, 3)}
}

func (m *critic) Forward(x *sherd.Tensor) *sherd.Tensor {
	return m.Head.Forward(m.Bare.Forward(nn.Call(m.Stem, x).AdaptiveAvgPool(1).Reshape(-1, 4)))
}

// The batches are uneven, the penalty's gradient passes twice through the norm's collectives, and the average is saved.
func TestAGradientPenaltyAndAnAverageEqualOneRanks(t *testing.T) {
	train := func(s *sherd.Session, world *dist.Group, st strategy, compiled bool, path string) history {
		reseed(s, 1)
		m, average := newCritic(s), newCritic(s)
		st.spread(world, m.Stem, m)
		st.spread(world, average.Stem, average)
		nn.UpdateAverage(average, m, 0)
		opt, f := optim.NewSGD(nn.Params(m)), s.Compile(sherd.FullGraph())
		opt.LR = 0.3
		if !compiled {
			s.SetStance(sherd.ForceEager)
		}
		first, end := 5*world.Rank()/world.Size(), 5*(world.Rank()+1)/world.Size()
		for step := range 3 {
			must(f.Run(func() *sherd.Tensor {
				x := sherd.Arange(s, 5*2*4*4).AddScalar(float64(step)).Square().Sin().Reshape(5, 2, 4, 4).Slice(0, first, end).RequireGrad()
				logits, classes := nn.Call(m, x), sherd.From(s, []int{0, 2, 1, 1, 2}[first:end])
				penalty := logits.Gradients(x)[0].Norm(2, 1, 2, 3).AddScalar(-1).Square().Mean()
				loss := nn.CrossEntropyWith(logits, classes, nn.CrossEntropyOptions{Smoothing: 0.1, Weights: sherd.From(s, []float32{1, 3, 0.5})})
				loss.Add(penalty).Backward()
				opt.Step()
				nn.UpdateAverage(average, m, 0.5)
				return nil
			}))
		}
		check(checkpoint.Export(path, world, average))
		loaded := newCritic(s)
		check(checkpoint.Import(path, loaded))
		h := weights(struct{ Model, Average *critic }{m, loaded})
		for _, state := range nn.NamedStates(loaded) {
			h[state.Name] = state.Value.Tensor().Cast(sherd.Float32).Floats()
		}
		return h
	}
	var want history
	path := filepath.Join(t.TempDir(), "average.safetensors")
	onRanks(t, 1, func(s *sherd.Session, world *dist.Group) { want = train(s, world, strategy{}, false, path) })
	for i, st := range []strategy{full, ddp, flat} {
		for _, compiled := range testenv.Effort([]bool{i != 1}, []bool{false, true}) {
			onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
				train(s, world, st, compiled, path).compare(t, st.name, want, 1e-4)
			})
		}
	}
}

func TestAnAverageMovesTowardsItsModel(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m, average := nn.NewLayerNorm(s, 3), nn.NewLayerNorm(s, 3)
		m.Weight.Reset(sherd.Values([]float32{5, 9, 13}))
		m.Bias.Reset(sherd.Constant(4))
		full.spread(world, m)
		if sherd.Try(func() { nn.UpdateAverage(average, m, 0.75) }) == nil {
			t.Error("a whole average has followed a sharded model")
		}
		full.spread(world, average)
		nn.UpdateAverage(average, m, 0.75)
		weights(average).compare(t, "the average", history{"weight": {2, 3, 4}, "bias": {1, 1, 1}}, 0)
	})
}
