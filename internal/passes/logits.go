package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// logits is a product whose rows go into a softmax, and all the work that must follow each chunk of those rows if no value of
// its size is ever to be whole.
type logits struct {
	product *ir.Node
	rows    int
	members []*rowOp // by node ID; nil for the others
	// chunked has the members' results that are about as large as the logits. The others are joined or summed.
	chunked map[*ir.Value]bool
	later   []bool // by node ID: it is no member, but needs a member's result
}

// logitProducts lists the products that feed a softmax in any form, or its gradient, and then those of any other loss.
func logitProducts(g *ir.Graph) (products []*ir.Node) {
	visited := make([]bool, len(g.Nodes))
	for _, head := range g.Nodes {
		if !slices.Contains([]ir.Op{ir.CrossEntropy, ir.CrossEntropyGrad, ir.Softmax, ir.SoftmaxGrad, ir.Exp}, head.Op) {
			continue
		}
		for n := head.In[0].Node; !visited[n.ID]; {
			visited[n.ID] = true
			if n.Op == ir.MatMul && len(n.In) == 2 && n.Out[0].Of.Rank() == 2 {
				products = append(products, n)
			}
			operand := slices.IndexFunc(n.In, func(in *ir.Value) bool { return !in.Is(ir.Const) && !in.Is(ir.Broadcast) })
			if operand >= 0 && (keepsRows(n) || n.Op == ir.Slice) {
				n = n.In[operand].Node
			}
		}
	}
	return append(products, reducedProducts(g, visited)...)
}

// reducedProducts lists the products, apart from those visited, whose wide rows the forward pass reduces to one number each, or
// to one in all, with no product on the way. The width tells them from a layer's, whose result a norm may reduce.
func reducedProducts(g *ir.Graph, visited []bool) (products []*ir.Node) {
	const leastWidening = 4
	var pending []*ir.Value
	for _, n := range g.Nodes {
		if reduces := n.Op.Class() == ir.Reducing || n.Op == ir.Gather; reduces && !isLate(n) && n.In[0].Of.Rank() > 0 &&
			n.Out[0].Of.Elements()*n.In[0].Of.Dim(-1) <= n.In[0].Of.Elements() {
			pending = append(pending, n.In[0])
		}
	}
	for i := 0; i < len(pending); i++ {
		v := pending[i]
		n := v.Node
		if visited[n.ID] {
			continue
		}
		visited[n.ID] = true
		switch {
		case n.Op == ir.MatMul:
			if len(n.In) == 2 && v.Of.Rank() == 2 && v.Of.Dim(1) >= leastWidening*n.In[0].Of.Dim(1) {
				products = append(products, n)
			}
		case movesRows(n) || keepsRows(n):
			for _, in := range n.In {
				if in.Of.Elements() >= v.Of.Elements() {
					pending = append(pending, in)
				}
			}
		}
	}
	return products
}

// keepsRows reports whether a node makes each row along its last axis from the same row of its first operand, with no product
// and no reduction to a few numbers.
func keepsRows(n *ir.Node) bool {
	if len(n.Out) != 1 || !movesRows(n) && !n.Op.IsComposite() {
		return false
	}
	op := cutResult(n.Out[0], leadingAxes(n.Out[0]))
	return op != nil && op.in[0] == leadingAxes(n.In[0])
}

func movesRows(n *ir.Node) bool {
	return n.Op.IsElementwise() || n.Op.IsView() || n.Op.Class() == ir.Join
}

// findLogits returns nil if something needs the logits whole, or needs all their chunks before it can do one.
func findLogits(g *ir.Graph, product *ir.Node) *logits {
	l := logitsOf(g, product)
	if l == nil {
		return nil
	}
	// Other logits that the members read, such as a teacher's, may have further readers. They then go in the same chunks.
	var others []*ir.Node
	for _, op := range l.members {
		for i := 0; op != nil && op.Op != ir.MatMul && i < len(op.In); i++ {
			if v := op.In[i]; l.members[v.Node.ID] == nil && op.in[i].exist() && 2*v.Of.Elements() >= product.Out[0].Of.Elements() {
				others = append(others, productsBehind(v)...)
			}
		}
	}
	others = slices.DeleteFunc(others, func(n *ir.Node) bool { return n.Out[0].Of.Dim(0) != l.rows })
	if len(others) == 0 {
		return l
	}
	return cmp.Or(logitsOf(g, product, others...), l)
}

// productsBehind lists the products whose rows reach a value through ops that work on each row alone.
func productsBehind(v *ir.Value) (products []*ir.Node) {
	seen := map[*ir.Value]bool{}
	for pending := []*ir.Value{v}; len(pending) > 0; pending = pending[1:] {
		switch n := pending[0].Node; {
		case n.Op == ir.MatMul && len(n.In) == 2 && n.Out[0].Of.Rank() == 2:
			products = append(products, n)
		case movesRows(n) || keepsRows(n):
			for _, in := range n.In {
				if in.Of.Elements() >= v.Of.Elements() && !seen[in] {
					pending, seen[in] = append(pending, in), true
				}
			}
		}
	}
	return products
}

