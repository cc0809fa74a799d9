package exec

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/host/freemem"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// MemoryError says that a compiled call cannot fit its budget.
type MemoryError struct {
	Budget int64
	// Needed is the least budget that the call was found to fit.
	Needed int64
	// Held is the part of Needed that exists before the call: weights, optimizer state, gradients so far and other tensors.
	Held int64

	IsFree bool // the budget is the free memory
}

func (e *MemoryError) Error() string {
	const mebibyte = 1 << 20
	limit, remedy := "the budget is", "raise the budget, "
	if e.IsFree {
		limit, remedy = "the device has room for", ""
	}
	needed := e.Needed
	if needed > mebibyte { // whoever copies the number must get enough
		needed = alignUp(needed, mebibyte)
	}
	remedy += "take a smaller batch, or shard over more ranks"
	if e.Held >= e.Budget {
		remedy = "no smaller batch would fit, so shard over more ranks, or find more memory"
	}
	return fmt.Sprintf("the step needs %s even with recomputation, of which %s is weights and other lasting tensors, but %s %s: %s",
		exactSize(needed), exactSize(e.Held), limit, exactSize(e.Budget), remedy)
}

func exactSize(bytes int64) string {
	if bytes < 1<<20 {
		return fmt.Sprint(bytes, " bytes")
	}
	return fmt.Sprint(bytes>>20, "MiB")
}

// fit holds a graph to a budget. Tensors that appear after it is compiled, such as an optimizer's state, leave less
// room, so it keeps what it needs to compile the graph again.
type fit struct {
	graph   *ir.Graph
	options passes.Options
	forUser []bool

	budget, held int64 // when the graph was compiled
	beside       int64 // what a run takes apart from the plan's arena
	reserve      int64 // for the results of earlier runs that are still on the device
	successor    atomic.Pointer[Executable]
}

// newFit notes the budget, what the session holds now, and what a run takes beside its arena. e's outputs must be placed.
func (x *Executor) newFit(g *ir.Graph, opts passes.Options, forUser []bool, e *Executable) *fit {
	f := &fit{graph: g, options: opts, forUser: forUser, budget: x.BudgetOr(opts.Budget), held: x.Memory.HeldBytes()}
	var slots, fromHost int64
	for _, n := range g.Nodes {
		if n.Op == ir.Slot {
			slots = max(slots, int64(n.Attrs.Offset)+n.Out[0].Of.Bytes())
		} else if n.Op == ir.Input && n.Out[0].Of.Bytes() <= memory.LargestOnHost {
			fromHost += alignUp(n.Out[0].Of.Bytes(), 16)
		}
	}
	f.beside = e.freshBytes + alignUp(e.smallBytes, plan.Alignment) + alignUp(alignUp(slots, 16)+fromHost, plan.Alignment)
	if e.smallBytes > 0 {
		f.reserve = (memory.ResultsInFlight + 1) * device.BlockBytes(e.smallBytes)
	}
	return f
}

// freeBudget is what the session has, and most of what the device could still give it.
func (x *Executor) freeBudget() int64 {
	free, err := x.Device.Available()
	if err != nil || free == math.MaxInt64 { // not every system says; an allocation that fails still gives an error
		return math.MaxInt64
	}
	_, _, reserved := x.Memory.Usage()
	return reserved + freemem.ForTensors(free)
}

func (f *fit) room() int64 { return max(f.budget-f.held-f.beside-f.reserve, 1) }

// enforce holds new tensors to the budget, if the user has set one.
func (f *fit) enforce(pool *memory.Pool) {
	if f != nil && f.options.Budget > 0 {
		pool.SetBudget(f.options.Budget)
	}
}

// explain puts the compiler's error in terms of the budget.
func (f *fit) explain(err error) error {
	var short *passes.RoomError
	if !errors.As(err, &short) {
		return err
	}
	return f.refusal(short.Least)
}

func (f *fit) refusal(arena int64) *MemoryError {
	return &MemoryError{Budget: f.budget, Needed: f.held + f.beside + f.reserve + arena, Held: f.held, IsFree: f.options.Budget == 0}
}

// fitted returns a plan of e's graph that fits beside the tensors that exist now, and the largest arena that would.
func (e *Executable) fitted(inputs []Buffer) (_ *Executable, largestArena int64) {
	if e.fit == nil {
		return e, math.MaxInt64
	}
	x, first := e.x, e.fit
	e = e.latest()
	first.enforce(x.Memory)
	if least := x.LeastBudget; least != nil {
		*least = max(*least, x.Memory.HeldBytes()+e.fit.beside+e.fit.reserve+e.Plan.ArenaBytes)
	}
	fits := func() bool { return x.Memory.HeldBytes()+e.fit.beside+e.Plan.ArenaBytes <= e.fit.budget }
	if !fits() {
		memory.Collect()
	}
	if !fits() || !e.expects(inputs) {
		if log := x.Log; log != nil {
			log(fmt.Sprintf("planning a graph again, since lasting tensors now take %s", exactSize(x.Memory.HeldBytes())))
		}
		e = x.LoadFor(first.graph, first.options, first.forUser, inputs)
		if !fits() { // even an empty arena is too much
			fault.Check("compile", e.fit.refusal(e.Plan.ArenaBytes))
		}
		first.successor.Store(e)
	}
	return e, e.fit.budget - x.Memory.HeldBytes() - e.freshBytes
}

// latest is the plan that has taken e's place to fit the budget, or else e.
func (e *Executable) latest() *Executable {
	if e.fit == nil {
		return e
	}
	return cmp.Or(e.fit.successor.Load(), e)
}
