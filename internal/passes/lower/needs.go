package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// CanRead reports whether a node's kernel can read v, in the place of one of its operands, as v lies in memory.
func (s *Views) CanRead(n *ir.Node, operand int, v *ir.Value) (ok bool) {
	from := s.of(v)
	switch {
	case n.Op == ir.Reshape:
		_, ok = from.Reshaped(n.Attrs.Shape)
		return ok
	case IsReduction(n):
		// The kernel's columns are one dimension, with one stride.
		loose := s.forLoop(v)
		cols := columnsOf(n)
		runs := loose.Collapsed()
		return runs.Dim(-1)%cols == 0
	case n.Op == ir.Gather && operand == 0:
		return !IsVirtual(s.forLoop(v).base)
	case !IsOwnStep(n):
		return true
	case IsVirtual(from.base):
		return false
	case n.Op == ir.MatMul, (n.Op == ir.GroupedMatMul || n.Op == ir.GroupedOuter) && operand < 2:
		_, ok = asMatrix(&from.Layout)
		return ok
	case n.Op.IsScatter():
		_, ok = aroundAxis(&from.Layout, n.Attrs.Axis)
		return ok
	case (n.Op == ir.DeltaRule || n.Op == ir.DeltaRuleGrad) && readsHeads(n, operand):
		_, ok = asHeads(&from.Layout)
		return ok
	case n.Op == ir.Attention || n.Op == ir.AttentionGrad:
		// Numbering the operands from 1 leaves zero for those that are absent.
		role := ir.NameAttentionOperands(&n.Attrs, []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}[:len(n.In)])
		switch operand + 1 {
		case role.Q, role.K, role.V, role.Out, role.DOut:
			_, ok = asHeads(&from.Layout)
			return ok
		case role.Bias:
			return isForward(&from.Layout)
		}
	}
	return from.IsDense()
}

// IsScattered reports whether v is large, and the neighbours in its rows lie so far apart that it pays to copy it before it is read
// several times, or a row at a time.
func (s *Views) IsScattered(v *ir.Value, farStride int) bool {
	const fewestElements, shortestRow = 1 << 12, 16
	return farStride > 0 && v.Of.Elements() >= fewestElements && !v.Of.Varies() && v.Of.Dim(-1) >= shortestRow &&
		s.of(v).Strides[v.Of.Rank()-1] >= farStride && !IsVirtual(s.of(v).base)
}

// CanWriteInto reports whether a library kernel can put its result straight into the place of a part of a concatenation.
func CanWriteInto(result *ir.Value, concat *ir.Node, part Segment) bool {
	place := partLayout(concat, part)
	place, ok := place.Reshaped(result.Of.Shape)
	switch {
	case ok && result.Is(ir.MatMul) && UpdatedOperand(result.Node) < 0:
		m, ok := asMatrix(&place)
		return ok && m.Col == 1
	case ok && result.Is(ir.AttentionGrad) && slices.Index(result.Node.Out, result) < 3:
		_, ok = asHeads(&place)
		return ok
	}
	return false
}

// Base returns the value whose memory holds v, and whether v is all of its elements in their order.
func (s *Views) Base(v *ir.Value) (base *ir.Value, isWhole bool) {
	from := s.of(v)
	return from.base, from.IsDense() && from.Offset == 0 && from.Elements() == from.base.Of.Elements()
}

// IsEvenAlong reports whether v repeats its elements along an axis.
func (s *Views) IsEvenAlong(v *ir.Value, axis int) bool { return s.forLoop(v).Strides[axis] == 0 }
