package nn

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
)

// MultiheadAttention projects its inputs [batch, position, width] to heads, applies Attention, and projects the result. It has
// the parameters of PyTorch's layer of that name, with batch_first.
type MultiheadAttention struct {
	InProjWeight *sherd.Param // [3*width, width], for the queries, keys and values; nil if they have weights of their own
	QProjWeight  *sherd.Param
	KProjWeight  *sherd.Param
	VProjWeight  *sherd.Param
	InProjBias   *sherd.Param // [3*width], or nil
	OutProj      *Linear
	Dropout      Dropout // of the probabilities
	Heads        int
}

// NewMultiheadAttention draws its weights as PyTorch does, and has biases of zeros.
func NewMultiheadAttention(s *sherd.Session, width, heads int) *MultiheadAttention {
	return NewCrossAttention(s, width, heads, width, width)
}

// NewCrossAttention is NewMultiheadAttention for keys and values that may have other widths than the queries.
func NewCrossAttention(s *sherd.Session, width, heads, keyWidth, valueWidth int) *MultiheadAttention {
	if heads < 1 || width%heads != 0 {
		fault.Fail("multi-head attention", "%d heads do not divide a width of %d", heads, width)
	}
	l := &MultiheadAttention{InProjBias: sherd.NewParam(s, sherd.Init{}, 3*width), OutProj: NewLinear(s, width, width), Heads: heads}
	l.OutProj.Bias.Reset(sherd.Init{})
	weight := func(out, in int) *sherd.Param {
		return sherd.NewParam(s, sherd.ScaledUniform(1, sherd.FanMean), out, in)
	}
	if keyWidth == width && valueWidth == width {
		l.InProjWeight = weight(3*width, width)
	} else {
		l.QProjWeight, l.KProjWeight, l.VProjWeight = weight(width, width), weight(width, keyWidth), weight(width, valueWidth)
	}
	return l
}

// Forward lets every position of x attend to every other.
func (l *MultiheadAttention) Forward(x *sherd.Tensor) *sherd.Tensor {
	return l.Attend(x, x, x, AttentionOptions{})
}

// Attend has queries attend to keys and values, within the options' limits. Their Dropout must be zero: the layer's own applies,
// while it trains. A mask has the four axes [batch, head, query, key], any of which may be 1. Bools say which keys are seen, so a
// padding mask [batch, key] goes in as [batch, 1, 1, key].
func (l *MultiheadAttention) Attend(query, key, val *sherd.Tensor, opts AttentionOptions) *sherd.Tensor {
	const op = "multi-head attention"
	inputs := []*sherd.Tensor{query, key, val}
	c := engine.For(op, value(query), value(key), value(val))
	weights, bias := []*sherd.Tensor{optional(l.QProjWeight), optional(l.KProjWeight), optional(l.VProjWeight)}, optional(l.InProjBias)
	var joint *sherd.Tensor
	if l.InProjWeight != nil {
		joint = weightOf(l, l.InProjWeight)
		weights = thirds(joint, 0)
	}
	fail := func(format string, args ...any) {
		c.FailOn(op, []*engine.Value{value(query), value(key), value(val), value(weights[0])}, format, args...)
	}
	for i, x := range inputs {
		if x.Rank() != 3 || x.Dim(2) != weights[i].Dim(1) || x.Dim(0) != query.Dim(0) || i == 2 && x.Dim(1) != key.Dim(1) {
			fail("they must be [batch, position, width] with widths of %d, %d and %d, and a value for each key",
				weights[0].Dim(1), weights[1].Dim(1), weights[2].Dim(1))
		}
	}
	if l.Heads < 1 || weights[0].Dim(0)%l.Heads != 0 || opts.Dropout != 0 {
		fail("%d heads must divide the width, and the rate of dropout belongs in the layer", l.Heads)
	}
	// With fewer axes, a mask for each example would pass for one for each query or head whenever those are as many.
	if scores := []int{query.Dim(0), l.Heads, query.Dim(1), key.Dim(1)}; opts.Mask != nil &&
		!slices.EqualFunc(opts.Mask.Shape(), scores, func(own, all int) bool { return own == 1 || own == all }) {
		fail("the mask is %s, but must be [batch, head, query, key], here %v, with a 1 for each axis along which it is alike", opts.Mask.Type(), scores)
	}
	if joint != nil && query == key && key == val {
		inputs = thirds(affine(query, joint, bias), 2)
	} else {
		biases := thirds(bias, 0)
		for i, x := range inputs {
			inputs[i] = affine(x, weights[i], biases[i])
		}
	}
	for i, x := range inputs {
		inputs[i] = x.Reshape(x.Dim(0), x.Dim(1), l.Heads, -1)
	}
	opts.Dropout = l.Dropout.ActiveRate()
	return Call(l.OutProj, Attention(inputs[0], inputs[1], inputs[2], opts).Reshape(query.Dim(0), query.Dim(1), -1))
}

// thirds cuts an axis in three. Of nil they are nil.
func thirds(x *sherd.Tensor, axis int) []*sherd.Tensor {
	if x == nil {
		return make([]*sherd.Tensor, 3)
	}
	n := x.Dim(axis) / 3
	return x.Split(axis, n, n, n)
}

// affine is Project plus a bias, which may be nil.
func affine(x, weight, bias *sherd.Tensor) *sherd.Tensor {
	y := Project(x, weight)
	if bias == nil {
		return y
	}
	return y.Add(bias.Cast(y.DType()))
}
