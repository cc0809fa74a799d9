package sherd

import (
	"math"

	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// WithSeed calls f, whose random numbers follow from the seed and their order within it alone. So the same seed gives the same
// numbers again, as for a fixed noise in validation, and the draws before and after are as they would be without f.
// Rows have the numbers of their places in the global batch, as elsewhere. In a compiled call, a new seed compiles nothing.
func (s *Session) WithSeed(seed uint64, f func()) { draw.WithSeed(s.toCall("with seed", f), seed, f) }

// RandInt draws Int32 numbers uniformly from low to high-1.
func RandInt(s *Session, low, high int, dims ...int) *Tensor {
	c, shape := s.context(), operand.Shape("rand int", dims)
	if low >= high || low < math.MinInt32 || high-1 > math.MaxInt32 {
		fault.Fail("rand int", "the range from %d up to %d is empty, or outside Int32", low, high)
	}
	bits := func() ir.Val {
		ids, seed0, seed1 := draw.Next(c, shape)
		drawn := ir.RandomBits(&c.Builder, shape, ids, seed0, seed1)
		return c.Cast(c.Do(ir.And, drawn, c.Like(drawn, math.MaxInt32)), Int64)
	}
	// With 62 bits, no remainder is measurably likelier than another.
	wide := c.Add(c.Scale(bits(), 1<<31), bits())
	count := c.Spread(c.Scalar(Int64, float64(high-low)), wide)
	rest := c.Sub(wide, c.Mul(c.Div(wide, count), count))
	drawn := c.Cast(c.Add(rest, c.Spread(c.Scalar(Int64, float64(low)), wide)), Int32)
	return tensor(drawn.(*engine.Value).Between(low, high-1))
}

// Categorical draws a class for each row of logits [..., classes], with the probabilities of their softmax, as Int32 [...].
// A logit of -Inf is never drawn. A row that has no other, or has a NaN, is an error.
func Categorical(logits *Tensor) *Tensor {
	c := contextOf("categorical", logits)
	if logits.Rank() == 0 || !logits.DType().IsFloat() {
		logits.fail("categorical", nil, "the logits must be floats [..., classes]")
	}
	ids, seed0, seed1 := draw.Next(c, logits.of().Shape)
	uniform := tensor(c.With(ir.Uniform, ir.Attrs{Shape: logits.of().Shape}, ids, seed0, seed1))
	gumbel := uniform.Clamp(0x1p-25, 1).Log().Neg().Log().Neg()
	x := logits.Detach().Cast(Float32)
	greatest := x.Max(-1)
	canDraw := greatest.Greater(Scalar(logits.Session(), math.Inf(-1)))
	operand.Require(c, "categorical", canDraw.value(), "a row of the logits has a NaN, or nothing but -Inf")
	return x.Sub(greatest.Unsqueeze(-1)).Add(gumbel).ArgMax(-1) // large logits would round the noise away
}
