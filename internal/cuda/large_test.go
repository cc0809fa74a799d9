package cuda

import (
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
)

// outliers reach the ways to map a kernel that neither small kernels nor the workloads do.
var outliers = []workload{
	{"long_rows_and_columns", normGrad(600, 40_000, true)},
	{"long_odd_rows_and_columns", normGrad(300, 20_001, true)},
	{"softmax_past_shared_memory", func(s *sketch) { s.output(s.Do(ir.Softmax, s.input(ir.Float32, 300, 70_001))) }},
	{"offsets_past_32_bits", loss(17_000, 128_257)},
	{"odd_gelu", func(s *sketch) { s.output(s.Do(ir.GELU, s.biased(4099, 3071))) }},
	{"transpose", func(s *sketch) { s.output(s.Scale(s.Transpose(s.input(ir.Float32, 4099, 3071)), 2)) }},
	{"odd_column_sums", func(s *sketch) { s.output(s.SumTo(s.input(ir.BFloat16, 20_000, 3071), ir.Dims(3071))) }},
	{"total", func(s *sketch) { s.output(s.SumTo(s.input(ir.Float32, 4096, 3071), ir.Shape{})) }},
}

// ends reads the first and the last elements of a tensor.
func ends(t *testing.T, d device.Device, p device.Ptr, of ir.Type) (values []float32) {
	count := min(of.Elements(), 1<<20)
	for _, first := range []int{0, of.Elements() - count} {
		at := p + device.Ptr(first*of.DType.Size())
		if of.DType == ir.Float32 {
			values = append(values, read[float32](t, d, at, count)...)
			continue
		}
		for _, bits := range read[uint16](t, d, at, count) {
			values = append(values, ir.FromBFloat16(bits))
		}
	}
	return values
}

func TestLargeKernelsAgreeWithTheCPU(t *testing.T) {
	d := openGPU(t, false)
	host, err := cpu.Open(cpu.Options{})
	must(t, err)
	defer host.Close()
	for _, w := range slices.Concat(workloads, outliers) {
		t.Run(w.name, func(t *testing.T) {
			s, result := w.compile(t)
			runOn := func(d device.Device) []device.Ptr {
				p, err := d.Load(result.Plan)
				must(t, err)
				defer p.Close()
				run := s.newRun(t, d, result)
				must(t, p.Run(run, 0, len(result.Plan.Steps)))
				return run.Bases
			}
			onGPU, onHost := runOn(d), runOn(host)
			for i, base := range result.Outputs {
				of := s.graph.Outputs[i].Value.Of
				got, want := ends(t, d, onGPU[base], of), ends(t, host, onHost[base], of)
				var typical float64
				for _, x := range want {
					typical += math.Abs(float64(x)) / float64(len(want))
				}
				relative := map[ir.DType]float64{ir.Float32: 1e-4, ir.BFloat16: 0x1p-7}[of.DType]
				var worst float64
				for n, x := range want {
					worst = max(worst, math.Abs(float64(got[n]-x))/(relative*math.Abs(float64(x))+1e-4*typical))
				}
				if !(worst <= 1) {
					t.Errorf("output %d is off by up to %.3g times the tolerance", i, worst)
				}
			}
		})
	}
}
