package dist_test

import (
	"cmp"
	"fmt"
	"math"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// foldedLayout has data ranks, each of which is a mesh of inner times outer ranks. The inner ones split the experts, with the data ranks if all.
type foldedLayout struct {
	data, outer, inner int
	all, eager         bool
	onHost             int
}

// train takes two steps on a mean over so many tokens, of which the first data rank has fewer.
func (l foldedLayout) train(t *testing.T, tokens int) (result []float32) {
	const width = 6
	testkit.Must(t, dist.Local(l.data*l.outer*l.inner, sherd.Options{Seed: 1, Threads: 1}, func(s *sherd.Session, world *dist.Group) error {
		engine.Attached[shard.Hosts](bridge.Session(s)).Ranks = l.onHost
		m := &struct {
			In      *nn.Linear
			Mixture *nn.Mixture
		}{nn.NewLinear(s, width, width), nn.NewMixture(s, width, 4, 7, 3)}
		grid, err := dist.NewMesh(world, dist.Dim{Name: "data", Size: l.data}, dist.Dim{Name: "outer", Size: l.outer}, dist.Dim{Name: "inner", Size: l.inner})
		testkit.Must(t, err)
		splitting, sharing := []string{"inner"}, []string{"data", "outer"}
		if l.all {
			splitting, sharing = []string{"data", "inner"}, []string{"outer"}
		}
		experts, err := grid.Flatten(splitting...)
		testkit.Must(t, err)
		sharers, err := grid.Flatten(sharing...)
		testkit.Must(t, cmp.Or(err, dist.SplitExperts(m.Mixture.Experts, experts)))
		testkit.Must(t, grid.Sub("outer", "inner").Place(m, dist.Marks{m.In.Weight: {dist.Replicated(), dist.Sharded(1)}}))
		if l.outer > 1 && !l.all {
			wantError(t, dist.Shard(m.Mixture.Experts, grid.Group("data"), dist.Policy{}), "each brings its tokens")
		}
		testkit.Must(t, cmp.Or(dist.Shard(m.Mixture.Experts, sharers, dist.Policy{}), dist.Shard(m, grid.Group("data"), dist.Policy{})))
		if l.eager {
			s.SetStance(sherd.ForceEager)
		}
		var rows []float32
		for i := range tokens * width {
			if token := i / width; l.data == 1 || token < tokens/3 == (grid.Group("data").Rank() == 0) {
				rows = append(rows, float32(math.Sin(float64(i*i))))
			}
		}
		opt, step, own := optim.NewSGD(nn.Params(m)), s.Compile(sherd.FullGraph()), []float32{}
		opt.LR = 0.5
		for range 2 {
			norm, err := step.Run(func() *sherd.Tensor {
				nn.CallFunc(m, sherd.From(s, rows, len(rows)/width, width), func(x *sherd.Tensor) *sherd.Tensor {
					return nn.Call(m.Mixture, nn.Call(m.In, x))
				}).Sin().Mean().Backward()
				defer opt.Step()
				return optim.ClipNorm(nn.Params(m), 0.3)
			})
			if err != nil {
				return err
			}
			own = append(own, norm.Floats()...)
		}
		for _, p := range nn.Params(m) {
			own = append(own, dist.Whole(p, p.Local()).Floats()...)
		}
		if world.Rank() == 0 {
			result = own
		}
		return nil
	}))
	return result
}

// Of 4 tokens, the first data rank has too few for its mesh to cut.
func TestExpertsOnAMeshsOwnRanksTrainAsOneRankDoes(t *testing.T) {
	for _, tokens := range []int{4, 17}[:testenv.Effort(1, 2)] {
		want := foldedLayout{data: 1, outer: 1, inner: 1}.train(t, tokens)
		for _, l := range testenv.Sample(4, []foldedLayout{
			{data: 2, outer: 1, inner: 2, all: true, onHost: 2}, {data: 2, outer: 2, inner: 2},
			{data: 2, outer: 1, inner: 3, all: true, onHost: 2, eager: true}, {data: 2, outer: 1, inner: 3, all: true, onHost: 3},
		}) {
			testkit.Close(t, fmt.Sprintf("%+v on %d tokens", l, tokens), l.train(t, tokens), want, 1e-5)
		}
	}
}
