package kernels

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// The general registers of a tile routine.
const (
	regA, regB, regDepth                   = x86.RAX, x86.RBX, x86.RCX
	regTileB, regC                         = x86.R9, x86.R10
	regAddend                              = x86.R11
	regIndex, regOffset                    = x86.R12, x86.R15
	regSchedule                            = x86.R13
	regFetchBase, regFetchList, regFetchAt = x86.RSI, x86.R8, x86.RDX
	regCopyFrom, regCopyTo                 = regFetchBase, regFetchList
)

// tileCode writes a tile.
type tileCode struct {
	*routine.Tile
	machine Machine
}

func (s *tileCode) generate(v x86.Vector) {
	if s.Fetches {
		startFetching(v)
	}
	if s.Copies != nil {
		v.Emit(x86.MOV, regCopyFrom, frameFrom)
		v.Emit(x86.MOV, regCopyTo, frameTo)
	}
	if s.AMX {
		s.machine.ConfigureAMX(v)
	}
	copyField(v, frameRowA, frameA)
	copyField(v, frameRowB, frameB)
	copyField(v, frameRowC, frameC)
	copyField(v, frameRowAddend, frameAddend)
	copyField(v, frameRowsLeft, frameDown)
	loop(v, frameRowsLeft, func() {
		v.Emit(x86.MOV, regTileB, frameRowB)
		v.Emit(x86.MOV, regC, frameRowC)
		v.Emit(x86.MOV, regAddend, frameRowAddend)
		copyField(v, frameTilesLeft, frameAcross)
		loop(v, frameTilesLeft, func() {
			v.Emit(x86.MOV, regA, frameRowA)
			v.Emit(x86.MOV, regB, regTileB)
			switch {
			case s.AMX:
				s.amxTile(v)
			case s.DotDepth != 0:
				s.dotTile(v)
			default:
				s.outerTile(v)
			}
			v.AddInt(regTileB, s.B.Tile)
			v.AddInt(regC, s.Out.Offset(0, s.Cols))
			v.AddInt(regAddend, s.Addend.Offset(0, s.Cols))
		})
		addToField(v, frameRowA, s.A.Tile)
		addToField(v, frameRowB, s.BDown)
		addToField(v, frameRowC, s.Out.Offset(s.Rows, 0))
		addToField(v, frameRowAddend, s.Addend.Offset(s.Rows, 0))
	})
	if s.AMX {
		s.machine.AMX(v, x86.TILERELEASE)
	}
	v.Emit(x86.RET)
}

func copyField(v x86.Vector, to, from x86.Mem) {
	v.Emit(x86.MOV, regIndex, from)
	v.Emit(x86.MOV, to, regIndex)
}

func addToField(v x86.Vector, field x86.Mem, n int) {
	if n == int(int32(n)) {
		v.Emit(x86.ADD, field, x86.Imm(n))
		return
	}
	v.Emit(x86.MOV, regIndex, x86.Imm(n))
	v.Emit(x86.ADD, field, regIndex)
}

func multiplyAdd(v x86.Vector, sum, x, y x86.Vec) { v.Emit(x86.VFMADD231PS, sum, x, y) }

