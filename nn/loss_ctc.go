package nn

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/operand"
)

// impossible stands for the logarithm of zero, whose differences would be NaN.
const impossible = -1e30

// CTC is the loss of connectionist temporal classification, as speech recognition has. The logits are [batch, position, class],
// and one class is the blank. The targets are integers [batch, label], filled up with Ignore. lengths, integers [batch] or nil, says
// how many positions of each row are real.
//
// It is the mean over the rows of each one's loss for a label. A row with too few positions for its labels adds zero, as with
// PyTorch's zero_infinity. Each position adds its ops to the graph.
func CTC(logits, targets, lengths *sherd.Tensor, blank int) *sherd.Tensor {
	const op = "ctc"
	c, operands := engine.For(op, value(logits), value(targets)), []*engine.Value{value(logits), value(targets)}
	switch {
	case logits.Rank() != 3 || targets.Rank() != 2 || targets.Dim(0) != logits.Dim(0):
		c.FailOn(op, operands, "the logits must be [batch, position, class], and the targets [batch, label]")
	case blank < 0 || blank >= logits.Dim(2):
		c.FailOn(op, operands, "the blank %d is no class", blank)
	case lengths != nil && (lengths.Rank() != 1 || lengths.Len() != logits.Dim(0)):
		c.FailOn(op, operands, "the lengths are %s, but must be one for each row", lengths.Type())
	}
	s, positions, most := logits.Session(), logits.Dim(1), targets.Dim(1)
	zero, nowhere := sherd.Zeros(s, sherd.Float32), sherd.Full(s, sherd.Float32, impossible)
	labels := tensor(operand.Index(c, op, value(logits), value(targets), logits.Dim(2), true))
	isIgnored := labels.Less(zero)
	count := isIgnored.Not().Sum(1)
	labels = labels.Gather(1, isIgnored.ArgSort(1, false)).Clamp(0, float64(logits.Dim(2)-1))
	differs := labels.NotEqual(labels.Pad(1, 1, 0).Slice(1, 0, most))
	isReal := sherd.Ones(s, sherd.Bool, 1, positions, 1)
	if lengths != nil {
		isReal = realPositions(c, op, logits, lengths)
	}
	logs := sherd.Where(isReal, logits.Cast(sherd.Float32), zero).LogSoftmax(2).Clamp(impossible, math.Inf(1))
	ofBlank, ofLabels := logs.Slice(2, blank, blank+1), logs.Gather(2, labels.Unsqueeze(1))

	// These are the logarithms of the probabilities that a path has given i labels and then a blank, or is at its label i.
	batch := value(logits).Type().Axes(0, 1)
	atBlank := stretched(sherd.Where(sherd.Arange(s, most+1).Equal(zero), zero, nowhere), followedBy(batch, most+1))
	atLabel, noLabel := stretched(nowhere, followedBy(batch, most)), stretched(nowhere, followedBy(batch, 1))
	given := func() *sherd.Tensor { return addLogs(atBlank, sherd.Concat(1, noLabel, atLabel)) }
	for position := range positions {
		ready, moves := given(), isReal.At(1, position)
		arriving := sherd.Where(differs, ready.Slice(1, 0, most), atBlank.Slice(1, 0, most)) // a blank must part equal labels
		atLabel = sherd.Where(moves, addLogs(atLabel, arriving).Add(ofLabels.At(1, position)), atLabel)
		atBlank = sherd.Where(moves, ready.Add(ofBlank.At(1, position)), atBlank)
	}
	losses := given().Gather(1, count.Unsqueeze(1)).Squeeze(1).Neg()
	losses = sherd.Where(losses.GreaterEqual(sherd.Scalar(s, -impossible/2)), zero, losses)
	return losses.Div(count.Maximum(sherd.Ones(s, sherd.Int32))).Mean()
}

// addLogs is the logarithm of exp(x) + exp(y), for finite ones.
func addLogs(x, y *sherd.Tensor) *sherd.Tensor {
	greater := x.Maximum(y).Detach()
	return x.Sub(greater).Exp().Add(y.Sub(greater).Exp()).Log().Add(greater)
}
