package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// alignedRun is how many narrow floats make the 16 bytes at which tensor cores want rows to start and end.
const alignedRun = 8

// alignProducts pads the short, odd sides of large narrow products with zeros. The kernel that computes an operand then writes it
// padded, and readers of a result skip its padding. A long side is only stored with gaps; see lower.Views.
func alignProducts(g *ir.Graph, opts *Options) *ir.Graph {
	p := aligner{target: opts.Target, chosen: map[sideOf]margins{}, made: map[paddedKey]*ir.Value{}}
	if opts.Target.AlignedFrom == 0 || !slices.ContainsFunc(g.Nodes, p.suits) {
		return g
	}
	p.rewriter = newRewriter(g)
	uses := countUses(g)
	return p.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		product, isTurned := n, len(n.Out) == 1 && n.Out[0].Of.Rank() > 2 && isTranspose(n.Out[0]) && uses[n.In[0]] == 1
		if isTurned { // as the gradient of keys is, which is better made the way that it is read
			product = n.In[0].Node
		}
		if !p.suits(product) || isTurned && len(product.In) > 2 {
			return p.keep(n)
		}
		in := p.operands(product)
		a, b := storedMatrix(in[0], false), storedMatrix(in[1], product.Attrs.Has(ir.TransposeRight))
		if isTurned {
			a, b = matrix{b.Value, !b.isTurned}, matrix{a.Value, !a.isTurned}
		}
		return one(p.multiply(a, b, in[2:], product.Attrs.DType))
	})
}

func (p aligner) isOdd(side sideOf) bool {
	axis := side.Of.Rank() - 2 + side.axis
	return side.length()%alignedRun != 0 && side.length() < 8*p.target.RowAlignment && side.Of.VaryingAxis() != axis
}

// suits reports whether a node is a large narrow product with an odd side. In a batch of small matrices, the large one must have it.
func (p aligner) suits(n *ir.Node) bool {
	if n.Op != ir.MatMul || !ir.IsNarrow(n.In[0].Of.DType) {
		return false
	}
	all := []*ir.Value{n.In[0], n.In[1], n.Out[0]}
	isLarge := func(v *ir.Value) bool { return v.Of.Elements() >= p.target.AlignedFrom }
	isOdd := func(v *ir.Value) bool { return p.isOdd(sideOf{storedMatrix(v, false).Value, 1}) }
	if n.Out[0].Of.Rank() == 2 {
		return slices.ContainsFunc(all, isLarge) && slices.ContainsFunc(all, isOdd)
	}
	return slices.ContainsFunc(all, func(v *ir.Value) bool { return isLarge(v) && isOdd(v) }) &&
		!slices.ContainsFunc(all, func(v *ir.Value) bool { return storedMatrix(v, false).Is(ir.Broadcast) })
}

// multiply pads the sides along which some matrix lies in memory. The product adds itself to a total, if there is one.
func (p aligner) multiply(a, b matrix, total []*ir.Value, dtype ir.DType) ir.Val {
	var rows, depth, cols margins
	if p.isOdd(a.side(1)) && (!a.isTurned || b.isTurned) {
		depth = p.marginsOf(a.side(1), b.side(0))
	}
	if len(total) == 0 || dtype == ir.Float32 { // a total is added afterwards, which must not round twice
		if p.isOdd(a.side(0)) && a.isTurned {
			rows = p.marginsOf(a.side(0))
		}
		if p.isOdd(b.side(1)) {
			cols = p.marginsOf(b.side(1))
		}
	}
	in, attrs := []*ir.Value{p.padded(a, rows, depth), p.padded(b, depth, cols)}, &ir.Attrs{DType: dtype}
	if rows == (margins{}) && cols == (margins{}) {
		return p.add(ir.MatMul, attrs, append(in, total...)...)[0]
	}
	result := p.cut(p.cut(p.add(ir.MatMul, attrs, in...)[0], 2, rows), 1, cols)
	if len(total) > 0 {
		return p.Add(total[0], result)
	}
	return result
}

// margins are the zeros before and after a side.
type margins struct{ before, after int }

// cut takes the margins off an axis, which is counted from the end.
func (p aligner) cut(x ir.Val, fromEnd int, m margins) ir.Val {
	if m == (margins{}) {
		return x
	}
	axis := x.Type().Rank() - fromEnd
	return p.Slice(x, axis, m.before, x.Type().Dim(axis)-m.after)
}

