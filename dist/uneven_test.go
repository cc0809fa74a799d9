package dist_test

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

func gradients(model any) history {
	h := history{}
	for _, p := range nn.NamedParams(model) {
		if grad := p.Value.Grad(); grad != nil {
			h[p.Name] = dist.Whole(p.Value, grad).Floats()
		}
	}
	return h
}

func TestAParameterThatSomeRanksUseGetsTheirGradients(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m := &struct{ Experts []*single }{[]*single{newSingle(s, 1, 2), newSingle(s, 2, 2), newSingle(s, 3, 2)}}
		st.spread(world, m)
		backward := func() { m.Experts[world.Rank()].W.Tensor().Square().Sum().Backward() }
		run(backward)
		gradients(m).compare(t, what, history{"experts.0.w": {1, 1}, "experts.1.w": {2, 2}}, 0)
		run(func() { dist.NoSync(s, backward) })
		gradients(m).compare(t, what, history{"experts.0.w": {2, 2}, "experts.1.w": {4, 4}}, 0)
	})
}

func TestReplicasMayTakeUnequalNumbersOfPassesUnderNoSync(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m := newSingle(s, 1, 2)
		ddp.spread(world, m)
		backward := func() { m.W.Tensor().Mean().Backward() }
		for range 3 * world.Rank() {
			dist.NoSync(s, backward)
		}
		backward()
		gradients(m).compare(t, "five passes", history{"w": {1.25, 1.25}}, 0)
	})
}

func TestReductionsOverlapTheBackwardPassWhereRanksDiffer(t *testing.T) {
	const blocks = 6
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m, st, f := newTower(s, blocks, 8), ddp, s.Compile(sherd.FullGraph())
		st.policy.BucketBytes = m.blockBytes()
		st.spread(world, m)
		must(f.Run(func() *sherd.Tensor {
			x := sherd.Rand(s, 2, 8)
			for _, b := range slices.Delete(slices.Clone(m.Blocks), 2+world.Rank(), 3+world.Rank()) {
				x = b.Forward(x)
			}
			x.Sum().Backward()
			return nil
		}))
		if products := hiddenBehind(f)[ir.AllReduce]; len(products) != blocks || slices.Contains(products[:blocks-2], 0) {
			t.Errorf("the reductions run beside %v products", products)
		}
	})
}

func TestACallThatFailsOnOneRankCanBeTriedAgain(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m, f := newSingle(s, 1, 2), s.Compile()
		ddp.spread(world, m)
		for fails := world.Rank(); fails >= 0; fails-- {
			_, err := f.Run(func() *sherd.Tensor {
				m.W.Tensor().Sum().Backward()
				return m.W.Local().Reshape(2 + fails)
			})
			if (err != nil) != (fails > 0) {
				t.Errorf("got the error %v", err)
			}
		}
		gradients(m).compare(t, "after a second try", history{"w": {1, 1}}, 0)
	})
}

