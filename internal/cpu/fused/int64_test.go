package fused

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

func TestInt64IsGeneratedAndExact(t *testing.T) {
	const count = 4099
	rng := rand.New(rand.NewPCG(1, 2))
	// Sums of a few powers of two lie next to carries, and to the ties of a float32.
	draw := func() (n int64) {
		for range rng.IntN(5) {
			n += int64(1-2*rng.IntN(2)) << rng.IntN(64)
		}
		return []int64{n, n, int64(rng.Uint64()) >> rng.IntN(64), 1<<60 + 1<<36 + n%2, n % 70}[rng.IntN(5)]
	}
	source := &loop.Kernel{Cols: count, Instrs: []loop.Instr{
		{Kind: loop.Load, DType: ir.Int64}, {Kind: loop.Load, DType: ir.Int64, Arg: 1},
	}}
	var args []device.Ptr
	addArg := func(dtype ir.DType, written bool) {
		source.Args = append(source.Args, loop.Arg{DType: dtype, Strides: loop.Strides{Col: 1}, Written: written})
		args = append(args, device.Ptr(mapped(t, 8*count)))
	}
	integers := func(arg int) []int64 { return view[int64](uintptr(args[arg]), count) }
	for arg := range 2 {
		addArg(ir.Int64, false)
		for i := range count {
			integers(arg)[i] = draw()
		}
	}
	addResult := func(op ir.Op, dtype ir.DType, in ...int) {
		source.Stores = append(source.Stores, loop.Store{Arg: len(args), Value: len(source.Instrs)})
		source.Instrs = append(source.Instrs, loop.Instr{Kind: loop.Compute, Op: op, DType: dtype, In: in})
		addArg(dtype, true)
	}
	addResult(ir.Cast, ir.Float32, 0)
	for _, op := range []ir.Op{ir.Add, ir.Sub, ir.Mul, ir.Max, ir.Div, ir.Pow} {
		addResult(op, ir.Int64, 0, 1)
	}
	addResult(ir.Cast, ir.Int64, 2)
	narrowed := len(source.Instrs)
	addResult(ir.Cast, ir.Int32, 0)
	addResult(ir.Cast, ir.Int32, 1)
	addResult(ir.Pow, ir.Int32, narrowed, narrowed+1)
	source.Instrs = append(source.Instrs, loop.Instr{Kind: loop.Const, DType: ir.Float32, Value: 0x1p-20})
	addResult(ir.Mul, ir.Float32, 2, len(source.Instrs)-1)
	addResult(ir.Cast, ir.Int64, len(source.Instrs)-1)
	for _, set := range isa.Supported() {
		k := compile(t, source, set)
		for _, result := range args[2:] {
			clear(view[int64](uintptr(result), count))
		}
		k.RunAlone(args, mapped(t, k.ScratchBytes()))
		for i, x := range integers(0) {
			y, rounded := integers(1)[i], view[float32](uintptr(args[2]), count)[i]
			var got []int64
			for _, arg := range []int{3, 4, 5, 6, 7, 8, 9, 14} {
				got = append(got, integers(arg)[i])
			}
			got = append(got, int64(view[int32](uintptr(args[12]), count)[i]))
			want := []int64{
				x + y, x - y, x * y, max(x, y), 0, ir.IntegerPower(x, y), ir.ToInteger(float64(rounded), ir.Int64),
				int64(rounded * 0x1p-20), int64(ir.IntegerPower(int32(x), int32(y))),
			}
			if y != 0 {
				want[4] = x / y
			}
			if rounded != float32(x) || !slices.Equal(got, want) {
				t.Fatalf("%v: %d and %d give %g and %d, want %d", set, x, y, rounded, got, want)
			}
		}
	}
}

// The longest row takes three pieces of each low half.
func TestInt64Reductions(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for _, cols := range []int{1, 7, 1 << 16, 1<<16 + 3} {
		whole := loop.Arg{DType: ir.Int64, Strides: loop.Strides{Rows: []int{1}}, Written: true}
		source := &loop.Kernel{
			Rows: []int{2}, Cols: cols,
			Args: []loop.Arg{{DType: ir.Int64, Strides: loop.Strides{Rows: []int{cols}, Col: 1}}, whole, whole},
			Instrs: []loop.Instr{
				{Kind: loop.Load, DType: ir.Int64},
				{Kind: loop.Reduce, Op: ir.Add, DType: ir.Int64, In: []int{0}}, {Kind: loop.Reduce, Op: ir.Max, DType: ir.Int64, In: []int{0}},
			},
			Stores: []loop.Store{{Kind: loop.Row, Arg: 1, Value: 1}, {Kind: loop.Row, Arg: 2, Value: 2}},
		}
		in, out := mapped(t, 16*cols), mapped(t, 32)
		want := []int64{0, 0, math.MinInt64, math.MinInt64}
		for i := range 2 * cols {
			row := i / cols
			x := []int64{-1, int64(rng.Uint64()) >> 30}[row]
			view[int64](in, 2*cols)[i], want[row], want[2+row] = x, want[row]+x, max(want[2+row], x)
		}
		for _, set := range isa.Supported() {
			k, got := compile(t, source, set), view[int64](out, 4)
			clear(got)
			k.RunAlone([]device.Ptr{device.Ptr(in), device.Ptr(out), device.Ptr(out + 16)}, mapped(t, k.ScratchBytes()))
			if !slices.Equal(got, want) {
				t.Errorf("%v: rows of %d give %d, want %d", set, cols, got, want)
			}
		}
	}
}

// The row counts down from a number, so it takes no memory. It is long enough for the sums of its bytes to pass 32 bits.
func TestInt64SumOfALongRow(t *testing.T) {
	const cols, first = 1<<25 + 3, -1 - 5<<32
	fixed := loop.Arg{DType: ir.Int64, Written: true}
	source := &loop.Kernel{
		Cols: cols, Args: []loop.Arg{fixed},
		Instrs: []loop.Instr{
			{Kind: loop.Index, DType: ir.Int32, Strides: loop.Strides{Col: 1}},
			{Kind: loop.Compute, Op: ir.Cast, DType: ir.Int64, In: []int{0}},
			{Kind: loop.Const, DType: ir.Int64, Value: first},
			{Kind: loop.Compute, Op: ir.Sub, DType: ir.Int64, In: []int{2, 1}},
			{Kind: loop.Reduce, Op: ir.Add, DType: ir.Int64, In: []int{3}},
		},
		Stores: []loop.Store{{Kind: loop.Row, Value: 4}},
	}
	k, out := compile(t, source, isa.Best()), mapped(t, 8)
	k.RunAlone([]device.Ptr{device.Ptr(out)}, mapped(t, k.ScratchBytes()))
	if got, want := view[int64](out, 1)[0], int64(cols*first-cols*(cols-1)/2); got != want {
		t.Errorf("got %d, want %d", got, want)
	}
}
