package dist_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// ladder has what crosses stages in awkward ways: a tied table, a skip over all layers, a term of the loss from each layer,
// integers, dropout, states, and parameters that are frozen or unused.
type ladder struct {
	Tokens         *nn.Embedding
	Rungs          []*rung
	Norm           *nn.LayerNorm
	Unused, Frozen *nn.Linear
}

type rung struct {
	Up, Down *nn.Linear
	Dropout  *nn.Dropout
	Mean     *sherd.State
}

const ladderWidth, ladderTokens = 6, 11

func newLadder(s *sherd.Session) *ladder {
	m := &ladder{Tokens: nn.NewEmbedding(s, ladderTokens, ladderWidth), Norm: nn.NewLayerNorm(s, ladderWidth)}
	m.Unused, m.Frozen = nn.NewLinear(s, 2, 2), nn.NewLinear(s, ladderWidth, ladderWidth)
	m.Frozen.Weight.SetFrozen(true)
	for range 6 {
		m.Rungs = append(m.Rungs, &rung{
			nn.NewLinear(s, ladderWidth, 9), nn.NewLinear(s, 9, ladderWidth), &nn.Dropout{Rate: 0.2}, sherd.NewState(s, sherd.Float32, 9),
		})
	}
	return m
}

// loss takes the rows from..to-1 of a batch. It is their mean.
func (m *ladder) loss(s *sherd.Session, from, to int, varies bool) (loss *sherd.Tensor) {
	var ids, tokens []int32
	for id := from; id < to; id++ {
		ids, tokens = append(ids, int32(id)), append(tokens, int32(id*id%ladderTokens))
	}
	tensor := func(values []int32) *sherd.Tensor { return sherd.From(s, values) }
	if varies {
		rows := s.Rows(len(ids), 16)
		tensor = func(values []int32) *sherd.Tensor { return sherd.FromRows(rows, values) }
	}
	s.WithRowIDs(tensor(ids), func() {
		first := m.Frozen.Forward(m.Tokens.Forward(tensor(tokens)))
		x, largest, penalty := first, first.ArgMax(1), sherd.Zeros(s, sherd.Float32)
		for _, r := range m.Rungs {
			x = nn.CallFunc(r, x, func(x *sherd.Tensor) *sherd.Tensor {
				h := r.Up.Forward(x).Tanh()
				if h.NeedsGrad() {
					r.Mean.Set(r.Mean.Tensor().Add(h.Detach().Mean(0)).MulScalar(0.5))
				}
				return x.Add(r.Dropout.Forward(r.Down.Forward(h)))
			})
			penalty = penalty.Add(x.Square().Mean())
		}
		if first.NeedsGrad() {
			first.OnGrad(func(dx *sherd.Tensor) *sherd.Tensor { return dx.MulScalar(2) })
		}
		logits := nn.Project(m.Norm.Forward(x.Add(first)), m.Tokens.Weight.Tensor())
		loss = nn.CrossEntropy(logits, largest).Add(penalty.MulScalar(0.1))
	})
	return loss
}

// climb is a way to train the ladder.
type climb struct {
	stages, interleave, data int
	strategy
	compiled, varies, recompute bool
}

func (c climb) String() string {
	return fmt.Sprintf("%dx%d stages of %d %s, compiled=%t varies=%t recompute=%t", c.stages, c.interleave, c.data, c.name, c.compiled, c.varies, c.recompute)
}

