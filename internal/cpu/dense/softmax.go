package dense

import (
	"math"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// strip describes the queries of one tile to the softmax. It lies in scratch memory.
type strip struct {
	rows [tileRows]struct {
		position     int32  // of the strip's first key, counting from the query's first
		count        int32  // the keys that the query sees
		seed0, seed1 uint32 // for dropout
		peak, sum    float32
	}
	lastDropped int32   // the greatest 24-bit draw that is dropped
	boost       float32 // what a kept probability is multiplied by
}

// softmaxSpec is a routine that turns rows of scores into probabilities, and their gradients into those of the scores.
// A whole row is at hand, so both directions normalise it afresh: a saved logarithm loses the sum to a large bias.
//
// The frame's b is a strip, which receives each row's peak and sum, and its depth is a multiple of the lanes. At a are
// three float32 planes of tileRows rows, which are overwritten: scores, bias, and the probabilities' gradients.
// The probabilities after dropout go to c, and the scores' gradients to addend.
type softmaxSpec struct {
	rows                    int
	scale                   float32
	bias, dropout, backward bool
	scoreRow                int
	out                     layout
}

// The planes of a softmax's input.
const (
	scorePlane = iota
	biasPlane
	gradientPlane
	planes
)

func (s *softmaxSpec) offset(plane, row int) int { return (plane*tileRows + row) * s.scoreRow }

func (s *softmaxSpec) run(f frame) {
	st := &view[strip](f.b, 1)[0]
	for i := range s.rows {
		row := &st.rows[i]
		from := min(max(-int(row.position), 0), f.depth)
		to := from + int(row.count)
		plane := func(plane int) []float32 { return view[float32](at(f.a, s.offset(plane, i)), f.depth)[from:to] }
		scores, bias, gradients := plane(scorePlane), plane(biasPlane), plane(gradientPlane)
		row.peak, row.sum = -math.MaxFloat32, 0
		for j := range scores {
			if scores[j] *= s.scale; s.bias {
				scores[j] += bias[j]
			}
			row.peak = max(row.peak, scores[j])
		}
		sum := 0.0
		for j, x := range scores {
			scores[j] = float32(math.Exp(float64(x - row.peak)))
			sum += float64(scores[j])
		}
		row.sum = float32(sum)
		inverse, mean := 1/max(row.sum, 1), float32(0)
		out := view[float32](at(f.c, i*s.out.row), f.depth)
		clear(out)
		for j := range scores {
			factor := st.boost
			if s.dropout && ir.UniformAt(uint32(j), row.seed0, row.seed1)*(1<<24) <= float32(st.lastDropped) {
				factor = 0
			}
			scores[j] *= inverse
			out[from+j] = scores[j] * factor
			if s.backward {
				gradients[j] *= factor
				mean += scores[j] * gradients[j]
			}
		}
		if s.backward {
			out = view[float32](at(f.addend, i*s.out.row), f.depth)
			clear(out)
			for j, p := range scores {
				out[from+j] = p * (gradients[j] - mean) * s.scale
			}
		}
	}
}

// softmaxCode writes a softmax. Each pass takes all the rows at once, so that their chains of latency overlap.
// Registers 0 to 5 belong to the rows, and each row's other vectors are in the call's scratch memory.
type softmaxCode struct {
	*softmaxSpec
	x86.Vector
	x, y, t0, t1, index x86.Vec
	cond                x86.Cond
}

const (
	regScores, regOut, regKeys, regStrip = x86.RAX, x86.RBX, x86.RCX, x86.RDX
)

// A row's vectors in scratch memory.
const (
	slotPosition = iota
	slotLimit
	slotPeak
	slotInverse
	slotSeed0
	slotSeed1
	slots
)

func slot(which, row int) x86.Mem { return x86.At(x86.RSI, (row*slots+which)*lineBytes) }

func rowField(row int, offset uintptr) x86.Mem {
	return x86.At(regStrip, row*int(unsafe.Sizeof(strip{}.rows[0]))+int(offset))
}

func (s *softmaxSpec) generate(v x86.Vector) {
	c := &softmaxCode{s, v, v.Reg(6), v.Reg(7), v.Reg(8), v.Reg(9), v.Reg(10), x86.Cond{K: x86.K1, V: v.Reg(11)}}
	v.Emit(x86.MOV, regStrip, frameB)
	c.findPeaks()
	c.exponentiate()
	c.normalise()
	if s.backward {
		c.differentiate()
	}
	v.Emit(x86.RET)
}

func (c *softmaxCode) plane(plane, row int) x86.Mem { return x86.At(regScores, c.offset(plane, row)) }

// pass emits a loop over the keys, with the body once for each row.
func (c *softmaxCode) pass(out x86.Mem, body func(row int)) {
	c.Emit(x86.MOV, regScores, frameA)
	c.Emit(x86.MOV, regOut, out)
	c.Emit(x86.MOV, regKeys, frameDepth)
	c.Emit(x86.VMOVUPS, c.index, c.Iota(1))
	loopBy(c.Vector, regKeys, c.Lanes(), func() {
		for row := range c.rows {
			body(row)
		}
		c.Emit(x86.VPADDD, c.index, c.index, c.Bits(uint32(c.Lanes())))
		c.AddInt(regScores, c.Lanes()*wordBytes)
		c.AddInt(regOut, c.out.offset(0, c.Lanes()))
	})
}

// findPeaks scales the scores, adds the bias, hides the keys that a query does not see, and takes the maximum.
func (c *softmaxCode) findPeaks() {
	var st strip
	scale, hidden := c.Reg(12), c.Reg(13)
	c.Splat(scale, c.Float(c.scale))
	c.Splat(hidden, c.Float(float32(math.Inf(-1))))
	// With its sign bit flipped, a position needs one signed comparison to be checked against both ends.
	const sign = 1 << 31
	for row := range c.rows {
		c.Splat(c.x, rowField(row, unsafe.Offsetof(st.rows[0].position)))
		c.Emit(x86.VPXOR, c.x, c.x, c.Bits(sign))
		c.Emit(x86.VMOVAPS, slot(slotPosition, row), c.x)
		c.Splat(c.x, rowField(row, unsafe.Offsetof(st.rows[0].count)))
		c.Emit(x86.VPXOR, c.x, c.x, c.Bits(sign))
		c.Emit(x86.VMOVAPS, slot(slotLimit, row), c.x)
		c.Splat(c.Reg(row), c.Float(-math.MaxFloat32))
	}
	c.pass(frameC, func(row int) {
		c.Emit(x86.VMULPS, c.x, scale, c.plane(scorePlane, row))
		if c.bias {
			c.Emit(x86.VADDPS, c.x, c.x, c.plane(biasPlane, row))
		}
		c.Emit(x86.VPADDD, c.t0, c.index, slot(slotPosition, row))
		c.Emit(x86.VMOVAPS, c.t1, slot(slotLimit, row))
		c.Greater(c.cond, c.t1, c.t0)
		c.Select(c.x, c.cond, c.x, hidden)
		c.Emit(x86.VMOVAPS, c.plane(scorePlane, row), c.x)
		c.Emit(x86.VMAXPS, c.Reg(row), c.Reg(row), c.x)
	})
	for row := range c.rows {
		c.Reduce(x86.VMAXPS, c.Reg(row), c.x)
		c.Emit(x86.VMOVAPS, slot(slotPeak, row), c.Reg(row))
		c.Emit(x86.VMOVSS, rowField(row, unsafe.Offsetof(st.rows[0].peak)), c.Reg(row).X())
		c.Clear(c.Reg(row))
	}
}

func (c *softmaxCode) exponentiate() {
	c.pass(frameC, func(row int) {
		c.Emit(x86.VMOVAPS, c.x, c.plane(scorePlane, row))
		c.Emit(x86.VSUBPS, c.x, c.x, slot(slotPeak, row))
		c.ExpSmall(c.x, c.t0, c.t1)
		c.Emit(x86.VMOVAPS, c.plane(scorePlane, row), c.x)
		c.Emit(x86.VADDPS, c.Reg(row), c.Reg(row), c.x)
	})
	one := c.y
	c.Splat(one, c.Float(1))
	for row := range c.rows {
		sum := c.Reg(row)
		c.Reduce(x86.VADDPS, sum, c.x)
		c.Emit(x86.VMOVSS, rowField(row, unsafe.Offsetof(strip{}.rows[0].sum)), sum.X())
		// The peak adds 1 to the sum, so only a row that sees no key is below that.
		c.Emit(x86.VMAXPS, sum, one, sum)
		c.Emit(x86.VDIVPS, sum, one, sum)
		c.Emit(x86.VMOVAPS, slot(slotInverse, row), sum)
		c.Clear(sum)
	}
}

// normalise writes the probabilities. Going backward it also takes each row's mean gradient under them.
func (c *softmaxCode) normalise() {
	var st strip
	lastDropped, boost, factor := c.Reg(12), c.Reg(13), c.Reg(14)
	if c.dropout {
		c.Splat(lastDropped, x86.At(regStrip, int(unsafe.Offsetof(st.lastDropped))))
		c.Splat(boost, x86.At(regStrip, int(unsafe.Offsetof(st.boost))))
		for row := range c.rows {
			spread := func(which int, offset uintptr) {
				c.Splat(c.x, rowField(row, offset))
				c.Emit(x86.VMOVAPS, slot(which, row), c.x)
			}
			spread(slotPosition, unsafe.Offsetof(st.rows[0].position))
			spread(slotSeed0, unsafe.Offsetof(st.rows[0].seed0))
			spread(slotSeed1, unsafe.Offsetof(st.rows[0].seed1))
		}
	}
	c.pass(frameC, func(row int) {
		c.Emit(x86.VMOVAPS, c.x, c.plane(scorePlane, row))
		c.Emit(x86.VMULPS, c.x, c.x, slot(slotInverse, row))
		if c.backward {
			c.Emit(x86.VMOVAPS, c.plane(scorePlane, row), c.x)
		}
		if c.dropout {
			c.Emit(x86.VPADDD, factor, c.index, slot(slotPosition, row))
			c.Hash(factor, slot(slotSeed0, row), c.t0)
			c.Hash(factor, slot(slotSeed1, row), c.t0)
			c.Emit(x86.VPAND, factor, factor, c.Bits(1<<24-1))
			c.Greater(c.cond, factor, lastDropped)
			c.Keep(factor, c.cond, boost)
			c.Emit(x86.VMULPS, c.x, c.x, factor)
		}
		if c.backward {
			c.Emit(x86.VFMADD231PS, c.Reg(row), c.x, c.plane(gradientPlane, row))
		}
		if c.backward && c.dropout {
			c.Emit(x86.VMULPS, c.y, factor, c.plane(gradientPlane, row))
			c.Emit(x86.VMOVAPS, c.plane(gradientPlane, row), c.y)
		}
		c.Store(x86.At(regOut, row*c.out.row), c.x, c.out.dtype, c.Lanes(), c.t0, c.t1)
	})
}

func (c *softmaxCode) differentiate() {
	for row := range c.rows {
		c.Reduce(x86.VADDPS, c.Reg(row), c.x)
	}
	c.pass(frameAddend, func(row int) {
		c.Emit(x86.VMOVAPS, c.x, c.plane(gradientPlane, row))
		c.Emit(x86.VSUBPS, c.x, c.x, c.Reg(row))
		c.Emit(x86.VMULPS, c.x, c.x, c.plane(scorePlane, row))
		c.Emit(x86.VMULPS, c.x, c.x, c.Float(c.scale))
		c.Store(x86.At(regOut, row*c.out.row), c.x, c.out.dtype, c.Lanes(), c.t0, c.t1)
	})
}
