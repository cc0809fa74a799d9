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
	var sums map[*ir.Node][]*ir.Node
	if opts.Budget == 0 && !opts.Offloads { // the operands live longer
		runs, sums = findProductRuns(g, uses), findSumRuns(g, uses)
	}
	stacked := map[*ir.Node]ir.Val{}
	if len(runs)+len(sums) == 0 && !slices.ContainsFunc(g.Nodes, isRounded) {
		return g
	}
	r := newRewriter(g)
	return r.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		switch run := runs[n]; {
		case run != nil && run.stack != nil:
			stacked[run.stack] = r.stackOf(run.stack)
			return one(r.multiplyStack(run, stacked[run.stack]))
		case stacked[n] != nil:
			return one(r.Reshape(stacked[n], n.Out[0].Of.Shape))
		case run != nil:
			return one(r.Add(r.value(run.total), r.joinProducts(run.products)))
		case sums[n] != nil:
			return one(r.sumTogether(sums[n]))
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

const fewestProducts = 8

// productRun is products that are added to a total one after another.
type productRun struct {
	total    *ir.Value
	products []*ir.Node
	since    int // the ID of the first sum
	// stack, if not nil, has the transposes of the products' left operands side by side, in their order. There is then no total.
	stack *ir.Node
}

// findProductRuns returns the long runs, by their last sums. A run lies within one backward pass, and its operands take no
// more than twice the memory of the total.
func findProductRuns(g *ir.Graph, uses useCounts) map[*ir.Node]*productRun {
	runs, interrupted := findStackedRuns(g, uses), 0
	taken := map[*ir.Node]bool{}
	for _, run := range runs {
		for _, product := range run.products {
			taken[product] = true
		}
	}
	for _, n := range g.Nodes {
		if n.Op == ir.MatMul && !isLate(n) || n.Op.IsCollective() {
			interrupted = n.ID
		}
		if n.Op != ir.Add || n.Out[0].Of.DType != ir.Float32 {
			continue
		}
		total, product := n.In[0], n.In[1].Node
		if !isTerm(n.In[1], uses) || taken[product] {
			continue
		}
		most := int(2 * total.Of.Bytes() / (product.In[0].Of.Bytes() + product.In[1].Of.Bytes()))
		run := runs[total.Node]
		if run != nil && run.stack == nil && uses[total] == 1 && run.since > interrupted && len(run.products) < most && isLike(product, run.products[0]) {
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

// isTerm reports whether a value is a plain product of fixed matrices, with one use.
func isTerm(v *ir.Value, uses useCounts) bool {
	n := v.Node
	return n.Op == ir.MatMul && len(n.In) == 2 && uses[v] == 1 && v.Of.Rank() == 2 && !n.In[0].Of.Varies() && !n.In[1].Of.Varies()
}

// findStackedRuns returns the runs whose left operands a concatenation stores anyway, as it does the gradients of an LSTM's gates.
// Such a run is one product, which copies only its right operands.
func findStackedRuns(g *ir.Graph, uses useCounts) map[*ir.Node]*productRun {
	products, sums := map[*ir.Value]*ir.Node{}, map[*ir.Value]*ir.Node{} // by the matrix that each transposes; by its operands
	for _, n := range g.Nodes {
		if n.Op == ir.MatMul && isTerm(n.Out[0], uses) && n.In[0].Is(ir.Permute) && !n.Attrs.Has(ir.TransposeRight) {
			products[n.In[0].Node.In[0]] = n
		} else if n.Op == ir.Add && n.Out[0].Of.DType == ir.Float32 {
			sums[n.In[0]], sums[n.In[1]] = n, n
		}
	}
	runs := map[*ir.Node]*productRun{}
	for _, n := range g.Nodes {
		if n.Op != ir.Concat || n.Attrs.Axis != 1 || len(n.In) < fewestProducts {
			continue
		}
		run := &productRun{stack: n}
		for _, part := range n.In {
			matrix := matrixOf(part)
			if p := products[matrix]; p != nil && matrix.Of.Dim(0) == part.Of.Dim(0) && p.In[0].Node.Attrs.Order[0] == 1 &&
				(len(run.products) == 0 || isLike(p, run.products[0])) {
				run.products = append(run.products, p)
			}
		}
		if len(run.products) < len(n.In) {
			continue
		}
		ordered := slices.SortedFunc(slices.Values(run.products), func(a, b *ir.Node) int { return a.ID - b.ID })
		total := ordered[0].Out[0]
		for _, p := range ordered[1:] {
			if sum := sums[p.Out[0]]; total != nil && sum != nil && sum.In[0] == total && sum.In[1] == p.Out[0] && uses[total] == 1 {
				total = sum.Out[0]
			} else {
				total = nil
			}
		}
		if total != nil && total.Node.ID < n.ID {
			runs[total.Node] = run
		}
	}
	return runs
}

// matrixOf looks through the reshape that gives a part of a stack its axis.
func matrixOf(part *ir.Value) *ir.Value {
	if part.Is(ir.Reshape) {
		return part.Node.In[0]
	}
	return part
}

// stackOf is an old stack as a matrix, made as soon as its parts are there.
func (r *rewriter) stackOf(stack *ir.Node) ir.Val {
	parts := make([]ir.Val, len(stack.In))
	for i, part := range stack.In {
		parts[i] = r.value(matrixOf(part))
	}
	return r.With(ir.Concat, ir.Attrs{Axis: 1}, parts...)
}

// multiplyStack is the sum of a stacked run. Its depth has the positions of each row together.
func (r *rewriter) multiplyStack(run *productRun, stack ir.Val) ir.Val {
	right := make([]ir.Val, len(run.products))
	for i, n := range run.products {
		right[i] = r.value(n.In[1])
	}
	depth := stack.Type().Dim(0) * len(right)
	deep := func(x ir.Val) ir.Val { return r.Reshape(x, ir.Dims(depth, x.Type().Elements()/depth)) }
	return r.MatMul(r.Transpose(deep(stack)), deep(r.With(ir.Concat, ir.Attrs{Axis: 1}, right...)), false, ir.Float32)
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
