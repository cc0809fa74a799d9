package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// accumulateProducts has a float32 product add itself to a sum that is no longer needed, such as a gradient so far.
// That saves a buffer and a pass over it.
func accumulateProducts(g *ir.Graph, opts *Options) *ir.Graph {
	uses, overwritten := countUses(g), map[int]bool{}
	for _, out := range g.Outputs {
		overwritten[out.Over] = true
	}
	addends := map[*ir.Node]*ir.Value{}  // by product
	products := map[*ir.Node]*ir.Value{} // by the sum that the product replaces
	isSpare := func(v *ir.Value) bool {
		v = uses.sole(v)
		if v == nil {
			return false
		}
		n := v.Node
		return lower.IsOwnStep(n) && !decomposes(n.Op, &n.Attrs, n.In, opts.Target) || isFP8Product(n) && takesAddend(n) ||
			products[n] != nil || n.Op == ir.Input && overwritten[n.Attrs.Input]
	}
	for _, n := range g.Nodes {
		if n.Op != ir.Add || n.Out[0].Of.DType != ir.Float32 {
			continue
		}
		for i, v := range n.In {
			product, addend := uses.sole(v), n.In[1-i]
			if product == nil || !takesAddend(product.Node) || !isSpare(addend) {
				continue
			}
			addend = uses.sole(addend)
			if addend.Is(ir.Input) || addend.Node.ID < product.Node.ID {
				addends[product.Node], products[n] = addend, v
				break
			}
		}
	}
	if len(products) == 0 {
		return g
	}
	r := newRewriter(g)
	return r.rewrite(inputsFirst(g), func(n *ir.Node) []*ir.Value {
		if addend := addends[n]; addend != nil {
			in := append(r.operands(n), one(r.Reshape(r.value(addend), n.Out[0].Of.Shape))...)
			return r.add(n.Op, &n.Attrs, in...)
		}
		if product := products[n]; product != nil {
			return one(r.value(product))
		}
		return r.keep(n)
	})
}

func takesAddend(n *ir.Node) bool {
	if isFP8Product(n) {
		return n.Attrs.Has(ir.TransposeLeft) && (len(n.In) == 2 || n.Op == ir.FP8Grouped && len(n.In) == 3)
	}
	return (n.Op == ir.MatMul || n.Op == ir.GroupedMatMul || n.Op == ir.GroupedOuter) && lower.UpdatedOperand(n) < 0
}

// inputsFirst moves the inputs to the front, since capture adds each only where it is first read.
func inputsFirst(g *ir.Graph) []*ir.Node {
	nodes := make([]*ir.Node, 0, len(g.Nodes))
	for _, inputs := range []bool{true, false} {
		for _, n := range g.Nodes {
			if (n.Op == ir.Input) == inputs {
				nodes = append(nodes, n)
			}
		}
	}
	return nodes
}
