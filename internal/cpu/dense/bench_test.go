//go:build linux

package dense

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/cpu/x86/kernels"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// benchBound is the bound of the tokens, where they vary.
const benchBound = 16384

// BenchmarkMatMul times the three products of a linear layer: y = x Wᵀ, dx = dy W and dW = dyᵀ x.
func BenchmarkMatMul(b *testing.B) {
	layers := []struct {
		name            string
		tokens, in, out int
	}{
		{"micro", 32, 16, 48}, {"micro", 32, 64, 16}, {"micro", 32, 16, 1024},
		{"small", 1024, 256, 256}, {"small", 1024, 256, 704}, {"small", 1024, 704, 256}, {"small", 1024, 256, 4096},
		{"gpt2", 512, 768, 768}, {"gpt2", 512, 768, 3072}, {"gpt2", 512, 3072, 768}, {"head", 512, 768, 50304},
		{"smol", 512, 576, 192}, {"smol", 512, 576, 1536}, {"llama1b", 256, 2048, 8192}, {"odd", 500, 333, 1001},
		{"lora", 512, 768, 8}, {"lora", 512, 8, 768}, {"lora", 512, 768, 16}, {"lora", 512, 16, 768},
		{"generate", 1, 768, 3072}, {"generate", 4, 768, 3072}, {"generate", 8, 768, 3072}, {"generate", 16, 768, 3072},
	}
	rows := func(n int) plan.Matrix { return plan.Matrix{Row: n, Col: 1} }
	cols := func(n int) plan.Matrix { return plan.Matrix{Row: 1, Col: n} }
	eachVariant(b, func(b *testing.B, set isa.Set, dtype ir.DType) {
		for _, l := range layers {
			for i, k := range []plan.MatMul{
				{M: l.tokens, N: l.out, K: l.in, A: rows(l.in), B: cols(l.in), Out: dtype},
				{M: l.tokens, N: l.in, K: l.out, A: rows(l.out), B: rows(l.in), Out: dtype},
				{M: l.out, N: l.in, K: l.tokens, A: cols(l.out), B: rows(l.in), Out: ir.Float32},
			} {
				k.Batch, k.In, k.C = 1, dtype, rows(k.N)
				varying := k
				varying.Varies, varying.M = plan.Rows, benchBound
				if i == 2 {
					varying.Varies, varying.M, varying.K = plan.Depth, k.M, benchBound
				}
				for j, form := range []*plan.MatMul{&k, &varying} {
					name := fmt.Sprintf("%s_%dx%dx%d/%s/%s", l.name, l.tokens, l.in, l.out, []string{"y", "dx", "dW"}[i], []string{"fixed", "varying"}[j])
					b.Run(name, func(b *testing.B) {
						kernel, err := NewMatMul(form, set.Dense())
						if err != nil {
							b.Fatal(err)
						}
						args := []device.Ptr{random(b, dtype, k.M*k.K), random(b, dtype, k.K*k.N), random(b, k.Out, k.M*k.N)}
						workspace := random(b, ir.Float32, int(Workspace(form))/4+1)
						measure(b, set, dtype, kernel, args, workspace, l.tokens, 2*float64(k.M*k.N)*float64(k.K))
					})
				}
			}
		}
	})
}

// BenchmarkAttention counts the products that causal attention needs: two forward and five backward, on the visible keys.
func BenchmarkAttention(b *testing.B) {
	shapes := []struct {
		name                                       string
		batch, queries, keys, heads, kvHeads, size int
	}{
		{"micro", 2, 16, 16, 1, 1, 16}, {"small", 8, 128, 128, 4, 4, 64}, {"gpt2", 2, 256, 256, 12, 12, 64},
		{"smol", 2, 256, 256, 9, 3, 64}, {"long", 1, 2048, 2048, 2, 2, 64}, {"longer", 1, 8192, 8192, 1, 1, 128},
		{"generate", 1, 1, 512, 9, 3, 64},
	}
	eachVariant(b, func(b *testing.B, set isa.Set, dtype ir.DType) {
		for _, s := range shapes {
			q := plan.Heads{Batch: s.queries * s.heads * s.size, Position: s.heads * s.size, Head: s.size}
			kv := plan.Heads{Batch: s.keys * s.kvHeads * s.size, Position: s.kvHeads * s.size, Head: s.size}
			for _, products := range []int{2, 5} {
				k := &plan.Attention{
					Batch: s.batch, Queries: s.queries, Keys: s.keys, Heads: s.heads, KVHeads: s.kvHeads, Size: s.size,
					DType: dtype, Scale: 0.125, Causal: true, Backward: products == 5,
					Q: q, K: kv, V: kv, Out: q, DOut: q, DQ: q, DK: kv, DV: kv,
				}
				b.Run(s.name+"/"+k.Name(), func(b *testing.B) {
					kernel, err := NewAttention(k, set.Dense())
					if err != nil {
						b.Fatal(err)
					}
					args := make([]device.Ptr, plan.AttnDV+1)
					for i := range args {
						args[i] = random(b, dtype, 2*s.batch*max(q.Batch, kv.Batch))
					}
					scores := s.batch * s.heads * s.queries * (2*s.keys - s.queries + 1) / 2
					measure(b, set, dtype, kernel, args, random(b, ir.Float32, int(Workspace(k))/4+1), 0, float64(2*products*scores*s.size))
				})
			}
		}
	})
}

