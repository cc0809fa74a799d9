package optest

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

var fp8Ops = []ir.Op{ir.ToFP8, ir.FromFP8, ir.FP8MatMul, ir.ScaledMatMul, ir.FP8Grouped, ir.ScaledGrouped}

// Op by op the codes are stored and loaded, and fused they are rounded in registers.
func TestFP8CastsMatchPyTorch(t *testing.T) {
	fixtures := readFixtures(t, "fp8")
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for _, dtype := range []ir.DType{ir.Float8E4M3, ir.Float8E5M2} {
			k := fixtures[dtype.String()][0]
			for i, x := range k.tensors[0].Data {
				if got, want := ir.Nearest(dtype, x), k.Results[0].Data[i]; fmt.Sprint(got) != fmt.Sprint(want) {
					t.Fatalf("%s holds %g as %g, want %g", dtype, x, got, want)
				}
			}
			t.Run(dtype.String(), func(t *testing.T) {
				inModes(t, s, allBackends[:1], func() []*tensor {
					c := contextOf(s)
					return []*tensor{bridge.Tensor(c.Float(c.Cast(bridge.Value(k.tensors[0].upload(s)), dtype)).(*engine.Value))}
				}, func(mode string, got []*tensor) {
					if err := difference(got[0], &k.Results[0].Array, tolerance{signedZeros: true}); err != nil {
						t.Errorf("%s: %v", mode, err)
					}
				})
			})
		}
	})
}

// linearInFP8 returns a layer's result, and the gradients of its input and its weight.
func linearInFP8(flags ir.Flags, x, w, dy *tensor) []*tensor {
	x, w = x.RequireGrad(), w.RequireGrad()
	a := ir.Attrs{DType: x.DType(), Flags: ir.TransposeRight | flags}
	y := bridge.Tensor(engine.For("linear", bridge.Value(x)).With(ir.FP8MatMul, a, bridge.Value(x), bridge.Value(w)).(*engine.Value))
	return append([]*tensor{y.Detach()}, y.Mul(dy).Gradients(x, w)...)
}

// differenceByRows allows each element a part of its row's greatest, since rows have scales of their own.
func differenceByRows(got *tensor, want *ir.Array) error {
	part, width := 1e-6, want.Of.Dim(1)
	if testkit.Device() == "cuda" { // whose tensor cores add FP8 with 14 bits
		part = 2e-3
	}
	if ir.IsNarrow(got.DType()) {
		part += unitOf(got.DType())
	}
	greatest := 0.0
	for i, x := range download(got).Data {
		if row := want.Data[i:]; i%width == 0 {
			greatest = max(slices.Max(row[:width]), -slices.Min(row[:width]))
		}
		if !(math.Abs(x-want.Data[i]) <= part*greatest) {
			return fmt.Errorf("element %d of row %d is %g, want %g", i%width, i/width, x, want.Data[i])
		}
	}
	return nil
}

func TestFP8ProductsMatchPyTorch(t *testing.T) {
	k, s := readFixtures(t, "fp8")["linear"][0], testkit.OpenWithNaN(t, sherd.Options{})
	for _, dtype := range []ir.DType{ir.Float32, ir.BFloat16} {
		for flags, results := range map[ir.Flags][3]int{0: {0, 1, 2}, ir.Invariant: {0, 1, 3}} {
			t.Run(fmt.Sprint(dtype, flags), func(t *testing.T) {
				operand := func(i int) *tensor { return k.tensors[i].upload(s).Cast(dtype) }
				inModes(t, s, allBackends[:1], func() []*tensor { return linearInFP8(flags, operand(0), operand(1), operand(2)) }, func(mode string, got []*tensor) {
					for i, result := range results {
						if err := differenceByRows(got[i], &k.Results[result].Array); err != nil {
							t.Errorf("%s: result %d: %v", mode, i, err)
						}
					}
				})
			})
		}
	}
}

func TestFP8ProductsAddThemselvesToAGradient(t *testing.T) {
	k, s := readFixtures(t, "fp8")["linear"][0], testkit.OpenWithNaN(t, sherd.Options{})
	sum, err := s.Compile().Run(func() *tensor {
		operand := func(i int) *tensor { return k.tensors[i].upload(s).Cast(sherd.Float32) }
		gradient := func(times float64) *tensor {
			return linearInFP8(0, operand(0), operand(1), operand(2).MulScalar(times))[2]
		}
		return gradient(-1).Add(gradient(2))
	})
	testkit.Must(t, err)
	testkit.Must(t, differenceByRows(sum, &k.Results[2].Array))
}

