package dense

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/fused"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Winograd's method computes a square of 2x2 results of a 3x3 filter from 16 products, where the direct one takes 36. It changes the
// basis of the 4x4 inputs and of the filter, multiplies them plane by plane, and changes back. With this smallest square the
// changes only add and halve, so the errors are those of a direct sum, and no input reaches a result outside its filter.

// A basis is applied along the rows of a square, and then along its columns.
type basis [][]float64

var (
	ofInputs  = basis{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}}
	ofFilter  = basis{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}
	toResults = basis{{1, 1, 1, 0}, {0, 1, -1, -1}}
)

const planes = 16

func (b basis) transposed() basis {
	t := make(basis, len(b[0]))
	for _, row := range b {
		for j, x := range row {
			t[j] = append(t[j], x)
		}
	}
	return t
}

// suitsWinograd reports whether the products that the method saves outweigh its changes of basis. A dilated filter is a plain one
// on each of several lattices, whose squares must not overhang by much.
func suitsWinograd(k *plan.Conv) bool {
	const fewestChannels, fewestSquares = 16, 24
	for _, a := range k.Slides {
		if a.Taps != 3 || a.Stride != 1 || min(a.In, a.Out) < 4 || 4*alignUp(a.Out, 2*a.Dilation) > 5*a.Out+4 {
			return false
		}
	}
	return k.Groups == 1 && min(k.Inputs, k.Outputs) >= fewestChannels && k.Batch*k.Slides[0].Out*k.Slides[1].Out >= 4*fewestSquares
}

// squares is where some squares of vectors lie, in bytes: between the squares of a grid, and between the elements of one.
type squares struct {
	grid      []int
	down, row int
}

// change is a loop kernel that applies a basis to each of a grid of squares, whose elements are vectors.
type change struct {
	*fused.Kernel
	from, to []int // the offsets of a square's elements
}

// changer compiles changes, and keeps the first error.
type changer struct {
	loops   *vec.Target
	code    *jit.Arena
	scratch int // what any of them needs
	err     error
}

const changeArgBytes = 2 * planes * 8

func (c *changer) compile(b basis, grid []int, width int, from, to squares) *change {
	k, made := &loop.Kernel{Rows: grid, Cols: width}, &change{}
	arg := func(of squares, offsets *[]int, i, j int, written bool) int {
		strides := loop.Strides{Col: 1}
		for _, bytes := range of.grid {
			strides.Rows = append(strides.Rows, bytes/wordBytes)
		}
		k.Args, *offsets = append(k.Args, loop.Arg{DType: ir.Float32, Strides: strides, Written: written}), append(*offsets, i*of.down+j*of.row)
		return len(k.Args) - 1
	}
	halves := make([][]int, len(b))
	for j := range b[0] {
		var column []int
		for i := range b[0] {
			column = append(column, addInstr(k, loop.Instr{Kind: loop.Load, Arg: arg(from, &made.from, i, j, false)}))
		}
		for i, factors := range b {
			halves[i] = append(halves[i], combine(k, factors, column))
		}
	}
	for i, row := range halves {
		for j, factors := range b {
			k.Stores = append(k.Stores, loop.Store{Value: combine(k, factors, row), Arg: arg(to, &made.to, i, j, true)})
		}
	}
	if c.err == nil {
		made.Kernel, c.err = fused.Compile(k, c.loops, c.code)
	}
	if c.err == nil {
		c.scratch = max(c.scratch, changeArgBytes+made.ScratchBytes())
	}
	return made
}

func addInstr(k *loop.Kernel, in loop.Instr) int {
	in.DType = ir.Float32
	k.Instrs = append(k.Instrs, in)
	return len(k.Instrs) - 1
}

// combine adds up values times factors, the positive ones first.
func combine(k *loop.Kernel, factors []float64, values []int) int {
	compute := func(op ir.Op, in ...int) int { return addInstr(k, loop.Instr{Kind: loop.Compute, Op: op, In: in}) }
	sum := -1
	for _, op := range []ir.Op{ir.Add, ir.Sub} {
		for i, factor := range factors {
			if factor == 0 || factor < 0 != (op == ir.Sub) {
				continue
			}
			term := values[i]
			if size := math.Abs(factor); size != 1 {
				term = compute(ir.Mul, term, addInstr(k, loop.Instr{Kind: loop.Const, Value: size}))
			}
			switch {
			case sum >= 0:
				sum = compute(op, sum, term)
			case op == ir.Sub:
				sum = compute(ir.Neg, term)
			default:
				sum = term
			}
		}
	}
	return sum
}

func (c *change) run(to, from, scratch uintptr) {
	args := view[device.Ptr](scratch, len(c.from)+len(c.to))
	for i, offset := range c.from {
		args[i] = device.Ptr(at(from, offset))
	}
	for i, offset := range c.to {
		args[len(c.from)+i] = device.Ptr(at(to, offset))
	}
	c.RunAlone(args, at(scratch, changeArgBytes))
}

// tiling cuts images into patches of equally many squares, which may overhang. A block is the patches that are multiplied together.
type tiling struct{ down, across, together int }

func newTiling(rows, cols int) (best tiling) {
	const mostSquares = 56
	rows, cols = ceilDiv(rows, 2), ceilDiv(cols, 2)
	least := math.MaxInt
	for down := 1; down <= min(rows, mostSquares); down++ {
		for across := 1; across <= min(cols, mostSquares/down); across++ {
			// A patch costs its squares, the border that is staged with them, and some calls.
			if cost := ceilDiv(rows, down) * ceilDiv(cols, across) * (16*down*across + 2*down + across + 16); cost < least {
				best, least = tiling{down, across, mostSquares / (down * across)}, cost
			}
		}
	}
	return best
}

func (t tiling) squares() int { return t.down * t.across }

// staging is that of an image of so many channels, of which a patch has some.
func (t tiling) staging(rows, cols walk, staged, channels int) staging {
	rows.band, cols.band = 2*t.down, 2*t.across
	return staging{rows, cols, staged * wordBytes, oddLines(cols.staged(cols.band) * staged * wordBytes), channels * wordBytes}
}

// stageWhole stages a patch at its full size.
func (s *staging) stageWhole(dst, source uintptr, i, channels int) {
	p := s.patchAt(i)
	p.rows, p.cols = s.rows.band, s.cols.band
	s.stage(dst, source, p, channels)
}

func (s *staging) inSquares() squares {
	return squares{[]int{2 * s.rowBytes, 2 * s.pixelBytes}, s.rowBytes, s.pixelBytes}
}

// stack is a matrix for each plane, with a row of channels for each square of a block.
type stack struct{ row, plane int }

func (t tiling) stack(channels int) stack {
	row := oddLines(channels * wordBytes)
	return stack{row, oddLines(t.together * t.squares() * row)}
}

func (t tiling) inStack(s stack) squares {
	return squares{[]int{t.across * s.row, s.row}, 4 * s.plane, s.plane}
}

func (s stack) bytes() int { return planes * s.plane }

func (s stack) layout() routine.Layout { return routine.Layout{DType: ir.Float32, Row: s.row} }

// plainWalk passes over each position of an axis, by the lattices of a filter.
func plainWalk(length int, filter ir.Slide) walk {
	return forwardWalk(ir.Slide{In: length, Out: length, Taps: 1, Stride: 1, Dilation: 1}).interleaved(filter.Dilation)
}
