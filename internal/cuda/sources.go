package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
)

const (
	leastSource = 4 << 20
	mostSources = 4
	// staleWrites is how many writes from other sources show that one is no longer in use.
	staleWrites = 64
)

// sources are the buffers on the Go heap that calls record their batches in. One that recurs is pinned where it lies, so that the
// card fetches from there. Holding a buffer keeps its memory from any other use.
type sources struct {
	known  []*source // the most recently used first
	writes int
}

type source struct {
	buffer          []byte
	lastWrite       int
	tried, isPinned bool
}

// WriteFrom implements device.Fetcher.
func (d *gpu) WriteFrom(dst device.Ptr, buffer []byte, from, to int) error {
	return d.issue(func() error {
		return d.write(dst, buffer[from:to], to-from >= leastSource && d.sources.pin(d.driver, buffer[:cap(buffer)]))
	})
}

// pin reports whether a buffer is pinned, which it is from its second use on, unless the system refuses.
func (all *sources) pin(driver *nv.Driver, buffer []byte) bool {
	all.writes++
	all.known = slices.DeleteFunc(all.known, func(s *source) bool {
		stale := all.writes-s.lastWrite > staleWrites
		if stale {
			s.release(driver)
		}
		return stale
	})
	s := moveToFront(all.known, func(s *source) bool { return &s.buffer[0] == &buffer[0] })
	if s == nil {
		if len(all.known) < mostSources {
			all.known = slices.Insert(all.known, 0, &source{buffer: buffer, lastWrite: all.writes})
		}
		return false
	}
	if !s.tried {
		s.tried, s.isPinned = true, driver.Register(s.buffer) == nil
	}
	s.lastWrite = all.writes
	return s.isPinned && len(buffer) <= len(s.buffer)
}

func (s *source) release(driver *nv.Driver) {
	if s.isPinned {
		driver.Unregister(s.buffer)
	}
}

func (all *sources) close(driver *nv.Driver) {
	for _, s := range all.known {
		s.release(driver)
	}
	all.known = nil
}
