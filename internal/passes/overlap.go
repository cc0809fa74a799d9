package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// overlapCollectives orders nodes so that communication runs beside compute. Gathers of parameters start early, and
// the fusible work on a reduction's result waits until something needs it. Collectives move to the side of a step of its
// own, where they split no kernel.
func overlapCollectives(g *ir.Graph, opts *Options) *ir.Graph {
	if !slices.ContainsFunc(g.Nodes, func(n *ir.Node) bool { return n.Op.IsCollective() }) {
		return g
	}
	// Node i has the position 2i, which leaves a position between any two.
	sequence, after := intoWindows(g, sequenceOf(g, opts.Prefetch))
	positions := wantedPositions(g, opts.Prefetch, after)
	deadline := 2 * len(g.Nodes)
	for _, n := range slices.Backward(g.Nodes) {
		// Collectives that are not prefetched keep their order, since what one depends on may differ between ranks.
		if n.Op.IsCollective() && !isPrefetched(n) && after[n] == nil {
			deadline = min(deadline, positions[n.ID])
			positions[n.ID] = deadline
		}
		for _, v := range n.In {
			positions[v.Node.ID] = min(positions[v.Node.ID], positions[n.ID])
		}
	}
	// Within a position, work goes in the order in which its operands arrive. So the optimizer starts on the first buckets
	// while the last is still being reduced.
	arrival := make([]int, len(g.Nodes))
	for id, n := range g.Nodes {
		for _, v := range n.In {
			arrival[id] = max(arrival[id], arrival[v.Node.ID])
		}
		if lower.IsOwnStep(n) {
			arrival[id] = id
		}
	}
	order := slices.Clone(g.Nodes)
	slices.SortStableFunc(order, func(a, b *ir.Node) int {
		return cmp.Or(positions[a.ID]-positions[b.ID], arrival[a.ID]-arrival[b.ID])
	})
	r := newRewriter(g)
	return r.rewrite(inSequence(order, sequence), r.keep)
}

func isPrefetched(n *ir.Node) bool { return isParameterGather(n) && !n.Attrs.Has(ir.Pinned) }

// wantedPositions says where each node should go, before its readers have had their say. Some are to follow others.
func wantedPositions(g *ir.Graph, prefetch int, after map[*ir.Node]*ir.Node) []int {
	count := len(g.Nodes)
	nextCompute := make([]int, count+1)
	nextCompute[count] = count
	for id, n := range slices.Backward(g.Nodes) {
		nextCompute[id] = nextCompute[id+1]
		if lower.IsOwnStep(n) && !n.Op.IsCollective() {
			nextCompute[id] = id
		}
	}
	positions := make([]int, count)
	earliest := make([]int, count) // the first position after every step of its own that a node's results depend on
	// For results that come from a reduction through no step of its own, the position by which it has ended. Otherwise zero.
	reduced := make([]int, count)
	ended := endingPositions(g, nextCompute)
	needed, awaited := neededPositions(g, nextCompute), make([]int, count) // awaited is like reduced, but by a step's need
	var gathers []int
	for id, n := range g.Nodes {
		for _, v := range n.In {
			awaited[id] = max(awaited[id], awaited[v.Node.ID])
			earliest[id] = max(earliest[id], earliest[v.Node.ID])
			reduced[id] = max(reduced[id], reduced[v.Node.ID])
		}
		positions[id] = 2 * id
		switch {
		case isParameterGather(n):
			if before := max(len(gathers)-prefetch, 0); prefetch > 0 && len(gathers) > 0 && isPrefetched(n) {
				positions[id] = min(positions[id], max(2*nextCompute[gathers[before]]-1, earliest[id]))
			}
			gathers = append(gathers, id)
		case n.Op.IsCollective() && nextCompute[id] < count:
			positions[id] = 2*nextCompute[id] - 1
		case reduced[id] > 0 && sumsTokens(n):
			// Only a gradient needs it, maybe many micro-batches later, and it would hold its large operands until then.
			positions[id] = max(positions[id], awaited[id])
		case !lower.IsOwnStep(n) && reduced[id] > positions[id]:
			positions[id] = reduced[id]
		case !lower.IsOwnStep(n) && reduced[id] > 0:
			positions[id] = 2 * count
		}
		if move := after[n]; move != nil && n.Attrs.Has(ir.Again) {
			positions[id] = 2*nextCompute[move.ID] - 1
		} else if move != nil {
			positions[id] = max(positions[id], 2*nextCompute[move.ID]-1)
		}
		if lower.IsOwnStep(n) {
			earliest[id], reduced[id], awaited[id] = positions[id]+1, 0, 0
			if n.Op.Pattern().Keeps == ir.Reduced {
				reduced[id], awaited[id] = ended[id], needed[id]
			}
		}
	}
	return positions
}

// sumsTokens reports whether a node sums down columns in the backward pass, as the gradient of a bias or of a norm's weight does.
func sumsTokens(n *ir.Node) bool {
	if n.Op != ir.Sum || lower.IsOwnStep(n) || n.Site == nil || n.Site.Phase != ir.Gradient {
		return false
	}
	_, _, inner := lower.ReducedSpans(&n.Attrs, &n.In[0].Of)
	return inner > 1
}

// neededPositions has, for each node, that of the first step of its own that needs its results.
func neededPositions(g *ir.Graph, nextCompute []int) []int {
	positions := slices.Repeat([]int{2 * len(g.Nodes)}, len(g.Nodes))
	for id, n := range slices.Backward(g.Nodes) {
		own := positions[id]
		if n.Op.IsCollective() {
			own = 2*nextCompute[id] - 1
		} else if lower.IsOwnStep(n) {
			own = 2 * id
		}
		for _, v := range n.In {
			positions[v.Node.ID] = min(positions[v.Node.ID], own)
		}
	}
	return positions
}

// endingPositions has, for a collective at each node, a position at which the plan has waited for it in any case. Adding a
// reduced gradient to its sum costs no wait there, and frees its memory long before the end.
func endingPositions(g *ir.Graph, nextCompute []int) []int {
	count := len(g.Nodes)
	positions := make([]int, count)
	var later []int // the scattered buckets after a node, the last first
	for id, n := range slices.Backward(g.Nodes) {
		positions[id] = 2 * count
		if len(later) >= lower.ScattersInFlight {
			if next := nextCompute[later[len(later)-lower.ScattersInFlight]]; next < count {
				positions[id] = 2*next - 1
			}
		}
		if lower.IsScatteredBucket(n) {
			later = append(later, id)
		}
	}
	return positions
}
