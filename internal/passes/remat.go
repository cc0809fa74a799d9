package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// rematerialise computes a value again in a later region, where that reads no more memory than storing it. A region is the
// nodes between two steps of their own or ends of phases, within which fusion works.
func rematerialise(g *ir.Graph, opts *Options) *ir.Graph {
	if opts.Mode != Fused {
		return g
	}
	m := &rematerialiser{rewriter: newRewriter(g), stored: map[*ir.Value]bool{}, bases: make([]*ir.Value, len(g.Nodes)), ends: lower.EndsPhase(g)}
	for _, n := range g.Nodes {
		if n.Op.IsView() && n.Op != ir.Barrier {
			m.bases[n.ID] = m.viewBase(n.In[0])
		}
		if lower.IsOwnStep(n) {
			for _, v := range n.In {
				m.stored[m.viewBase(v)] = true
			}
		}
	}
	for _, out := range g.Outputs {
		m.stored[m.viewBase(out.Value)] = true
	}
	m.enterRegion(0)
	return m.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		if lower.IsOwnStep(n) {
			m.enterRegion(n.ID + 1)
		} else if m.ends[n.ID] {
			defer m.enterRegion(n.ID + 1)
		}
		if n.Op == ir.ScatterAdd && opts.Target.LoopsScatter {
			if source := m.privately(n.In[2]); source != nil {
				return m.add(n.Op, &n.Attrs, m.value(n.In[0]), m.value(n.In[1]), source)
			}
		}
		if !lower.IsFusible(n) {
			return m.keep(n)
		}
		in := m.operands(n)
		for i, v := range n.In {
			if !isTable(n, i) {
				in[i] = m.operand(v)
			}
		}
		return m.add(n.Op, &n.Attrs, in...)
	})
}

// The most nodes that are computed again for one value, and for one that is stretched.
const (
	largestCone          = 40
	largestStretchedCone = 6
)

type rematerialiser struct {
	*rewriter
	bases  []*ir.Value        // by the ID of a view
	ends   []bool             // by ID, the nodes that end a phase
	stored map[*ir.Value]bool // values that are in memory in any case
	start  int                // the ID of the region's first node
	read   map[*ir.Value]bool // values that the region reads in any case
	clones map[*ir.Value]*ir.Value
}

// enterRegion forgets the copies so far, and notes what the region that starts at a node reads.
func (m *rematerialiser) enterRegion(start int) {
	m.start, m.read, m.clones = start, map[*ir.Value]bool{}, map[*ir.Value]*ir.Value{}
	var earlier []*ir.Value
	for _, n := range m.old.Nodes[start:] {
		if lower.IsOwnStep(n) {
			break
		}
		for _, v := range n.In {
			m.read[m.viewBase(v)] = true
			if m.viewBase(v).Node.ID < start && m.isOpen(v) {
				earlier = append(earlier, m.viewBase(v))
			}
		}
		if m.ends[n.ID] {
			break
		}
	}
	// A mask is smaller than what it comes from, and so is worth computing again only once that is read for other values.
	if isMask := func(v *ir.Value) bool { return v.Of.DType == ir.Bool }; slices.ContainsFunc(earlier, isMask) {
		for _, v := range slices.DeleteFunc(earlier, isMask) {
			m.isCheaperAgain(v, false)
		}
	}
}

// viewBase is the value that v is a view of. It does not look through a barrier.
func (m *rematerialiser) viewBase(v *ir.Value) *ir.Value { return cmp.Or(m.bases[v.Node.ID], v) }

// isOpen reports whether a cone may go on through v.
func (m *rematerialiser) isOpen(v *ir.Value) bool {
	base := m.viewBase(v)
	return (base.Node.Op.IsElementwise() || m.repeatsRows(base.Node)) && !m.stored[base] && v.Of.Elements() == base.Of.Elements()
}

// repeatsRows reports whether a node gathers long rows, and each several times on average, as a graph network does for its edges.
func (m *rematerialiser) repeatsRows(n *ir.Node) bool {
	const fewestRepeats, shortestRow = 4, 16
	return n.Op == ir.Gather && n.Attrs.Axis == 0 && n.Out[0].Of.Elements() >= fewestRepeats*n.In[0].Of.Elements() &&
		n.Out[0].Of.Elements() >= shortestRow*m.viewBase(n.In[1]).Of.Elements()
}

// isTable reports whether a node's operand is read at other points than the node's own, and so must be stored.
func isTable(n *ir.Node, operand int) bool { return n.Op == ir.Gather && operand == 0 }

// privately copies the few ops that make a scatter's source from gathered rows, so that a kernel can scatter it whatever else
// reads those. It returns nil if they read much else.
func (m *rematerialiser) privately(source *ir.Value) *ir.Value {
	budget, gathers := largestStretchedCone, false
	var isLight func(v *ir.Value) bool
	isLight = func(v *ir.Value) bool {
		switch n := m.viewBase(v).Node; {
		case m.repeatsRows(n):
			gathers = true
			return true
		case lower.IsVirtual(n.Out[0]) || 4*m.viewBase(v).Of.Elements() <= source.Of.Elements():
			return true
		default:
			budget--
			return budget >= 0 && n.Op.IsElementwise() && !slices.ContainsFunc(n.In, func(x *ir.Value) bool { return !isLight(x) })
		}
	}
	if !isLight(source) || !gathers {
		return nil
	}
	var copyOf func(v *ir.Value) *ir.Value
	copyOf = func(v *ir.Value) *ir.Value {
		n, in := v.Node, m.operands(v.Node)
		if base := m.viewBase(v); base.Of.Elements() != source.Of.Elements() || lower.IsVirtual(base) {
			return m.value(v)
		}
		for i, x := range n.In {
			if n.Op != ir.Gather {
				in[i] = copyOf(x)
			}
		}
		return m.add(n.Op, &n.Attrs, in...)[0]
	}
	return copyOf(source)
}

