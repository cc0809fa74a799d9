package place

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

func isFP8Product(op ir.Op) bool { return op == ir.FP8MatMul || op == ir.FP8Grouped }

// sharesMaxima reports whether the op is a product in FP8 whose weight is cut, and whose scales must be those of whole rows.
func (o *localOp) sharesMaxima() bool {
	return isFP8Product(o.op) && o.attrs.Has(ir.Invariant) && !o.in[1].isWhole()
}

// agreer decomposes the products of such an op, and combines each maximum over the ranks that share what it reduces.
type agreer struct {
	context
	o    *localOp
	left ir.Val // the first operand of the product
	// cuts and shape are those of the matrix whose maxima are being taken.
	cuts  []cut
	shape ir.Shape
}

func (c context) agreeing(o *localOp) *ir.Builder {
	return &ir.Builder{Emitter: agreer{context: c, o: o, cuts: o.in[1].cuts, shape: o.types[1].Shape}}
}

// Emit implements ir.Emitter.
func (g agreer) Emit(op ir.Op, a *ir.Attrs, in, out []ir.Val) []ir.Val {
	switch o := g.o; {
	case isFP8Product(op):
		g.left = in[0]
	case op == ir.ToFP8 && a.DType == ir.Float8E5M2:
		g.cuts, g.shape = o.outGrads[0].cuts, o.results[0].Shape
	case op == ir.ToFP8 && in[0] == g.left:
		g.cuts, g.shape = o.in[0].cuts, o.types[0].Shape
	case op == ir.ReduceMax:
		return append(out, g.combined(g.With(op, *a, in[0]), a.Axis))
	case op != ir.ToFP8:
		return g.Context.Emit(op, a, in, out)
	}
	return append(out, op.Def().Decompose(&ir.Builder{Emitter: g}, new(*a), slices.Clone(in))...)
}

// combined takes this rank's maxima of the rows, or on the axis of the rows the greatest of those.
func (g agreer) combined(maxima ir.Val, axis int) ir.Val {
	from, to, shape := slices.Clone(g.cuts), slices.Clone(g.cuts), g.shape.With(-1, 1)
	shape = shape.With(axis, 1)
	for dim, k := range g.cuts {
		switch {
		case k.isAlong(axis):
			from[dim], to[dim] = cut{kind: terms, by: ir.RankMax}, cut{}
		case axis < shape.Rank()-1:
			from[dim], to[dim] = cut{}, cut{}
		}
	}
	return g.move(maxima, &shape, from, to)
}
