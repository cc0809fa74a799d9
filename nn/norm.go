package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
)

// LayerNorm gives the last axis a mean of zero and a variance of one, and then scales and shifts it.
type LayerNorm struct {
	Weight  *sherd.Param // or nil
	Bias    *sherd.Param // or nil
	Epsilon float64
}

// NewLayerNorm starts with a weight of ones, a bias of zeros and an epsilon of 1e-5.
func NewLayerNorm(s *sherd.Session, width int) *LayerNorm {
	return &LayerNorm{sherd.NewParam(s, sherd.Constant(1), width), sherd.NewParam(s, sherd.Init{}, width), 1e-5}
}

// Forward computes in float32, and returns the dtype of x.
func (n *LayerNorm) Forward(x *sherd.Tensor) *sherd.Tensor {
	c, centred := engine.For("layer norm", value(x)), ir.Attrs{Flags: ir.Centred}
	epsilon, weight := c.Scalar(ir.Float32, n.Epsilon), value(scaleOf(n, n.Weight, x, -1))
	return tensor(operand.RowWise(c, value(x), func(x ir.Val) ir.Val {
		if n.Bias == nil {
			return c.With(ir.Norm, centred, x, epsilon, weight)
		}
		return c.With(ir.Norm, centred, x, epsilon, weight, value(n.Bias.Tensor()))
	}))
}

// scaleOf reads a norm's weight. If it has none, that is ones for an axis of x.
func scaleOf(layer any, weight *sherd.Param, x *sherd.Tensor, axis int) *sherd.Tensor {
	if weight != nil {
		return weight.Tensor()
	}
	boundary.Require(engine.For("norm", value(x)), layer)
	if axis >= x.Rank() || x.Rank() == 0 { // the layer will say what is wrong
		return sherd.Ones(x.Session(), sherd.Float32, 1)
	}
	return sherd.Ones(x.Session(), sherd.Float32, x.Dim(axis))
}

// RMSNorm gives the last axis a mean square of one, and then scales it.
type RMSNorm struct {
	Weight  *sherd.Param // or nil
	Epsilon float64
}

// NewRMSNorm starts with a weight of ones and an epsilon of 1e-5.
func NewRMSNorm(s *sherd.Session, width int) *RMSNorm {
	return &RMSNorm{sherd.NewParam(s, sherd.Constant(1), width), 1e-5}
}

// Forward computes in float32, and returns the dtype of x.
func (n *RMSNorm) Forward(x *sherd.Tensor) *sherd.Tensor {
	c := engine.For("rms norm", value(x))
	epsilon, weight := c.Scalar(ir.Float32, n.Epsilon), value(scaleOf(n, n.Weight, x, -1))
	return tensor(operand.RowWise(c, value(x), func(x ir.Val) ir.Val { return c.Do(ir.Norm, x, epsilon, weight) }))
}

// BatchNorm gives each element of the last axis a mean of zero and a variance of one over all the other axes, and then
// scales and shifts it. While training it uses the batch's own statistics, and keeps their running averages, which it
// uses otherwise. The batch is that of all the ranks that share the layer, so in training they all call it.
type BatchNorm struct {
	Weight, Bias            *sherd.Param // or nil
	RunningMean, RunningVar *sherd.State
	// Momentum is the weight of a batch in the running averages.
	Epsilon, Momentum float64
	evaluating        bool
}

// NewBatchNorm starts with a weight and a running variance of ones, an epsilon of 1e-5 and a momentum of 0.1.
func NewBatchNorm(s *sherd.Session, width int) *BatchNorm {
	n := &BatchNorm{
		Weight: sherd.NewParam(s, sherd.Constant(1), width), Bias: sherd.NewParam(s, sherd.Init{}, width),
		RunningMean: sherd.NewState(s, sherd.Float32, width), RunningVar: sherd.NewState(s, sherd.Float32, width),
		Epsilon: 1e-5, Momentum: 0.1,
	}
	n.RunningVar.Set(sherd.Ones(s, sherd.Float32, width))
	return n
}

