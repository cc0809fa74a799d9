package arm64

// Op is an instruction on vector registers. Unless its name says otherwise, it works on four lanes of 32 bits.
type Op struct {
	bits uint32
	// text is how it is written, with D, N and M for the registers' numbers and I for a lane or a shift.
	text string
}

// ops lists the instructions, for the test against a disassembler.
var ops []Op

func op(bits uint32, text string) Op {
	ops = append(ops, Op{bits, text})
	return Op{bits, text}
}

func words(bits uint32, name string) Op   { return op(bits, name+" vD.4s, vN.4s, vM.4s") }
func doubles(bits uint32, name string) Op { return op(bits, name+" vD.2d, vN.2d, vM.2d") }
func logic(bits uint32, name string) Op   { return op(bits, name+" vD.16b, vN.16b, vM.16b") }

// For Assembler.Do, with two sources.
var (
	FADD, FADD2D = words(0x4e20d400, "fadd"), doubles(0x4e60d400, "fadd")
	FSUB, FSUB2D = words(0x4ea0d400, "fsub"), doubles(0x4ee0d400, "fsub")
	FMUL, FMUL2D = words(0x6e20dc00, "fmul"), doubles(0x6e60dc00, "fmul")
	FDIV, FDIV2D = words(0x6e20fc00, "fdiv"), doubles(0x6e60fc00, "fdiv")
	FMAX, FMIN   = words(0x4e20f400, "fmax"), words(0x4ea0f400, "fmin")
	FMLA, FMLS   = words(0x4e20cc00, "fmla"), words(0x4ea0cc00, "fmls")
	FCMEQ        = words(0x4e20e400, "fcmeq")
	FCMGE, FCMGT = words(0x6e20e400, "fcmge"), words(0x6ea0e400, "fcmgt")

	ADD, SUB, MUL    = words(0x4ea08400, "add"), words(0x6ea08400, "sub"), words(0x4ea09c00, "mul")
	SMIN, SMAX       = words(0x4ea06c00, "smin"), words(0x4ea06400, "smax")
	CMEQ, CMGT, CMHI = words(0x6ea08c00, "cmeq"), words(0x4ea03400, "cmgt"), words(0x6ea03400, "cmhi")

	AND, BIC      = logic(0x4e201c00, "and"), logic(0x4e601c00, "bic")
	ORR, EOR      = logic(0x4ea01c00, "orr"), logic(0x6e201c00, "eor")
	BSL, BIT, BIF = logic(0x6e601c00, "bsl"), logic(0x6ea01c00, "bit"), logic(0x6ee01c00, "bif")

	UZP1       = words(0x4e801800, "uzp1")
	ZIP1, ZIP2 = words(0x4e803800, "zip1"), words(0x4e807800, "zip2")
	ZIP1D      = doubles(0x4ec03800, "zip1")
	ZIP2D      = doubles(0x4ec07800, "zip2")
	ZIP1H      = op(0x4e403800, "zip1 vD.8h, vN.8h, vM.8h")
	EXT8       = op(0x6e004000, "ext vD.16b, vN.16b, vM.16b, #8")
	ADDHN      = op(0x0e604000, "addhn vD.4h, vN.4s, vM.4s")
	BFMMLA     = op(0x6e40ec00, "bfmmla vD.4s, vN.8h, vM.8h")
)