// BenchmarkDeltaRule counts the products with the state that the recurrence needs: three forward and eight backward.
func BenchmarkDeltaRule(b *testing.B) {
	const tokens, heads, size = 512, 4, 128
	l := plan.Heads{Batch: tokens * heads * size, Position: heads * size, Head: size}
	eachVariant(b, func(b *testing.B, set isa.Set, dtype ir.DType) {
		for _, products := range []int{3, 8} {
			k := &plan.DeltaRule{
				Batch: 1, Positions: tokens, Heads: heads, KeyHeads: heads, KeySize: size, ValueSize: size,
				DType: dtype, Backward: products == 8, Q: l, K: l, V: l, Out: l,
			}
			b.Run(k.Name(), func(b *testing.B) {
				kernel, err := NewDeltaRule(k, set.Dense())
				if err != nil {
					b.Fatal(err)
				}
				args := make([]device.Ptr, plan.DeltaArgs)
				for i := range args {
					args[i] = random(b, dtype, l.Batch)
				}
				for i := range tokens * heads { // gates that keep the state bounded
					view[float32](uintptr(args[plan.DeltaDecay]), i+1)[i], view[float32](uintptr(args[plan.DeltaBeta]), i+1)[i] = -0.05, 0.01
				}
				measure(b, set, dtype, kernel, args, 0, 0, float64(2*products*l.Batch*size))
			})
		}
	})
}

// BenchmarkPackedAttention times examples end to end in a row whose length varies, beside a batch of the same.
func BenchmarkPackedAttention(b *testing.B) {
	const tokens, heads, kvHeads, size = 2048, 4, 2, 64
	eachVariant(b, func(b *testing.B, set isa.Set, dtype ir.DType) {
		for _, length := range []int{32, 128, 256, 1024} {
			for i, products := range []int{2, 2, 5, 5} {
				examples := tokens / length
				k, form := packedAttention(benchBound, examples, heads, kvHeads, size, dtype), "packed"
				k.Backward = products == 5
				if i%2 == 0 {
					form, k.Varies, k.Examples, k.Batch, k.Queries, k.Keys = "batch", plan.Fixed, 0, examples, length, length
					for _, h := range []*plan.Heads{&k.Q, &k.K, &k.V, &k.Out, &k.DOut, &k.DQ, &k.DK, &k.DV} {
						h.Batch = length * h.Position
					}
				}
				b.Run(fmt.Sprintf("%d/%s/%s", length, k.Name(), form), func(b *testing.B) {
					kernel, err := NewAttention(k, set.Dense())
					if err != nil {
						b.Fatal(err)
					}
					args := make([]device.Ptr, plan.AttnDV+1)
					for i := range args {
						args[i] = random(b, dtype, tokens*heads*size)
					}
					for i := range examples + 1 {
						view[int32](uintptr(args[plan.AttnSpans]), examples+1)[i] = int32(i * length)
					}
					workspace := random(b, ir.Float32, int(Workspace(k))/4+1)
					measure(b, set, dtype, kernel, args, workspace, tokens, float64(products*tokens*heads*(length+1)*size))
				})
			}
		}
	})
}

// BenchmarkPrepare times the generation of code, for each instruction set whether or not it runs here.
func BenchmarkPrepare(b *testing.B) {
	fixed := plan.MatMul{
		Batch: 1, M: 1024, N: 256, K: 704, In: ir.BFloat16, Out: ir.Float32,
		A: plan.Matrix{Row: 704, Col: 1}, B: plan.Matrix{Row: 1, Col: 704}, C: plan.Matrix{Row: 256, Col: 1},
	}
	rows, depth, packed := fixed, fixed, packedAttention(benchBound, 16, 4, 2, 64, ir.BFloat16)
	rows.Varies, packed.Backward = plan.Rows, true
	depth.Varies, depth.K, depth.A, depth.B = plan.Depth, benchBound, plan.Matrix{Row: 1, Col: 1024}, fixed.C
	for _, set := range isa.All {
		for name, prepare := range map[string]func() (Kernel, error){
			"fixed":  func() (Kernel, error) { return NewMatMul(&fixed, set.Dense()) },
			"rows":   func() (Kernel, error) { return NewMatMul(&rows, set.Dense()) },
			"depth":  func() (Kernel, error) { return NewMatMul(&depth, set.Dense()) },
			"packed": func() (Kernel, error) { return NewAttention(packed, set.Dense()) },
		} {
			b.Run(set.String()+"/"+name, func(b *testing.B) {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				start := threadSeconds()
				for b.Loop() {
					kernel, err := prepare()
					if err != nil {
						b.Fatal(err)
					}
					_ = kernel.Close()
				}
				b.ReportMetric((threadSeconds()-start)*1e9/float64(b.N), "ns/op")
			})
		}
	}
}

