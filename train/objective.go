package train

import (
	"fmt"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/models"
)

// objectives has each kind by its name. A file objective_NAME.go adds its own.
var objectives = map[string]objectiveKind{}

type objectiveKind struct {
	settings []setting
	rows     data.Kind
	// classes, unless zero, says that the model scores whole sequences with a classifier's head: 1 for a reward, or else the
	// number of classes where neither the model nor any data tells.
	classes int
	// rateScale, unless zero, multiplies the default learning rate of pretrained weights.
	rateScale float64
	// compares says that the loss is a difference of two results, which dropout would drown. That is then off by default.
	compares bool
	// build runs before the trainer's Model is distributed, on a real session or a fake one. It allocates nothing.
	build func(t *Trainer, s settings) (objective, error)
}

// objective is what training minimises. Its loss is a sum over the parts of an update, divided by a count that the host
// knows. That alone makes the result the same under any ranks, micro-batches and packing.
type objective struct {
	// sums returns a micro-batch's summed loss, and then a sum for each of the metrics, all as float32 scalars. Padding adds
	// nothing, and a micro-batch may be all padding. It runs within a compiled call, under NoGrad to validate.
	sums func(b microBatch) []*sherd.Tensor
	// count is what the sums of an update are divided by. It is over all ranks.
	count func(u data.Update) int64

	// The rest may be nil.

	// metrics names what is logged beside the loss. Validation's get validationPrefix.
	metrics []string
	// details gives the metrics that only a whole data set has, from the means of the vectors that sums then returns last.
	details   func(means []float64) []metric
	reference *reference
	// beside is a second model that sums runs without gradients. Stages are balanced with it.
	beside *models.Model
}

func countOfTargets(u data.Update) int64 { return u.Targets }
func countOfItems(u data.Update) int64   { return int64(u.Items) }

// divisor is never zero, even for the blank updates that are planned.
func (o objective) divisor(u data.Update) float64 { return float64(max(o.count(u), 1)) }

// sums returns the objective's loss, and that with its metrics as one vector. With no metrics, both are the one scalar.
func (t *Trainer) sums(batch data.MicroBatch, withDetails bool) (loss, all *sherd.Tensor) {
	sums := t.objective.sums(t.microBatch(batch))
	if len(sums) == 1 {
		return sums[0], sums[0]
	}
	scalars := 1 + len(t.objective.metrics)
	all = sherd.Stack(0, sums[:scalars]...)
	if withDetails && len(sums) > scalars {
		all = sherd.Concat(0, append([]*sherd.Tensor{all}, sums[scalars:]...)...)
	}
	return sums[0], all
}

// checkUpdate refuses one of another kind of data than the objective takes, as far as that shows.
func (t *Trainer) checkUpdate(u data.Update) error {
	for _, batch := range u.MicroBatches {
		if pairs := t.recipe.objectiveKind().rows.Sequences() > 1; batch.Lengths != nil && pairs != (batch.Shared != nil) && hasTargets(batch.Targets) {
			return fmt.Errorf("--objective %s takes another kind of data; see data.Options.Kind", t.recipe.settled()["objective"])
		}
	}
	return nil
}

const validationPrefix = "val_"

// metric is the mean of one of an objective's metrics.
type metric struct {
	name  string
	value *float64 // nil if not finite
}
