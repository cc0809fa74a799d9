package kernels

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// balanceCode writes a Balance, for AVX2, with the general registers of a pack routine. One pass measures, and another scales.
type balanceCode struct {
	*routine.Balance
	x86.Vector
	sets              [2]balanceTotals // for the halves of a panel, or for a row's rounds in turn
	x, y, t, sizeMask x86.Vec
	boundShare        x86.Vec // turns a weight into the square of a large element's size
}

// balanceTotals has the registers of the first pass, and other names for them in the second.
type balanceTotals struct {
	squares                    [2]x86.Vec
	starts, largest            x86.Vec
	large, least, scale, bound x86.Vec
}

func generateBalance(s *routine.Balance, v x86.Vector) {
	c := &balanceCode{Balance: s, Vector: v, x: v.Reg(11), y: v.Reg(12), t: v.Reg(13), sizeMask: v.Reg(14), boundShare: v.Reg(15)}
	for i := range c.sets {
		r := func(n int) x86.Vec { return v.Reg(4*i + n) }
		c.sets[i] = balanceTotals{[2]x86.Vec{r(0), r(1)}, r(2), r(3), r(1), r(2), r(3), r(0)}
	}
	v.Splat(c.sizeMask, v.Bits(1<<31-1))
	v.Splat(c.t, frameDepth)
	v.Emit(x86.VCVTDQ2PS, c.t, c.t)
	v.Splat(c.x, frameLeeway)
	v.Emit(x86.VMULPS, c.x, c.x, c.x)
	v.Emit(x86.VMULPS, c.t, c.t, c.x)
	v.Splat(c.boundShare, v.Float(1))
	v.Emit(x86.VDIVPS, c.boundShare, c.boundShare, c.t)
	if s.Source.DType == ir.Invalid {
		v.Emit(x86.MOV, regTarget, frameC)
		c.measurePanel()
		c.scalePanel()
	} else {
		c.rows()
	}
	v.Emit(x86.RET)
}

// rows measures all of a tile's rows before it scales any, so that none waits for its sum.
func (c *balanceCode) rows() {
	const regTileSource, regTile = x86.R12, x86.R13
	c.Emit(x86.MOV, regTileSource, frameA)
	c.Emit(x86.MOV, regTile, frameC)
	c.Emit(x86.MOV, regGroups, frameAcross)
	loop(c.Vector, regGroups, func() {
		for _, pass := range []func(){c.measureRow, c.scaleRow} {
			c.Emit(x86.MOV, regSource, regTileSource)
			c.Emit(x86.MOV, regTarget, regTile)
			c.Emit(x86.MOV, regPanels, frameDown)
			loop(c.Vector, regPanels, func() {
				pass()
				c.AddInt(regSource, c.Source.Row)
				c.AddInt(regTarget, routine.RowHeadBytes)
			})
		}
		c.Emit(x86.MOV, regTileSource, regSource)
		c.AddInt(regTile, c.TileBytes)
	})
}

// along goes through the depth by rounds of each of some lengths in turn.
func (c *balanceCode) along(head int, bytes func(length int) int, lengths []int, round func(length int)) {
	c.Emit(x86.MOV, regFrom, regSource)
	c.Emit(x86.LEA, regTo, x86.At(regTarget, head))
	c.Emit(x86.MOV, regLeft, frameDepth)
	done := c.NewLabel()
	defer c.Bind(done)
	for i, length := range lengths {
		if i > 0 {
			c.Emit(x86.JE, done) // by the flags of what is left
		}
		loopBy(c.Vector, regLeft, length, func() {
			round(length)
			c.AddInt(regFrom, c.Source.Offset(0, length))
			c.AddInt(regTo, bytes(length))
		})
	}
}

func (c *balanceCode) startMeasuring() {
	for _, set := range c.sets {
		for _, r := range []x86.Vec{set.squares[0], set.squares[1], set.starts, set.largest} {
			c.Clear(r)
		}
	}
}

// measurePair takes in x and y, which are neighbours in depth. It combines their product with the starts, if it is given a way.
func (c *balanceCode) measurePair(set *balanceTotals, x, y x86.Vec, combine ...x86.Op) {
	multiplyAdd(c.Vector, set.squares[0], x, x)
	multiplyAdd(c.Vector, set.squares[1], y, y)
	c.Emit(x86.VMULPS, x, x, y)
	for _, op := range combine {
		c.Emit(op, set.starts, set.starts, x)
	}
	c.Emit(x86.VANDPS, x, x, c.sizeMask)
	c.Emit(x86.VPMAXSD, set.largest, set.largest, x)
}

