package lower

import "github.com/sherd-ml/sherd/internal/ir"

// IsOwnStep reports whether a node is a step of its own, which nothing fuses with. A composite that has been through
// the pass decompose is one, since the target has a kernel for it.
func IsOwnStep(n *ir.Node) bool {
	switch n.Op.Class() {
	case ir.Library, ir.Collective, ir.Host, ir.Composite:
		return true
	}
	return false
}

// IsReduction reports whether a node combines elements along axes.
func IsReduction(n *ir.Node) bool { return n.Op.Class() == ir.Reducing }

// IsFusible reports whether a node runs in a loop kernel.
func IsFusible(n *ir.Node) bool {
	return n.Op.IsElementwise() || IsReduction(n) || n.Op.Class() == ir.Lookup
}

// IsVirtual reports whether a value has no memory, since a loop kernel can compute it anywhere.
func IsVirtual(v *ir.Value) bool { return v.Is(ir.Const) || v.Is(ir.Iota) }

// ReducedSpans reads a reduction's operand as [outer, size, inner], of which size is reduced.
func ReducedSpans(a *ir.Attrs, operand *ir.Type) (outer, size, inner int) {
	from, to := a.Reduced()
	return operand.Span(0, from), operand.Span(from, to), operand.Span(to, operand.Rank())
}

// IsWidening reports whether a node casts a narrow float to float32, which a loop kernel gets with every load.
func IsWidening(n *ir.Node) bool {
	return n.Op == ir.Cast && n.Attrs.DType == ir.Float32 && ir.IsNarrow(n.In[0].Of.DType)
}

// isCopy reports whether a node is a cast to the dtype that its operand has.
func isCopy(n *ir.Node) bool { return n.Op == ir.Cast && n.Attrs.DType == n.In[0].Of.DType }

// endsScaling reports whether a node casts a product of FP8 back to its dtype, once it has been multiplied by powers of two.
func endsScaling(n *ir.Node) bool {
	if n.Op != ir.Cast || !n.In[0].Is(ir.Mul) {
		return false
	}
	v := n.In[0].Node.In[0]
	for v.Node.Op.IsView() || IsWidening(v.Node) {
		v = v.Node.In[0]
	}
	return v.Is(ir.ScaledMatMul) && !v.Node.Attrs.Has(ir.TransposeLeft) && v.Of.DType == n.Attrs.DType
}

// UpdatedOperand is the operand whose memory becomes the node's result, or -1.
func UpdatedOperand(n *ir.Node) int {
	switch {
	case n.Op.IsScatter():
		return 0
	case n.Op == ir.MatMul && len(n.In) == 3:
		return 2
	case (n.Op == ir.GroupedMatMul || n.Op == ir.GroupedOuter) && len(n.In) == 4:
		return 3
	case n.Op == ir.ScaledMatMul && len(n.In) == 5:
		return 4
	case n.Op == ir.ScaledGrouped && n.Attrs.Has(ir.TransposeLeft) && len(n.In) == 6:
		return 5
	}
	return -1
}

// columnsOf is the number of columns that a reduction's kernel must have.
func columnsOf(reduction *ir.Node) int {
	_, size, inner := ReducedSpans(&reduction.Attrs, &reduction.In[0].Of)
	if goesDownColumns(reduction) {
		return inner
	}
	return size
}

// goesDownColumns reports whether a reduction combines rows of its kernel. Only rows can vary.
func goesDownColumns(reduction *ir.Node) bool {
	_, _, inner := ReducedSpans(&reduction.Attrs, &reduction.In[0].Of)
	return inner > 1 || ReducesVarying(&reduction.Attrs, &reduction.In[0].Of)
}

// ReducesVarying reports whether a reduction combines an axis whose length varies.
func ReducesVarying(a *ir.Attrs, operand *ir.Type) bool {
	from, to := a.Reduced()
	return from <= operand.VaryingAxis() && operand.VaryingAxis() < to
}

// Segment is a part of a concatenation, and its range along the axis.
type Segment struct {
	Value      *ir.Value
	Start, End int
}

// Segments lists the parts of a concatenation.
func Segments(concat *ir.Value) (parts []Segment) {
	start := 0
	for _, v := range concat.Node.In {
		end := start + v.Of.Dim(concat.Node.Attrs.Axis)
		parts, start = append(parts, Segment{v, start, end}), end
	}
	return parts
}
