package kernels

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
)

// The general registers of a fused loop. RAX and RDX are temporaries, and the rest hold cursors.
const (
	scratchReg = x86.RDI
	colReg     = x86.RCX
)

var cursorRegs = []x86.Reg{x86.RBX, x86.RSI, x86.R8, x86.R9, x86.R10, x86.R11, x86.R12, x86.R13, x86.R15}

// emitter writes a fused loop. It implements vec.Emitter; select.go has the operations.
type emitter struct {
	x86.Vector
	*vec.Graph
	places []x86.Operand // of each cursor: a register, or its word of scratch
	block  vec.Block     // of the current operation
}

func newEmitter(g *vec.Graph, isa x86.ISA) *emitter {
	e := &emitter{Vector: x86.NewVector(isa), Graph: g, places: make([]x86.Operand, len(g.Cursors))}
	// Cursors that move along the row are used most.
	free := cursorRegs
	for _, moving := range []bool{true, false} {
		for c := range g.Cursors {
			if (g.Cursors[c].Col != 0) == moving && len(free) > 0 {
				e.places[c], free = free[0], free[1:]
			}
		}
	}
	for c, place := range e.places {
		if word := scratchWord(g.CursorWord(c)); place == nil {
			e.places[c] = word
		} else {
			e.Emit(x86.MOV, place, word)
		}
	}
	return e
}

func scratchWord(n int) x86.Mem { return x86.At(scratchReg, 8*n) }

func (e *emitter) reg(r vec.Reg) x86.Vec { return e.Reg(int(r)) }

func (e *emitter) at(p vec.Place) x86.Operand {
	if p.Area == vec.Register {
		return e.Reg(p.At)
	}
	return memory(p)
}

func memory(p vec.Place) x86.Mem {
	switch p.Area {
	case vec.Constants:
		return x86.Mem{Pool: true, Disp: p.At}
	case vec.ScratchRow:
		return x86.At(scratchReg, p.At).Indexed(colReg, 4)
	default:
		return x86.At(scratchReg, p.At)
	}
}

func (e *emitter) EachRow(body func()) {
	row := e.Here()
	body()
	e.nextRow(row)
}

// nextRow counts the rows like an odometer, and returns after the tile's last.
func (e *emitter) nextRow(row x86.Label) {
	done, sizes := e.NewLabel(), e.Rows
	if len(sizes) > 0 {
		e.Emit(x86.DEC, scratchWord(vec.WordRowsLeft))
		e.Emit(x86.JE, done)
	}
	rewind := make([]int, len(e.Cursors))
	for d := len(sizes) - 1; d >= 0; d-- {
		carry, left := e.NewLabel(), scratchWord(vec.HeaderWords+d)
		if d > 0 {
			e.Emit(x86.DEC, left)
			e.Emit(x86.JE, carry)
		}
		for c, cursor := range e.Cursors {
			e.moveCursor(c, (cursor.Rows[d]-rewind[c])*cursor.Size)
			rewind[c] += (sizes[d] - 1) * cursor.Rows[d]
		}
		e.Emit(x86.JMP, row)
		e.Bind(carry)
		if d > 0 {
			e.Emit(x86.MOV, x86.RAX, x86.Imm(sizes[d]))
			e.Emit(x86.MOV, left, x86.RAX)
		}
	}
	e.Bind(done)
	e.Emit(x86.RET)
}

func (e *emitter) moveCursor(c, by int) {
	if r, ok := e.places[c].(x86.Reg); ok {
		e.AddInt(r, by)
	} else if by != 0 {
		e.Emit(x86.MOV, x86.RAX, x86.Imm(by))
		e.Emit(x86.ADD, e.places[c], x86.RAX)
	}
}

// cursorReg returns a register that holds the cursor, which may be RAX.
func (e *emitter) cursorReg(c int) x86.Reg {
	if r, ok := e.places[c].(x86.Reg); ok {
		return r
	}
	e.Emit(x86.MOV, x86.RAX, e.places[c])
	return x86.RAX
}

func (e *emitter) StartRow() { e.Emit(x86.MOV, colReg, scratchWord(vec.WordFirstCol)) }

func (e *emitter) Advance(cols int) { e.Emit(x86.ADD, colReg, x86.Imm(cols)) }

func (e *emitter) WhileLeft(cols int, body func()) {
	done := e.NewLabel()
	fits := func() {
		e.Emit(x86.LEA, x86.RAX, x86.At(colReg, cols))
		e.Emit(x86.CMP, x86.RAX, scratchWord(vec.WordEndCol))
	}
	fits()
	e.Emit(x86.JG, done)
	top := e.Here()
	body()
	fits()
	e.Emit(x86.JLE, top)
	e.Bind(done)
}

func (e *emitter) IfAnyLeft(body func()) {
	e.Emit(x86.CMP, colReg, scratchWord(vec.WordEndCol))
	skipIf(e.Vector, x86.JGE, body)
}