// chooseScale takes the first sums of squares. It scales the starts, gives the factors in x, and sets all but least for the second pass.
func (c *balanceCode) chooseScale(set *balanceTotals) {
	const bias = 127
	weight := set.squares[0]
	c.Emit(x86.VFMADD231PS, weight, set.largest, c.Float(routine.PairWeight))
	c.Emit(x86.VPSRLD, set.large, weight, x86.Imm(23))
	c.Emit(x86.VPADDD, set.large, set.large, c.Bits(bias+1))
	c.Emit(x86.VPSRLD, set.large, set.large, x86.Imm(1))
	c.Emit(x86.VPMAXSD, c.x, set.large, c.Bits(bias-routine.MostScale))
	c.Emit(x86.VPMINSD, c.x, c.x, c.Bits(bias+routine.MostScale))
	c.Emit(x86.VPCMPEQD, set.large, set.large, c.x)
	c.Emit(x86.VPANDN, set.large, set.large, c.unusable())
	c.Emit(x86.VPSLLD, c.x, c.x, x86.Imm(23))
	c.Splat(set.scale, c.Bits(2*bias<<23))
	c.Emit(x86.VPSUBD, set.scale, set.scale, c.x)
	c.Emit(x86.VMULPS, set.bound, weight, c.boundShare)
	c.Emit(x86.VSQRTPS, set.bound, set.bound)
	for _, r := range []x86.Vec{set.bound, set.starts, set.starts} {
		c.Emit(x86.VMULPS, r, r, set.scale)
	}
}

// unusable keeps a count negative, whatever is added to it, and however many lanes have it.
func (c *balanceCode) unusable() x86.Mem { return c.Bits(0xfff00000) }

// notePair takes in x and y once they are scaled.
func (c *balanceCode) notePair(set *balanceTotals) {
	c.Emit(x86.VANDPS, c.x, c.x, c.sizeMask)
	c.Emit(x86.VANDPS, c.y, c.y, c.sizeMask)
	c.Emit(x86.VPMINSD, c.x, c.x, c.y)
	c.Emit(x86.VPMINSD, set.least, set.least, c.x)
	c.Emit(x86.VPCMPGTD, c.x, c.x, set.bound)
	c.Emit(x86.VPSUBD, set.large, set.large, c.x)
}

func (c *balanceCode) noteSingle(set *balanceTotals) {
	c.Emit(x86.VANDPS, c.x, c.x, c.sizeMask)
	c.Emit(x86.VPMINSD, set.least, set.least, c.x)
}

func (c *balanceCode) countZeros(set *balanceTotals) {
	c.Emit(x86.VCMPPS, c.x, set.least, c.Float(routine.Least), x86.CmpLT)
	c.Emit(x86.VPAND, c.x, c.x, c.unusable())
	c.Emit(x86.VPADDD, set.large, set.large, c.x)
}

// alongRow goes through a row by pairs of rounds and by rounds, and then through what is left by vectors and by elements.
func (c *balanceCode) alongRow(round func(length int)) {
	c.along(routine.HalfBytes, rowOffset, []int{2 * crossRound, crossRound, crossHalf, 1}, round)
}

func (c *balanceCode) source(k int) x86.Mem { return x86.At(regFrom, c.Source.Offset(0, k)) }

func (c *balanceCode) measureRow() {
	const evens, odds, swapHalves = 0x88, 0xdd, 0x4e
	set, other := &c.sets[0], &c.sets[1]
	c.startMeasuring()
	c.alongRow(func(length int) {
		for i := range length / crossRound {
			c.Load(c.t, c.source(i*crossRound), c.Source.DType, crossHalf)
			c.Load(c.y, c.source(i*crossRound+crossHalf), c.Source.DType, crossHalf)
			c.Emit(x86.VSHUFPS, c.x, c.t, c.y, x86.Imm(evens))
			c.Emit(x86.VSHUFPS, c.y, c.t, c.y, x86.Imm(odds))
			c.measurePair(&c.sets[i], c.x, c.y, x86.VADDPS)
		}
		if length < crossRound {
			c.Load(c.x, c.source(0), c.Source.DType, length)
			multiplyAdd(c.Vector, set.squares[0], c.x, c.x)
		}
	})
	c.Emit(x86.VADDPS, set.squares[0], set.squares[0], set.squares[1])
	c.Emit(x86.VADDPS, other.squares[0], other.squares[0], other.squares[1])
	c.Emit(x86.VADDPS, set.squares[0], set.squares[0], other.squares[0])
	c.Emit(x86.VPMAXSD, set.largest, set.largest, other.largest)
	c.Reduce(x86.VADDPS, set.squares[0], c.t)
	c.Reduce(x86.VPMAXSD, set.largest, c.t)
	// The lower lanes have the pairs that are crossed with a plus, and the even ones those of a tile's first columns.
	starts := set.starts.X()
	c.Emit(x86.VADDPS, set.starts, set.starts, other.starts)
	c.Emit(x86.VEXTRACTF128, c.t.X(), set.starts, x86.Imm(1))
	c.Emit(x86.VSUBPS, starts, c.t.X(), starts)
	c.Emit(x86.VSHUFPS, c.t.X(), starts, starts, x86.Imm(swapHalves))
	c.Emit(x86.VADDPS, starts, starts, c.t.X())
	c.chooseScale(set)
	c.Emit(x86.VMOVQ, x86.At(regTarget, rowStarts), starts)
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowFactor), c.x.X())
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowLarge), set.large.X())
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowScale), set.scale.X())
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowBound), set.bound.X())
}

