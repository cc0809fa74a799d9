package kernels

import (
	"github.com/sherd-ml/sherd/internal/cpu/arm64"
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// The general registers of a tile routine.
const (
	regRowA arm64.X = regFrame + 1 + iota
	regTileB
	regC
	regAddend
	regRowsLeft
	regTilesLeft
	regDepth
	regFetchBase
	regFetchList
	regFetchAt
	regFetchRate
	regIndex
	regOffset
	firstPointer // the rest walk along the rows of A and the columns of B, and then those of the result
)

var pointersA, pointersB = arm64.Usable[firstPointer:][:routine.TileRows], arm64.Usable[firstPointer+routine.TileRows:]

// The sums take the vector registers below firstOperand.
const firstOperand = 24

func operand(n int) arm64.V { return arm64.V(firstOperand + n) }

// tileCode writes a tile.
type tileCode struct {
	*routine.Tile
	*arm64.Assembler
}

func (s tileCode) generate() {
	if s.AMX || s.Rows > routine.TileRows || s.Rows*ceilDiv(s.Cols, lanes) > firstOperand {
		s.Fail("no tile is %+v", *s.Tile)
		return
	}
	if s.Fetches {
		s.LoadInt(regFetchBase, frameFetchBase)
		s.LoadInt(regFetchList, frameFetchOffsets)
		s.LoadInt(regFetchRate, frameFetchRate)
		s.SetInt(regFetchAt, 0)
	}
	s.LoadInt(regRowA, frameA)
	s.LoadInt(regTileB, frameB)
	s.LoadInt(regC, frameC)
	s.LoadInt(regAddend, frameAddend)
	s.LoadInt(regRowsLeft, frameDown)
	loop(s.Assembler, regRowsLeft, func() {
		s.StoreInt(frameRowB, regTileB)
		s.StoreInt(frameRowC, regC)
		s.StoreInt(frameRowAddend, regAddend)
		s.LoadInt(regTilesLeft, frameAcross)
		loop(s.Assembler, regTilesLeft, func() {
			if s.DotDepth != 0 {
				s.dotTile()
			} else {
				s.outerTile()
			}
			s.AddInt(regTileB, regTileB, s.B.Tile)
			s.AddInt(regC, regC, s.Out.Offset(0, s.Cols))
			s.AddInt(regAddend, regAddend, s.Addend.Offset(0, s.Cols))
		})
		nextRow := func(r arm64.X, start arm64.Mem, by int) {
			s.LoadInt(r, start)
			s.AddInt(r, r, by)
		}
		s.AddInt(regRowA, regRowA, s.A.Tile)
		nextRow(regTileB, frameRowB, s.BDown)
		nextRow(regC, frameRowC, s.Out.Offset(s.Rows, 0))
		nextRow(regAddend, frameRowAddend, s.Addend.Offset(s.Rows, 0))
	})
}

// outer writes a tile that sums outer products: each step multiplies a row of B by each word of a column of A.
// An instruction multiplies by one lane of a register, so A is loaded a vector at a time, in whichever way it is dense.
type outer struct {
	tileCode
	vectors int // in a row
	// A small tile takes turns among several sets of sums, since each addition must wait for the last one to its sum.
	sets int
	a    []walker // one for each row, or one for all if they lie close together
	b    *walker
}

func (s tileCode) outerTile() {
	o := outer{tileCode: s, vectors: ceilDiv(s.Cols, lanes), sets: 1}
	squares := s.multipliesSquares()
	// Registers count in twos, so that a tile has as many sets as on AVX2, and so the same bits.
	for !squares && o.sets < 4 && 2*o.sets*s.Rows*(o.vectors+o.vectors%2) <= firstOperand {
		o.sets *= 2
	}
	pointers := s.Rows
	if near := s.A.Side%vectorBytes == 0 && arm64.Reaches(2*s.Rows*s.A.Side, wordBytes); near || s.A.Side == wordBytes {
		pointers = 1
	}
	o.a = walkers(s.Assembler, pointersA[:pointers], regRowA, s.A.Side)
	o.b = &walkers(s.Assembler, pointersB[:1], regTileB, 0)[0]
	for r := range o.sets * s.Rows * o.vectors {
		s.Clear(arm64.V(r))
	}
	s.fetchResult()
	perWord := 1
	if s.Paired {
		perWord = 2
	}
	round := 1 << s.RoundShift(lanes)
	s.LoadInt(regDepth, frameDepth)
	loopBy(s.Assembler, regDepth, round, func() {
		if s.Fetches {
			s.fetchSome()
		}
		if squares {
			o.squareSteps(round / perWord)
		} else {
			o.steps(round/perWord, wordBytes)
		}
	})
	if squares {
		o.squaresToRows()
	}
	if round > 1 {
		loopBy(s.Assembler, regDepth, perWord, func() { o.steps(1, wordBytes) })
	}
	if s.Paired {
		ifAny(s.Assembler, regDepth, func() { o.steps(1, wordBytes/2) })
	}
	finish := s.finisher()
	for i := range s.Rows {
		for j := range o.vectors {
			for set := 1; set < o.sets; set++ {
				s.Do(arm64.FADD, o.sum(0, i, j), o.sum(0, i, j), o.sum(set, i, j))
			}
			finish(o.sum(0, i, j), i, j*lanes, o.width(j))
		}
	}
}

func (o *outer) sum(step, i, j int) arm64.V { return arm64.V((step%o.sets*o.Rows+i)*o.vectors + j) }

func (o *outer) width(j int) int { return min(lanes, o.Cols-j*lanes) }

func (o *outer) loadB(dst arm64.V, offset, j int) {
	dtype, n := o.B.DType, o.width(j)
	if o.Paired {
		dtype = ir.Float32
	}
	if o.Padded {
		n = lanes
	}
	o.Load(dst, o.b.at(offset+j*lanes*dtype.Size(), n*dtype.Size()), dtype, n)
}

// loadA reads some bytes at an offset in a row.
func (o *outer) loadA(dst arm64.V, offset, row, bytes int) {
	if len(o.a) == 1 {
		offset, row = offset+row*o.A.Side, 0
	}
	o.LoadBytes(dst, o.a[row].at(offset, bytes), bytes)
}

// steps adds some words of the depth, and moves on. Of each word of A it takes these bytes: an odd depth ends with half.
func (o *outer) steps(count, bytes int) {
	for term, tap := range o.Terms() {
		if o.Lanewise {
			o.lanewiseTerms(tap, term*count, count)
		} else {
			o.terms(tap, term*count, count, bytes)
		}
	}
	o.advance(count)
}

// terms adds one tap's terms, which take their turns among the sets of sums from a first one on.
func (o *outer) terms(tap routine.Tap, turn, count, bytes int) {
	multiply := arm64.FMLALane
	if o.Paired {
		multiply = arm64.BFDOTLane
	}
	// A load of A takes this many rows and steps.
	rows, steps := 1, 1
	if o.A.Step == wordBytes {
		steps = min(count, lanes)
	} else if o.A.Side == wordBytes && bytes == wordBytes {
		rows = lanes
	}
	for k := range count {
		for i := 0; i < o.Rows && k%steps == 0; i += rows {
			o.loadA(operand(i/rows), k*o.A.Step+tap.A, i, min(rows, o.Rows-i)*steps*bytes)
		}
		for j := range o.vectors {
			y := operand(routine.TileRows + j%2)
			o.loadB(y, k*o.B.Step+tap.B, j)
			for i := range o.Rows {
				o.ByLane(multiply, o.sum(turn+k, i, j), y, operand(i/rows), i%rows+k%steps)
			}
		}
	}
}

func (o *outer) lanewiseTerms(tap routine.Tap, turn, count int) {
	for k := range count {
		for j := range o.vectors {
			y := operand(routine.TileRows + j%2)
			o.loadB(y, k*o.B.Step+tap.B, j)
			for i := range o.Rows {
				o.loadA(operand(i), k*o.A.Step+tap.A+j*vectorBytes, i, vectorBytes)
				o.Do(arm64.FMLA, o.sum(turn+k, i, j), y, operand(i))
			}
		}
	}
}

func (o *outer) advance(steps int) {
	advanceAll(o.a, steps*o.A.Step)
	o.b.advance(steps * o.B.Step)
}

// multipliesSquares reports whether the tile's loop takes BFMMLA, which adds a product of 2 by 4 and 4 by 2 elements
// to a square of sums. It does twice the work of BFDOT, which repays interleaving the operands if a tile is tall enough.
func (s tileCode) multipliesSquares() bool { return s.Paired && s.Rows == routine.TileRows }

// squareSteps is steps for an even count, on sums that are squares. The two registers of a vector in a pair of rows
// hold its left square and its right one.
func (o *outer) squareSteps(count int) {
	const pairs = routine.TileRows / 2
	x, y, left, right := operand(pairs), operand(pairs+1), operand(pairs+2), operand(pairs+3)
	for k := 0; k < count; k += 2 {
		for pair := range pairs {
			switch dst, i := operand(pair), 2*pair; {
			case o.A.Step == wordBytes:
				o.loadA(x, k*o.A.Step, i, 2*wordBytes)
				o.loadA(y, k*o.A.Step, i+1, 2*wordBytes)
				o.Do(arm64.ZIP1D, dst, x, y)
			case o.A.Side == wordBytes:
				o.loadA(x, k*o.A.Step, i, 2*wordBytes)
				o.loadA(y, (k+1)*o.A.Step, i, 2*wordBytes)
				o.Do(arm64.ZIP1, dst, x, y)
			default:
				o.Fail("pairs of A must be dense in one direction: %+v", o.A)
			}
		}
		for j := range o.vectors {
			o.loadB(x, k*o.B.Step, j)
			o.loadB(y, (k+1)*o.B.Step, j)
			o.Do(arm64.ZIP1, left, x, y)
			o.Do(arm64.ZIP2, right, x, y)
			for pair := range pairs {
				o.Do(arm64.BFMMLA, o.sum(0, 2*pair, j), operand(pair), left)
				o.Do(arm64.BFMMLA, o.sum(0, 2*pair+1, j), operand(pair), right)
			}
		}
	}
	o.advance(count)
}

func (o *outer) squaresToRows() {
	for i := 0; i < o.Rows; i += 2 {
		for j := range o.vectors {
			upper, lower := o.sum(0, i, j), o.sum(0, i+1, j)
			o.Copy(operand(0), upper)
			o.Do(arm64.ZIP1D, upper, operand(0), lower)
			o.Do(arm64.ZIP2D, lower, operand(0), lower)
		}
	}
}

// fetchResult asks for the lines of the addend and the result, which the tile needs when its sums are done.
func (s tileCode) fetchResult() {
	ask := func(base arm64.X, l routine.Layout) {
		s.Move(regOffset, base)
		w := walker{a: s.Assembler, reg: regOffset}
		for row := range s.Rows {
			s.Prefetch(arm64.L1, w.at(l.Offset(row, 0), 8))
		}
	}
	if s.ColdDepth > 0 {
		ask(regC, s.Out)
		if s.Addend != s.Out && s.Addend.DType != ir.Invalid {
			ask(regAddend, s.Addend)
		}
	}
}

// fetchSome emits one round's share of the frame's fetch.
func (s tileCode) fetchSome() {
	s.ShiftRight(regIndex, regFetchAt, routine.FetchShift)
	s.Add(regFetchAt, regFetchAt, regFetchRate)
	s.AddScaled(regIndex, regFetchList, regIndex, 4)
	for i := range s.LinesPerRound() {
		s.LoadInt32(regOffset, arm64.At(regIndex, 4*i))
		s.PrefetchSum(arm64.L2, regFetchBase, regOffset)
	}
}

// finisher returns what writes the first n lanes of a sum to the result. It takes over the operands' registers.
func (s tileCode) finisher() func(sum arm64.V, row, col, n int) {
	out, addend := &walkers(s.Assembler, pointersB[:1], regC, 0)[0], &walkers(s.Assembler, pointersA[:1], regAddend, 0)[0]
	return func(sum arm64.V, row, col, n int) {
		at := func(w *walker, l routine.Layout) arm64.Mem { return w.at(l.Offset(row, col), l.Offset(0, n)) }
		add := func(w *walker, l routine.Layout) {
			s.Load(operand(0), at(w, l), l.DType, n)
			s.Do(arm64.FADD, sum, sum, operand(0))
		}
		if s.Addend.DType != ir.Invalid {
			add(addend, s.Addend)
		}
		if s.AddsToOut {
			add(out, s.Out)
		}
		s.Store(at(out, s.Out), sum, s.Out.DType, n, operand(0), operand(1))
	}
}

// dotTile keeps a vector of partial sums for each element, and reads its operands in the order in which they lie.
func (s tileCode) dotTile() {
	if s.Rows*s.Cols > firstOperand || s.Cols > len(pointersB) {
		s.Fail("no tile of dot products is %d by %d", s.Rows, s.Cols)
		return
	}
	sets := min(2, firstOperand/(s.Rows*s.Cols)) // two add as a vector of AVX2 does
	sum := func(k, i, j int) arm64.V { return arm64.V((k/lanes%sets*s.Rows+i)*s.Cols + j) }
	a := walkers(s.Assembler, pointersA[:s.Rows], regRowA, s.A.Side)
	b := walkers(s.Assembler, pointersB[:s.Cols], regTileB, s.B.Side)
	steps := func(depth int) {
		for k := 0; k < depth; k += lanes {
			n := min(lanes, depth-k)
			for j := range s.Cols {
				s.Load(operand(1+j), arm64.At(b[j].reg, k*s.B.Step), s.B.DType, n)
			}
			for i := range s.Rows {
				s.Load(operand(0), arm64.At(a[i].reg, k*s.A.Step), s.A.DType, n)
				for j := range s.Cols {
					s.Do(arm64.FMLA, sum(k, i, j), operand(0), operand(1+j))
				}
			}
		}
	}
	for r := range sets * s.Rows * s.Cols {
		s.Clear(arm64.V(r))
	}
	long, ahead := b, 2*s.B.Tile
	if s.DotsDown {
		long, ahead = a, 2*s.A.Tile
	}
	perLine := lineBytes / s.B.Step
	if s.DotDepth >= perLine {
		s.SetInt(regDepth, s.DotDepth/perLine)
		s.SetInt(regOffset, ahead)
		loop(s.Assembler, regDepth, func() {
			steps(perLine)
			for _, w := range long {
				s.PrefetchSum(arm64.L2, w.reg, regOffset)
			}
			advanceAll(a, perLine*s.A.Step)
			advanceAll(b, lineBytes)
		})
	}
	steps(s.DotDepth % perLine)
	finish := s.finisher()
	for i := range s.Rows {
		for j := range s.Cols {
			total := sum(0, i, j)
			if sets > 1 {
				s.Do(arm64.FADD, total, total, sum(lanes, i, j))
			}
			reduce(s.Assembler, arm64.FADD, total, operand(0))
			finish(total, i, j, 1)
		}
	}
}
