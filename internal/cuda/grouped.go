package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// groupsFP8 reports whether an ir.ScaledGrouped has a kernel.
func groupsFP8(in []*ir.Type) bool {
	return ir.IsFP8(in[0].DType) && (in[0].Dim(1)|in[1].Dim(1)|in[1].Dim(-1))%fp8Unit == 0
}

// groupedWorkspace returns where the copies of A and B start in a step's workspace, and where that ends.
func groupedWorkspace(k *plan.Grouped) (copies [2]int, end int) {
	end = int(emit.GroupedWorkspace(k))
	for i, bytes := range emit.SlabBytes(k) {
		if bytes > 0 {
			copies[i] = roundUp(end, plan.Alignment)
			end = copies[i] + bytes
		}
	}
	return copies, end
}

// grouped takes all the addresses of the step.
func (l *lowering) grouped(k *plan.Grouped, args []address, workspace address) []action {
	at := []address{args[0], args[1], args[2], args[3], workspace, null, null}
	copy(at[5:], args[4:])
	var copying []action
	copies, _ := groupedWorkspace(k)
	for i, start := range copies {
		if start > 0 {
			terms := args[4]
			if k.Shared == plan.Rows {
				terms = args[6]
			}
			at[i] = workspace.plus(start)
			copying = append(copying, launchesOf(l.share(emit.CopyToSlabs(k, i)), args[i], at[i], terms, args[5], workspace)...)
		}
	}
	var aligned [3]bool
	for i := range aligned {
		aligned[i] = at[i].alignment() == 16
	}
	kernels := l.share(emit.Grouped(k, aligned, l.arch)...)
	return append(append(launchesOf(kernels[:1], at[:5]...), copying...), launchesOf(kernels[1:], at...)...)
}
