package kernels

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// balanceCode writes a Balance, for AVX2, with the general registers of a pack routine.
type balanceCode struct {
	*routine.Balance
	x86.Vector
	// Each pair belongs to the halves of a panel, or takes a row's vectors in turn.
	starts, large, least, scale [2]x86.Vec
	x                           [4]x86.Vec
	size, sizeMask, bound       x86.Vec
}

func generateBalance(s *routine.Balance, v x86.Vector) {
	pair := func(n int) [2]x86.Vec { return [2]x86.Vec{v.Reg(n), v.Reg(n + 1)} }
	c := &balanceCode{
		s, v, pair(0), pair(2), pair(4), pair(6), [4]x86.Vec{v.Reg(8), v.Reg(9), v.Reg(10), v.Reg(11)}, v.Reg(12), v.Reg(13), v.Reg(14),
	}
	v.Splat(c.sizeMask, v.Bits(1<<31-1))
	v.Splat(c.size, frameDepth)
	v.Emit(x86.VCVTDQ2PS, c.size, c.size)
	v.Emit(x86.VSQRTPS, c.size, c.size)
	v.Splat(c.bound, v.Float(1.0/routine.LargeShare))
	v.Emit(x86.VDIVPS, c.bound, c.bound, c.size)
	if s.Source.DType == ir.Invalid {
		v.Emit(x86.MOV, regTarget, frameC)
		c.panel()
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

func (c *balanceCode) clear(regs ...x86.Vec) {
	for _, r := range regs {
		c.Clear(r)
	}
}

// chooseScale turns sums of squares into factors. It also gives their inverses, and a count to start from.
func (c *balanceCode) chooseScale(x, scale, large x86.Vec) {
	const bias = 127
	c.Emit(x86.VPSRLD, large, x, x86.Imm(23))
	c.Emit(x86.VPADDD, large, large, c.Bits(bias+1))
	c.Emit(x86.VPSRLD, large, large, x86.Imm(1))
	c.Emit(x86.VPMAXSD, x, large, c.Bits(bias-routine.MostScale))
	c.Emit(x86.VPMINSD, x, x, c.Bits(bias+routine.MostScale))
	c.Emit(x86.VPCMPEQD, large, large, x)
	c.Emit(x86.VPANDN, large, large, c.unusable())
	c.Emit(x86.VPSLLD, x, x, x86.Imm(23))
	c.Splat(scale, c.Bits(2*bias<<23))
	c.Emit(x86.VPSUBD, scale, scale, x)
}

// unusable keeps a count negative, whatever is added to it, and however many lanes have it.
func (c *balanceCode) unusable() x86.Mem { return c.Bits(0xfff00000) }

// notePair takes two scaled vectors into one set of totals, and overwrites them.
func (c *balanceCode) notePair(x, y x86.Vec, set int) {
	c.Emit(x86.VANDPS, x, x, c.sizeMask)
	c.Emit(x86.VANDPS, y, y, c.sizeMask)
	c.Emit(x86.VPMINSD, x, x, y)
	c.Emit(x86.VPMINSD, c.least[set], c.least[set], x)
	c.Emit(x86.VPCMPGTD, x, x, c.bound)
	c.Emit(x86.VPSUBD, c.large[set], c.large[set], x)
}

func (c *balanceCode) noteSingle(x x86.Vec, set int) {
	c.Emit(x86.VANDPS, x, x, c.sizeMask)
	c.Emit(x86.VPMINSD, c.least[set], c.least[set], x)
}

func (c *balanceCode) startNotes() {
	for set := range 2 {
		c.Clear(c.starts[set])
		c.Emit(x86.VMOVAPS, c.least[set], c.sizeMask)
	}
}

func (c *balanceCode) countZeros(set int) {
	c.Emit(x86.VCMPPS, c.size, c.least[set], c.Float(routine.Least), x86.CmpLT)
	c.Emit(x86.VPAND, c.size, c.size, c.unusable())
	c.Emit(x86.VPADDD, c.large[set], c.large[set], c.size)
}

// alongRow goes through a row by pairs of rounds and by rounds, and then through what is left by vectors and by elements.
func (c *balanceCode) alongRow(round func(length int)) {
	c.along(routine.HalfBytes, rowOffset, []int{2 * crossRound, crossRound, crossHalf, 1}, round)
}

func (c *balanceCode) source(k int) x86.Mem { return x86.At(regFrom, c.Source.Offset(0, k)) }

func (c *balanceCode) measureRow() {
	c.clear(c.x[:]...)
	c.alongRow(func(length int) {
		for k := 0; k < length; k += crossHalf {
			c.Load(c.size, c.source(k), c.Source.DType, min(length, crossHalf))
			multiplyAdd(c.Vector, c.x[k/crossHalf], c.size, c.size)
		}
	})
	sum := c.x[0]
	c.Emit(x86.VADDPS, sum, sum, c.x[1])
	c.Emit(x86.VADDPS, c.x[2], c.x[2], c.x[3])
	c.Emit(x86.VADDPS, sum, sum, c.x[2])
	c.Reduce(x86.VADDPS, sum, c.size)
	c.chooseScale(sum, c.scale[0], c.large[0])
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowFactor), sum.X())
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowScale), c.scale[0].X())
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowLarge), c.large[0].X())
}

