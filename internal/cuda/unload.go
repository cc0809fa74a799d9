package cuda

import (
	"maps"
	"slices"
)

// userCounts says how many actions of open programs use each kernel, by its name, each product and each plan of cuDNN.
type userCounts struct {
	of       map[any]int
	released bool // some count has reached zero since the last sweep
}

func (u *userCounts) count(steps [][]action, by int) {
	if u.of == nil {
		u.of = map[any]int{}
	}
	for _, a := range slices.Concat(steps...) {
		var used any
		switch {
		case a.kernel != nil:
			used = a.kernel.Name
		case a.product != nil:
			used = a.product
		case a.fused != nil:
			used = a.fused
		default:
			continue
		}
		u.of[used] += by
		if u.of[used] == 0 {
			delete(u.of, used)
			u.released = true
		}
	}
}

// freeUnused frees what only closed programs used. The caller holds the lock on loading, so nothing gains a user meanwhile.
func (d *gpu) freeUnused() {
	d.issuing.Lock()
	frees := d.takeUnused()
	d.issuing.Unlock()
	// Their last launches may not have run yet. If the card has failed, the next run says so.
	if len(frees) == 0 || d.driver.SyncStream(d.live.compute) != nil {
		return
	}
	d.issuing.Lock() // so that no graph is being captured
	defer d.issuing.Unlock()
	for _, free := range frees {
		free()
	}
}

// takeUnused forgets all that no open program uses, and returns the calls that free it.
func (d *gpu) takeUnused() (frees []func()) {
	if !d.users.released {
		return nil
	}
	d.users.released = false
	isDropped := func(isUsed bool, free func()) bool {
		if !isUsed {
			frees = append(frees, free)
		}
		return !isUsed
	}
	for module, names := range d.kernels.modules {
		if isDropped(slices.ContainsFunc(names, func(name string) bool { return d.users.of[name] > 0 }), func() { d.driver.UnloadModule(module) }) {
			delete(d.kernels.modules, module)
			for _, name := range names {
				delete(d.kernels.loaded, name)
			}
		}
	}
	maps.DeleteFunc(d.products.chosen, func(_ productKey, p *product) bool { return isDropped(d.users.of[p] > 0, p.destroy) })
	maps.DeleteFunc(d.cuDNN.plans, func(_ any, wait pendingPlan) bool {
		fused, err := wait() // a failure stays, since it took as long as a plan
		return err == nil && isDropped(d.users.of[fused] > 0, fused.Destroy)
	})
	return frees
}
