package x86

import "fmt"

// Operand is a Reg, Reg32, Vec, Tile, Mask, Masked, Mem, Imm or Label.
type Operand interface{ fmt.Stringer }

// Reg is a 64-bit general register.
type Reg uint8

// The general registers. Generated code leaves RSP, RBP and R14 alone.
const (
	RAX Reg = iota
	RCX
	RDX
	RBX
	RSP
	RBP
	RSI
	RDI
	R8
	R9
	R10
	R11
	R12
	R13
	R14
	R15
)

func (r Reg) String() string {
	if r >= R8 {
		return fmt.Sprintf("r%d", uint8(r))
	}
	return "r" + [...]string{"ax", "cx", "dx", "bx", "sp", "bp", "si", "di"}[r]
}

// Reg32 is the low half of a general register. Writing it clears the high half.
type Reg32 uint8

// D returns the register's low 32 bits.
func (r Reg) D() Reg32 { return Reg32(r) }

func (r Reg32) String() string {
	if Reg(r) >= R8 {
		return Reg(r).String() + "d"
	}
	return "e" + Reg(r).String()[1:]
}

// Vec is a vector register of 16, 32 or 64 bytes.
type Vec struct{ N, Bytes uint8 }

// XMM returns a 16-byte register.
func XMM(n int) Vec { return Vec{uint8(n), 16} }

// YMM returns a 32-byte register.
func YMM(n int) Vec { return Vec{uint8(n), 32} }

// ZMM returns a 64-byte register.
func ZMM(n int) Vec { return Vec{uint8(n), 64} }

// X returns the register's low 16 bytes.
func (v Vec) X() Vec { return Vec{v.N, 16} }

// Y returns the register's low 32 bytes.
func (v Vec) Y() Vec { return Vec{v.N, 32} }

// Half returns the register's low half, or its low 16 bytes if that is more.
func (v Vec) Half() Vec { return Vec{v.N, max(v.Bytes/2, 16)} }

func (v Vec) String() string { return fmt.Sprintf("%cmm%d", "xyz"[v.Bytes/32], v.N) }

// Tile is a register of the matrix unit.
type Tile uint8

// Tiles is the number of such registers.
const Tiles = 8

func (t Tile) String() string { return fmt.Sprintf("tmm%d", uint8(t)) }

// Mask is an AVX-512 mask register.
type Mask uint8

// The mask registers. K0 cannot mask an instruction.
const (
	K0 Mask = iota
	K1
	K2
	K3
	K4
	K5
	K6
	K7
)

func (k Mask) String() string { return fmt.Sprintf("k%d", uint8(k)) }

// Masked is a destination that is written only in the lanes of a mask.
type Masked struct {
	Dest Operand
	K    Mask
	Zero bool // clear the other lanes
}

// Merge keeps the lanes outside k.
func (v Vec) Merge(k Mask) Masked { return Masked{v, k, false} }

// Zero clears the lanes outside k.
func (v Vec) Zero(k Mask) Masked { return Masked{v, k, true} }

// Merge stores only the lanes in k.
func (m Mem) Merge(k Mask) Masked { return Masked{m, k, false} }

// Under clears the bits of a comparison's result that are outside by.
func (k Mask) Under(by Mask) Masked { return Masked{k, by, false} }

func (m Masked) String() string {
	if m.Zero {
		return fmt.Sprintf("%v{%v}{z}", m.Dest, m.K)
	}
	return fmt.Sprintf("%v{%v}", m.Dest, m.K)
}

// Mem is an address: Base + Index*Scale + Disp, or a place in the constant pool.
type Mem struct {
	Base       Reg
	Index      uint8 // a general register, or a vector register if IndexBytes is set
	IndexBytes uint8
	Scale      uint8 // zero without an index
	Pool       bool  // Disp is an offset in the constant pool
	Splat      bool  // one element fills every lane (AVX-512)
	Disp       int
}

// At returns the address base + disp.
func At(base Reg, disp int) Mem { return Mem{Base: base, Disp: disp} }

// Plus moves the address.
func (m Mem) Plus(bytes int) Mem {
	m.Disp += bytes
	return m
}

// Indexed adds index*scale to the address. The scale is 1, 2, 4 or 8.
func (m Mem) Indexed(index Reg, scale int) Mem {
	m.Index, m.Scale = uint8(index), uint8(scale)
	return m
}

// Gathered adds each lane of index, times scale, for a gather or a scatter.
func (m Mem) Gathered(index Vec, scale int) Mem {
	m.Index, m.IndexBytes, m.Scale = index.N, index.Bytes, uint8(scale)
	return m
}

// Broadcast makes one element fill every lane.
func (m Mem) Broadcast() Mem {
	m.Splat = true
	return m
}

func (m Mem) String() string {
	s := m.Base.String()
	switch {
	case m.Pool:
		s = "pool"
	case m.IndexBytes != 0:
		s += fmt.Sprintf("+%v*%d", Vec{m.Index, m.IndexBytes}, m.Scale)
	case m.Scale != 0:
		s += fmt.Sprintf("+%v*%d", Reg(m.Index), m.Scale)
	}
	if m.Disp != 0 {
		s += fmt.Sprintf("%+#x", m.Disp)
	}
	if m.Splat {
		return "BCST [" + s + "]"
	}
	return "[" + s + "]"
}

// Imm is an immediate.
type Imm int64

func (i Imm) String() string { return fmt.Sprintf("%#x", uint64(i)) }

// Predicates of VCMPPS. Only CmpNE, CmpNaN and the negated ones hold when an operand is NaN.
const (
	CmpEQ      Imm = 0
	CmpLT      Imm = 1
	CmpLE      Imm = 2
	CmpNaN     Imm = 3
	CmpNE      Imm = 4
	CmpNotLT   Imm = 5
	CmpNotLE   Imm = 6
	CmpOrdered Imm = 7
	CmpGE      Imm = 13
	CmpGT      Imm = 14
)

// Modes of VROUNDPS and VRNDSCALEPS.
const (
	RoundNearest Imm = 8
	RoundDown    Imm = 9
	RoundUp      Imm = 10
	RoundToZero  Imm = 11
)

// Label is a place in the code.
type Label int

func (l Label) String() string { return fmt.Sprintf("L%d", int(l)) }
