package devicetest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// MatMul checks a device's products against float64.
func MatMul(t *testing.T, d device.Device) {
	rng := rand.New(rand.NewPCG(1, 2))
	dtypes := ir.DTypes(func(in ir.DType) bool {
		return d.Target().HasKernel(ir.MatMul, &ir.Attrs{DType: in}, []*ir.Type{{DType: in}, {DType: in}})
	})
	shapes := [][3]int{
		{1, 1, 1}, {32, 48, 16}, {64, 128, 64}, {1, 333, 515}, {3, 70, 1030}, {130, 8, 300}, {8, 130, 300},
		{110, 150, 8}, {55, 67, 801}, {13, 21, 2100}, {7, 2200, 33}, {1300, 19, 21}, {200, 1, 129},
	}
	for _, shape := range shapes {
		for transposed := range 4 {
			for _, in := range dtypes {
				MatMulCase(t, d, rng, RandomMatMul(rng, 1, shape[0], shape[1], shape[2], in, transposed))
			}
		}
	}
	for i := range 8 {
		MatMulCase(t, d, rng, RandomMatMul(rng, 3, 70, 5, 130, oneOf(rng, dtypes...), i%4))
	}
	size := func() int { return 1 + rng.IntN(oneOf(rng, 4, 20, 70, 140)) }
	for range 150 {
		in := oneOf(rng, dtypes...)
		MatMulCase(t, d, rng, RandomMatMul(rng, oneOf(rng, 1, 1, 2, 5), size(), size(), size(), in, rng.IntN(4)))
	}
}

// RandomMatMul draws the rest of a product. Bit 0 of transposed gives A dense columns, and bit 1 gives them to B.
func RandomMatMul(rng *rand.Rand, batch, m, n, k int, in ir.DType, transposed int) *plan.MatMul {
	matrix := func(rows, cols int, transposed, mayRepeat bool) plan.Matrix {
		if transposed {
			rows, cols = cols, rows
		}
		layout := plan.Matrix{Row: cols + oneOf(rng, 0, 0, 1, 8, 13), Col: 1}
		switch layout.Batch = rows*layout.Row + oneOf(rng, 0, 0, 3); rng.IntN(4) {
		case 0: // the matrices lie side by side, as heads do
			layout.Batch, layout.Row = layout.Row, batch*layout.Row
		case 1:
			if mayRepeat {
				layout.Batch = 0
			}
		}
		if transposed {
			layout.Row, layout.Col = layout.Col, layout.Row
		}
		return layout
	}
	return &plan.MatMul{
		Batch: batch, M: m, N: n, K: k, In: in, Out: oneOf(rng, in, ir.Float32), Accumulate: rng.IntN(3) == 0,
		A: matrix(m, k, transposed&1 != 0, true), B: matrix(k, n, transposed&2 != 0, true), C: matrix(m, n, false, false),
	}
}

// MatMulCase checks one product on random values, as a subtest.
func MatMulCase(t *testing.T, d device.Device, parent *rand.Rand, k *plan.MatMul) {
	rng := rand.New(rand.NewPCG(parent.Uint64(), 0))
	t.Run(fmt.Sprintf("%dx%dx%dx%d_%v", k.Batch, k.M, k.N, k.K, k.In), func(t *testing.T) {
		defer logKernelOnFailure(t, k)
		matrix := func(name string, dtype ir.DType, rows, cols int, m plan.Matrix) *stridedOperand {
			return newStridedOperand(rng, name, dtype, []int{k.Batch, rows, cols}, []int{m.Batch, m.Row, m.Col})
		}
		a, b, c := matrix("A", k.In, k.M, k.K, k.A), matrix("B", k.In, k.K, k.N, k.B), matrix("C", k.Out, k.M, k.N, k.C)
		c.written = true
		want := make([]float64, k.Batch*k.M*k.N)
		if k.Accumulate {
			want = c.fill(rng.NormFloat64)
		}
		magnitude := addProducts(k, want, a.fill(mostlyFinite(rng, k.Batch*k.M*k.K)), b.fill(mostlyFinite(rng, k.Batch*k.K*k.N)))
		runOnOperands(t, d, k, a, b, c)
		c.expect(t, want, productTolerance(k, want, magnitude))
	})
}

// mostlyFinite draws an operand of count elements. Now and then one is not finite, which must reach its own row or column of the
// result, and no other.
func mostlyFinite(rng *rand.Rand, count int) func() float64 {
	odd := rng.IntN(6 * count)
	return func() float64 {
		odd--
		if odd == -1 {
			return oneOf(rng, math.NaN(), math.Inf(1))
		}
		return rng.NormFloat64()
	}
}

func productTolerance(k *plan.MatMul, want, magnitude []float64) func(i int) float64 {
	return func(i int) float64 {
		tolerance := magnitude[i] * (4 + math.Sqrt(float64(k.K))) * 0x1p-23
		if ir.IsNarrow(k.Out) {
			tolerance += math.Ldexp(math.Abs(want[i]), -ir.InfoOf(k.Out).Digits) + ir.InfoOf(k.Out).Decode(1) // one rounding to nearest
		}
		return tolerance
	}
}

func logKernelOnFailure(t *testing.T, k plan.Kernel) {
	if t.Failed() {
		t.Logf("in %+v", k)
	}
}

// addProducts adds a b to c, and returns the sum of the magnitudes of each element's terms.
func addProducts(k *plan.MatMul, c, a, b []float64) []float64 {
	magnitude := make([]float64, len(c))
	for i, x := range c {
		magnitude[i] = math.Abs(x)
	}
	for row := range k.Batch * k.M {
		sums, magnitudes := c[row*k.N:][:k.N], magnitude[row*k.N:][:k.N]
		for depth, x := range a[row*k.K:][:k.K] {
			for col, y := range b[(row/k.M*k.K+depth)*k.N:][:k.N] {
				sums[col] += x * y
				magnitudes[col] += math.Abs(x * y)
			}
		}
	}
	return magnitude
}
