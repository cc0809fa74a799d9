package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/plan"
)

func (l *lowering) deltaRule(k *plan.DeltaRule, addresses []address, workspace address) []action {
	aligned := true
	for _, arg := range []int{plan.DeltaQ, plan.DeltaK, plan.DeltaV, plan.DeltaOut, plan.DeltaDQ, plan.DeltaDK, plan.DeltaDV} {
		aligned = aligned && addresses[arg].alignment() == 16
	}
	offsets, _ := emit.DeltaWorkspace(k)
	for _, offset := range offsets {
		addresses = append(addresses, workspace.plus(offset))
	}
	return launchesOf(l.share(emit.DeltaRule(k, aligned, l.arch)...), addresses...)
}
