package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

// ImageBatchNorm is BatchNorm for the channels of [batch, channel, ...], as PyTorch's BatchNorm1d, 2d, 3d and SyncBatchNorm
// are. It has their names and shapes, the count of batches included.
type ImageBatchNorm struct {
	BatchNorm
	NumBatchesTracked *sherd.State
}

// NewImageBatchNorm starts as NewBatchNorm does.
func NewImageBatchNorm(s *sherd.Session, channels int) *ImageBatchNorm {
	return &ImageBatchNorm{*NewBatchNorm(s, channels), sherd.NewState(s, sherd.Int64)}
}

// Forward computes in float32, and returns the dtype of x.
func (n *ImageBatchNorm) Forward(x *sherd.Tensor) *sherd.Tensor {
	return withChannelsLast("batch norm", x, n.scale(n, x), func(x, weight *sherd.Tensor) *sherd.Tensor {
		y := n.normalise(x, weight)
		if !n.evaluating {
			n.NumBatchesTracked.Set(n.NumBatchesTracked.Tensor().AddScalar(1))
		}
		return y
	})
}

// sampledMoments takes one pass over many rows. It sums their distances from the mean of a sample, which is so near the true mean
// that the variance loses no digits.
func sampledMoments(rows *sherd.Tensor) (mean, variance *sherd.Tensor) {
	const sample = 127
	if rows.Dim(0) < 8*sample || value(rows).Type().Varies() {
		return moments(rows)
	}
	rough := sampled(rows.Detach(), 0, sample).Sum(0).DivScalar(sample)
	distances := rows.Sub(rough)
	offset := distances.Mean(0)
	return rough.Add(offset), distances.Square().Mean(0).Sub(offset.Square()).Abs() // rounding may take it just below zero
}

// sampled takes places that are spread along an axis. Their count should be a prime, so that they meet all parts of an image.
func sampled(x *sherd.Tensor, axis, count int) *sherd.Tensor {
	places := make([]int32, count)
	for i := range places {
		places[i] = int32((2*i + 1) * x.Dim(axis) / (2 * count))
	}
	return x.Take(axis, sherd.From(x.Session(), places))
}

// withChannelsLast applies a norm to [batch, ..., channel].
func withChannelsLast(op string, x, weight *sherd.Tensor, norm func(x, weight *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
	c := engine.For(op, value(x))
	if !x.DType().IsFloat() || x.Rank() < 2 || x.Dim(1) != weight.Len() {
		c.FailOn(op, []*engine.Value{value(x), value(weight)}, "the input must be floats [batch, channel, ...], with a weight for each channel")
	}
	if x.Rank() == 2 {
		return norm(x, weight)
	}
	return tensor(c.TurnImage(value(norm(tensor(c.TurnImage(value(x), ir.ChannelsLast)), weight)), ir.ChannelsFirst))
}

// GroupNorm gives each group of channels of each example [batch, channel, ...] a mean of zero and a variance of one, and then
// scales and shifts each channel. With a group for each channel it is an instance norm.
type GroupNorm struct {
	Weight  *sherd.Param // or nil
	Bias    *sherd.Param // or nil
	Groups  int
	Epsilon float64
}

// NewGroupNorm starts with a weight of ones, a bias of zeros and an epsilon of 1e-5.
func NewGroupNorm(s *sherd.Session, groups, channels int) *GroupNorm {
	if groups < 1 || channels%groups != 0 {
		fault.Fail("group norm", "%d groups do not divide %d channels", groups, channels)
	}
	return &GroupNorm{sherd.NewParam(s, sherd.Constant(1), channels), sherd.NewParam(s, sherd.Init{}, channels), groups, 1e-5}
}

// Forward computes in float32, and returns the dtype of x.
func (n *GroupNorm) Forward(x *sherd.Tensor) *sherd.Tensor {
	return withChannelsLast("group norm", x, scaleOf(n, n.Weight, x, 1), func(x, weight *sherd.Tensor) *sherd.Tensor {
		batch, channels := x.Dim(0), x.Dim(-1)
		if n.Groups < 1 || channels%n.Groups != 0 {
			engine.For("group norm", value(x)).FailOn("group norm", []*engine.Value{value(weight)}, "%d groups do not divide the channels", n.Groups)
		}
		pixels, width := x.Cast(sherd.Float32).Reshape(batch, -1, channels), channels/n.Groups
		// Whole pixels are summed first, as they lie in memory. Each channel then gets its group's mean.
		mean := func(x *sherd.Tensor) *sherd.Tensor {
			byChannel := x.Sum(1).Reshape(batch, n.Groups, width)
			groups := byChannel.Sum(2).Unsqueeze(2).DivScalar(float64(width * x.Dim(1)))
			return stretched(groups, value(byChannel).Type().Shape).Reshape(batch, 1, channels)
		}
		some := pixels.Detach()
		for _, sample := range []int{127, 31} { // see sampledMoments
			if some.Dim(1) >= 8*sample {
				some = sampled(some, 1, sample)
			}
		}
		rough := mean(some)
		distances := pixels.Sub(rough)
		offset := mean(distances)
		scale := mean(distances.Square()).Sub(offset.Square()).Abs().AddScalar(n.Epsilon).Rsqrt().Mul(weight)
		y := pixels.Sub(rough.Add(offset)).Mul(scale)
		if n.Bias != nil { // its gradient is summed by example first, beside the others
			y = y.Add(stretched(n.Bias.Tensor(), value(scale).Type().Shape))
		}
		return y.Cast(x.DType()).Reshape(x.Shape()...)
	})
}
