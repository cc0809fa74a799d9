package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// mostPutOff bounds the steps that a product waits for a move, since it holds its operands meanwhile.
const mostPutOff = 16

// hideMoves puts off products that nothing needs yet, such as the gradients of weights, to run beside a move that would leave the
// rank idle. It keeps the order of collectives, so each rank may choose for itself.
func hideMoves(g *ir.Graph, opts *Options) *ir.Graph {
	if opts.choice.lateGathers || !slices.ContainsFunc(g.Nodes, lower.IsMove) {
		return g
	}
	deadlines := slices.Repeat([]int{len(g.Nodes)}, len(g.Nodes)) // by node ID, the first step of its own that needs the node
	for id, n := range slices.Backward(g.Nodes) {
		needed := deadlines[id]
		if lower.IsOwnStep(n) {
			needed = id
		}
		for _, v := range n.In {
			deadlines[v.Node.ID] = min(deadlines[v.Node.ID], needed)
		}
	}
	// This follows the graph at nominal rates. Node i has the position 2i, which leaves a position after each move.
	positions, arrivals := make([]int, len(g.Nodes)), make([]float64, len(g.Nodes))
	var recent []*ir.Node // the steps that compute
	var now, sent float64
	var moves []int // the IDs of those that have started since their lane was last idle
	for id, n := range g.Nodes {
		positions[id] = 2 * id
		for _, v := range n.In {
			arrivals[id] = max(arrivals[id], arrivals[v.Node.ID])
		}
		switch {
		case lower.IsMove(n):
			if sent <= now {
				moves = moves[:0]
			}
			moves, sent = append(moves, id), max(now, sent)+secondsToMove(n, opts.Target)
			arrivals[id] = sent
			continue
		case n.Op.IsView() || n.Op.IsCollective():
			continue
		}
		for _, product := range slices.Backward(recent[max(len(recent)-mostPutOff, 0):]) {
			if arrivals[id] <= now {
				break
			}
			before, _ := slices.BinarySearch(moves, deadlines[product.ID]) // so many start before it is needed
			isSpare := isProduct(product) && before > 0 && product.ID < moves[0] && positions[product.ID] == 2*product.ID
			// A move that is much shorter than the product is not worth its operands' memory.
			if seconds := arithmeticOf(product).seconds(opts.Target); isSpare && arrivals[id]-now > seconds/16 {
				positions[product.ID], now = 2*moves[before-1]+1, now+seconds
			}
		}
		now = max(now, arrivals[id])
		if lower.IsOwnStep(n) {
			recent, now = append(recent, n), now+arithmeticOf(n).seconds(opts.Target)
		}
	}
	for id, n := range g.Nodes {
		for _, v := range n.In {
			positions[id] = max(positions[id], positions[v.Node.ID])
		}
	}
	order := slices.Clone(g.Nodes)
	slices.SortStableFunc(order, func(a, b *ir.Node) int { return positions[a.ID] - positions[b.ID] })
	r := newRewriter(g)
	return r.rewrite(order, r.keep)
}

func isProduct(n *ir.Node) bool {
	return isFP8Product(n) || slices.Contains([]ir.Op{ir.MatMul, ir.ScaledMatMul, ir.GroupedMatMul, ir.GroupedOuter, ir.ScaledGrouped}, n.Op)
}

// secondsToMove is a nominal time. A group that reaches further than most hosts takes the links between them.
func secondsToMove(n *ir.Node, t *plan.Target) float64 {
	const ranksOnAHost, networkSlowdown = 8, 8
	ranks := int64(n.Attrs.Ranks.Size)
	seconds := linkSlowdown * Work{Bytes: max(n.In[0].Of.Bytes(), n.Out[0].Of.Bytes()) * (ranks - 1) / ranks}.seconds(t)
	reach := int(ranks)
	if group, ok := n.Attrs.Ranks.Comm.(interface{ InJob() []int }); ok && group.InJob() != nil {
		reach = slices.Max(group.InJob()) - slices.Min(group.InJob()) + 1
	}
	if reach > ranksOnAHost {
		return networkSlowdown * seconds
	}
	return seconds
}

// splitProducts computes a product by runs of columns, where a mesh adds its terms up in such pieces; see package place. Each
// piece then travels while the next is computed. Every element is the same sum as before.
func splitProducts(g *ir.Graph, _ *Options) *ir.Graph {
	isPiece, pieces := map[*ir.Node]bool{}, map[*ir.Value]int{}
	for _, n := range g.Nodes {
		if n.Op != ir.ReduceScatter || !lower.IsMove(n) {
			continue
		}
		from := n.In[0].Node
		isColumns := func() bool { return from.Op == ir.Slice && from.Attrs.Axis == from.In[0].Of.Rank()-1 }
		for !isColumns() && (from.Op.IsView() || from.Op.IsElementwise() || from.Op == ir.Gather || from.Op == ir.Concat) {
			from = from.In[0].Node
		}
		if isColumns() && !isPiece[from] && from.Attrs.Flags == 0 {
			isPiece[from] = true
			pieces[from.In[0]]++
		}
	}
	if len(isPiece) == 0 {
		return g
	}
	r, uses := newRewriter(g), countUses(g)
	// columns takes an old value that has no other readers than these.
	var columns func(v *ir.Value, readers, start, end int) *ir.Value
	columns = func(v *ir.Value, readers, start, end int) *ir.Value {
		n, last := v.Node, v.Of.Rank()-1
		switch in := r.operands(n); {
		case uses[v] != readers || v.Of.VaryingAxis() == last:
		case n.Op == ir.Reshape && n.In[0].Of.Rank() > 0 && n.In[0].Of.Dim(-1) == v.Of.Dim(-1):
			return r.Reshape(columns(n.In[0], 1, start, end), ir.Dims(append(v.Of.Slice()[:last:last], end-start)...)).(*ir.Value)
		case n.Op.IsElementwise():
			for i, operand := range n.In {
				in[i] = columns(operand, 1, start, end)
			}
			return r.add(n.Op, &n.Attrs, in...)[0]
		case n.Op == ir.MatMul, n.Op == ir.ScaledMatMul && n.Attrs.Has(ir.TransposeRight): // a run of a weight's codes must be dense
			axis := last
			if n.Attrs.Has(ir.TransposeRight) {
				axis--
			}
			in[1] = r.Slice(in[1], axis, start, end).(*ir.Value)
			if len(in) > 2 {
				in[2] = columns(n.In[2], 1, start, end)
			}
			return r.add(n.Op, &n.Attrs, in...)[0]
		}
		return r.Slice(r.value(v), last, start, end).(*ir.Value)
	}
	return r.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		if !isPiece[n] {
			return r.keep(n)
		}
		r.current = n.In[0].Node // whose site the pieces take
		return one(columns(n.In[0], pieces[n.In[0]], n.Attrs.Start, n.Attrs.End))
	})
}
