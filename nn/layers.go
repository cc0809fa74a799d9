package nn

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/rng"
)

// Linear is x times the transpose of Weight, plus Bias.
type Linear struct {
	Weight *sherd.Param // [out, in]
	Bias   *sherd.Param // [out], or nil
}

// NewLinear draws the weight and the bias uniformly within 1/sqrt(in) of zero. Set Bias to nil for none.
func NewLinear(s *sherd.Session, in, out int) *Linear {
	bound := 1 / math.Sqrt(float64(in))
	return &Linear{sherd.NewParam(s, sherd.Uniform(-bound, bound), out, in), sherd.NewParam(s, sherd.Uniform(-bound, bound), out)}
}

// Forward maps the last axis of x.
func (l *Linear) Forward(x *sherd.Tensor) *sherd.Tensor {
	y := briefly(l.Weight, func() *sherd.Tensor { return project(x, weightOf(l, l.Weight), inFP8(l.Weight)) })
	if l.Bias == nil {
		return y
	}
	return y.Add(tensor(engine.For("linear", value(y)).Convert(value(l.Bias.Tensor()), y.DType())))
}

// weightOf reads a layer's weight. If that is tied, the read itself cannot tell whether the layer has been bypassed.
func weightOf(layer any, p *sherd.Param) *sherd.Tensor {
	weight := p.Tensor()
	if boundary.IsTied(bridge.Param(p)) {
		boundary.Require(engine.For("forward", value(weight)), layer)
	}
	return weight
}

// Project is x times the transpose of a weight [out, in], along the last axis of x.
func Project(x, weight *sherd.Tensor) *sherd.Tensor { return project(x, weight, 0) }

// project takes the flags of inFP8.
func project(x, weight *sherd.Tensor, fp8 ir.Flags) *sherd.Tensor {
	c := engine.For("linear", value(x), value(weight))
	dtype := operand.ProductType(c, "linear", value(x), value(weight))
	if x.Rank() == 0 || weight.Rank() != 2 || x.Dim(-1) != weight.Dim(1) {
		c.FailOn("linear", []*engine.Value{value(x), value(weight)}, "the input's last dimension must be the weight's second")
	}
	op, a := ir.MatMul, ir.Attrs{DType: dtype, Flags: ir.TransposeRight}
	if fp8 != 0 {
		op, a.Flags = ir.FP8MatMul, fp8
	}
	return tensor(operand.RowWise(c, value(x.Cast(dtype)), func(all ir.Val) ir.Val {
		rows := c.Reshape(all, ir.Dims(x.Len()/x.Dim(-1), x.Dim(-1)))
		return c.Reshape(c.With(op, a, rows, c.Convert(value(weight), dtype)), all.Type().With(-1, weight.Dim(0)))
	}))
}

// Embedding is a table of vectors.
type Embedding struct {
	Weight *sherd.Param // [count, width]

	padding *int
}

// NewEmbedding draws the table from the standard normal distribution.
func NewEmbedding(s *sherd.Session, count, width int) *Embedding {
	return &Embedding{Weight: sherd.NewParam(s, sherd.Normal(1), count, width)}
}

// NewPaddedEmbedding is NewEmbedding with PyTorch's padding_idx: the row of that id starts as zeros, and its lookups have no
// gradient. Pool counts it like any other, unless the mask leaves it out.
func NewPaddedEmbedding(s *sherd.Session, count, width, padding int) *Embedding {
	if padding < 0 || padding >= count {
		fault.Fail("embedding", "the id of padding, %d, is outside 0 to %d", padding, count-1)
	}
	e := NewEmbedding(s, count, width)
	draw := bridge.Param(e.Weight).RandomFill(rng.Normal(1))
	e.padding = &padding
	e.Weight.Reset(sherd.InitFunc(func(dst []float32, offset int) error {
		err := draw(dst, offset)
		within := func(at int) int { return min(max(at-offset, 0), len(dst)) }
		clear(dst[within(padding*width):within((padding+1)*width)])
		return err
	}))
	return e
}

// Forward looks up integer ids, and adds the table's width as a last axis.
func (e *Embedding) Forward(ids *sherd.Tensor) *sherd.Tensor {
	return e.lookUp(ids, nil)
}

