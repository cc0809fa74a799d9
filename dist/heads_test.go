package dist_test

import (
	"fmt"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/nn"
)

type fewHeads struct {
	Q, K, Sinks *sherd.Param
	isBiased    bool // then the sinks also scale a bias
}

func newFewHeads(s *sherd.Session, heads, keyHeads, size int) *fewHeads {
	param := func(dims ...int) *sherd.Param { return sherd.NewParam(s, sherd.Normal(1), dims...) }
	return &fewHeads{Q: param(heads, size), K: param(keyHeads, size), Sinks: param(heads)}
}

// loss takes x as [1, position, 1, 1].
func (m *fewHeads) loss(x *sherd.Tensor, opts nn.AttentionOptions) *sherd.Tensor {
	k := x.Mul(m.K.Tensor()).Cos()
	opts.Causal = true
	if opts.Dropout > 0 {
		opts.Sinks = m.Sinks.Tensor()
	}
	if m.isBiased {
		pairs := sherd.Arange(x.Session(), x.Dim(1)*x.Dim(1)).Reshape(x.Dim(1), -1).Cast(sherd.Float32)
		opts.Mask = m.Sinks.Tensor().Reshape(-1, 1, 1).Mul(pairs.Sin())
	}
	return nn.Attention(x.Mul(m.Q.Tensor()).Sin(), k, k.Square(), opts).Mul(x).Sum()
}

func TestHeadsThatDoNotGoRoundEqualOneRank(t *testing.T) {
	const positions = 17
	type trial struct {
		context, tensor, heads, keyHeads int
		isPacked                         bool
		nn.AttentionOptions
	}
	run := func(c trial, isBiased bool) (got history) {
		context, tensor, isPacked := c.context, c.tensor, c.isPacked
		onRanks(t, context*tensor, func(s *sherd.Session, world *dist.Group) {
			reseed(s, 1)
			mesh := must(dist.NewMesh(world, dist.Dim{Name: "context", Size: context}, dist.Dim{Name: "tensor", Size: tensor}))
			m := newFewHeads(s, c.heads, c.keyHeads, 4)
			m.isBiased = isBiased
			check(mesh.Place(m, dist.Marks{m.Q: {dist.Replicated(), dist.Sharded(0)}}))
			var loss *sherd.Tensor
			(&runner{s: s}).run(isPacked, "", func() {
				x, opts := sherd.Arange(s, positions), c.AttentionOptions
				if isPacked {
					x, opts.Packing = s.Rows(positions, 24).Arange(), nn.NewPacking(s, []int{5, 1, 0, 11, 0})
				}
				loss = m.loss(mesh.Lay(x.Cast(sherd.Float32).Reshape(1, -1, 1, 1), dist.Sharded(1), dist.Replicated()), opts).Keep()
				loss.Backward()
			}, sherd.FullGraph())
			own := gradients(m)
			own["loss"] = loss.Floats()
			if world.Rank() == 0 {
				got = own
			}
		})
		return got
	}
	noisy := nn.AttentionOptions{Dropout: 0.2}
	for _, c := range testenv.Sample(2, []trial{
		{4, 1, 1, 1, true, nn.AttentionOptions{}}, {3, 1, 4, 2, false, nn.AttentionOptions{Window: 6}},
		{4, 1, 6, 2, true, noisy}, {4, 1, 3, 1, true, noisy}, {2, 2, 3, 1, false, noisy}, {3, 2, 3, 1, true, noisy},
		{2, 2, 6, 2, true, nn.AttentionOptions{Window: 4}}, {3, 2, 2, 1, false, noisy}, {3, 1, 1, 1, true, nn.AttentionOptions{Window: 5}},
	}) {
		alone := c
		alone.context, alone.tensor = 1, 1
		run(c, false).compare(t, fmt.Sprint(c), run(alone, false), 1e-4)
		if !c.isPacked {
			run(c, true).compare(t, fmt.Sprint(c, " with a learned bias"), run(alone, true), 1e-4)
		}
	}
}

func TestRanksShareTheWorkOfHeadsThatDoNotGoRound(t *testing.T) {
	work := func(ranks, heads int) (queries float64) {
		s, world := fakeRank(t, sherd.Options{}, ranks)
		mesh, m, step := must(dist.NewMesh(world, dist.Dim{Name: "context", Size: ranks})), newFewHeads(s, heads, 1, 64), s.Compile()
		check(mesh.Place(m, nil))
		must(step.Run(func() *sherd.Tensor {
			m.loss(mesh.Lay(sherd.Rand(s, 1, 1<<15, 1, 1), dist.Sharded(1)), nn.AttentionOptions{}).Backward()
			return nil
		}))
		p := bridge.Compiled(step).LastCall()[0].Plan
		for i := range p.Plan.Steps {
			if k, is := p.Plan.Steps[i].Kernel.(*plan.Attention); is {
				queries += float64(k.Heads * k.Queries)
			}
		}
		return queries
	}
	for _, c := range [][2]int{{4, 9}, {8, 4}, {3, 1}} {
		if got, even := work(c[0], c[1]), work(2, 2)*float64(c[1])/float64(c[0]); got > 1.01*even {
			t.Errorf("one of %d ranks does %.2f times an even part of %d heads", c[0], got/even, c[1])
		}
	}
}

func TestARankBeyondTheHeadsTakesNoMoreThanOne(t *testing.T) {
	peak := func(ranks int) int64 {
		s, world := fakeRank(t, sherd.Options{}, ranks)
		mesh, m := must(dist.NewMesh(world, dist.Dim{Name: "context", Size: ranks})), newFewHeads(s, 9, 3, 64)
		check(mesh.Place(m, nil))
		return must(s.Plan(func() error {
			_, err := s.Compile().Run(func() *sherd.Tensor {
				m.loss(mesh.Lay(sherd.Rand(s, 1, 9*1024, 1, 1), dist.Sharded(1)), nn.AttentionOptions{}).Backward()
				return nil
			})
			return err
		})).PeakBytes
	}
	if even, more := peak(9), peak(16); more > even*5/4 {
		t.Errorf("one of 16 ranks takes %d bytes for 9 heads, and one of 9 takes %d", more, even)
	}
}