// Rank 0 has three rows or targets, whose gradients are 1, and rank 1 one, whose gradient is 5.
func TestAMeanHasTheGradientOfAllRanksElements(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m := newSingle(s, 0, 1)
		st.spread(world, m)
		rank := world.Rank()
		terms := func() *sherd.Tensor { return m.W.Tensor().Mul(sherd.From(s, [][]float32{{1, 1, 1}, {5}}[rank])) }
		for i, loss := range []func() *sherd.Tensor{
			func() *sherd.Tensor { return terms().Mean() },
			func() *sherd.Tensor { return sherd.Stack(1, terms(), terms()).Mean(0).Sum().MulScalar(0.5) },
			func() *sherd.Tensor { // a loop over heads, which share their rows
				shared, loss := terms(), sherd.Scalar(s, float32(0))
				for range 2 {
					loss = loss.Add(shared.MulScalar(0.5).Mean())
				}
				return loss
			},
			func() *sherd.Tensor { return terms().Mean().MulScalar([]float64{1.5, 0.5}[rank]) }, // weighed by hand
			func() *sherd.Tensor {
				mask := sherd.From(s, [][]bool{{true, true, true}, {false, true, false}}[rank])
				return terms().Mul(mask).Sum().Div(mask.Sum())
			},
			func() *sherd.Tensor { // weights that add up to less than one
				weights := sherd.Full(s, sherd.Float32, 0.125, terms().Len())
				return terms().Mul(weights).Sum().Div(weights.Sum())
			},
			func() *sherd.Tensor { return terms().Sum().Div(sherd.Scalar(s, 2)) }, // by the average count
			func() *sherd.Tensor { // a term that only one rank has
				loss := terms().Mean()
				if rank == 0 {
					loss = m.W.Tensor().Square().Mean().Add(loss)
				}
				return loss
			},
			func() *sherd.Tensor {
				logits := m.W.Tensor().Mul(sherd.From(s, []float32{0, float32(2 + 8*rank)})).Broadcast(3, 2)
				return nn.CrossEntropy(logits, sherd.From(s, [][]int32{{0, 0, 0}, {nn.Ignore, 0, nn.Ignore}}[rank]))
			},
		} {
			run(func() { loss().Backward() })
			gradients(m).compare(t, fmt.Sprint(what, ", loss ", i), history{"w": {2}}, 1e-6)
			m.W.SetGrad(nil)
		}
	})
}

// The examples have the gradients 1, 2, 3 and 6, and as many elements.
func TestMeansWithinExamplesCountAlike(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m := newSingle(s, 0, 1)
		st.spread(world, m)
		for _, split := range [][2][]int{{{1, 2}, {3, 6}}, {{6}, {1, 2, 3}}} {
			for _, isSliced := range []bool{false, true} {
				run(func() {
					var losses []*sherd.Tensor
					lengths := split[world.Rank()]
					batch := m.W.Tensor().Mul(sherd.Ones(s, sherd.Float32, len(lengths), 6))
					for i, n := range lengths {
						terms := m.W.Tensor().Broadcast(n)
						if isSliced {
							terms = batch.Slice(0, i, i+1).Slice(1, 0, n)
						}
						losses = append(losses, terms.MulScalar(float64(n)).Mean())
					}
					sherd.Stack(0, losses...).Mean().Backward()
				})
				gradients(m).compare(t, fmt.Sprint(what, split, isSliced), history{"w": {3}}, 1e-6)
				m.W.SetGrad(nil)
			}
		}
	})
}

func TestARunningStatisticIsAllRanksAndACarryIsNot(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		rows := [][]float32{{1, 3}, {8}}[world.Rank()]
		m := &struct {
			W           *single
			Mean, Carry *sherd.State
		}{newSingle(s, 0, 1), sherd.NewState(s, sherd.Float32, 1), sherd.NewState(s, sherd.Float32, 1)}
		st.spread(world, m)
		for range 2 {
			run(func() {
				x := sherd.From(s, rows, len(rows), 1)
				m.Mean.Set(m.Mean.Tensor().Add(x.Mean(0)).MulScalar(0.5))
				m.Carry.Set(m.Mean.Tensor().Add(sherd.From(s, []float32{rows[0], 0}).Slice(0, 0, 1)).Add(x.Mean(0).MulScalar(0)))
			})
		}
		testkit.Close(t, what, append(m.Mean.Tensor().Floats(), m.Carry.Tensor().Floats()...), []float32{3, 3 + rows[0]}, 1e-6)
	})
}

