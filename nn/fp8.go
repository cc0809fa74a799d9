package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/quantize"
)

// FP8Options are the choices of [UseFP8].
type FP8Options struct {
	// Invariant makes every scale the same on any layout of ranks and micro-batches. The weights' gradients then stay in the
	// model's dtype, and ranks that cut a weight exchange their maxima.
	Invariant bool
}

// UseFP8 has a module's Linear layers and Experts multiply in FP8 while they train, forward and backward. Under NoGrad they do not. Each row
// of an operand is scaled by its current values, so nothing more is stored. Call it before the module is distributed: a sharded weight is
// then gathered in FP8 for a training pass, within which any read of it gives the rounded values.
//
// It leaves alone a weight that is tied, or has a side under 512 or not a multiple of 16. It fails on a GPU that has no FP8.
func UseFP8(module any, opts FP8Options) error {
	return sherd.Try(func() {
		for _, p := range untiedMatrices(module) {
			quantize.UseFP8(bridge.Param(p), ir.Invariant.If(opts.Invariant))
		}
	})
}

func inFP8(weight *sherd.Param) ir.Flags { return quantize.InFP8(bridge.Param(weight)) }
