package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// The general registers of a tile routine.
const (
	regA, regB, regDepth = x86.RAX, x86.RBX, x86.RCX
	regAhead             = x86.RDX // walks along a later row of A, to prefetch it
	regAheadRow          = x86.R8
	regTileB, regC       = x86.R9, x86.R10
	regAddend            = x86.R11
	regAcross, regDown   = x86.R12, x86.R13
)

const unroll = 4

func (s *tileSpec) generate(v x86.Vector) {
	v.Emit(x86.MOV, regDown, frameDown)
	loop(v, regDown, func() {
		v.Emit(x86.MOV, regTileB, frameB)
		v.Emit(x86.MOV, regC, frameC)
		v.Emit(x86.MOV, regAddend, frameAddend)
		v.Emit(x86.MOV, regAcross, frameAcross)
		v.Emit(x86.MOV, regAheadRow, frameA)
		v.AddInt(regAheadRow, s.a.tile)
		loop(v, regAcross, func() {
			v.Emit(x86.MOV, regA, frameA)
			v.Emit(x86.MOV, regB, regTileB)
			if s.dotDepth != 0 {
				s.dotTile(v)
			} else {
				s.outerTile(v)
			}
			v.AddInt(regTileB, s.b.tile)
			v.AddInt(regC, s.out.offset(0, s.cols))
			v.AddInt(regAddend, s.addend.offset(0, s.cols))
		})
		v.Emit(x86.ADD, frameA, x86.Imm(s.a.tile))
		v.Emit(x86.ADD, frameB, x86.Imm(s.bDown))
		v.Emit(x86.ADD, frameC, x86.Imm(s.out.offset(s.rows, 0)))
		v.Emit(x86.ADD, frameAddend, x86.Imm(s.addend.offset(s.rows, 0)))
	})
	v.Emit(x86.RET)
}

func multiplyAdd(v x86.Vector, sum, x, y x86.Vec) { v.Emit(x86.VFMADD231PS, sum, x, y) }

// outerTile sums outer products: each step multiplies a row of B by each element of a column of A.
func (s *tileSpec) outerTile(v x86.Vector) {
	lanes := v.Lanes()
	vectors := ceilDiv(s.cols, lanes)
	sum := func(i, j int) x86.Vec { return v.Reg(i*vectors + j) }
	spare := func(n int) x86.Vec { return v.Reg(v.Registers() - 1 - n) }
	width := func(j int) int { return min(lanes, s.cols-j*lanes) }
	multiply, bType, perWord := multiplyAdd, s.b.dtype, 1
	if s.paired {
		multiply, bType, perWord = s.dotPairs, ir.Float32, 2
	}
	step := func(k int, half bool) {
		for j := range vectors {
			n := width(j)
			if s.padded {
				n = lanes
			}
			v.Load(spare(2+j), x86.At(regB, k*s.b.step+j*lanes*bType.Size()), bType, n)
		}
		for i := range s.rows {
			x, address := spare(i%2), x86.At(regA, k*s.a.step+i*s.a.side)
			if half {
				v.Emit(x86.VPBROADCASTW, x, address)
				v.Emit(x86.VPSRLD, x, x, x86.Imm(16))
			} else {
				v.Splat(x, address)
			}
			for j := range vectors {
				multiply(v, sum(i, j), x, spare(2+j))
			}
		}
	}
	advance := func(steps int) {
		v.AddInt(regA, steps*s.a.step)
		v.AddInt(regB, steps*s.b.step)
	}

	for i := range s.rows {
		for j := range vectors {
			v.Clear(sum(i, j))
		}
		s.prefetchRow(v, i)
	}
	// Each tile across fetches one row of the tiles below.
	aheadOfA := s.a.step == wordBytes
	if aheadOfA {
		v.Emit(x86.MOV, regAhead, regAheadRow)
		v.AddInt(regAheadRow, s.a.side)
	}
	v.Emit(x86.MOV, regDepth, frameDepth)
	loopBy(v, regDepth, unroll*perWord, func() {
		for k := range unroll {
			step(k, false)
		}
		if aheadOfA {
			v.Emit(x86.PREFETCHT1, x86.At(regAhead, 0))
			v.AddInt(regAhead, unroll*wordBytes)
		}
		advance(unroll)
	})
	loopBy(v, regDepth, perWord, func() {
		step(0, false)
		advance(1)
	})
	if s.paired {
		ifAny(v, regDepth, func() { step(0, true) })
	}
	for i := range s.rows {
		for j := range vectors {
			s.finish(v, sum(i, j), i, j*lanes, width(j), spare(0), spare(1))
		}
	}
}

// prefetchRow asks for the lines of a row of the result, which the tile needs when its sums are done.
func (s *tileSpec) prefetchRow(v x86.Vector, row int) {
	prefetch := func(base x86.Reg, l layout) {
		for offset := 0; offset < l.offset(0, s.cols); offset += lineBytes {
			v.Emit(x86.PREFETCHT0, x86.At(base, l.offset(row, 0)+offset))
		}
	}
	prefetch(regC, s.out)
	if s.addend != s.out {
		prefetch(regAddend, s.addend)
	}
}

func (s *tileSpec) finish(v x86.Vector, sum x86.Vec, row, col, n int, t0, t1 x86.Vec) {
	if s.addend.dtype != ir.Invalid {
		v.Load(t0, x86.At(regAddend, s.addend.offset(row, col)), s.addend.dtype, n)
		v.Emit(x86.VADDPS, sum, sum, t0)
	}
	v.Store(x86.At(regC, s.out.offset(row, col)), sum, s.out.dtype, n, t0, t1)
}

// dotCols is the width of a tile of dot products that fits sixteen registers.
func dotCols(rows int) int {
	if rows > 2 {
		return 3
	}
	return 4
}

// dotTile keeps a vector of partial sums for each element, and reads B once, in the order in which it lies.
func (s *tileSpec) dotTile(v x86.Vector) {
	lanes := v.Lanes()
	sum := func(i, j int) x86.Vec { return v.Reg(i*s.cols + j) }
	spare := func(n int) x86.Vec { return v.Reg(v.Registers() - 1 - n) }
	step := func(k, n int) {
		for j := range s.cols {
			v.Load(spare(1+j), x86.At(regB, j*s.b.side+k*s.b.step), s.b.dtype, n)
		}
		for i := range s.rows {
			v.Load(spare(0), x86.At(regA, i*s.a.side+k*s.a.step), s.a.dtype, n)
			for j := range s.cols {
				v.Emit(x86.VFMADD231PS, sum(i, j), spare(0), spare(1+j))
			}
		}
	}
	for i := range s.rows * s.cols {
		v.Clear(v.Reg(i))
	}
	perLine := lineBytes / s.b.step
	if s.dotDepth >= perLine {
		v.Emit(x86.MOV, regDepth, x86.Imm(s.dotDepth/perLine))
		loop(v, regDepth, func() {
			for k := 0; k < perLine; k += lanes {
				step(k, lanes)
			}
			for j := range s.cols {
				v.Emit(x86.PREFETCHT1, x86.At(regB, j*s.b.side+2*s.b.tile))
			}
			v.AddInt(regA, perLine*s.a.step)
			v.AddInt(regB, lineBytes)
		})
	}
	for k, rest := 0, s.dotDepth%perLine; k < rest; k += lanes {
		step(k, min(lanes, rest-k))
	}
	for i := range s.rows {
		for j := range s.cols {
			v.Reduce(x86.VADDPS, sum(i, j), spare(0))
			s.finish(v, sum(i, j), i, j, 1, spare(0), spare(1))
		}
	}
}
