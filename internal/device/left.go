package device

import (
	"errors"
	"sync"
	"sync/atomic"
)

// Unfinished is a run whose last steps a Background is at work on.
type Unfinished interface {
	// Finish waits for those steps, and takes any that the thread did not. It reaches the device only through within, which
	// makes a call unless the gate is shut.
	Finish(within func(call func() error) error) error
}

// leftRun has the run that Leave was last given, until it is finished.
type leftRun struct {
	exists  atomic.Bool
	failure atomic.Pointer[error]
	mu      sync.Mutex
	run     Unfinished
}

// Leave lets the caller go on beside a run, as it does beside a GPU. The next use of the device finishes the run first.
// Should that fail, all later uses do.
func (d *Gate) Leave(run Unfinished) {
	d.left.mu.Lock()
	defer d.left.mu.Unlock()
	d.finishLeft()
	d.left.run = run
	d.left.exists.Store(true)
}

// Free implements Device. A run that was left may have ended, and still has its small results to be read from that memory.
func (d *Gate) Free(p Ptr, bytes int64) {
	d.settle()
	d.Device.Free(p, bytes)
}

func (d *Gate) settle() {
	if d.left.exists.Load() {
		d.left.mu.Lock()
		defer d.left.mu.Unlock()
		d.finishLeft()
		d.left.exists.Store(false)
	}
}

func (d *Gate) finishLeft() {
	run := d.left.run
	if run == nil {
		return
	}
	d.left.run = nil
	if err := run.Finish(d.enter); err != nil && !errors.Is(err, ErrClosed) {
		d.left.failure.Store(new(err))
	}
}
