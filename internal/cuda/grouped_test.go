package cuda

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
)

// groupedCase draws a product whose groups share out some rows, or as much depth.
func groupedCase(rng *rand.Rand, byDepth bool, groups, rows, in, out int, dtype ir.DType, transposed, unit int) *plan.Grouped {
	if byDepth {
		return devicetest.RandomGrouped(rng, plan.Depth, groups, in, out, rows, dtype, transposed, unit)
	}
	return devicetest.RandomGrouped(rng, plan.Rows, groups, rows, out, in, dtype, transposed, unit)
}

// On sm_90 these layouts reach the copy engine, with each width of tile, in clusters and not, and with many tiles for a block.
func TestAlignedGroupedProducts(t *testing.T) {
	for i, shape := range [][4]int{
		{5, 1500, 300, 520}, {3, 700, 64, 256}, {40, 9000, 136, 384}, {7, 100, 20, 8}, {1, 333, 129, 104}, {1100, 5000, 16, 72}, {2, 6000, 70, 16},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			d, rng := openGPU(t, false), rand.New(rand.NewPCG(6, uint64(i)))
			for n, transposed := range []int{0, 2, 1, 1, 2} {
				dtype := []ir.DType{ir.BFloat16, ir.BFloat16, ir.Float16}[(i+n)%3]
				k := groupedCase(rng, transposed == 1, shape[0], shape[1], shape[2], shape[3], dtype, transposed, 8)
				k.Accumulate = n >= 3
				devicetest.GroupedCase(t, d, rng, k)
			}
		})
	}
}

func TestGroupedProductsOfAnyLayout(t *testing.T) {
	for transposed := range 4 {
		t.Run(fmt.Sprint(transposed), func(t *testing.T) {
			t.Parallel()
			d, rng := openGPU(t, false), rand.New(rand.NewPCG(7, uint64(transposed)))
			for i := range 10 {
				size := func() int { return 1 + rng.IntN([]int{2, 40, 300, 300}[rng.IntN(4)]) }
				dtype := []ir.DType{ir.BFloat16, ir.Float32, ir.BFloat16, ir.Float32, ir.Float16}[i/2]
				// An odd width keeps even aligned operands from the copy engine.
				devicetest.GroupedCase(t, d, rng, groupedCase(rng, i%2 == 1, 1+rng.IntN(6), 4*size(), size(), size()|1, dtype, transposed, 1+i/4%2*7))
			}
		})
	}
}

func TestSorts(t *testing.T) {
	for _, dtype := range []ir.DType{ir.Float32, ir.Int32, ir.Int64} {
		t.Run(dtype.String(), func(t *testing.T) {
			t.Parallel()
			d, rng := openGPU(t, false), rand.New(rand.NewPCG(8, uint64(dtype)))
			for _, sizes := range [][2]int{{1, 1}, {5, 5}, {128, 8}, {32, 32}, {1000, 32}, {33, 33}, {1025, 3}, {8192, 8192}} {
				devicetest.SortCase(t, d, rng, &plan.Sort{Rows: 19, Size: sizes[0], Keep: sizes[1], DType: dtype, Descending: rng.IntN(2) == 0})
			}
		})
	}
}

// expertSteps are the three products of experts whose matrices are [out, in], on the bases from 1 to 5.
func expertSteps(groups, rows, in, out int, inFP8 bool) (steps []plan.Step) {
	x, y, w := plan.Matrix{Row: in, Col: 1}, plan.Matrix{Row: out, Col: 1}, plan.Matrix{Batch: in * out, Row: in, Col: 1}
	for _, k := range []*plan.Grouped{
		{Shared: plan.Rows, MatMul: plan.MatMul{M: rows, N: out, K: in, Out: ir.BFloat16, A: x, B: plan.Matrix{Batch: in * out, Row: 1, Col: in}, C: y}},
		{Shared: plan.Rows, MatMul: plan.MatMul{M: rows, N: in, K: out, Out: ir.BFloat16, A: y, B: w, C: x}},
		{Shared: plan.Depth, MatMul: plan.MatMul{M: out, N: in, K: rows, Out: ir.Float32, A: plan.Matrix{Row: 1, Col: out}, B: x, C: w}},
	} {
		k.Batch, k.In = groups, ir.BFloat16
		bytes := 4 * max(rows*max(in, out), groups*in*out)
		args := []plan.Arg{span(1, 0, bytes, false), span(2, 0, bytes, false), span(3, 0, bytes, true), span(4, 0, 4*groups, false)}
		if inFP8 {
			k.In = []ir.DType{ir.Float8E4M3, ir.Float8E5M2, ir.Float8E5M2}[len(steps)]
			args = append(args, slices.Repeat([]plan.Arg{span(5, 0, 4*max(rows, groups*out), false)}, 3)...)
		}
		steps = append(steps, plan.Step{Kernel: k, Args: args})
	}
	return steps
}

// unevenSizes shares out rows by weights whose logarithms have a deviation.
func unevenSizes(groups, rows int, deviation float64) []int32 {
	rng, weights, total, sizes := rand.New(rand.NewPCG(9, 10)), make([]float64, groups), 0.0, make([]int32, groups)
	for i := range weights {
		weights[i] = math.Exp(deviation * rng.NormFloat64())
		total += weights[i]
	}
	for i := range sizes {
		sizes[i] = int32(float64(rows) * weights[i] / total)
	}
	return sizes
}

func BenchmarkGroupedProducts(b *testing.B) {
	d := openGPU(b, false)
	for _, layer := range []struct{ groups, rows, in, out int }{
		{128, 8 * tokens, 2048, 1536}, {128, 8 * tokens, 768, 2048}, {32, 4 * tokens, 2880, 5760}, {8, 2 * tokens, 4096, 28672}, {128, 8 * tokens, 2048, 16},
	} {
		for i, pass := range []string{"forward", "dX", "dW", "forward_fp8", "dX_fp8", "dW_fp8"} {
			p, inFP8, i := planOf(6, expertSteps(layer.groups, layer.rows, layer.in, layer.out, i >= 3)...), i >= 3, i%3
			b.Run(fmt.Sprintf("%dx%d_to_%d_in_%d/%s", layer.rows, layer.in, layer.out, layer.groups, pass), func(b *testing.B) {
				run := &device.Run{Bases: []device.Ptr{allocate(b, d, p.ArenaBytes)}}
				for _, arg := range p.Steps[i].Args[:4] {
					dtype, most := ir.BFloat16, 1.0
					if inFP8 {
						dtype, most = ir.Float8E4M3, 400
					}
					run.Bases = append(run.Bases, noise(b, d, dtype, int(arg.High)/dtype.Size(), -most, most))
				}
				run.Bases = append(run.Bases, noise(b, d, ir.Float32, max(layer.rows, layer.groups*layer.out), 1, 1))
				must(b, d.Write(run.Bases[4], bytesOf(unevenSizes(layer.groups, layer.rows, 0.5))))
				timeSteps(b, d, d.load(b, p), run, i, i+1)
				b.ReportMetric(2*float64(layer.rows*layer.in*layer.out)*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
			})
		}
	}
}
