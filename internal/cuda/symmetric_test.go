package cuda

import (
	"math"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// gramStep multiplies the bfloat16 matrices of base 1 by the transposes of those of another base, into base 3. With transposed at 1,
// it takes their transposes first.
func gramStep(batch, size, depth int, out ir.DType, transposed, other int) plan.Step {
	step := productStep([3]int{1, other, 3}, size, size, depth, ir.BFloat16, out, 2-transposed, 1)
	k := step.Kernel.(*plan.MatMul)
	k.Batch, k.A.Batch, k.B.Batch, k.C.Batch = batch, size*depth, size*depth, size*size
	for i := range step.Args {
		step.Args[i].High *= int64(batch)
	}
	return step
}

func TestOnlyAMatrixTimesItselfIsMirrored(t *testing.T) {
	for _, c := range []struct{ batch, size, other, actions int }{{8, 2048, 1, 5}, {8, 1032, 1, 4}, {8, 2048, 2, 1}, {1, 2048, 1, 1}} {
		steps, err := lowerPlan(planOf(4, gramStep(c.batch, c.size, 1024, ir.BFloat16, 0, c.other)), 90, false, nil)
		must(t, err)
		if len(steps[0]) != c.actions {
			t.Errorf("%+v takes %d actions", c, len(steps[0]))
		}
	}
}

// Two bases at one address give the whole product of the same numbers.
func TestMirroredProductsEqualWholeOnes(t *testing.T) {
	const batch, depth = 9, 1032
	d := openGPU(t, false)
	for n, size := range []int{2048, 1032, 1800, 1024} {
		out, count := []ir.DType{ir.BFloat16, ir.Float32}[n/2], batch*size*size
		x, results := noise(t, d, ir.BFloat16, batch*size*depth, -1, 1), [2][]float32{}
		for i := range results {
			p, c := planOf(4, gramStep(batch, size, depth, out, n%2, 1+i)), noise(t, d, out, count, 1e4, 2e4)
			d.load(t, p).runAll(t, &device.Run{Bases: []device.Ptr{allocate(t, d, max(p.ArenaBytes, 16)), x, x, c}})
			if out == ir.Float32 {
				results[i] = read[float32](t, d, c, count)
				continue
			}
			results[i] = make([]float32, count)
			for at, bits := range read[uint16](t, d, c, count) {
				results[i][at] = ir.FromBFloat16(bits)
			}
		}
		for i, want := range results[1] {
			if got := results[0][i]; !(math.Abs(float64(got-want)) <= 1e-2+math.Abs(float64(want))/128) {
				t.Fatalf("matrix %d of the size %d has %v at row %d and column %d, not %v", i/size/size, size, got, i/size%size, i%size, want)
			}
		}
	}
}
