package x86

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Vector writes code on vectors of 32-bit lanes, as wide as the assembler's ISA allows. Most arithmetic is spelt the
// same at both widths and goes straight to Emit; Vector covers the rest. On AVX-512 it uses K7 as scratch.
// Temporaries must differ from each other and from the other operands.
type Vector struct {
	*Assembler
	// Level is the ISA to write for. It may be below the assembler's, to use narrower vectors.
	Level ISA
}

// NewVector returns a Vector on a new assembler that refuses instructions beyond isa.
func NewVector(isa ISA) Vector { return Vector{&Assembler{ISA: isa}, isa} }

// Wide reports whether vectors have 64 bytes, and masks their own registers.
func (v Vector) Wide() bool { return v.Level >= AVX512 }

// Lanes is the number of lanes in a vector.
func (v Vector) Lanes() int { return v.Level.Lanes() }

// Registers is the number of vector registers.
func (v Vector) Registers() int { return 2 * v.Lanes() }

// Reg returns a vector register.
func (v Vector) Reg(n int) Vec { return Vec{uint8(n), uint8(4 * v.Lanes())} }

// Bits returns a constant with the same bits in every lane, for the last source of an arithmetic instruction.
func (v Vector) Bits(bits uint32) Mem {
	if v.Wide() {
		return v.Words(bits).Broadcast()
	}
	return v.Words(slices.Repeat([]uint32{bits}, v.Lanes())...)
}

// Float is Bits for a float32.
func (v Vector) Float(f float32) Mem { return v.Bits(math.Float32bits(f)) }

// Iota returns the constant 0, step, 2*step and so on.
func (v Vector) Iota(step int) Mem {
	words := make([]uint32, v.Lanes())
	for i := range words {
		words[i] = uint32(i * step)
	}
	return v.Words(words...)
}

// Clear sets every lane to zero.
func (v Vector) Clear(dst Vec) { v.Emit(VPXOR, dst.X(), dst.X(), dst.X()) }

// Splat fills dst with 32 bits from memory, a Reg32 or the first lane of a Vec.
func (v Vector) Splat(dst Vec, src Operand) {
	switch src := src.(type) {
	case Mem:
		src.Splat = false
		v.Emit(VBROADCASTSS, dst, src)
	case Vec:
		v.Emit(VBROADCASTSS, dst, src.X())
	default:
		v.Emit(VMOVD, dst.X(), src)
		v.Emit(VBROADCASTSS, dst, dst.X())
	}
}

// Cond holds a truth for each lane: in K on AVX-512, and in V, as all ones or zero, on AVX2.
type Cond struct {
	K Mask
	V Vec
}

func (v Vector) holder(c Cond) Operand {
	if v.Wide() {
		return c.K
	}
	return c.V
}

// Compare compares floats by a predicate such as CmpLT.
func (v Vector) Compare(c Cond, x Vec, y Operand, predicate Imm) {
	v.Emit(VCMPPS, v.holder(c), x, y, predicate)
}

// Greater sets c where the int32 x exceeds y.
func (v Vector) Greater(c Cond, x Vec, y Operand) { v.Emit(VPCMPGTD, v.holder(c), x, y) }

// Select takes yes where c holds, and no elsewhere.
func (v Vector) Select(dst Vec, c Cond, yes Operand, no Vec) {
	if v.Wide() {
		v.Emit(VBLENDMPS, dst.Merge(c.K), no, yes)
		return
	}
	v.Emit(VBLENDVPS, dst, no, yes, c.V)
}

// Keep takes x where c holds, and zero elsewhere.
func (v Vector) Keep(dst Vec, c Cond, x Vec) {
	if v.Wide() {
		v.Emit(VMOVAPS, dst.Zero(c.K), x)
		return
	}
	v.Emit(VANDPS, dst, x, c.V)
}

// First sets c in the first n lanes.
func (v Vector) First(c Cond, n int) {
	if v.Wide() {
		v.Emit(KMOVW, c.K, v.Words(1<<n-1))
		return
	}
	words := make([]uint32, v.Lanes())
	for i := range n {
		words[i] = math.MaxUint32
	}
	v.Emit(VMOVUPS, c.V, v.Words(words...))
}

// Reduce combines the lanes of x by an instruction such as VADDPS, and leaves the result in every lane.
func (v Vector) Reduce(op Op, x, tmp Vec) {
	const swapHalves, swapNeighbours = 0x4e, 0xb1
	v.ReduceQuads(op, x, tmp)
	for _, order := range []Imm{swapHalves, swapNeighbours} {
		v.Emit(VSHUFPS, tmp, x, x, order)
		v.Emit(op, x, x, tmp)
	}
}