// train takes the steps from..to-1, each of five micro-batches and then two more, between checkpoints in a folder if there is one.
func (c climb) train(s *sherd.Session, world *dist.Group, from, to int, dir string) history {
	reseed(s, 1)
	mesh := must(dist.NewMesh(world, dist.Dim{Name: "stages", Size: c.stages}, dist.Dim{Name: "data", Size: c.data}))
	m, h, r, data := newLadder(s), history{}, &runner{s: s}, mesh.Group("data")
	p := must(dist.NewPipeline(m, m.Rungs, mesh.Group("stages"), dist.PipelineOptions{
		Interleave: c.interleave, Sample: func() *sherd.Tensor { return m.loss(s, 0, 8, false) },
	}))
	var units []any
	for _, each := range m.Rungs {
		if c.recompute {
			check(nn.Checkpoint(s, each))
		}
		units = append(units, each)
	}
	c.spread(data, append(units, m)...)
	opt := optim.NewAdamW(nn.Params(m))
	opt.LR, opt.Epsilon, opt.WeightDecay = 0.02, 1e-3, 0.1
	contents := checkpoint.Contents{Model: m, Optimizer: opt}
	if from > 0 {
		check(checkpoint.Load(dir, world, contents))
	}
	for step := from; step < to; step++ {
		loss := func(i int) *sherd.Tensor { // the data ranks' shares are unequal
			rows := 9 + (i+step)%3
			return m.loss(s, 20*i+data.Rank()*rows/c.data, 20*i+(data.Rank()+1)*rows/c.data, c.varies)
		}
		var figures, grads []*sherd.Tensor
		r.run(c.compiled, "", func() {
			sum := p.Backward(5, loss).Add(p.Backward(2, func(i int) *sherd.Tensor { return loss(5 + i) }))
			grads = []*sherd.Tensor{dist.Whole(m.Tokens.Weight, m.Tokens.Weight.Grad()).Keep(), dist.Whole(m.Rungs[3].Up.Bias, m.Rungs[3].Up.Bias.Grad()).Keep()}
			norm := optim.ClipNorm(nn.Params(m), 0.5)
			opt.StepIf(sherd.Scalar(s, step != 1 || world.Rank() > 0))
			figures = []*sherd.Tensor{norm.Keep(), sum.Keep(), p.Forward(2, loss)[1].Keep()}
		}, sherd.FullGraph())
		h[fmt.Sprint("norm ", step)], h[fmt.Sprint("gradients ", step)] = figures[0].Floats(), append(grads[0].Floats(), grads[1].Floats()...)
		if c.data == 1 { // a mean's value is the rank's own
			h[fmt.Sprint("losses ", step)] = append(figures[1].Floats(), figures[2].Floats()...)
		}
	}
	if dir != "" && from == 0 {
		check(checkpoint.Save(dir, world, contents))
	}
	for name, values := range weights(m) {
		h[name] = values
	}
	for _, state := range nn.NamedStates(m) {
		h[state.Name] = state.Value.Tensor().Floats()
	}
	return h
}

// checkClimb holds a rank's history to that of one rank. The weights count only at the end.
func checkClimb(t *testing.T, what string, got, want history, isEnd bool) {
	for name := range got {
		if _, err := fmt.Sscanf(name, "%s %d", new(string), new(int)); err == nil || isEnd {
			history{name: got[name]}.compare(t, what, history{name: want[name]}, 1e-4)
		}
	}
}

func plainClimb(t *testing.T, steps int) (want history) {
	onRanks(t, 1, func(s *sherd.Session, world *dist.Group) {
		want = climb{stages: 1, data: 1}.train(s, world, 0, steps, "")
	})
	return want
}

func TestPipelinesEqualOneRankAndResumeUnderAnotherLayout(t *testing.T) {
	want, hybrid := plainClimb(t, 3), flat
	hybrid.replicas = 2
	for _, pair := range testenv.Sample(2, [][2]climb{
		{{stages: 3, data: 1, compiled: true, varies: true}, {stages: 2, interleave: 3, data: 2, strategy: flat}},
		{{stages: 2, data: 2, strategy: ddp, recompute: true}, {stages: 3, interleave: 2, data: 2, strategy: full, compiled: true, varies: true}},
		{{stages: 2, data: 4, strategy: hybrid, compiled: true, varies: true, recompute: true}, {stages: 7, data: 1, varies: true}},
		{{stages: 1, data: 3, strategy: full}, {stages: 2, interleave: 2, data: 3, strategy: ddp, compiled: true, varies: true}},
	}) {
		dir := t.TempDir()
		for i, c := range pair {
			onRanks(t, c.stages*c.data, func(s *sherd.Session, world *dist.Group) {
				checkClimb(t, c.String(), c.train(s, world, i, 1+2*i, dir), want, i == 1)
			})
		}
	}
}

func TestAPipelineOfOneRankIsAPlainLoop(t *testing.T) {
	onRanks(t, 1, func(s *sherd.Session, world *dist.Group) {
		m := newSingle(s, 3, 1)
		whole := &struct{ Layer *single }{m}
		loss := func(i int) *sherd.Tensor {
			y := nn.CallFunc(m, m.W.Tensor(), (*sherd.Tensor).Square).MulScalar(float64(i + 1))
			return sherd.Concat(0, y, y.Detach().Neg())
		}
		p := must(dist.NewPipeline(whole, []*single{m}, world, dist.PipelineOptions{Sample: func() *sherd.Tensor { return loss(0) }}))
		ddp.spread(world, whole)
		m.W.OnGrad(func(w *sherd.Param) { w.SetGrad(w.Grad().MulScalar(2)) })
		testkit.Close(t, "the sums and the gradient", append(p.Backward(2, loss).Floats(), m.W.Grad().Floats()...), []float32{27, -27, 48}, 0)
	})
}