// logitsOf is findLogits for products that go together.
func logitsOf(g *ir.Graph, product *ir.Node, others ...*ir.Node) *logits {
	l := &logits{
		product: product, rows: product.Out[0].Of.Dim(0), chunked: map[*ir.Value]bool{},
		members: make([]*rowOp, len(g.Nodes)), later: make([]bool, len(g.Nodes)),
	}
	first := product.ID
	for _, n := range append(others, product) {
		l.chunked[n.Out[0]], l.members[n.ID], first = true, cutResult(n.Out[0], leadingAxes(n.Out[0])), min(first, n.ID)
		if l.members[n.ID] == nil {
			return nil
		}
	}
	isChunked := func(out ir.Output) bool { return l.chunked[out.Value] }
	if !l.addReaders(g.Nodes[first+1:]) || slices.ContainsFunc(g.Outputs, isChunked) {
		return nil
	}
	l.addOperands(g)
	for _, op := range l.members {
		if op != nil && (!l.canFollowChunks(op) || !l.varyAlike(op.In, op.in) || !l.varyAlike(op.Out, op.out)) {
			return nil
		}
	}
	return l
}

// addReaders takes in every node that reads a chunked value, and reports whether they all can work on its rows.
func (l *logits) addReaders(nodes []*ir.Node) bool {
	const fewShare = 16 // of a row of logits
	// The ranks of a mesh may chunk differently, so no move between layouts may change places with another collective.
	anyWaits, moveWaits := false, false
	for _, n := range nodes {
		if l.members[n.ID] != nil {
			continue
		}
		i := slices.IndexFunc(n.In, func(v *ir.Value) bool { return l.chunked[v] })
		if i < 0 {
			l.later[n.ID] = slices.ContainsFunc(n.In, func(v *ir.Value) bool { return l.members[v.Node.ID] != nil || l.later[v.Node.ID] })
			if isMove := n.Attrs.Has(ir.Moves); n.Op.IsCollective() && (l.later[n.ID] || moveWaits || anyWaits && isMove) {
				l.later[n.ID], anyWaits, moveWaits = true, true, moveWaits || isMove
			}
			continue
		}
		op := cutOperand(n, i, l.rowsOf(n.In[i]))
		if op == nil {
			return false
		}
		l.members[n.ID] = op
		for _, v := range n.Out {
			isLarge := movesRows(n) || v.Of.Elements() > l.product.Out[0].Of.Elements()/fewShare
			l.chunked[v] = op.out[v.Index].exist() && v.Of.Elements() > l.rows && isLarge && n.Op != ir.MatMul
		}
	}
	return true
}

// addOperands takes in the work on rows that the members need: what follows from a member's result, such as a row's maximum
// spread over it again, and what is as large as the logits and serves only members, such as the gradient of a gather.
func (l *logits) addOperands(g *ir.Graph) {
	otherUses, wanted := countUses(g), map[*ir.Value]rowAxes{}
	for id, n := range slices.Backward(g.Nodes) {
		for _, v := range n.Out {
			isLarge := 2*v.Of.Elements() >= l.product.Out[0].Of.Elements() && !n.Op.IsSource() && n.Op != ir.Broadcast
			if l.members[id] == nil && (l.later[id] || isLarge && len(n.Out) == 1 && otherUses[v] == 0) {
				l.members[id] = cutResult(v, wanted[v])
			}
		}
		op := l.members[id]
		if op == nil {
			continue
		}
		l.later[id] = false
		for i, v := range n.In {
			if n.Op != ir.MatMul { // a product's operands are no logits, however large
				otherUses[v]--
			}
			wanted[v] = op.in[i]
		}
	}
}

// varies reports whether the number of rows does.
func (l *logits) varies() bool { return l.product.Out[0].Of.Varies() }

// varyAlike reports whether the rows of some values vary just if those of the logits do, and are no chunk that may be empty.
func (l *logits) varyAlike(values []*ir.Value, rows []rowAxes) bool {
	for i, v := range values {
		switch of := &v.Of; {
		case of.Length().Skip > 0:
			return false
		case !rows[i].exist():
		case of.Varies() != l.varies(), of.Varies() && of.VaryingAxis() != rows[i].from, of.IsTurned() && rows[i].to > rows[i].from+1:
			return false
		}
	}
	return l.rows <= math.MaxInt32 || !l.varies()
}

func (l *logits) rowsOf(v *ir.Value) rowAxes { return l.members[v.Node.ID].out[v.Index] }

// canFollowChunks reports whether each of a member's operands is there before the first chunk, or is made chunk by chunk.
func (l *logits) canFollowChunks(op *rowOp) bool {
	for i, v := range op.In {
		if l.later[v.Node.ID] || l.members[v.Node.ID] != nil && (!op.in[i].exist() || op.in[i] != l.rowsOf(v)) {
			return false
		}
	}
	return op.cut != ir.Parallel || !slices.Contains(op.out, rowAxes{})
}
