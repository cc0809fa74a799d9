package cuda

import (
	"fmt"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

func timeSteps(b *testing.B, d *testGPU, p *program, run *device.Run, from, to int) {
	for range 3 {
		must(b, p.Run(run, from, to))
	}
	must(b, d.Sync())
	b.ResetTimer()
	for range b.N {
		must(b, p.Run(run, from, to))
	}
	must(b, d.Sync())
	b.StopTimer()
}

func (s *sketch) newRun(t testing.TB, d *testGPU, result *passes.Result) *device.Run {
	run := &device.Run{Bases: make([]device.Ptr, result.Plan.Bases)}
	for i, input := range s.inputs {
		high := 1.0
		if input.Type().DType == ir.Int32 {
			high = 4096
		}
		run.Bases[passes.FirstInputBase+i] = d.noise(t, input.Type().DType, input.Type().Elements(), 0.01, high)
	}
	for _, e := range extentsOf(result.Plan) {
		if run.Bases[e.base] == 0 {
			run.Bases[e.base] = d.allocate(t, e.high)
		}
	}
	return run
}

// BenchmarkWorkloads counts each input and output once.
func BenchmarkWorkloads(b *testing.B) {
	d := openGPU(b, false)
	for _, w := range workloads {
		b.Run(w.name, func(b *testing.B) {
			s, result := w.compile(b)
			bytes := 0
			for _, input := range s.inputs {
				bytes += input.Type().Elements() * input.Type().DType.Size()
			}
			for _, out := range s.graph.Outputs {
				bytes += out.Value.Of.Elements() * out.Value.Of.DType.Size()
			}
			b.SetBytes(int64(bytes))
			p := d.load(b, result.Plan)
			timeSteps(b, d, p, s.newRun(b, d, result), 0, len(p.steps))
			b.ReportMetric(float64(len(p.steps)), "steps")
			b.ReportMetric(float64(len(p.segments[0].actions)), "launches")
		})
	}
}

func BenchmarkOrderedScatter(b *testing.B) {
	d := openGPU(b, true)
	for _, w := range workloads {
		if w.name == "embedding_grad" {
			s, result := w.compile(b)
			timeSteps(b, d, d.load(b, result.Plan), s.newRun(b, d, result), 0, len(result.Plan.Steps))
		}
	}
}

// BenchmarkProducts times the three products of a linear layer. A unit of 1 leaves odd rows unpadded.
func BenchmarkProducts(b *testing.B) {
	d := openGPU(b, false)
	for _, layer := range []struct{ in, out, unit int }{
		{768, 2304, 1}, {768, 768, 1}, {768, 3072, 1}, {3072, 768, 1}, {768, 50304, 1}, {768, 50257, 64}, {768, 50257, 1},
	} {
		bases := [3]int{1, 2, 3}
		for i, step := range []plan.Step{
			productStep(bases, tokens, layer.out, layer.in, ir.BFloat16, ir.BFloat16, 2, layer.unit),
			productStep(bases, tokens, layer.in, layer.out, ir.BFloat16, ir.BFloat16, 0, layer.unit),
			productStep(bases, layer.out, layer.in, tokens, ir.BFloat16, ir.Float32, 1, layer.unit),
		} {
			b.Run(fmt.Sprintf("%d_to_%d_unit_%d/%s", layer.in, layer.out, layer.unit, []string{"forward", "dX", "dW"}[i]), func(b *testing.B) {
				var steps []plan.Step
				for range fewestTunedSteps {
					steps = append(steps, step)
				}
				p := planOf(4, steps...)
				run := &device.Run{Bases: []device.Ptr{d.allocate(b, p.ArenaBytes)}}
				for _, arg := range step.Args {
					run.Bases = append(run.Bases, d.noise(b, ir.BFloat16, int(arg.High/2), -1, 1))
				}
				timeSteps(b, d, d.load(b, p), run, 0, 1)
				b.ReportMetric(2*tokens*float64(layer.in*layer.out*b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
			})
		}
	}
	d.expectSilence(b)
}

func BenchmarkAttention(b *testing.B) {
	d := openGPU(b, false)
	for _, a := range []packedAttention{{16, 1024, 12, 12, 64, true}, {4, 2048, 32, 8, 64, true}, {32, 256, 4, 4, 64, true}} {
		run := a.newRun(b, d)
		for i, load := range []func(testing.TB, *plan.Plan) *program{d.load, d.loadWithoutCuDNN} {
			for step, pass := range []string{"forward", "backward"} {
				b.Run(fmt.Sprintf("%dx%dx%d/%s/%s", a.batch, a.length, a.heads, []string{"cuDNN", "own"}[i], pass), func(b *testing.B) {
					// Repeats make a graph, which keeps the host's time out of short kernels.
					p := a.plan()
					p.Steps = []plan.Step{p.Steps[0], p.Steps[step], p.Steps[step], p.Steps[step], p.Steps[step]}
					loaded := load(b, p)
					must(b, loaded.Run(run, 0, 1))
					timeSteps(b, d, loaded, run, 1, 5)
					b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(4*b.N), "ns/op")
				})
			}
		}
	}
	d.expectSilence(b)
}

// BenchmarkReplay times a graph of 500 tiny dependent kernels, whose input stays or moves at every run.
func BenchmarkReplay(b *testing.B) {
	d := openGPU(b, false)
	steps := []plan.Step{addStep([2]int{0, 0}, [2]int{1, 0}, 1)}
	for range 499 {
		steps = append(steps, addStep([2]int{0, 0}, [2]int{0, 0}, 1))
	}
	p, memory := d.load(b, planOf(2, steps...)), d.noise(b, ir.Float32, 101*rowFloats, 0, 1)
	for name, places := range map[string]int{"fixed": 1, "moving": 100} {
		b.Run(name, func(b *testing.B) {
			for i := range b.N {
				p.runAll(b, &device.Run{Bases: []device.Ptr{memory, memory + device.Ptr((1+i%places)*4*rowFloats)}})
			}
			must(b, d.Sync())
		})
	}
}
