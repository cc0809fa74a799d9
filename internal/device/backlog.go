package device

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// backlog is work that spare cores do while its owner goes on. Its zero value is empty.
type backlog struct {
	unfinished atomic.Int64
	mu         sync.Mutex
	ended      *sync.Cond // made with the first work
	queue      []func()
	workers    int
}

// Later has spare cores do some work on up to a huge page of a CPU's memory, while the caller records and compiles. Like any work of a device, it
// takes effect before that of later calls. But it has no order among other such work, so that must be on other memory.
// It is dropped if the gate shuts first.
func (d *Gate) Later(work func()) {
	d.settle() // that run may still use memory that has been freed
	b := &d.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended == nil {
		b.ended = sync.NewCond(&b.mu)
	}
	b.unfinished.Add(1)
	b.queue = append(b.queue, func() { _ = d.enter(func() error { work(); return nil }) })
	if b.workers < runtime.GOMAXPROCS(0)-1 {
		b.workers++
		go func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.work()
			b.workers--
		}()
	}
}

// CatchUp returns when all that Later and Leave were given is done, and helps with it.
func (d *Gate) CatchUp() {
	d.settle()
	b := &d.backlog
	if b.unfinished.Load() == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.work(); b.unfinished.Load() > 0; b.work() {
		b.ended.Wait()
	}
}

// work empties the queue. It is called with the lock held, and gives it up meanwhile.
func (b *backlog) work() {
	for len(b.queue) > 0 {
		next := b.queue[0]
		b.queue[0], b.queue = nil, b.queue[1:]
		b.mu.Unlock()
		next()
		b.mu.Lock()
		if b.unfinished.Add(-1) == 0 {
			b.ended.Broadcast()
		}
	}
}
