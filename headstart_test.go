package sherd_test

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/testkit"
)

func TestHeadStartWaitsUntilItsIndicesAreProved(t *testing.T) {
	r := newRig(t, sherd.Fused)
	(*engine.Session)(r.s).ForceHeadStarts(true)
	table, f := sherd.NewParam(r.s, sherd.Normal(1), 16, 8), r.compile()
	table.SetFrozen(true)
	call := func(id int32) error {
		return errorOf(f.Run(func() *sherd.Tensor {
			weight, ids := table.Tensor(), sherd.From(r.s, []int32{1, 2, 3, 4, 5, 6, 7, id})
			positions := sherd.Arange(r.s, 8) // an op after all that the lookup reads, and before the lookup
			x := weight.Take(0, ids)
			for range 8 {
				x = x.MatMul(x).Tanh()
			}
			return x.Add(positions)
		}))
	}
	for range 3 {
		testkit.Must(t, call(2))
	}
	r.refused(call(123456789), "outside 0 to 15")
	testkit.Must(t, call(2))
}
