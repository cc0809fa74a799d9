package nn

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// Boundaries keeps apart the examples that share a row, in [CausalConv] and [DeltaRule]. With the zero value each row is
// one example.
type Boundaries struct {
	// Packing, if not nil, describes examples that lie end to end in a batch of one.
	Packing *Packing
	// Starts, bools [batch, position], instead marks each token that begins an example, in any number of rows.
	Starts *sherd.Tensor
}

// addTo appends the starts of x's examples to an op's operands, if there are any.
func (b Boundaries) addTo(c *engine.Context, op string, x *sherd.Tensor, a *ir.Attrs, in []ir.Val) []ir.Val {
	tokens, operands := value(x).Type().Axes(0, 2), []*engine.Value{value(x)}
	switch p := b.Packing; {
	case p != nil && (b.Starts != nil || x.Dim(0) != 1):
		c.FailOn(op, operands, "packed examples take a batch of one, and no Starts")
	case p != nil && (p.offsets == nil || p.positions != x.Dim(1)):
		c.FailOn(op, operands, "the packed examples have %d positions, but the input has %d", p.positions, x.Dim(1))
	case p != nil:
		in = append(in, c.From(ir.Type{DType: ir.Bool, Shape: tokens}, engine.Bytes(p.starts())))
	case b.Starts != nil:
		in = append(in, value(stretched(b.Starts, tokens)))
	default:
		return in
	}
	a.Flags |= ir.WithStarts
	return in
}

// CausalConv filters each channel along the positions, from each position and those just before it. It is PyTorch's Conv1d
// with a group for each channel, on an input that is padded on the left.
type CausalConv struct {
	Weight *sherd.Param // [channel, 1, tap]; the last tap takes the position itself
	Bias   *sherd.Param // [channel], or nil
}

// NewCausalConv draws the weight and the bias uniformly within 1/sqrt(taps) of zero. Set Bias to nil for none.
// A filter has at most 256 taps.
func NewCausalConv(s *sherd.Session, channels, taps int) *CausalConv {
	bound := 1 / math.Sqrt(float64(taps))
	return &CausalConv{sherd.NewParam(s, sherd.Uniform(-bound, bound), channels, 1, taps), sherd.NewParam(s, sherd.Uniform(-bound, bound), channels)}
}

// Forward takes [batch, position, channel], with one example in each row. It sums in float32, and returns the dtype of x.
func (l *CausalConv) Forward(x *sherd.Tensor) *sherd.Tensor { return l.ForwardWithin(x, Boundaries{}) }

// ForwardWithin is Forward on rows of several examples, each of which it pads with zeros.
func (l *CausalConv) ForwardWithin(x *sherd.Tensor, examples Boundaries) *sherd.Tensor {
	const op = "causal convolution"
	weight := weightOf(l, l.Weight)
	c := engine.For(op, value(x), value(weight))
	if x.Rank() != 3 || weight.Rank() != 3 || weight.Dim(1) != 1 {
		c.FailOn(op, []*engine.Value{value(x), value(weight)}, "needs an input [batch, position, channel] and a weight [channel, 1, tap]")
	}
	var a ir.Attrs
	in := examples.addTo(c, op, x, &a, []ir.Val{value(x), value(weight.Reshape(weight.Dim(0), -1))})
	y := tensor(c.With(ir.CausalConv, a, in...))
	if l.Bias == nil {
		return y
	}
	return y.Add(tensor(c.Convert(value(l.Bias.Tensor()), y.DType())))
}

// DeltaOptions adjust [DeltaRule].
type DeltaOptions struct {
	// Boundaries has each example after a row's first begin with a state of zeros.
	Boundaries
	// State, floats [batch, value head, key size, value size], is that before each row. Nil means zeros.
	State *sherd.Tensor
	// Normalize first divides each query and key by the root of its sum of squares plus 1e-6, as Qwen3.5 does.
	// Keys longer than sqrt(2/beta) make the state grow without bound.
	Normalize bool
	// Scale multiplies the queries. Zero means 1 over the root of their size.
	Scale float64
}

// DeltaRule is the linear attention of gated DeltaNet. Each value head has a state S [key size, value size], which each
// token in turn updates and reads:
//
//	S = exp(decay) S;   S += k (beta (v - Sᵀk))ᵀ;   out = Sᵀq scale
//
// q, k and v are [batch, position, head, size], with sizes up to 1024. q and k may have fewer heads, each of which serves a
// group of neighbouring value heads. decay, which is at most zero, and beta are [batch, position, value head].
//
// out is shaped as v. If opts has a State, last is the state after each row, and otherwise nil. Both pass gradients on.
// The state is carried in float32 in any dtype of compute. Time and memory are linear in the positions.
func DeltaRule(q, k, v, decay, beta *sherd.Tensor, opts DeltaOptions) (out, last *sherd.Tensor) {
	const op = "delta rule"
	operands := []*engine.Value{value(q), value(k), value(v), value(decay), value(beta)}
	c := engine.For(op, operands...)
	dtype := operand.ProductType(c, op, operands[:3]...)
	if q.Rank() != 4 || k.Rank() != 4 || v.Rank() != 4 || !decay.DType().IsFloat() || !beta.DType().IsFloat() {
		c.FailOn(op, operands, "queries, keys and values must be [batch, position, head, size], and the decay and beta floats")
	}
	gain := 1.0
	if opts.Scale != 0 {
		gain = opts.Scale * math.Sqrt(float64(q.Dim(3)))
	}
	if opts.Normalize {
		q, k = withLength(c, q, gain), withLength(c, k, 1)
	} else if gain != 1 {
		q = q.MulScalar(gain)
	}
	var a ir.Attrs
	in := opts.addTo(c, op, v, &a, append(make([]ir.Val, 0, 7),
		value(q.Cast(dtype)), value(k.Cast(dtype)), value(v.Cast(dtype)), value(decay.Cast(sherd.Float32)), value(beta.Cast(sherd.Float32))))
	if opts.State == nil {
		return tensor(c.With(ir.DeltaRule, a, in...)), nil
	}
	a.Flags |= ir.WithState
	results := c.Multi(ir.DeltaRule, a, append(in, value(opts.State.Cast(sherd.Float32)))...)
	return tensor(results[0]), tensor(results[1])
}

// withLength scales each vector along the last axis to a length, as a norm with a constant weight.
func withLength(c *engine.Context, x *sherd.Tensor, length float64) *sherd.Tensor {
	size := float64(x.Dim(-1))
	weight := c.Broadcast(c.Scalar(ir.Float32, length/math.Sqrt(size)), ir.Dims(x.Dim(-1)))
	return tensor(c.Do(ir.Norm, value(x), c.Scalar(ir.Float32, 1e-6/size), weight))
}
