package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// rewriter builds a new graph from an old one, node by node. New nodes take the site of the node being rewritten.
type rewriter struct {
	ir.Builder
	old, graph *ir.Graph
	current    *ir.Node
	replaced   [][]*ir.Value                 // by the old node's ID
	parts      map[*ir.Value][]lower.Segment // of the new concatenations that have been sliced
	// intercept, if not nil, may answer for an op that is about to be added.
	intercept func(op ir.Op, a *ir.Attrs, in []*ir.Value) []*ir.Value
}

func newRewriter(old *ir.Graph) *rewriter {
	r := &rewriter{old: old, replaced: make([][]*ir.Value, len(old.Nodes)), parts: map[*ir.Value][]lower.Segment{}}
	r.graph = &ir.Graph{Inputs: old.Inputs, Layouts: old.Layouts, Spare: old.Spare}
	r.Emitter = r
	return r
}

// Emit implements ir.Emitter.
func (r *rewriter) Emit(op ir.Op, a *ir.Attrs, in, out []ir.Val) []ir.Val {
	// An intercept may use the builder again, which owns a, in and out.
	attrs := *a
	results := r.apply(op, &attrs, asValues(in)...)
	for _, v := range results {
		out = append(out, v)
	}
	return out
}

// apply appends a node, unless the intercept answers for it.
func (r *rewriter) apply(op ir.Op, a *ir.Attrs, in ...*ir.Value) []*ir.Value {
	if r.intercept != nil {
		if out := r.intercept(op, a, in); out != nil {
			return out
		}
	}
	return r.add(op, a, in...)
}

// add appends a node as it is. A type error here is a fault of the pass.
func (r *rewriter) add(op ir.Op, a *ir.Attrs, in ...*ir.Value) []*ir.Value {
	sameType := func(x, y *ir.Value) bool { return x.Of == y.Of }
	if old := r.current; op == old.Op && a == &old.Attrs && slices.EqualFunc(in, old.In, sameType) {
		return r.graph.AddLike(old, in).Out
	}
	node, err := r.graph.Add(op, a, r.current.Site, in...)
	if err != nil {
		panic(err)
	}
	node.Origin = r.current.Origin
	return node.Out
}

func (r *rewriter) permuted(v *ir.Value, order ir.Order) *ir.Value {
	return r.add(ir.Permute, &ir.Attrs{Order: order}, v)[0]
}

// value is what became of an old value.
func (r *rewriter) value(old *ir.Value) *ir.Value { return r.replaced[old.Node.ID][old.Index] }

func (r *rewriter) operands(n *ir.Node) []*ir.Value {
	in := make([]*ir.Value, len(n.In))
	for i, v := range n.In {
		in[i] = r.value(v)
	}
	return in
}

// keep carries a node over.
func (r *rewriter) keep(n *ir.Node) []*ir.Value { return r.apply(n.Op, &n.Attrs, r.operands(n)...) }

// rewrite visits nodes, which must be the old graph's in an order that puts operands first.
func (r *rewriter) rewrite(nodes []*ir.Node, visit func(*ir.Node) []*ir.Value) *ir.Graph {
	r.graph.Nodes = slices.Grow(r.graph.Nodes, len(nodes)+len(nodes)/8)
	for _, n := range nodes {
		r.current = n
		r.replaced[n.ID] = visit(n)
	}
	for _, out := range r.old.Outputs {
		r.graph.Outputs = append(r.graph.Outputs, ir.Output{Value: r.value(out.Value), Over: out.Over})
	}
	r.graph.Prune()
	return r.graph
}

func asValues(vals []ir.Val) []*ir.Value {
	values := make([]*ir.Value, len(vals))
	for i, v := range vals {
		values[i] = v.(*ir.Value)
	}
	return values
}

func asVals(values []*ir.Value) []ir.Val {
	vals := make([]ir.Val, len(values))
	for i, v := range values {
		vals[i] = v
	}
	return vals
}

func one(v ir.Val) []*ir.Value { return []*ir.Value{v.(*ir.Value)} }

// useCounts says how often each value is an operand or an output.
type useCounts map[*ir.Value]int

func countUses(g *ir.Graph) useCounts {
	uses := make(useCounts, len(g.Nodes))
	for _, n := range g.Nodes {
		for _, v := range n.In {
			uses[v]++
		}
	}
	for _, out := range g.Outputs {
		uses[out.Value]++
	}
	return uses
}

// sole looks through reshapes for the value behind v. It returns nil if any on the way has another use.
func (uses useCounts) sole(v *ir.Value) *ir.Value {
	for uses[v] == 1 {
		if !v.Is(ir.Reshape) {
			return v
		}
		v = v.Node.In[0]
	}
	return nil
}
