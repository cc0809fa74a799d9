package train

import (
	"fmt"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/nn"
)

// dpo raises the chosen answer over the rejected one, each measured against a reference: the starting weights.
func init() {
	objectives["dpo"] = objectiveKind{
		rows: data.Answers, compares: true, rateScale: 0.05, // TRL's default for DPO is that share of its default for fine-tuning
		settings: []setting{
			{name: "beta", usual: "0.1", check: positive, usage: "with --objective dpo, how strongly the model is held to the reference"},
			{name: "reference", optional: true, usage: "with --objective dpo, the `model` to compare with (default: the starting weights)"},
		},
		build: func(t *Trainer, s settings) (objective, error) {
			reference, err := newReference(t, logProbabilities)
			beta := s.number("beta")
			return objective{count: countOfItems, metrics: pairMetrics, reference: reference, sums: func(b microBatch) []*sherd.Tensor {
				return pairSums(b, logProbabilities(b, b.logitsAsInTraining(t.Model)).Sub(reference.of(b)).MulScalar(beta))
			}}, err
		},
	}
}

// logProbabilities is that of each sequence's targets together.
func logProbabilities(b microBatch, logits *sherd.Tensor) *sherd.Tensor {
	return b.bySequence(nn.CrossEntropies(logits, b.targets())).Neg()
}

func positive(flag string, value float64) error {
	if notNegative(flag, value) != nil || float32(value) == 0 {
		return fmt.Errorf("--%s is %v; it must be above zero, and finite in float32", flag, value)
	}
	return nil
}
