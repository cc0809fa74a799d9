package optest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/ref"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// bothWays tests with the device's kernels, and with the decompositions.
func bothWays(t *testing.T, test func(*testing.T, *sherd.Session)) {
	t.Run("kernels", func(t *testing.T) { test(t, testkit.OpenWithNaN(t, sherd.Options{Threads: 3})) })
	t.Run("decomposed", func(t *testing.T) {
		test(t, testkit.WithoutKernels(testkit.OpenWithNaN(t, sherd.Options{Threads: 1}), ir.ArgSort, ir.GroupedMatMul, ir.GroupedOuter))
	})
}

// groupByGroup is GroupedMatMul by ordinary products, for sizes that take all the rows.
func groupByGroup(x, w *sherd.Tensor, sizes []int) *sherd.Tensor {
	var parts []*sherd.Tensor
	first := 0
	for group, size := range sizes {
		if size > 0 {
			parts, first = append(parts, x.Slice(0, first, first+size).MatMul(w.At(0, group))), first+size
		}
	}
	return sherd.Concat(0, parts...)
}

// The sizes reach each of the CPU's ways: dots, few rows, several bands and several slices of the depth. Two backward passes
// have the gradient accumulate.
func TestGroupedProductsEqualOrdinaryOnes(t *testing.T) {
	const bound = 900
	in, out := testenv.Effort(37, 401), testenv.Effort(21, 83)
	bothWays(t, func(t *testing.T, s *sherd.Session) {
		random := rand.New(rand.NewPCG(1, 2))
		draw := func(dtype ir.DType, dims ...int) *sherd.Tensor {
			return upload(s, ref.Draw(random, ir.Draw{Type: ir.Type{DType: dtype, Shape: ir.Dims(dims...)}, Low: -1, High: 1}))
		}
		for i, dtype := range testenv.Effort([]ir.DType{ir.Float32, ir.BFloat16}, []ir.DType{ir.Float32, ir.BFloat16, ir.BFloat16, ir.Float32}) {
			step, w := s.Compile(sherd.FullGraph()), draw(dtype, 5, in, out)
			if i%2 == 1 {
				w = draw(dtype, 5, out, in).Transpose(1, 2)
			}
			for _, sizes := range [][]int{{3, 0, 800, 7, 90}, {0, 1, 0, 0, 1}} {
				count := sizes[0] + sizes[1] + sizes[2] + sizes[3] + sizes[4]
				x, seed := draw(dtype, count, in), draw(dtype, count, out)
				results := func(rows func(*sherd.Tensor) *sherd.Tensor, product func(x, w *sherd.Tensor) *sherd.Tensor) []*sherd.Tensor {
					x, w := x.RequireGrad(), w.RequireGrad()
					y := product(rows(x), w)
					y.BackwardWith(sherd.BackwardOptions{Grad: rows(seed), Retain: true})
					y.BackwardWith(sherd.BackwardOptions{Grad: rows(seed).MulScalar(2)})
					return []*sherd.Tensor{y, x.Grad(), w.Grad()}
				}
				want := results(asItIs, func(x, w *sherd.Tensor) *sherd.Tensor { return groupByGroup(x, w, sizes) })
				got, err := step.RunAll(func() []*sherd.Tensor {
					rows := s.Rows(count, bound)
					return results(func(x *sherd.Tensor) *sherd.Tensor { return x.Take(0, rows.Arange()) },
						func(x, w *sherd.Tensor) *sherd.Tensor { return x.GroupedMatMul(w, sherd.From(s, sizes)) })
				})
				testkit.Must(t, err)
				for j := range want {
					if err := difference(got[j], download(want[j]), toleranceFor(download(x))); err != nil {
						t.Errorf("%s in groups of %v, result %d: %v", dtype, sizes, j, err)
					}
				}
			}
		}
	})
}

func TestComputedSizesNeedNoHostCallAndCompileOnce(t *testing.T) {
	bothWays(t, func(t *testing.T, s *sherd.Session) {
		step := s.Compile(sherd.FullGraph())
		for _, experts := range [][]int32{{2, 0, 2, 2, 0}, {1, 1, 1}} {
			y, err := step.Run(func() *sherd.Tensor {
				sorted, order := sherd.FromRows(s.Rows(len(experts), 8), experts).Sort(0, false)
				rows := order.Cast(sherd.Float32).Unsqueeze(1)
				return rows.GroupedMatMul(sherd.From(s, []float32{1, 10, 100}, 3, 1, 1), sorted.OneHot(3).Sum(0))
			})
			testkit.Must(t, err)
			testkit.Close(t, "the rows", y.Floats(), map[int][]float32{5: {1, 4, 0, 200, 300}, 3: {0, 10, 20}}[len(experts)], 0)
			for _, each := range bridge.Compiled(step).LastCall()[0].Plan.Plan.Steps {
				if _, isHost := each.Kernel.(*plan.Host); isHost {
					t.Error("the plan calls the host")
				}
			}
		}
		if graphs := s.Stats().Graphs; graphs != 1 {
			t.Errorf("%d graphs were compiled", graphs)
		}
	})
}

