package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// source is a value as a view of its base, which is no view.
type source struct {
	base *ir.Value
	ir.Layout
	fenced bool // a barrier lies between them
}

// Views resolves views. A reshape that strides cannot express, which no settled graph has, counts as the dense copy that it will get.
type Views struct {
	inputs       map[int]ir.Layout
	rowAlignment int
	exact, loose map[*ir.Value]source
}

// NewViews serves a graph, and those that passes make of it.
func NewViews(g *ir.Graph, target *plan.Target) *Views {
	return &Views{g.Layouts, target.RowAlignment, map[*ir.Value]source{}, map[*ir.Value]source{}}
}

// layoutOf is how a computed value lies in memory. Long narrow rows of an odd length, such as the logits of 50257
// tokens, are padded: products on rows that are not aligned take a much slower path. A copy is always dense.
func (s *Views) layoutOf(v *ir.Value) ir.Layout {
	n, align := v.Node, s.rowAlignment
	if align == 0 || !ir.IsNarrow(v.Of.DType) || ir.IsFP8(v.Of.DType) || v.Of.Rank() < 2 || v.Of.Dim(-1)%8 == 0 || v.Of.Dim(-1) < 8*align ||
		n.Op != ir.MatMul && (!n.Op.IsElementwise() || isCopy(n)) {
		return ir.Dense(v.Of.Shape)
	}
	padded := ir.Dense(v.Of.With(-1, (v.Of.Dim(-1)+align-1)/align*align))
	padded.Shape = v.Of.Shape.Fixed()
	return padded
}

// of finds the memory that holds v.
func (s *Views) of(v *ir.Value) source {
	n := v.Node
	if !n.Op.IsView() {
		if layout, strided := s.inputs[n.Attrs.Input]; strided && n.Op == ir.Input {
			return source{base: v, Layout: layout}
		}
		return source{base: v, Layout: s.layoutOf(v)}
	}
	found, ok := s.exact[v]
	if !ok {
		if found, ok = s.of(n.In[0]).through(n); !ok {
			found = source{base: v, Layout: ir.Dense(v.Of.Shape)}
		}
		s.exact[v] = found
	}
	return found
}

// forLoop is like of, but looks through casts from bfloat16, which a loop kernel gets with every load.
func (s *Views) forLoop(v *ir.Value) source {
	n := v.Node
	if IsWidening(n) {
		return s.forLoop(n.In[0])
	}
	if !n.Op.IsView() {
		return s.of(v)
	}
	found, ok := s.loose[v]
	if !ok {
		if found, ok = s.forLoop(n.In[0]).through(n); !ok {
			found = s.of(v)
		}
		s.loose[v] = found
	}
	return found
}

// through applies one more view. It fails for a reshape that strides cannot express.
func (s source) through(view *ir.Node) (source, bool) {
	layout, ok := s.View(view.Op, &view.Attrs)
	return source{s.base, layout, s.fenced || view.Op == ir.Barrier}, ok
}

func isForward(l *ir.Layout) bool { return slices.Min(l.Strides[:]) >= 0 }

// asMatrix describes a layout's last two dimensions to a library, if it can.
func asMatrix(l *ir.Layout) (plan.Matrix, bool) {
	rows, cols := l.Dim(-2), l.Dim(-1)
	var strides [3]int
	if !l.StridesFor([]int{l.Span(0, l.Rank()-2), rows, cols}, strides[:]) || !isForward(l) {
		return plan.Matrix{}, false
	}
	m := plan.Matrix{Batch: strides[0], Row: strides[1], Col: strides[2]}
	if cols == 1 || m.Col == 1 {
		m.Col = 1
		if rows == 1 {
			m.Row = cols
		}
		return m, m.Row >= cols
	}
	if rows == 1 {
		m.Row = 1
	}
	return m, m.Row == 1 && m.Col >= rows
}

// asHeads describes a layout to an attention kernel, if it can. A dimension of 1 gets the stride of a dense tensor.
func asHeads(l *ir.Layout) (plan.Heads, bool) {
	strides, span := l.Strides, 1
	for axis := 3; axis >= 0; axis-- {
		if l.Dim(axis) == 1 {
			strides[axis] = span
		}
		span = max(span, strides[axis]*l.Dim(axis))
	}
	return plan.Heads{Batch: strides[0], Position: strides[1], Head: strides[2]}, strides[3] == 1 && slices.Min(strides[:4]) > 0
}

// aroundAxis gives a layout's strides as [outer, axis, inner], if it can.
func aroundAxis(l *ir.Layout, axis int) (strides [3]int, ok bool) {
	ok = l.StridesFor([]int{l.Span(0, axis), l.Dim(axis), l.Span(axis+1, l.Rank())}, strides[:])
	return strides, ok && isForward(l)
}

// partLayout is where a part lies in a concatenation.
func partLayout(concat *ir.Node, part Segment) ir.Layout {
	dense := ir.Dense(concat.Out[0].Of.Shape)
	place, _ := dense.View(ir.Slice, &ir.Attrs{Axis: concat.Attrs.Axis, Start: part.Start, End: part.End})
	return place
}