// ReduceQuads leaves the combination of x's runs of four lanes in each of them.
func (v Vector) ReduceQuads(op Op, x, tmp Vec) {
	const swapHalves, swapNeighbours = 0x4e, 0xb1
	if v.Wide() {
		v.Emit(VSHUFF32X4, tmp, x, x, Imm(swapHalves))
		v.Emit(op, x, x, tmp)
		v.Emit(VSHUFF32X4, tmp, x, x, Imm(swapNeighbours))
	} else {
		v.Emit(VPERM2F128, tmp, x, x, Imm(1))
	}
	v.Emit(op, x, x, tmp)
}

// Transpose8 transposes eight 32-byte registers below number 16 into eight others, and overwrites the first eight.
func (v Vector) Transpose8(dst, src [8]Vec) {
	v.transposeQuads(dst[:], src[:])
	for i := range 4 {
		v.Emit(VINSERTF128, dst[i], src[i], src[i+4].X(), Imm(1))
		v.Emit(VPERM2F128, dst[i+4], src[i], src[i+4], Imm(0x31))
	}
}

// Transpose transposes the square in the first Lanes registers, and overwrites all the others.
// It returns the columns, and a register that is not one of them.
func (v Vector) Transpose() (columns []Vec, spare Vec) {
	lanes := v.Lanes()
	src, dst := make([]Vec, lanes), make([]Vec, lanes)
	for i := range lanes {
		src[i], dst[i] = v.Reg(i), v.Reg(lanes+i)
	}
	if !v.Wide() {
		v.Transpose8([8]Vec(dst), [8]Vec(src))
		return dst, src[0]
	}
	v.transposeQuads(dst, src)
	const evenQuads, oddQuads = 0x88, 0xdd
	for _, distance := range []int{4, 8} {
		for i := range lanes {
			if i&distance == 0 {
				v.Emit(VSHUFF32X4, dst[i], src[i], src[i+distance], Imm(evenQuads))
				v.Emit(VSHUFF32X4, dst[i+distance], src[i], src[i+distance], Imm(oddQuads))
			}
		}
		src, dst = dst, src
	}
	return src, dst[0]
}

// transposeQuads transposes each square of four registers by four lanes in place.
func (v Vector) transposeQuads(tmp, x []Vec) {
	for i := 0; i < len(x); i += 2 {
		v.Emit(VUNPCKLPS, tmp[i], x[i], x[i+1])
		v.Emit(VUNPCKHPS, tmp[i+1], x[i], x[i+1])
	}
	for i := 0; i < len(x); i += 4 {
		for j := range 2 {
			v.Emit(VUNPCKLPD, x[i+2*j], tmp[i+j], tmp[i+j+2])
			v.Emit(VUNPCKHPD, x[i+2*j+1], tmp[i+j], tmp[i+j+2])
		}
	}
}

// Hash replaces x with ir.HashBits(x, key).
func (v Vector) Hash(x Vec, key Operand, tmp Vec) {
	fold := func(shift Imm) {
		v.Emit(VPSRLD, tmp, x, shift)
		v.Emit(VPXOR, x, x, tmp)
	}
	v.Emit(VPXOR, x, x, key)
	fold(16)
	v.Emit(VPMULLD, x, x, v.Bits(ir.HashFactor1))
	fold(15)
	v.Emit(VPMULLD, x, x, v.Bits(ir.HashFactor2))
	fold(15)
}

// Exp2Negative replaces x, which is not positive, with 2 to its power, within 2e-7 of the result. It keeps NaN, and
// gives exactly 1 for zero. Below -110 it gives zero, so that a softmax makes no subnormal numbers, which are slow.
func (v Vector) Exp2Negative(x Vec, c Cond, t0, t1 Vec) {
	v.Compare(c, x, v.Float(-110), CmpNotLT)
	if v.Wide() {
		v.Emit(VREDUCEPS, t0, x, RoundDown)
	} else {
		v.Emit(VROUNDPS, t1, x, RoundDown)
		v.Emit(VSUBPS, t0, x, t1)
		v.Emit(VCVTPS2DQ, x, t1)
		v.Emit(VPSLLD, x, x, Imm(23))
	}
	v.Splat(t1, v.Float(0.00186713057))
	for _, coefficient := range []float32{0.00901702925, 0.0557999139, 0.24016445, 0.693151312, 1} {
		v.Emit(VFMADD213PS, t1, t0, v.Float(coefficient))
	}
	if v.Wide() {
		v.Emit(VSCALEFPS, x.Zero(c.K), t1, x)
		return
	}
	v.Emit(VPADDD, x, x, t1) // the result is a normal number, and NaN adds no exponent
	v.Keep(x, c, x)
}
