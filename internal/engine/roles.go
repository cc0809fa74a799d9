package engine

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

// label gives a ready value's memory a role, unless it has one.
func (v *Value) label(role Role) {
	if st := v.storage; role != NoRole && st.host == nil && st.role.CompareAndSwap(uint32(NoRole), uint32(role)) {
		m := &v.session.memory
		m.allocator.Tallies[role].Add(device.BlockBytes(st.bytes))
		st.cleanup.Stop()
		m.freeWhenUnreachable(st)
	}
}

// heldBytes is the memory in use, apart from arenas.
func (m *memory) heldBytes() int64 {
	inUse, _, _ := m.allocator.Usage()
	return inUse - m.arenaBytes.Load()
}

func (m *memory) held() (held Held) {
	for role := WeightRole; role <= MomentRole; role++ {
		held[role] = m.allocator.Tallies[role].Load()
	}
	held[NoRole] = m.heldBytes() - held.Total()
	return held
}