// Rank 0's two micro-batches have three rows each, whose gradients are 1, and rank 1's one row, whose gradient is 5.
func TestALoopOfMeansThatMayBeOverBatchesIsWeighedOrRefused(t *testing.T) {
	rows := [][]float32{{1, 1, 1}, {5}}
	mean := func(w *sherd.Tensor, rank int) *sherd.Tensor {
		return w.Mul(sherd.From(w.Session(), rows[rank])).Mean()
	}
	entropy := func(w *sherd.Tensor, targets ...int32) *sherd.Tensor {
		return nn.CrossEntropy(w.Mul(sherd.From(w.Session(), []float32{0, 2, 0, 2}, 2, 2)), sherd.From(w.Session(), targets))
	}
	for i, c := range []struct {
		loss func(w *sherd.Tensor, rank int) *sherd.Tensor
		want float32 // zero for an error
	}{
		{mean, 0},
		{func(w *sherd.Tensor, rank int) *sherd.Tensor { return entropy(w, 0, []int32{0, nn.Ignore}[rank]) }, 0},
		{func(w *sherd.Tensor, _ int) *sherd.Tensor { return entropy(w, 0, nn.Ignore) }, 2},
		{func(w *sherd.Tensor, rank int) *sherd.Tensor { return mean(w, rank).MulScalar(1.5 - float64(rank)) }, 4}, // weighed by hand
		{func(w *sherd.Tensor, rank int) *sherd.Tensor { return mean(w.Unsqueeze(0), rank) }, 6},                   // of one example
		{func(w *sherd.Tensor, rank int) (loss *sherd.Tensor) {
			w.Session().WithRowIDs(sherd.Arange(w.Session(), len(rows[rank])).AddScalar(float64(3*rank)), func() { loss = mean(w, rank) })
			return loss
		}, 4},
	} {
		for _, stance := range []sherd.Stance{sherd.ForceEager, sherd.DefaultStance} {
			err := job(2, sherd.Options{}, func(s *sherd.Session, world *dist.Group) {
				m := newSingle(s, 0, 1)
				full.spread(world, m)
				s.SetStance(stance)
				must(s.Compile().Run(func() *sherd.Tensor {
					total := sherd.Zeros(s, sherd.Float32)
					for range 2 {
						total = total.Add(c.loss(m.W.Tensor(), world.Rank()))
					}
					total.Backward()
					return nil
				}))
				gradients(m).compare(t, fmt.Sprint("loop ", i), history{"w": {c.want}}, 1e-6)
			})
			if c.want == 0 {
				wantError(t, err, "a loop makes several means", "uneven_test.go")
			} else {
				testkit.Must(t, err)
			}
		}
	}
}

func TestATotalOfOneRanksRowsMayBeCountedButNotApplied(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		rows := [][]float32{{1, 3}, {8, 2, 2}}[world.Rank()]
		m := &struct {
			W            *single
			Total, Scale *sherd.State
		}{newSingle(s, 2, 1), sherd.NewState(s, sherd.Float32, 1), sherd.NewState(s, sherd.Float32, 1)}
		st.spread(world, m)
		x := sherd.From(s, rows, len(rows), 1)
		for range 2 {
			run(func() { m.Total.Set(m.Total.Tensor().Add(x.Sum(0))) })
		}
		testkit.Close(t, what, world.AllReduce(m.Total.Tensor(), dist.Sum).Floats(), []float32{32}, 0)
		scale := func() { x.Div(m.Scale.Tensor().AddScalar(1)) }
		for _, c := range []struct {
			value     func() *sherd.Tensor
			isRefused bool
		}{
			{func() *sherd.Tensor { return x.Abs().Max(0) }, true},
			{func() *sherd.Tensor { return world.AllReduce(x.Max(0), dist.Max) }, false},
			{func() *sherd.Tensor { return m.Total.Tensor().Sqrt() }, true},
			{func() *sherd.Tensor { return m.W.W.Tensor().Sum(0).Reshape(1) }, false},
			{func() *sherd.Tensor { return x.Div(x.Sum()).At(0, 0) }, false}, // a carry
		} {
			run(func() { m.Scale.Set(c.value()) })
			if err := sherd.Try(scale); c.isRefused {
				wantError(t, err, "the state scale", "AllReduce", "uneven_test.go")
			} else {
				testkit.Must(t, err)
			}
		}
	})
}

