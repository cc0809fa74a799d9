package memory

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
)

// Results are a run's small outputs, such as its loss, on their way to the Go heap. There they cost no tensor
// memory, though nobody frees them.
type Results struct {
	host   []byte
	parked Block
	mark   device.Mark
	isLeft bool // a run that was left to the device will deliver them
	once   sync.Once
	err    error
}

// ResultsInFlight is how many of those a GPU may lag behind before the host waits for the oldest. A run has at most two.
const ResultsInFlight = 8

// TakeResults moves small outputs out of an arena. On a GPU it does not wait: it parks them until they are wanted.
func (m *Pool) TakeResults(from device.Ptr, bytes int64) *Results {
	r := &Results{host: make([]byte, bytes)}
	if !m.device.IsGPU() {
		r.once.Do(func() { r.err = m.device.Read(r.host, from, m.device.Mark()) })
		return r
	}
	r.parked = m.alloc(bytes)
	fault.Check("run", m.device.Copy(r.parked.Ptr, from, bytes))
	r.mark = m.device.Mark()
	m.mu.Lock()
	m.results = append(m.results, r)
	m.mu.Unlock()
	m.fetchResults(ResultsInFlight)
	return r
}

// ResultsToCome are those of a run that is left to a CPU, whose Finish calls Deliver.
func ResultsToCome(bytes int64) *Results { return &Results{host: make([]byte, bytes), isLeft: true} }

// Deliver has a function read the results, and returns its error.
func (r *Results) Deliver(read func(dst []byte) error) error {
	r.once.Do(func() { r.err = read(r.host) })
	return r.err
}

// Part is one of the results.
func (r *Results) Part(offset, bytes int64) *Storage {
	return &Storage{Host: r.host[offset : offset+bytes], pending: r}
}

// fetchResults fetches all but the newest few.
func (m *Pool) fetchResults(keep int) {
	m.mu.Lock()
	old := m.results[:max(len(m.results)-keep, 0)]
	m.results = m.results[len(old):]
	m.mu.Unlock()
	for _, r := range old {
		m.fetch(r)
	}
}

func (m *Pool) fetch(r *Results) {
	if r.isLeft {
		m.device.CatchUp()
	}
	r.once.Do(func() {
		r.err = m.device.Read(r.host, r.parked.Ptr, r.mark)
		m.free(r.parked)
	})
	fault.Check("read", r.err)
}

// HostBytes is the data of storage that lies on the Go heap.
func (m *Pool) HostBytes(st *Storage) []byte {
	if st.pending != nil && !m.isFake {
		m.fetch(st.pending)
	}
	return st.Host
}
