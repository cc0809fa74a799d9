package devicetest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// RandomGrouped draws the rest of a grouped product of m by k by n, as RandomMatMul does. With a unit of 8, lines start at
// multiples of 16 bytes.
func RandomGrouped(rng *rand.Rand, shared plan.Extent, groups, m, n, k int, in ir.DType, transposed, unit int) *plan.Grouped {
	matrix := func(rows, cols int, isTransposed, isShared bool) plan.Matrix {
		if isTransposed {
			rows, cols = cols, rows
		}
		layout := plan.Matrix{Row: (cols + oneOf(rng, 0, 0, 1, 13) + unit - 1) / unit * unit, Col: 1}
		if !isShared {
			layout.Batch = rows*layout.Row + unit*rng.IntN(2)
		}
		if isTransposed {
			layout.Row, layout.Col = layout.Col, layout.Row
		}
		return layout
	}
	byDepth := shared == plan.Depth
	return &plan.Grouped{Shared: shared, MatMul: plan.MatMul{
		Batch: groups, M: m, N: n, K: k, In: in, Out: oneOf(rng, in, ir.Float32), Varies: oneOf(rng, plan.Fixed, shared),
		Accumulate: rng.IntN(2) == 0,
		A:          matrix(m, k, transposed&1 != 0, true), B: matrix(k, n, transposed&2 != 0, byDepth), C: matrix(m, n, false, !byDepth),
	}}
}

// GroupedCase checks one grouped product against float64, with sizes that are drawn, as a subtest.
func GroupedCase(t *testing.T, d device.Device, parent *rand.Rand, whole *plan.Grouped) {
	rng := rand.New(rand.NewPCG(parent.Uint64(), 0))
	t.Run(fmt.Sprintf("%dx%dx%dx%d_%v", whole.Batch, whole.M, whole.N, whole.K, whole.In), func(t *testing.T) {
		defer logKernelOnFailure(t, whole)
		k := whole
		if _, bound := plan.Varying(whole); bound > 0 {
			live := bound - rng.IntN(bound/2+1)
			k, d = plan.At(whole, live).(*plan.Grouped), atLiveSize(d, whole, live)
		}
		total, ofB, ofC := k.M, k.Batch, 1
		if k.Shared == plan.Depth {
			total, ofB, ofC = k.K, 1, k.Batch
		}
		matrix := func(name string, dtype ir.DType, count, rows, cols int, m plan.Matrix) *stridedOperand {
			o := newStridedOperand(rng, name, dtype, []int{count, rows, cols}, []int{m.Batch, m.Row, m.Col})
			if (m.Row*m.Col|m.Batch)%8 == 0 {
				o.first &^= 15
			}
			return o
		}
		a, b, c := matrix("A", k.In, 1, k.M, k.K, k.A), matrix("B", k.In, ofB, k.K, k.N, k.B), matrix("C", k.Out, ofC, k.M, k.N, k.C)
		c.written = true
		sizes := newStridedOperand(rng, "sizes", ir.Int32, []int{k.Batch}, []int{1})
		// Some groups are empty. Together they may leave rows over, or ask for too many.
		counts := sizes.fill(func() float64 { return float64(oneOf(rng, 0, 1, 3, 4) * rng.IntN(total/k.Batch+2)) })
		t.Log("the sizes are", counts[:min(len(counts), 20)], "of", total)
		want := make([]float64, ofC*k.M*k.N)
		if k.Accumulate {
			want = c.fill(rng.NormFloat64)
		}
		addend := slices.Clone(want)
		magnitude := addGroupedProducts(k, counts, want, a.fill(mostlyFinite(rng, k.M*k.K/4+1)), b.fill(mostlyFinite(rng, ofB*k.K*k.N/4+1)))
		runOnOperands(t, d, k, a, b, c, sizes)
		tolerance := productTolerance(&k.MatMul, want, magnitude)
		c.expect(t, want, func(i int) float64 {
			if k.Accumulate && ir.IsNarrow(k.Out) {
				return tolerance(i) + math.Ldexp(math.Abs(want[i]-addend[i]), -ir.InfoOf(k.Out).Digits)*1.01
			}
			return tolerance(i)
		})
	})
}

// addGroupedProducts is addProducts for groups of some sizes.
func addGroupedProducts(k *plan.Grouped, sizes, c, a, b []float64) []float64 {
	magnitude, first := make([]float64, len(c)), 0
	for group, wanted := range sizes {
		one := plan.MatMul{Batch: 1, M: k.M, N: k.N, K: k.K}
		if k.Shared == plan.Rows {
			one.M = min(int(wanted), k.M-first)
			copy(magnitude[first*k.N:], addProducts(&one, c[first*k.N:][:one.M*k.N], a[first*k.K:], b[group*k.K*k.N:]))
			first += one.M
			continue
		}
		one.K = min(int(wanted), k.K-first)
		var own []float64
		for row := range k.M {
			own = append(own, a[row*k.K+first:][:one.K]...)
		}
		copy(magnitude[group*k.M*k.N:], addProducts(&one, c[group*k.M*k.N:][:k.M*k.N], own, b[first*k.N:]))
		first += one.K
	}
	return magnitude
}

// SortCase checks one sort of rows with many ties, and with the extremes of their dtype, as a subtest.
func SortCase(t *testing.T, d device.Device, parent *rand.Rand, k *plan.Sort) {
	rng := rand.New(rand.NewPCG(parent.Uint64(), 0))
	t.Run(fmt.Sprintf("%d_of_%d_%v", k.Keep, k.Size, k.DType), func(t *testing.T) {
		defer logKernelOnFailure(t, k)
		x := newStridedOperand(rng, "keys", k.DType, []int{k.Rows, k.Size}, []int{k.Size, 1})
		order := newStridedOperand(rng, "order", ir.Int32, []int{k.Rows, k.Keep}, []int{k.Keep, 1})
		order.written = true
		special := map[ir.DType][]float64{
			ir.Float32: {math.NaN(), math.Inf(1), math.Inf(-1), math.Copysign(0, -1), 1e-42},
			ir.Int32:   {math.MinInt32, math.MaxInt32}, ir.Int64: {math.MinInt64, 1 << 62, 1<<40 + 1, 1 << 40},
		}[k.DType]
		keys := x.fill(func() float64 {
			if rng.IntN(k.Size) < 3 {
				return oneOf(rng, special...)
			}
			return float64(rng.IntN(k.Size) - k.Size/2)
		})
		var want []float64
		for row := range slices.Chunk(keys, k.Size) {
			places := make([]float64, k.Size)
			for i := range places {
				places[i] = float64(i)
			}
			slices.SortStableFunc(places, func(i, j float64) int {
				if k.Descending {
					i, j = j, i
				}
				return cmp.Compare(-row[int(j)], -row[int(i)]) // in which NaN is least
			})
			want = append(want, places[:k.Keep]...)
		}
		runOnOperands(t, d, k, x, order)
		order.expect(t, want, func(int) float64 { return 0 })
	})
}
