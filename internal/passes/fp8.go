package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// fp8Rewriter decomposes the ops of FP8 so that their roundings and scales take no kernels of their own.
type fp8Rewriter struct {
	*rewriter
	// rounded has the codes and the scales of the values that have been rounded, or widened. All the products of a value read those,
	// so the backward pass keeps a byte for each element, and gathered codes are never widened.
	rounded map[rounding][]*ir.Value
	// scaled has the products times their scales, with their numbers of rows.
	scaled map[*ir.Value]int
}

type rounding struct {
	of *ir.Value
	to ir.DType
}

func newFP8Rewriter(r *rewriter) fp8Rewriter {
	return fp8Rewriter{r, map[rounding][]*ir.Value{}, map[*ir.Value]int{}}
}

// isFP8Product reports whether a node multiplies floats, which it has yet to round.
func isFP8Product(n *ir.Node) bool { return n.Op == ir.FP8MatMul || n.Op == ir.FP8Grouped }

// replace returns nil for an op that it leaves alone.
func (f fp8Rewriter) replace(op ir.Op, a *ir.Attrs, in []*ir.Value) (out []*ir.Value) {
	decomposed := func() []*ir.Value {
		return asValues(op.Def().Decompose(&ir.Builder{Emitter: f.rewriter}, a, asVals(in)))
	}
	switch op {
	case ir.ToFP8:
		key, b := rounding{in[0], a.DType}, &ir.Builder{Emitter: f.rewriter}
		if f.rounded[key] == nil {
			x := in[0]
			if n := x.Node; n.Op == ir.Cast && n.In[0].Is(ir.Input) { // a weight that was read earlier would be stored in between
				x = f.add(n.Op, &n.Attrs, n.In[0])[0]
			}
			f.rounded[key] = asValues(b.JoinedToFP8(a.DType, sideBySide(b, x)...))
		}
		return f.rounded[key]
	case ir.FromFP8:
		out = decomposed()
		f.rounded[rounding{out[0], in[0].Of.DType}] = in
	case ir.FP8MatMul:
		out = decomposed()
		if !a.Has(ir.TransposeLeft) {
			f.scaled[out[0]] = out[0].Of.Dim(0)
		}
	case ir.Reshape, ir.Slice, ir.Flip:
		if rows := f.scaled[in[0]]; rows > 0 && leavesRows(op, a, &in[0].Of, rows) {
			out = one(f.viewed(op, a, in[0]))
			f.scaled[out[0]] = rows
		}
	}
	return out
}

// leavesRows reports whether a view leaves the rows as they are, and apart from the columns.
func leavesRows(op ir.Op, a *ir.Attrs, of *ir.Type, rows int) bool {
	if op != ir.Reshape {
		return a.Flags == 0 && of.Span(0, a.Axis) >= rows
	}
	for axis := range a.Shape.Rank() {
		if a.Shape.Span(0, axis) == rows {
			return true
		}
	}
	return false
}

// viewed scales a view of the product instead. The kernel that reads a slice, such as the gate or the queries, can then do that.
func (f fp8Rewriter) viewed(op ir.Op, a *ir.Attrs, v *ir.Value) *ir.Value {
	n := v.Node
	if !n.Op.IsElementwise() {
		return f.add(op, a, v)[0]
	}
	in := make([]*ir.Value, len(n.In))
	for i, operand := range n.In {
		in[i] = f.viewed(op, a, operand)
	}
	return f.add(n.Op, &n.Attrs, in...)[0]
}

// sideBySide returns the parts of a matrix, if one kernel could compute them all, as with the gradients of a gate and its value.
// That kernel then writes codes, and the matrix is never stored. Any other matrix is its one part.
func sideBySide(b *ir.Builder, x *ir.Value) (parts []ir.Val) {
	joined := x
	for joined.Is(ir.Reshape) {
		joined = joined.Node.In[0]
	}
	n := joined.Node
	isOther := func(part *ir.Value) bool { return part.Of != n.In[0].Of || !lower.IsFusible(part.Node) }
	if n.Op != ir.Concat || x.Of.Rank() > 2 || n.Attrs.Axis != joined.Of.Rank()-1 || joined.Of.Dim(-1) != x.Of.Dim(1) || slices.ContainsFunc(n.In, isOther) {
		return []ir.Val{x}
	}
	for _, part := range n.In {
		parts = append(parts, b.Reshape(part, x.Of.With(1, part.Of.Dim(-1))))
	}
	return parts
}
