package behaviour

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// newRowsRig has NaN in its unused memory.
func newRowsRig(t *testing.T, backend sherd.Backend) *rig {
	r := newRig(t, backend)
	bridge.Session(r.s).Executor().FillUnused.Store(true)
	return r
}

func TestPackedTrainingCompilesOnceAndEqualsFixedSizes(t *testing.T) {
	batches := [][]int{{9, 4}, {3}, {30, 50}, {5, 2, 17, 8}, {2, 2}, {40}, {11, 21}, {3, 3, 3}, {60, 7}, {4}}
	train := func(r *rig, varying bool, dtype sherd.DType, opts ...sherd.CompileOption) {
		m, number := testkit.NewPacked(r.s), 0
		opt, run := optim.NewSGD(nn.Params(m)), r.function(append(opts, sherd.FullGraph())...)
		opt.LR, opt.Momentum = 0.1, 0.5
		for i, lengths := range batches {
			var examples []testkit.Example
			for _, length := range lengths {
				examples, number = append(examples, testkit.Example{Number: number, Length: length}), number+1
			}
			if i == 4 {
				r.s.ResetStats()
			}
			r.note("loss", run(func() (loss *sherd.Tensor) {
				r.s.Autocast(dtype, func() { loss = m.Loss(r.s, examples, varying) })
				loss.Backward()
				if i%2 == 1 { // two batches make an update
					optim.ClipNorm(nn.Params(m), 1)
					opt.Step()
				}
				return loss
			}))
		}
		r.noteModel(m)
	}
	want := newRig(t, nil)
	train(want, false, sherd.Float32)
	for name, way := range map[string]struct {
		backend sherd.Backend
		opts    []sherd.CompileOption
	}{
		"uncompiled": {}, "fused": {backend: sherd.Fused}, "unfused": {backend: sherd.AOTEager}, "op by op": {backend: sherd.Eager},
		"checked":                {sherd.Fused, []sherd.CompileOption{sherd.Check()}},
		"chunked and recomputed": {sherd.Fused, []sherd.CompileOption{stressMemory(2)}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRowsRig(t, way.backend)
			train(r, true, sherd.Float32, way.opts...)
			r.equals(want)
			r.compiled(0, 0)
		})
	}
	t.Run("bfloat16", func(t *testing.T) {
		r := newRowsRig(t, sherd.Fused)
		train(r, true, sherd.BFloat16, stressMemory(1))
		for i := range batches {
			testkit.Close(t, "loss", r.noted[i], want.noted[i], 2e-2)
		}
		r.compiled(0, 0)
	})
}

// rowsProgram computes on x, which is [count, 6], and on a parameter [6, 6].
type rowsProgram func(r *rig, x, weight *sherd.Tensor) *sherd.Tensor

// run notes the program's results and gradients at several counts, and returns how many graphs all but the first have compiled.
func (program rowsProgram) run(r *rig, varying bool, opts ...sherd.CompileOption) (graphs int) {
	const bound = 50
	weight, run := sherd.NewParam(r.s, sherd.Values(waveData(1, 36)), 6, 6), r.function(opts...)
	for i, count := range []int{17, 2, bound, 6, 36, 1} {
		if i == 1 {
			r.s.ResetStats()
		}
		graphs = r.s.Stats().Graphs // a count of 1 compiles apart
		y := run(func() *sherd.Tensor {
			var x *sherd.Tensor
			if varying {
				x = sherd.FromRows(r.s.Rows(count, bound), waveData(count, count*6), 6)
			} else {
				x = r.wave(count, count, 6)
			}
			y := program(r, x, weight.Tensor())
			y.Sin().Sum().Backward()
			return y.Detach()
		})
		r.note(fmt.Sprint("result ", y.Type()), y)
		r.note("gradient", weight.Grad())
		weight.SetGrad(nil)
	}
	return graphs
}

func (program rowsProgram) check(t *testing.T, pins bool, opts ...sherd.CompileOption) {
	want := newRig(t, nil)
	program.run(want, false)
	for _, backend := range []sherd.Backend{nil, sherd.Fused, sherd.Eager} {
		r := newRowsRig(t, backend)
		graphs := program.run(r, true, opts...)
		r.equals(want)
		if pinned := strings.Contains(r.log.String(), "pinned size"); backend != nil && (pinned != pins || !pins && graphs > 0) {
			t.Errorf("other counts have compiled %d graphs:\n%s", graphs, &r.log)
		}
	}
}

func goDouble(pure bool) sherd.GoFunc {
	return sherd.GoFunc{
		Pure: pure, Type: func(in []sherd.Type) (sherd.Type, error) { return in[0], nil },
		Run: func(in []*sherd.Tensor) (*sherd.Tensor, error) {
			values := in[0].Floats()
			return sherd.From(in[0].Session(), values, in[0].Shape()...).Add(in[0].CumSum(1)), nil
		},
	}
}