func (c *balanceCode) scaleRow() {
	set := &c.sets[0]
	c.Splat(set.scale, x86.At(regTarget, rowScale))
	c.Splat(set.bound, x86.At(regTarget, rowBound))
	c.Emit(x86.VMOVSS, set.large.X(), x86.At(regTarget, rowLarge))
	c.Emit(x86.VMOVAPS, set.least, c.sizeMask)
	scale := func(x x86.Vec, k, n int) {
		if n == crossHalf && c.Source.DType == ir.Float32 {
			c.Emit(x86.VMULPS, x, set.scale, c.source(k))
		} else {
			c.Load(x, c.source(k), c.Source.DType, n)
			c.Emit(x86.VMULPS, x, x, set.scale)
		}
		c.StoreBits(x86.At(regTo, rowOffset(k)), x, wordBytes, n, c.t)
	}
	c.alongRow(func(length int) {
		for i := range length / crossRound {
			scale(c.x, i*crossRound, crossHalf)
			scale(c.y, i*crossRound+crossHalf, crossHalf)
			c.notePair(set)
		}
		if length < crossRound {
			scale(c.x, 0, length)
			if length == 1 {
				c.Splat(c.x, c.x)
			}
			c.noteSingle(set)
		}
	})
	c.countZeros(set)
	c.Reduce(x86.VPADDD, set.large, c.t)
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowLarge), set.large.X())
}

// halfAt is the vector for one half of a panel's columns, in its head or in a step of its depth.
func halfAt(base x86.Reg, offset, half int) x86.Mem {
	return x86.At(base, offset+half*panelOffset(1)/2)
}

// alongPanel emits body for each half of the columns, and each of a round's pairs or each step that is left.
func (c *balanceCode) alongPanel(body func(half, pair int, isSingle bool)) {
	c.along(routine.PanelHeadBytes, panelOffset, []int{crossRound, 1}, func(length int) {
		for i := range 2 * ceilDiv(length, 2) {
			body(i%2, i/2, length == 1)
		}
	})
}

func (c *balanceCode) measurePanel() {
	c.startMeasuring()
	c.alongPanel(func(half, pair int, isSingle bool) {
		set := &c.sets[half]
		c.Emit(x86.VMOVAPS, c.x, halfAt(regTo, panelOffset(2*pair), half))
		if isSingle {
			multiplyAdd(c.Vector, set.squares[0], c.x, c.x)
			return
		}
		c.Emit(x86.VMOVAPS, c.y, halfAt(regTo, panelOffset(2*pair+1), half))
		if pair%2 == half {
			c.measurePair(set, c.x, c.y, [...]x86.Op{x86.VSUBPS, x86.VADDPS}[pair/2%2])
		} else {
			c.measurePair(set, c.x, c.y)
		}
	})
	for half := range c.sets {
		set := &c.sets[half]
		c.Emit(x86.VADDPS, set.squares[0], set.squares[0], set.squares[1])
		c.chooseScale(set)
		c.Emit(x86.VMOVAPS, halfAt(regTarget, panelFactor, half), c.x)
		c.Emit(x86.VMOVAPS, halfAt(regTarget, panelStarts, half), set.starts)
		c.Emit(x86.VMOVAPS, set.least, c.sizeMask)
	}
}

func (c *balanceCode) scalePanel() {
	c.alongPanel(func(half, k int, isSingle bool) {
		set := &c.sets[half]
		scale := func(x x86.Vec, k int) {
			c.Emit(x86.VMULPS, x, set.scale, halfAt(regTo, panelOffset(k), half))
			c.Emit(x86.VMOVAPS, halfAt(regTo, panelOffset(k), half), x)
		}
		scale(c.x, k)
		if isSingle {
			c.noteSingle(set)
			return
		}
		scale(c.y, k+crossHalf)
		c.notePair(set)
	})
	for half := range c.sets {
		c.countZeros(&c.sets[half])
		c.Emit(x86.VMOVAPS, halfAt(regTarget, panelLarge, half), c.sets[half].large)
	}
}
