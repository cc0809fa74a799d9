package vec

import (
	"math"
	"math/bits"

	"github.com/sherd-ml/sherd/internal/ir"
)

// This file has the operations on int64 that take many opcodes each. They are rare, but the rest of their loop need not be.

func (g *Graph) long(n int64) halves { return halves{g.Word(uint32(n)), g.Word(uint32(n >> 32))} }

func (g *Graph) negatedWhere(condition int, x halves) halves {
	return g.choose64(condition, g.compute64(ir.Neg, x, x), x)
}

// largest64 takes two passes: for the greatest high half, and for the greatest low half beside one.
func (g *Graph) largest64(x halves) halves {
	high := g.reduce(ir.Max, ir.Int32, x.high)
	low := g.Choose(g.Do(EqualI32, x.high, high), g.Do(Xor, x.low, g.Word(signBit)), g.Word(signBit))
	return halves{g.Do(Xor, g.reduce(ir.Max, ir.Int32, low), g.Word(signBit)), high}
}

// sum64 cuts the low halves into pieces, and sums each in 32 bits. In a row so long that even the sums of bytes wrap around, a second
// sum in floats tells how often they did: it is below 2^48, and off by far less than 2^31.
func (g *Graph) sum64(x halves, cols int) halves {
	const shortest, longest = 8, 16
	room := 32 - bits.Len(uint(cols-1))
	width := min(max(room, shortest), longest)
	total := halves{g.Word(0), g.reduce(ir.Add, ir.Int32, x.high)}
	for from := 0; from < 32; from += width {
		piece := x.low
		if from > 0 {
			piece = g.shift(ShiftRight, piece, from)
		}
		piece = g.Do(And, piece, g.Word(1<<width-1))
		sum := halves{g.reduce(ir.Add, ir.Int32, piece), g.Word(0)}
		if width > room {
			rough := g.Do(MulF32, g.reduce(ir.Add, ir.Float32, g.Do(I32ToF32, piece)), g.Float(0x1p-32))
			rest := g.fma(g.Do(I32ToF32, g.shift(ShiftRight, sum.low, 1)), g.Float(-0x1p-31), g.Float(0.5))
			sum.high = g.Do(F32ToI32, g.Do(AddF32, rough, rest))
		}
		if from > 0 {
			sum = halves{g.shift(ShiftLeft, sum.low, from), g.Do(Or, g.shift(ShiftLeft, sum.high, from), g.shift(ShiftRight, sum.low, 32-from))}
		}
		total = g.compute64(ir.Add, total, sum)
	}
	return total
}

// wholePart truncates a float from zero up to 2^63, and gives zero for NaN. Every step is exact.
func (g *Graph) wholePart(x int) halves {
	high := g.Do(FloorF32, g.Do(MulF32, x, g.Float(0x1p-32)))
	low := g.fma(high, g.Float(-0x1p32), x)
	wrapped := g.Choose(g.Do(LessF32, low, g.Float(0x1p31)), low, g.Do(SubF32, low, g.Float(0x1p32)))
	return halves{g.Do(F32ToI32, wrapped), g.Do(F32ToI32, high)}
}

// integerOf is ir.ToInteger.
func (g *Graph) integerOf(x int) halves {
	size, negative := g.abs(x), g.Do(LessF32, x, g.Word(0))
	limit := g.choose64(negative, g.long(math.MinInt64), g.long(math.MaxInt64))
	return g.choose64(g.Do(LessEqualF32, g.Float(0x1p63), size), limit, g.negatedWhere(negative, g.wholePart(size)))
}

// roughly is an unsigned number as a float, after three roundings at most.
func (g *Graph) roughly(x halves) int {
	half := func(x int) int {
		return g.fma(g.Do(I32ToF32, g.shift(ShiftRight, x, 16)), g.Float(1<<16), g.Do(I32ToF32, g.Do(And, x, g.Word(math.MaxUint16))))
	}
	return g.fma(half(x.high), g.Float(1<<32), half(x.low))
}

// divide64 rounds towards zero, and gives zero for a divisor of zero. Each round takes away an estimate of the quotient
// that is never too great, and short by less than one and a part in 2^19. After four, the divisor fits once more at most.
func (g *Graph) divide64(x, y halves) halves {
	left, divisor := g.compute64(ir.Abs, x, x), g.compute64(ir.Abs, y, y) // without signs, these hold 2^63 too
	inverse, quotient := g.Do(DivF32, g.Float(1-0x1p-20), g.roughly(divisor)), g.long(0)
	for range 4 {
		estimate := g.wholePart(g.Do(MulF32, g.roughly(left), inverse))
		quotient, left = g.compute64(ir.Add, quotient, estimate), g.compute64(ir.Sub, left, g.compute64(ir.Mul, estimate, divisor))
	}
	signed := func(x halves) halves { return halves{x.low, g.Do(Xor, x.high, g.Word(signBit))} }
	quotient = g.choose64(g.less64(signed(left), signed(divisor)), quotient, g.compute64(ir.Add, quotient, g.long(1)))
	quotient = g.negatedWhere(g.shift(ShiftRightSigned, g.Do(Xor, x.high, y.high), 31), quotient)
	return g.choose64(g.compute64(ir.Equal, y, g.long(0)).low, g.long(0), quotient)
}

// power is ir.IntegerPower, in the low 32 or 64 bits. It squares only for the low half of those bits of the exponent.
// By then an even base has become zero, and an odd one 1+t where t*t wraps to zero, so that (1+t)^n is 1+n*t.
func (g *Graph) power(base, exponent halves, width int) halves {
	one, rest := g.long(1), halves{exponent.high, g.Word(0)}
	if width == 32 {
		rest.low = g.shift(ShiftRight, exponent.low, 16)
	}
	times := func(x, y halves) halves {
		if width == 32 {
			return halves{g.Do(MulI32, x.low, y.low), g.Word(0)}
		}
		return g.compute64(ir.Mul, x, y)
	}
	isClear := func(x int, bit int) int { return g.Do(EqualI32, g.Do(And, x, g.Word(1<<bit)), g.Word(0)) }
	result, square := one, base
	for bit := range width / 2 {
		result, square = times(result, g.choose64(isClear(exponent.low, bit), one, square)), times(square, square)
	}
	ofOdd := g.compute64(ir.Add, one, times(rest, g.compute64(ir.Sub, square, one)))
	ofEven := g.choose64(g.Do(EqualI32, rest.low, g.Word(0)), one, g.long(0))
	result = times(result, g.choose64(isClear(base.low, 0), ofEven, ofOdd))
	isUnit := g.compute64(ir.Equal, g.compute64(ir.Abs, base, base), one).low
	return g.choose64(g.Do(NotAnd, isUnit, g.shift(ShiftRightSigned, exponent.high, 31)), g.long(0), result)
}
