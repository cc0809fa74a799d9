package passes

import (
	"math"
	"slices"
	"sort"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// recompute has the backward pass compute the chosen values again, instead of keeping them from the forward pass.
func recompute(g *ir.Graph, opts *Options) *ir.Graph {
	if len(opts.choice.dropped) == 0 {
		return g
	}
	dropped, saved := map[*ir.Value]bool{}, savedValues(g)
	for _, v := range opts.choice.dropped {
		dropped[v] = true
	}
	rewritten := computeAgain(g, func(v *ir.Value) bool { return dropped[v] },
		func(v *ir.Value) bool { return dropped[v] || !saved[v] && canRepeat(v.Node) })
	if opts.Offloads || opts.choice.apart != nil {
		opts.choice.apart = newSites(g, rewritten)
	}
	return rewritten
}

// isLate reports whether a node comes after its forward pass.
func isLate(n *ir.Node) bool { return n.Site != nil && n.Site.Phase != ir.Forward }

// canRepeat reports whether a second run of a forward node is sure to give the same bits, and to have no effect.
// A reduction's order depends on the kernel that it is fused into.
func canRepeat(n *ir.Node) bool {
	return !n.Op.IsSource() && !isLate(n) && !n.Op.IsCollective() && n.Op != ir.HostCall && !lower.IsReduction(n)
}

// isTransparent reports whether a kernel reads through a node, to its operand's memory.
func isTransparent(n *ir.Node) bool { return n.Op.IsView() || lower.IsWidening(n) }

// storedValue is the value in memory that a kernel reads for v.
func storedValue(v *ir.Value) *ir.Value {
	for isTransparent(v.Node) {
		v = v.Node.In[0]
	}
	return v
}

// savedValues are those that stay in memory for the backward pass or the caller.
func savedValues(g *ir.Graph) map[*ir.Value]bool {
	saved := map[*ir.Value]bool{}
	for _, n := range g.Nodes {
		if isLate(n) && !isTransparent(n) {
			for _, v := range n.In {
				saved[storedValue(v)] = true
			}
		}
	}
	for _, out := range g.Outputs {
		saved[storedValue(out.Value)] = true
	}
	return saved
}

// epochsOf numbers the steps of their own 1, 3, 5 and so on, and gives the fusible nodes between them the even numbers.
// Unlike the nodes' IDs, epochs are the same in a graph and in its plan.
func epochsOf(g *ir.Graph) (epochs []int, end int) {
	epochs = make([]int, len(g.Nodes))
	for id, n := range g.Nodes {
		epochs[id] = end
		if lower.IsOwnStep(n) {
			epochs[id], end = end+1, end+2
		}
	}
	return epochs, end + 1
}

// regathers has, for a gathered parameter or activation, all the gathers of the same values, in order.
type regathers map[*ir.Value]*[]*ir.Value

// findRegathers groups the gathers of each parameter, for as long as its value stays the same.
func findRegathers(g *ir.Graph) regathers {
	type name struct {
		comm  any
		label string
		from  *ir.Value // of an activation, whose label does not tell it from others
	}
	found, last := regathers{}, map[name]*ir.Value{}
	for _, n := range g.Nodes {
		isMove := n.Op == ir.AllGather && n.Attrs.Has(ir.Moves)
		if !isParameterGather(n) && !isMove {
			continue
		}
		for i, v := range n.Out {
			key, same := name{n.Attrs.Ranks.Comm, n.Attrs.Ranks.Labels[i], nil}, new([]*ir.Value)
			if isMove {
				key.from = storedValue(n.In[i])
			}
			if earlier := last[key]; earlier != nil && areEqual(earlier.Node.In[earlier.Index], n.In[i], 8) {
				same = found[earlier]
			}
			*same, found[v], last[key] = append(*same, v), same, v
		}
	}
	return found
}

// areEqual reports whether two values are computed alike, as far as it can tell within a depth.
func areEqual(a, b *ir.Value, depth int) bool {
	x, y := a.Node, b.Node
	switch {
	case a == b:
		return true
	case depth == 0:
		return false
	case x.Op == ir.Barrier:
		return areEqual(x.In[0], b, depth-1)
	case y.Op == ir.Barrier:
		return areEqual(a, y.In[0], depth-1)
	}
	return x.Op == y.Op && x.Attrs == y.Attrs && math.Signbit(x.Attrs.Float) == math.Signbit(y.Attrs.Float) && !lower.IsOwnStep(x) &&
		a.Index == b.Index && slices.EqualFunc(x.In, y.In, func(a, b *ir.Value) bool { return areEqual(a, b, depth-1) })
}

// latest is the last gather of v's values before an epoch. Reading that lets the earlier ones be freed.
func (r regathers) latest(v *ir.Value, epochs []int, before int) *ir.Value {
	if r[v] == nil {
		return v
	}
	same := *r[v]
	count := sort.Search(len(same), func(i int) bool { return epochs[same[i].Node.ID] >= before })
	if count > 0 && same[count-1].Node.ID > v.Node.ID {
		return same[count-1]
	}
	return v
}

// repeater copies forward nodes into the backward pass.
type repeater struct {
	*rewriter
	regathers
	epochs   []int
	now      int
	repeated func(*ir.Value) bool
	// Copies of dropped values and of steps of their own serve all later readers. Others serve one epoch, and fuse there.
	isDropped        func(*ir.Value) bool
	lasting, passing map[*ir.Node][]*ir.Value
}

// computeAgain gives the late readers of dropped values a copy. repeated says which values a copy computes anew on its
// way, and must hold for the dropped ones.
func computeAgain(g *ir.Graph, dropped, repeated func(*ir.Value) bool) *ir.Graph {
	r := &repeater{
		rewriter: newRewriter(g), regathers: findRegathers(g), now: -1, repeated: repeated, isDropped: dropped,
		lasting: map[*ir.Node][]*ir.Value{},
	}
	r.epochs, _ = epochsOf(g)
	needsCopy := func(n *ir.Node, v *ir.Value) bool { return isLate(n) && !isTransparent(n) && dropped(storedValue(v)) }
	return r.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		if r.epochs[n.ID] != r.now {
			r.now, r.passing = r.epochs[n.ID], map[*ir.Node][]*ir.Value{}
			// Copies go ahead of the epoch's fusible nodes, where a step of its own splits no kernel.
			for id := n.ID; id < len(g.Nodes) && r.epochs[id] == r.now; id++ {
				for _, v := range g.Nodes[id].In {
					if stored := storedValue(v); needsCopy(g.Nodes[id], v) && stored.Node.ID < n.ID {
						r.copyOf(stored)
					}
				}
			}
		}
		in := r.operands(n)
		for i, v := range n.In {
			if needsCopy(n, v) {
				in[i] = r.copyOf(v)
			}
		}
		r.current = n
		return r.add(n.Op, &n.Attrs, in...)
	})
}

