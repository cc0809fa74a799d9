package kernels

import (
	"math/bits"

	"github.com/sherd-ml/sherd/internal/cpu/arm64"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
)

// The general registers of a fused loop. The rest hold cursors.
const (
	scratchReg    arm64.X = iota
	colReg                // the current column
	endReg                // the tile's end
	scratchRowReg         // scratch memory, moved by 4 bytes for each column
	addressReg
	tmpReg
	firstCursorReg
)

// mostNearOps allows each operation 256 instructions within the reach of a conditional jump.
const mostNearOps = 1024

// emitter writes a fused loop. It implements vec.Emitter; select.go has the operations.
//
// No address has both an index and an offset. So a cursor in a register moves with the column, and points at the current
// element. One for which no register is left stays in its word of scratch, at the start of the row.
type emitter struct {
	*arm64.Assembler
	graph     *vec.Graph
	constants [][lanes]uint32
	regs      []arm64.X // of each cursor, or zero
	block     vec.Block // of the current operation
}

func newEmitter(g *vec.Graph) *emitter {
	e := &emitter{Assembler: new(arm64.Assembler), graph: g, regs: make([]arm64.X, len(g.Cursors))}
	e.Long = len(g.Ops) > mostNearOps
	// Cursors that move along the row are used most.
	free := arm64.Usable[firstCursorReg:]
	for _, moving := range []bool{true, false} {
		for c := range g.Cursors {
			if (g.Cursors[c].Col != 0) == moving && len(free) > 0 {
				e.regs[c], free = free[0], free[1:]
				e.LoadInt(e.regs[c], scratchWord(g.CursorWord(c)))
			}
		}
	}
	e.SetInt(colReg, 0)
	e.LoadInt(endReg, scratchWord(vec.WordEndCol))
	return e
}

func scratchWord(n int) arm64.Mem { return arm64.At(scratchReg, 8*n) }

func (e *emitter) stride(c int) int { return e.graph.Cursors[c].Col * e.graph.Cursors[c].Size }

// cursor returns a register that holds a cursor at the current column, which may be addressReg.
func (e *emitter) cursor(c int) arm64.X {
	if e.regs[c] != 0 {
		return e.regs[c]
	}
	e.LoadInt(addressReg, scratchWord(e.graph.CursorWord(c)))
	if e.stride(c) != 0 {
		e.AddScaled(addressReg, addressReg, colReg, e.stride(c))
	}
	return addressReg
}

// EachRow counts the rows like an odometer.
func (e *emitter) EachRow(body func()) {
	row, done, sizes := e.Here(), e.NewLabel(), e.graph.Rows
	body()
	countDown := func(word int, atZero arm64.Label) {
		e.addToWord(word, -1)
		e.JumpIfZero(tmpReg, atZero)
	}
	if len(sizes) > 0 {
		countDown(vec.WordRowsLeft, done)
	}
	rewind := make([]int, len(e.graph.Cursors))
	for d := len(sizes) - 1; d >= 0; d-- {
		carry := e.NewLabel()
		if d > 0 {
			countDown(vec.HeaderWords+d, carry)
		}
		for c, cursor := range e.graph.Cursors {
			if by, r := (cursor.Rows[d]-rewind[c])*cursor.Size, e.regs[c]; r != 0 {
				e.AddInt(r, r, by)
			} else if by != 0 {
				e.addToWord(e.graph.CursorWord(c), by)
			}
			rewind[c] += (sizes[d] - 1) * cursor.Rows[d]
		}
		e.Jump(row)
		e.Bind(carry)
		if d > 0 {
			e.SetInt(tmpReg, sizes[d])
			e.StoreInt(scratchWord(vec.HeaderWords+d), tmpReg)
		}
	}
	e.Bind(done)
	e.Return()
}

// addToWord leaves the sum in tmpReg too.
func (e *emitter) addToWord(word, by int) {
	e.LoadInt(tmpReg, scratchWord(word))
	e.AddInt(tmpReg, tmpReg, by)
	e.StoreInt(scratchWord(word), tmpReg)
}

func (e *emitter) StartRow() {
	e.LoadInt(tmpReg, scratchWord(vec.WordFirstCol))
	e.Sub(tmpReg, tmpReg, colReg)
	for c, r := range e.regs {
		if r != 0 && e.stride(c) != 0 {
			e.AddScaled(r, r, tmpReg, e.stride(c))
		}
	}
	e.Add(colReg, colReg, tmpReg)
	e.AddScaled(scratchRowReg, scratchReg, colReg, wordBytes)
}

func (e *emitter) Advance(cols int) {
	for c, r := range e.regs {
		if r != 0 {
			e.AddInt(r, r, cols*e.stride(c))
		}
	}
	e.AddInt(colReg, colReg, cols)
	e.AddInt(scratchRowReg, scratchRowReg, cols*wordBytes)
}

