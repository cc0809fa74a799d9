// Package passes compiles a graph into a plan. Nothing here depends on map order or on timing, so every rank
// reaches the same plan from the same graph.
package passes

import (
	"fmt"

	"github.com/sherd-ml/sherd/internal/ir"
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
	// Verify checks the graph after every pass. The finished plan is always checked.
	Verify bool
	// Dump, if not nil, sees the graph after each pass.
	Dump func(pass string, g *ir.Graph)
}

// The bases of a plan. The graph's inputs follow, and then its fresh outputs.
const (
	ArenaBase = iota
	SlotBase
	FirstInputBase
)

// Result is a plan, and what ties it to its graph.
type Result struct {
	Plan *plan.Plan
	// Graph is the graph after the last pass. Its inputs and outputs are numbered as in the original.
	Graph *ir.Graph
	// Outputs has the base in which each output ends, dense and from offset zero.
	Outputs []int
	// Groups has a collective's ranks for each of the plan's group numbers.
	Groups []*ir.Ranks
	// Nodes has, for each step, the nodes that it computes.
	Nodes [][]*ir.Node
	// Buffers lists what lies in the arena.
	Buffers []Buffer
	Savings Savings
}

// Savings says what a plan does to take less memory.
type Savings struct {
	LogitChunks     int // zero if the logits are whole
	Recomputed      int // how many values the backward pass computes again
	RecomputedBytes int64
	LateGathers     bool // parameters are not prefetched
}

// RoomError says that no plan fits Options.Room.
type RoomError struct{ Least int64 }

func (e *RoomError) Error() string { return fmt.Sprintf("the smallest arena takes %d bytes", e.Least) }

// Buffer is a range of the arena, and the steps during which it is in use.
type Buffer struct {
	Offset, Bytes int64
	First, Last   int
	// Values are those that it holds in turn. There is none in scratch memory.
	Values []*ir.Value
}

// graphPass rewrites a graph into one that computes the same outputs.
type graphPass struct {
	name      string
	run       func(*ir.Graph, *Options) *ir.Graph
	essential bool // the pass also runs in OneByOne mode
}

var graphPasses = []graphPass{
	{"simplify", simplify, false},
	{"accumulate", accumulateProducts, false},
	{"decompose", decompose, true},
	{"overlap", overlapCollectives, false},
	{"rematerialise", rematerialise, false},
	{"settle", settleLayouts, true},
}

// Compile plans a graph, which it leaves unchanged.
func Compile(g *ir.Graph, opts Options) (*Result, error) {
	if opts.Dump != nil {
		opts.Dump("capture", g)
	}
	for _, pass := range graphPasses {
		if opts.Mode == OneByOne && !pass.essential {
			continue
		}
		g = pass.run(g, &opts)
		if opts.Dump != nil {
			opts.Dump(pass.name, g)
		}
		if opts.Verify {
			if err := g.Verify(); err != nil {
				return nil, fmt.Errorf("compiler fault after pass %s: %w", pass.name, err)
			}
		}
	}
	p := lower(g, &opts)
	p.insertWaits()
	p.alias()
	result := p.emit()
	if err := result.Plan.Verify(); err != nil {
		return nil, fmt.Errorf("compiler fault: %w", err)
	}
	return result, nil
}

// isHeavy reports whether a node is a step of its own, which nothing fuses with.
func isHeavy(n *ir.Node) bool {
	return n.Op >= ir.CumSum && n.Op != ir.Gather && (!n.Op.IsComposite() || n.Op.Def().Native)
}

// isReduction reports whether a node combines elements along axes.
func isReduction(n *ir.Node) bool { return n.Op == ir.Sum || n.Op == ir.ReduceMax }

// isLight reports whether a node runs in a loop kernel.
func isLight(n *ir.Node) bool { return n.Op.IsElementwise() || isReduction(n) || n.Op == ir.Gather }

// isVirtual reports whether a value has no memory, since a loop kernel can compute it anywhere.
func isVirtual(v *ir.Value) bool { return v.Is(ir.Const) || v.Is(ir.Iota) }

// reducedSpans reads a reduction's operand as [outer, size, inner], of which size is reduced.
func reducedSpans(a *ir.Attrs, operand *ir.Type) (outer, size, inner int) {
	from, to := a.Ints.Dim(0), a.Ints.Dim(1)
	return operand.Span(0, from), operand.Span(from, to), operand.Span(to, operand.Rank())
}
