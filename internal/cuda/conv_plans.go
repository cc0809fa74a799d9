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
	if prefersOwn(k) {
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
				best, err = d.fastestConv(h, k, rivals)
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

// fastestConv returns zero with an error.
func (d *gpu) fastestConv(h nv.Handle, k *plan.Conv, rivals []*nv.Fused) (best int, err error) {
	t := &tuner{gpu: d}
	defer t.close()
	offsets, bytes := []int{0}, 0
	for _, rival := range rivals {
		bytes = max(bytes, roundUp(int(rival.Workspace), plan.Alignment))
	}
	for _, elements := range convElements(k) {
		offsets, bytes = append(offsets, bytes), bytes+roundUp(elements*k.In.Size(), plan.Alignment)
	}
	memory, err := t.alloc(int64(bytes))
	if err != nil {
		return 0, err
	}
	defer func() {
		_ = t.driver.SyncStream(t.stream) // the race has reported any failure
		t.driver.Free(memory)
	}()
	if err := t.fill(memory, bytes); err != nil {
		return 0, err
	}
	var at []uintptr
	for _, offset := range offsets {
		at = append(at, memory+uintptr(offset))
	}
	var turns []*nv.Graph
	var runners []int
	for i, rival := range rivals {
		var turn *nv.Graph
		if turn, err = t.driver.Capture(t.stream, func() error { return rival.Run(h, at, memory, t.stream) }); err == nil {
			defer t.driver.DestroyGraph(turn)
			turns, runners = append(turns, turn), append(runners, i)
		}
	}
	if len(turns) == 0 {
		return 0, err
	}
	times, err := t.race(turns)
	if err != nil {
		return 0, err
	}
	times[0] *= clearGain
	return runners[slices.Index(times, slices.Min(times))], nil
}
