package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// program is guarded by the device's lock on issuing.
type program struct {
	gpu      *gpu
	plan     *plan.Plan
	steps    [][]action
	ordinals map[int]int // of the collectives in their lanes, by step
	extents  extents     // nil if no step ever changes its place
	segments []*segment  // the most recently used first
	closed   bool
}

// segment is the order of actions for a range of steps.
type segment struct {
	from, to  int
	aliases   map[int]address
	actions   []action
	sizes     []liveSize
	groups    int        // how many a run must have
	stretches []*stretch // the same actions
}

func (s *segment) drop(driver *nv.Driver) {
	for _, each := range s.stretches {
		each.drop(driver)
	}
}

const mostSegments = 1024

func (p *program) Run(run *device.Run, from, to int) error {
	if from < 0 || from > to || to > len(p.steps) || len(run.Bases) < p.plan.Bases || run.Timings != nil && len(run.Timings) < to {
		return fmt.Errorf("cannot run steps %d to %d with %d bases and %d timings: the plan has %d steps and %d bases",
			from, to, len(run.Bases), len(run.Timings), len(p.steps), p.plan.Bases)
	}
	d := p.gpu
	err := d.issue(func() error {
		if p.closed {
			return errors.New("the program is closed")
		}
		s, err := p.segment(run, from, to)
		if err != nil {
			return err
		}
		if len(run.Groups) < s.groups {
			return fmt.Errorf("steps %d to %d use %d groups, and the run has %d", from, to, s.groups, len(run.Groups))
		}
		if err := checkCounts(s.sizes, run); err != nil {
			return err
		}
		for _, group := range run.Groups[:s.groups] {
			if group == nil {
				continue
			}
			d.watch(group)
			if group.Err() != nil {
				return group.Err()
			}
		}
		if run.Timings != nil {
			return p.time(s, run)
		}
		for _, each := range s.stretches {
			if err := p.runStretch(each, run); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		_ = d.Sync() // any error of its own has the same cause
	}
	return err
}

func (p *program) segment(run *device.Run, from, to int) (*segment, error) {
	aliases := p.extents.aliases(run.Bases)
	if s := moveToFront(p.segments, func(s *segment) bool { return s.from == from && s.to == to && maps.Equal(s.aliases, aliases) }); s != nil {
		return s, nil
	}
	s := &segment{from: from, to: to, aliases: aliases, actions: batchSteps(p.plan, p.steps, from, to, aliases, isBatched)}
	for i := from; i < to; i++ {
		switch k := p.plan.Steps[i].Kernel.(type) {
		case *plan.Host:
			return nil, fmt.Errorf("step %d (%s) is not for a device to run", i, k.Name())
		case *plan.Collective:
			if k.Group < 0 {
				return nil, fmt.Errorf("step %d (%s) uses group %d", i, k.Name(), k.Group)
			}
			s.groups = max(s.groups, k.Group+1)
		}
	}
	s.sizes, s.stretches = liveSizesOf(s.actions), stretchesOf(p.plan, s.actions, aliases)
	if len(p.segments) == mostSegments {
		p.segments[mostSegments-1].drop(p.gpu.driver)
		p.segments = p.segments[:mostSegments-1]
	}
	p.segments = slices.Insert(p.segments, 0, s)
	return s, nil
}

// moveToFront returns the first match, or nil.
func moveToFront[T any](list []*T, matches func(*T) bool) *T {
	at := slices.IndexFunc(list, matches)
	if at < 0 {
		return nil
	}
	found := list[at]
	copy(list[1:], list[:at])
	list[0] = found
	return found
}

func (a address) in(bases []device.Ptr) uintptr {
	if a.base < 0 {
		return 0
	}
	return uintptr(bases[a.base]) + uintptr(a.offset)
}

// bind puts a launch's parameters in params, and returns its grid.
func (a *action) bind(driver *nv.Driver, params *nv.Params, run *device.Run) (nv.Grid, error) {
	for i, at := range a.addresses {
		params.Words[i] = uint64(at.in(run.Bases))
	}
	k := a.kernel
	blocks, extra, room := k.Blocks, k.Extra, len(a.addresses)
	if k.At != nil {
		blocks, extra = k.At(a.size.in(run))
	}
	if k.TakesScratch {
		extra = append(slices.Clip(extra), uint64(k.scratch))
	}
	if k.Persistent > 0 {
		blocks = min(blocks, k.Persistent*k.processors)
	}
	if k.batched {
		room = room / len(a.steps) * k.Capacity
	}
	copy(params.Words[room:], extra)
	for i, m := range k.Maps {
		if m.Varies {
			m.Array.Sizes[1] = a.size.in(run)
		}
		to := params.Words[roundUp(room+len(extra), 8)+i*nv.MapWords:]
		if err := driver.EncodeMap(to, nv.TensorMap(m.Array), a.addresses[m.Arg].in(run.Bases)); err != nil {
			return nv.Grid{}, err
		}
	}
	return nv.Grid{Function: k.function, Blocks: blocks, Layers: len(a.steps), Threads: k.Threads, Shared: k.Shared, Early: k.early && !a.forks && !a.joins}, nil
}

func (p *program) enqueue(a *action, run *device.Run, on nv.Stream) (err error) {
	d, step := p.gpu, a.steps[0]
	switch {
	case a.size.isEmpty(run):
	case a.kernel != nil:
		var grid nv.Grid
		if grid, err = a.bind(d.driver, d.params, run); err == nil {
			err = d.driver.Launch(grid, d.params, on)
		}
	case a.product != nil:
		err = d.multiply(a.product, a.size.in(run), resolve[uintptr](a.addresses, run.Bases), on)
	case a.fused != nil:
		at := resolve[uintptr](a.addresses, run.Bases)
		for i, stride := range a.strides {
			at[i] += uintptr(stride * a.size.beforePortion(run))
		}
		err = a.fused.Run(d.cuDNN.runner, at, cmp.Or(at[ownWorkspace], d.scratch), on)
	default:
		err = p.communicate(a, run)
	}
	if err != nil {
		return fmt.Errorf("step %d (%s): %w", step, p.plan.Steps[step].Kernel.Name(), err)
	}
	return nil
}

func resolve[P ~uintptr](addresses []address, bases []device.Ptr) []P {
	resolved := make([]P, len(addresses))
	for i, at := range addresses {
		resolved[i] = P(at.in(bases))
	}
	return resolved
}

func (p *program) communicate(a *action, run *device.Run) error {
	driver, on, step := p.gpu.driver, &p.gpu.live, a.steps[0]
	wait, isWait := p.plan.Steps[step].Kernel.(*plan.Wait)
	if isWait {
		step = wait.Start
	}
	k := p.plan.Steps[step].Kernel.(*plan.Collective)
	done, err := on.beside[k.Lane].event(driver, p.ordinals[step])
	if err != nil {
		return err
	}
	if isWait {
		return driver.Await(on.compute, done)
	}
	if run.Groups[k.Group] == nil {
		return errors.New("its group is missing")
	}
	stream, err := on.follow(driver, k)
	if err != nil {
		return err
	}
	if err := run.Groups[k.Group].Run(k, resolve[device.Ptr](a.addresses, run.Bases), uintptr(stream)); err != nil {
		return err
	}
	return driver.Record(done, stream)
}

func (p *program) dropGraphs() {
	for _, s := range p.segments {
		s.drop(p.gpu.driver)
	}
	delete(p.gpu.programs, p)
}

// Close frees the graphs. The next Load frees the kernels, since that must wait for the card.
func (p *program) Close() {
	_ = p.gpu.locked(func() error { // a closed device has freed them
		p.dropGraphs()
		if !p.closed {
			p.gpu.users.count(p.steps, -1)
		}
		p.closed = true
		return nil
	})
}
