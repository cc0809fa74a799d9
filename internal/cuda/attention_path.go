package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/plan"
)

// AttentionPath is a family of kernels.
type AttentionPath int

// The paths.
const (
	ByCuDNN AttentionPath = iota
	ByPackedKernels
	ByGeneralKernels
)

// PathOnHopper is that which a step takes there, if its operands are aligned and cuDNN is at hand.
func PathOnHopper(k *plan.Attention, deterministic bool) AttentionPath {
	const hopper = 90
	switch {
	case runsPacked(k, nil, hopper, deterministic):
		return ByPackedKernels
	case skipsCuDNN(k, nil, hopper, deterministic) || declinedOn(k, hopper) != "":
		return ByGeneralKernels
	}
	return ByCuDNN
}

// skipsCuDNN reports whether a step takes our kernels whatever cuDNN could do. Its fast gradient adds with atomics.
func skipsCuDNN(k *plan.Attention, addresses []address, arch emit.Arch, deterministic bool) bool {
	return isBrief(k) || isOurs(k) || runsPacked(k, addresses, arch, deterministic) || k.Backward && deterministic
}
