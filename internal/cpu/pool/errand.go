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

// Errand is numbered steps that one idle worker takes in order, while their owner is busy with something else. The owner
// lets it go further as more become ready.
type Errand struct {
	// Step runs on a team of one. If it returns false, the step is not done, and the errand ends.
	Step func(team *Team, step int) bool
	// Ended is called once for each successful Post, when no further step will be taken.
	Ended func()
	Steps int // how many there are

	allowed int // the owner's copy of limit
	_       linePad
	limit   atomic.Int64 // the first step that is not ready, or over
	_       linePad
	next    int // the first step that is not done
	done    atomic.Bool
	_       linePad
}

// over is the limit of an errand that is recalled, or that its worker has left.
const over = -1

// Post offers the steps from..to-1 to a worker, and returns false if there is none to spare. Recall must follow each success.
func (p *Pool) Post(e *Errand, from, to int) bool {
	if p.Size() <= runner {
		return false
	}
	if p.crowded.Load() > 0 {
		p.crowded.Add(-1)
		return false
	}
	e.next, e.allowed = from, to
	e.limit.Store(int64(to))
	e.done.Store(false)
	if !p.errand.CompareAndSwap(nil, e) {
		return false
	}
	if p.runnerNaps.Load() {
		p.wakeSleepers()
	}
	return true
}

// Extend lets a posted errand go on up to a step. It returns false if the worker has left it.
func (e *Errand) Extend(to int) bool {
	from := e.allowed
	e.allowed = to
	return e.limit.CompareAndSwap(int64(from), int64(to))
}

// Await returns when an errand has ended, or if its worker is too late to begin it. Recall must still follow.
func (p *Pool) Await(e *Errand) {
	const late = yieldEvery / 2 // a worker that needs this very core should not get the errand
	var backoff Backoff
	for !e.done.Load() {
		if backoff.Pause() > late && p.errand.Load() == e {
			return
		}
	}
}

// Recall lets the present step end, and returns the first that is not done. It does not wait for a worker that has not begun.
func (p *Pool) Recall(e *Errand) int {
	if e.done.Load() {
		return e.next
	}
	if p.errand.CompareAndSwap(e, nil) {
		e.Ended()
		return e.next
	}
	e.limit.Store(over)
	var backoff Backoff
	for !e.done.Load() {
		backoff.Pause()
	}
	return e.next
}

// runErrand is called by an idle worker, whose last job had this end.
func (p *Pool) runErrand(end int64) bool {
	e := p.errand.Load()
	if e == nil || !p.errand.CompareAndSwap(e, nil) {
		return false
	}
	team, next := p.teamOfOne(), e.next
	for next < e.Steps && p.awaitStep(e, next, end) && e.Step(team, next) {
		next++
	}
	if next < e.Steps {
		e.limit.Store(over)
	}
	team.Release()
	e.Ended()
	e.next = next
	e.done.Store(true)
	return true
}

// awaitStep returns true when a step is ready. It gives up if the owner is slow, or if the worker is wanted elsewhere.
func (p *Pool) awaitStep(e *Errand, step int, end int64) bool {
	const patience = 100 * time.Microsecond
	var backoff Backoff
	for {
		limit := e.limit.Load()
		if limit == over || int64(step) < limit {
			return limit != over
		}
		isWanted := p.end.Load() != end || p.errand.Load() != nil
		if (isWanted || backoff.Pause() > patience) && e.limit.CompareAndSwap(limit, over) {
			return false
		}
	}
}