// copyOf returns what a late node reads for an old value now: a copy, a later gather, or the value itself.
func (r *repeater) copyOf(v *ir.Value) *ir.Value {
	n, copies := v.Node, r.passing
	switch stored := storedValue(v); {
	case !r.repeated(stored) && r.latest(stored, r.epochs, r.now) == stored:
		return r.value(v)
	case v.Is(ir.AllGather):
		return r.value(r.latest(v, r.epochs, r.now))
	case lower.IsOwnStep(n) || r.isDropped(v) && !isTransparent(n):
		copies = r.lasting
	}
	if copies[n] == nil && n.Op == ir.Flip {
		budget := largestTurnedCone
		copies[n] = []*ir.Value{r.copyThrough(n.In[0], []*ir.Node{n}, &budget)}
	}
	if copies[n] == nil {
		in := make([]*ir.Value, len(n.In))
		for i, operand := range n.In {
			in[i] = r.copyOf(operand)
		}
		copies[n] = r.again(n, in...)
	}
	return copies[n][v.Index]
}

func (r *repeater) again(n *ir.Node, in ...*ir.Value) []*ir.Value {
	r.current = &ir.Node{Site: n.Site.In(ir.Recompute), Origin: n.Origin}
	return r.add(n.Op, &n.Attrs, in...)
}

const largestTurnedCone = 8

// copyThrough is the copy of v under some views, which it applies to the operands of elementwise ops instead of their results.
// A kernel can read only memory in another order, so v would otherwise be stored.
func (r *repeater) copyThrough(v *ir.Value, views []*ir.Node, budget *int) *ir.Value {
	n, stored := v.Node, storedValue(v)
	isOpen := r.repeated(stored) && !r.isDropped(stored) && stored.Of.Elements() == v.Of.Elements()
	switch {
	case isOpen && n.Op == ir.Reshape:
		return r.copyThrough(n.In[0], append([]*ir.Node{n}, views...), budget)
	case isOpen && n.Op.IsElementwise() && *budget > 0:
		*budget--
		in := make([]*ir.Value, len(n.In))
		for i, operand := range n.In {
			in[i] = r.copyThrough(operand, views, budget)
		}
		return r.again(n, in...)[0]
	}
	leaf := r.copyOf(v)
	for _, view := range views {
		leaf = r.again(view, leaf)[0]
	}
	return leaf
}
