package engine

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
)

// smallResults are a run's small outputs, such as its loss, on their way to the Go heap. There they cost no tensor
// memory, though nobody frees them.
type smallResults struct {
	host   []byte
	parked block
	mark   device.Mark
	once   sync.Once
	err    error
}

// resultsInFlight is how many runs a GPU may lag behind before the host waits for the oldest.
const resultsInFlight = 8

// takeResults moves small outputs out of an arena. On a GPU it does not wait: it parks them until they are wanted.
func (s *Session) takeResults(from device.Ptr, bytes int64) *smallResults {
	r := &smallResults{host: make([]byte, bytes)}
	if !s.device.isGPU() {
		r.once.Do(func() { r.err = s.device.Read(r.host, from, s.device.Mark()) })
		return r
	}
	r.parked = s.alloc(bytes)
	check("run", s.device.Copy(r.parked.ptr, from, bytes))
	r.mark = s.device.Mark()
	s.memory.mu.Lock()
	s.memory.results = append(s.memory.results, r)
	s.memory.mu.Unlock()
	s.fetchResults(resultsInFlight)
	return r
}

// fetchResults fetches all but the newest few.
func (s *Session) fetchResults(keep int) {
	m := &s.memory
	m.mu.Lock()
	old := m.results[:max(len(m.results)-keep, 0)]
	m.results = m.results[len(old):]
	m.mu.Unlock()
	for _, r := range old {
		s.fetch(r)
	}
}

func (s *Session) fetch(r *smallResults) {
	r.once.Do(func() {
		r.err = s.device.Read(r.host, r.parked.ptr, r.mark)
		s.free(r.parked)
	})
	check("read", r.err)
}

// hostBytes is the data of storage that lies on the Go heap.
func (s *Session) hostBytes(st *storage) []byte {
	if st.pending != nil && !s.IsFake() {
		s.fetch(st.pending)
	}
	return st.host
}
