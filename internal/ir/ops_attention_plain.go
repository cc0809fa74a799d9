package ir

import (
	"math"
	"slices"
)

// Attention is plain if it has no sinks, and values of the keys' size. A target with kernels for only that runs the rest
// through them, so no square of scores is stored there either.

// PlainAttention returns the attributes and types of the plain op that Attention or AttentionGrad decomposes into.
func PlainAttention(a *Attrs, in []*Type) (*Attrs, []*Type) {
	plain, types := *a, slices.Clone(in)
	if a.Has(WithSinks) {
		plain.Flags, types = a.Flags&^WithSinks, slices.Delete(types, sinksOperand, sinksOperand+1)
	}
	types[2] = types[1]
	return &plain, types
}

func attention(b *Builder, a *Attrs, in []Val) []Val {
	o := NameAttentionOperands(a, in)
	switch {
	case o.Sinks != nil:
		plain := *a
		plain.Flags &^= WithSinks
		out := b.Multi(Attention, plain, slices.Delete(slices.Clone(in), sinksOperand, sinksOperand+1)...)
		return withSinks(b, a, out[0], out[1], o.Sinks)
	case o.K.Type().dims[3] != o.V.Type().dims[3]:
		padded, _ := padHeads(b, in, false)
		out := slices.Clone(b.Multi(Attention, *a, padded...))
		return []Val{b.Slice(out[0], 3, 0, o.V.Type().dims[3]), out[1]}
	}
	return SquareAttention(b, a, in)
}

func attentionGrad(b *Builder, a *Attrs, in []Val) []Val {
	if in[1].Type().dims[3] == in[2].Type().dims[3] {
		return squareAttentionGrad(b, a, in)
	}
	padded, gain := padHeads(b, in, true)
	grads := slices.Clone(b.Multi(AttentionGrad, *a, padded...))
	for i := range grads[:3] {
		grads[i] = b.Slice(grads[i], 3, 0, in[i].Type().dims[3])
	}
	grads[0] = scaleNarrow(b, grads[0], gain)
	return grads
}

// padHeads gives all heads the larger of the two sizes. The queries gain what the scale of the scores loses by that.
func padHeads(b *Builder, in []Val, backward bool) (padded []Val, gain float64) {
	keySize := in[1].Type().dims[3]
	size := max(keySize, in[2].Type().dims[3])
	padded, gain = slices.Clone(in), math.Sqrt(float64(size)/float64(keySize))
	padded[0] = scaleNarrow(b, in[0], gain)
	operands := []int{0, 1, 2}
	if backward {
		operands = append(operands, len(in)-3, len(in)-1) // Out and DOut
	}
	for _, i := range operands {
		padded[i] = b.Pad(padded[i], 3, 0, size-in[i].Type().dims[3])
	}
	return padded, gain
}

// scaleNarrow is Scale with a factor that is not rounded to x's dtype.
func scaleNarrow(b *Builder, x Val, factor float64) Val {
	if factor == 1 {
		return x
	}
	return b.Cast(b.Scale(b.Float(x), factor), x.Type().DType)
}

// withSinks turns plain attention's results into those with sinks: the keys keep their share of the larger sum.
func withSinks(b *Builder, a *Attrs, out, stats, sinks Val) []Val {
	sinks = spreadSinks(b, a, sinks, stats)
	top := b.Do(Max, stats, sinks)
	level := finiteOrZero(b, top)
	own := b.Do(Exp, b.Sub(stats, level))
	total := b.Add(own, b.Do(Exp, b.Sub(sinks, level)))
	share := b.Div(own, b.Do(Max, total, b.Like(total, 0.5)))
	shape := out.Type().Shape
	out = b.Cast(b.Mul(b.Float(out), b.SpreadLeading(swapStats(b, a, share), shape)), out.Type().DType)
	return []Val{out, b.Add(top, b.Do(Log, total))}
}

// sinksGrad is the gradient of the sinks: each takes its probability from all of a query's output.
func sinksGrad(b *Builder, a *Attrs, o AttentionOperands[Val]) Val {
	dots := b.ReduceLast(Sum, b.Mul(b.Float(o.DOut), b.Float(o.Out)))
	dots = b.Reshape(dots, dots.Type().Axes(0, 3))
	taken := b.Do(Exp, b.Sub(spreadSinks(b, a, o.Sinks, o.Stats), finiteOrZero(b, o.Stats)))
	return b.Do(Neg, b.SumTo(b.Mul(swapStats(b, a, taken), dots), o.Sinks.Type().Shape))
}

// finiteOrZero replaces the -Inf of a query that sees nothing.
func finiteOrZero(b *Builder, x Val) Val { return b.Mask(b.Do(Less, b.Like(x, math.Inf(-1)), x), x) }

func spreadSinks(b *Builder, a *Attrs, sinks, stats Val) Val {
	if !a.Has(WithExamples) {
		sinks = b.Reshape(sinks, Dims(sinks.Type().dims[0], 1))
	}
	return b.Spread(sinks, stats)
}

// swapStats takes what is laid out as Stats to [batch, query, head], or back.
func swapStats(b *Builder, a *Attrs, x Val) Val {
	if a.Has(WithExamples) {
		return x
	}
	return b.Transpose(x)
}
