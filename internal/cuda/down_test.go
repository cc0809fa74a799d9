package cuda

import (
	"math"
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
