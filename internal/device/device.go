// Package device is the contract between the engine and a back end, and the allocator that every back end shares.
package device

import (
	"time"

	"github.com/sherd-ml/sherd/internal/plan"
)

// Ptr is an address in a device's memory, which is never on the Go heap.
type Ptr uintptr

// Device holds memory and runs plans. Any goroutine may call its methods, several at once.
// Work takes effect in the order of the calls, but a call may return before its work is done.
type Device interface {
	// Describe names the hardware and the code path, for people.
	Describe() string
	Target() *plan.Target

	// Alloc returns memory aligned to plan.Alignment, with any contents. It may be slow: Allocator caches.
	Alloc(bytes int64) (Ptr, error)
	// Free returns memory once the work already issued is done with it.
	Free(p Ptr, bytes int64)
	// Available is the memory that could still be allocated.
	Available() (int64, error)

	// Write copies to the device, without waiting for earlier work. The caller may reuse src at once.
	Write(dst Ptr, src []byte) error
	// Read copies from the device. It waits for the work issued up to the mark, and need not wait for later work.
	Read(dst []byte, src Ptr, after Mark) error
	Copy(dst, src Ptr, bytes int64) error
	// Mark names the work issued so far. It is cheap, and holds no resource.
	Mark() Mark
	// Sync waits for all work.
	Sync() error

	// Load prepares a plan to run. Kernels that are equal in content are compiled once for the device.
	Load(p *plan.Plan) (Program, error)
	// Close is not called while another call is under way; see Gate.
	Close() error
}

// Fetcher is a Device that writes sooner from a buffer that it has seen before.
type Fetcher interface {
	// WriteFrom is Write for a part of a buffer on the Go heap, which the device may hold on to, but reads only during a call.
	WriteFrom(dst Ptr, buffer []byte, from, to int) error
}

// Mark is a point in a device's order of work.
type Mark uint64

// Program is a loaded plan. Runs with different arenas may overlap.
type Program interface {
	// Run issues the steps from..to-1. A run covers all of a plan's steps but the plan.Host ones, in order,
	// in one call or several. After an error nothing of the run is still in flight.
	Run(run *Run, from, to int) error
	// Close frees the kernels that no other program has, once the work already issued is done with them.
	Close()
}

// Background is a Program whose Run returns only when the work is done, but which can also work on an idle thread.
type Background interface {
	// Start begins the steps from..to-1, up to the first that is no computation. It returns false if no thread is idle.
	Start(run *Run, from, to int) bool
	// Extend lets the thread go on up to a later step. It returns false if the thread has left, as it does when it has long had nothing to do.
	Extend(run *Run, to int) bool
	// Await waits until the thread has left, unless it is late to begin.
	Await(run *Run)
	// Stop follows each successful Start. It lets the present step end, and returns the first that is not done.
	Stop(run *Run) int
}

// Run is one run of a program. The engine reuses it for later runs of the same program.
type Run struct {
	Bases  []Ptr
	Groups []Comm
	// Counts has the live sizes of the kernels that vary, each from zero to its kernel's bound; see plan.Extent.
	// The engine may change them as soon as Program.Run returns from the last step, or Background.Stop does.
	Counts []int
	// Timings, if not nil, has an entry for each step, which Program.Run fills before it returns.
	Timings []Timing
	// State belongs to the program, which may keep scratch or collectives in flight here between calls.
	State any
}

// Timing is when a step ran, from any fixed origin.
type Timing struct{ Start, End time.Duration }

// Comm is one rank's end of a group of ranks.
type Comm interface {
	Rank() int
	Size() int
	// Announce tells the other ranks which collectives this one runs next, without waiting for them. The engine
	// announces every collective once, before it runs. Ranks must agree on the sequence, not on how it is cut into calls.
	Announce(next []*plan.Collective) error
	// Run performs a collective on the step's addresses. On host memory it returns when done, and stream is zero.
	// On a GPU it is called with the context current, and only enqueues on the stream.
	Run(c *plan.Collective, args []Ptr, stream uintptr) error
	// Err is the job's failure, if it has failed. It is cheap.
	Err() error
	// Confirm is Err, but first waits until the ranks are known to have agreed on the collectives that have ended.
	// Only a GPU needs it, whose transport compares nothing.
	Confirm() error
}

// GPU is a Device that a GPU transport can join.
type GPU interface {
	Device
	// Do calls f on a thread where the device's context is current.
	Do(f func() error) error
	// Identity is equal in two processes exactly when they use the same card.
	Identity() string
}
