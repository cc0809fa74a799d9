// Package lower turns a graph into a plan: it fuses nodes into kernels, waits for collectives, and gives values their memory.
package lower

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Fusion says which nodes may share a kernel.
type Fusion uint8

// The kinds of fusion.
const (
	Everywhere Fusion = iota
	WithinOps         // only the parts of one captured op
	Never
)

// Options are the choices of one lowering.
type Options struct {
	Target *plan.Target
	Fusion Fusion
	Frugal bool // no memory is spent only to save time
	Effort *int // the steps of every search are added to it
	// Apart has the sites of nodes that share no kernel with the others, whose kernels so stay as they would be without them.
	Apart map[*ir.Site]bool
}

// Result is a plan, and what ties it to its graph.
type Result struct {
	Plan *plan.Plan
	// Graph is the graph after the last pass. Its inputs and outputs are numbered as in the original.
	Graph *ir.Graph
	// Outputs has the base in which each output ends, dense and from offset zero.
	Outputs []int
	// Groups has a collective's ranks for each of the plan's group numbers.
	Groups []*ir.Ranks
	// Lengths says what each of a run's Counts is.
	Lengths []ir.Length
	// Nodes has, for each step, the nodes that it computes.
	Nodes [][]*ir.Node
	// Buffers lists what lies in the arena.
	Buffers []Buffer
	// Away has the movable inputs that an offloaded plan expects on the host, and KeptBytes the size of the others.
	Away      []int
	KeptBytes int64
}

// Buffer is a range of the arena, and the steps during which it is in use.
type Buffer struct {
	Offset, Bytes int64
	First, Last   int
	// Values are those that it holds in turn. There is none in scratch memory.
	Values []*ir.Value
}

// Plan lowers a settled graph, which it leaves unchanged. In such a graph Views.CanRead holds for every operand, what a
// node updates in place or concatenates has no other use, and each output is all of a computed value of its own.
func Plan(g *ir.Graph, opts *Options) (*Result, error) {
	p := newProgram(g, opts)
	err := p.addSteps(fuse(g, p.views, opts, func(v *ir.Value) ir.Layout { return p.placeOf(v).Layout }))
	if err != nil {
		return nil, err
	}
	if opts.Target.Panels && opts.Fusion == Everywhere && !opts.Frugal {
		p.sharePanels()
	}
	if opts.Target.LateTables && opts.Fusion == Everywhere && !opts.Frugal {
		p.postponeTables()
	}
	p.bringToLoops()
	p.assignLanes()
	p.postponeSecondStages() // the last to change the order of steps
	p.insertWaits()          // before aliasing, since a collective uses its buffers until its wait
	p.alias()                // before the arena is packed, which needs the merged lives
	return p.emit(), nil
}