// Only rank 0 reads the gate, and saves the block's result, before the break.
func TestRanksOnDifferentBranchesGatherAlikeAfterABreak(t *testing.T) {
	for _, reshard := range []dist.Reshard{dist.ReshardInner, dist.ReshardAlways, dist.ReshardNever} {
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
			m := &struct{ Block, Gate, Head *single }{newSingle(s, 1, 2), newSingle(s, 2, 2), newSingle(s, 3, 2)}
			strategy{apply: dist.Shard, policy: dist.Policy{Reshard: reshard, Flat: true}}.spread(world, m.Block, m)
			must(s.Compile().Run(func() *sherd.Tensor {
				x := nn.CallFunc(m.Block, m.Head.W.Tensor(), func(x *sherd.Tensor) *sherd.Tensor { return x.Add(m.Block.W.Tensor()) })
				y := x
				if world.Rank() == 0 {
					y = x.Mul(m.Gate.W.Tensor())
				}
				for range 10 {
					y = y.AddScalar(1)
				}
				y.Floats()
				x.Add(y).Add(m.Head.W.Tensor()).Sum().Backward()
				return nil
			}))
			gradients(m).compare(t, fmt.Sprint("reshard ", reshard), history{"block.w": {2.5, 2.5}, "gate.w": {2, 2}, "head.w": {3.5, 3.5}}, 0)
		})
	}
}

func TestAHookOnAReadThatNothingUsesIsAnError(t *testing.T) {
	inEveryWay(t, 1, func(s *sherd.Session, _ *dist.Group, _ strategy, what string, run func(func())) {
		m := newSingle(s, 1, 1)
		run(func() { m.W.Tensor().OnGrad((*sherd.Tensor).Neg).Sum().Backward() })
		m.W.Tensor().OnGrad((*sherd.Tensor).Neg)
		wantError(t, sherd.Try(m.W.Tensor().Sum().Backward), "a read of", "Param.OnGrad", "uneven_test.go")
		gradients(m).compare(t, what, history{"w": {-1}}, 0)
	})
}

func TestWeighingAMeanLeavesLogitsInChunks(t *testing.T) {
	const rows, classes = 8192, 32768
	for _, st := range []strategy{ddp, full} {
		s, world := fakeRank(t, sherd.Options{}, 4)
		m := nn.NewLinear(s, 16, classes)
		st.spread(world, m)
		must(s.Compile().Run(func() *sherd.Tensor {
			loss := nn.CrossEntropy(nn.Call(m, sherd.Rand(s, rows, 16)), sherd.From(s, make([]int32, rows)))
			loss.Backward()
			return loss
		}))
		if peak := s.Stats().PeakBytes; peak > 4*rows*classes/2 {
			t.Errorf("%s: the peak is %d bytes, and the logits have %d", st.name, peak, 4*rows*classes)
		}
	}
}

func TestThePaddingOfAShardStaysZero(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m := nn.NewLinear(s, 3, 1)
		st.spread(world, m)
		run(func() {
			for _, p := range nn.Params(m) {
				p.SetLocal(p.Local().Div(p.Local()))
				p.SetGrad(p.Local().AddScalar(1))
			}
		})
		if norm := optim.GradNorm(nn.Params(m)).Item(); norm != 4 || m.Bias.Local().IsNaN().Any().Bools()[0] {
			t.Errorf("%s: four gradients of 2 have the norm %v, and the bias is %v", what, norm, m.Bias.Local())
		}
	})
}

func TestRanksSkipAStepTogether(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m := newSingle(s, 1, 2)
		st.spread(world, m)
		opt := optim.NewAdamW(nn.Params(m))
		run(func() {
			loss := m.W.Tensor().Sum().MulScalar([]float64{1, math.NaN()}[world.Rank()])
			loss.Backward()
			opt.StepIf(loss.IsFinite())
		})
		weights(m).compare(t, what, history{"w": {1, 1}}, 0)
	})
}

