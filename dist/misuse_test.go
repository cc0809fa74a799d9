package dist_test

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// twoStages is a pipeline of two linear layers.
func twoStages(s *sherd.Session, group *dist.Group) (*nn.Sequential, *dist.Pipeline) {
	m := &nn.Sequential{nn.NewLinear(s, 4, 4), nn.NewLinear(s, 4, 4)}
	sample := func() *sherd.Tensor { return m.Forward(sherd.Ones(s, sherd.Float32, 2, 4)).Sum() }
	return m, must(dist.NewPipeline(m, *m, group, dist.PipelineOptions{Sample: sample}))
}

func TestAUnitAcrossStagesOrCutsIsRefusedByItsCause(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		mesh := must(dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2}))
		m, _ := twoStages(s, world)
		wantError(t, dist.Shard(m, world, dist.Policy{}), "is in a pipeline over the ranks [0 1]")
		wantError(t, mesh.Place(m, nil), "before NewPipeline")
	})
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		uneven := nn.NewLinear(s, 2, 3)
		check(must(dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2})).Place(uneven, dist.Marks{uneven.Weight: {dist.Sharded(0)}}))
		wantError(t, dist.Shard(uneven, world, dist.Policy{}), "is cut over the ranks [0 1]")
	})
}

func TestExpertsAreSplitFirstAndWithoutTheirRouter(t *testing.T) {
	s, world := fakeRank(t, sherd.Options{}, 2)
	m := nn.NewMixture(s, 4, 4, 4, 1)
	wantError(t, dist.SplitExperts(m, world), "has a router")
	check(must(dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2})).Place(m, nil))
	wantError(t, dist.SplitExperts(m.Experts, world), "before Place")
}

func TestMuonResumesFromAPipeline(t *testing.T) {
	dir := t.TempDir()
	train := func(ranks, from, to int) (got history) {
		onRanks(t, ranks, func(s *sherd.Session, world *dist.Group) {
			reseed(s, 1)
			m, p := twoStages(s, world)
			opt := optim.NewMuon([]*sherd.Param{(*m)[0].(*nn.Linear).Weight, (*m)[1].(*nn.Linear).Weight})
			opt.LR = 0.1
			contents := checkpoint.Contents{Model: m, Optimizer: opt}
			if from > 0 {
				check(checkpoint.Load(dir, world, contents))
			}
			for step := from; step < to; step++ {
				p.Backward(1, func(int) *sherd.Tensor {
					return m.Forward(sherd.Arange(s, 16).Cast(sherd.Float32).AddScalar(float64(step)).Square().Sin().Reshape(4, 4)).Square().Sum()
				})
				opt.Step()
			}
			if to == 1 {
				check(checkpoint.Save(dir, world, contents))
			}
			if all := weights(m); world.Rank() == 0 {
				got = all
			}
		})
		return got
	}
	train(2, 0, 1)
	train(1, 1, 2).compare(t, "the resumed weights", train(1, 0, 2), rounding)
}

func TestRanksOfAPipelineThatHaveOtherRowsAreTold(t *testing.T) {
	for _, isCompiled := range []bool{false, true} {
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
			m, p := twoStages(s, world)
			step := func(x *sherd.Tensor) error {
				backward := func() *sherd.Tensor { return p.Backward(2, func(int) *sherd.Tensor { return m.Forward(x).Sum() }) }
				if !isCompiled {
					return sherd.Try(func() { backward() })
				}
				_, err := s.Compile(sherd.FullGraph()).Run(backward)
				return err
			}
			own := func() *sherd.Tensor { return sherd.From(s, []float32{1, 2, 3, float32(world.Rank())}, 1, 4) }
			wantError(t, step(own()), "give them the same rows")
			check(step(sherd.Ones(s, sherd.Float32, 1, 4)))
			wantError(t, sherd.Try(func() { p.Forward(1, func(int) *sherd.Tensor { return m.Forward(own()) }) }), "give them the same rows")
		})
	}
}

func TestRowsThatDifferOnlyLaterAreTold(t *testing.T) {
	for _, c := range []struct{ inStages, isCompiled, trains bool }{{false, true, true}, {false, false, true}, {false, true, false}, {true, true, true}} {
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
			var pass func(x *sherd.Tensor)
			if c.inStages {
				m, p := twoStages(s, world)
				pass = func(x *sherd.Tensor) { p.Backward(2, func(int) *sherd.Tensor { return m.Forward(x).Sum() }) }
			} else {
				m := nn.NewLinear(s, 4, 4)
				check(must(dist.NewMesh(world, dist.Dim{Name: "tensor", Size: 2})).Place(m, dist.Marks{m.Weight: {dist.Sharded(0)}}))
				pass = func(x *sherd.Tensor) { m.Forward(x).Sum().Backward() }
				if !c.trains {
					pass = func(x *sherd.Tensor) { s.NoGrad(func() { m.Forward(x).Sum() }) }
				}
			}
			step := s.Compile(sherd.FullGraph())
			try := func(last float32) error {
				x := sherd.From(s, []float32{1, 2, 3, last}, 1, 4)
				if !c.isCompiled {
					return sherd.Try(func() { pass(x.MulScalar(2)) })
				}
				_, err := step.Run(func() *sherd.Tensor { pass(x.MulScalar(2)); return nil })
				return err
			}
			for i := range 8 {
				check(try(float32(i) + 1e-6*float32(world.Rank())))
			}
			wantError(t, try(float32(world.Rank())), "give them the same rows")
		})
	}
}

func TestRanksOfAMeshWithinAPipelineThatHaveOtherRowsAreTold(t *testing.T) {
	err := job(4, sherd.Options{}, func(s *sherd.Session, world *dist.Group) {
		all := must(dist.NewMesh(world, dist.Dim{Name: "stages", Size: 2}, dist.Dim{Name: "tensor", Size: 2}))
		first := nn.NewLinear(s, 2, 4)
		m := &nn.Sequential{first, nn.NewLinear(s, 4, 4)}
		check(all.Sub("tensor").Place(m, dist.Marks{first.Weight: {dist.Sharded(0)}}))
		loss := func() *sherd.Tensor {
			return m.Forward(sherd.From(s, []float32{1, float32(world.Rank() % 2)}, 1, 2)).Sum()
		}
		p := must(dist.NewPipeline(m, *m, all.Group("stages"), dist.PipelineOptions{Sample: loss}))
		p.Backward(1, func(int) *sherd.Tensor { return loss() })
	})
	wantError(t, err, "the ranks of a mesh compute one result together")
}
