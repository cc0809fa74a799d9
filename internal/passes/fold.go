package passes

import (
	"slices"
	"sort"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// thinness is how many times narrower than its neighbour a product must be to count as thin, as those of a low-rank
// adapter are. Such a product takes as long as its traffic does, while a deep one hides traffic behind its arithmetic.
const thinness = 10

// foldThinProducts finds sums that have both thin and deep bfloat16 products among their terms. It has the thin ones
// write first and a deep one add itself to that, so no kernel is left to add them, and the backward pass keeps one tensor.
// The deep product is then rounded once, with the sum, instead of before it.
func foldThinProducts(g *ir.Graph, _ *Options) *ir.Graph {
	f := &folder{
		uses: countUses(g), inSum: map[*ir.Node]bool{}, links: map[*ir.Node]link{}, folded: map[*ir.Value]bool{}, after: map[*ir.Node]int{},
	}
	for _, n := range slices.Backward(g.Nodes) {
		if n.Op == ir.Add && !f.inSum[n] {
			f.chain(f.termsOf(n))
		}
	}
	if len(f.folded) == 0 {
		return g
	}
	r := newRewriter(g)
	isFolded := func(v *ir.Value) bool { return f.folded[v] }
	return r.rewrite(postponed(g, f.after), func(n *ir.Node) []*ir.Value {
		if l, linked := f.links[n]; linked {
			return one(l.emit(r))
		}
		if !slices.ContainsFunc(n.In, isFolded) {
			return r.keep(n)
		}
		if rest := slices.DeleteFunc(slices.Clone(n.In), isFolded); len(rest) > 0 {
			return one(r.value(rest[0]))
		}
		f.folded[n.Out[0]] = true
		return nil
	})
}

type folder struct {
	uses   useCounts
	inSum  map[*ir.Node]bool  // additions within a larger sum
	links  map[*ir.Node]link  // by the node of the term
	folded map[*ir.Value]bool // values that drop out of their sums
	after  map[*ir.Node]int   // as for postponed
}

// term is a value that only one sum reads: a product, one times a scalar, or products side by side.
type term struct {
	value   *ir.Value
	product *ir.Node  // nil for products side by side
	scalar  *ir.Value // or nil
	depth   int
}

// link is a term, and the value that its product starts from, or nil.
type link struct {
	term
	addend *ir.Value
}

// termsOf lists, in the graph's order, the terms of a sum that may hold other sums, reshapes and casts to float32.
func (f *folder) termsOf(sum *ir.Node) (terms []term) {
	for open := slices.Clone(sum.In); len(open) > 0; open = open[1:] {
		switch v := open[0]; {
		case f.uses[v] > 1 || isLate(v.Node) != isLate(sum):
		case v.Is(ir.Add) || v.Is(ir.Reshape) || lower.IsWidening(v.Node):
			f.inSum[v.Node], open = true, append(open, v.Node.In...)
		case v.Of.DType == ir.BFloat16:
			if t := f.asTerm(v); t.depth > 0 {
				terms = append(terms, t)
			}
		}
	}
	slices.SortFunc(terms, func(a, b term) int { return a.value.Node.ID - b.value.Node.ID })
	return terms
}

// asTerm gives no depth to a value that is no term.
func (f *folder) asTerm(v *ir.Value) term {
	t, n := term{value: v}, v.Node
	switch n.Op {
	case ir.Concat:
		for _, part := range n.In {
			if product := f.productOf(part); product != nil {
				t.depth = max(t.depth, depthOf(product))
			} else if !isZeros(part) {
				return term{}
			}
		}
	case ir.Mul:
		t.product, t.scalar = f.scaledProduct(v)
	case ir.Cast: // a Go number multiplies in float32
		t.product, t.scalar = f.scaledProduct(n.In[0])
	default:
		t.product = f.productOf(v)
	}
	isTurned := func(operand *ir.Value) bool { return operand.Of.IsTurned() } // no loop can scale such a one
	if t.product != nil && (t.scalar == nil || !slices.ContainsFunc(t.product.In, isTurned)) {
		t.depth = depthOf(t.product)
	}
	return t
}

// scaledProduct returns the factors of v, if they are a bfloat16 product and a scalar.
func (f *folder) scaledProduct(v *ir.Value) (product *ir.Node, scalar *ir.Value) {
	if !v.Is(ir.Mul) || f.uses[v] > 1 {
		return nil, nil
	}
	for i, factor := range v.Node.In {
		other := v.Node.In[1-i]
		if lower.IsWidening(other.Node) && f.uses[other] == 1 {
			other = other.Node.In[0]
		}
		if factor.Is(ir.Broadcast) && factor.Node.In[0].Of.Rank() == 0 && other.Of.DType == ir.BFloat16 {
			return f.productOf(other), factor.Node.In[0]
		}
	}
	return nil, nil
}

func (f *folder) productOf(v *ir.Value) *ir.Node {
	v = f.uses.sole(v)
	if v == nil || !v.Is(ir.MatMul) && !v.Is(ir.GroupedMatMul) || !takesAddend(v.Node) {
		return nil
	}
	return v.Node
}

func depthOf(product *ir.Node) int { return product.In[0].Of.Dim(-1) }

// chain gives each thin term to the nearest deep product. The thin terms of one product add to each other in turn.
func (f *folder) chain(terms []term) {
	isPlain := func(t term) bool { return t.product != nil && t.scalar == nil }
	deepest := 0
	for _, t := range terms {
		if isPlain(t) {
			deepest = max(deepest, t.depth)
		}
	}
	isThin := func(t term) bool { return t.depth*thinness <= deepest }
	deep := slices.DeleteFunc(slices.Clone(terms), func(t term) bool { return isThin(t) || !isPlain(t) })
	for _, t := range terms {
		if !isThin(t) {
			continue
		}
		id := t.value.Node.ID
		next := sort.Search(len(deep)-1, func(i int) bool { return deep[i].product.ID+deep[i+1].product.ID >= 2*id })
		host := deep[next]
		earlier := f.links[host.product].addend
		if t.product != nil {
			// Nothing comes between the two, so that a back end can run them as one.
			f.links[t.value.Node], f.after[t.value.Node] = link{t, earlier}, host.product.ID-1
		} else if earlier != nil {
			continue
		}
		f.links[host.product], f.after[host.product], f.folded[t.value] = link{host, t.value}, id, true
	}
}

// emit moves a scalar to the smaller of the product's operands.
func (l link) emit(r *rewriter) ir.Val {
	in := r.operands(l.product)
	if l.scalar != nil {
		smaller := &in[0]
		if in[1].Of.Elements() < in[0].Of.Elements() {
			smaller = &in[1]
		}
		x := r.Cast(*smaller, l.scalar.Of.DType)
		*smaller = r.Cast(r.Mul(x, r.Spread(r.value(l.scalar), x)), ir.BFloat16).(*ir.Value)
	}
	if l.addend != nil {
		in = append(in, r.Reshape(r.value(l.addend), l.product.Out[0].Of.Shape).(*ir.Value))
	}
	return r.Reshape(r.add(l.product.Op, &l.product.Attrs, in...)[0], l.value.Of.Shape)
}

// postponed orders a graph's nodes so that each key of after runs no earlier than just after the node with that ID. What
// reads it moves along, and collectives and calls of Go code keep their order.
func postponed(g *ir.Graph, after map[*ir.Node]int) []*ir.Node {
	places, lastEffect := make([]int, len(g.Nodes)), 0
	for id, n := range g.Nodes {
		place := 2 * id
		if other, moves := after[n]; moves {
			place = max(place, 2*other+1)
		}
		for _, v := range n.In {
			place = max(place, places[v.Node.ID])
		}
		if n.Op.IsCollective() || n.Op == ir.HostCall {
			place = max(place, lastEffect)
			lastEffect = place
		}
		places[id] = place
	}
	return slices.SortedStableFunc(slices.Values(g.Nodes), func(a, b *ir.Node) int { return places[a.ID] - places[b.ID] })
}
