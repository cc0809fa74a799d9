package cuda

import (
	"cmp"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

func (d *gpu) Load(p *plan.Plan) (loaded device.Program, err error) {
	err = d.use(func() error {
		d.loading.Lock()
		defer d.loading.Unlock()
		steps, err := d.prepare(p)
		if err == nil {
			loaded = d.newProgram(p, steps)
			d.freeUnused()
		}
		return err
	})
	return loaded, err
}

func (d *gpu) newProgram(p *plan.Plan, steps [][]action) *program {
	loaded := &program{gpu: d, plan: p, steps: steps, ordinals: map[int]int{}}
	reorders := slices.ContainsFunc(kernelsOf(steps), isBatched)
	var counts [plan.Lanes]int
	for i, step := range p.Steps {
		reorders = reorders || isProductPair(p, i) || step.Aside
		if isCollective(step) {
			loaded.ordinals[i] = counts[p.LaneOf(i)]
			counts[p.LaneOf(i)]++
		}
	}
	if reorders {
		loaded.extents = extentsOf(p)
	}
	d.issuing.Lock()
	defer d.issuing.Unlock()
	d.users.count(steps, 1)
	return loaded
}

// prepare lets cuDNN, NVRTC and cuBLASLt work at the same time. It first assumes that cuDNN will succeed, and then
// lowers the plan again with what it really built, which finds nearly everything ready.
func (d *gpu) prepare(p *plan.Plan) ([][]action, error) {
	started, assumed := d.startPlans(p), map[int][]*nv.Fused{}
	for i, portions := range started {
		assumed[i] = slices.Repeat([]*nv.Fused{{}}, len(portions))
	}
	steps, err := d.prepareWith(p, assumed)
	if built := d.awaitPlans(p, started); err == nil && len(started) > 0 {
		return d.prepareWith(p, built)
	}
	return steps, err
}

func (d *gpu) prepareWith(p *plan.Plan, fused map[int][]*nv.Fused) ([][]action, error) {
	steps, err := lowerPlan(p, d.arch(), d.options.Deterministic, fused)
	if err != nil {
		return nil, err
	}
	var compiled sync.WaitGroup
	var kernelsErr error
	kernels := kernelsOf(steps)
	compiled.Go(func() { kernelsErr = d.Do(func() error { return d.loadKernels(kernels) }) })
	err = d.loadProducts(steps)
	compiled.Wait()
	return steps, cmp.Or(kernelsErr, err)
}

func isBatched(k *kernel) bool { return k.batched }
