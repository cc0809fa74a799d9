package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

func TestTallLoopsWithSharedVectorsReachEveryRow(t *testing.T) {
	const images, pixels, pitch, cols = 3, 40_004, 96, 40
	d := openGPU(t, false)
	s, result := workload{"norm", func(s *sketch) {
		x := s.Cast(s.Slice(s.Slice(s.input(ir.BFloat16, images, pixels+1, pitch), 1, 1, pixels+1), 2, 8, 8+cols), ir.Float32)
		s.output(s.Mul(s.Sub(x, s.Spread(s.input(ir.Float32, cols), x)), s.Spread(s.input(ir.Float32, images, 1, cols), x)))
	}}.compile(t)
	p := result.Plan
	run := &device.Run{Bases: make([]device.Ptr, p.Bases)}
	in := run.Bases[plan.FirstInputBase:]
	for i, input := range s.inputs {
		in[i] = noise(t, d, input.Type().DType, input.Type().Elements(), -1, 1)
	}
	run.Bases[result.Outputs[0]] = noise(t, d, ir.Float32, images*pixels*cols, math.NaN(), math.NaN())
	d.load(t, p).runAll(t, run)
	x, mean := read[uint16](t, d, in[0], images*(pixels+1)*pitch), read[float32](t, d, in[1], cols)
	scales := read[float32](t, d, in[2], images*cols)
	for i, got := range read[float32](t, d, run.Bases[result.Outputs[0]], images*pixels*cols) {
		image, row, col := i/cols/pixels, i/cols, i%cols
		value := math.Float32frombits(uint32(x[(row+image+1)*pitch+8+col]) << 16)
		if want := (value - mean[col]) * scales[image*cols+col]; got != want {
			t.Fatalf("[%d, %d] is %g, want %g", row, col, got, want)
		}
	}
}

// Rows that are short, or whose chunks are no power of two, have mappings of their own once they are many.
func TestManyOddRowsReachEveryPoint(t *testing.T) {
	for _, size := range [][2]int{{800_003, 3}, {300_001, 21}, {300_002, 10}, {270_001, 16}, {100_003, 24}, {20_011, 144}, {5003, 680}} {
		rows, cols := size[0], size[1]
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			d := openGPU(t, false)
			s, result := workload{"odd", func(s *sketch) {
				input := func() ir.Val { return s.Float(s.input(ir.BFloat16, rows, cols)) }
				x, y, z := input(), input(), input()
				s.output(s.Sub(x, s.Spread(s.ReduceLast(ir.ReduceMax, x), x)), s.Reduce(ir.Sum, y, 0, 1))
				s.output(s.Mul(z, s.Spread(s.input(ir.Float32, rows, 1), z)), s.Float(s.Transpose(s.input(ir.BFloat16, cols, rows))))
			}}.compile(t)
			run := s.newRun(t, d, result)
			d.load(t, result.Plan).runAll(t, run)
			in := func(i, count int) []float32 { return readBFloat16(t, d, run.Bases[plan.FirstInputBase+i], count) }
			out := func(i, count int) []float32 { return read[float32](t, d, run.Bases[result.Outputs[i]], count) }
			x, y, z, turned := in(0, rows*cols), in(1, rows*cols), in(2, rows*cols), in(4, rows*cols)
			scales, sums := read[float32](t, d, run.Bases[plan.FirstInputBase+3], rows), make([]float64, cols)
			shifted, scaled, upright := out(0, rows*cols), out(2, rows*cols), out(3, rows*cols)
			for row := range rows {
				greatest := slices.Max(x[row*cols:][:cols])
				for col := range cols {
					i := row*cols + col
					sums[col] += float64(y[i])
					if shifted[i] != x[i]-greatest || scaled[i] != z[i]*scales[row] || upright[i] != turned[col*rows+row] {
						t.Fatalf("[%d, %d] has the wrong values %g, %g and %g", row, col, shifted[i], scaled[i], upright[i])
					}
				}
			}
			for col, got := range out(1, cols) {
				if !(math.Abs(float64(got)-sums[col]) < 1e-6*sums[col]) {
					t.Fatalf("column %d adds up to %g, want %g", col, got, sums[col])
				}
			}
		})
	}
}