func TestRowsVaryWithoutACompile(t *testing.T) {
	for name, program := range map[string]rowsProgram{
		"means": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			y := x.MatMul(w)
			return y.Sub(y.Mean(0)).Mul(y.Var(0).AddScalar(1)).Add(y.Mean()).Add(y.LogSumExp(0))
		},
		"extremes": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return w.Mul(x.Max(0)).Add(x.ArgMin(0)).Add(x.Mul(w.At(0, 0)).Min())
		},
		"softmax over rows": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Softmax(0).Add(x.MatMul(w.At(0, 1)).LogSoftmax(-1).Unsqueeze(1))
		},
		"Go code reads the length": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Reshape(x.Dim(0)*2, 3).Tanh().Reshape(1, x.Dim(0), -1).DivScalar(float64(x.Len()))
		},
		"dropout": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Dropout(0.3).Unsqueeze(0).Dropout(0.2)
		},
		"a product over the rows": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			y := x.MatMul(w)
			return y.Transpose(0, 1).MulScalar(0.1).MatMul(y.Tanh())
		},
		"the last row":        func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return x.MatMul(w).Window(0, x.Dim(0)-1, 1) },
		"a transposed result": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return w.MatMul(x.Transpose(0, 1)).Transpose(0, 1) },
		"the first and last rows": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			y := x.MatMul(w)
			return y.At(0, 0).Mul(y.Unsqueeze(0).At(1, -1)).Add(y.At(0, y.Dim(0)-1))
		},
		"rows chosen by their values": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Take(0, x.ArgMax(0).Quo(x.Abs().Max().Cast(sherd.Int32).AddScalar(1)))
		},
		"a recurrence over a batch": func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
			lstm := nn.NewLSTM(r.s, 3, 2, nn.RecurrentOptions{Layers: 2})
			y, last := lstm.Run(x.MatMul(w).Reshape(-1, 2, 3), nil, nn.RecurrentState{})
			y, last = lstm.Run(y.Pad(2, 0, 1), nil, last)
			return y.At(1, 0).Add(last.Cell.At(0, 1))
		},
		"stacks, and their sums": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			y := x.MatMul(w)
			both := sherd.Stack(0, y, y.Sin(), x).Pad(0, 1, 0)
			return both.Mean(0).Add(both.Max(1).Sum(0)).Add(both.Sum(2).At(0, 1).Unsqueeze(1)).Add(y.Transpose(0, 1).Mean(1)).Add(both.Mean())
		},
		"layers on a stack": func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
			both := sherd.Stack(0, x, x.MatMul(w)).Mul(w.Slice(0, 0, 2).Unsqueeze(1)).MatMul(w)
			both = (&nn.RMSNorm{Epsilon: 1}).Forward((&nn.LayerNorm{Epsilon: 1}).Forward(nn.Project(both, w)))
			return both.Softmax(0).Add(both.LogSoftmax(2)).Mul(both.Sum(1, 2).Add(both.Max(1, 2)).Reshape(2, 1, 1)).Sum(0)
		},
		"einsum": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return sherd.Einsum("ni,nj->ij", sherd.Einsum("ni,ji->nj", x, w), x).DivScalar(float64(x.Len()))
		},
		"a product for each row": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.Reshape(-1, 2, 3).MatMul(w.Slice(0, 0, 3).Unsqueeze(0)).MatMul(x.Unsqueeze(2))
		},
		"attention on one row": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			q := x.MatMul(w).Reshape(1, -1, 2, 3)
			return nn.Attention(q, q, x.Reshape(q.Shape()...), nn.AttentionOptions{Causal: true, Window: 9})
		},
		"attention on a batch": func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
			q := nn.NewRotary(sherd.Arange(r.s, 3), []float32{0.5}).Forward(x.MatMul(w).Reshape(-1, 3, 1, 2))
			return nn.Attention(q, q, q, nn.AttentionOptions{Mask: r.wave(2, 3, 3), Dropout: 0.2})
		},
		"a learned bias": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			q := x.MatMul(w).Reshape(-1, 3, 1, 2)
			return nn.Attention(q, q, q, nn.AttentionOptions{Mask: w.Slice(0, 0, 3).Slice(1, 0, 3), Dropout: 0.2})
		},
		"hooks and breaks": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			y := x.MatMul(w).OnGrad(func(grad *sherd.Tensor) *sherd.Tensor { return grad.MulScalar(math.Cos(grad.Mean().Item())) })
			last := y.Transpose(0, 1).Floats()[y.Len()-1]
			return y.Peek(func(*sherd.Tensor) {}).MulScalar(float64(last))
		},
		"Go functions": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return goDouble(false).Apply(goDouble(true).Apply(x)).MatMul(w)
		},
		"indices that the host cannot know": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			index := x.Abs().MulScalar(5).Cast(sherd.Int32)
			return x.MatMul(w).Gather(1, index).ScatterAdd(1, index, x).Add(w.Take(0, index.At(1, 0)))
		},
	} {
		t.Run(name, func(t *testing.T) { program.check(t, false) })
	}
}

