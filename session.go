package sherd

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Session is one rank's device, memory and random state. Several goroutines may use it at once, as long as none changes
// a parameter that another is using. Scopes and modes, such as NoGrad, apply to the goroutine that enters them.
type Session struct{ _ engine.Session }

// Options configure a session. The zero value gives the CPU.
type Options struct {
	// Device is "cpu", "cuda" or "cuda:N". Plain "cuda" takes the card numbered as this rank is on its host.
	Device string
	// Threads is how many threads the CPU uses. Zero divides the available cores among the ranks on this host.
	Threads int
	// Seed decides the initial weights and every random draw. All ranks need the same.
	Seed uint64
	// Deterministic makes results on a GPU repeat bit for bit, as those on the CPU always do.
	Deterministic bool
	// Fake gives a session whose tensors have shapes but no memory. It compiles for Device, which need not be there.
	Fake bool
	// Log, if not nil, gets a line for each compile, recompile and graph break, and the table of gradient buckets.
	// SHERD_LOG=1 makes it standard error.
	Log io.Writer
	// Warnings gets what a user should know without asking, such as a slow path. The default is standard error.
	Warnings io.Writer
}

// NewSession opens a device.
func NewSession(opts Options) (*Session, error) {
	if opts.Log == nil && os.Getenv("SHERD_LOG") == "1" {
		opts.Log = os.Stderr
	}
	warn := lineWriter(cmp.Or(opts.Warnings, io.Writer(os.Stderr)))
	d, err := openDevice(opts, warn)
	if err != nil {
		return nil, err
	}
	options := engine.Options{Seed: opts.Seed, Fake: opts.Fake, Notify: warn, Log: lineWriter(opts.Log), Verify: isTest}
	return session(engine.NewSession(d, options)), nil
}

// isTest has the compiler check its work after every pass in a test binary, without linking package testing.
var isTest = strings.HasSuffix(strings.TrimSuffix(os.Args[0], ".exe"), ".test")

func lineWriter(w io.Writer) func(string) {
	if w == nil {
		return nil
	}
	var mu sync.Mutex
	return func(text string) {
		mu.Lock()
		defer mu.Unlock()
		_, _ = fmt.Fprintln(w, "sherd:", text) // a broken log must not end the run
	}
}

func openDevice(opts Options, warn func(string)) (device.Device, error) {
	_, _, localRank, localSize, _ := comm.Detect()
	kind, number, numbered := strings.Cut(cmp.Or(opts.Device, "cpu"), ":")
	card, err := strconv.Atoi(number)
	switch {
	case kind != "cuda" && (kind != "cpu" || numbered), numbered && (err != nil || card < 0):
		return nil, fmt.Errorf("unknown device %q: use cpu, cuda or cuda:N", opts.Device)
	case opts.Fake && kind == "cpu":
		return device.Fake(cpu.Target()), nil
	case opts.Fake:
		return device.Fake(cuda.TargetFor(opts.Deterministic)), nil
	case kind == "cpu":
		return cpu.Open(cpu.Options{Threads: cmp.Or(opts.Threads, comm.Cores()), Sharers: localSize})
	case !numbered:
		card = comm.Slot(localRank)
	default:
		if cards := len(cuda.Probe().Cards); cards > 0 && card >= cards {
			return nil, fmt.Errorf("there is no device %s: the cards are numbered 0 to %d", opts.Device, cards-1)
		}
	}
	return cuda.Open(cuda.Options{Ordinal: card, Deterministic: opts.Deterministic, Notify: warn})
}

func (s *Session) context() *engine.Context {
	if s == nil {
		fault.Fail("session", "the session is nil")
	}
	return s.core().Context()
}

// toCall returns the context in which to call a function of the user's.
func (s *Session) toCall(op string, f func()) *engine.Context {
	fault.NeedFunc(op, f != nil)
	return s.context()
}