func (c *balanceCode) scaleRow() {
	x, y := c.x[0], c.x[1]
	c.startNotes()
	c.Splat(c.scale[0], x86.At(regTarget, rowScale))
	c.Emit(x86.VMOVSS, c.large[0].X(), x86.At(regTarget, rowLarge))
	c.Clear(c.large[1])
	scale := func(x x86.Vec, k, n int) {
		if n == crossHalf && c.Source.DType == ir.Float32 {
			c.Emit(x86.VMULPS, x, c.scale[0], c.source(k))
		} else {
			c.Load(x, c.source(k), c.Source.DType, n)
			c.Emit(x86.VMULPS, x, x, c.scale[0])
		}
		c.Store(x86.At(regTo, rowOffset(k)), x, ir.Float32, n, c.x[2], c.x[3])
	}
	c.alongRow(func(length int) {
		for set := range length / crossRound {
			scale(x, set*crossRound, crossHalf)
			scale(y, set*crossRound+crossHalf, crossHalf)
			const evens, odds = 0x88, 0xdd
			first := c.x[2]
			c.Emit(x86.VSHUFPS, first, x, y, x86.Imm(evens))
			c.Emit(x86.VSHUFPS, y, x, y, x86.Imm(odds))
			multiplyAdd(c.Vector, c.starts[set], first, y)
			c.notePair(first, y, set)
		}
		if length < crossRound {
			scale(x, 0, length)
			if length == 1 {
				c.Splat(x, x)
			}
			c.noteSingle(x, 0)
		}
	})
	// The lower lanes have the pairs that are crossed with a plus, and the even ones those of a tile's first columns.
	const swapHalves = 0x4e
	c.Emit(x86.VADDPS, x, c.starts[0], c.starts[1])
	c.Emit(x86.VEXTRACTF128, y.X(), x, x86.Imm(1))
	c.Emit(x86.VSUBPS, x.X(), y.X(), x.X())
	c.Emit(x86.VSHUFPS, y.X(), x.X(), x.X(), x86.Imm(swapHalves))
	c.Emit(x86.VADDPS, x.X(), x.X(), y.X())
	c.Emit(x86.VMOVQ, x86.At(regTarget, rowStarts), x.X())
	c.Emit(x86.VPMINSD, c.least[0], c.least[0], c.least[1])
	c.Emit(x86.VPADDD, c.large[0], c.large[0], c.large[1])
	c.countZeros(0)
	c.Reduce(x86.VPADDD, c.large[0], c.size)
	c.Emit(x86.VMOVSS, x86.At(regTarget, rowLarge), c.large[0].X())
}

func (c *balanceCode) panel() {
	const step = crossCols * wordBytes
	vector := func(base x86.Reg, offset, half int) x86.Mem { return x86.At(base, offset+half*step/2) }
	squares := func(k, half int) x86.Vec { return c.Reg(2*(k%4) + half) }
	for i := range 8 {
		c.Clear(c.Reg(i))
	}
	c.along(routine.PanelHeadBytes, panelOffset, []int{4, 1}, func(length int) {
		for k := range length {
			for half := range 2 {
				c.Emit(x86.VMOVAPS, c.size, vector(regTo, k*step, half))
				multiplyAdd(c.Vector, squares(k, half), c.size, c.size)
			}
		}
	})
	for half := range 2 {
		c.Emit(x86.VADDPS, c.x[half], squares(0, half), squares(1, half))
		c.Emit(x86.VADDPS, c.size, squares(2, half), squares(3, half))
		c.Emit(x86.VADDPS, c.x[half], c.x[half], c.size)
	}
	for half := range 2 {
		c.chooseScale(c.x[half], c.scale[half], c.large[half])
		c.Emit(x86.VMOVAPS, vector(regTarget, panelFactor, half), c.x[half])
	}
	c.startNotes()
	scale := func(x x86.Vec, k, half int) {
		c.Emit(x86.VMULPS, x, c.scale[half], vector(regTo, k*step, half))
		c.Emit(x86.VMOVAPS, vector(regTo, k*step, half), x)
	}
	c.along(routine.PanelHeadBytes, panelOffset, []int{crossRound, 1}, func(length int) {
		for k := 0; k < length; k += 2 {
			for half := range 2 {
				x, y := c.x[0], c.x[1]
				scale(x, k, half)
				if length == 1 {
					c.noteSingle(x, half)
					continue
				}
				scale(y, k+1, half)
				if k/2%2 == half {
					c.Emit([...]x86.Op{x86.VFNMADD231PS, x86.VFMADD231PS}[k/4%2], c.starts[half], x, y)
				}
				c.notePair(x, y, half)
			}
		}
	})
	for half := range 2 {
		c.countZeros(half)
		c.Emit(x86.VMOVAPS, vector(regTarget, panelStarts, half), c.starts[half])
		c.Emit(x86.VMOVAPS, vector(regTarget, panelLarge, half), c.large[half])
	}
}
