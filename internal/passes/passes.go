// Package passes compiles a graph into a plan. Its passes, which table.go lists, rewrite the graph, and package lower
// turns the last graph into steps. Under a budget it tries several plans; see fit.go.
//
// Every rewrite keeps each bit of each result, NaN and the sign of zero included, or only regroups a sum in a way that
// makes its error no larger. Nothing depends on map order or on timing, so every rank reaches the same plan from the same
// graph.
package passes

import (
	"fmt"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Mode says how much of the compiler runs.
type Mode uint8

// The modes.
const (
	Fused    Mode = iota
	Unfused       // every pass but fusion: a kernel for each primitive
	OneByOne      // each captured op alone and in order, as eager mode runs it
)

// Options are the choices of one compile.
type Options struct {
	Target *plan.Target
	Mode   Mode
	// Prefetch is how many gathers of parameters start ahead of the one in use.
	Prefetch int
	// Budget is the bytes that all of a rank's tensors may take, or zero for the free memory. The engine turns it into Room.
	Budget int64
	// Room is the most that the arena may take, or zero for no limit.
	Room int64
	// Overdraws takes the smallest plan if none fits, where that would be an error.
	Overdraws bool
	// Offloads lets the plan use the host's memory, for its own tensors and for the Movable inputs. Room is then for those too.
	Offloads bool
	Movable  []lower.Movable
	// Stress, for tests, makes every trade for memory whether or not it pays, and drops every Stress-th saved value.
	Stress int
	// LeanPast, for tests, replaces leastLeanBytes.
	LeanPast int64
	// Verify checks the graph after every pass. The finished plan is always checked.
	Verify bool
	// Dump, if not nil, sees the graph after each pass, for the plan that is chosen.
	Dump func(pass string, g *ir.Graph)

	choice choice
	effort *int
}

// Result is the plan that a compile has chosen.
type Result struct {
	*lower.Result
	Savings Savings
	// Effort counts the steps of the compile's searches, over all the plans that it tried. Tests hold it linear.
	Effort int
}

// Savings says what a plan does to take less memory.
type Savings struct {
	LogitChunks     int // zero if the logits are whole
	Recomputed      int // how many values the backward pass computes again
	RecomputedBytes int64
	LateGathers     bool // parameters are not prefetched
}

// RoomError says that no plan fits Options.Room.
type RoomError struct {
	Least  int64
	Effort int // as in Result
}

func (e *RoomError) Error() string { return fmt.Sprintf("the smallest arena takes %d bytes", e.Least) }

// planGraph turns a graph that has been through every pass into a plan. It panics with a fault if it cannot.
func planGraph(final stage, opts *Options) *Result {
	fusion := map[Mode]lower.Fusion{Fused: lower.Everywhere, Unfused: lower.Never, OneByOne: lower.WithinOps}[opts.Mode]
	result, err := lower.Plan(final.graph, &lower.Options{
		Target: opts.Target, Fusion: fusion, Frugal: opts.Budget > 0 || opts.Offloads, Effort: opts.effort, Apart: opts.choice.apart,
	})
	if err != nil {
		panic(fault{err, final})
	}
	return &Result{Result: result}
}

// Compile plans a graph, which it leaves unchanged. If no plan fits Options.Room, the error is a *RoomError.
func Compile(g *ir.Graph, opts Options) (_ *Result, err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case fault:
			err = cause.error
			cause.dump(&opts)
		default:
			panic(cause)
		}
	}()
	for _, n := range g.Nodes {
		if n.Op.Class() == ir.Unknown {
			return nil, fmt.Errorf("node %d has the unknown op %s", n.ID, n.Op)
		}
	}
	opts.effort = new(int)
	own := *g
	own.Spare = new(ir.Spare)
	defer func() { *own.Spare = nil }()
	best, captured := &candidate{}, stage{graph: &own, pass: "capture"}
	if opts.Mode == OneByOne {
		best.final = captured.through("", "", &opts)
		best.Result = planGraph(best.final, &opts)
	} else if best, err = (&fitter{opts: opts, shared: captured.through("", firstChosen, &opts)}).search(); err != nil {
		return nil, err
	}
	best.final.dump(&opts)
	if err := best.Plan.Verify(); err != nil {
		return nil, fmt.Errorf("compiler fault: %w", err)
	}
	best.Effort = *opts.effort
	return best.Result, nil
}