// Pooling is how Embedding.Pool combines the vectors of a bag.
type Pooling uint8

// The poolings.
const (
	PoolSum Pooling = iota
	PoolMean
	PoolMax
)

// Pool looks up ids and combines the vectors along their last axis. A Bool mask of their shape, if not nil, says which
// count; a bag with none gives zeros.
func (e *Embedding) Pool(ids, mask *sherd.Tensor, pooling Pooling) *sherd.Tensor {
	s := e.Weight.Session()
	engine.For("pool", value(ids))
	if mask == nil {
		mask = sherd.Ones(s, sherd.Bool)
	}
	mask = stretched(mask, value(ids).Type().Shape)
	vectors := e.lookUp(ids, mask)
	counted, zero := mask.Unsqueeze(-1), sherd.Zeros(s, vectors.DType())
	switch pooling {
	case PoolSum:
		return sherd.Where(counted, vectors, zero).Sum(-2)
	case PoolMean:
		return sherd.Where(counted, vectors, zero).Sum(-2).Div(counted.Sum(-2).Maximum(sherd.Ones(s, sherd.Int32)))
	case PoolMax:
		lowest := sherd.Full(s, vectors.DType(), math.Inf(-1))
		return sherd.Where(counted.Any(-2), sherd.Where(counted, vectors, lowest).Max(-2), zero)
	}
	fault.Fail("pool", "unknown pooling %d", pooling)
	return nil
}

// Dropout zeroes elements at random while training.
type Dropout struct {
	Rate float64
	// Axes, if not zero, has each draw decide for all that lies within so many leading axes. 1 drops whole examples, as
	// stochastic depth does, and 2 whole channels, as PyTorch's Dropout2d does.
	Axes       int
	evaluating bool
}

// SetTraining switches the layer on, as it starts, or off.
func (d *Dropout) SetTraining(training bool) { d.evaluating = !training }

// ActiveRate is Rate while training, and otherwise zero.
func (d *Dropout) ActiveRate() float64 {
	if d.evaluating {
		return 0
	}
	return d.Rate
}

// Forward adds nothing to the graph at a rate of zero.
func (d *Dropout) Forward(x *sherd.Tensor) *sherd.Tensor {
	c := engine.For("dropout", value(x))
	boundary.Require(c, d)
	switch {
	case d.Axes < 0 || d.Axes > x.Rank():
		c.FailOn("dropout", []*engine.Value{value(x)}, "the input does not have %d axes to draw for", d.Axes)
	case d.ActiveRate() == 0:
		return x
	case d.Axes == 0:
		return x.Dropout(d.Rate)
	}
	factors := stretched(sherd.Ones(x.Session(), sherd.Float32), value(x).Type().Axes(0, d.Axes)).Dropout(d.Rate)
	return x.Mul(tensor(c.SpreadLeading(value(factors), value(x).Type().Shape))).Cast(x.DType())
}

// PReLU is LeakyReLU with slopes that are learnt: one for all, or one for each channel of [batch, channel, ...].
type PReLU struct{ Weight *sherd.Param }

// NewPReLU starts with slopes of 0.25.
func NewPReLU(s *sherd.Session, slopes int) *PReLU {
	return &PReLU{sherd.NewParam(s, sherd.Constant(0.25), slopes)}
}

// Forward returns the dtype of x.
func (l *PReLU) Forward(x *sherd.Tensor) *sherd.Tensor {
	leak := func(x, slopes *sherd.Tensor) *sherd.Tensor {
		return sherd.Where(x.Greater(sherd.Zeros(x.Session(), x.DType())), x, x.Mul(slopes).Cast(x.DType()))
	}
	slopes := weightOf(l, l.Weight)
	if slopes.Len() == 1 {
		return leak(x, slopes.Reshape())
	}
	return withChannelsLast("prelu", x, slopes, leak)
}

// stretched is Broadcast to a shape that may vary.
func stretched(x *sherd.Tensor, shape ir.Shape) *sherd.Tensor {
	return tensor(engine.For("broadcast", value(x)).Broadcast(value(x), shape))
}