// matrix is an operand of a product: a value, or its transpose.
type matrix struct {
	*ir.Value
	isTurned bool
}

func storedMatrix(v *ir.Value, isTurned bool) matrix {
	if isTranspose(v) {
		return storedMatrix(v.Node.In[0], !isTurned)
	}
	return matrix{v, isTurned}
}

// isTranspose reports whether a value is another with its last two axes swapped.
func isTranspose(v *ir.Value) bool {
	rank := v.Of.Rank()
	if !v.Is(ir.Permute) || rank < 2 {
		return false
	}
	for axis := range rank - 2 {
		if int(v.Node.Attrs.Order[axis]) != axis {
			return false
		}
	}
	return int(v.Node.Attrs.Order[rank-1]) == rank-2
}

// sideOf is the rows or the columns of a stored matrix, as its axis is 0 or 1.
type sideOf struct {
	*ir.Value
	axis int
}

func (s sideOf) length() int { return s.Of.Dim(s.axis - 2) }

func (m matrix) side(axis int) sideOf {
	if m.isTurned {
		axis = 1 - axis
	}
	return sideOf{m.Value, axis}
}

type paddedKey struct {
	*ir.Value
	rows, cols margins
}

type aligner struct {
	*rewriter
	target *plan.Target
	chosen map[sideOf]margins
	made   map[paddedKey]*ir.Value
}

// marginsOf pads some sides of one length as they were padded before, so that the passes share their copies. Otherwise the widest
// part of a concatenation gets an aligned start.
func (p aligner) marginsOf(sides ...sideOf) margins {
	m := p.chosen[sides[0]]
	if m == (margins{}) {
		m = p.chosen[sides[len(sides)-1]]
	}
	if first := sides[0]; m == (margins{}) {
		if rows := rowsBehind(first.Value); first.axis == 1 && joinsColumns(rows) {
			widest := slices.MaxFunc(lower.Segments(rows), func(a, b lower.Segment) int { return a.End - a.Start - (b.End - b.Start) })
			m.before = -widest.Start & (alignedRun - 1)
		}
		m.after = -(m.before + first.length()) & (alignedRun - 1)
	}
	for _, side := range sides {
		p.chosen[side] = m
	}
	return m
}

// rowsBehind looks through the reshapes that keep a value's rows.
func rowsBehind(v *ir.Value) *ir.Value {
	for v.Is(ir.Reshape) && v.Node.In[0].Of.Rank() > 1 && v.Node.In[0].Of.Dim(-1) == v.Of.Dim(-1) && !v.Of.Varies() {
		v = v.Node.In[0]
	}
	return v
}

func joinsColumns(v *ir.Value) bool { return v.Is(ir.Concat) && v.Node.Attrs.Axis == v.Of.Rank()-1 }

// padded returns an operand with margins.
func (p aligner) padded(m matrix, rows, cols margins) *ir.Value {
	if m.isTurned {
		return p.Transpose(p.padded(matrix{m.Value, false}, cols, rows)).(*ir.Value)
	}
	key := paddedKey{m.Value, rows, cols}
	if p.made[key] == nil {
		var x ir.Val = m.Value
		if cols != (margins{}) {
			x = p.Reshape(p.withColumns(rowsBehind(m.Value), cols), m.Of.With(-1, cols.before+m.Of.Dim(-1)+cols.after))
		}
		p.made[key] = p.Pad(x, m.Of.Rank()-2, rows.before, rows.after).(*ir.Value)
	}
	return p.made[key]
}

// withColumns pads a value's last axis. The parts of a concatenation go straight to their new places.
func (p aligner) withColumns(v *ir.Value, m margins) ir.Val {
	parts, last := []ir.Val{v}, v.Of.Rank()-1
	if joinsColumns(v) {
		parts = asVals(v.Node.In)
	}
	if m.before > 0 {
		parts = slices.Insert(parts, 0, p.Full(v.Of.DType, v.Of.With(last, m.before), 0))
	}
	if m.after > 0 {
		parts = append(parts, p.Full(v.Of.DType, v.Of.With(last, m.after), 0))
	}
	return p.With(ir.Concat, ir.Attrs{Axis: last}, parts...)
}
