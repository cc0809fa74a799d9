package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
)

// marks numbers the calls that issue work. A mark gets its event only when more work follows, or someone waits for it.
type marks struct {
	issued device.Mark
	wanted bool // someone holds the mark issued, which has no event yet
	// recent is a ring, whose oldest entry is at next. An older mark waits for that entry, which is later.
	recent [256]markedEvent
	next   int
}

type markedEvent struct {
	mark  device.Mark
	event nv.Event
}

func (d *gpu) Mark() device.Mark {
	d.issuing.Lock()
	defer d.issuing.Unlock()
	d.marks.wanted = d.marks.newest().mark < d.marks.issued
	return d.marks.issued
}

func (m *marks) newest() markedEvent { return m.recent[(m.next+len(m.recent)-1)%len(m.recent)] }

func (m *marks) beforeWork(driver *nv.Driver, s nv.Stream) (err error) {
	if m.wanted {
		err = m.record(driver, s)
	}
	m.issued++
	return err
}

func (m *marks) record(driver *nv.Driver, s nv.Stream) (err error) {
	entry := &m.recent[m.next]
	if entry.event == 0 {
		if entry.event, err = driver.NewEvent(false); err != nil {
			return err
		}
	}
	entry.mark, m.wanted, m.next = m.issued, false, (m.next+1)%len(m.recent)
	return driver.Record(entry.event, s)
}

// event returns the earliest event that follows a mark.
func (m *marks) event(driver *nv.Driver, s nv.Stream, mark device.Mark) (nv.Event, error) {
	for i := range m.recent {
		if entry := m.recent[(m.next+i)%len(m.recent)]; entry.event != 0 && entry.mark >= mark {
			return entry.event, nil
		}
	}
	err := m.record(driver, s)
	return m.newest().event, err
}

func (m *marks) close(driver *nv.Driver) {
	for _, entry := range m.recent {
		if entry.event != 0 {
			driver.DestroyEvent(entry.event)
		}
	}
}