func (e *emitter) IfMultiple(of int, body func()) {
	e.Emit(x86.TEST, colReg, x86.Imm(of-1))
	skipIf(e.Vector, x86.JNE, body)
}

func (e *emitter) IfOwn(lot vec.Place, body func()) {
	e.Emit(x86.MOVSXD, x86.RAX, memory(lot))
	e.Emit(x86.CMP, x86.RAX, scratchWord(vec.WordFirstLot))
	skipIf(e.Vector, x86.JL, func() {
		e.Emit(x86.CMP, x86.RAX, scratchWord(vec.WordEndLot))
		skipIf(e.Vector, x86.JGE, body)
	})
}

func (e *emitter) MoveCursor(cursor int, index vec.Place, bytes int) {
	e.Emit(x86.MOVSXD, x86.RAX, memory(index))
	e.MulInt(x86.RAX, x86.RAX, bytes)
	e.Emit(x86.ADD, e.places[cursor], x86.RAX)
}

func (e *emitter) Prefetch(cursor, bytes int, far bool) {
	code, size := x86.PREFETCHT0, e.Cursors[cursor].Size
	if far {
		code = x86.PREFETCHT1
	} else if slices.ContainsFunc(e.Ops, func(op vec.Operation) bool { return op.Op == vec.Store && op.Cursor == cursor }) {
		code = x86.PREFETCHW // or the store would wait for other cores to drop their copies
	}
	e.Emit(code, x86.At(e.cursorReg(cursor), bytes).Indexed(colReg, size))
}

func (e *emitter) Constant(words []uint32) vec.Place {
	return vec.Place{Area: vec.Constants, At: e.Words(words...).Disp}
}

func (e *emitter) Move(to, from vec.Place) { e.Emit(x86.VMOVUPS, e.at(to), e.at(from)) }

func (e *emitter) Clear(r vec.Reg) { e.Emit(x86.VPXOR, e.reg(r), e.reg(r), e.reg(r)) }

func (e *emitter) Pad(dst vec.Reg, x vec.Place, lanes int, bits uint32, tmp vec.Reg) {
	inRow, padded := x86.Cond{K: x86.K1, V: e.reg(tmp)}, e.reg(dst)
	e.First(inRow, lanes)
	e.Emit(x86.VMOVUPS, padded, e.Words(slices.Repeat([]uint32{bits}, e.Lanes())...))
	e.Select(padded, inRow, e.at(x), padded)
}

func (e *emitter) Combine(op vec.Op, into vec.Reg, from vec.Place, tmp vec.Reg) {
	switch total, x := e.reg(into), e.at(from); {
	case op != vec.MaxF32:
		e.Emit(e.instruction(op), total, total, x)
	case e.Wide(): // a maximum that has met a NaN must keep it
		e.Emit(x86.VCMPPS, x86.K1, total, total, x86.CmpOrdered)
		e.Emit(x86.VMAXPS, total.Merge(x86.K1), total, x)
	default:
		e.Emit(x86.VCMPPS, e.reg(tmp), total, total, x86.CmpNaN)
		e.Emit(x86.VMAXPS, total, total, x)
		e.Emit(x86.VPOR, total, total, e.reg(tmp))
	}
}

func (e *emitter) CombineLanes(op vec.Op, r, tmp0, tmp1 vec.Reg) {
	total, isNaN, tmp := e.reg(r), e.reg(tmp0), e.reg(tmp1)
	if op != vec.MaxF32 {
		e.Reduce(e.instruction(op), total, tmp)
		return
	}
	e.Compare(x86.Cond{K: x86.K1, V: isNaN}, total, total, x86.CmpNaN)
	if e.Wide() {
		e.Emit(x86.VPMOVM2D, isNaN, x86.K1)
	}
	e.Reduce(x86.VPOR, isNaN, tmp)
	e.Reduce(x86.VMAXPS, total, tmp)
	e.Emit(x86.VPOR, total, total, isNaN) // all ones is a NaN
}

func (e *emitter) AddWidened(to, from vec.Reg, total vec.Place) {
	dst, x := e.reg(to), e.reg(from)
	e.widen(x86.VCVTPS2PD, dst, x, 0)
	e.widen(x86.VCVTPS2PD, x, x, 1)
	e.Emit(x86.VADDPD, dst, dst, x)
	e.Emit(x86.VADDPD, dst, dst, e.at(total))
}

func (e *emitter) AddDoubles(to, from vec.Reg) {
	const swapHalves = 0x4e
	dst, x := e.reg(to), e.reg(from)
	e.ReduceQuads(x86.VADDPD, x, dst)
	e.Emit(x86.VSHUFPS, dst, x, x, x86.Imm(swapHalves))
	e.Emit(x86.VADDPD, x, x, dst)
	e.Emit(x86.VCVTPD2PS, dst.Half(), x)
	e.Splat(dst, dst)
}
