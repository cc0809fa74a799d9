package optest

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// expertsInFP8 is linearInFP8 for groups of rows. The weights' gradient is that of two passes, the second of which adds itself.
func expertsInFP8(flags ir.Flags, x, w, dy, sizes *tensor) []*tensor {
	pass := func(times float64) []*tensor {
		x, w := x.RequireGrad(), w.Cast(x.DType()).RequireGrad()
		c := engine.For("experts", bridge.Value(x))
		a := ir.Attrs{DType: x.DType(), Flags: ir.TransposeRight | flags}
		y := bridge.Tensor(c.With(ir.FP8Grouped, a, bridge.Value(x), bridge.Value(w), bridge.Value(sizes)).(*engine.Value))
		return append([]*tensor{y.Detach()}, y.Mul(dy.MulScalar(times)).Gradients(x, w)...)
	}
	first, second := pass(1), pass(-2)
	return []*tensor{first[0], first[1], first[2].Add(second[2]).Neg().Reshape(-1, w.Dim(2))}
}

// Each group must get what a linear layer of its own would, which is compared with PyTorch. Rows in no group hold NaN.
func TestFP8ExpertsAreLinearLayers(t *testing.T) {
	type layer struct {
		dtype   ir.DType
		flags   ir.Flags
		in, out int
		sizes   [][]int32
	}
	few := [][]int32{{3, 0, 20, 1}, {0, 0, 0, 9}}
	layers := []layer{{ir.BFloat16, 0, 48, 32, few}, {ir.Float32, 0, 16, 48, few}, {ir.Float32, ir.Invariant, 40, 24, few}} // the last has no kernel on a GPU
	if testkit.Device() == "cuda" {
		many := [][]int32{{128, 0, 700, 1, 127, 257, 0}, {0, 5, 0, 0, 130, 2, 300}}
		layers = append(layers, layer{ir.BFloat16, 0, 272, 528, many}, layer{ir.Float32, 0, 2064, 144, many}, layer{ir.BFloat16, 0, 192, 2320, many[:1]})
	}
	for i, l := range layers {
		t.Run(fmt.Sprint(l.dtype, l.in, "to", l.out), func(t *testing.T) {
			t.Parallel()
			s, plain, random := testkit.OpenWithNaN(t, sherd.Options{}), testkit.Open(t, sherd.Options{Device: "cpu"}), rand.New(rand.NewPCG(3, uint64(i)))
			draw := func(rows, width, spare int) []float32 {
				values := slices.Repeat([]float32{float32(math.NaN())}, (rows+spare)*width)
				for i := range rows * width { // later groups are smaller, so that another's greatest scale would show
					x := random.NormFloat64()
					if width > 2048 { // so that the tensor cores' 14 bits hold a long sum, however it cancels
						x = math.Round(x)
					}
					values[i] = float32(ir.Nearest(ir.BFloat16, math.Ldexp(x, -i/width%13-30*i/(rows*width))))
				}
				return values
			}
			f := s.Compile(sherd.FullGraph())
			for _, sizes := range l.sizes {
				const spare = 3
				count, groups := 0, len(sizes)
				for _, size := range sizes {
					count += int(size)
				}
				x, w, dy := draw(count, l.in, spare), draw(groups*l.out, l.in, 0), draw(count, l.out, spare)
				got, err := f.RunAll(func() []*tensor {
					rows := s.Rows(count+spare, 1300)
					return expertsInFP8(l.flags, sherd.FromRows(rows, x, l.in).Cast(l.dtype), sherd.From(s, w, groups, l.out, l.in),
						sherd.FromRows(rows, dy, l.out).Cast(l.dtype), sherd.From(s, sizes))
				})
				testkit.Must(t, err)
				var want []*ir.Array
				for _, shape := range []ir.Shape{ir.Dims(count+spare, l.out), ir.Dims(count+spare, l.in), ir.Dims(groups*l.out, l.in)} {
					want = append(want, &ir.Array{Of: ir.Type{DType: ir.Float32, Shape: shape}, Data: make([]float64, shape.Elements())})
				}
				first := 0
				for group, size := range sizes {
					if n := int(size); n > 0 {
						part := func(values []float32, first, rows, width int) *tensor {
							return sherd.From(plain, values[first*width:][:rows*width], rows, width)
						}
						own := linearInFP8(l.flags, part(x, first, n, l.in), part(w, group*l.out, l.out, l.in), part(dy, first, n, l.out))
						for i, start := range []int{first * l.out, first * l.in, group * l.out * l.in} {
							copy(want[i].Data[start:], download(own[i]).Data)
						}
						first += n
					}
				}
				for i := range got {
					if err := differenceByRows(got[i], want[i]); err != nil {
						t.Errorf("groups of %v: result %d: %v", sizes, i, err)
					}
				}
			}
		})
	}
}

func TestFP8ExpertsKeepExtremeValuesToThemselves(t *testing.T) {
	const side = 16
	s := testkit.Open(t, sherd.Options{})
	f := s.Compile()
	for operand, readers := range [][]int{{0, 2}, {0, 1}, {1, 2}} {
		for _, value := range []float64{0, 1e38, math.Inf(1), math.NaN()} {
			results, err := f.RunAll(func() []*tensor {
				var in [3]*tensor
				for i := range in {
					values := slices.Repeat([]float32{0.125}, 2*side*side)
					if i == operand { // the first expert's, which is otherwise zero
						clear(values[:side*side])
						values[0] = float32(value)
					}
					in[i] = sherd.From(s, values, 2*side, side)
				}
				return expertsInFP8(0, in[0], in[1].Reshape(2, side, side), in[2], sherd.From(s, []int32{side, side}))
			})
			testkit.Must(t, err)
			for i, result := range results {
				got := download(result).Data
				isSpoilt := slices.ContainsFunc(got[:side*side], func(x float64) bool { return x-x != 0 })
				if isSpoilt != (value-value != 0 && slices.Contains(readers, i)) || slices.ContainsFunc(got[side*side:], func(x float64) bool { return x != 0.25 }) {
					t.Errorf("with %g in operand %d, result %d starts with %g, and the other expert's with %g", value, operand, i, got[0], got[side*side])
				}
			}
		}
	}
}

func TestFP8ExpertsCompileForTheCardsThatHaveIt(t *testing.T) {
	s := testkit.Open(t, sherd.Options{Device: "cuda", Fake: true})
	f := s.Compile(sherd.FullGraph())
	_, err := f.RunAll(func() []*tensor {
		return expertsInFP8(0, sherd.RandNormal(s, 999, 256), sherd.RandNormal(s, 4, 512, 256), sherd.RandNormal(s, 999, 512), sherd.From(s, []int32{1, 2, 3, 4}))
	})
	testkit.Must(t, err)
	p, adding := bridge.Compiled(f).LastCall()[0].Plan.Plan, 0
	for _, step := range p.Steps {
		if k, is := step.Kernel.(*plan.Grouped); is && !ir.IsFP8(k.In) {
			t.Errorf("a product takes %s", k.In)
		} else if is && k.Accumulate {
			adding++
		}
	}
	if adding != 1 {
		t.Errorf("%d products add themselves, want 1", adding)
	}
	testenv.Slow(t, "it compiles large kernels")
	for _, arch := range []string{"sm_89", "sm_90"} {
		err = cuda.CompilePlan(p, arch)
		if errors.Is(err, cuda.ErrMissing) {
			testenv.Missing(t, "%v", err)
		}
		testkit.Must(t, err)
	}
}
