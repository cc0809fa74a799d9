package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// A kernel fuses ops only at the same point. So a pointwise result that is read in slices, by a gather, or with its channels
// moved has to be stored first. The two passes here apply such a pick to the operands instead, and compute only what is picked.

const (
	mostPicks         = 32 // of one value
	largestPickedCone = 64
	sampleShare       = 8 // a sample has at most one in so many elements
)

// sampleOperands serves the gathers that take few elements, as a norm's first estimate of a mean does, whatever else reads the value.
func sampleOperands(g *ir.Graph, opts *Options) *ir.Graph {
	isSample := func(n *ir.Node) bool {
		return n.Op == ir.Gather && n.Out[0].Of.Elements()*sampleShare <= n.In[0].Of.Elements()
	}
	if !slices.ContainsFunc(g.Nodes, isSample) {
		return g
	}
	p, uses := newPicker(g, opts, make([]bool, len(g.Nodes))), countUses(g)
	return p.movePicks(isSample, func(n, pick *ir.Node) bool {
		return isMere(n) || n.Op.IsElementwise() && (p.regions[n.ID] == p.regions[pick.ID] || uses[n.Out[0]] == 1)
	})
}

// pickOperands serves the values that nothing reads but picks, which together take no more than all of it.
func pickOperands(g *ir.Graph, opts *Options) *ir.Graph {
	p := newPicker(g, opts, lower.EndsPhase(g))
	picks, readWhole, readInPlace := map[*ir.Value][]*ir.Node{}, map[*ir.Value]bool{}, map[*ir.Value]bool{}
	for _, out := range g.Outputs {
		readWhole[out.Value], readInPlace[out.Value] = true, true
	}
	isInner, isPick, changes := make([]bool, len(g.Nodes)), make([]bool, len(g.Nodes)), false
	for _, n := range slices.Backward(g.Nodes) {
		if joinsChannels(n) { // its part is written there alone, and not also where the picks would find it
			continue
		}
		var passed []*ir.Node
		if isMere(n) || n.Op.IsElementwise() || n.Op == ir.Gather {
			out := n.Out[0]
			passed = picks[out]
			if n.Op != ir.Gather && !readWhole[out] && p.areServedBy(passed, n) {
				isInner[n.ID], changes = true, changes || n.Op.IsElementwise()
			} else if n.Op == ir.Gather || !readInPlace[out] && (n.Op == ir.Slice || n.Op == ir.Permute && n.Attrs.Has(ir.ChannelsLast)) {
				isPick[n.ID], passed = true, []*ir.Node{n}
			}
		}
		for i, v := range n.In {
			if n.Op.IsView() && readInPlace[n.Out[0]] || lower.IsOwnStep(n) && !isConvolution(n) {
				readInPlace[v] = true
			}
			if !isInner[n.ID] && (!isPick[n.ID] || i > 0) || len(picks[v]) > mostPicks {
				readWhole[v] = true
				continue
			}
			for _, pick := range passed {
				if !slices.Contains(picks[v], pick) {
					picks[v] = append(picks[v], pick)
				}
			}
		}
	}
	if !changes {
		return g
	}
	return p.movePicks(func(n *ir.Node) bool { return isPick[n.ID] }, func(n, _ *ir.Node) bool { return isInner[n.ID] })
}

// isMere reports whether a node is a view that repeats no element, and lets ops fuse through it.
func isMere(n *ir.Node) bool { return n.Op == ir.Reshape || n.Op == ir.Permute || n.Op == ir.Slice }

// joinsChannels reports whether a node concatenates images along their last axis, in the forward pass.
func joinsChannels(n *ir.Node) bool {
	return n.Op == ir.Concat && n.Attrs.Axis >= 3 && n.Attrs.Axis == n.Out[0].Of.Rank()-1 && !isLate(n)
}

func isConvolution(n *ir.Node) bool {
	return n.Op == ir.Conv || n.Op == ir.ConvTransposed || n.Op == ir.ConvWeightGrad
}

type picker struct {
	*rewriter
	views   *lower.Views
	regions []int // by node ID
	// summed has, by node ID, the points of the largest reduction along rows that it follows from within its region.
	summed []int
}

func newPicker(g *ir.Graph, opts *Options, ends []bool) *picker {
	p := &picker{newRewriter(g), lower.NewViews(g, opts.Target), make([]int, len(g.Nodes)), make([]int, len(g.Nodes))}
	region := 0
	for _, n := range g.Nodes {
		p.regions[n.ID] = region
		if lower.IsOwnStep(n) || ends[n.ID] {
			region++
		}
		for _, v := range n.In {
			if p.regions[v.Node.ID] == region {
				p.summed[n.ID] = max(p.summed[n.ID], p.summed[v.Node.ID])
			}
		}
		if lower.IsReduction(n) {
			if _, _, inner := lower.ReducedSpans(&n.Attrs, &n.In[0].Of); inner == 1 {
				p.summed[n.ID] = max(p.summed[n.ID], n.In[0].Of.Elements())
			}
		}
	}
	return p
}

