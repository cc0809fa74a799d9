package cuda

import (
	"errors"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// startAttention begins to build the plans of a step's portions, if it is one for cuDNN.
func (d *gpu) startAttention(k *plan.Attention, addresses []address) (plans []pendingPlan) {
	if skipsCuDNN(k, addresses, d.arch(), d.options.Deterministic) {
		return nil
	}
	reason := declinedOn(k, d.arch())
	if reason == "" && !areAligned(addresses, nv.Stats) {
		reason = "on an unaligned view"
	}
	if reason != "" {
		d.notify(reason, "attention "+reason+" runs on sherd's own kernels, which are slower than cuDNN's")
		return nil
	}
	for _, portion := range portionsOf(k) {
		plans = append(plans, d.startPlan(*portion, func(h nv.Handle) (pendingPlan, error) { return ready(d.buildAttention(h, portion)) }))
	}
	return plans
}

func (d *gpu) buildAttention(h nv.Handle, k *plan.Attention) (*nv.Fused, error) {
	if limit := limitOf(h.Release()); limit != nil && limit.covers(k) {
		return nil, errors.New(limit.outcome)
	}
	problem := problemOf(k)
	key, workspace := keyOf(d.card.Name, d.card.Bytes, h.Version(), h.Major, problem), int64(cuDNNWorkspace(k))
	if saved := d.cache.get(key); saved != nil {
		if fused, err := h.BuildAttention(problem, workspace, saved); err == nil {
			return fused, nil
		}
	}
	fused, err := h.BuildAttention(problem, workspace, nil)
	if err == nil {
		d.cache.put(key, fused.Save())
	}
	return fused, err
}