func TestNaNStaysInItsGroup(t *testing.T) {
	bothWays(t, func(t *testing.T, s *sherd.Session) {
		nan := float32(math.NaN())
		w := sherd.From(s, []float32{2, nan, 3}, 3, 1, 1).RequireGrad()
		y := sherd.From(s, []float32{nan, 1, 1, 1, 1, 1, 1, nan}, 8, 1).GroupedMatMul(w, sherd.From(s, []int32{4, 0, 3}))
		y.Sum().Backward()
		testkit.Close(t, "the rows", y.Floats(), []float32{nan, 2, 2, 2, 3, 3, 3, 0}, 0)
		testkit.Close(t, "the gradient", w.Grad().Floats(), []float32{nan, 0, 3}, 0)
	})
}

func TestSortsAndGroupsRefuseBadOperands(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	x, w := sherd.Ones(s, sherd.Float32, 4, 2), sherd.Ones(s, sherd.Float32, 2, 2, 3)
	for want, f := range map[string]func(){
		"k is 3":                  func() { x.TopK(1, 3) },
		"k is 0":                  func() { x.TopK(1, 0) },
		"the total of the sizes":  func() { x.GroupedMatMul(w, sherd.From(s, []int{3, 2})) },
		"index -1 is outside":     func() { x.GroupedMatMul(w, sherd.From(s, []int{3, -1})) },
		"one size and one matrix": func() { x.GroupedMatMul(w, sherd.From(s, []int{4})) },
		"a vector of integers":    func() { x.GroupedMatMul(w, x) },
	} {
		if err := sherd.Try(f); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestLongSortsAreStableAtEachCount(t *testing.T) {
	const bound = 700
	bothWays(t, func(t *testing.T, s *sherd.Session) {
		random, special := rand.New(rand.NewPCG(3, 4)), []float64{math.NaN(), math.Inf(1), math.Inf(-1), math.Copysign(0, -1), 0}
		for _, descending := range testenv.Effort([]bool{false}, []bool{false, true}) {
			step := s.Compile(sherd.FullGraph())
			for _, count := range []int{bound, 2, 515} {
				keys, want := make([]float64, count), make([]int64, count)
				for i := range keys {
					keys[i], want[i] = append(special, float64(random.IntN(99)-50), -1e-3*float64(i))[random.IntN(7)], int64(i)
				}
				slices.SortStableFunc(want, func(i, j int64) int {
					if descending {
						i, j = j, i
					}
					return cmp.Compare(-keys[j], -keys[i]) // in which NaN is least
				})
				got, err := step.Run(func() *sherd.Tensor { return sherd.FromRows(s.Rows(count, bound), keys).ArgSort(0, descending) })
				testkit.Must(t, err)
				if !slices.Equal(got.Ints(), want) {
					t.Errorf("%d keys are out of order", count)
				}
			}
		}
	})
}

// BenchmarkGroupedProduct times the three products of a step, beside those of one matrix with as many rows.
func BenchmarkGroupedProduct(b *testing.B) {
	const experts, in, out = 32, 2048, 1536
	for _, dtype := range []sherd.DType{sherd.Float32, sherd.BFloat16} {
		for _, mean := range []int{16, 128} {
			for _, groups := range []int{experts, 0} {
				b.Run(fmt.Sprintf("%s/rows=%d/groups=%d", dtype, mean*experts, groups), func(b *testing.B) {
					s := testkit.Open(b, sherd.Options{})
					w, x := sherd.NewParam(s, sherd.Constant(1), max(groups, 1), in, out), sherd.NewParam(s, sherd.Constant(1), mean*experts, in)
					sizes, step := sherd.Rand(s, mean*experts).Sqrt().MulScalar(experts).Cast(sherd.Int32).OneHot(experts).Sum(0), s.Compile()
					run := func() {
						_, err := step.Run(func() (y *sherd.Tensor) {
							s.Autocast(dtype, func() {
								if groups > 0 {
									y = x.Tensor().GroupedMatMul(w.Tensor(), sizes)
								} else {
									y = x.Tensor().MatMul(w.Tensor().Squeeze(0))
								}
							})
							y.Cast(sherd.Float32).Square().Sum().Backward()
							return nil
						})
						testkit.Must(b, cmp.Or(err, s.Sync()))
					}
					run()
					run()
					for b.Loop() {
						run()
					}
					b.ReportMetric(6e-9*in*out*experts*float64(mean*b.N)/b.Elapsed().Seconds(), "GFLOP/s")
				})
			}
		}
	}
}