func eachVariant(b *testing.B, bench func(*testing.B, isa.Set, ir.DType)) {
	for _, set := range isa.Supported() {
		for _, dtype := range []ir.DType{ir.Float32, ir.BFloat16} {
			b.Run(fmt.Sprintf("%v/%v", set, dtype), func(b *testing.B) { bench(b, set, dtype) })
		}
	}
}

func random(b *testing.B, dtype ir.DType, count int) device.Ptr {
	bytes := count * dtype.Size()
	address, err := pages.Map(int64(bytes))
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { pages.Unmap(address, int64(bytes)) })
	const period = 4099
	rng := rand.New(rand.NewPCG(uint64(count), 0))
	for i := range min(count, period) {
		routine.Write(at(address, i*dtype.Size()), dtype, float32(rng.NormFloat64()))
	}
	for memory, done := view[byte](address, bytes), period*dtype.Size(); done < bytes; done *= 2 {
		copy(memory[done:], memory[:done])
	}
	return device.Ptr(address)
}

func threadSeconds() float64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now)
	return float64(now.Nano()) * 1e-9
}

// measure alternates the kernel with a loop at the processor's peak, in one thread's CPU time, so that both meet the
// same clock and neighbours. It reports the best run against the best peak, and the median against the median.
func measure(b *testing.B, set isa.Set, dtype ir.DType, kernel Kernel, args []device.Ptr, workspace device.Ptr, live int, flops float64) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer kernel.Close()
	threads := pool.New(1, pool.Options{})
	defer threads.Close()
	team := threads.Acquire()
	defer team.Release()
	peak := peakLoop(b, set, dtype)
	repeats := 1 + int(1e7/(flops+1e4))
	var times, peaks []float64
	kernel.Run(team, args, workspace, live)
	for b.Loop() {
		start := threadSeconds()
		for range repeats {
			kernel.Run(team, args, workspace, live)
		}
		times = append(times, (threadSeconds()-start)/float64(repeats))
		if peak != nil {
			peaks = append(peaks, peak())
		}
	}
	slices.Sort(times)
	slices.Sort(peaks)
	median := len(times) / 2
	b.ReportMetric(times[0]*1e9, "ns/op")
	b.ReportMetric(flops/times[0]*1e-9, "GFLOP/s")
	if peak != nil {
		b.ReportMetric(100*flops/times[0]/peaks[len(peaks)-1], "%peak")
		b.ReportMetric(100*flops/times[median]/peaks[median], "%peak-median")
	}
}

// peakLoop returns a function that measures the FLOP/s of multiply-adds on registers alone, or nil for
// an instruction set that it has no loop for.
func peakLoop(b *testing.B, set isa.Set, dtype ir.DType) func() float64 {
	level, ok := set.(kernels.Level)
	if !ok {
		return nil
	}
	const rounds = 40000
	m := level.Machine()
	v, multiply, perLane := x86.NewVector(m.ISA), x86.VFMADD231PS, 2
	if m.DotPairs != nil && dtype == ir.BFloat16 {
		multiply, perLane = x86.VDPBF16PS, 4
	}
	sums := v.Registers() - 2
	flops := rounds * sums * v.Lanes() * perLane
	for i := range v.Registers() {
		v.Splat(v.Reg(i), v.Float(0.7))
	}
	v.Emit(x86.MOV, x86.RAX, x86.Imm(rounds))
	onAMX := m.AMX != nil && dtype == ir.BFloat16
	if onAMX {
		flops = rounds * 4 * 2 * squareSide * squareSide * squareDepth
		m.ConfigureAMX(v)
	}
	top := v.Here()
	if onAMX {
		for i := range x86.Tile(4) {
			v.Emit(x86.TDPBF16PS, i, 4+i/2, 6+i%2)
		}
	} else {
		for i := range sums {
			v.Emit(multiply, v.Reg(i), v.Reg(sums), v.Reg(sums+1))
		}
	}
	v.Emit(x86.DEC, x86.RAX)
	v.Emit(x86.JNE, top)
	if onAMX {
		v.Emit(x86.TILERELEASE)
	}
	v.Emit(x86.RET)
	var code jit.Arena
	b.Cleanup(func() { _ = code.Close() })
	entry, err := code.Load("peak", v.Assembler)
	if err != nil {
		b.Fatal(err)
	}
	return func() float64 {
		start := threadSeconds()
		entry.Call(unsafe.Pointer(nil))
		return float64(flops) / (threadSeconds() - start)
	}
}