// For Assembler.Unary.
var (
	FSQRT    = op(0x6ea1f800, "fsqrt vD.4s, vN.4s")
	FABS     = op(0x4ea0f800, "fabs vD.4s, vN.4s")
	FRINTM   = op(0x4e219800, "frintm vD.4s, vN.4s")
	FRINTN2D = op(0x4e618800, "frintn vD.2d, vN.2d")
	ABS      = op(0x4ea0b800, "abs vD.4s, vN.4s")
	SCVTF    = op(0x4e21d800, "scvtf vD.4s, vN.4s")
	SCVTF2D  = op(0x4e61d800, "scvtf vD.2d, vN.2d")
	FCVTZS   = op(0x4ea1b800, "fcvtzs vD.4s, vN.4s")
	FCVTZS2D = op(0x4ee1b800, "fcvtzs vD.2d, vN.2d")
	FCVTMS   = op(0x4e21b800, "fcvtms vD.4s, vN.4s")
	FCVTL    = op(0x0e617800, "fcvtl vD.2d, vN.2s")
	FCVTL2   = op(0x4e617800, "fcvtl2 vD.2d, vN.4s")
	FCVTN    = op(0x0e616800, "fcvtn vD.2s, vN.2d")
	FCVTN2   = op(0x4e616800, "fcvtn2 vD.4s, vN.2d")
	BFCVTN   = op(0x0ea16800, "bfcvtn vD.4h, vN.4s")
	SXTL     = op(0x0f20a400, "sshll vD.2d, vN.2s, #0")
	SXTL2    = op(0x4f20a400, "sshll2 vD.2d, vN.4s, #0")
	UXTLH    = op(0x2f10a400, "ushll vD.4s, vN.4h, #0")
	UXTLB    = op(0x2f08a400, "ushll vD.8h, vN.8b, #0")
	SHLL16   = op(0x2e613800, "shll vD.4s, vN.4h, #16")
	XTNH     = op(0x0e612800, "xtn vD.4h, vN.4s")
	XTNB     = op(0x0e212800, "xtn vD.8b, vN.8h")
	SHRN16   = op(0x0f108400, "shrn vD.4h, vN.4s, #16")
	REV64    = op(0x4ea00800, "rev64 vD.4s, vN.4s")
	DUP0     = op(0x4e040400, "dup vD.4s, vN.s[0]")
)

// For Assembler.Shift.
var (
	SHL  = op(0x4f205400, "shl vD.4s, vN.4s, #I")
	USHR = op(0x6f000400, "ushr vD.4s, vN.4s, #I")
	SSHR = op(0x4f000400, "sshr vD.4s, vN.4s, #I")
	USRA = op(0x6f001400, "usra vD.4s, vN.4s, #I")
)

// For Assembler.ByLane.
var (
	FMLALane  = op(0x4f801000, "fmla vD.4s, vN.4s, vM.s[I]")
	BFDOTLane = op(0x4f40f000, "bfdot vD.4s, vN.8h, vM.2h[I]")
)

// Do emits an instruction with two sources.
func (a *Assembler) Do(op Op, d, n, m V) { a.emit(op.bits, int(d), int(n), int(m)) }

// Unary emits an instruction with one source.
func (a *Assembler) Unary(op Op, d, n V) { a.Do(op, d, n, 0) }

// Shift emits a shift by 1 to 31 bits.
func (a *Assembler) Shift(op Op, d, n V, by int) {
	if by < 1 || by > 31 {
		a.Fail("no shift is by %d bits", by)
	}
	if op != SHL {
		by = 64 - by
	}
	a.emit(op.bits|uint32(by)<<16, int(d), int(n), 0)
}

// ByLane emits an instruction whose second source is one lane.
func (a *Assembler) ByLane(op Op, d, n, m V, lane int) {
	a.emit(op.bits|uint32(lane&1<<21|lane>>1<<11), int(d), int(n), int(m))
}

// Copy emits a move, unless the registers are the same.
func (a *Assembler) Copy(d, n V) {
	if d != n {
		a.Do(ORR, d, n, n)
	}
}

// Clear sets every lane to zero.
func (a *Assembler) Clear(d V) { a.emit(0x6f00e400, int(d), 0, 0) }

// Spread fills every lane with the low half of a general register.
func (a *Assembler) Spread(d V, n X) { a.emit(0x4e040c00, int(d), int(n), 0) }

// CopyLane copies one lane to the same lane of d, and keeps the others.
func (a *Assembler) CopyLane(d, n V, lane int) {
	a.emit(0x6e040400|uint32(lane<<19|lane<<13), int(d), int(n), 0)
}

// SignedLane copies one lane to a general register, and extends its sign.
func (a *Assembler) SignedLane(d X, n V, lane int) {
	a.emit(0x4e042c00|uint32(lane<<19), a.changed(d), int(n), 0)
}
