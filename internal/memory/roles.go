package memory

import "github.com/sherd-ml/sherd/internal/device"

// Role is what the memory of a tensor is for. It serves only to report memory by part.
type Role uint8

// The roles.
const (
	NoRole Role = iota
	WeightRole
	GradientRole
	MomentRole
)

// Held is the bytes of the tensors that exist between runs, by role.
type Held [MomentRole + 1]int64

// Total is the bytes of all roles.
func (h Held) Total() (bytes int64) {
	for _, each := range h {
		bytes += each
	}
	return bytes
}

// Label gives device memory a role, unless it has one.
func (m *Pool) Label(st *Storage, role Role) {
	if role != NoRole && st.Host == nil && st.role.CompareAndSwap(uint32(NoRole), uint32(role)) {
		m.allocatorOf(st).Tallies[role].Add(device.BlockBytes(st.Bytes))
		st.cleanup.Stop()
		m.freeWhenUnreachable(st)
	}
}

// HeldBytes is the memory in use, apart from arenas.
func (m *Pool) HeldBytes() int64 {
	inUse, _, _ := m.allocator.Usage()
	return inUse - m.arenaBytes.Load()
}

// Held is HeldBytes by role.
func (m *Pool) Held() (held Held) {
	for role := WeightRole; role <= MomentRole; role++ {
		held[role] = m.allocator.Tallies[role].Load()
	}
	held[NoRole] = m.HeldBytes() - held.Total()
	return held
}
