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

const (
	defaultSpin = 500 * time.Microsecond
	// Within a run, the next job comes as soon as the slowest worker is done, and Go wakes sleepers one after another.
	spinsWithinRun = 20
)

// linePad keeps its neighbours on different cache lines, even with adjacent-line prefetching.
type linePad [128]byte

// Pool is a fixed set of workers. Any goroutine may call its methods.
type Pool struct {
	_ linePad
	// Tasks are numbered through the life of the pool, and the job is those from first up to end. A worker reads body
	// only while it holds a claim, which keeps the job from ending.
	first, end atomic.Int64
	body       func(worker, task int)
	errand     atomic.Pointer[Errand] // posted, and not yet begun
	_          linePad
	finished   atomic.Int64
	_          linePad
	held       atomic.Bool  // whether a run has the whole team
	crowded    atomic.Int32 // how many errands to refuse, since runs have competed for the team
	_          linePad
	sleepers   atomic.Int32
	runnerNaps atomic.Bool // whether the worker that runs errands is among them
	closed     atomic.Bool

	shares  []share
	spin    time.Duration
	whole   Team
	workers sync.WaitGroup

	mu    sync.Mutex
	wake  sync.Cond
	spare []*Team // teams of one that no run holds
}

// share is a worker's run of a job's tasks. Equal jobs are cut alike, so a worker finds its data in its own cache.
type share struct {
	next atomic.Int64 // no task of the share below this one is left
	_    [len(linePad{}) - 8]byte
}

// New starts a pool in which threads goroutines work on a job, counting the one that calls Team.For.
func New(threads int, opts Options) *Pool {
	threads = max(threads, 1)
	p := &Pool{spin: opts.Spin, shares: make([]share, threads)}
	if p.spin <= 0 {
		p.spin = defaultSpin
	}
	p.wake.L = &p.mu
	p.whole = Team{pool: p, scratch: make([]block, threads)}
	for worker := 1; worker < threads; worker++ {
		p.workers.Go(func() {
			for end := int64(0); p.awaitJob(worker, end); {
				// If the job changes between the two loads, first is not below end, and there is nothing to do.
				end = p.end.Load()
				p.work(worker, p.first.Load(), end)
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
	p.crowded.Store(crowdedErrands)
	return p.teamOfOne()
}

func (p *Pool) teamOfOne() *Team {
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

// work runs a worker's share of a job, and then what is left of the others'. The job may be long over.
func (p *Pool) work(worker int, first, end int64) {
	threads := len(p.shares)
	start := func(owner int) int64 { return first + ((end-first)*int64(owner)+int64(threads-1))/int64(threads) }
	for i := 0; i < threads && first < end; i++ {
		owner := (worker + i) % threads
		next, from, to := &p.shares[owner].next, start(owner), start(owner+1)
		var finished int64
		for seen := next.Load(); max(seen, from) < to; seen = next.Load() {
			if task := max(seen, from); next.CompareAndSwap(seen, task+1) {
				p.body(worker, int(task-first))
				finished++
			}
		}
		if finished > 0 {
			p.finished.Add(finished)
		}
	}
}

// awaitJob returns true when a job follows the one that had this end, and false when the pool is closed.
func (p *Pool) awaitJob(worker int, end int64) bool {
	var backoff Backoff
	for p.end.Load() == end {
		switch {
		case worker == runner && p.runErrand(end):
			backoff = Backoff{}
		case p.closed.Load():
			return false
		case p.isIdle(backoff.Pause()):
			p.sleep(worker, end)
			backoff = Backoff{}
		}
	}
	return true
}

// isIdle reports whether a worker that has waited so long should sleep. A run that is between jobs may be waiting for other ranks.
func (p *Pool) isIdle(waited time.Duration) bool {
	return waited > p.spin && (waited > spinsWithinRun*p.spin || p.finished.Load() == p.end.Load())
}

func (p *Pool) sleep(worker int, end int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sleepers.Add(1)
	if worker == runner {
		p.runnerNaps.Store(true)
		defer p.runnerNaps.Store(false)
		if p.errand.Load() != nil {
			return
		}
	}
	if p.end.Load() == end && !p.closed.Load() {
		p.wake.Wait()
	}
}

func (p *Pool) wakeSleepers() {
	p.mu.Lock()
	p.sleepers.Store(0)
	p.mu.Unlock()
	p.wake.Broadcast()
}
