package cuda

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// planSet holds what cuDNN made of each problem.
type planSet struct {
	library  func() (*nv.CuDNN, error)
	runner   nv.Handle      // for the compute stream; it is there once the library is
	builders chan nv.Handle // those that are idle, and an empty one for each that is yet to be made
	plans    map[any]pendingPlan
}

// pendingPlan waits for a plan that is being built.
type pendingPlan func() (*nv.Fused, error)

// portionsOf lists the problems that cuDNN needs a plan for. A plan has one size of batch, and takes too long to build
// for each, so a batch that varies is cut into the powers of two that it is the sum of.
func portionsOf[K plan.Kernel](k K) (portions []K) {
	extent, bound := plan.Varying(k)
	if extent != plan.Batch {
		return []K{k}
	}
	for size := 1; size <= bound; size *= 2 {
		portions = append(portions, plan.At(k, size).(K))
	}
	return portions
}

// startPlans begins to build cuDNN's plans. It returns them by step and portion.
func (d *gpu) startPlans(p *plan.Plan) map[int][]pendingPlan {
	started := map[int][]pendingPlan{}
	for i := range p.Steps {
		var plans []pendingPlan
		switch step := &p.Steps[i]; k := step.Kernel.(type) {
		case *plan.Attention:
			plans = d.startAttention(k, addressesOf(step.Args))
		case *plan.Conv:
			plans = d.startConv(k, addressesOf(step.Args), !d.options.Deterministic && len(p.Steps) >= fewestTunedSteps)
		}
		if plans != nil {
			started[i] = plans
		}
	}
	return started
}

// startPlan builds a problem's plan in the background, unless it is known. build leaves for its result to do, in the
// thread that waits, whatever must have the card to itself.
func (d *gpu) startPlan(problem any, build func(nv.Handle) (pendingPlan, error)) pendingPlan {
	set := &d.cuDNN
	if set.plans == nil {
		set.open(d)
	}
	if set.plans[problem] == nil {
		built := sync.OnceValues(func() (finish pendingPlan, err error) {
			err = d.withBuilder(func(h nv.Handle) (err error) {
				finish, err = build(h)
				return err
			})
			return finish, err
		})
		go func() { _, _ = built() }() // whoever waits gets the result
		set.plans[problem] = sync.OnceValues(func() (*nv.Fused, error) {
			finish, err := built()
			if err != nil {
				return nil, err
			}
			return finish()
		})
	}
	return set.plans[problem]
}

func ready(fused *nv.Fused, err error) (pendingPlan, error) {
	return func() (*nv.Fused, error) { return fused, nil }, err
}

func (set *planSet) open(d *gpu) {
	set.plans, set.builders = map[any]pendingPlan{}, make(chan nv.Handle, min(max(runtime.GOMAXPROCS(0), 2), 16))
	for range cap(set.builders) {
		set.builders <- nv.Handle{}
	}
	set.library = sync.OnceValues(func() (*nv.CuDNN, error) {
		library, err := nv.OpenCuDNN()
		if err != nil {
			return nil, err
		}
		return library, d.Do(func() (err error) {
			set.runner, err = library.NewHandle()
			return err
		})
	})
}

// withBuilder lends f a handle.
func (d *gpu) withBuilder(f func(nv.Handle) error) error {
	library, err := d.cuDNN.library()
	if err != nil {
		return err
	}
	h := <-d.cuDNN.builders
	defer func() { d.cuDNN.builders <- h }()
	return d.Do(func() error {
		if h == (nv.Handle{}) {
			made, err := library.NewHandle()
			if err != nil {
				return err
			}
			h = made
		}
		return f(h)
	})
}

// awaitPlans returns the plans of the steps for which cuDNN could build them all.
func (d *gpu) awaitPlans(p *plan.Plan, started map[int][]pendingPlan) map[int][]*nv.Fused {
	built := map[int][]*nv.Fused{}
	for _, i := range slices.Sorted(maps.Keys(started)) {
		what := "attention"
		if _, isConv := p.Steps[i].Kernel.(*plan.Conv); isConv {
			what = "a convolution"
		}
		for _, wait := range started[i] {
			fused, err := wait()
			if err != nil {
				d.notify("cuDNN for "+what, fmt.Sprintf("%s runs on sherd's own kernels, which are slower, because cuDNN cannot: %v", what, err))
			}
			built[i] = append(built[i], fused)
		}
		if slices.Contains(built[i], nil) {
			delete(built, i)
		}
	}
	return built
}

func (set *planSet) close() {
	for _, wait := range set.plans {
		if fused, err := wait(); err == nil {
			fused.Destroy()
		}
	}
	for range cap(set.builders) {
		(<-set.builders).Close()
	}
	set.runner.Close()
}
