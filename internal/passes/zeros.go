package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// zeroSigns knows where adding +0 may be left out. That addition changes one number alone: it turns -0 into +0.
type zeroSigns struct {
	// By node ID: the sign of a zero among its results may reach an output, and a zero among them may be -0.
	seen, negative []bool
}

// findZeroSigns errs towards keeping the addition: an op that it does not know may make -0, and shows its sign.
func findZeroSigns(g *ir.Graph) zeroSigns {
	z := zeroSigns{make([]bool, len(g.Nodes)), make([]bool, len(g.Nodes))}
	for id, n := range g.Nodes {
		z.negative[id] = z.mayGiveNegativeZero(n)
	}
	for _, out := range g.Outputs {
		z.seen[out.Value.Node.ID] = true
	}
	for id := len(g.Nodes) - 1; id >= 0; id-- {
		for i, v := range g.Nodes[id].In {
			z.seen[v.Node.ID] = z.seen[v.Node.ID] || z.shows(g.Nodes[id], i)
		}
	}
	return z
}

// mayGiveNegativeZero needs the answers for the node's operands. A product or a sum starts from +0, so it
// neither gives a -0 nor tells one from +0.
func (z zeroSigns) mayGiveNegativeZero(n *ir.Node) bool {
	switch {
	case n.Op == ir.Sum, takesAddend(n):
		return false
	case n.Op == ir.Const:
		return !isZeros(n.Out[0])
	case n.Op == ir.Add:
		return z.negative[n.In[0].Node.ID] && z.negative[n.In[1].Node.ID]
	case n.Op.IsView(), lower.IsWidening(n), n.Op == ir.ScatterAdd:
		return z.negative[n.In[0].Node.ID]
	}
	return true
}

// shows reports whether the sign of a zero in a node's operand may reach an output that way.
func (z zeroSigns) shows(n *ir.Node, operand int) bool {
	switch n.Op {
	case ir.Sum, ir.SumSquares, ir.ArgSort:
		return false
	case ir.MatMul, ir.GroupedMatMul, ir.GroupedOuter:
		return operand == lower.UpdatedOperand(n) && z.seen[n.ID]
	case ir.Add, ir.Sub, ir.Mul, ir.Neg, ir.Cast, ir.Select, ir.Concat, ir.Gather, ir.ScatterAdd,
		ir.Rotary, ir.Dropout, ir.NormGrad, ir.GELUGrad, ir.SiLUGrad:
		return z.seen[n.ID] // it can change the sign of a zero in the result, and no more
	}
	return !n.Op.IsView() || z.seen[n.ID]
}

// matters reports whether an output may change if x, which a sum adds to +0, is taken as it is.
func (z zeroSigns) matters(x *ir.Value, sum *ir.Node) bool {
	return x.Of.DType.IsFloat() && z.negative[x.Node.ID] && z.seen[sum.ID]
}
