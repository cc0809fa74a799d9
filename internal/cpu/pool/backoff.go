package pool

import (
	"runtime"
	"time"
)

// Backoff paces a loop that polls for another thread's work. The zero value starts a wait.
type Backoff struct {
	polls     int
	start     time.Time
	lastYield time.Duration
	yields    int
}

const (
	pollsPerClock = 32
	yieldEvery    = 10 * time.Microsecond
	// Yielding to goroutines takes a lock that all threads share, and may move the worker away from its cache.
	yieldsPerGosched = 40
)

// Pause waits a moment, and returns roughly how long the wait has lasted, or zero if it did not look at the clock.
// A longer wait keeps offering the core to other goroutines and processes. That costs little when there are none,
// and lets ranks that outnumber the cores make progress.
func (b *Backoff) Pause() time.Duration {
	relax()
	b.polls++
	if b.polls%pollsPerClock != 0 {
		return 0
	}
	if b.polls == pollsPerClock {
		b.start = time.Now()
		return 0
	}
	waited := time.Since(b.start)
	if waited-b.lastYield >= yieldEvery {
		b.lastYield = waited
		b.yields++
		if b.yields%yieldsPerGosched == 0 {
			runtime.Gosched()
		}
		yieldCore()
	}
	return waited
}
