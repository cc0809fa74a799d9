package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// decompose replaces the composites that have no kernel by primitives, widens the operands of kernels that lack their
// dtype, and splits reductions that are too long for one task. It shares no nodes, since a gradient that computes a value
// again does so to avoid storing it. Roundings to FP8 and NF4's table are the exceptions.
func decompose(g *ir.Graph, opts *Options) *ir.Graph {
	r, turns := newRewriter(g), hasImages(g)
	fp8 := newFP8Rewriter(r)
	patches := patchRewriter{r, map[patchKey]ir.Val{}}
	var levels *ir.Value
	r.intercept = func(op ir.Op, a *ir.Attrs, in []*ir.Value) []*ir.Value {
		if op == ir.Dequantize && len(in) == 2 && opts.Target.QuickGathers && in[1].Of.Dim(-2) == in[0].Of.Dim(-2)*ir.NF4PerWord {
			if levels == nil {
				levels = r.NF4Table().(*ir.Value)
			}
			in = append(slices.Clip(in), levels)
		}
		if out := fp8.replace(op, a, in); out != nil {
			return out
		}
		if turns {
			if out := r.keepChannelsLast(op, a, in); out != nil {
				return out
			}
		}
		switch {
		case isThinConv(op, a, in, opts.Target):
			return one(patches.foldTaps(op, a, in, opts.Target))
		case opts.Mode != OneByOne && multipliesPatches(op, a, in, opts.Target):
			return one(patches.multiply(op, a, in))
		case widensThinImage(op, a, in, opts.Target):
			return one(r.convolvePhases(a, in, opts.Target))
		case isPatchEmbedding(op, a, in, opts.Target):
			return one(r.embedPatches(op, a, in))
		case widens(op, a, in, opts.Target):
			return r.widened(op, a, in)
		case decomposes(op, a, in, opts.Target):
			return asValues(op.Def().Decompose(&ir.Builder{Emitter: r}, a, asVals(in)))
		case op.Class() == ir.Reducing:
			return r.splitReduction(op, a, in[0], opts.Target)
		case opts.Mode != OneByOne:
			return r.peephole(op, a, in)
		}
		return nil
	}
	return r.rewrite(g.Nodes, r.keep)
}

// decomposes reports whether an op is a composite for which the target has no kernel.
func decomposes(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	return op.IsComposite() && !target.HasKernel(op, a, ir.TypesOf(in)) && !widens(op, a, in, target)
}

// widens reports whether the target has a kernel for an op only once its narrow floats are float32.
func widens(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	isNarrow := func(v *ir.Value) bool { return ir.IsNarrow(v.Of.DType) }
	if op.Class() != ir.Library && !op.IsComposite() || !slices.ContainsFunc(in, isNarrow) || target.HasKernel(op, a, ir.TypesOf(in)) {
		return false
	}
	wide := make([]*ir.Type, len(in))
	for i, v := range in {
		wide[i] = &ir.Type{DType: ir.Widened(v.Of.DType), Shape: v.Of.Shape}
	}
	return target.HasKernel(op, widenedAttrs(*a), wide)
}

func widenedAttrs(a ir.Attrs) *ir.Attrs {
	a.DType = ir.Widened(a.DType)
	return &a
}

// widened applies an op in float32, and rounds each result to the dtype that it would have had.
func (r *rewriter) widened(op ir.Op, a *ir.Attrs, in []*ir.Value) []*ir.Value {
	types, err := ir.Infer(op, a, ir.TypesOf(in))
	if err != nil {
		panic(err)
	}
	attrs, wide := widenedAttrs(*a), make([]*ir.Value, len(in))
	for i, v := range in {
		wide[i] = r.widen(v)
	}
	var results []*ir.Value
	for i, v := range r.add(op, attrs, wide...) {
		results = append(results, r.Cast(v, types[i].DType).(*ir.Value))
	}
	return results
}

// widen casts a narrow float to float32. A transposed varying axis comes first meanwhile, as in every computed value.
func (r *rewriter) widen(v *ir.Value) *ir.Value {
	if v.Of.IsTurned() {
		to, back := v.Of.Uprighting()
		return r.permuted(r.widen(r.permuted(v, to)), back)
	}
	return r.Cast(v, ir.Widened(v.Of.DType)).(*ir.Value)
}

// splitReduction reduces pieces and then their results, or returns nil. A single block of columns is left alone,
// since a loop kernel cuts that into groups of any length. A varying axis is reduced alone, and last, as such a block.
func (r *rewriter) splitReduction(op ir.Op, a *ir.Attrs, x *ir.Value, target *plan.Target) []*ir.Value {
	outer, size, inner := lower.ReducedSpans(a, &x.Of)
	piece := size
	switch _, to := a.Reduced(); {
	case lower.ReducesVarying(a, &x.Of):
		varying := x.Of.VaryingAxis()
		if size == x.Of.Dim(varying) {
			return nil
		}
		return one(r.Reduce(op, r.Reduce(op, x, varying+1, to), varying, varying+1))
	case size == 1:
		return one(x)
	case inner == 1 && outer < target.ManyRows && size > target.RowLength:
		piece = ir.LargestDivisor(size, target.RowLength/4)
	case inner > 1 && outer > 1 && outer < target.ManyRows:
		piece = ir.LargestDivisor(size, target.GroupRows(outer*size, inner))
	}
	const shortestPiece = 16
	if piece == size || piece < shortestPiece {
		return nil
	}
	shape := x.Of.Shape
	for axis, to := a.Reduced(); axis < to; axis++ {
		shape = shape.With(axis, 1)
	}
	pieces := r.Reshape(x, ir.Dims(outer, size/piece, piece, inner)).(*ir.Value)
	partial := r.add(op, new(ir.Over(2, 3)), pieces)[0]
	return one(r.Reshape(r.Reduce(op, partial, 1, 2), shape))
}
