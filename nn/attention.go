package nn

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// AttentionOptions limit and adjust attention. With the zero value every query sees every key.
type AttentionOptions struct {
	// Causal lets a query see no key after its own position. With more keys than queries, the queries are the last.
	Causal bool
	// Window, if not zero, lets a causal query see only that many keys, the last being its own.
	Window int
	// Packing, if not nil, keeps apart the examples that lie end to end in a batch of one.
	Packing *Packing
	// Spans, integers [batch, query, 2], lets each query see only the keys from the first number up to the second,
	// exclusive. It hides the unused end of a cache, for example. Window and Packing are faster on a GPU.
	Spans *sherd.Tensor
	// Mask broadcasts to [batch, head, query, key]. Bools say which keys are seen; floats are added to the scores.
	Mask *sherd.Tensor
	// Dropout is the rate at which probabilities are dropped.
	Dropout float64
	// Scale multiplies the scores. Zero means 1 over the root of the head size.
	Scale float64
	// Cap, if not zero, bounds the scores softly: each scaled score x becomes Cap tanh(x/Cap), before any mask is added.
	Cap float64
	// Sinks, floats [head], gives each query head one more score in its softmax, which has no value and so takes
	// probability from the keys. It is neither scaled nor capped, and it gets a gradient.
	Sinks *sherd.Tensor
}

// Attention is softmax(q kᵀ scale) v on tensors [batch, position, head, size]. k and v may have fewer heads, each of
// which serves a group of neighbouring query heads. The result's heads have v's size, which need not be that of q and k.
// A query that sees no key gives zeros. It never stores the square of scores, unless a mask needs a gradient beside a Cap.
func Attention(q, k, v *sherd.Tensor, opts AttentionOptions) *sherd.Tensor {
	operands := []*engine.Value{value(q), value(k), value(v)}
	c := engine.For("attention", operands...)
	dtype := operand.ProductType(c, "attention", operands...)
	if q.Rank() != 4 || k.Rank() != 4 || v.Rank() != 4 {
		c.FailOn("attention", operands, "queries, keys and values must be [batch, position, head, size]")
	}
	if opts.Scale != 0 {
		q = q.MulScalar(opts.Scale * math.Sqrt(float64(q.Dim(3))))
	}
	queries := &value(q).Type().Shape
	isOneRow := queries.VaryingAxis() == 1 && queries.Axes(0, 2) == value(k).Type().Axes(0, 2) && q.Dim(0) == 1
	if isOneRow && opts.Packing == nil && opts.Spans == nil && opts.Mask == nil { // only packed positions can vary
		opts.Packing = &Packing{offsets: sherd.From(q.Session(), []int32{0, int32(q.Dim(1))}), positions: q.Dim(1)}
	}
	a := ir.Attrs{Flags: ir.Causal.If(opts.Causal), Window: min(opts.Window, math.MaxInt32), Float: opts.Cap}
	in := append(make([]ir.Val, 0, 8), value(q.Cast(dtype)), value(k.Cast(dtype)), value(v.Cast(dtype)))
	if opts.Sinks != nil {
		if !opts.Sinks.DType().IsFloat() {
			c.FailOn("attention", operands, "sinks must be floats, not %s", opts.Sinks.Type())
		}
		a.Flags, in = a.Flags|ir.WithSinks, append(in, value(opts.Sinks.Cast(sherd.Float32)))
	}
	if opts.Spans != nil {
		if !opts.Spans.DType().IsInt() {
			c.FailOn("attention", operands, "spans must be integers, not %s", opts.Spans.Type())
		}
		a.Flags, in = a.Flags|ir.WithSpans, append(in, value(stretched(opts.Spans.Cast(sherd.Int32), followedBy(queries.Axes(0, 2), 2))))
	}
	if p := opts.Packing; p != nil {
		if p.offsets == nil || q.Dim(1) != p.positions {
			c.FailOn("attention", operands, "the packed examples have %d positions, but the queries have %d", p.positions, q.Dim(1))
		}
		a.Flags, in = a.Flags|ir.WithExamples, append(in, value(p.offsets))
	}
	if opts.Mask != nil {
		scores := followedBy(queries.Axes(0, 1), q.Dim(2), q.Dim(1), k.Dim(1))
		if both, ok := ir.BroadcastShapes(&scores, &value(opts.Mask).Type().Shape); !ok || !both.SameSize(&scores) {
			c.FailOn("attention", operands, "the mask %s does not broadcast to [batch, head, query, key], here %s", opts.Mask.Type(), scores)
		}
		bias := stretched(scoreBias(c, opts.Mask), scores)
		a.Flags, in = a.Flags|ir.WithBias, append(in, value(bias))
	}
	if opts.Dropout != 0 {
		if !(opts.Dropout > 0 && float32(opts.Dropout) < 1) {
			c.FailOn("attention", operands, "the dropout rate %v is outside [0, 1)", opts.Dropout)
		}
		shape := queries.With(3, 2)
		ids, seed0, seed1 := draw.Next(c, shape)
		a.Flags, in = a.Flags|ir.WithDropout, append(in, ir.RandomBits(&c.Builder, shape, ids, seed0, seed1), c.Scalar(ir.Float32, opts.Dropout))
	}
	if opts.Mask != nil && opts.Mask.NeedsGrad() && opts.Cap != 0 && c.Taping() { // no kernel has that gradient
		c.Check(ir.Attention, &a, in)
		return tensor(ir.SquareAttention(&c.Builder, &a, in)[0])
	}
	return tensor(c.With(ir.Attention, a, in...))
}

func followedBy(shape ir.Shape, dims ...int) ir.Shape {
	for _, n := range dims {
		shape.Append(n)
	}
	return shape
}

func scoreBias(c *engine.Context, mask *sherd.Tensor) *sherd.Tensor {
	if mask.DType().IsInt() {
		c.FailOn("attention", []*engine.Value{value(mask)}, "a mask must be bools or floats")
	}
	if mask.DType() != sherd.Bool {
		return mask.Cast(sherd.Float32)
	}
	shape := value(mask).Type().Shape
	return tensor(c.Do(ir.Select, value(mask), c.Full(ir.Float32, shape, 0), c.Full(ir.Float32, shape, math.Inf(-1))))
}