// areServedBy reports whether computing a node for each of some picks is no more work than computing it once, and at the same time.
// A later slice, as a GRU's gradient takes, may add a bias again.
func (p *picker) areServedBy(picks []*ir.Node, n *ir.Node) bool {
	elements, addsBias := 0, n.Op == ir.Add && n.In[1].Is(ir.Broadcast) && n.In[1].Node.In[0].Of.Elements() == n.Out[0].Of.Dim(-1)
	for _, pick := range picks {
		if !n.Op.IsElementwise() || p.regions[pick.ID] == p.regions[n.ID] {
			elements += pick.Out[0].Of.Elements()
		} else if !addsBias || pick.Op != ir.Slice {
			return false
		}
	}
	return 0 < elements && elements <= n.Out[0].Of.Elements() && len(picks) <= mostPicks
}

// movePicks takes each pick through the nodes that are open to it, where that pays.
func (p *picker) movePicks(isPick func(*ir.Node) bool, isOpen func(n, pick *ir.Node) bool) *ir.Graph {
	return p.rewrite(p.old.Nodes, func(n *ir.Node) []*ir.Value {
		if isPick(n) {
			m := &movingPick{picker: p, pick: n, isOpen: isOpen}
			picked := m.through(n.In[0], nil, map[*ir.Value]*ir.Value{})
			p.current = n
			if picked != nil && m.works && (n.Op != ir.Permute || m.whole <= 1) {
				return one(picked)
			}
		}
		return p.keep(n)
	})
}

type movingPick struct {
	*picker
	pick   *ir.Node
	isOpen func(n, pick *ir.Node) bool
	nodes  int
	whole  int  // the operands that differ at every point, which a permutation makes slow to read
	works  bool // it has passed an op that a load does not do anyway
}

// through computes the pick of an old value under some views, or returns nil. known has what is computed under those.
func (m *movingPick) through(v *ir.Value, views []*ir.Node, known map[*ir.Value]*ir.Value) *ir.Value {
	if known[v] != nil {
		return known[v]
	}
	m.nodes++
	if m.nodes > largestPickedCone || v.Of.Varies() || m.pick.Out[0].Of.Varies() {
		return nil
	}
	switch n := v.Node; {
	case !m.isOpen(n, m.pick):
		known[v] = m.atLeaf(v, views)
	case isMere(n):
		known[v] = m.through(n.In[0], append([]*ir.Node{n}, views...), map[*ir.Value]*ir.Value{})
	default:
		in := make([]*ir.Value, len(n.In))
		for i, operand := range n.In {
			in[i] = m.through(operand, views, known)
			if in[i] == nil {
				return nil
			}
		}
		m.current, m.works = n, m.works || !lower.IsWidening(n)
		known[v] = m.add(n.Op, &n.Attrs, in...)[0]
	}
	return known[v]
}

// atLeaf picks from an old value as it is. It returns nil if that would take a store or a copy that is not made now.
func (m *movingPick) atLeaf(v *ir.Value, views []*ir.Node) *ir.Value {
	base := v
	for base.Node.Op.IsView() || lower.IsWidening(base.Node) {
		base = base.Node.In[0]
	}
	if lower.IsVirtual(base) {
		if base.Is(ir.Const) {
			// A narrow one is rounded before it is widened.
			return m.Cast(m.Full(base.Of.DType, m.pick.Out[0].Of.Shape, base.Node.Attrs.Float), v.Of.DType).(*ir.Value)
		}
	} else if isWhole := base.Of.Elements() >= v.Of.Elements(); m.regions[base.Node.ID] == m.regions[m.pick.ID] &&
		lower.IsFusible(base.Node) && (isWhole || m.summed[base.Node.ID] >= v.Of.Elements()) {
		return nil
	} else if isWhole {
		m.whole++
	}
	x := m.value(v)
	for _, view := range views {
		if !m.views.CanRead(view, 0, x) {
			return nil
		}
		x = m.add(view.Op, &view.Attrs, x)[0]
	}
	switch axis := m.pick.Attrs.Axis; {
	case m.pick.Op != ir.Gather:
		return m.add(m.pick.Op, &m.pick.Attrs, x)[0]
	case m.views.IsEvenAlong(x, axis):
		return m.Broadcast(m.Slice(x, axis, 0, 1), m.pick.Out[0].Of.Shape).(*ir.Value)
	case lower.IsVirtual(base):
		return nil
	}
	return m.add(ir.Gather, &m.pick.Attrs, x, m.value(m.pick.In[1]))[0]
}
