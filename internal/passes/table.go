package passes

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// graphPass rewrites a graph into one that computes the same outputs, with the same effects. It leaves the old one as it was,
// and may return it.
type graphPass struct {
	name      string
	run       func(*ir.Graph, *Options) *ir.Graph
	essential bool // the pass also runs in OneByOne mode
	// after says, for each pass that must come before this one, why.
	after reasons
}

type reasons map[string]string

// A search for a plan runs the passes before firstChosen once, and those before firstDropping once for each way to chunk.
const (
	firstChosen   = "chunk"
	firstDropping = "recompute"
)

var graphPasses = []graphPass{
	{name: "simplify", run: simplify},
	{name: "join", run: joinSums, after: reasons{
		"simplify": "it finds the zeros only once their views have become constants",
	}},
	{name: "steps", run: joinSteps, after: reasons{
		"join": "the gradients of slices must have become concatenations",
	}},
	{name: "accumulate", run: accumulateProducts, after: reasons{
		"steps": "a product that has a total can no longer be joined with others",
		"join":  "a sum with zeros should go, and not become a product's addend",
	}},
	{name: "chunk", run: chunkLogits, after: reasons{
		"simplify":   "a loss and its gradient must read one value of the logits, and shared nodes would merge repeated logits",
		"accumulate": "it must see which products have a total, to add that last",
	}},
	{name: "fold", run: foldThinProducts, after: reasons{
		"join":  "the gradients of slices must have become products side by side",
		"chunk": "a product that starts from whole logits would keep them whole",
	}},
	{name: "decompose", run: decompose, essential: true, after: reasons{
		"simplify": "a gradient computes a value again in order not to store it, which sharing would undo",
		"chunk":    "a loss is one op on rows only while it is whole, and a long sum is split for the rows that it ends up with",
	}},
	{name: "split", run: splitProducts, after: reasons{
		"decompose": "the pieces of a product in FP8 must share its codes",
	}},
	{name: "align", run: alignProducts, after: reasons{
		"split": "each piece of a product is padded by itself",
	}},
	{name: "stream", run: streamScatters, after: reasons{
		"decompose": "it copies primitives",
	}},
	{name: "parts", run: readPartsInPlace, after: reasons{
		"decompose": "it would turn a slice of a concatenation back into the part",
	}},
	{name: "shed", run: shedOperands, after: reasons{
		"decompose": "it copies primitives",
	}},
	{name: "overlap", run: overlapCollectives, after: reasons{
		"shed":      "a reduction waits with the product that it reads",
		"decompose": "it moves collectives to the side of steps of their own, and only then is it known which composites are",
	}},
	{name: "hide", run: hideMoves, after: reasons{
		"overlap": "it takes the collectives as they lie",
	}},
	{name: "sample", run: sampleOperands, after: reasons{
		"decompose": "it copies primitives",
	}},
	{name: "rematerialise", run: rematerialise, after: reasons{
		"decompose": "it copies primitives",
		"overlap":   "it needs the regions between steps of their own, which moving a collective changes",
		"sample":    "a value that a gather reads has to be stored",
	}},
	{name: "pick", run: pickOperands, after: reasons{
		"rematerialise": "it computes no slice again, and until then a value has readers in other regions",
	}},
	{name: "delay", run: delayGathers, after: reasons{
		"overlap":       "it undoes prefetching without changing the order of collectives that every rank has reached",
		"rematerialise": "a copy may be the first to need a gathered parameter",
	}},
	{name: "recompute", run: recompute, after: reasons{
		"rematerialise": "a value that is computed again anyway takes no memory to save",
		"delay":         "a copy reads the latest gather of a parameter, so gathers must be in their places",
	}},
	{name: "settle", run: settleLayouts, essential: true, after: reasons{
		"decompose": "it answers to the kernels that will run",
		"recompute": "a further reader would spoil the sole use that it gives to what is written in place",
	}},
}

// stage is a graph on its way through the passes.
type stage struct {
	graph  *ir.Graph
	pass   string // the last that ran
	before *stage // kept only for Options.Dump
}

// fault is the panic of a pass that has broken the graph.
type fault struct {
	error
	stage
}

// through runs the passes from one up to another, or to the end if that has no name. It discards the graphs in between.
func (s stage) through(from, before string, opts *Options) stage {
	first := max(slices.IndexFunc(graphPasses, func(p graphPass) bool { return p.name == from }), 0)
	given := s.graph
	for _, pass := range graphPasses[first:] {
		if pass.name == before {
			break
		}
		if opts.Mode == OneByOne && !pass.essential {
			continue
		}
		old := s
		s = stage{graph: pass.run(s.graph, opts), pass: pass.name}
		if opts.Dump != nil {
			s.before = &old
		} else if old.graph != s.graph && old.graph != given {
			old.graph.Discard()
		}
		if opts.Verify && s.graph != old.graph {
			if err := s.graph.Verify(); err != nil {
				panic(fault{fmt.Errorf("compiler fault after pass %s: %w", pass.name, err), s})
			}
		}
	}
	return s
}

// dump shows Options.Dump every stage up to this one.
func (s *stage) dump(opts *Options) {
	if s != nil && opts.Dump != nil {
		s.before.dump(opts)
		opts.Dump(s.pass, s.graph)
	}
}
