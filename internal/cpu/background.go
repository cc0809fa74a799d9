package cpu

import (
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
)

// Start implements device.Background.
func (p *program) Start(run *device.Run, from, to int) bool {
	d, state := p.device, p.stateOf(run)
	if d.closed.Load() || !p.hold() {
		return false
	}
	if e := &state.errand; e.Step == nil {
		e.Steps, e.Ended = len(p.steps), func() { d.streamsChanged(-1) }
		// Run takes a step that fails again, and reports it.
		e.Step = func(team *pool.Team, i int) bool {
			return p.steps[i].compiled != nil && state.compute(run, i, team) == nil
		}
	}
	d.streamsChanged(1) // so that Sync waits for it, and its memory stays mapped
	if !d.pool.Post(&state.errand, from, to) {
		d.streamsChanged(-1)
		p.letGo()
		return false
	}
	return true
}

// Extend implements device.Background.
func (p *program) Extend(run *device.Run, to int) bool { return p.stateOf(run).errand.Extend(to) }

// Await implements device.Background.
func (p *program) Await(run *device.Run) { p.device.pool.Await(&p.stateOf(run).errand) }

// Stop implements device.Background.
func (p *program) Stop(run *device.Run) int {
	defer p.letGo()
	return p.device.pool.Recall(&p.stateOf(run).errand)
}
