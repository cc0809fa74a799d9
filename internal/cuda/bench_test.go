package cuda

import (
	"fmt"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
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
	for _, layer := range []struct{ tokens, in, out, unit int }{
		{tokens, 768, 2304, 1}, {tokens, 768, 768, 1}, {tokens, 768, 3072, 1}, {tokens, 3072, 768, 1}, {tokens - 1, 3072, 768, 1},
		{tokens, 768, 50304, 1}, {tokens, 768, 50257, 64}, {tokens, 768, 50257, 1},
	} {
		bases, tokens := [3]int{1, 2, 3}, layer.tokens
		for i, step := range []plan.Step{
			productStep(bases, tokens, layer.out, layer.in, ir.BFloat16, ir.BFloat16, 2, layer.unit),
			productStep(bases, tokens, layer.in, layer.out, ir.BFloat16, ir.BFloat16, 0, layer.unit),
			productStep(bases, layer.out, layer.in, tokens, ir.BFloat16, ir.Float32, 1, layer.unit),
		} {
			b.Run(fmt.Sprintf("%dx%d_to_%d_unit_%d/%s", tokens, layer.in, layer.out, layer.unit, []string{"forward", "dX", "dW"}[i]), func(b *testing.B) {
				var steps []plan.Step
				for range fewestTunedSteps {
					steps = append(steps, step)
				}
				p := planOf(4, steps...)
				run := &device.Run{Bases: []device.Ptr{allocate(b, d, p.ArenaBytes)}}
				for _, arg := range step.Args {
					run.Bases = append(run.Bases, noise(b, d, ir.BFloat16, int(arg.High/2), -1, 1))
				}
				timeSteps(b, d, d.load(b, p), run, 0, 1)
				b.ReportMetric(2*float64(tokens*layer.in*layer.out*b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
			})
		}
	}
	d.expectSilence(b)
}

func BenchmarkAttention(b *testing.B) {
	d := openGPU(b, false)
	for _, a := range []modelAttention{
		causalAttention(16, 1024, 12, 12, 64), causalAttention(4, 2048, 32, 8, 64), causalAttention(32, 256, 4, 4, 64),
		packedAttention(32, 32, 300, 2048, 32, 8, 64), packedAttention(32, 32, 300, 2048, 16, 8, 128), packedAttention(2, 2, 6000, 16384, 16, 8, 128),
		packedAttention(32, 64, 300, 2048, 32, 8, 64), packedAttention(32, 256, 300, 2048, 32, 8, 64),
	} {
		run := a.newRun(b, d)
		for i, load := range []func(testing.TB, *plan.Plan) *program{d.load, d.loadWithoutCuDNN} {
			for step, pass := range []string{"forward", "backward"} {
				b.Run(fmt.Sprintf("%v/%s/%s", a, []string{"default", "own"}[i], pass), func(b *testing.B) {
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
	p, memory := d.load(b, planOf(2, steps...)), noise(b, d, ir.Float32, 101*rowFloats, 0, 1)
	for range 3 {
		p.runAll(b, &device.Run{Bases: []device.Ptr{memory, memory}})
	}
	for name, places := range map[string]int{"fixed": 1, "moving": 100} {
		b.Run(name, func(b *testing.B) {
			for i := range b.N {
				p.runAll(b, &device.Run{Bases: []device.Ptr{memory, memory + device.Ptr((1+i%places)*4*rowFloats)}})
			}
			must(b, d.Sync())
		})
	}
}

// BenchmarkNewCounts times the host on 16 small products whose rows differ at every run.
func BenchmarkNewCounts(b *testing.B) {
	const bound, width = 4096, 128
	d := openGPU(b, false)
	var steps []plan.Step
	for i := range 16 {
		steps = append(steps, productStep([3]int{1, 1, 2}, bound, width+8*i, width, ir.BFloat16, ir.BFloat16, 2, 1))
		steps[i].Kernel.(*plan.MatMul).Varies = plan.Rows
	}
	p := d.load(b, planOf(3, steps...))
	run := &device.Run{Bases: []device.Ptr{0, noise(b, d, ir.BFloat16, bound*width, -1, 1), allocate(b, d, 4*bound*width)}}
	for i := 0; b.Loop(); i++ {
		run.Counts = []int{bound - i*67%(bound/2)}
		p.runAll(b, run)
	}
	must(b, d.Sync())
}

func BenchmarkChain(b *testing.B) {
	d := openGPU(b, false)
	for _, w := range []workload{mlpChain(8192, 256, 704), mlpChain(tokens, 576, 1536)} {
		b.Run(w.name, func(b *testing.B) {
			s, result := w.compile(b)
			timeSteps(b, d, d.load(b, result.Plan), s.newRun(b, d, result), 0, len(result.Plan.Steps))
		})
	}
	d.expectSilence(b)
}

// BenchmarkStart opens a device and loads GPT-2's products, attention and kernels, with the cache as it finds it.
// Only the first time in a process counts the loading of the libraries, so run it with -benchtime 1x.
func BenchmarkStart(b *testing.B) {
	steps, bases := causalAttention(16, 1024, 12, 12, 64).plan().Steps, [3]int{1, 2, 3}
	for _, layer := range [][2]int{{768, 2304}, {768, 768}, {768, 3072}, {3072, 768}, {768, 50304}} {
		steps = append(steps,
			productStep(bases, tokens, layer[1], layer[0], ir.BFloat16, ir.BFloat16, 2, 1),
			productStep(bases, tokens, layer[0], layer[1], ir.BFloat16, ir.BFloat16, 0, 1),
			productStep(bases, layer[1], layer[0], tokens, ir.BFloat16, ir.Float32, 1, 1))
	}
	p := withWorkloads(b, planOf(baseDQKV+1, steps...))
	for b.Loop() {
		start := time.Now()
		d := openGPU(b, false)
		b.ReportMetric(time.Since(start).Seconds(), "open-s")
		d.load(b, p)
		d.expectSilence(b)
	}
}
