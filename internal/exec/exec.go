// Package exec compiles graphs for a device and runs their plans on buffers, within a budget of memory. It knows nothing
// of tensors or traces, and reaches Go code through a callback. Its functions fail as package fault says.
package exec

import (
	"bytes"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Executor runs the plans of one session. Any goroutine may use it.
type Executor struct {
	Device *device.Gate
	Memory *memory.Pool
	IsFake bool         // the device has no storage
	Verify bool         // check the graph after every pass of every compile
	Log    func(string) // may be nil
	// ForceHeadStarts has a CPU take head starts and hand over early results as a GPU does, whatever the plan's size and timing, for tests.
	ForceHeadStarts atomic.Bool
	// FillUnused has every arena and every new output start as NaN, for tests.
	FillUnused atomic.Bool
	// LeastBudget, if not nil, has every graph take its smallest plan, and rises to the budget that the runs would then need. It
	// serves a fake session that does not offload, on one goroutine.
	LeastBudget *int64

	ops      opCache
	observer atomic.Pointer[observer]

	mu          sync.Mutex
	collectives [1 << 8]int // by op
}

// Buffer is a tensor in memory. Its type and layout are those of a graph.
type Buffer struct {
	Type    *ir.Type
	Layout  *ir.Layout // nil if it is dense from the start of its storage
	Storage *memory.Storage
}

// Placed is the layout that a buffer of a type has under some strides and an offset.
func Placed(t *ir.Type, l ir.Layout) *ir.Layout {
	l.Shape = t.Shape.Fixed()
	if l.Offset == 0 && l.IsDense() && !t.IsTurned() {
		return nil
	}
	return new(l)
}

// release drops the buffers that still have their storage.
func (x *Executor) release(buffers []Buffer) {
	for i := range buffers {
		if b := &buffers[i]; b.Storage != nil {
			x.Memory.Release(b.Storage)
			b.Storage = nil
		}
	}
}

// Runner runs a graph: as a plan, op by op, or both to compare them.
type Runner interface{ Run(*Call) }

// Host runs the Go code of a graph.
type Host interface {
	// RunHost gets copies of the live elements of the operands of an ir.HostCall, and returns the data of its result, if it has one.
	RunHost(n *ir.Node, operands [][]byte) []byte
}

// Group is what ir.Ranks.Comm must be in a graph that is loaded.
type Group interface {
	Transport() device.Comm
	// Fail ends the job, since this rank cannot finish the collectives that it has announced.
	Fail(cause error)
}

// Collectives counts those of one kind that have run since ResetCounts.
func (x *Executor) Collectives(op ir.Op) int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.collectives[op]
}

// ResetCounts zeroes the counts of collectives.
func (x *Executor) ResetCounts() {
	x.mu.Lock()
	defer x.mu.Unlock()
	clear(x.collectives[:])
}

// loadProgram loads a plan for as long as its owner lives.
func loadProgram[T any](d *device.Gate, owner *T, p *plan.Plan) device.Program {
	program, err := d.Load(p)
	fault.Check("compile", err)
	runtime.AddCleanup(owner, d.Unload, program)
	return program
}

// fillUnused fills memory that a plan is about to get, if that is asked for.
func (x *Executor) fillUnused(p device.Ptr, size int64) {
	if x.FillUnused.Load() {
		fault.Check("run", x.Device.Write(p, bytes.Repeat([]byte{0xff}, int(size))))
	}
}

func alignUp(n, to int64) int64 { return (n + to - 1) / to * to }

// PadTo appends zeros up to a multiple of a power of two.
func PadTo(data []byte, alignment int) []byte {
	return append(data, make([]byte, -len(data)&(alignment-1))...)
}