// The sides end within a GPU's tiles, and the last shape has no kernel there.
func TestFP8ProductsFollowRowsThatVary(t *testing.T) {
	s, plain, random := testkit.OpenWithNaN(t, sherd.Options{}), testkit.Open(t, sherd.Options{Device: "cpu"}), rand.New(rand.NewPCG(1, 2))
	for _, sides := range [][2]int{{144, 272}, {40, 24}} {
		in, out := sides[0], sides[1]
		draw := func(rows, width int) []float32 {
			values := make([]float32, rows*width)
			for i := range values {
				values[i] = float32(math.Ldexp(random.NormFloat64(), -i/width%13))
			}
			return values
		}
		f := s.Compile(sherd.FullGraph())
		compiled := s.Stats().Graphs
		for _, count := range []int{300, 2, 16, 129, 255} {
			x, w, dy := draw(count, in), draw(out, in), draw(count, out)
			got, err := f.RunAll(func() []*tensor {
				rows := s.Rows(count, 300)
				return linearInFP8(0, sherd.FromRows(rows, x, in), sherd.From(s, w, out, in), sherd.FromRows(rows, dy, out))
			})
			testkit.Must(t, err)
			for i, want := range linearInFP8(0, sherd.From(plain, x, count, in), sherd.From(plain, w, out, in), sherd.From(plain, dy, count, out)) {
				if err := differenceByRows(got[i], download(want)); err != nil {
					t.Errorf("%d rows by %v: result %d: %v", count, sides, i, err)
				}
			}
		}
		if graphs := s.Stats().Graphs - compiled; graphs != 1 {
			t.Errorf("the counts took %d graphs", graphs)
		}
	}
}

// A huge value, or one that is not finite, goes into row 0 of an operand.
func TestFP8HidesNoExtremeValue(t *testing.T) {
	s, random := testkit.Open(t, sherd.Options{}), rand.New(rand.NewPCG(1, 2))
	f := s.Compile()
	run := func(change func(operands []*ir.Array)) (results [][]float64) {
		var operands []*ir.Array
		for range 3 {
			operands = append(operands, ref.Draw(random, ir.Draw{Type: ir.Type{DType: ir.BFloat16, Shape: ir.Dims(32, 32)}, Low: 0.001, High: 0.01}))
		}
		change(operands)
		got, err := f.RunAll(func() []*tensor {
			return linearInFP8(0, upload(s, operands[0]), upload(s, operands[1]), upload(s, operands[2]))
		})
		testkit.Must(t, err)
		return [][]float64{download(got[0]).Data, download(got[1]).Data, download(got[2]).Data}
	}
	isSpoilt := func(x float64) bool { return math.IsNaN(x) || math.IsInf(x, 0) }
	if all := slices.Concat(run(func(in []*ir.Array) { clear(in[0].Data); clear(in[1].Data); clear(in[2].Data) })...); slices.Max(all) != 0 || slices.Min(all) != 0 {
		t.Errorf("zeros give %g to %g", slices.Min(all), slices.Max(all))
	}
	for operand, readers := range [][]int{{0, 2}, {0, 1}, {1, 2}} {
		for _, value := range []float64{0, 1e-40, 3e38, math.Inf(-1), math.NaN()} {
			results := run(func(in []*ir.Array) { clear(in[operand].Data[:32]); in[operand].Data[0] = value })
			for i, result := range results {
				if want := isSpoilt(value) && slices.Contains(readers, i); slices.ContainsFunc(result, isSpoilt) != want {
					t.Errorf("with %g in operand %d, whether result %d is finite should be %t", value, operand, i, !want)
				}
			}
			if y := results[0]; !(y[33] > 1e-4 && y[33] < 1e-2) || value > 1e38 && operand < 2 && !(y[0] > 1e35) {
				t.Errorf("with %g in operand %d, its own row gives %g, and the next %g", value, operand, y[0], y[33])
			}
		}
	}
}

// A gated layer's activations and gradients are written as codes by the kernels that compute them.
func TestFP8CompilesForTheCardsThatHaveIt(t *testing.T) {
	const rows, width = 4096, 64
	s := testkit.Open(t, sherd.Options{Device: "cuda", Fake: true})
	f, x := s.Compile(sherd.FullGraph()), sherd.Ones(s, sherd.BFloat16, rows, width)
	up, down := sherd.NewParam(s, sherd.Normal(1), 8*width, width), sherd.NewParam(s, sherd.Normal(1), width, 4*width)
	_, err := f.Run(func() *tensor {
		c := contextOf(s)
		layer := func(x *tensor, w *sherd.Param) *tensor {
			a := ir.Attrs{DType: ir.BFloat16, Flags: ir.TransposeRight}
			return bridge.Tensor(c.With(ir.FP8MatMul, a, bridge.Value(x), c.Convert(bridge.Value(w.Tensor()), ir.BFloat16)).(*engine.Value))
		}
		halves := layer(x, up).Split(-1, 4*width, 4*width)
		y := layer(halves[0].SiLU().Mul(halves[1]), down)
		y.Mul(y).Sum().Backward()
		return y
	})
	testkit.Must(t, err)
	p := bridge.Compiled(f).LastCall()[0].Plan.Plan
	for _, step := range p.Steps {
		if k, isLoop := step.Kernel.(*plan.Loop); isLoop && k.NumRows()*k.Cols >= 4*rows*width {
			for _, arg := range k.Args {
				if arg.Written && arg.Col != 0 && !ir.IsFP8(arg.DType) {
					t.Errorf("a kernel stores %s:\n%v", arg.DType, &k.Kernel)
				}
			}
		}
	}
	err = cuda.CompilePlan(p, "sm_89")
	if errors.Is(err, cuda.ErrMissing) {
		testenv.Missing(t, "%v", err)
	}
	testkit.Must(t, err)
	if err := cuda.CompilePlan(p, "sm_86"); err == nil || !strings.Contains(err.Error(), "is sm_86, and FP8 needs sm_89") {
		t.Errorf("an older card gave %v", err)
	}
}
