package train

import (
	"github.com/sherd-ml/sherd"
)

// distill is KL(teacher ‖ student) at each target. At another temperature than 1 it is multiplied by its square, which keeps the
// gradient's size.
func init() {
	objectives["distill"] = objectiveKind{
		settings: []setting{
			{name: "teacher", usage: "with --objective distill, the `model` to learn from, which has the same vocabulary"},
			{name: "temperature", usual: "1", check: positive, usage: "with --objective distill, what both models' logits are divided by"},
		},
		build: func(t *Trainer, s settings) (objective, error) {
			teacher, err := t.loadFrozen("teacher")
			if err != nil {
				return objective{}, err
			}
			temperature, vocab := s.number("temperature"), min(teacher.Config().Vocab, t.Model.Config().Vocab)
			logSoftmax := func(logits *sherd.Tensor) *sherd.Tensor {
				if logits.Dim(-1) > vocab { // the rest is padding, which no token has
					logits = logits.Slice(-1, 0, vocab)
				}
				logits = logits.Cast(sherd.Float32)
				if temperature != 1 {
					logits = logits.MulScalar(1 / temperature)
				}
				return logits.LogSoftmax(-1)
			}
			return objective{count: countOfTargets, beside: teacher, sums: func(b microBatch) []*sherd.Tensor {
				var wanted *sherd.Tensor
				teach := func() { t.session.NoGrad(func() { wanted = logSoftmax(b.logits(teacher)) }) }
				// The teacher goes first, while no activations are held. But a pipeline would then send its logits through all stages.
				if t.pipeline == nil {
					teach()
				}
				got := logSoftmax(b.logits(t.Model))
				if t.pipeline != nil {
					teach()
				}
				divergences := wanted.Exp().Mul(wanted.Sub(got)).Sum(-1)
				total := sherd.Where(b.isScored(), divergences, sherd.Zeros(t.session, sherd.Float32)).Sum()
				return []*sherd.Tensor{total.MulScalar(temperature * temperature)}
			}}, nil
		},
	}
}
