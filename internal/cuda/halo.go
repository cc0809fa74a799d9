package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// haloOf returns nil unless our kernel for Hopper is quicker at a convolution than cuDNN.
func haloOf(k *plan.Conv) *emit.Halo {
	fewer := min(k.Inputs, k.Outputs)
	if k.Terms() < 1<<31 || fewer < 32 || fewer > 64 && k.Op != ir.ConvWeightGrad {
		return nil
	}
	h := emit.HaloOf(k)
	if h == nil || h.PixelShare < 0.7 || h.ChannelShare < 0.5 {
		return nil
	}
	return h
}

// haloAt is haloOf for a step on some card.
func haloAt(k *plan.Conv, addresses []address, arch emit.Arch) *emit.Halo {
	if arch != 90 || slices.ContainsFunc(addresses, func(a address) bool { return a.alignment() < 16 }) {
		return nil
	}
	return haloOf(k)
}

func (l *lowering) halo(h *emit.Halo, at [3]address, workspace address) []action {
	if h.Op != ir.ConvWeightGrad {
		return launchesOf(l.share(h.Launch()), at[:]...)
	}
	sum := emit.SumFilters(h.Conv, ir.Float32, h.Parts, convElements(h.Conv)[2], false, true)
	return append(launchesOf(l.share(h.Launch()), at[0], at[1], workspace), launchesOf(l.share(sum), workspace, at[2])...)
}
