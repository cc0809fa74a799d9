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
	if state.errand.Body == nil {
		state.errand.Body = func(team *pool.Team) {
			for ; state.finished < state.end && !state.errand.IsRecalled(); state.finished++ {
				if p.steps[state.finished].compiled == nil || state.compute(run, state.finished, team) != nil {
					break // Run takes the step again, and reports a failure
				}
			}
			d.streamsChanged(-1)
		}
	}
	state.finished, state.end = from, to
	d.streamsChanged(1) // so that Sync waits for it, and its memory stays mapped
	if !d.pool.Post(&state.errand) {
		d.streamsChanged(-1)
		p.letGo()
		return false
	}
	return true
}

// Stop implements device.Background.
func (p *program) Stop(run *device.Run) int {
	state := p.stateOf(run)
	if !p.device.pool.Recall(&state.errand) {
		p.device.streamsChanged(-1)
	}
	p.letGo()
	return state.finished
}

// runAside has the thread of background runs do some steps, and waits. It returns the first that is not done.
func (p *program) runAside(run *device.Run, from, to int) int {
	if !p.Start(run, from, to) {
		return from
	}
	p.device.pool.Await(&p.stateOf(run).errand)
	return p.Stop(run)
}
