package pool

import (
	"sync/atomic"
	"time"
)

const (
	// runner is the worker that runs errands. It is always the same, so that they find their data in its cache.
	runner = 1
	// crowdedErrands is how many errands are refused after two runs have overlapped. Such runs need the cores themselves.
	crowdedErrands = 256
)

// Errand is work that one idle worker does while its owner is busy with something else.
type Errand struct {
	// Body runs on a team of one. It should return soon once IsRecalled is true.
	Body           func(*Team)
	_              linePad // the owner polls these, while the worker writes its neighbours
	recalled, done atomic.Bool
	_              linePad
}

// IsRecalled reports whether the owner is waiting for the errand to end.
func (e *Errand) IsRecalled() bool { return e.recalled.Load() }

// Post offers an errand to a worker, and returns false if there is none to spare. Recall must follow each success.
func (p *Pool) Post(e *Errand) bool {
	if p.Size() <= runner {
		return false
	}
	if p.crowded.Load() > 0 {
		p.crowded.Add(-1)
		return false
	}
	e.recalled.Store(false)
	e.done.Store(false)
	if !p.errand.CompareAndSwap(nil, e) {
		return false
	}
	if p.runnerNaps.Load() {
		p.wakeSleepers()
	}
	return true
}

// Await returns when an errand has ended, or if its worker is too late to begin it. Recall must still follow.
func (p *Pool) Await(e *Errand) {
	const late = 20 * time.Microsecond
	var backoff Backoff
	for !e.done.Load() {
		if backoff.Pause() > late && p.errand.Load() == e {
			return
		}
	}
}

// Recall waits for an errand to end. It returns false, at once, if no worker has begun it; then none ever will.
func (p *Pool) Recall(e *Errand) bool {
	if p.errand.CompareAndSwap(e, nil) {
		return false
	}
	e.recalled.Store(true)
	var backoff Backoff
	for !e.done.Load() {
		backoff.Pause()
	}
	return true
}

func (p *Pool) runErrand() bool {
	e := p.errand.Load()
	if e == nil || !p.errand.CompareAndSwap(e, nil) {
		return false
	}
	team := p.teamOfOne()
	e.Body(team)
	team.Release()
	e.done.Store(true)
	return true
}