func TestAHookRunsWhenTheOptimizerReduces(t *testing.T) {
	for ranks := 1; ranks <= 2; ranks++ {
		inEveryWay(t, ranks, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
			m := newSingle(s, 0, 2)
			st.spread(world, m)
			m.W.OnGrad(func(p *sherd.Param) {
				p.SetGrad(p.Grad().Square())
				s.AfterBackward(func() { p.SetGrad(p.Grad().Neg()) })
			})
			opt := optim.NewSGD(nn.Params(m))
			opt.LR = 1
			run(func() {
				for range 3 {
					dist.NoSync(s, m.W.Tensor().Sum().Backward)
				}
				opt.Step()
			})
			weights(m).compare(t, what, history{"w": {9, 9}}, 0)
		})
	}
}

func TestReplicasTakeTheFirstOnesValues(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		table, first := make([]float32, 200), float32(1-world.Rank())
		table[100] = first
		m := &struct {
			Table, Loaded *sherd.Param
			Mean          *sherd.State
		}{sherd.NewParam(s, sherd.Values(table), 200), sherd.NewParam(s, sherd.Init{}, 1), sherd.NewState(s, sherd.Float32, 1)}
		if world.Rank() == 0 {
			m.Loaded.Set(sherd.Ones(s, sherd.Float32, 1))
			m.Mean.Set(sherd.Ones(s, sherd.Float32, 1))
		}
		ddp.spread(world, m)
		got := slices.Concat(m.Table.Local().Floats()[100:101], m.Loaded.Local().Floats(), m.Mean.Tensor().Floats())
		testkit.Close(t, "the first values", got, []float32{1, 1, 1}, 0)

		noise := sherd.RandNormal(s, 1).MulScalar(2)
		m.Loaded.Set(noise)
		(&runner{s: s}).run(true, "", func() { m.Loaded.SetGrad(noise.Detach().Neg()) })
		want := world.Broadcast(noise, 0).Floats()[0]
		testkit.Close(t, "random values", append(m.Loaded.Local().Floats(), m.Loaded.Grad().Floats()...), []float32{want, -want}, 0)
	})
}

func TestReplicasMayUpdateInAnyOrder(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m := &struct{ A, B *single }{newSingle(s, 1, 2), newSingle(s, 2, 2)}
		ddp.spread(world, m)
		params := nn.Params(m)
		for range 2 {
			m.A.W.Tensor().Add(m.B.W.Tensor()).Add(sherd.Rand(s, 2)).Sum().Backward()
			for _, p := range append(params[world.Rank():], params[:world.Rank()]...) {
				p.SetLocal(p.Local().Add(p.Grad()))
				opt := optim.NewSGD([]*sherd.Param{p})
				opt.LR = 0
				opt.Step()
			}
		}
		weights(m).compare(t, "two steps", history{"a.w": {3, 3}, "b.w": {4, 4}}, 0)
	})
}

func TestDriftIsAnErrorAtTheNextBackwardPass(t *testing.T) {
	for _, c := range []struct {
		strategy
		drift func(m *single, opt *optim.SGD, rank int)
		want  string
	}{
		{full, func(_ *single, opt *optim.SGD, rank int) { []func(){opt.Step, opt.ZeroGrad}[rank]() }, "have updated the unit of w differently"},
		{ddp, func(_ *single, opt *optim.SGD, rank int) { opt.LR = float64(rank); opt.Step() }, "or used other settings"},
		{ddp, func(m *single, _ *optim.SGD, rank int) { m.W.Reset(sherd.Constant(float64(rank))) }, "have different values of w"},
		{ddp, func(m *single, opt *optim.SGD, rank int) {
			m.W.SetGrad(m.W.Grad().MulScalar(float64(rank)))
			opt.Step()
		}, "have different values of w"},
	} {
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
			m := newSingle(s, 1, 2)
			c.spread(world, m)
			backward := func() { m.W.Tensor().Sum().Backward() }
			backward()
			c.drift(m, optim.NewSGD(nn.Params(m)), world.Rank())
			wantError(t, sherd.Try(backward), "ranks 0 and 1", c.want)
		})
	}
}