func TestChunksOfRowsThatVaryEqualWholeLogits(t *testing.T) {
	logits := func(x, w *sherd.Tensor) *sherd.Tensor {
		return nn.Project(x.Mul(w.At(0, 0)), sherd.Concat(0, w, w.Sin(), w.Cos())).Add(sherd.Concat(0, w.At(0, 1), w.At(0, 2), w.At(0, 3)))
	}
	for name, program := range map[string]rowsProgram{
		"a bias": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return nn.CrossEntropies(logits(x, w), x.ArgMax(1)) },
		"a mean": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return nn.CrossEntropy(logits(x, w), x.ArgMax(1)) },
		"several rows for each count": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
			rows := x.Unsqueeze(1).Mul(w.Slice(0, 0, 3).Detach())
			return nn.CrossEntropies(logits(rows, w), rows.ArgMax(2))
		},
		"a softmax": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return logits(x, w).LogSoftmax(1).Mean(1) },
	} {
		for _, stress := range []int{1, 5} {
			t.Run(fmt.Sprint(name, stress), func(t *testing.T) {
				var dump strings.Builder
				program.check(t, false, stressMemory(stress), sherd.DumpPasses(&dump))
				if !strings.Contains(dump.String(), "piecewise") {
					t.Error("the logits are whole")
				}
			})
		}
	}
}

func TestAnOpWithNoRulePinsTheSize(t *testing.T) {
	for name, program := range map[string]rowsProgram{
		"flip":   func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return x.MatMul(w).Flip(0).Mul(x) },
		"slice":  func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return x.MatMul(w).Slice(0, 0, 1) },
		"concat": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return sherd.Concat(0, x, w) },
		"cumsum": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return x.MatMul(w).CumSum(0) },
		"square": func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor { return x.MatMul(w).MatMul(x.Transpose(0, 1)) },
		"fixed size": func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Add(sherd.Arange(r.s, x.Dim(0)).Unsqueeze(1))
		},
		"another count": func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
			return x.MatMul(w).Add(r.s.Rows(x.Dim(0), 50).Arange().Unsqueeze(1))
		},
	} {
		t.Run(name, func(t *testing.T) { program.check(t, true) })
	}
}

func TestScoresPinOnlyTheirColumns(t *testing.T) {
	scores := func(r *rig, x, w *sherd.Tensor) *sherd.Tensor {
		others := sherd.FromRows(r.s.Rows(5, 9), waveData(1, 5*6), 6).MatMul(w)
		return x.MatMul(others.Transpose(0, 1)).Add(nn.Project(x.Sin(), others)).LogSoftmax(1)
	}
	want, r := newRig(t, nil), newRowsRig(t, sherd.Fused)
	rowsProgram(scores).run(want, false)
	if graphs := rowsProgram(scores).run(r, true); graphs > 0 {
		t.Errorf("other counts have compiled %d graphs:\n%s", graphs, &r.log)
	}
	r.equals(want)
}

func TestAPinNamesItsLine(t *testing.T) {
	r := newRowsRig(t, sherd.Fused)
	f, line := r.compile(), ""
	for count := 2; count < 6; count++ {
		r.run(f, func() *sherd.Tensor {
			line = nextLine()
			return r.s.Rows(count, 8).Arange().Flip(0)
		})
		if warnings := strings.Count(r.warnings.String(), line); warnings != min(count-2, 1) {
			t.Errorf("after %d compiles the warnings are %q", count-1, &r.warnings)
		}
	}
	r.says(r.log.String(), "pinned size: flip at", line)
}

func TestBadRowsAreRefused(t *testing.T) {
	r := newRig(t, sherd.Fused)
	f := r.compile()
	take := func(count int, index int32) error {
		return errorOf(f.Run(func() *sherd.Tensor { return r.s.Rows(count, 8).Arange().Take(0, sherd.From(r.s, []int32{index})) }))
	}
	testkit.Must(t, take(5, 4))
	r.refused(take(4, 4), "index 4 is outside 0 to 3")
	r.refused(take(9, 4), "count 9", "bound of 8")
	r.refused(take(0, 4), "count is 0")
	r.refuses(func() { sherd.FromRows(r.s.Rows(3, 8), []int32{1, 2}) }, "has 3 elements")
	r.refuses(func() { sherd.FromRows(nil, []int32{1, 2}) }, "nil")
	r.refuses(func() { r.s.Rows(3, 8).Arange().Add(sherd.Arange(r.s, 8)) }, "int32[3]", "int32[8]")
}

