package optest

import (
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// randomConv is large in one respect, so that kernels cut it up there.
func randomConv(random *rand.Rand) (image, weight []int, opts sherd.ConvOptions) {
	between := func(low, high int) int { return low + random.IntN(high-low+1) }
	sizes := []int{between(1, 3), between(1, 9), between(1, 9), between(1, 9), between(1, 20)} // batch, rows, columns, and a group's channels
	large := random.IntN(len(sizes))
	sizes[large] = between(20, []int{40, 70, 210, 210, 150}[large])
	opts.Groups = []int{1, 1, 1, 2, 3}[random.IntN(5)]
	switch random.IntN(4) {
	case 0: // depthwise
		opts.Groups, sizes[3], sizes[4] = max(sizes[3], sizes[4]), 1, 1
	case 1: // as suits Winograd's method
		opts = sherd.ConvOptions{Padding: []int{between(0, 3), between(0, 3)}, Dilation: []int{max(between(-1, 3), 1), max(between(-1, 3), 1)}}
		return []int{sizes[0], sizes[3] + 15, sizes[1] + 6*opts.Dilation[0], sizes[2] + 6*opts.Dilation[1]}, []int{sizes[4] + 15, sizes[3] + 15, 3, 3}, opts
	}
	image, weight = []int{sizes[0], sizes[3] * opts.Groups}, []int{sizes[4] * opts.Groups, sizes[3]}
	for axis := range 2 {
		taps, dilation, padding := between(1, 4+3*random.IntN(2)), max(between(-1, 3), 1), between(0, 3)
		image, weight = append(image, max(sizes[1+axis], (taps-1)*dilation+1-2*padding)), append(weight, taps)
		opts.Stride, opts.Dilation, opts.Padding = append(opts.Stride, max(between(0, 3), 1)), append(opts.Dilation, dilation), append(opts.Padding, padding)
	}
	return image, weight, opts
}

// Fixtures hold the decompositions to PyTorch.
func TestConvKernelsMatchTheirDecompositions(t *testing.T) {
	plain := testkit.WithoutKernels(testkit.OpenWithNaN(t, sherd.Options{Device: "cpu"}), ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad)
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for seed := range testenv.Effort(8, 60) {
			image, weight, opts := randomConv(rand.New(rand.NewPCG(uint64(seed), 0)))
			run := func(s *sherd.Session) []*tensor {
				random := rand.New(rand.NewPCG(uint64(seed), 1))
				draw := func(dims []int) *tensor {
					return upload(s, ref.Draw(random, ir.Draw{Type: ir.Type{DType: ir.Float32, Shape: ir.Dims(dims...)}, Low: -1, High: 1}))
				}
				got, err := s.Compile().RunAll(func() []*tensor {
					x, w := draw(image).RequireGrad(), draw(weight).RequireGrad()
					y := x.Conv(w, nil, opts)
					y.BackwardWith(sherd.BackwardOptions{Grad: draw(y.Shape())})
					return []*tensor{y, x.Grad(), w.Grad()}
				})
				testkit.Must(t, err)
				return got
			}
			got := run(s)
			for i, want := range run(plain) {
				if err := difference(got[i], download(want), tolerance{own: 1e-5, greatest: 2e-6}); err != nil {
					t.Errorf("seed %d, %v by %v with %+v: result %d: %v", seed, image, weight, opts, i, err)
				}
			}
		}
	})
}

func TestLargePatchesEqualAProduct(t *testing.T) {
	s := testkit.OpenWithNaN(t, sherd.Options{})
	data, weight := sherd.RandNormal(s, 2, 3, 24, 33).Floats(), sherd.RandNormal(s, 5, 3, 12, 11)
	run := func(x *tensor, embed func(x, w *tensor) *tensor) []*tensor {
		x, w := x.RequireGrad(), weight.RequireGrad()
		y := embed(x, w)
		y.Square().Mean().Backward()
		return []*tensor{y, x.Grad(), w.Grad()}
	}
	got, err := s.Compile(sherd.FullGraph()).RunAll(func() []*tensor {
		return run(sherd.FromRows(s.Rows(2, 3), data, 3, 24, 33), func(x, w *tensor) *tensor { return x.Conv(w, nil, sherd.ConvOptions{Stride: []int{12, 11}}) })
	})
	testkit.Must(t, err)
	for i, want := range run(sherd.From(s, data, 2, 3, 24, 33), func(x, w *tensor) *tensor {
		return sherd.Einsum("bciujv,ocuv->boij", x.Reshape(2, 3, 2, 12, 3, 11), w)
	}) {
		testkit.Close(t, "a result", got[i].Floats(), want.Floats(), 1e-3)
	}
}

func TestConvDecompositionsTakeACount(t *testing.T) {
	s := testkit.WithoutKernels(testkit.OpenWithNaN(t, sherd.Options{}), ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad)
	for _, groups := range []int{1, 2, 4} {
		f, w := s.Compile(sherd.FullGraph()), sherd.RandNormal(s, 4, 4/groups, 3, 2)
		for _, count := range []int{5, 2} {
			s.ResetStats()
			data := sherd.RandNormal(s, count, 4, 5, 4).Floats()
			run := func(x *tensor) []*tensor {
				x, w := x.RequireGrad(), w.RequireGrad()
				y := x.Conv(w, nil, sherd.ConvOptions{Stride: []int{2}, Padding: []int{1}, Groups: groups}).ReLU()
				y.MaxPool(sherd.PoolOptions{Size: []int{2}}).Interpolate(sherd.Linear, 3).Square().Sum().Backward()
				return []*tensor{y, x.Grad(), w.Grad()}
			}
			got, err := f.RunAll(func() []*tensor { return run(sherd.FromRows(s.Rows(count, 6), data, 4, 5, 4)) })
			testkit.Must(t, err)
			if graphs := s.Stats().Graphs; count == 2 && graphs > 0 {
				t.Errorf("with %d groups, another count has compiled", groups)
			}
			for i, want := range run(sherd.From(s, data, count, 4, 5, 4)) {
				testkit.Close(t, "a result", got[i].Floats(), want.Floats(), 1e-4)
			}
		}
	}
}

// A GPU folds the taps of a few bfloat16 channels. Small integers keep every sum exact.
func TestThinNarrowConvsEqualWideOnes(t *testing.T) {
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for _, taps := range []int{3, 4, 7} {
			draw := func(dims ...int) *tensor { return sherd.Rand(s, dims...).MulScalar(3).Floor().AddScalar(-1) }
			image, weight, grad := draw(2, 3, 9, 8), draw(5, 3, taps, taps), draw(2, 5, 5, 5-taps%2)
			run := func(dtype sherd.DType) []*tensor {
				got, err := s.Compile().RunAll(func() []*tensor {
					x, w := image.RequireGrad(), weight.RequireGrad()
					y := x.Cast(dtype).Conv(w.Cast(dtype), nil, sherd.ConvOptions{Stride: []int{2}, Padding: []int{taps / 2}}).Cast(sherd.Float32)
					y.BackwardWith(sherd.BackwardOptions{Grad: grad})
					return []*tensor{y, x.Grad(), w.Grad()}
				})
				testkit.Must(t, err)
				return got
			}
			got := run(sherd.BFloat16)
			for i, want := range run(sherd.Float32) {
				testkit.Close(t, "a result", got[i].Floats(), want.Floats(), 1e-5)
			}
		}
	})
}
