// Package pool holds the threads that share a CPU kernel's work, and the off-heap memory they work in.
package pool

import (
	"sync"
	"sync/atomic"
	"time"
)

// Options tune a Pool. The zero value suits training.
type Options struct {
	// Spin is how long an idle worker stays awake. Zero means long enough to bridge the gap between two steps.
	Spin time.Duration
}

const defaultSpin = 500 * time.Microsecond

// linePad keeps its neighbours on different cache lines, even with adjacent-line prefetching.
type linePad [128]byte

// Pool is a fixed set of workers. Any goroutine may call its methods.
type Pool struct {
	_ linePad
	// The job. A worker reads body and tasks only while it holds a claim, which keeps the job from ending.
	unclaimed atomic.Int64
	body      func(worker, task int)
	tasks     int64
	_         linePad
	pending   atomic.Int64 // tasks not yet reported as finished
	_         linePad
	held      atomic.Bool // whether a run has the whole team
	_         linePad
	sleepers  atomic.Int32
	closed    atomic.Bool

	spin    time.Duration
	whole   Team
	workers sync.WaitGroup

	mu    sync.Mutex
	wake  sync.Cond
	spare []*Team // teams of one that no run holds
}

// New starts a pool in which threads goroutines work on a job, counting the one that calls Team.For.
func New(threads int, opts Options) *Pool {
	threads = max(threads, 1)
	p := &Pool{spin: opts.Spin}
	if p.spin <= 0 {
		p.spin = defaultSpin
	}
	p.wake.L = &p.mu
	p.whole = Team{pool: p, scratch: make([]block, threads)}
	for worker := 1; worker < threads; worker++ {
		p.workers.Go(func() {
			for p.awaitJob() {
				p.work(worker)
			}
		})
	}
	return p
}

// Size is the number of threads in the whole team.
func (p *Pool) Size() int { return p.whole.Size() }

// Acquire never blocks: it returns all the workers, or a team of the caller alone while another run holds them.
func (p *Pool) Acquire() *Team {
	if p.held.CompareAndSwap(false, true) {
		return &p.whole
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.spare) - 1; last >= 0 {
		team := p.spare[last]
		p.spare = p.spare[:last]
		return team
	}
	return &Team{pool: p, scratch: make([]block, 1)}
}

// Close ends the workers and frees all scratch memory. Every team must have been released.
func (p *Pool) Close() {
	if p.closed.Swap(true) {
		return
	}
	p.wakeSleepers()
	p.workers.Wait()
	p.whole.freeScratch()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, team := range p.spare {
		team.freeScratch()
	}
}

// work runs tasks until none is left to claim.
func (p *Pool) work(worker int) {
	var finished int64
	for left := p.unclaimed.Add(-1); left >= 0; left = p.unclaimed.Add(-1) {
		p.body(worker, int(p.tasks-1-left))
		finished++
	}
	if finished > 0 {
		p.pending.Add(-finished)
	}
}

// awaitJob returns true when there may be a task to claim, and false when the pool is closed.
func (p *Pool) awaitJob() bool {
	var backoff Backoff
	for p.unclaimed.Load() <= 0 {
		if p.closed.Load() {
			return false
		}
		if backoff.Pause() > p.spin {
			p.sleep()
			backoff = Backoff{}
		}
	}
	return true
}

func (p *Pool) sleep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sleepers.Add(1)
	if p.unclaimed.Load() <= 0 && !p.closed.Load() {
		p.wake.Wait()
	}
}

func (p *Pool) wakeSleepers() {
	p.mu.Lock()
	p.sleepers.Store(0)
	p.mu.Unlock()
	p.wake.Broadcast()
}
