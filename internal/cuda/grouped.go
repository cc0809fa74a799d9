package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/plan"
)

// grouped takes the addresses of A, B, C, the sizes and the workspace.
func (l *lowering) grouped(k *plan.Grouped, at []address) []action {
	var aligned [3]bool
	for i := range aligned {
		aligned[i] = at[i].alignment() == 16
	}
	return launchesOf(l.share(emit.Grouped(k, aligned, l.arch)...), at...)
}