// Without row ids, numbers follow the order of the micro-batches, and the ranks that have other rows.
func TestAPipelineDrawsWhatOneRankDoes(t *testing.T) {
	draws := func(stages int) (all []float32) {
		onRanks(t, 2*stages, func(s *sherd.Session, world *dist.Group) {
			mesh := must(dist.NewMesh(world, dist.Dim{Name: "stages", Size: stages}, dist.Dim{Name: "data", Size: 2}))
			m := &[2]*single{newSingle(s, 1, 2), newSingle(s, 2, 2)}
			noisy := func(int) *sherd.Tensor {
				x := sherd.Rand(s, 2)
				for _, l := range m {
					x = nn.CallFunc(l, x, func(x *sherd.Tensor) *sherd.Tensor { return x.Mul(l.W.Tensor()).Add(sherd.Rand(s, 2)) })
				}
				return x
			}
			p := must(dist.NewPipeline(m, m[:], mesh.Group("stages"), dist.PipelineOptions{Sample: func() *sherd.Tensor { return noisy(0) }}))
			if got := mesh.Group("data").AllGather(sherd.Concat(0, p.Forward(3, noisy)...)).Floats(); world.Rank() == 0 {
				all = got
			}
		})
		return all
	}
	testkit.Close(t, "the draws", draws(2), draws(1), 0)
}

func TestStagesAreBalancedByCostAndHoldOnlyTheirOwn(t *testing.T) {
	s, world := fakeRank(t, sherd.Options{}, 3)
	var m nn.Sequential
	for _, width := range []int{256, 256, 256, 256, 1024, 256} {
		m = append(m, &nn.Sequential{nn.NewLinear(s, 256, width), nn.NewLinear(s, width, 256)})
	}
	p := must(dist.NewPipeline(&m, m, world, dist.PipelineOptions{Sample: func() *sherd.Tensor { return m.Forward(sherd.Rand(s, 8, 256)) }}))
	if got := p.Stages(); !slices.Equal(got, []int{0, 0, 0, 0, 1, 2}) {
		t.Errorf("the layers are in the stages %v", got)
	}
	peak := func(batches int) int64 {
		step := s.Compile(sherd.FullGraph())
		return must(s.Plan(func() error {
			_, err := step.Run(func() *sherd.Tensor {
				return p.Backward(batches, func(int) *sherd.Tensor { return m.Forward(sherd.Rand(s, 4096, 256)).Sum() })
			})
			return err
		})).PeakBytes
	}
	if few, many := peak(4), peak(12); many > few*11/10 {
		t.Errorf("4 micro-batches take %d bytes, and 12 take %d", few, many)
	}
	if held := dist.PlacementOf(nn.Params(m[0])[0]).Count; held != 0 {
		t.Errorf("the second stage holds %d elements of the first's weight", held)
	}
}

func TestMisuseOfAPipelineIsAnErrorOnEveryRank(t *testing.T) {
	type step func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor
	plain := func(_ *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
		return layer(2, layer(1, layer(0, x))).Sum()
	}
	for want, f := range map[string]step{
		"values only flow forward": func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
			return layer(0, plain(m, x, layer))
		},
		"stage 1 reads 0.w": func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
			return plain(m, x, layer).Mul(m[0].W.Tensor())
		},
		"only one rank has the values": func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
			return x.MulScalar(plain(m, x, layer).Item())
		},
		"runs the backward pass itself": func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
			plain(m, x, layer).Backward()
			return x
		},
		"depends on no parameter": func(m *[3]*single, x *sherd.Tensor, layer func(int, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
			return plain(m, x, layer).Detach()
		},
	} {
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
			m := &[3]*single{newSingle(s, 1, 2), newSingle(s, 1, 2), newSingle(s, 1, 2)}
			call := func(f step) *sherd.Tensor {
				return f(m, sherd.Ones(s, sherd.Float32, 2), func(i int, x *sherd.Tensor) *sherd.Tensor {
					return nn.CallFunc(m[i], x, func(x *sherd.Tensor) *sherd.Tensor { return x.Mul(m[i].W.Tensor()) })
				})
			}
			opts := dist.PipelineOptions{Sample: func() *sherd.Tensor { return call(plain) }, Interleave: 2}
			_, err := dist.NewPipeline(m, m[:], world, opts)
			wantError(t, err, "at most 3 stages, not 4")
			opts.Interleave = 1
			p := must(dist.NewPipeline(m, m[:], world, opts))
			wantError(t, sherd.Try(func() { p.Backward(2, func(int) *sherd.Tensor { return call(f) }) }), want)
			wantError(t, sherd.Try(func() { call(plain) }), "another stage of a pipeline holds it")
		})
	}
}

