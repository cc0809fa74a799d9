package cpu

import (
	"fmt"
	"math/bits"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	smallClasses = 9
	largestSmall = plan.Alignment << (smallClasses - 1)
	slabBytes    = 1 << 20
	largestBlock = 1 << 46
)

type block struct {
	at    device.Ptr
	bytes int64
}

// memory maps each large block by itself, and cuts small ones from slabs in sizes that are powers of two.
type memory struct {
	mu     sync.Mutex
	mapped map[device.Ptr]int64
	slab   block // what is left of the newest one
	spare  [smallClasses][]device.Ptr
}

func sizeClass(bytes int64) int { return bits.Len64(uint64(max(bytes, 1)-1) / plan.Alignment) }

func (m *memory) alloc(bytes int64) (device.Ptr, error) {
	if bytes < 0 || bytes > largestBlock {
		return 0, fmt.Errorf("cannot allocate %d bytes of host memory", bytes)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if bytes > largestSmall {
		return m.mapBlock(bytes)
	}
	class := sizeClass(bytes)
	if spare := m.spare[class]; len(spare) > 0 {
		m.spare[class] = spare[:len(spare)-1]
		return spare[len(spare)-1], nil
	}
	size := int64(plan.Alignment) << class
	if m.slab.bytes < size {
		at, err := m.mapBlock(slabBytes)
		if err != nil {
			return 0, err
		}
		m.slab = block{at, slabBytes}
	}
	at := m.slab.at
	m.slab = block{at + device.Ptr(size), m.slab.bytes - size}
	return at, nil
}

func (m *memory) mapBlock(bytes int64) (device.Ptr, error) {
	address, err := pages.Map(bytes)
	if err != nil {
		return 0, fmt.Errorf("out of host memory: %w", err)
	}
	if m.mapped == nil {
		m.mapped = map[device.Ptr]int64{}
	}
	m.mapped[device.Ptr(address)] = bytes
	return device.Ptr(address), nil
}

func (m *memory) free(b block) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if b.bytes <= largestSmall {
		class := sizeClass(b.bytes)
		m.spare[class] = append(m.spare[class], b.at)
	} else if bytes, ok := m.mapped[b.at]; ok {
		delete(m.mapped, b.at)
		pages.Unmap(uintptr(b.at), bytes)
	}
}

func (m *memory) mappedBytes() (total int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, bytes := range m.mapped {
		total += bytes
	}
	return total
}

func (m *memory) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for at, bytes := range m.mapped {
		pages.Unmap(uintptr(at), bytes)
	}
	m.mapped, m.slab, m.spare = nil, block{}, [smallClasses][]device.Ptr{}
}