func (e *emitter) WhileLeft(cols int, body func()) {
	compare := func() {
		e.AddInt(tmpReg, colReg, cols)
		e.Compare(tmpReg, endReg)
	}
	compare()
	skipIf(e.Assembler, arm64.GT, func() {
		top := e.Here()
		body()
		compare()
		e.JumpIf(arm64.LE, top)
	})
}

func (e *emitter) IfAnyLeft(body func()) {
	e.Compare(colReg, endReg)
	skipIf(e.Assembler, arm64.GE, body)
}

func (e *emitter) IfMultiple(of int, body func()) {
	e.LowBits(tmpReg, colReg, bits.TrailingZeros(uint(of)))
	e.CountDown(tmpReg, 0)
	skipIf(e.Assembler, arm64.NE, body)
}

func (e *emitter) IfOwn(lot vec.Place, body func()) {
	compare := func(word int) {
		e.LoadInt(addressReg, scratchWord(word))
		e.Compare(tmpReg, addressReg)
	}
	e.LoadInt32(tmpReg, memory(lot))
	compare(vec.WordFirstLot)
	skipIf(e.Assembler, arm64.LT, func() {
		compare(vec.WordEndLot)
		skipIf(e.Assembler, arm64.GE, body)
	})
}

func (e *emitter) MoveCursor(cursor int, index vec.Place, bytes int) {
	e.LoadInt32(tmpReg, memory(index))
	if r := e.regs[cursor]; r != 0 {
		e.AddScaled(r, r, tmpReg, bytes)
		return
	}
	word := scratchWord(e.graph.CursorWord(cursor))
	e.LoadInt(addressReg, word)
	e.AddScaled(addressReg, addressReg, tmpReg, bytes)
	e.StoreInt(word, addressReg)
}

func (e *emitter) Prefetch(cursor, bytes int, far bool) {
	into, base := arm64.L1, e.cursor(cursor)
	if far {
		into = arm64.L2
	}
	e.Assembler.Prefetch(into, arm64.At(base, bytes&^7))
}

func (e *emitter) Constant(words []uint32) vec.Place {
	e.constants = append(e.constants, [lanes]uint32(words))
	return vec.Place{Area: vec.Constants, At: len(e.constants) - 1}
}

func memory(p vec.Place) arm64.Mem {
	if p.Area == vec.ScratchRow {
		return arm64.At(scratchRowReg, p.At)
	}
	return arm64.At(scratchReg, p.At)
}

func (e *emitter) Move(to, from vec.Place) {
	switch {
	case to.Area != vec.Register:
		e.StoreBytes(memory(to), arm64.V(from.At), vectorBytes)
	case from.Area == vec.Register:
		e.Copy(arm64.V(to.At), arm64.V(from.At))
	case from.Area == vec.Constants:
		e.Assembler.Constant(arm64.V(to.At), e.constants[from.At])
	default:
		e.LoadBytes(arm64.V(to.At), memory(from), vectorBytes)
	}
}

// inReg returns the register of a vector, which is tmp if it lay in memory.
func (e *emitter) inReg(x vec.Place, tmp vec.Reg) arm64.V {
	if x.Area == vec.Register {
		return arm64.V(x.At)
	}
	e.Move(tmp.Place(), x)
	return arm64.V(tmp)
}

func (e *emitter) Clear(r vec.Reg) { e.Assembler.Clear(arm64.V(r)) }

func (e *emitter) Pad(dst vec.Reg, x vec.Place, count int, bits uint32, tmp vec.Reg) {
	from := e.inReg(x, tmp)
	e.Bits(arm64.V(dst), bits)
	for lane := range count {
		e.CopyLane(arm64.V(dst), from, lane)
	}
}

func (e *emitter) Combine(op vec.Op, total vec.Reg, x vec.Place, tmp vec.Reg) {
	e.Do(e.instruction(op), arm64.V(total), arm64.V(total), e.inReg(x, tmp))
}

func (e *emitter) CombineLanes(op vec.Op, total, tmp, _ vec.Reg) {
	reduce(e.Assembler, e.instruction(op), arm64.V(total), arm64.V(tmp))
}

func (e *emitter) AddWidened(to, from vec.Reg, total vec.Place) {
	dst, x := arm64.V(to), arm64.V(from)
	e.Unary(arm64.FCVTL, dst, x)
	e.Unary(arm64.FCVTL2, x, x)
	e.Do(arm64.FADD2D, dst, dst, x)
	e.Do(arm64.FADD2D, dst, dst, e.inReg(total, from))
}

func (e *emitter) AddDoubles(to, from vec.Reg) {
	dst, x := arm64.V(to), arm64.V(from)
	e.Do(arm64.EXT8, dst, x, x)
	e.Do(arm64.FADD2D, x, x, dst)
	e.Unary(arm64.FCVTN, dst, x)
	e.Do(arm64.ZIP1D, dst, dst, dst)
}
