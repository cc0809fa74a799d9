package vec

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
)

// minifloat is float16, which overflows to infinity, or FP8, which saturates. Its conversions take only common opcodes, so that
// every target has them.
type minifloat struct {
	ir.Minifloat
	bits int
}

var half = minifloat{ir.Minifloat{Fraction: 10, Bias: 15, Greatest: 65504}, 16}

const exponentBits = 0x7f800000

func (f minifloat) saturates() bool { return f.bits == 8 }

func (f minifloat) sign() uint32 { return 1 << (f.bits - 1) }

// dropped counts the bits of a float32's fraction that f lacks.
func (f minifloat) dropped() int { return 23 - f.Fraction }

// gap lies between the two biases, in a float32's exponent.
func (f minifloat) gap() uint32 { return uint32(127-f.Bias) << 23 }

// greatest is the code of Greatest, and nan that which a store gives NaN.
func (f minifloat) greatest() uint32 { return (math.Float32bits(f.Greatest) - f.gap()) >> f.dropped() }

func (f minifloat) nan() uint32 {
	if f.saturates() {
		return f.sign() - 1
	}
	return 0x7e00
}

func powerOfTwo(exponent int) float32 { return float32(math.Ldexp(1, exponent)) }

func (f minifloat) load(g *Graph, load Operation, index ...int) int {
	code := g.Add(load, index...)
	size := g.Do(And, code, g.Word(f.sign()-1))
	x := g.Do(AddI32, g.shift(ShiftLeft, size, f.dropped()), g.Word(f.gap()))
	x = g.Choose(g.Do(GreaterI32, size, g.Word(f.greatest())), g.Do(Or, x, g.Word(exponentBits)), x)
	subnormal := g.Do(MulF32, g.Do(I32ToF32, size), g.Float(powerOfTwo(1-f.Bias-f.Fraction)))
	x = g.Choose(g.Do(GreaterI32, size, g.Word(1<<f.Fraction-1)), x, subnormal)
	return g.Do(Or, x, g.shift(ShiftLeft, g.Do(Xor, code, size), 32-f.bits))
}

// align adds to the size of x the power of two whose last place is that of f near x. The addition rounds.
func (f minifloat) align(g *Graph, x int) (sum, power int) {
	exponent := g.Do(MaxI32, g.Do(And, x, g.Word(exponentBits)), g.Float(powerOfTwo(1-f.Bias)))
	exponent = g.Do(MinI32, exponent, g.Word(math.Float32bits(f.Greatest)&exponentBits))
	power = g.Do(AddI32, exponent, g.Word(uint32(f.dropped())<<23))
	return g.Do(AddF32, g.Do(And, x, g.Word(signBit-1)), power), power
}

func (f minifloat) store(g *Graph, store Operation, x int) int {
	sum, power := f.align(g, x)
	// The count of last places includes the leading one, which adds to the exponent, as does a carry.
	places := g.Do(SubI32, sum, power)
	exponent := g.shift(ShiftRight, g.Do(SubI32, power, g.Float(powerOfTwo(1-f.Bias+f.dropped()))), f.dropped())
	last := f.greatest()
	if !f.saturates() {
		last++
	}
	code := g.Choose(g.Do(UnorderedF32, x, x), g.Word(f.nan()), g.Do(MinI32, g.Do(AddI32, exponent, places), g.Word(last)))
	return g.Add(store, g.Do(Or, code, g.Do(And, g.shift(ShiftRight, x, 32-f.bits), g.Word(f.sign()))))
}

func (f minifloat) round(g *Graph, x int) int {
	sum, power := f.align(g, x)
	size, beyond := g.Do(SubF32, sum, power), g.Word(exponentBits)
	if f.saturates() {
		beyond = g.Float(f.Greatest)
	}
	size = g.Choose(g.Do(LessF32, g.Float(f.Greatest), size), beyond, size)
	return g.Do(Or, size, g.Do(And, x, g.Word(signBit)))
}

func (f minifloat) readFP8(lanes, from, step uintptr, n int) {
	values := view[float32](lanes, n)
	for i := range values {
		values[i] = f.FromFP8(*place[uint8](from + uintptr(i)*step))
	}
}

func (f minifloat) writeFP8(to, step, lanes uintptr, n int) {
	for i, x := range view[float32](lanes, n) {
		*place[uint8](to + uintptr(i)*step) = f.ToFP8(x)
	}
}

func (f minifloat) roundFP8(to, from []float32) {
	for i, x := range from {
		to[i] = f.FromFP8(f.ToFP8(x))
	}
}

func readFloat16(lanes, from, step uintptr, n int) {
	values := view[float32](lanes, n)
	for i := range values {
		values[i] = ir.FromFloat16(*place[uint16](from + uintptr(i)*step))
	}
}

func writeFloat16(to, step, lanes uintptr, n int) {
	for i, x := range view[float32](lanes, n) {
		*place[uint16](to + uintptr(i)*step) = ir.ToFloat16(x)
	}
}

func roundFloat16(to, from []float32) {
	for i, x := range from {
		to[i] = ir.FromFloat16(ir.ToFloat16(x))
	}
}
