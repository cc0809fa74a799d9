package fused

import (
	"flag"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

var floatStep = flag.Int("step", 16411, "check the functions on every nth float32")

func mapped(t *testing.T, bytes int) uintptr {
	address, err := pages.Map(int64(bytes))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pages.Unmap(address, int64(bytes)) })
	return address
}

func compile(t *testing.T, source *loop.Kernel, set isa.Set) *Kernel {
	var arena jit.Arena
	t.Cleanup(func() { _ = arena.Close() })
	k, err := Compile(source, set.Loops(), &arena)
	if err != nil {
		t.Fatal(err)
	}
	if k.Native() != (set != isa.Portable) {
		t.Fatalf("Native() is %t for %v", k.Native(), set)
	}
	return k
}

func unaryKernel(op ir.Op, rows, cols int) *loop.Kernel {
	strides := loop.Strides{Rows: []int{cols}, Col: 1}
	return &loop.Kernel{
		Rows: []int{rows}, Cols: cols,
		Args:   []loop.Arg{{DType: ir.Float32, Strides: strides}, {DType: ir.Float32, Strides: strides, Written: true}},
		Instrs: []loop.Instr{{Kind: loop.Load, DType: ir.Float32}, {Kind: loop.Compute, Op: op, DType: ir.Float32, In: []int{0}}},
		Stores: []loop.Store{{Arg: 1, Value: 1}},
	}
}

// ulps is the error in units of the last place of a float32.
func ulps(got float32, want float64) float64 {
	if got == float32(want) && math.IsInf(float64(got), 0) || math.IsNaN(float64(got)) && math.IsNaN(want) {
		return 0
	}
	_, exponent := math.Frexp(max(math.Abs(want), 0x1p-126))
	if off := math.Abs(float64(got)-want) / math.Ldexp(1, exponent-24); !math.IsNaN(off) {
		return off
	}
	return math.Inf(1)
}

func TestFunctionsAreAccurate(t *testing.T) {
	const block = 1 << 14
	for _, f := range []struct {
		op        ir.Op
		reference func(float64) float64
		mostUlps  float64
		exact     [2]float32 // an operand, and its result
	}{
		{ir.Exp, math.Exp, 1.5, [2]float32{0, 1}}, {ir.Log, math.Log, 1.5, [2]float32{1, 0}},
		{ir.Tanh, math.Tanh, 3, [2]float32{-20, -1}}, {ir.Erf, math.Erf, 1.5, [2]float32{20, 1}},
		{ir.Sin, math.Sin, 1, [2]float32{0, 0}}, {ir.Cos, math.Cos, 1, [2]float32{0, 1}},
	} {
		for _, set := range isa.Supported() {
			k := compile(t, unaryKernel(f.op, 1, block), set)
			args := []device.Ptr{device.Ptr(mapped(t, 4*block)), device.Ptr(mapped(t, 4*block))}
			xs, ys, scratch := view[float32](uintptr(args[0]), block), view[float32](uintptr(args[1]), block), mapped(t, k.ScratchBytes())
			var worst float64
			var worstAt float32
			for first := int64(0); first < 1<<32; first += int64(block * *floatStep) {
				for i := range xs {
					xs[i] = math.Float32frombits(uint32(first + int64(i**floatStep)))
				}
				xs[0] = f.exact[0]
				k.RunAlone(args, scratch)
				if ys[0] != f.exact[1] {
					t.Fatalf("%v: %v(%g) is %g", set, f.op, xs[0], ys[0])
				}
				for i, x := range xs {
					if off := ulps(ys[i], f.reference(float64(x))); off > worst {
						worst, worstAt = off, x
					}
				}
			}
			t.Logf("%v: %v is off by %.2f ulp at %g", set, f.op, worst, worstAt)
			if worst > f.mostUlps {
				t.Errorf("the limit is %g ulp", f.mostUlps)
			}
		}
	}
}

func TestPowersAreRoundedOnce(t *testing.T) {
	const n = 1 << 14
	source := unaryKernel(ir.Pow, 1, n)
	source.Args = append(source.Args, source.Args[0])
	source.Instrs = []loop.Instr{
		source.Instrs[0], {Kind: loop.Load, DType: ir.Float32, Arg: 2}, {Kind: loop.Compute, Op: ir.Pow, DType: ir.Float32, In: []int{0, 1}},
	}
	source.Stores[0].Value = 2
	args := []device.Ptr{device.Ptr(mapped(t, 4*n)), device.Ptr(mapped(t, 4*n)), device.Ptr(mapped(t, 4*n))}
	bases, powers, exponents := view[float32](uintptr(args[0]), n), view[float32](uintptr(args[1]), n), view[float32](uintptr(args[2]), n)
	random := rand.New(rand.NewPCG(1, 2))
	for i := range bases {
		switch i % 4 {
		case 0: // many of these are exact
			bases[i], exponents[i] = float32(random.IntN(41)-20), float32(random.IntN(61)-30)
		case 1:
			root := random.IntN(4096)
			bases[i], exponents[i] = float32(root*root), float32(random.IntN(4))/2
		default: // any base, or one near 1, with a result anywhere in the range or just outside it
			bases[i] = []float32{math.Float32frombits(random.Uint32N(0x7f800000)), 1 + float32(random.NormFloat64())/1e4}[i%2]
			exponents[i] = float32((290*random.Float64() - 155) / math.Log2(float64(bases[i])))
		}
	}
	for _, set := range isa.Supported() {
		k := compile(t, source, set)
		k.RunAlone(args, mapped(t, k.ScratchBytes()))
		for i, got := range powers {
			if want := math.Pow(float64(bases[i]), float64(exponents[i])); ulps(got, want) > 0.51 {
				t.Fatalf("%v: %g to the %g is %g, want %g", set, bases[i], exponents[i], got, want)
			}
		}
	}
}
