package nn

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
)

// CrossEntropyOptions adjust a cross-entropy, as in PyTorch.
type CrossEntropyOptions struct {
	// Smoothing, from 0 to 1, is the share of each target that is spread evenly over all classes.
	Smoothing float64
	// Weights, floats [classes] or nil, weighs each class. The mean over integer targets then divides by the sum of their weights.
	Weights *sherd.Tensor
}

// CrossEntropyWith is CrossEntropy with options. The targets may also be soft: floats of the logits' shape, with each class's
// probability. A class whose probability is zero adds nothing, even if its logit is -Inf.
func CrossEntropyWith(logits, targets *sherd.Tensor, opts CrossEntropyOptions) *sherd.Tensor {
	const op = "cross entropy"
	c, operands := engine.For(op, value(logits), value(targets)), []*engine.Value{value(logits), value(targets)}
	isSoft, weights := targets.DType().IsFloat(), opts.Weights
	switch {
	case logits.Rank() == 0 || isSoft && !slices.Equal(logits.Shape(), targets.Shape()):
		c.FailOn(op, operands, "the logits need an axis of classes, and targets that are floats must have their shape")
	case !(opts.Smoothing >= 0 && opts.Smoothing <= 1):
		c.FailOn(op, operands, "the smoothing %v is outside [0, 1]", opts.Smoothing)
	case weights != nil && (!weights.DType().IsFloat() || weights.Rank() != 1 || weights.Len() != logits.Dim(-1)):
		c.FailOn(op, operands, "the weights are %s, but must be a float for each of the %d classes", weights.Type(), logits.Dim(-1))
	}
	s, evenly := logits.Session(), opts.Smoothing/float64(logits.Dim(-1))
	zero := sherd.Zeros(s, sherd.Float32)
	surprises := func() *sherd.Tensor { // of each class
		// LogSoftmax would save its float32 result, where this leaves the backward pass to read the logits.
		x := logits.Cast(sherd.Float32)
		x = x.Sub(x.Detach().Max(-1).Unsqueeze(-1))
		x = x.Exp().Sum(-1).Log().Unsqueeze(-1).Sub(x)
		if isSoft && opts.Smoothing == 0 {
			x = sherd.Where(x.IsFinite().Or(x.IsNaN()).Or(targets.NotEqual(zero)), x, zero)
		}
		if weights != nil {
			x = x.Mul(weights)
		}
		return x
	}
	if isSoft {
		return surprises().Mul(targets.Cast(sherd.Float32).MulScalar(1 - opts.Smoothing).AddScalar(evenly)).Sum(-1).Mean()
	}
	losses, counts := CrossEntropies(logits, targets), targets.GreaterEqual(sherd.Zeros(s, sherd.Int32))
	shares := counts.Cast(sherd.Float32)
	if weights != nil {
		shares = sherd.Where(counts, weights.Cast(sherd.Float32).Take(0, targets.Maximum(sherd.Zeros(s, sherd.Int32))), zero)
		losses = losses.Mul(shares)
	}
	if opts.Smoothing > 0 {
		losses = losses.MulScalar(1 - opts.Smoothing).Add(sherd.Where(counts, surprises().Sum(-1).MulScalar(evenly), zero))
	}
	total := shares.Sum()
	return meanOver(losses, total, sherd.Where(total.Equal(zero), sherd.Ones(s, sherd.Float32), total))
}
