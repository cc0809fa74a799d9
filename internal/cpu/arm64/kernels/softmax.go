package kernels

import (
	"cmp"
	"math"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/arm64"
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// softmaxCode writes a softmax. Each pass takes all the rows at once, so that their chains of latency overlap.
type softmaxCode struct {
	*routine.Softmax
	*arm64.Assembler
}

// The general registers of a softmax.
const (
	regStrip arm64.X = regFrame + 1 + iota
	regKey
	regKeys
	regClearFrom
	regClearEnd
	regScores
	regGradients
	regWork
	regSlopes
	regOut
	regOutGradients
)

// Each row has four vector registers: a total, and three for what the current pass needs. The rest are shared.
const (
	vx arm64.V = 4*routine.TileRows + iota
	vy
	vt0
	vt1
	vt2
	vIndex // of each lane's key
	vPass0 // constants of the current pass
	vPass1
)

func total(row int) arm64.V  { return arm64.V(4 * row) }
func own(row, n int) arm64.V { return arm64.V(4*row + 1 + n) }

// A sum has a second total, and the two take the row's vectors in turn. So it has the bits of a sum in AVX2's 8 lanes.
func otherTotal(row int) arm64.V { return own(row, 2) }

// addInTurn adds to the total whose turn it is, by a function, and then has the two change places.
func (c softmaxCode) addInTurn(row int, add func(sum arm64.V)) {
	c.Copy(vt1, total(row))
	add(vt1)
	c.Copy(total(row), otherTotal(row))
	c.Copy(otherTotal(row), vt1)
}

func (c softmaxCode) clearSum(row int) {
	c.Clear(total(row))
	c.Clear(otherTotal(row))
}

// finishSum leaves the sum in each lane of the first total.
func (c softmaxCode) finishSum(row int) {
	c.Do(arm64.FADD, total(row), total(row), otherTotal(row))
	reduce(c.Assembler, arm64.FADD, total(row), vx)
}

var strip routine.Strip

func stripField(offset uintptr) arm64.Mem { return arm64.At(regStrip, int(offset)) }

func rowField(row int, offset uintptr) arm64.Mem {
	return stripField(uintptr(row)*unsafe.Sizeof(strip.Rows[0]) + offset)
}

func (c softmaxCode) generate() {
	c.LoadInt(regStrip, frameB)
	c.LoadInt(regKeys, frameDepth)
	c.findPeaks()
	c.exponentiate()
	c.normalise()
	if c.Backward {
		c.differentiate()
	}
}

func (c softmaxCode) load(dst arm64.V, base arm64.X, row int) {
	c.LoadBytes(dst, arm64.At(base, row*c.Out.Row), vectorBytes)
}

func (c softmaxCode) keep(base arm64.X, row int, x arm64.V) {
	c.StoreBytes(arm64.At(base, row*c.Out.Row), x, vectorBytes)
}

func (c softmaxCode) write(base arm64.X, row int, x arm64.V) {
	c.Store(arm64.At(base, row*c.Out.Row), x, c.Out.DType, lanes, vt0, vt1)
}

func (c softmaxCode) eachRow(body func(row int)) {
	for row := range c.Rows {
		body(row)
	}
}

// pass emits a loop over the keys, which moves these pointers along the rows.
func (c softmaxCode) pass(body func(), pointers ...arm64.X) {
	c.LoadInt(regScores, frameA)
	c.LoadInt(regOut, frameC)
	c.AddInt(regWork, regStrip, routine.StripBytes)
	if c.Backward {
		c.AddInt(regGradients, regScores, c.GradientsAt)
		c.AddInt(regOutGradients, regOut, c.GradientsAt)
		c.AddInt(regSlopes, regWork, routine.TileRows*c.Out.Row)
	}
	c.SetInt(regKey, 0)
	ifAny(c.Assembler, regKeys, func() {
		top := c.Here()
		body()
		for _, r := range pointers {
			if r == regOut || r == regOutGradients {
				c.AddInt(r, r, c.Out.Offset(0, lanes))
			} else {
				c.AddInt(r, r, vectorBytes)
			}
		}
		c.AddInt(regKey, regKey, lanes)
		c.Compare(regKey, regKeys)
		c.JumpIf(arm64.LT, top)
	})
}

func (c softmaxCode) numberKeys() {
	c.Spread(vIndex, regKey)
	c.Constant(vt0, [lanes]uint32{0, 1, 2, 3})
	c.Do(arm64.ADD, vIndex, vIndex, vt0)
}

// polynomial returns the one of two registers in which it leaves its value. The highest power comes first.
// FMLA overwrites its addend, so each coefficient is loaded afresh, which takes no arithmetic unit as a copy would.
func (c softmaxCode) polynomial(x, sum, other arm64.V, coefficients ...float32) arm64.V {
	c.Float(sum, coefficients[0])
	for _, coefficient := range coefficients[1:] {
		c.Float(other, coefficient)
		c.Do(arm64.FMLA, other, sum, x)
		sum, other = other, sum
	}
	return sum
}

// exp2Negative replaces x, which is not positive, with 2 to its power. It keeps NaN, and gives exactly 1 for zero.
// Below -110 it gives zero, as routine.Softmax does.
func (c softmaxCode) exp2Negative(x arm64.V) {
	c.Unary(arm64.FRINTM, vt0, x)
	c.Do(arm64.FSUB, vt0, x, vt0)
	power := c.polynomial(vt0, vt1, vt2, 0.00186713057, 0.00901702925, 0.0557999139, 0.24016445, 0.693151312, 1)
	c.Unary(arm64.FCVTMS, vt0, x) // zero for NaN
	c.Shift(arm64.SHL, vt0, vt0, 23)
	c.Do(arm64.ADD, power, power, vt0)
	c.Float(vt0, -110)
	c.Do(arm64.FCMGT, x, vt0, x)
	c.Do(arm64.BIC, x, power, x)
}

// capScore turns vx, a score over the cap, into the capped score. Going backward it keeps the slope of that.
func (c softmaxCode) capScore(row int) {
	// The tanh of |x| is (1-e)/(1+e), where e is exp(-2|x|).
	c.Unary(arm64.FABS, vy, vx)
	c.Float(vt0, -2*math.Log2E)
	c.Do(arm64.FMUL, vy, vy, vt0)
	c.exp2Negative(vy)
	c.Float(vt0, 1)
	c.Do(arm64.FSUB, vt1, vt0, vy)
	c.Do(arm64.FADD, vy, vt0, vy)
	c.Do(arm64.FDIV, vy, vt1, vy)
	c.Bits(vt0, 1<<31)
	c.Do(arm64.BIT, vy, vx, vt0)
	// Near zero that cancels, and a large cap would magnify the loss, so a series takes over.
	c.Do(arm64.FMUL, vt0, vx, vx)
	c.Do(arm64.FMUL, vx, vx, c.polynomial(vt0, vt1, vt2, 62.0/2835, -17.0/315, 2.0/15, -1.0/3, 1))
	c.Float(vt1, 0.1)
	c.Do(arm64.FCMGT, vt0, vt1, vt0)
	c.Do(arm64.BIF, vx, vy, vt0)
	if c.Backward {
		c.Float(vt0, 1)
		c.Do(arm64.FMLS, vt0, vx, vx)
		c.keep(regSlopes, row, vt0)
	}
	c.Float(vt0, c.Cap)
	c.Do(arm64.FMUL, vx, vx, vt0)
}

// findPeaks scales and caps the scores, adds the bias, hides the keys that a query does not see, and takes the maximum.
func (c softmaxCode) findPeaks() {
	const position, count, scale, hidden = 0, 1, vPass0, vPass1
	c.Float(scale, c.Scale/cmp.Or(c.Cap, 1))
	c.Float(hidden, float32(math.Inf(-1)))
	c.LoadInt(regClearFrom, stripField(unsafe.Offsetof(strip.ClearFrom)))
	c.LoadInt(regClearEnd, stripField(unsafe.Offsetof(strip.ClearEnd)))
	c.Float(vx, -math.MaxFloat32)
	if c.Sink {
		c.Splat(vy, stripField(unsafe.Offsetof(strip.Sink)), wordBytes)
		c.Do(arm64.FMAX, vx, vx, vy)
	}
	c.eachRow(func(row int) {
		c.Splat(own(row, position), rowField(row, unsafe.Offsetof(strip.Rows[0].Position)), wordBytes)
		c.Splat(own(row, count), rowField(row, unsafe.Offsetof(strip.Rows[0].Count)), wordBytes)
		c.Copy(total(row), vx)
	})
	take := func(masked bool) {
		c.eachRow(func(row int) {
			c.load(vx, regScores, row)
			c.Do(arm64.FMUL, vx, vx, scale)
			if c.Cap != 0 {
				c.capScore(row)
			}
			if c.Bias {
				c.load(vy, regWork, row)
				c.Do(arm64.FADD, vx, vx, vy)
			}
			if masked { // without signs, one comparison checks both ends
				c.Do(arm64.ADD, vy, vIndex, own(row, position))
				c.Do(arm64.CMHI, vy, own(row, count), vy)
				c.Do(arm64.BIF, vx, hidden, vy)
			}
			c.keep(regWork, row, vx)
			c.Do(arm64.FMAX, total(row), total(row), vx)
		})
	}
	c.pass(func() {
		edge, done := c.NewLabel(), c.NewLabel()
		c.Compare(regKey, regClearFrom)
		c.JumpIf(arm64.LT, edge)
		c.Compare(regKey, regClearEnd)
		c.JumpIf(arm64.GE, edge)
		take(false)
		c.Jump(done)
		c.Bind(edge)
		c.numberKeys()
		take(true)
		c.Bind(done)
	}, regScores, regWork, regSlopes)
}

// exponentiate leaves the inverse of each row's sum in its first register.
func (c softmaxCode) exponentiate() {
	const peak, log2E, one = 0, vPass0, vPass1
	c.Float(log2E, math.Log2E)
	c.Float(one, 1)
	c.eachRow(func(row int) {
		reduce(c.Assembler, arm64.FMAX, total(row), vx)
		c.Copy(own(row, peak), total(row))
		c.StoreBytes(rowField(row, unsafe.Offsetof(strip.Rows[0].Peak)), total(row), wordBytes)
		c.clearSum(row)
	})
	belowPeak := func(row int) {
		c.Do(arm64.FSUB, vx, vx, own(row, peak))
		c.Do(arm64.FMUL, vx, vx, log2E)
		c.exp2Negative(vx)
	}
	c.pass(func() {
		c.eachRow(func(row int) {
			c.load(vx, regWork, row)
			belowPeak(row)
			c.addInTurn(row, func(sum arm64.V) { c.Do(arm64.FADD, sum, sum, vx) })
			c.keep(regWork, row, vx)
		})
	}, regWork)
	c.eachRow(func(row int) {
		sum := total(row)
		c.finishSum(row)
		if c.Sink {
			c.Splat(vx, stripField(unsafe.Offsetof(strip.Sink)), wordBytes)
			belowPeak(row)
			c.Do(arm64.FADD, sum, sum, vx)
		}
		c.StoreBytes(rowField(row, unsafe.Offsetof(strip.Rows[0].Sum)), sum, wordBytes)
		// The peak adds 1 to the sum, so only a row that sees no key is below that.
		c.Do(arm64.FMAX, sum, sum, one)
		c.Do(arm64.FDIV, own(row, 0), one, sum)
		c.clearSum(row)
	})
}

// hash replaces vy with ir.HashBits of it and a key.
func (c softmaxCode) hash(key arm64.V) {
	fold := func(shift int) {
		c.Shift(arm64.USHR, vt0, vy, shift)
		c.Do(arm64.EOR, vy, vy, vt0)
	}
	c.Do(arm64.EOR, vy, vy, key)
	fold(16)
	for _, factor := range []uint32{ir.HashFactor1, ir.HashFactor2} {
		c.Bits(vt0, factor)
		c.Do(arm64.MUL, vy, vy, vt0)
		fold(15)
	}
}

// normalise writes the probabilities. Going backward it also takes each row's mean gradient under them.
func (c softmaxCode) normalise() {
	const inverse, position, lastDropped, boost = 0, 1, vPass0, vPass1
	if c.Dropout {
		c.Splat(lastDropped, stripField(unsafe.Offsetof(strip.LastDropped)), wordBytes)
		c.Splat(boost, stripField(unsafe.Offsetof(strip.Boost)), wordBytes)
		c.eachRow(func(row int) {
			c.Splat(own(row, position), rowField(row, unsafe.Offsetof(strip.Rows[0].Position)), wordBytes)
		})
	}
	takeRow := func(row int) {
		c.load(vx, regWork, row)
		c.Do(arm64.FMUL, vx, vx, own(row, inverse))
		if c.Backward {
			c.keep(regWork, row, vx)
		}
		if c.Dropout { // vy becomes the factor
			c.Do(arm64.ADD, vy, vIndex, own(row, position))
			c.Splat(vt1, rowField(row, unsafe.Offsetof(strip.Rows[0].Seed0)), wordBytes)
			c.hash(vt1)
			c.Splat(vt1, rowField(row, unsafe.Offsetof(strip.Rows[0].Seed1)), wordBytes)
			c.hash(vt1)
			c.Bits(vt0, 1<<24-1)
			c.Do(arm64.AND, vy, vy, vt0)
			c.Do(arm64.CMGT, vy, vy, lastDropped)
			c.Do(arm64.AND, vy, vy, boost)
			c.Do(arm64.FMUL, vx, vx, vy)
		}
		if c.Backward {
			c.load(vt0, regGradients, row)
			c.addInTurn(row, func(sum arm64.V) { c.Do(arm64.FMLA, sum, vx, vt0) })
		}
		if c.Backward && c.Dropout {
			c.Do(arm64.FMUL, vt0, vt0, vy)
			c.keep(regGradients, row, vt0)
		}
		c.write(regOut, row, vx)
	}
	c.pass(func() {
		if c.Dropout {
			c.numberKeys()
		}
		c.eachRow(takeRow)
	}, regWork, regGradients, regOut)
}

func (c softmaxCode) differentiate() {
	const scale = vPass0
	c.Float(scale, c.Scale)
	c.eachRow(c.finishSum)
	takeRow := func(row int) {
		times := func(base arm64.X) {
			c.load(vy, base, row)
			c.Do(arm64.FMUL, vx, vx, vy)
		}
		c.load(vx, regGradients, row)
		c.Do(arm64.FSUB, vx, vx, total(row))
		times(regWork)
		c.Do(arm64.FMUL, vx, vx, scale)
		if c.Cap != 0 {
			times(regSlopes)
		}
		c.write(regOutGradients, row, vx)
	}
	c.pass(func() { c.eachRow(takeRow) }, regWork, regGradients, regSlopes, regOutGradients)
}
