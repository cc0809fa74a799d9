package sherd

import (
	"math"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Neg is -t.
func (t *Tensor) Neg() *Tensor { return t.unary(ir.Neg) }

// Abs is the absolute value.
func (t *Tensor) Abs() *Tensor { return t.unary(ir.Abs) }

// Square is t * t.
func (t *Tensor) Square() *Tensor { return t.Mul(t) }

// Sign is -1, 0 or 1. Its gradient is zero, as is that of Floor, Ceil and Round.
func (t *Tensor) Sign() *Tensor {
	c, x := contextOf("sign", t), t.value()
	zero := c.Like(x, 0)
	sign := c.Sub(c.Cast(c.Do(ir.Less, zero, x), t.DType()), c.Cast(c.Do(ir.Less, x, zero), t.DType()))
	if t.NeedsGrad() { // through Floor, the gradient is zero rather than absent
		sign = c.Do(ir.Select, c.Do(ir.Equal, x, zero), c.Do(ir.Floor, c.Do(ir.Abs, x)), sign)
	}
	return tensor(sign)
}

// Floor rounds down. Like Ceil and Round, it leaves integers as they are.
func (t *Tensor) Floor() *Tensor {
	if t.DType().IsInt() {
		return t.Reshape(t.Shape()...)
	}
	return t.unary(ir.Floor)
}

// Ceil rounds up.
func (t *Tensor) Ceil() *Tensor { return t.Neg().Floor().Neg() }

// Round rounds to the nearest whole number, and halves to the even one.
func (t *Tensor) Round() *Tensor {
	if !t.DType().IsFloat() {
		return t.Floor()
	}
	return t.inFloat32("round", func(c *engine.Context, x ir.Val) ir.Val {
		below := c.Do(ir.Floor, x)
		middle, half := c.Shift(below, 0.5), c.Scale(below, 0.5)
		odd := c.Do(ir.Less, c.Do(ir.Floor, half), half)
		// From 2^23 on the middle is itself rounded, but there x is whole.
		up := c.Do(ir.And, c.Do(ir.Less, below, x), c.Do(ir.Select, odd, c.Do(ir.LessEqual, middle, x), c.Do(ir.Less, middle, x)))
		return c.Do(ir.Select, up, c.Do(ir.Neg, c.Sub(c.Like(x, -1), below)), below) // from -1, up is -0
	})
}

// Exp is e to the power of t.
func (t *Tensor) Exp() *Tensor { return t.float().unary(ir.Exp) }

// Expm1 is exp(t) - 1, accurate for small t.
func (t *Tensor) Expm1() *Tensor { return t.inFloat32("expm1", expm1) }

// expm1 takes a series near zero. Each branch sees only its own elements, so the other's overflow spoils no gradient.
func expm1(c *engine.Context, x ir.Val) ir.Val {
	near := c.Do(ir.Less, c.Do(ir.Abs, x), c.Like(x, 1))
	small, series := c.Mask(near, x), c.Like(x, 1)
	for n := 11.0; n > 1; n-- {
		series = c.Shift(c.Scale(c.Mul(series, small), 1/n), 1)
	}
	return c.Do(ir.Select, near, c.Mul(small, series), c.Shift(c.Do(ir.Exp, x), -1))
}

// Log is the natural logarithm.
func (t *Tensor) Log() *Tensor { return t.float().unary(ir.Log) }

// Log1p is log(1 + t), accurate for small t.
func (t *Tensor) Log1p() *Tensor { return t.inFloat32("log1p", log1p) }

// log1p corrects the logarithm by what rounding 1+x has lost. The correction has no gradient.
func log1p(c *engine.Context, x ir.Val) ir.Val {
	sum := c.Shift(x, 1)
	fixed, fixedSum := c.Detach(x.(*engine.Value)), c.Detach(sum.(*engine.Value))
	lost := c.Div(c.Sub(fixed, c.Shift(fixedSum, -1)), fixedSum)
	y := c.Add(c.Do(ir.Log, sum), c.Mask(c.Do(ir.Less, c.Do(ir.Abs, fixed), c.Like(x, 1)), lost))
	return c.Do(ir.Select, c.Do(ir.Equal, fixed, c.Like(x, 0)), x, y) // keeps the sign of a zero
}

// Sqrt is the square root.
func (t *Tensor) Sqrt() *Tensor { return t.float().unary(ir.Sqrt) }

// Rsqrt is 1 over the square root.
func (t *Tensor) Rsqrt() *Tensor {
	return t.inFloat32("rsqrt", func(c *engine.Context, x ir.Val) ir.Val { return c.Div(c.Like(x, 1), c.Do(ir.Sqrt, x)) })
}

// Sin is the sine.
func (t *Tensor) Sin() *Tensor { return t.float().unary(ir.Sin) }

// Cos is the cosine.
func (t *Tensor) Cos() *Tensor { return t.float().unary(ir.Cos) }

// Atan is the inverse of the tangent.
func (t *Tensor) Atan() *Tensor { return t.inFloat32("atan", atan) }

// atan takes a series, once the angle is turned to within an eighth of a circle and then halved.
func atan(c *engine.Context, x ir.Val) ir.Val {
	one, quarter := c.Like(x, 1), c.Like(x, math.Pi/2)
	far := c.Do(ir.Less, one, c.Do(ir.Abs, x))
	z := c.Do(ir.Select, far, c.Div(c.Like(x, -1), c.Do(ir.Select, far, x, one)), x)
	shrink := c.Div(one, c.Shift(c.Do(ir.Sqrt, c.Shift(c.Mul(z, z), 1)), 1))
	half := c.Mul(z, shrink)
	square, series := c.Mul(half, half), c.Like(x, 2.0/21)
	for n := 19.0; n > 0; n -= 2 {
		series = c.Sub(c.Like(x, 2/n), c.Mul(square, series))
	}
	y := c.Mul(z, c.Mul(shrink, series))
	return c.Do(ir.Select, far, c.Add(y, c.Do(ir.Select, c.Do(ir.Less, one, x), quarter, c.Do(ir.Neg, quarter))), y)
}

// Tanh is the hyperbolic tangent.
func (t *Tensor) Tanh() *Tensor { return t.float().unary(ir.Tanh) }

// Erf is the error function.
func (t *Tensor) Erf() *Tensor { return t.float().unary(ir.Erf) }

// Sigmoid is 1 / (1 + exp(-t)).
func (t *Tensor) Sigmoid() *Tensor { return t.float().unary(ir.Sigmoid) }

// ReLU is the greater of t and zero.
func (t *Tensor) ReLU() *Tensor {
	c, x := contextOf("relu", t), t.value()
	zero := c.Like(x, 0)
	return tensor(c.Do(ir.Select, c.Do(ir.LessEqual, x, zero), zero, x))
}

// LeakyReLU multiplies the negative elements by a slope.
func (t *Tensor) LeakyReLU(slope float64) *Tensor {
	return t.inFloat32("leaky relu", func(c *engine.Context, x ir.Val) ir.Val {
		return c.Mul(x, c.Do(ir.Select, c.Do(ir.Less, c.Like(x, 0), x), c.Like(x, 1), c.Spread(c.Scalar(Float32, slope), x)))
	})
}

// GELU is the exact form, with the error function.
func (t *Tensor) GELU() *Tensor {
	return tensor(contextOf("gelu", t).With(ir.GELU, ir.Attrs{Flags: ir.WithErf}, t.float().value()))
}

// GELUTanh is the form with tanh, as in GPT-2.
func (t *Tensor) GELUTanh() *Tensor { return t.float().unary(ir.GELU) }

// SiLU is t * sigmoid(t).
func (t *Tensor) SiLU() *Tensor { return t.float().unary(ir.SiLU) }

// Softplus is log(1 + exp(t)), without overflow.
func (t *Tensor) Softplus() *Tensor {
	return t.inFloat32("softplus", func(c *engine.Context, x ir.Val) ir.Val {
		positive := c.Do(ir.Less, c.Like(x, 0), x)
		return c.Add(c.Mask(positive, x), log1p(c, c.Do(ir.Exp, c.Do(ir.Select, positive, c.Do(ir.Neg, x), x))))
	})
}

// ELU is t where that is positive, and alpha (exp(t) - 1) elsewhere.
func (t *Tensor) ELU(alpha float64) *Tensor {
	return t.inFloat32("elu", func(c *engine.Context, x ir.Val) ir.Val {
		positive := c.Do(ir.Less, c.Like(x, 0), x)
		below := expm1(c, c.Do(ir.Select, positive, c.Like(x, 0), x))
		return c.Do(ir.Select, positive, x, c.Mul(below, c.Spread(c.Scalar(Float32, alpha), x)))
	})
}

// Mish is t * tanh(softplus(t)).
func (t *Tensor) Mish() *Tensor {
	return t.inFloat32("mish", func(c *engine.Context, x ir.Val) ir.Val { return c.Mul(x, tensor(x).Softplus().Tanh().value()) })
}

// ReLU6 limits t to [0, 6]. Unlike Clamp, it has no gradient at a limit.
func (t *Tensor) ReLU6() *Tensor {
	return t.inFloat32("relu6", func(c *engine.Context, x ir.Val) ir.Val { return inside(c, x, 0, 6) })
}

// HardSigmoid rises in a straight line from 0 at -3 to 1 at 3.
func (t *Tensor) HardSigmoid() *Tensor { return t.inFloat32("hard sigmoid", hardSigmoid) }

// HardSwish is t times its HardSigmoid.
func (t *Tensor) HardSwish() *Tensor {
	return t.inFloat32("hard swish", func(c *engine.Context, x ir.Val) ir.Val { return c.Mul(x, hardSigmoid(c, x)) })
}

func hardSigmoid(c *engine.Context, x ir.Val) ir.Val {
	return c.Div(c.Shift(inside(c, x, -3, 3), 3), c.Like(x, 6))
}

// inside limits x to a range, and passes a gradient only strictly within it.
func inside(c *engine.Context, x ir.Val, low, high float64) ir.Val {
	floor, ceiling := c.Like(x, low), c.Like(x, high)
	return c.Do(ir.Select, c.Do(ir.LessEqual, x, floor), floor, c.Do(ir.Select, c.Do(ir.LessEqual, ceiling, x), ceiling, x))
}
