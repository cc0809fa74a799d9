package fused

import (
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

func TestOffsetsPast32Bits(t *testing.T) {
	const far = 1<<30 + 16 // elements; only the pages at both ends are touched
	source, result := mapped(t, 4*(far+2)), mapped(t, 64)
	copy(view[float32](source, 2), []float32{1, 2})
	copy(view[float32](source+4*far, 2), []float32{3, 4})
	byRow, byCol, gathered := unaryKernel(ir.Neg, 2, 2), unaryKernel(ir.Neg, 2, 2), unaryKernel(ir.Neg, 2, 2)
	byRow.Args[0].Strides = loop.Strides{Rows: []int{far}, Col: 1}
	byCol.Args[0].Strides, byCol.Args[1].Strides = loop.Strides{Rows: []int{1}, Col: far}, loop.Strides{Rows: []int{1}, Col: 2}
	gathered.Args[0].Strides, gathered.Stores[0].Value = loop.Strides{Rows: []int{0}, Col: 1}, 2
	gathered.Instrs = []loop.Instr{
		{Kind: loop.Index, DType: ir.Int32, Strides: loop.Strides{Rows: []int{far / 16}}},
		{Kind: loop.Gather, DType: ir.Float32, In: []int{0}, Step: 16},
		{Kind: loop.Compute, Op: ir.Neg, DType: ir.Float32, In: []int{1}},
	}
	farStep := *gathered
	farStep.Instrs = slices.Clone(gathered.Instrs)
	farStep.Instrs[0].Strides, farStep.Instrs[1].Step = loop.Strides{Rows: []int{1}}, far
	for _, kernel := range []*loop.Kernel{byRow, byCol, gathered, &farStep} {
		for _, set := range isa.Supported() {
			k, got := compile(t, kernel, set), view[float32](result, 4)
			clear(got)
			k.RunAlone([]device.Ptr{device.Ptr(source), device.Ptr(result)}, mapped(t, k.ScratchBytes()))
			if !slices.Equal(got, []float32{-1, -2, -3, -4}) {
				t.Errorf("%v gave %v for\n%v", set, got, kernel)
			}
		}
	}
}

// If x*x - y were one fused operation, the rounding error of the product would be left.
func TestProductsAreRoundedBeforeSums(t *testing.T) {
	source := unaryKernel(ir.Neg, 1, 1)
	const x = 1 + 0x1p-12
	source.Instrs = []loop.Instr{
		{Kind: loop.Load, DType: ir.Float32},
		{Kind: loop.Const, DType: ir.Float32, Value: float64(float32(x * x))},
		{Kind: loop.Compute, Op: ir.Mul, DType: ir.Float32, In: []int{0, 0}},
		{Kind: loop.Compute, Op: ir.Sub, DType: ir.Float32, In: []int{2, 1}},
	}
	source.Stores[0].Value = 3
	for _, set := range isa.Supported() {
		k, memory := compile(t, source, set), mapped(t, 8)
		values := view[float32](memory, 2)
		values[0], values[1] = x, float32(math.NaN())
		k.RunAlone([]device.Ptr{device.Ptr(memory), device.Ptr(memory + 4)}, mapped(t, k.ScratchBytes()))
		if values[1] != 0 {
			t.Errorf("%v left %g", set, values[1])
		}
	}
}

// Else a value that is computed again, within the kernel of a sum, would change that sum's bits.
func TestASumDoesNotDependOnTheRestOfItsKernel(t *testing.T) {
	const longest = 4099
	memory := mapped(t, 4*longest+8)
	terms := view[float32](memory+8, longest)
	for i := range terms {
		terms[i] = float32(math.Sin(float64(i * i)))
	}
	for _, set := range isa.Supported() {
		for _, cols := range []int{11, 24, 61, 200, 1024, longest} {
			var sums []float32
			for _, others := range []int{0, 1, 6, 14} {
				total := loop.Arg{DType: ir.Float32, Written: true}
				source := &loop.Kernel{
					Cols: cols, Args: []loop.Arg{{DType: ir.Float32, Strides: loop.Strides{Col: 1}}, total, total},
					Instrs: []loop.Instr{{Kind: loop.Load, DType: ir.Float32}, {Kind: loop.Reduce, Op: ir.Add, DType: ir.Float32, In: []int{0}}},
				}
				add := func(kind loop.Kind, op ir.Op, in ...int) int {
					source.Instrs = append(source.Instrs, loop.Instr{Kind: kind, Op: op, DType: ir.Float32, In: in})
					return len(source.Instrs) - 1
				}
				x, rest := 0, 1
				for range others {
					x = add(loop.Compute, ir.Tanh, x)
					rest = add(loop.Compute, ir.Add, rest, add(loop.Reduce, ir.Add, x))
				}
				source.Stores = []loop.Store{{Kind: loop.Row, Arg: 1, Value: 1}, {Kind: loop.Row, Arg: 2, Value: rest}}
				k := compile(t, source, set)
				k.RunAlone([]device.Ptr{device.Ptr(memory + 8), device.Ptr(memory), device.Ptr(memory + 4)}, mapped(t, k.ScratchBytes()))
				sums = append(sums, view[float32](memory, 1)[0])
			}
			if slices.Min(sums) != slices.Max(sums) {
				t.Errorf("%v, %d columns: the sums are %v", set, cols, sums)
			}
		}
	}
}

// A large kernel with a long body takes more vectors at once than the registers hold. One row alone does not.
func TestLongBodiesGiveTheBitsOfSingleRows(t *testing.T) {
	const rows, cols = 300, 251
	in, whole, row := mapped(t, 4*rows*cols), mapped(t, 4*rows*cols), mapped(t, 4*cols)
	for i := range rows * cols {
		view[float32](in, rows*cols)[i] = float32(math.Sin(float64(i)))
	}
	for _, exps := range []int{2, 4} {
		build := func(rows int) *Kernel {
			source := unaryKernel(ir.Neg, rows, cols)
			for i := range 3*exps + 1 {
				last := len(source.Instrs) - 1
				next := loop.Instr{Kind: loop.Compute, Op: []ir.Op{ir.Mul, ir.Exp, ir.Sub}[i%3], DType: ir.Float32, In: []int{last, 0}}
				if next.Op == ir.Exp {
					next.In = next.In[:1]
				}
				source.Instrs, source.Stores[0].Value = append(source.Instrs, next), last+1
			}
			return compile(t, source, isa.Best())
		}
		large, small := build(rows), build(1)
		scratch := mapped(t, large.ScratchBytes()+small.ScratchBytes())
		large.RunAlone([]device.Ptr{device.Ptr(in), device.Ptr(whole)}, scratch)
		for at := uintptr(0); at < 4*rows*cols; at += 4 * cols {
			small.RunAlone([]device.Ptr{device.Ptr(in + at), device.Ptr(row)}, scratch)
			if !slices.Equal(view[uint32](whole+at, cols), view[uint32](row, cols)) {
				t.Fatalf("%d exponentials: row %d differs", exps, at/4/cols)
			}
		}
	}
}
