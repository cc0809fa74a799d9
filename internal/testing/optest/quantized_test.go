package optest

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// Only a GPU's compiler chooses this form.
func TestNF4LooksUpTheLevelsThatItChooses(t *testing.T) {
	s, k := testkit.Open(t, sherd.Options{}), trials()[ir.Dequantize][0]
	inModes(t, s, allBackends[:1], func() []*tensor {
		c := contextOf(s)
		weight := c.With(ir.Dequantize, k.attrs, bridge.Value(upload(s, k.in[0])), bridge.Value(upload(s, k.in[1])), c.NF4Table())
		return []*tensor{bridge.Tensor(weight.(*engine.Value))}
	}, func(mode string, got []*tensor) {
		if err := difference(got[0], k.out[0], tolerance{own: 1e-7}); err != nil {
			t.Errorf("%s: %v", mode, err)
		}
	})
}
