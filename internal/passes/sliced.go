package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// splitSlicedLogits serves a loss on some rows of logits, such as all positions but the last. Those rows get a product of their own,
// and whatever reads the gradient, which joins them to the others, works on each part apart. Each part can then be chunked.
func splitSlicedLogits(g *ir.Graph) *ir.Graph {
	products, sliced, shapes := logitProducts(g), map[*ir.Node]bool{}, map[ir.Shape]bool{}
	isLogits := func(n *ir.Node) bool { return slices.Contains(products, n) }
	for _, n := range g.Nodes {
		if n.Op == ir.Slice && cutsRows(n, n.In[0]) && slices.ContainsFunc(productsBehind(n.In[0]), isLogits) {
			sliced[n], shapes[n.In[0].Of.Shape] = true, true
		}
	}
	if len(sliced) == 0 {
		return g
	}
	s := &splitter{rewriter: newRewriter(g), made: map[partOf]ir.Val{}, joins: map[*ir.Value]joinedRows{}}
	return s.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		switch {
		case sliced[n]:
			part := s.part(n.In[0], leadingAxes(n.In[0]), rowsAlong(n.In[0], n.Attrs.Axis, n.Attrs.Start, n.Attrs.End))
			return one(s.Reshape(part, n.Out[0].Of.Shape))
		case n.Op == ir.Concat && isLate(n) && shapes[n.Out[0].Of.Shape] && cutsRows(n, n.Out[0]):
			s.noteJoin(n.Out[0])
		case len(n.Out) == 1:
			if result := s.fromParts(n); result != nil {
				return one(result)
			}
		}
		return s.keep(n)
	})
}

// cutsRows reports whether the axis of a slice or a concatenation is among those that number the fixed rows of its whole.
func cutsRows(n *ir.Node, whole *ir.Value) bool {
	return n.Attrs.Axis < whole.Of.Rank()-1 && leadingAxes(whole).exist() && !whole.Of.Varies()
}

func readsVarying(n *ir.Node) bool {
	return slices.ContainsFunc(n.In, func(v *ir.Value) bool { return v.Of.Varies() })
}

// rowPart is some of the rows: with them laid out as [outer, length, inner], those from start to end in the middle.
type rowPart struct{ outer, length, inner, start, end int }

func rowsAlong(v *ir.Value, axis, start, end int) rowPart {
	return rowPart{v.Of.Span(0, axis), v.Of.Dim(axis), v.Of.Span(axis+1, v.Of.Rank()-1), start, end}
}

func (p rowPart) count() int { return p.outer * (p.end - p.start) * p.inner }

// around is the shape of a value with some length of the part's middle axis, which is then the third.
func (p rowPart) around(of *ir.Type, rows rowAxes, length int) ir.Shape {
	return ir.Dims(of.Span(0, rows.from), p.outer, length, p.inner*of.Span(rows.to, of.Rank()))
}

type partOf struct {
	value *ir.Value
	rows  rowAxes
	rowPart
}

// joinedRows describes a gradient that is joined from parts, or a value that only moves the rows of one.
type joinedRows struct {
	rows  rowAxes
	parts []rowPart
}

type splitter struct {
	*rewriter
	made  map[partOf]ir.Val
	joins map[*ir.Value]joinedRows
}

func (s *splitter) noteJoin(v *ir.Value) {
	j := joinedRows{rows: leadingAxes(v)}
	for _, segment := range lower.Segments(v) {
		part := rowsAlong(v, v.Node.Attrs.Axis, segment.Start, segment.End)
		j.parts, s.made[partOf{v, j.rows, part}] = append(j.parts, part), s.Reshape(s.value(segment.Value), j.rows.with(part.count(), v.Of.Shape))
	}
	s.joins[v] = j
}

// part computes some rows of an old value from those of its operands, as far back as a product.
func (s *splitter) part(v *ir.Value, rows rowAxes, p rowPart) ir.Val {
	key := partOf{v, rows, p}
	if s.made[key] == nil {
		follows := (v.Is(ir.MatMul) || v.Is(ir.Const) || movesRows(v.Node) || keepsRows(v.Node)) && !readsVarying(v.Node)
		if op := cutResult(v, rows); follows && op != nil && op.cut == ir.Parallel {
			s.made[key] = s.onPart(op, p, op.Attrs)
		} else {
			s.made[key] = s.slice(v, rows, p)
		}
	}
	return s.made[key]
}

func (s *splitter) slice(v *ir.Value, rows rowAxes, p rowPart) ir.Val {
	return s.Reshape(s.Slice(s.Reshape(s.value(v), p.around(&v.Of, rows, p.length)), 2, p.start, p.end), rows.with(p.count(), v.Of.Shape))
}

// onPart runs an op on some rows. A product that sums them leaves out its total.
func (s *splitter) onPart(op *rowOp, p rowPart, attrs ir.Attrs) ir.Val {
	var in []ir.Val
	for i, v := range op.In {
		_, isJoined := s.joins[v]
		switch {
		case op.sumsProducts() && i == 2:
		case !op.in[i].exist():
			in = append(in, s.value(v))
		case op.Op == ir.MatMul && !isJoined || v.Of.Elements() <= p.outer*p.length*p.inner: // no logits
			in = append(in, s.slice(v, op.in[i], p))
		default:
			in = append(in, s.part(v, op.in[i], p))
		}
	}
	if op.Op.Def().Attrs&ir.AttrShape != 0 {
		attrs.Shape = op.out[0].with(p.count(), attrs.Shape)
	}
	return s.add(op.Op, &attrs, asValues(in)...)[0]
}

// fromParts returns the result of a product or a sum that reads a joined gradient, put together from its parts. For other nodes it
// returns nil, and notes those that pass such a gradient on.
func (s *splitter) fromParts(n *ir.Node) (result ir.Val) {
	i := slices.IndexFunc(n.In, func(v *ir.Value) bool { return s.joins[v].parts != nil })
	if i < 0 || readsVarying(n) {
		return nil
	}
	j, of := s.joins[n.In[i]], &n.Out[0].Of
	switch op := cutOperand(n, i, j.rows); {
	case op == nil:
	case op.cut == ir.Parallel && n.Op != ir.MatMul && op.out[0].exist():
		s.joins[n.Out[0]] = joinedRows{op.out[0], j.parts}
	case op.cut == ir.Parallel && op.out[0].exist():
		var pieces []ir.Val
		for _, p := range j.parts {
			pieces = append(pieces, s.Reshape(s.onPart(op, p, n.Attrs), p.around(of, op.out[0], p.end-p.start)))
		}
		return s.Reshape(s.With(ir.Concat, ir.Attrs{Axis: 2}, pieces...), of.Shape)
	case op.sumsProducts() || op.cut == ir.Summed && n.Op == ir.Sum:
		attrs := n.Attrs
		if op.sumsProducts() {
			attrs.DType = ir.Float32 // the sum is rounded once, as the whole product's was
		}
		result = s.onPart(op, j.parts[0], attrs)
		for _, p := range j.parts[1:] {
			result = s.Add(result, s.onPart(op, p, attrs))
		}
		if len(n.In) > 2 {
			result = s.Add(s.Cast(s.value(n.In[2]), ir.Float32), result)
		}
		return s.Cast(result, of.DType)
	}
	return nil
}
