package cpu

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/cpu/fused"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/clock"
	"github.com/sherd-ml/sherd/internal/plan"
)

type program struct {
	device   *host
	steps    []step
	bases    int
	mostArgs int
	kernels  []*compiled
	// untouched is the size of the arena until the first run, if every run uses all of it.
	untouched atomic.Int64
	// holds counts the runs under way, and the owner until it closes the program. The kernels go with the last.
	holds  atomic.Int64
	closed atomic.Bool
}

var errProgramClosed = errors.New("the program is closed")

// hold keeps the kernels until letGo. It fails if they have gone.
func (p *program) hold() bool {
	for holds := p.holds.Load(); holds > 0; holds = p.holds.Load() {
		if p.holds.CompareAndSwap(holds, holds+1) {
			return true
		}
	}
	return false
}

func (p *program) letGo() {
	if p.holds.Add(-1) == 0 {
		p.device.kernels.release(p.kernels)
	}
}

type step struct {
	*compiled // nil if the step computes nothing
	args      []address
	workspace address
	kernel    plan.Kernel
	count     int // which of a run's counts is the live size, if the kernel has a bound
}

type address struct {
	base   int
	offset int64
}

func (a address) in(bases []device.Ptr) device.Ptr { return bases[a.base] + device.Ptr(a.offset) }

func (s *step) resolve(args, bases []device.Ptr) []device.Ptr {
	args = args[:len(s.args)]
	for i, a := range s.args {
		args[i] = a.in(bases)
	}
	return args
}

// runState is what a run keeps between calls, so that only its first one allocates.
type runState struct {
	program *program
	args    []device.Ptr
	loops   fused.Launcher
	indexed indexedLauncher
	stream  *stream // nil until the first collective
	errand  pool.Errand
}

func (p *program) stateOf(run *device.Run) *runState {
	state, ok := run.State.(*runState)
	if !ok || state.program != p {
		state = &runState{program: p, args: make([]device.Ptr, p.mostArgs)}
		run.State = state
	}
	return state
}

func (p *program) Run(run *device.Run, from, to int) error {
	if p.device.closed.Load() {
		return errClosed
	}
	if from < 0 || from > to || to > len(p.steps) || len(run.Bases) < p.bases ||
		run.Timings != nil && len(run.Timings) < to {
		return fmt.Errorf("cannot run steps %d to %d with %d bases and %d timings: the plan has %d steps and %d bases",
			from, to, len(run.Bases), len(run.Timings), len(p.steps), p.bases)
	}
	if !p.hold() {
		return errProgramClosed
	}
	defer p.letGo()
	state := p.stateOf(run)
	team := p.device.pool.Acquire()
	defer team.Release()
	if p.untouched.Load() > 0 {
		team.Populate(uintptr(run.Bases[plan.ArenaBase]), p.untouched.Swap(0))
	}
	for i := from; i < to; i++ {
		if run.Timings != nil {
			run.Timings[i].Start = clock.Now()
		}
		var err error
		if p.steps[i].compiled != nil {
			err = state.compute(run, i, team)
		} else {
			err = state.communicate(run, i, to)
		}
		if err != nil {
			if state.stream != nil {
				state.stream.abandon()
			}
			return err
		}
		if run.Timings != nil {
			run.Timings[i].End = clock.Now()
		}
	}
	return nil
}

// compute runs step i at its live size. It fails, having done nothing, if the run lacks a size within the bound.
func (state *runState) compute(run *device.Run, i int, team *pool.Team) error {
	s, live := &state.program.steps[i], 0
	if s.bound > 0 {
		if s.count < 0 || s.count >= len(run.Counts) {
			return fmt.Errorf("step %d (%s) uses count %d of %d", i, s.kernel.Name(), s.count, len(run.Counts))
		}
		live = run.Counts[s.count]
		if live < 0 || live > s.bound {
			return fmt.Errorf("step %d (%s) has a live size of %d and a bound of %d", i, s.kernel.Name(), live, s.bound)
		}
		if live == 0 {
			return nil
		}
	}
	switch args := s.resolve(state.args, run.Bases); {
	case s.loop != nil:
		state.loops.Run(s.loop, team, args, live)
	case s.dense != nil:
		s.dense.Run(team, args, s.workspace.in(run.Bases), live)
	default:
		state.indexed.run(s.indexed, team, args, live)
	}
	return nil
}

// communicate runs step i, which is not a computation, in a call that ends before step to.
func (state *runState) communicate(run *device.Run, i, to int) error {
	p := state.program
	switch k := p.steps[i].kernel.(type) {
	case *plan.Collective:
		if k.Group < 0 || k.Group >= len(run.Groups) {
			return fmt.Errorf("step %d (%s) uses group %d of %d", i, k.Name(), k.Group, len(run.Groups))
		}
		if state.stream == nil {
			state.stream = newStream(p.device)
		}
		state.stream.push(i, &p.steps[i], run)
		if !p.waitsAtOnce(i, to) {
			state.stream.start()
		}
		return nil
	case *plan.Wait:
		if state.stream == nil {
			return fmt.Errorf("step %d waits for step %d, which has not run", i, k.Start)
		}
		return state.stream.wait(k.Start, run.Timings)
	default:
		return fmt.Errorf("step %d (%s) is not for a device to run", i, k.Name())
	}
}

// waitsAtOnce reports whether nothing is computed between the collective at step i and the wait for it, so that the
// calling thread may as well perform it.
func (p *program) waitsAtOnce(i, to int) bool {
	for next := i + 1; next < to; next++ {
		switch k := p.steps[next].kernel.(type) {
		case *plan.Collective:
		case *plan.Wait:
			if k.Start >= i {
				return true
			}
		default:
			return false
		}
	}
	return false
}

func (p *program) Close() {
	if !p.closed.Swap(true) {
		p.letGo()
	}
}
