package nn

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Ignore is the target that leaves its row out of a cross-entropy.
const Ignore = -100

// CrossEntropies is the Float32 loss of each row of logits [..., classes] against integer targets [...].
// It is zero where the target is Ignore.
func CrossEntropies(logits, targets *sherd.Tensor) *sherd.Tensor {
	c := engine.For("cross entropy", value(logits), value(targets))
	of, want := value(logits).Type(), value(targets).Type()
	if of.Rank() == 0 || !slices.Equal(of.Slice()[:of.Rank()-1], want.Slice()) {
		c.FailOn("cross entropy", []*engine.Value{value(logits), value(targets)}, "each row of logits [..., classes] needs one target, an integer; CrossEntropyWith takes soft ones")
	}
	checked := operand.Index(c, "cross entropy", value(logits), value(targets), of.Dim(-1), true)
	rows := c.Reshape(value(logits), ir.Dims(targets.Len(), of.Dim(-1)))
	return tensor(c.Reshape(c.Do(ir.CrossEntropy, rows, c.Reshape(checked, ir.Dims(targets.Len()))), want.Shape))
}

// CrossEntropy is the mean of CrossEntropies over the targets that are not Ignore, or zero if there is none. Like the
// other losses, on several ranks it has the value for this rank's targets, and the gradient of the mean over all ranks'.
func CrossEntropy(logits, targets *sherd.Tensor) *sherd.Tensor {
	losses := CrossEntropies(logits, targets)
	s := logits.Session()
	count := targets.Cast(sherd.Int32).GreaterEqual(sherd.Zeros(s, sherd.Int32)).Sum()
	return meanOver(losses, count, count.Maximum(sherd.Ones(s, sherd.Int32)))
}

// meanOver is the mean of losses that stand for a count of targets. The divisor is that, or 1 in place of zero.
func meanOver(losses, count, divisor *sherd.Tensor) *sherd.Tensor {
	// Tensor.Div would count a rank without targets as having one.
	c := engine.For("cross entropy", value(losses))
	mean := c.Div(value(losses.Sum()), c.Float(value(divisor)))
	loss := shard.AsMeanOf(c, mean.(*engine.Value), value(count))
	if losses.Rank() > 1 && (losses.Dim(0) > 1 || !value(losses).Type().Varies()) { // a packed row may have many
		shard.NoteExamples(loss, losses.Dim(0))
	}
	return tensor(loss)
}

// pair refuses to broadcast, which in a loss is nearly always a mistake, and converts to Float32.
func pair(op string, x, targets *sherd.Tensor) (_, _ *sherd.Tensor) {
	c := engine.For(op, value(x), value(targets))
	if !value(x).Type().SameSize(&value(targets).Type().Shape) {
		c.FailOn(op, []*engine.Value{value(x), value(targets)}, "the shapes differ")
	}
	return x.Cast(sherd.Float32), targets.Cast(sherd.Float32)
}

// MSE is the mean squared difference of two tensors of one shape.
func MSE(predictions, targets *sherd.Tensor) *sherd.Tensor {
	predictions, targets = pair("mse", predictions, targets)
	return predictions.Sub(targets).Square().Mean()
}

// MAE is the mean absolute difference of two tensors of one shape.
func MAE(predictions, targets *sherd.Tensor) *sherd.Tensor {
	predictions, targets = pair("mae", predictions, targets)
	return predictions.Sub(targets).Abs().Mean()
}

// Huber is the mean of half the squared difference up to a positive delta, and of a straight line beyond.
func Huber(predictions, targets *sherd.Tensor, delta float64) *sherd.Tensor {
	predictions, targets = pair("huber", predictions, targets)
	if !(delta > 0) {
		fault.Fail("huber", "delta must be positive, not %v", delta)
	}
	difference := predictions.Sub(targets)
	near := difference.Clamp(-delta, delta)
	return near.Mul(difference.Sub(near.MulScalar(0.5))).Mean()
}

// BinaryCrossEntropy is the mean loss of logits against targets of their shape, between 0 and 1.
func BinaryCrossEntropy(logits, targets *sherd.Tensor) *sherd.Tensor {
	logits, targets = pair("binary cross entropy", logits, targets)
	// Mirrored, a confident and right answer is no difference of two large numbers.
	mirrored := logits.Greater(sherd.Zeros(logits.Session(), sherd.Float32))
	logits, targets = sherd.Where(mirrored, logits.Neg(), logits), sherd.Where(mirrored, targets.Neg().AddScalar(1), targets)
	return logits.Softplus().Sub(logits.Mul(targets)).Mean()
}
