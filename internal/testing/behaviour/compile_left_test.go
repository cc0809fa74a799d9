package behaviour

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// A very short call returns while a core ends it, with its loss still in the arena. The next may give that arena up for a larger one.
func TestALossOutlivesItsArena(t *testing.T) {
	train := func(threads int) (losses []float32) {
		s := testkit.Open(t, sherd.Options{Seed: 1, Threads: threads, Device: "cpu"})
		model, f := stackOf(s, 24), s.Compile()
		opt := optim.NewAdamW(nn.Params(model))
		for round := range 4 {
			large := sherd.Ones(s, sherd.Float32, 512<<round, 64).Exp()
			var loss *sherd.Tensor
			for i := range 30 {
				var err error
				loss, err = f.Run(func() *sherd.Tensor {
					loss := model.Forward(sherd.From(s, waveData(i, 32), 8, 4)).Square().Mean()
					loss.Backward()
					opt.Step()
					return loss
				})
				testkit.Must(t, err)
			}
			_, err := s.Compile().Run(func() *sherd.Tensor { return large.MatMul(large.Slice(0, 0, 64)).Sum() })
			testkit.Must(t, err)
			losses = append(losses, loss.Floats()...)
		}
		return losses
	}
	testkit.Close(t, "losses", train(2), train(1), 0)
}