func TestResultsKeepTheirCountFromCallToCall(t *testing.T) {
	r := newRowsRig(t, sherd.Fused)
	weight, first, second := r.param(2), r.compile(), r.compile()
	for _, count := range []int{300, 2, 400} {
		rows := r.s.Rows(count, 400)
		x := rows.Arange().Cast(sherd.Float32)
		y := r.run(first, func() *sherd.Tensor { return x.Mul(weight.Tensor()).Unsqueeze(1).Broadcast(count, 2).Transpose(0, 1) })
		r.run(second, func() *sherd.Tensor {
			y.Transpose(0, 1).Div(x.AddScalar(1).Unsqueeze(1)).Mul(rows.Arange().AddScalar(1).Unsqueeze(1)).Mean().Backward()
			return nil
		})
		r.holds(y.At(0, 1).At(0, -1), float32(2*count-2))
		testkit.Close(t, "the gradient", weight.Grad().Floats(), []float32{float32(count-1) / 2}, 1e-5)
		weight.SetGrad(nil)
	}
	r.compiled(2, 0)
}

func TestHeadStartWaitsForTheCounts(t *testing.T) {
	program := rowsProgram(func(_ *rig, x, w *sherd.Tensor) *sherd.Tensor {
		for range 20 {
			x = x.MatMul(w).MulScalar(0.2).Tanh()
		}
		return x
	})
	want, r := newRig(t, nil), newRowsRig(t, sherd.Fused)
	bridge.Session(r.s).Executor().ForceHeadStarts.Store(true)
	program.run(want, false)
	program.run(r, true)
	r.equals(want)
}

func TestMemoryIsPlannedAtTheBound(t *testing.T) {
	const bound, width = 4096, 64
	step := func(s *sherd.Session, f *sherd.Compiled, model nn.Sequential, count int) func() error {
		return func() error {
			return errorOf(f.Run(func() *sherd.Tensor {
				model.Forward(sherd.FromRows(s.Rows(count, bound), waveData(0, count*width), width)).Square().Mean().Backward()
				return nil
			}))
		}
	}
	plan := func(count int, opts ...sherd.CompileOption) *sherd.Plan {
		s := testkit.Open(t, sherd.Options{Fake: true})
		p, err := s.Plan(step(s, s.Compile(opts...), deepMLP(s, width), count))
		testkit.Must(t, err)
		return p
	}
	peak := plan(bound).PeakBytes
	if short := plan(2).PeakBytes; short != peak {
		t.Errorf("the peak is %d bytes at the bound, but %d at a count of 2", peak, short)
	}
	if p := plan(2, sherd.MemoryBudget(peak*2/3)); p.PeakBytes > peak*2/3 || p.RecomputedBytes == 0 {
		t.Errorf("under a budget of %d bytes:\n%s", peak*2/3, p)
	}
}

func TestAProfileCountsTheLiveRows(t *testing.T) {
	r := newRowsRig(t, sherd.Fused)
	f, weight := r.compile(), r.wave(0, 10, 10)
	profile, err := r.s.Profile(func() error {
		return errorOf(f.Run(func() *sherd.Tensor { return sherd.FromRows(r.s.Rows(3, 1000), waveData(0, 30), 10).MatMul(weight) }))
	})
	testkit.Must(t, err)
	var trace strings.Builder
	testkit.Must(t, profile.WriteTrace(&trace))
	r.says(trace.String(), `"flops":600`, `"bytes":640`)
}

func TestPaddingDoesNotReachACount(t *testing.T) {
	r := newRowsRig(t, sherd.Fused)
	y, err := sherd.RunBucketed(r.compile(), make([]float32, 5), []int{5}, []int{0}, func(x *sherd.Tensor) *sherd.Tensor {
		return x.Add(r.s.Rows(x.Dim(0), 8).Arange().Sum())
	})
	testkit.Must(t, err)
	r.holds(y, 10, 10, 10, 10, 10)
}

func TestAFloat16ProductSumsOverRowsThatVary(t *testing.T) {
	s := testkit.OpenWithNaN(t, sherd.Options{})
	gram := func() *sherd.Tensor {
		x := sherd.FromRows(s.Rows(3, 41), []float32{1, 2, 3, 4, 5, 6}, 2).Cast(sherd.Float16)
		return x.Transpose(0, 1).MatMul(x)
	}
	compiled, err := s.Compile().Run(gram)
	testkit.Must(t, err)
	for _, got := range []*sherd.Tensor{gram(), compiled} {
		testkit.Close(t, "the product", got.Floats(), []float32{35, 44, 44, 56}, 0)
	}
}
