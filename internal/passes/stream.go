package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// streamScatters cuts a scatter of gathered rows, as a graph network's messages are, into pieces that stay in the cache. The rows
// are then never stored whole. The pieces are added in their order, so every result keeps its bits.
func streamScatters(g *ir.Graph, opts *Options) *ir.Graph {
	const fewestPieces, mostPieces = 8, 64
	cache := opts.Target.CacheBytes
	isLarge := func(n *ir.Node) bool {
		return n.Op == ir.ScatterAdd && n.Attrs.Axis == 0 && !n.In[2].Of.Varies() && n.In[2].Of.Bytes() >= fewestPieces*cache &&
			n.In[2].Of.Dim(0) > 2*n.In[0].Of.Dim(0)
	}
	if cache == 0 || opts.Target.LoopsScatter || opts.Mode != Fused || !slices.ContainsFunc(g.Nodes, isLarge) {
		return g
	}
	s := streamer{newRewriter(g), countUses(g)}
	return s.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		if !isLarge(n) || !s.gathers(n.In[2], largestCone) {
			return s.keep(n)
		}
		rows, total := n.In[2].Of.Dim(0), s.value(n.In[0])
		pieces := min(int(n.In[2].Of.Bytes()/cache), mostPieces)
		for start, size := 0, (rows+pieces-1)/pieces; start < rows; start += size {
			end := min(start+size, rows)
			total = s.add(n.Op, &n.Attrs, total, s.slice(n.In[1], start, end), s.piece(n.In[2], start, end, largestCone))[0]
		}
		return one(total)
	})
}

type streamer struct {
	*rewriter
	uses useCounts
}

// isOpen reports whether a value that nothing else reads can be computed row by row from its operands' rows.
func (s streamer) isOpen(v *ir.Value, depth int) bool {
	n := v.Node
	return depth > 0 && s.uses[v] == 1 && (n.Op.IsElementwise() || n.Op == ir.Gather && n.Attrs.Axis == 0 ||
		n.Op == ir.Reshape && n.In[0].Of.Rank() > 0 && n.In[0].Of.Dim(0) == v.Of.Dim(0))
}

func (s streamer) gathers(v *ir.Value, depth int) bool {
	return s.isOpen(v, depth) && (v.Is(ir.Gather) || slices.ContainsFunc(v.Node.In, func(x *ir.Value) bool { return s.gathers(x, depth-1) }))
}

func (s streamer) slice(v *ir.Value, start, end int) *ir.Value {
	if v.Is(ir.Const) {
		return s.Full(v.Of.DType, v.Of.With(0, end-start), v.Node.Attrs.Float).(*ir.Value)
	}
	return s.Slice(s.value(v), 0, start, end).(*ir.Value)
}

// piece computes some rows of an old value.
func (s streamer) piece(v *ir.Value, start, end, depth int) *ir.Value {
	n := v.Node
	switch {
	case !s.isOpen(v, depth):
		return s.slice(v, start, end)
	case n.Op == ir.Gather:
		return s.add(n.Op, &n.Attrs, s.value(n.In[0]), s.slice(n.In[1], start, end))[0]
	case n.Op == ir.Reshape:
		return s.Reshape(s.piece(n.In[0], start, end, depth-1), v.Of.With(0, end-start)).(*ir.Value)
	}
	in := make([]*ir.Value, len(n.In))
	for i, operand := range n.In {
		in[i] = s.piece(operand, start, end, depth-1)
	}
	return s.add(n.Op, &n.Attrs, in...)[0]
}
