package cuda

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// convKey is all that a convolution's plan depends on.
type convKey struct {
	nv.Conv
	nv.ConvLimits
	tuned bool
}

// convDeclined says why we do not ask cuDNN, or is empty.
func convDeclined(k *plan.Conv, addresses []address) string {
	elements := convElements(k)
	switch {
	case slices.ContainsFunc(addresses, func(a address) bool { return a.alignment() < 16 }):
		return "on an unaligned view"
	case k.Varies != plan.Fixed && slices.ContainsFunc(imageBytes(k), func(bytes int) bool { return bytes%16 != 0 }):
		return "of odd images, over a batch that varies,"
	case slices.Max(elements[:]) >= 1<<31:
		return "of 2^31 elements or more"
	}
	return ""
}

// startConv begins to build the plans of a step's portions, if it is one for cuDNN.
func (d *gpu) startConv(k *plan.Conv, addresses []address, tuned bool) (plans []pendingPlan) {
	if prefersOwn(k) || haloAt(k, addresses, d.arch()) != nil {
		return nil
	}
	if reason := convDeclined(k, addresses); reason != "" {
		d.notify("convolution "+reason, "a convolution "+reason+" runs on sherd's own kernels, which are slower than cuDNN's")
		return nil
	}
	limits := nv.ConvLimits{Workspace: int64(cmp.Or(cuDNNConvWorkspace(k), scratchBytes)), Repeatable: d.options.Deterministic}
	for _, portion := range portionsOf(k) {
		problem := nv.Conv{Stencil: k.Stencil, Op: k.Op, Batch: portion.Batch, Inputs: k.Inputs, Outputs: k.Outputs, In: k.In, Out: k.In}
		key := convKey{problem, limits, tuned && portion.Batch<<tunedOctaves > k.Batch}
		plans = append(plans, d.startPlan(key, func(h nv.Handle) (pendingPlan, error) { return d.buildConv(h, key, portion) }))
	}
	return plans
}

func (d *gpu) buildConv(h nv.Handle, wanted convKey, k *plan.Conv) (pendingPlan, error) {
	key, most := keyOf(d.card.Name, d.card.Bytes, h.Version(), h.Major, wanted, wanted.Op.String()), 1
	if saved := d.cache.get(key); saved != nil {
		if fused, err := h.RestoreConv(wanted.ConvLimits, saved); err == nil {
			return ready(fused, nil)
		}
	}
	if wanted.tuned {
		most = candidates
	}
	rivals, err := h.BuildConvs(wanted.Conv, wanted.ConvLimits, most)
	return func() (*nv.Fused, error) {
		best := 0
		if len(rivals) > 1 {
			err = d.withBuilder(func(h nv.Handle) (err error) {
				t := &tuner{gpu: d}
				defer t.close()
				best, err = t.fastest(convContest(h, k, rivals))
				return err
			})
		}
		if err != nil {
			d.notify("tuning convolutions", fmt.Sprintf("some convolutions use cuDNN's first guess, because they could not be timed: %v", err))
		} else {
			d.cache.put(key, rivals[best].Save())
		}
		for i, rival := range rivals {
			if i != best {
				rival.Destroy()
			}
		}
		return rivals[best], nil
	}, err
}

func convContest(h nv.Handle, k *plan.Conv, rivals []*nv.Fused) contest {
	// A plan takes the workspace's address first.
	c := contest{rivals: len(rivals), run: func(rival int, at []uintptr, stream nv.Stream) error {
		return rivals[rival].Run(h, []uintptr{at[3], at[0], at[1], at[2]}, at[3], stream)
	}}
	for _, elements := range convElements(k) {
		c.buffers = append(c.buffers, elements*k.In.Size())
	}
	for _, rival := range rivals {
		c.scratch = max(c.scratch, int(rival.Workspace))
	}
	return c
}
