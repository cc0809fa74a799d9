package kernels

import (
	"slices"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

const (
	crossRows, crossCols, crossRound, crossHalf = routine.CrossRows, routine.CrossCols, routine.CrossRound, routine.CrossHalf

	rowStarts   = int(unsafe.Offsetof(routine.RowHead{}.Starts))
	rowFactor   = int(unsafe.Offsetof(routine.RowHead{}.Factor))
	rowLarge    = int(unsafe.Offsetof(routine.RowHead{}.Large))
	rowScale    = int(unsafe.Offsetof(routine.RowHead{}.Scale))
	rowBound    = int(unsafe.Offsetof(routine.RowHead{}.Bound))
	panelStarts = int(unsafe.Offsetof(routine.PanelHead{}.Starts))
	panelFactor = int(unsafe.Offsetof(routine.PanelHead{}.Factors))
	panelLarge  = int(unsafe.Offsetof(routine.PanelHead{}.Large))
	panelPlain  = int(unsafe.Offsetof(routine.PanelHead{}.Plain))
	listPlain   = int(unsafe.Offsetof(routine.RowList{}.Plain))
)

// The general registers of a crossed tile, beside regA, regB, regDepth and regIndex.
const regFetchEnd = regFetchAt

// crossRowRegs hold the offsets of a tile's rows in the result, or in the addend.
var crossRowRegs = [crossRows]x86.Reg{x86.R9, x86.R10, x86.R11, x86.R13, x86.R15}

// crossCode writes a crossed tile, for AVX2. Its sums take ten registers, two steps of B four, and two elements of A the rest.
//
// The loop leaves the processor no spare cycle, so every other instruction counts. For that reason the tiles go down a panel,
// which stays in the first-level cache, and the lines to fetch are taken as fast as they may be, so that most rounds have none.
type crossCode struct {
	*routine.Tile
	x86.Vector
	vectors int
	x, y    x86.Vec
	stride  int      // of the rows whose offsets are at hand
	aside   []func() // code that seldom runs
}

func generateCrossed(s *routine.Tile, v x86.Vector) {
	c := &crossCode{Tile: s, Vector: v, vectors: ceilDiv(s.Cols, v.Lanes()), x: v.Reg(14), y: v.Reg(15)}
	if s.Fetches {
		v.Emit(x86.MOV, regFetchBase, frameFetchBase)
		v.Emit(x86.MOV, regFetchList, frameFetchOffsets)
		v.Emit(x86.MOV, regFetchEnd, frameFetchLines)
		v.Emit(x86.LEA, regFetchEnd, x86.At(regFetchList, 0).Indexed(regFetchEnd, 4))
	}
	copyField(v, frameRowB, frameB)
	copyField(v, frameRowC, frameC)
	copyField(v, frameRowAddend, frameAddend)
	copyField(v, frameTilesLeft, frameAcross)
	loop(v, frameTilesLeft, func() {
		copyField(v, frameRowA, frameA)
		copyField(v, frameList, frameFrom)
		copyField(v, frameRowsLeft, frameDown)
		loop(v, frameRowsLeft, func() {
			c.fetchResult()
			c.multiply()
			c.finish()
			addToField(v, frameRowA, s.A.Tile)
			addToField(v, frameList, routine.RowListBytes)
		})
		addToField(v, frameRowB, s.B.Tile)
		addToField(v, frameRowC, s.Out.Offset(0, s.Cols))
		addToField(v, frameRowAddend, s.Addend.Offset(0, s.Cols))
	})
	v.Emit(x86.RET)
	for i := 0; i < len(c.aside); i++ {
		c.aside[i]()
	}
}

func (c *crossCode) sum(i, j int) x86.Vec { return c.Reg(2*i + j) }
func (c *crossCode) b(k, j int) x86.Vec   { return c.Reg(2*crossRows + 2*k + j) }
func (c *crossCode) width(j int) int      { return min(c.Lanes(), c.Cols-j*c.Lanes()) }

// rowOffset and panelOffset are the distance of a step of the depth from the start of its round, or of an earlier one.
func rowOffset(k int) int   { return k/crossHalf*routine.HalfBytes + k%crossHalf*wordBytes }
func panelOffset(k int) int { return k * crossCols * wordBytes }

// eachRow emits body with the address of each of the list's rows in a matrix. It goes backward, so that what a vacant place
// stores is overwritten.
func (c *crossCode) eachRow(l routine.Layout, matrix x86.Mem, body func(i int, row x86.Mem)) {
	if c.stride != l.Row {
		c.stride = l.Row
		c.Emit(x86.MOV, regIndex, frameList)
		for i, offset := range crossRowRegs {
			c.Emit(x86.MOVZXB, offset.D(), x86.At(regIndex, i))
			c.MulInt(offset, offset, l.Row)
		}
	}
	c.Emit(x86.MOV, regIndex, matrix)
	for i, offset := range slices.Backward(crossRowRegs[:]) {
		body(i, x86.At(regIndex, 0).Indexed(offset, 1))
	}
}

// seldom has a conditional jump lead to code that lies aside. That goes on at the label.
func (c *crossCode) seldom(jump x86.Op, back x86.Label, body func()) {
	start := c.NewLabel()
	c.Emit(jump, start)
	c.aside = append(c.aside, func() {
		c.Bind(start)
		body()
		c.Emit(x86.JMP, back)
	})
}

func (c *crossCode) fetchResult() {
	if c.ColdDepth == 0 {
		return
	}
	last := func(l routine.Layout) int { return l.Offset(0, c.Cols) - 1 }
	c.eachRow(c.Out, frameRowC, func(_ int, row x86.Mem) { c.Emit(x86.PREFETCHW, row.Plus(last(c.Out))) })
	if c.Addend != c.Out && c.Addend.DType != ir.Invalid {
		c.eachRow(c.Addend, frameRowAddend, func(_ int, row x86.Mem) { c.Emit(x86.PREFETCHT0, row.Plus(last(c.Addend))) })
	}
}

func (c *crossCode) fetchLines() {
	done := c.NewLabel()
	c.Emit(x86.CMP, regFetchList, regFetchEnd)
	c.seldom(x86.JB, done, func() {
		lines := c.LinesPerRound()
		for i := range lines {
			c.Emit(x86.MOVSXD, regIndex, x86.At(regFetchList, 4*i))
			c.Emit(x86.PREFETCHT1, x86.At(regFetchBase, 0).Indexed(regIndex, 1))
		}
		c.AddInt(regFetchList, 4*lines)
	})
	c.Bind(done)
}

func (c *crossCode) multiply() {
	halves, done := c.NewLabel(), c.NewLabel()
	c.Emit(x86.MOV, regA, frameRowA)
	c.Emit(x86.MOV, regB, frameRowB)
	c.Emit(x86.MOV, regDepth, frameDepth)
	plainRounds := func() {
		for i := range 2 * crossRows {
			c.Clear(c.Reg(i))
		}
		c.Bind(halves)
		c.rounds(crossHalf, crossHalf, c.plainStep)
	}
	if c.Cols < crossCols {
		plainRounds()
	} else {
		c.Emit(x86.MOV, regIndex, frameList)
		c.Emit(x86.MOVZXB, regIndex.D(), x86.At(regIndex, listPlain))
		c.Emit(x86.OR, regIndex, x86.At(regB, panelPlain))
		c.seldom(x86.JNE, done, plainRounds)
		c.loadPanelHead(panelStarts)
		for i := range crossRows {
			for j := range c.vectors {
				c.Splat(c.sum(i, j), x86.At(regA, i*routine.RowHeadBytes+rowStarts+j*wordBytes))
				c.Emit(x86.VADDPS, c.sum(i, j), c.sum(i, j), c.b(0, j))
			}
		}
		c.rounds(crossRound, crossRound/2, c.crossedPair)
	}
	c.Bind(done)
	last := c.NewLabel()
	c.Emit(x86.TEST, regDepth, regDepth)
	c.seldom(x86.JNE, last, func() {
		c.Emit(x86.CMP, regDepth, x86.Imm(crossHalf))
		c.Emit(x86.JGE, halves)
		c.rounds(1, 1, c.plainStep)
	})
	c.Bind(last)
}

// rounds repeats a loop of some length as often as what is left of the depth has room for it. Each round has so many bodies.
func (c *crossCode) rounds(length, bodies int, body func(k int)) {
	loopBy(c.Vector, regDepth, length, func() {
		if c.Fetches && length > 1 {
			c.fetchLines()
		}
		for k := range bodies {
			body(k)
		}
		c.AddInt(regA, rowOffset(length))
		c.AddInt(regB, panelOffset(length))
	})
}

func (c *crossCode) loadPanelHead(field int) {
	for j := range c.vectors {
		c.Emit(x86.VMOVAPS, c.b(0, j), x86.At(regB, field+j*c.Lanes()*wordBytes))
	}
}

func (c *crossCode) loadB(slot, k int) {
	for j := range c.vectors {
		c.Emit(x86.VMOVAPS, c.b(slot, j), x86.At(regB, routine.PanelHeadBytes+k*c.B.Step+j*c.Lanes()*wordBytes))
	}
}

func (c *crossCode) loadA(dst x86.Vec, i, k int) {
	c.Splat(dst, x86.At(regA, i*routine.RowHeadBytes+routine.HalfBytes+rowOffset(k)))
}

func (c *crossCode) plainStep(k int) {
	c.loadB(0, k)
	for i := range crossRows {
		c.loadA(c.x, i, k)
		for j := range c.vectors {
			multiplyAdd(c.Vector, c.sum(i, j), c.x, c.b(0, j))
		}
	}
}

func (c *crossCode) crossedPair(pair int) {
	crossed, plain := pair%2, 1-pair%2
	combine, multiply := x86.VADDPS, x86.VFMADD231PS
	if pair%4 >= 2 {
		combine, multiply = x86.VSUBPS, x86.VFNMADD231PS
	}
	c.loadB(0, 2*pair)
	c.loadB(1, 2*pair+1)
	for i := range crossRows {
		c.loadA(c.x, i, 2*pair)
		c.loadA(c.y, i, 2*pair+1)
		multiplyAdd(c.Vector, c.sum(i, plain), c.x, c.b(0, plain))
		multiplyAdd(c.Vector, c.sum(i, plain), c.y, c.b(1, plain))
		c.Emit(combine, c.x, c.x, c.b(1, crossed))
		c.Emit(combine, c.y, c.y, c.b(0, crossed))
		c.Emit(multiply, c.sum(i, crossed), c.x, c.y)
	}
}

// finish undoes the scales. It reads all that it adds before it stores, since a row may come twice.
func (c *crossCode) finish() {
	eachVector := func(l routine.Layout, matrix x86.Mem, body func(i, j int, at x86.Mem)) {
		c.eachRow(l, matrix, func(i int, row x86.Mem) {
			for j := range c.vectors {
				body(i, j, row.Plus(l.Offset(0, j*c.Lanes())))
			}
		})
	}
	factor := func(i, j int) x86.Vec {
		if j == 0 {
			c.Splat(c.x, x86.At(regA, i*routine.RowHeadBytes+rowFactor))
		}
		c.Emit(x86.VMULPS, c.y, c.x, c.b(0, j))
		return c.y
	}
	c.Emit(x86.MOV, regA, frameRowA)
	c.Emit(x86.MOV, regB, frameRowB)
	c.loadPanelHead(panelFactor)
	operand := func(at x86.Mem, dtype ir.DType, j int) x86.Operand {
		if dtype == ir.Float32 && c.width(j) == c.Lanes() {
			return at
		}
		c.Load(c.b(1, 0), at, dtype, c.width(j))
		return c.b(1, 0)
	}
	if c.Addend.DType == ir.Invalid {
		for i := range crossRows {
			for j := range c.vectors {
				c.Emit(x86.VMULPS, c.sum(i, j), c.sum(i, j), factor(i, j))
			}
		}
	} else {
		eachVector(c.Addend, frameRowAddend, func(i, j int, at x86.Mem) {
			c.Emit(x86.VFMADD213PS, c.sum(i, j), factor(i, j), operand(at, c.Addend.DType, j))
		})
	}
	if c.AddsToOut {
		eachVector(c.Out, frameRowC, func(i, j int, at x86.Mem) {
			c.Emit(x86.VADDPS, c.sum(i, j), c.sum(i, j), operand(at, c.Out.DType, j))
		})
	}
	eachVector(c.Out, frameRowC, func(i, j int, at x86.Mem) { c.Store(at, c.sum(i, j), c.Out.DType, c.width(j), c.x, c.y) })
}
