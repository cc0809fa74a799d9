package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/plan"
)

// finishesTotals reports whether a kernel sums columns, and the next may go on with those sums in the same launch.
func finishesTotals(kernel, next plan.Kernel) bool {
	sums, isLoop := kernel.(*plan.Loop)
	rest, isAnother := next.(*plan.Loop)
	return isLoop && isAnother && emit.CanFollowTotals(&sums.Kernel, &rest.Kernel)
}

// useTotals gives one launch to the last stage of some sums down columns and the arithmetic on them, as each norm of an image has.
func (l *lowering) useTotals(p *plan.Plan, steps [][]action) {
	emitted := map[[2]plan.Kernel][]*kernel{}
	for i := 1; i < len(steps); i++ {
		sums, rest := &p.Steps[i-1], &p.Steps[i]
		if !isAlone(steps[i-1]) || !isAlone(steps[i]) || !finishesTotals(sums.Kernel, rest.Kernel) || !passesByColumn(sums, rest) {
			continue
		}
		key := [2]plan.Kernel{sums.Kernel, rest.Kernel}
		if emitted[key] == nil {
			emitted[key] = l.share(emit.Totals(&sums.Kernel.(*plan.Loop).Kernel, &rest.Kernel.(*plan.Loop).Kernel))
		}
		(&linked{first: i - 1, main: i - 1, last: i, args: slices.Concat(sums.Args, rest.Args)}).replace(p, steps, emitted[key])
	}
}

// passesByColumn reports whether all that the steps share are sums, which the second reads or overwrites each in its own column.
// Each block can then go on without waiting for the others.
func passesByColumn(sums, rest *plan.Step) (passes bool) {
	first, second := sums.Kernel.(*plan.Loop), rest.Kernel.(*plan.Loop)
	if len(sums.Args) != len(first.Args) || len(rest.Args) != len(second.Args) {
		return false
	}
	for i, a := range sums.Args {
		for j, b := range rest.Args {
			if !a.Written && !b.Written || !mayConflict(a, b) {
				continue
			}
			if !a.Written || addressOf(a) != addressOf(b) || second.Args[j].Col != 1 || second.Args[j].DType.Size() != first.Args[i].DType.Size() {
				return false
			}
			passes = true
		}
	}
	return passes
}
