// Package dense runs matrix products and attention on the CPU, by generated code or by portable Go.
//
// Both are built from a few routines, each specialised to its strides and types: tiles (tile.go) multiply, packers
// (pack.go) lay operands out for them, and softmax.go turns scores into probabilities. Each has a generator and a Go
// form, so the blocking and the sharing of work are the same on every processor. While a tile multiplies, it also
// fetches what will be packed next (fetch.go).
package dense

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Kernel is a prepared step. Its results do not depend on the size of the team.
type Kernel interface {
	// Run computes the step on its arguments. Runs on different teams may overlap.
	Run(team *pool.Team, args []device.Ptr, workspace device.Ptr)
	// Close frees the generated code. No run may be in flight.
	Close() error
}

// Workspace is the memory that a step needs in the arena, in bytes, on any processor and team.
func Workspace(k plan.Kernel) int64 {
	if a, ok := k.(*plan.Attention); ok && a.Backward && gradientParts(a) > 1 {
		return int64(a.Batch*a.KVHeads*gradientParts(a)) * int64(2*sumBytes(a))
	}
	if p, ok := k.(*plan.MatMul); ok && isNarrow(p) {
		return int64(p.Batch) * int64(p.M) * int64(p.N) * wordBytes
	}
	return 0
}

const (
	wordBytes = 4 // a word is a float32, or a pair of bfloat16 that are neighbours in depth
	lineBytes = 64
	// maxStride keeps every displacement in generated code within 32 bits. Past it the Go routines run.
	maxStride = 1 << 24
	// taskWork is the fewest multiply-adds that are worth handing to another thread.
	taskWork = 1 << 18
)

// frame holds a routine's arguments. Each kind of routine says which it uses.
type frame struct {
	a, b, c, addend     uintptr
	depth, down, across int
	fetch               fetch
	fetchRate           int     // lines for each round of a tile's loop, with fetchShift bits of fraction
	staging             uintptr // scratch memory through which the matrix unit's sums reach the vector registers
	// A tile routine's variables.
	rowA, rowB, rowC, rowAddend uintptr
	rowsLeft, tilesLeft         int
}

var (
	frameA       = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.a)))
	frameB       = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.b)))
	frameC       = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.c)))
	frameAddend  = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.addend)))
	frameDepth   = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.depth)))
	frameDown    = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.down)))
	frameAcross  = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.across)))
	frameStaging = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.staging)))

	frameRowA      = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.rowA)))
	frameRowB      = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.rowB)))
	frameRowC      = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.rowC)))
	frameRowAddend = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.rowAddend)))
	frameRowsLeft  = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.rowsLeft)))
	frameTilesLeft = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.tilesLeft)))

	frameFetchBase    = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.fetch)+unsafe.Offsetof(fetch{}.base)))
	frameFetchOffsets = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.fetch)+unsafe.Offsetof(fetch{}.offsets)))
	frameFetchRate    = x86.At(x86.RDI, int(unsafe.Offsetof(frame{}.fetchRate)))
)

// routine is generated code, or Go code that does the same.
type routine struct {
	code x86.Func
	slow func(frame)
}

// call runs the routine, which leaves the frame as it was.
func (r *routine) call(f *frame) {
	if r.slow != nil {
		r.slow(*f)
		return
	}
	r.code.Call(unsafe.Pointer(f))
}

// spec describes a routine.
type spec interface {
	generate(v x86.Vector)
	run(f frame)
}

// machine says what code to make, and how to run it.
type machine struct {
	isa     x86.ISA
	l2Bytes int
	// dotPairs emits sum += x·y on pairs of bfloat16. It is nil if operands are to be widened instead.
	dotPairs func(v x86.Vector, sum, x, y x86.Vec)
	unit     *matrixUnit // nil without AMX
}

func hostMachine(isa x86.ISA) machine {
	m := machine{isa: isa, l2Bytes: x86.L2Bytes()}
	if isa >= x86.AVX512BF16 && x86.FastDotPairs() {
		m.dotPairs = emitDotPairs
	}
	if isa >= x86.AMX {
		m.unit = &matrixUnit{emit: x86.Vector.Emit, stagingBytes: 4 * squareBytes}
	}
	return m
}

func emitDotPairs(v x86.Vector, sum, x, y x86.Vec) { v.Emit(x86.VDPBF16PS, sum, x, y) }

// builder gathers one kernel's routines into one piece of code.
type builder struct {
	machine
	vector    x86.Vector
	generated []*routine
}

func newBuilder(m machine, largestStride int) *builder {
	if largestStride > maxStride {
		m = machine{isa: x86.Portable, l2Bytes: m.l2Bytes}
	}
	return &builder{machine: m, vector: x86.NewVector(m.isa)}
}

func (b *builder) add(s spec) *routine {
	if b.isa == x86.Portable {
		return &routine{slow: s.run}
	}
	b.vector.Align(lineBytes)
	r := &routine{code: x86.Func(b.vector.Offset(b.vector.Here()))}
	s.generate(b.vector)
	b.generated = append(b.generated, r)
	return r
}

// load makes the routines ready to call.
func (b *builder) load(code *x86.Arena, name string) error {
	if len(b.generated) == 0 {
		return nil
	}
	base, err := code.Load(name, b.vector.Assembler)
	for _, r := range b.generated {
		r.code += base
	}
	return err
}

// tileCols is the width of a full tile: with tileRows, it takes three quarters of the vector registers.
func (b *builder) tileCols() int {
	if b.isa >= x86.AVX512 {
		return maxTileCols
	}
	return 16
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

// ifAny emits code that runs unless the register is zero.
func ifAny(v x86.Vector, r x86.Reg, body func()) {
	skip := v.NewLabel()
	v.Emit(x86.TEST, r, r)
	v.Emit(x86.JE, skip)
	body()
	v.Bind(skip)
}

// space hands out offsets in a worker's scratch memory.
type space int

func (s *space) take(bytes int) int {
	offset := int(*s)
	*s += space(alignUp(bytes, lineBytes))
	return offset
}

func ceilDiv(n, by int) int { return (n + by - 1) / by }
func alignUp(n, to int) int { return ceilDiv(n, to) * to }

// oddLines pads a stride to an odd number of cache lines, so that rows fall in different sets.
func oddLines(bytes int) int { return (ceilDiv(bytes, lineBytes) | 1) * lineBytes }

func at(base uintptr, bytes int) uintptr { return base + uintptr(bytes) }

func view[T any](address uintptr, n int) []T { return unsafe.Slice((*T)(unsafe.Pointer(address)), n) }

func read(address uintptr, dtype ir.DType) float32 {
	if dtype == ir.BFloat16 {
		return ir.FromBFloat16(*(*uint16)(unsafe.Pointer(address)))
	}
	return *(*float32)(unsafe.Pointer(address))
}

func write(address uintptr, dtype ir.DType, x float32) {
	if dtype == ir.BFloat16 {
		*(*uint16)(unsafe.Pointer(address)) = ir.ToBFloat16(x)
		return
	}
	*(*float32)(unsafe.Pointer(address)) = x
}