// Close frees the device and all its tensors. Close the session's groups first. Calls that other goroutines are making
// end or fail with an error; Close waits for the kernels that they have begun.
func (s *Session) Close() error { return s.core().Close() }

// Device describes the hardware and the code path, for people.
func (s *Session) Device() string { return s.core().Device().Describe() }

// IsFake reports whether the session's tensors have no values.
func (s *Session) IsFake() bool { return s.core().IsFake() }

// Sync waits until the device has done all the work issued so far. Only timing needs it.
func (s *Session) Sync() error { return s.core().Sync() }

// Scope calls f, and then frees the tensors that it made, except those marked by [Tensor.Keep].
// It returns the [*Error] of an op that failed. Within a compiled call, that error fails the call instead.
func (s *Session) Scope(f func()) error {
	return s.core().Guard(func() { s.toCall("scope", f).Scope(f) })
}

// NoGrad calls f without recording anything for a backward pass.
func (s *Session) NoGrad(f func()) { s.toCall("no grad", f).NoGrad(f) }

// Autocast calls f with matrix products and attention computed in a float dtype. Other ops keep their operands' types,
// and gradients of parameters stay float32.
func (s *Session) Autocast(dtype DType, f func()) {
	if err := ir.CheckTrains(dtype); err != nil {
		fault.Fail("autocast", "%w", err)
	}
	s.toCall("autocast", f).WithAutocast(dtype, f)
}

// WithRowIDs calls a forward pass in which random numbers depend on the ids of their rows, not on where the rows lie.
// The shape of ids must begin the shape of every random tensor. Give each row its place in the global batch, and
// results are the same for any split over ranks and micro-batches.
//
// Numbers do not come twice. They are new after each change of the parameters, by any optimizer, and for each further
// pass over an id. Give rows of padding the id -1.
func (s *Session) WithRowIDs(ids *Tensor, f func()) {
	contextOf("row ids", ids)
	draw.WithRowIDs(s.toCall("row ids", f), ids.value(), f)
}

// Stats counts a session's work since it began, or since ResetStats.
type Stats struct {
	Graphs      int // graphs compiled
	Ops         int // ops captured in them
	Breaks      int // graph breaks compiled
	Recompiles  int // calls that differed from every cached trace of their function
	Evictions   int // traces dropped from a full cache
	CompileTime time.Duration

	AllGathers, ReduceScatters, AllReduces, Broadcasts, AllToAlls int // collectives run, eager or compiled

	// Bytes is the tensor memory in use, and PeakBytes the most that has been. ReservedBytes adds what is cached.
	Bytes, PeakBytes, ReservedBytes int64
}

// Stats returns the counters.
func (s *Session) Stats() Stats {
	counts, x := s.core().Stats(), s.core().Executor()
	stats := Stats{
		Graphs: counts.Graphs, Ops: counts.Ops, Breaks: counts.Breaks, Recompiles: counts.Recompiles,
		Evictions: counts.Evictions, CompileTime: counts.CompileTime,
		AllGathers: x.Collectives(ir.AllGather), ReduceScatters: x.Collectives(ir.ReduceScatter),
		AllReduces: x.Collectives(ir.AllReduce), Broadcasts: x.Collectives(ir.BroadcastFrom),
		AllToAlls: x.Collectives(ir.AllToAll) + x.Collectives(ir.AllToAllRows),
	}
	stats.Bytes, stats.PeakBytes, stats.ReservedBytes = x.Memory.Usage()
	return stats
}

// ResetStats zeroes the counters, and lowers the peak of memory to what is in use.
func (s *Session) ResetStats() { s.core().ResetStats() }

// Error is the failure of an op. Its fields are Op, with the operands' types; Module, the path of the layer if known;
// Line, the "file:line" in the user's code; and Err, the cause.
type Error = fault.Error

// Try calls f, and returns the [*Error] of an op that failed. Other panics go on.
func Try(f func()) error {
	return fault.Catch(func() {
		fault.NeedFunc("try", f != nil)
		f()
	})
}