func TestAStageThatFailsIsNamedOnAllOthers(t *testing.T) {
	seen := make([]error, 3)
	err := job(3, sherd.Options{}, func(s *sherd.Session, world *dist.Group) {
		m := newLadder(s)
		p := must(dist.NewPipeline(m, m.Rungs, world, dist.PipelineOptions{Sample: func() *sherd.Tensor { return m.loss(s, 0, 8, false) }}))
		calls := 0
		seen[world.Rank()] = sherd.Try(func() {
			p.Backward(4, func(int) *sherd.Tensor {
				calls++
				if world.Rank() == 1 && calls == 7 {
					world.Fail(errors.New("out of paper"))
				}
				return m.loss(s, 0, 8, false)
			})
		})
	})
	for _, each := range append(seen, err) {
		wantError(t, each, "rank 1", "out of paper")
	}
}

func TestAPipelineKeepsToABudgetAndLeavesNothingBehind(t *testing.T) {
	onRanks(t, 3, func(s *sherd.Session, world *dist.Group) {
		m := newLadder(s)
		p := must(dist.NewPipeline(m, m.Rungs, world, dist.PipelineOptions{Sample: func() *sherd.Tensor { return m.loss(s, 0, 8, false) }}))
		var held []int64
		for range 3 {
			check(s.Scope(func() { p.Backward(3, func(int) *sherd.Tensor { return m.loss(s, 0, 8, true) }) }))
			held = append(held, s.Stats().Bytes)
		}
		if held[2] != held[1] {
			t.Errorf("eager steps leave %v bytes", held)
		}
		run := func(opts ...sherd.CompileOption) (plan *sherd.Plan, grad []float32) {
			for _, each := range nn.Params(m) {
				each.SetGrad(nil)
			}
			reseed(s, 1)
			plan = must(s.Plan(func() error {
				_, err := s.Compile(opts...).Run(func() *sherd.Tensor {
					return p.Backward(4, func(i int) *sherd.Tensor { return m.loss(s, 4096*i, 4096*(i+1), false) })
				})
				return err
			}))
			return plan, dist.Whole(m.Tokens.Weight, m.Tokens.Weight.Grad()).Floats()
		}
		free, want := run()
		budget := free.PeakBytes * []int64{85, 100, 100}[world.Rank()] / 100
		bound, got := run(sherd.MemoryBudget(budget))
		testkit.Close(t, "the gradient under a budget", got, want, 1e-5)
		if bound.PeakBytes > budget || world.Rank() == 0 && bound.RecomputedBytes == 0 {
			t.Errorf("rank %d takes %d of %d bytes, and computes %d again", world.Rank(), bound.PeakBytes, budget, bound.RecomputedBytes)
		}
	})
}

// Only a stage's own ranks know that its gradients have replicas, either of which may write them.
func TestGradientsOfReplicatedStagesAreSaved(t *testing.T) {
	dir := t.TempDir()
	onRanks(t, 4, func(s *sherd.Session, world *dist.Group) {
		mesh := must(dist.NewMesh(world, dist.Dim{Name: "stages", Size: 2}, dist.Dim{Name: "data", Size: 2}))
		m, p := twoStages(s, mesh.Group("stages"))
		check(dist.Replicate(m, mesh.Group("data"), dist.Policy{}))
		p.Backward(1, func(int) *sherd.Tensor { return m.Forward(sherd.Ones(s, sherd.Float32, 2, 4)).Sum() })
		want, contents := gradients(m), checkpoint.Contents{Model: m, Optimizer: optim.NewSGD(nn.Params(m))}
		check(checkpoint.Save(dir, world, contents))
		check(checkpoint.Load(dir, world, contents))
		gradients(m).compare(t, "after a load", want, 0)
	})
}
