package kernels

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
)

const (
	wordBytes, lineBytes                 = routine.WordBytes, routine.LineBytes
	squareSide, squareDepth, squareBytes = routine.SquareSide, routine.SquareDepth, routine.SquareBytes
)

var (
	frameA       = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.A)))
	frameB       = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.B)))
	frameC       = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.C)))
	frameAddend  = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Addend)))
	frameDepth   = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Depth)))
	frameDown    = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Down)))
	frameAcross  = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Across)))
	frameStaging = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Staging)))
	frameFrom    = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.From)))
	frameLeeway  = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Leeway)))
	frameTo      = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.To)))

	frameRowA      = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.RowA)))
	frameRowB      = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.RowB)))
	frameRowC      = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.RowC)))
	frameRowAddend = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.RowAddend)))
	frameList      = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.List)))
	frameRowsLeft  = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.RowsLeft)))
	frameTilesLeft = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.TilesLeft)))

	frameFetchBase    = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Fetch)+unsafe.Offsetof(routine.Fetch{}.Base)))
	frameFetchOffsets = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Fetch)+unsafe.Offsetof(routine.Fetch{}.Offsets)))
	frameFetchLines   = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.Fetch)+unsafe.Offsetof(routine.Fetch{}.Lines)))
	frameFetchRate    = x86.At(x86.RDI, int(unsafe.Offsetof(routine.Frame{}.FetchRate)))
)

// Machine is what routines are written for. The bfloat16 instructions go through its functions, so that tests can
// imitate them on processors that lack them.
type Machine struct {
	ISA x86.ISA
	// Crosses is that of routine.Target.
	Crosses bool
	// DotPairs emits sum += x·y on pairs of bfloat16. It is nil if operands are to be widened instead.
	DotPairs func(v x86.Vector, sum, x, y x86.Vec)
	// AMX emits an instruction of the matrix unit, and may change R15. It is nil if there is no unit.
	AMX             func(v x86.Vector, op x86.Op, args ...x86.Operand)
	AMXStagingBytes int
}

// DotPairs is the real Machine.DotPairs.
func DotPairs(v x86.Vector, sum, x, y x86.Vec) { v.Emit(x86.VDPBF16PS, sum, x, y) }

// Target describes the machine to package dense.
func (m Machine) Target() *routine.Target {
	v := x86.Vector{Level: m.ISA}
	target := &routine.Target{
		Lanes: v.Lanes(), Registers: v.Registers(), TileCols: 16, TilesCopy: !v.Wide(),
		Crosses: m.Crosses, Pairs: m.DotPairs != nil, AMXStagingBytes: m.AMXStagingBytes,
		NewCode: func() routine.Code { return &routines{x86.NewVector(m.ISA), m} },
	}
	if v.Wide() {
		target.TileCols, target.TallTiles, target.Narrower = 64, true, AVX2.Dense()
	}
	return target
}

// routines implements routine.Code.
type routines struct {
	x86.Vector
	machine Machine
}

func (r *routines) Add(spec routine.Spec) int {
	r.Align(lineBytes)
	offset := r.Offset(r.Here())
	switch s := spec.(type) {
	case *routine.Tile:
		if s.Crossed {
			generateCrossed(s, r.Vector)
		} else {
			(&tileCode{s, r.machine}).generate(r.Vector)
		}
	case *routine.Balance:
		generateBalance(s, r.Vector)
	case *routine.Pack:
		(&packCode{s}).generate(r.Vector)
	case *routine.Softmax:
		generateSoftmax(s, r.Vector)
	default:
		r.Fail("no routine is a %T", s)
	}
	return offset
}

// loop emits a loop that runs as many times as the counter says, which must be at least once.
func loop(v x86.Vector, counter x86.Operand, body func()) {
	top := v.Here()
	body()
	v.Emit(x86.DEC, counter)
	v.Emit(x86.JNE, top)
}

// loopBy emits a loop that runs while the register is at least n, and takes n from it each time.
func loopBy(v x86.Vector, left x86.Reg, n int, body func()) {
	done := v.NewLabel()
	v.Emit(x86.SUB, left, x86.Imm(n))
	v.Emit(x86.JL, done)
	top := v.Here()
	body()
	v.Emit(x86.SUB, left, x86.Imm(n))
	v.Emit(x86.JGE, top)
	v.Bind(done)
	v.Emit(x86.ADD, left, x86.Imm(n))
}

// skipIf emits code that runs unless a conditional jump is taken.
func skipIf(v x86.Vector, jump x86.Op, body func()) {
	skip := v.NewLabel()
	v.Emit(jump, skip)
	body()
	v.Bind(skip)
}

// ifAny emits code that runs unless the register is zero.
func ifAny(v x86.Vector, r x86.Reg, body func()) {
	v.Emit(x86.TEST, r, r)
	skipIf(v, x86.JE, body)
}

func ceilDiv(n, by int) int { return (n + by - 1) / by }
