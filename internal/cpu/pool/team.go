package pool

import (
	"fmt"
	"time"

	"github.com/sherd-ml/sherd/internal/host/pages"
)

// Team is the threads of one run. Only the goroutine that acquired it calls For and Release.
type Team struct {
	pool    *Pool
	scratch []block
}

type block struct {
	address uintptr
	bytes   int64
}

// Size is the number of workers, counting the caller.
func (t *Team) Size() int { return len(t.scratch) }

// Release gives the team back. Its scratch memory is no longer the caller's.
func (t *Team) Release() {
	p := t.pool
	if t == &p.whole {
		p.held.Store(false)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spare = append(p.spare, t)
}

// For calls body once for each task, and returns when all have finished. Each worker takes its own run of consecutive
// tasks in order, and then helps the others; the caller is worker 0. A body must not call For. Since body escapes, a
// caller that must not allocate keeps its function value between calls.
func (t *Team) For(tasks int, body func(worker, task int)) {
	if tasks <= 1 || t.Size() == 1 {
		for task := range tasks {
			body(0, task)
		}
		return
	}
	p := t.pool
	first := p.end.Load()
	end := first + int64(tasks)
	p.body = body
	p.first.Store(first)
	p.end.Store(end)
	if p.sleepers.Load() > 0 {
		p.wakeSleepers()
	}
	p.work(0, first, end)
	var backoff Backoff
	for p.finished.Load() < end {
		if backoff.Pause() > longTask {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// longTask is the wait after which a late worker has probably lost its core, and could use the caller's.
const longTask = 5 * time.Millisecond

// Populate has the workers share the faults on a fresh block that is about to be used, and keeps its contents. Threads
// that met on a fresh huge page in a kernel would each clear one.
func (t *Team) Populate(address uintptr, bytes int64) {
	if bytes < pages.Huge {
		return
	}
	t.For(int((bytes+pages.Huge-1)/pages.Huge), func(_, page int) {
		offset := int64(page) * pages.Huge
		pages.Populate(address+uintptr(offset), min(pages.Huge, bytes-offset))
	})
}

// Scratch returns at least that many bytes of the worker's own memory, off the Go heap and aligned to a page.
// The address and contents last until a call for the same worker asks for more.
func (t *Team) Scratch(worker int, bytes int) uintptr {
	b := &t.scratch[worker]
	if int64(bytes) > b.bytes {
		b.grow(int64(bytes))
	}
	return b.address
}

func (b *block) grow(bytes int64) {
	bytes = max(bytes, 2*b.bytes, 256<<10)
	b.free()
	address, err := pages.Map(bytes)
	if err != nil {
		panic(fmt.Errorf("no scratch memory for a kernel: %w", err))
	}
	*b = block{address, bytes}
}

func (b *block) free() {
	if b.bytes > 0 {
		pages.Unmap(b.address, b.bytes)
	}
	*b = block{}
}

func (t *Team) freeScratch() {
	for i := range t.scratch {
		t.scratch[i].free()
	}
}
