// Package engine records ops, tapes them, and runs them at once or as cached plans. The public packages are thin
// layers over it, and its functions fail as package fault says. Its three jobs share a Context, one for each goroutine:
//
//   - Capture: apply.go takes each op, trace.go and cache.go follow it through earlier calls, flush.go ends a graph,
//     and runner.go and eager.go hand it to package exec.
//   - The tape: tape.go, and recipe.go and loan.go for what is not saved.
//   - Variables: cell.go, variable.go and param.go, whose writes take effect when a call has succeeded.
//
// Other packages plug in, each at one file: autograd at pass.go, boundary at watch.go, shard at distribute.go, place at parts.go,
// and pipeline at staging.go.
package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/rng"
)

// Options configure a session.
type Options struct {
	Seed uint64
	Fake bool // the device has no storage
	// Notify hears of what a user should know without asking. Log, if not nil, hears of compiles and buckets.
	Notify, Log func(string)
	// Verify checks the graph after every pass of every compile.
	Verify bool
}

// Session is one rank's device, memory and random state.
type Session struct {
	executor *exec.Executor
	options  Options
	memory   *memory.Pool
	stance   atomic.Uint32

	attached    sync.Map // see Attached
	warnedOfAge atomic.Bool

	contexts sync.Map                // from a goroutine's ID to its *Context
	primary  atomic.Pointer[Context] // one of them, found without the map
	tally    atomic.Pointer[error]   // see NoteTally
	watcher  atomic.Pointer[Watcher] // mostly nil

	sequence  atomic.Uint64 // numbers tape nodes, and walks over them
	params    atomic.Uint32 // how many have been made
	random    rng.Generator
	gradients sync.Mutex // held during a backward pass, and while a compiled call adds to gradients

	statsMu sync.Mutex
	stats   Stats
}

// Stats counts the work of compiled functions.
type Stats struct {
	Graphs, Ops, Breaks, Recompiles, Evictions int
	CompileTime                                time.Duration
}

// NewSession takes over a device.
func NewSession(d device.Device, opts Options) *Session {
	s := &Session{options: opts}
	gate := &device.Gate{Device: d}
	s.memory = memory.NewPool(gate, opts.Fake, s.yieldHeadStart)
	s.executor = &exec.Executor{Device: gate, Memory: s.memory, IsFake: opts.Fake, Verify: opts.Verify, Log: opts.Log}
	s.random.SetState(rng.State{Seed: opts.Seed, BySize: true})
	return s
}

// Attached returns the session's one T, which starts as zero. Packages above the engine keep their state so.
func Attached[T any](s *Session) *T {
	found, ok := s.attached.Load((*T)(nil))
	if !ok {
		found, _ = s.attached.LoadOrStore((*T)(nil), new(T))
	}
	return found.(*T)
}

// Device is the session's device.
func (s *Session) Device() device.Device { return s.executor.Device.Device }

// Executor runs the session's plans, and has its memory.
func (s *Session) Executor() *exec.Executor { return s.executor }

// Sync waits for the device's work.
func (s *Session) Sync() error { return s.executor.Device.Sync() }

// IsFake reports whether the session's tensors have no values.
func (s *Session) IsFake() bool { return s.options.Fake }

// Close frees all memory and the device. Small results that have left the device stay readable.
func (s *Session) Close() error {
	if s.IsClosed() {
		return nil
	}
	if w := s.watcher.Load(); w != nil {
		(*w).Close(s)
	}
	return s.memory.Close()
}

// IsClosed reports whether the session's memory is gone, and so every window on it.
func (s *Session) IsClosed() bool { return s.executor.Device.IsShut() }

// Stats returns the counters.
func (s *Session) Stats() Stats {
	s.statsMu.Lock()
	defer s.statsMu.Unlock()
	return s.stats
}

// ResetStats zeroes the counters and the peak of memory.
func (s *Session) ResetStats() {
	s.count(func(stats *Stats) { *stats = Stats{} })
	s.executor.ResetCounts()
	s.memory.ResetPeak()
}

func (s *Session) count(change func(*Stats)) {
	s.statsMu.Lock()
	defer s.statsMu.Unlock()
	change(&s.stats)
}

// Notify tells the user something that they should know without asking.
func (s *Session) Notify(text string) {
	if s.options.Notify != nil {
		s.options.Notify(text)
	}
}