func TestAParameterInNoUnitIsNotTrained(t *testing.T) {
	onRanks(t, 2, func(s *sherd.Session, world *dist.Group) {
		m := &struct{ Block, Head, Own *single }{newSingle(s, 1, 2), newSingle(s, 1, 2), newSingle(s, 1, 2)}
		full.spread(world, m.Block)
		ddp.spread(must(world.Subgroup([]int{world.Rank()}, "")), m.Own)
		params := nn.Params(m)
		m.Block.W.Tensor().Add(m.Head.W.Tensor()).Add(m.Own.W.Tensor()).Sum().Backward()
		wantError(t, sherd.Try(optim.NewSGD(params).Step), "head.w is in no unit")
		wantError(t, sherd.Try(func() { m.Head.W.SetLocal(m.Head.W.Grad()) }), "head.w is in no unit")
		weights(m).compare(t, "after the refusal", history{"block.w": {1, 1}, "head.w": {1, 1}, "own.w": {1, 1}}, 0)
		optim.NewSGD([]*sherd.Param{m.Block.W, m.Own.W}).Step()
	})
}

func TestAJobThatDistributesNothingIsWarnedOnce(t *testing.T) {
	var warnings strings.Builder
	testkit.Must(t, job(2, sherd.Options{Warnings: &warnings}, func(s *sherd.Session, _ *dist.Group) {
		m := newFork(s)
		m.First.Forward(sherd.Ones(s, sherd.Float32, 4)).Sum().Backward()
		optim.NewSGD(nn.Params(m)).Step()
	}))
	if strings.Count(warnings.String(), "is in no unit") != 1 {
		t.Errorf("the warnings are %q", &warnings)
	}
}

func TestRanksThatMixUpParametersOfOneShapeGetAnError(t *testing.T) {
	for _, use := range []func(*nn.BatchNorm){
		func(m *nn.BatchNorm) { m.Forward(sherd.Ones(m.Weight.Session(), sherd.Float32, 2, 2)) },
		func(m *nn.BatchNorm) { dist.Whole(m.Weight, m.Weight.Local()) },
	} {
		wantError(t, job(2, sherd.Options{}, func(s *sherd.Session, world *dist.Group) {
			m := &[2]*nn.BatchNorm{nn.NewBatchNorm(s, 2), nn.NewBatchNorm(s, 2)}
			full.spread(world, m)
			use(m[world.Rank()])
		}), "ranks 0 and 1 disagree", "0.weight", "1.weight")
	}
}

// The batch is 1, 3 and 8, with a mean of 4 and a variance of 26/3.
func TestBatchNormUsesAllRanksRows(t *testing.T) {
	inEveryWay(t, 2, func(s *sherd.Session, world *dist.Group, st strategy, what string, run func(func())) {
		m, rows := nn.NewBatchNorm(s, 1), [][]float32{{1, 3}, {8}}[world.Rank()]
		m.Momentum, m.Epsilon = 1, 1.0/3
		st.spread(world, m)
		var y *sherd.Tensor
		run(func() { y = m.Forward(sherd.From(s, rows, len(rows), 1)).Keep() })
		got := slices.Concat(y.Floats()[:1], m.RunningMean.Tensor().Floats(), m.RunningVar.Tensor().Floats())
		testkit.Close(t, what, got, []float32{(rows[0] - 4) / 3, 4, 13}, 1e-6)
	})
}