// operand returns what a fusible node reads for an old value: the value itself, or a copy within this region.
func (m *rematerialiser) operand(v *ir.Value) *ir.Value {
	base := m.viewBase(v)
	if budget := largestStretchedCone; v.Of.Elements() > base.Of.Elements() && base.Node.Op.IsElementwise() &&
		m.isTrivial(v, &budget) {
		return m.stretch(v, nil)
	}
	if base.Node.ID >= m.start || !m.isOpen(v) {
		return m.value(v)
	}
	if m.clones[base] == nil && !m.isCheaperAgain(base, false) && !m.isCheaperAgain(base, true) {
		m.stored[base] = true
	}
	return m.clone(v)
}

// isCheaperAgain weighs the reads of the cone of ops behind a value against reading the value. If it agrees, those count as made.
// With fromNarrow the cone ends at the narrow floats behind a wide value, which are then stored in its place.
func (m *rematerialiser) isCheaperAgain(root *ir.Value, fromNarrow bool) bool {
	if fromNarrow && root.Of.DType != ir.Float32 {
		return false
	}
	seen := map[*ir.Value]bool{root: true}
	var leaves []*ir.Value
	var bytes int64
	for cone := []*ir.Value{root}; len(cone) > 0; cone = cone[1:] {
		if len(seen) > 2*largestCone {
			return false
		}
		for i, v := range cone[0].Node.In {
			base := m.viewBase(v)
			if seen[base] || lower.IsVirtual(base) {
				continue
			}
			seen[base] = true
			stopsHere := fromNarrow && ir.IsNarrow(base.Of.DType) && m.clones[base] == nil
			if m.isOpen(v) && !stopsHere && !isTable(cone[0].Node, i) {
				cone = append(cone, base)
			} else if !m.read[base] || m.isOpen(v) {
				// A gathered parameter must be freed after its unit, however large the activations are.
				if base.Is(ir.AllGather) && base.Of.Rank() > 1 {
					return false
				}
				size := base.Of.Bytes()
				if base.Is(ir.ScaledMatMul) { // whose slices are scaled apart, and would all be stored again
					size = min(size, v.Of.Bytes())
				}
				leaves, bytes = append(leaves, base), bytes+size
			}
		}
	}
	// The allowance is for a bias or a row's statistics.
	if bytes > root.Of.Bytes()+root.Of.Bytes()/32 {
		return false
	}
	for _, leaf := range leaves {
		m.read[leaf], m.stored[leaf] = true, m.stored[leaf] || fromNarrow && ir.IsNarrow(leaf.Of.DType)
	}
	return true
}

// clone copies the open cone behind an old value, once for each region.
func (m *rematerialiser) clone(v *ir.Value) *ir.Value {
	if !m.isOpen(v) {
		return m.value(v)
	}
	if m.clones[v] == nil {
		in := make([]*ir.Value, len(v.Node.In))
		for i, operand := range v.Node.In {
			if isTable(v.Node, i) {
				in[i] = m.value(operand)
			} else {
				in[i] = m.clone(operand)
			}
		}
		m.clones[v] = m.add(v.Node.Op, &v.Node.Attrs, in...)[0]
	}
	return m.clones[v]
}

// isTrivial reports whether v is a few cheap ops on inputs, so that a kernel of their own would cost more than
// repeating them wherever v is stretched.
func (m *rematerialiser) isTrivial(v *ir.Value, budget *int) bool {
	n := m.viewBase(v).Node
	switch {
	case n.Op.IsSource() || n.Op == ir.AllGather:
		return true
	case !n.Op.IsElementwise() || n.Op.Def().Costly && (n.Op != ir.Div || n.Out[0].Of.Elements() > 1):
		return false
	}
	*budget--
	for _, operand := range n.In {
		if *budget < 0 || !m.isTrivial(operand, budget) {
			return false
		}
	}
	return true
}

// stretch computes v again with its views, and then the given ones, applied to the leaves instead of the result.
func (m *rematerialiser) stretch(v *ir.Value, views []*ir.Node) *ir.Value {
	n := v.Node
	switch {
	case n.Op.IsElementwise():
		in := make([]*ir.Value, len(n.In))
		for i, operand := range n.In {
			in[i] = m.stretch(operand, views)
		}
		return m.add(n.Op, &n.Attrs, in...)[0]
	case n.Op.IsView():
		return m.stretch(n.In[0], append([]*ir.Node{n}, views...))
	}
	leaf := m.value(v)
	for _, view := range views {
		leaf = m.add(view.Op, &view.Attrs, leaf)[0]
	}
	return leaf
}