// outerTile sums outer products: each step multiplies a row of B by each element of a column of A.
func (s *tileCode) outerTile(v x86.Vector) {
	lanes := v.Lanes()
	vectors := ceilDiv(s.Cols, lanes)
	// A small tile takes turns among several sets of sums, since each addition must wait for the last one to its sum.
	sums, sets := s.Rows*vectors, 1
	for !s.InOrder && sets < 4 && 2*sets*sums <= min(v.Registers()*3/4, v.Registers()-2-vectors) {
		sets *= 2
	}
	sum := func(k, i, j int) x86.Vec { return v.Reg(k%sets*sums + i*vectors + j) }
	spare := func(n int) x86.Vec { return v.Reg(v.Registers() - 1 - n) }
	width := func(j int) int { return min(lanes, s.Cols-j*lanes) }
	multiply, bType, perWord := multiplyAdd, s.B.DType, 1
	if s.Paired {
		multiply, bType, perWord = s.machine.DotPairs, ir.Float32, 2
	}
	term := func(k, a, b int, half bool) {
		for j := range vectors {
			n := width(j)
			if s.Padded {
				n = lanes
			}
			v.Load(spare(2+j), x86.At(regB, b+s.Column(j*lanes)), bType, n)
		}
		for i := range s.Rows {
			x, address := spare(i%2), x86.At(regA, a+i*s.A.Side)
			if s.Lanewise {
				for j := range vectors {
					v.Emit(x86.VFMADD231PS, sum(k, i, j), spare(2+j), address.Plus(j*lanes*wordBytes))
				}
				continue
			}
			if vectors == 1 && v.Wide() && !s.Paired {
				v.Emit(x86.VFMADD231PS, sum(k, i, 0), spare(2), address.Broadcast())
				continue
			}
			if half {
				v.Emit(x86.VPBROADCASTW, x, address)
				v.Emit(x86.VPSRLD, x, x, x86.Imm(16))
			} else {
				v.Splat(x, address)
			}
			for j := range vectors {
				multiply(v, sum(k, i, j), x, spare(2+j))
			}
		}
	}
	step := func(k int, half bool) {
		for i, tap := range s.Terms() {
			term(k*len(s.Terms())+i, k*s.A.Step+tap.A, k*s.B.Step+tap.B, half)
		}
	}
	advance := func(steps int) {
		v.AddInt(regA, steps*s.A.Step)
		v.AddInt(regB, steps*s.B.Step)
	}

	for i := range sets * sums {
		v.Clear(v.Reg(i))
	}
	shift := s.RoundShift(v.Lanes())
	unroll := 1 << shift / perWord
	fetchResult := s.fetchResult(v, s.ColdDepth>>shift)
	v.Emit(x86.MOV, regDepth, frameDepth)
	v.Emit(x86.SHR, regDepth, x86.Imm(shift))
	ifAny(v, regDepth, func() {
		loop(v, regDepth, func() {
			for k := range unroll {
				s.copySome(v, k, unroll, spare(0))
				step(k, false)
				if k == 0 && s.Fetches {
					fetchSome(v, s.LinesPerRound())
				} else if k == unroll/2 {
					fetchResult()
				}
			}
			advance(unroll)
			if s.Copies != nil {
				moveCopy(v, s.Copies.Round)
			}
		})
	})
	if s.Copies != nil {
		moveCopy(v, s.Copies.Tile)
	} else if shift > 0 {
		v.Emit(x86.MOV, regDepth, frameDepth)
		v.Emit(x86.AND, regDepth, x86.Imm(1<<shift-1))
		loopBy(v, regDepth, perWord, func() {
			step(0, false)
			advance(1)
		})
	}
	if s.Paired {
		ifAny(v, regDepth, func() { step(0, true) })
	}
	// Zen 3 stalls for over twenty cycles unless the sums go through the multiplier once more on their way to memory.
	one, passes := spare(2), !v.Wide() && sets == 1 && s.Out.DType == ir.Float32
	if passes {
		v.Splat(one, v.Float(1))
	}
	for i := range s.Rows {
		for j := range vectors {
			for k := 1; k < sets; k++ {
				v.Emit(x86.VADDPS, sum(0, i, j), sum(0, i, j), sum(k, i, j))
			}
			switch x := sum(0, i, j); {
			case passes && s.Addend.DType == ir.Invalid:
				v.Emit(x86.VMULPS, x, x, one)
			case passes && s.Addend.DType == ir.Float32 && width(j) == lanes:
				v.Emit(x86.VFMADD231PS, x, one, x86.At(regAddend, s.Addend.Offset(i, j*lanes)))
				s.store(v, x, i, j*lanes, lanes, spare(0), spare(1))
				continue
			}
			s.finish(v, sum(0, i, j), i, j*lanes, width(j), spare(0), spare(1))
		}
	}
}

// copySome emits the share of a round's copying that goes before one of its steps.
func (s *tileCode) copySome(v x86.Vector, step, steps int, x x86.Vec) {
	const roundsAhead = 8
	c := s.Copies
	if c == nil {
		return
	}
	leaps := c.Round.From >= lineBytes // so the processor's own prefetcher may not follow
	for i := len(c.Runs) * step / steps; i < len(c.Runs)*(step+1)/steps; i++ {
		run := c.Runs[i]
		if leaps && (i == 0 || run.From/lineBytes != c.Runs[i-1].From/lineBytes) {
			v.Emit(x86.PREFETCHT0, x86.At(regCopyFrom, run.From+roundsAhead*c.Round.From))
		}
		v.Load(x, x86.At(regCopyFrom, run.From), c.DType, run.Count)
		v.Emit(x86.VMOVUPS, x86.At(regCopyTo, run.To), x)
		if leaps {
			v.Emit(x86.PREFETCHW, x86.At(regCopyTo, run.To+roundsAhead*c.Round.To))
		}
	}
}

func moveCopy(v x86.Vector, by routine.Move) {
	v.AddInt(regCopyFrom, by.From)
	v.AddInt(regCopyTo, by.To)
}

