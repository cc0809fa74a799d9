package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// joinSteps speeds up what an unrolled recurrence leaves. A weight's gradient is a long sum of products of a few rows each,
// which would each read and write all of it: their operands are joined, for a few deep products. And a concatenation that is
// only rounded, as the gradient of a layer's gates is, has its parts rounded instead.
func joinSteps(g *ir.Graph, opts *Options) *ir.Graph {
	uses := countUses(g)
	isRounded := func(n *ir.Node) bool {
		return n.Op == ir.Cast && ir.IsNarrow(n.Attrs.DType) && n.In[0].Is(ir.Concat) && n.In[0].Of.DType == ir.Float32 && uses[n.In[0]] == 1
	}
	var runs map[*ir.Node]*productRun
	if opts.Budget == 0 && !opts.Offloads { // the operands live longer
		runs = findProductRuns(g, uses)
	}
	if len(runs) == 0 && !slices.ContainsFunc(g.Nodes, isRounded) {
		return g
	}
	r := newRewriter(g)
	return r.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		switch run := runs[n]; {
		case run != nil:
			return one(r.Add(r.value(run.total), r.joinProducts(run.products)))
		case isRounded(n):
			concat := r.value(n.In[0]).Node
			parts := make([]*ir.Value, len(concat.In))
			for i, part := range concat.In {
				parts[i] = r.Cast(part, n.Attrs.DType).(*ir.Value)
			}
			return r.add(ir.Concat, &concat.Attrs, parts...)
		}
		return r.keep(n)
	})
}

// productRun is products that are added to a total one after another.
type productRun struct {
	total    *ir.Value
	products []*ir.Node
	since    int // the ID of the first sum
}

// findProductRuns returns the long runs, by their last sums. A run lies within one backward pass, and its operands take no
// more than twice the memory of the total.
func findProductRuns(g *ir.Graph, uses useCounts) map[*ir.Node]*productRun {
	const fewestProducts = 8
	runs, interrupted := map[*ir.Node]*productRun{}, 0
	for _, n := range g.Nodes {
		if n.Op == ir.MatMul && !isLate(n) || n.Op.IsCollective() {
			interrupted = n.ID
		}
		if n.Op != ir.Add || n.Out[0].Of.DType != ir.Float32 {
			continue
		}
		total, product := n.In[0], n.In[1].Node
		if product.Op != ir.MatMul || len(product.In) != 2 || uses[n.In[1]] != 1 || n.In[1].Of.Rank() != 2 ||
			product.In[0].Of.Varies() || product.In[1].Of.Varies() {
			continue
		}
		most := int(2 * total.Of.Bytes() / (product.In[0].Of.Bytes() + product.In[1].Of.Bytes()))
		run := runs[total.Node]
		if run != nil && uses[total] == 1 && run.since > interrupted && len(run.products) < most && isLike(product, run.products[0]) {
			delete(runs, total.Node)
		} else {
			run = &productRun{total: total, since: n.ID}
		}
		run.products, runs[n] = append(run.products, product), run
	}
	for n, run := range runs {
		if len(run.products) < fewestProducts {
			delete(runs, n)
		}
	}
	return runs
}

func isLike(a, b *ir.Node) bool {
	return a.Attrs == b.Attrs && a.In[0].Of == b.In[0].Of && a.In[1].Of == b.In[1].Of
}

// joinProducts is the sum of some old products, as one product. Each operand is joined with its depth first, so that the parts are dense.
func (r *rewriter) joinProducts(products []*ir.Node) ir.Val {
	var left, right []ir.Val
	for _, n := range products {
		a, b := ir.Val(r.value(n.In[0])), ir.Val(r.value(n.In[1]))
		if n.Attrs.Has(ir.TransposeRight) {
			b = r.Transpose(b)
		}
		left, right = append(left, r.Transpose(a)), append(right, b)
	}
	return r.MatMul(r.Transpose(r.With(ir.Concat, ir.Attrs{}, left...)), r.With(ir.Concat, ir.Attrs{}, right...), false, ir.Float32)
}
