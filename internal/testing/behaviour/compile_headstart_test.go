package behaviour

import (
	"slices"
	"sync"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

func TestHeadStartWaitsUntilItsIndicesAreProved(t *testing.T) {
	r := newRig(t, sherd.Fused)
	bridge.Session(r.s).Executor().ForceHeadStarts.Store(true)
	table, f := sherd.NewParam(r.s, sherd.Normal(1), 16, 8), r.compile()
	table.SetFrozen(true)
	call := func(id int32) error {
		return errorOf(f.Run(func() *sherd.Tensor {
			weight, ids := table.Tensor(), sherd.From(r.s, []int32{1, 2, 3, 4, 5, 6, 7, id})
			positions := sherd.Arange(r.s, 8) // an op after all that the lookup reads, and before the lookup
			x := weight.Take(0, ids)
			for range 8 {
				x = x.MatMul(x).Tanh()
			}
			return x.Add(positions)
		}))
	}
	for range 3 {
		testkit.Must(t, call(2))
	}
	r.refused(call(123456789), "outside 0 to 15")
	testkit.Must(t, call(2))
}

func deepMLP(s *sherd.Session, width int) (model nn.Sequential) {
	for range 16 {
		model = append(model, nn.NewLinear(s, width, width), nn.Func((*sherd.Tensor).GELU))
	}
	return model
}

func TestHeadStartFollowsAPlanThatIsMadeAgain(t *testing.T) {
	const rows, width, activation = 1024, 16, 1024 * 16 * 4
	train := func(headStarts bool, budget int64) (*rig, int64) {
		r := newRig(t, sherd.Fused)
		bridge.Session(r.s).Executor().ForceHeadStarts.Store(headStarts)
		model := deepMLP(r.s, width)
		opt, f := optim.NewSGD(nn.Params(model)), r.compile(sherd.MemoryBudget(budget))
		steps := func(n int) {
			for i := range n {
				r.note("loss", r.run(f, func() *sherd.Tensor {
					loss := model.Forward(r.wave(i, rows, width)).Square().Mean()
					loss.Backward()
					opt.Step()
					return loss
				}))
			}
		}
		steps(2)
		peak := r.s.Stats().PeakBytes
		bridge.Session(r.s).Executor().Memory.Trim()
		other := sherd.Ones(r.s, sherd.Float32, 3*activation/4).Exp()
		steps(2)
		r.run(f, func() *sherd.Tensor { return nil }) // after another kind of call, the head start is made anew
		steps(20)
		r.note("other tensor", other)
		if got := r.s.Stats().PeakBytes; budget > 0 && got > budget {
			t.Errorf("the peak is %d in a budget of %d", got, budget)
		}
		r.noteModel(model)
		return r, peak
	}
	want, peak := train(false, 0)
	got, _ := train(true, peak+activation/2)
	got.says(got.log.String(), "planning a graph again")
	got.equals(want)
}

func TestConcurrentCallsSurviveEvictionAndReset(t *testing.T) {
	r := newRig(t, sherd.Fused)
	bridge.Session(r.s).Executor().ForceHeadStarts.Store(true)
	model, f := stackOf(r.s, 6), r.compile(sherd.MaxTraces(2))
	forward := func(phase, rows int) (y *sherd.Tensor) {
		r.s.NoGrad(func() { r.s.Autocast(sherd.BFloat16, func() { y = model.Forward(r.wave(phase, rows, 4)) }) })
		if rows == 3 {
			y.Floats() // a break
		}
		return y
	}
	var callers sync.WaitGroup
	for caller := range 4 {
		callers.Go(func() {
			for i := range 60 {
				rows := 1 + max(i-30, 0)*caller%4 // at first all calls are alike, and so get head starts
				y, err := f.Run(func() *sherd.Tensor { return forward(caller+i, rows) })
				if err != nil {
					t.Error(err)
					return
				}
				testkit.Close(t, "result", y.Floats(), forward(caller+i, rows).Floats(), 1e-2)
				if i == 45 {
					f.Reset()
				}
			}
		})
	}
	callers.Wait()
}

// The core is stopped wherever it happens to be: before its first step, half-way, or at its end.
func TestAnIdleCoreChangesNoResult(t *testing.T) {
	train := func(threads int) (weights []float32) {
		s := testkit.Open(t, sherd.Options{Seed: 1, Threads: threads, Device: "cpu"})
		model, f := stackOf(s, 24), s.Compile()
		opt := optim.NewAdamW(nn.Params(model))
		for i := range 400 {
			loss, err := f.Run(func() *sherd.Tensor {
				y := model.Forward(sherd.From(s, waveData(i, 32), 8, 4))
				if i%3 == 0 {
					testkit.Must(t, bridge.Session(s).Device().Sync()) // waits for the core's last step
				}
				switch i {
				case 20:
					y = y.Neg()
				case 90:
					y.MatMul(y) // fails
				case 100:
					y.Floats()
				}
				loss := y.Square().Mean()
				loss.Backward()
				opt.Step()
				return loss
			})
			if (err != nil) != (i == 90) {
				t.Fatalf("call %d: %v", i, err)
			} else if err == nil {
				weights = append(weights, loss.Floats()...)
			}
		}
		for _, p := range nn.Params(model) {
			weights = append(weights, p.Tensor().Floats()...)
		}
		return weights
	}
	testkit.Close(t, "losses and weights", train(2), train(1), 0)
}

// Each change comes after many calls without one, when the core has run ahead of the recording on what it expects.
func TestAnIdleCoresWrongGuessChangesNoResult(t *testing.T) {
	train := func(threads int) (results []float32) {
		s := testkit.Open(t, sherd.Options{Seed: 1, Threads: threads, Device: "cpu"})
		first, second, f := stackOf(s, 12), stackOf(s, 12), s.Compile()
		opt := optim.NewAdamW(slices.Concat(nn.Params(first), nn.Params(second)))
		scale, offset, bias := 1.0, sherd.Ones(s, sherd.Float32, 128, 4).Tanh(), sherd.Ones(s, sherd.Float32, 128, 4).Exp()
		var kept *sherd.Tensor
		for i := range 100 {
			meanwhile := func() {}
			switch i {
			case 10, 70, 71:
				scale /= 2
			case 20:
				offset = offset.Neg()
			case 30: // the new tensor takes the memory of the old
				bias.Free()
				bias = sherd.Ones(s, sherd.Float32, 128, 4).Sin()
			case 40: // the next update goes to a copy
				kept = nn.Params(second)[2].Tensor().Detach()
			case 80:
				offset, bias = bias, offset
			case 6: // another goroutine is half-way through writing a weight in place, and the call waits for it
				next := bridge.Param(nn.Params(second)[8]).Var().Replace()
				meanwhile = func() {
					var writer sync.WaitGroup
					writer.Go(func() {
						testkit.Must(t, next.Write(make([]byte, 4*4*4), 0))
						next.Commit()
					})
					writer.Wait()
				}
			}
			loss, err := f.Run(func() *sherd.Tensor {
				y := first.Forward(sherd.From(s, waveData(i, 512), 128, 4))
				testkit.Must(t, bridge.Session(s).Device().Sync()) // waits for the core's last step
				meanwhile()
				loss := second.Forward(y.MulScalar(scale).Add(offset).Tanh().Sub(bias)).Square().Mean()
				loss.Backward()
				opt.Step()
				return loss
			})
			testkit.Must(t, err)
			if i%2 == 0 { // otherwise the next call begins beside this one's end
				results = append(results, loss.Floats()...)
			}
		}
		for _, p := range nn.Params(second) {
			results = append(results, p.Tensor().Floats()...)
		}
		return append(results, kept.Floats()...)
	}
	testkit.Close(t, "losses and weights", train(2), train(1), 0)
}

func TestHeadStartYieldsToAnOptimizersNewState(t *testing.T) {
	peak := func(budget int64) int64 {
		const calls, rows, width = 30, 64, 32
		r := newRig(t, sherd.Fused)
		bridge.Session(r.s).Executor().ForceHeadStarts.Store(true)
		model := deepMLP(r.s, width)
		opt, f := optim.NewAdamW(nn.Params(model)), r.compile(sherd.MemoryBudget(budget))
		for i := range calls {
			r.run(f, func() *sherd.Tensor {
				model.Forward(r.wave(i, rows, width)).Square().Mean().Backward()
				if i == calls-1 {
					opt.Step()
				}
				return nil
			})
		}
		return r.s.Stats().PeakBytes
	}
	budget := peak(0) * 9 / 10
	if got := peak(budget); got > budget {
		t.Errorf("the peak is %d in a budget of %d", got, budget)
	}
}

func TestResultsThatLeaveEarlyEqualTheOthers(t *testing.T) {
	results := func(early bool) (all []float32) {
		r := newRig(t, sherd.Fused)
		bridge.Session(r.s).Executor().ForceHeadStarts.Store(early)
		model, f := stackOf(r.s, 4), r.compile()
		opt := optim.NewAdamW(nn.Params(model))
		for step := range 4 {
			got, err := f.RunAll(func() []*sherd.Tensor {
				y := model.Forward(r.wave(step, 8, 4))
				loss := y.Square().Mean()
				loss.Backward()
				opt.Step()
				return []*sherd.Tensor{y.Sum(), loss, nn.Params(model)[0].Tensor().Sum()}
			})
			testkit.Must(t, err)
			for _, x := range got {
				all = append(all, float32(x.Item()))
			}
		}
		return all
	}
	testkit.Close(t, "results", results(true), results(false), 0)
}