// fetchResult asks for the lines of the addend and the result, which the tile needs when its sums are done. A loop of
// enough rounds asks for one line in each, by the code that the returned function emits; a shorter one for all at once.
func (s *tileCode) fetchResult(v x86.Vector, rounds int) (eachRound func()) {
	const spareRounds = 8 // for the last line to arrive
	var schedule []uint32
	var bases []x86.Reg
	add := func(base x86.Reg, l routine.Layout) {
		perRow := ceilDiv(l.Offset(0, s.Cols), lineBytes)
		lines := s.Rows * perRow
		offset := func(line int) int { return l.Offset(line/perRow, 0) + line%perRow*lineBytes }
		// The last slice of the depth may be shorter than the others.
		spacing := (rounds*7/8 - spareRounds) / lines
		if spacing < 1 {
			for line := range lines {
				v.Emit(fetchFor(base), x86.At(base, offset(line)))
			}
			return
		}
		for left := range rounds + 1 {
			schedule = append(schedule, uint32(offset(lines-1-min(max(left-spareRounds, 0)/spacing, lines-1))))
		}
		bases = append(bases, base)
	}
	if s.ColdDepth > 0 {
		add(regC, s.Out)
		if s.Addend != s.Out && s.Addend.DType != ir.Invalid {
			add(regAddend, s.Addend)
		}
	}
	if len(bases) > 0 {
		v.Emit(x86.LEA, regSchedule, v.Words(schedule...))
	}
	return func() {
		for i, base := range bases {
			v.Emit(x86.MOV, regOffset.D(), x86.At(regSchedule, 4*i*(rounds+1)).Indexed(regDepth, 4))
			v.Emit(fetchFor(base), x86.At(base, 0).Indexed(regOffset, 1))
		}
	}
}

// fetchFor asks for the result's lines as their only owner. Otherwise each store would wait for other cores to drop their copies.
func fetchFor(base x86.Reg) x86.Op {
	if base == regC {
		return x86.PREFETCHW
	}
	return x86.PREFETCHT0
}

func (s *tileCode) finish(v x86.Vector, sum x86.Vec, row, col, n int, t0, t1 x86.Vec) {
	if s.Addend.DType != ir.Invalid {
		v.Load(t0, x86.At(regAddend, s.Addend.Offset(row, col)), s.Addend.DType, n)
		v.Emit(x86.VADDPS, sum, sum, t0)
	}
	s.store(v, sum, row, col, n, t0, t1)
}

func (s *tileCode) store(v x86.Vector, sum x86.Vec, row, col, n int, t0, t1 x86.Vec) {
	if s.AddsToOut {
		v.Load(t0, x86.At(regC, s.Out.Offset(row, col)), s.Out.DType, n)
		v.Emit(x86.VADDPS, sum, sum, t0)
	}
	v.Store(x86.At(regC, s.Out.Offset(row, col)), sum, s.Out.DType, n, t0, t1)
}

// dotTile keeps a vector of partial sums for each element, and reads its operands in the order in which they lie.
func (s *tileCode) dotTile(v x86.Vector) {
	lanes := v.Lanes()
	sum := func(i, j int) x86.Vec { return v.Reg(i*s.Cols + j) }
	spare := func(n int) x86.Vec { return v.Reg(v.Registers() - 1 - n) }
	step := func(k, n int) {
		for j := range s.Cols {
			v.Load(spare(1+j), x86.At(regB, j*s.B.Side+k*s.B.Step), s.B.DType, n)
		}
		for i := range s.Rows {
			v.Load(spare(0), x86.At(regA, i*s.A.Side+k*s.A.Step), s.A.DType, n)
			for j := range s.Cols {
				v.Emit(x86.VFMADD231PS, sum(i, j), spare(0), spare(1+j))
			}
		}
	}
	for i := range s.Rows * s.Cols {
		v.Clear(v.Reg(i))
	}
	long, longAt, count := s.B, regB, s.Cols
	if s.DotsDown {
		long, longAt, count = s.A, regA, s.Rows
	}
	perLine := lineBytes / s.B.Step
	if s.DotDepth >= perLine {
		v.Emit(x86.MOV, regDepth, x86.Imm(s.DotDepth/perLine))
		loop(v, regDepth, func() {
			for k := 0; k < perLine; k += lanes {
				step(k, lanes)
			}
			for i := range count {
				v.Emit(x86.PREFETCHT1, x86.At(longAt, i*long.Side+2*long.Tile))
			}
			v.AddInt(regA, perLine*s.A.Step)
			v.AddInt(regB, lineBytes)
		})
	}
	for k, rest := 0, s.DotDepth%perLine; k < rest; k += lanes {
		step(k, min(lanes, rest-k))
	}
	for i := range s.Rows {
		for j := range s.Cols {
			v.Reduce(x86.VADDPS, sum(i, j), spare(0))
			s.finish(v, sum(i, j), i, j, 1, spare(0), spare(1))
		}
	}
}

func startFetching(v x86.Vector) {
	v.Emit(x86.MOV, regFetchBase, frameFetchBase)
	v.Emit(x86.MOV, regFetchList, frameFetchOffsets)
	v.Emit(x86.XOR, regFetchAt.D(), regFetchAt.D())
}

// fetchSome emits one round's share of the fetching.
func fetchSome(v x86.Vector, lines int) {
	v.Emit(x86.MOV, regIndex, regFetchAt)
	v.Emit(x86.SHR, regIndex, x86.Imm(routine.FetchShift))
	v.Emit(x86.ADD, regFetchAt, frameFetchRate)
	for i := range lines {
		v.Emit(x86.MOVSXD, regOffset, x86.At(regFetchList, 4*i).Indexed(regIndex, 4))
		v.Emit(x86.PREFETCHT1, x86.At(regFetchBase, 0).Indexed(regOffset, 1))
	}
}