// SetTraining chooses the batch's statistics, as at the start, or the running averages.
func (n *BatchNorm) SetTraining(training bool) { n.evaluating = !training }

// Forward computes in float32, and returns the dtype of x.
func (n *BatchNorm) Forward(x *sherd.Tensor) *sherd.Tensor {
	return n.normalise(x, n.scale(n, x))
}

// scale reads the weight, or gives ones for a layer that has none.
func (n *BatchNorm) scale(layer any, x *sherd.Tensor) *sherd.Tensor {
	if n.Weight != nil {
		return n.Weight.Tensor()
	}
	boundary.Require(engine.For("batch norm", value(x)), layer)
	return sherd.Ones(x.Session(), sherd.Float32, n.RunningMean.Type().Shape...)
}

// sharers are the ranks of the weight, or else those of the running averages.
func (n *BatchNorm) sharers() shard.Sharers {
	if n.Weight != nil {
		return shard.SharersOf(bridge.Param(n.Weight))
	}
	return shard.SharersOfState(bridge.Variable(n.RunningMean))
}

// moments is the mean and the variance of each column.
func moments(rows *sherd.Tensor) (mean, variance *sherd.Tensor) {
	rough := rows.Detach().Mean(0) // the deviation may be smaller than its rounding error
	mean = rough.Add(rows.Sub(rough).Mean(0))
	return mean, rows.Sub(mean).Square().Mean(0)
}

func (n *BatchNorm) normalise(x, weight *sherd.Tensor) *sherd.Tensor {
	c := engine.For("batch norm", value(x))
	sharers := n.sharers()
	isSpread := sharers.Count() > 1
	isAlone := !n.evaluating && !isSpread && !c.IsElsewhere() // only its own stage of a pipeline knows the layer's ranks
	if !x.DType().IsFloat() || x.Rank() == 0 || x.Dim(-1) != weight.Len() || isAlone && x.Len() == x.Dim(-1) {
		c.FailOn("batch norm", []*engine.Value{value(x), value(weight)},
			"the input must be floats whose last axis is as long as the weight, and in training more than one row")
	}
	rows := x.Cast(sherd.Float32).Reshape(-1, weight.Len())
	mean, variance := n.RunningMean.Tensor(), n.RunningVar.Tensor()
	if !n.evaluating {
		follow := func(average *sherd.State, old, latest *sherd.Tensor) {
			average.Set(old.Add(latest.Sub(old).MulScalar(n.Momentum)))
		}
		oldMean, oldVariance, count := mean, variance, float64(rows.Dim(0))
		mean, variance = sampledMoments(rows)
		var unbiased *sherd.Tensor
		if isSpread {
			mean, variance, unbiased = overRanks(sharers, mean, variance, count)
		} else {
			unbiased = variance.Detach().MulScalar(count / (count - 1))
		}
		follow(n.RunningMean, oldMean, mean.Detach())
		follow(n.RunningVar, oldVariance, unbiased)
	}
	y := rows.Sub(mean).Mul(variance.AddScalar(n.Epsilon).Rsqrt().Mul(weight))
	if n.Bias != nil {
		y = y.Add(n.Bias.Tensor())
	}
	return y.Cast(x.DType()).Reshape(x.Shape()...)
}

// overRanks combines the statistics of each rank's rows into those of all. The last result divides by one row less.
func overRanks(sharers shard.Sharers, mean, variance *sherd.Tensor, count float64) (_, _, unbiased *sherd.Tensor) {
	if sharers.Param != nil {
		count /= float64(place.Twins(sharers.Param))
	}
	sum := func(x *sherd.Tensor) *sherd.Tensor {
		return tensor(sharers.Sum(engine.For("batch norm", value(x)), value(x.MulScalar(count))))
	}
	sums := sum(sherd.Concat(0, mean, sherd.Ones(mean.Session(), sherd.Float32, 1))).Split(0, mean.Len(), 1)
	total := sums[1].Detach()
	joint := sums[0].Div(total)
	variance = sum(variance.Add(mean.Sub(joint).Square())).Div(total)
	return joint, variance, variance.Detach().Mul(total.Div(total.AddScalar(-1)))
}
