package engine

import (
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/memory"
)

// Cell is a place whose tensor changes: a variable, or a gradient, which may be absent. In a trace a write is only
// noted, and takes effect when the call has succeeded.
type Cell struct {
	value   *Value // dense, on the device, and all of its storage
	version uint64
	role    memory.Role
}

// NewGradientCell returns an empty one.
func NewGradientCell() *Cell { return &Cell{role: memory.GradientRole} }

// cellState is a cell as a trace sees it.
type cellState struct {
	cell    *Cell
	value   *Value
	version uint64
	seen    uint64 // the cell's version when the trace first wrote it
	// additions counts the writes that accumulate made, and isRead says whether the call has looked at what it wrote.
	additions uint64
	isRead    bool
}

// pendingWrite is the compiled call's note of a write to the cell, or nil. It is good until the next store.
func (c *Context) pendingWrite(of *Cell) *cellState {
	if t := c.trace; t != nil {
		if i, ok := t.cellIndex.Get(of); ok {
			return &t.cells[i]
		}
	}
	return nil
}

// Current is the cell's value, or nil. The cell owns it.
func (c *Context) Current(of *Cell) *Value {
	if state := c.pendingWrite(of); state != nil {
		return state.value
	}
	return of.value
}

// versionOf counts the cell's writes, those that the compiled call has only noted too.
func (c *Context) versionOf(of *Cell) uint64 {
	if state := c.pendingWrite(of); state != nil {
		return state.version
	}
	return of.version
}

// Load returns a new handle of the cell's value, or nil.
func (c *Context) Load(from *Cell) *Value {
	v := from.value
	if state := c.pendingWrite(from); state != nil {
		v, state.isRead = state.value, true
	}
	if c.deferredBy != nil {
		c.refuseLateUse(from, false)
	}
	switch {
	case v == nil:
		return nil
	case c.Recording():
		return c.trace.traced(c, v, c.trace.newValues(1))
	default:
		return c.Share(v)
	}
}

// Store writes a value, or nil, to a cell. Within a compiled call it returns the note that it has made.
func (c *Context) Store(to *Cell, v *Value) *cellState {
	if c.deferredBy != nil {
		c.refuseLateUse(to, true)
	}
	if v != nil && v.of.IsTurned() { // the gradient of a leaf
		v = c.Pin("a gradient", v)
	}
	t := c.trace
	if t == nil {
		c.replace(to, v)
		to.version++
		return nil
	}
	state := c.pendingWrite(to)
	if state == nil {
		t.cellIndex.Add(to, int32(len(t.cells)))
		t.cells = append(t.cells, cellState{cell: to, version: to.version, seen: to.version})
		state = &t.cells[len(t.cells)-1]
	}
	state.value, state.version = nil, state.version+1
	if v != nil {
		state.value = t.traced(c, v, t.hidden.Take(1))
	}
	return state
}

// replace changes what a cell holds now.
func (c *Context) replace(to *Cell, v *Value) {
	old := to.value
	switch {
	case v == nil:
		to.value = nil
	case v.layout != nil || v.storage.Bytes != v.of.Room():
		to.value = c.compact(v)
	case old != nil && old.storage == v.storage:
		return
	default:
		to.value = v.Hold()
	}
	if v != nil {
		to.value.indexRange, to.value.lineage, to.value.meanOf, to.value.Tag = nil, 0, 0, nil
		c.session.memory.Label(to.value.storage, to.role)
	}
	old.Drop()
}

// listWrites pairs each cell's new value with the input whose memory it takes, or -1.
func (t *trace) listWrites(c *Context) (writes []int32) {
	writes = make([]int32, 0, 2*len(t.cells))
	shared := map[int32]bool{} // inputs that two cells may hold
	for _, state := range t.cells {
		if state.cell.version != state.seen {
			fault.Fail("compiled call", "another goroutine changed a variable that this call changes")
		}
		if state.value == nil {
			continue
		}
		over := int32(-1)
		if old := state.cell.value; old != nil && *old.of == *state.value.of {
			over = t.idOf(c, old)
			if shared[over] {
				over = -1
			} else if old.storage.Refs() > 2 {
				shared[over] = true
			}
		}
		writes = append(writes, state.value.id, over)
	}
	return writes
}

// commit gives the cells their new values, which are the first outputs.
func (t *trace) commit(c *Context, outputs []Value) {
	for _, state := range t.cells {
		var v *Value
		if state.value != nil {
			v, outputs = &outputs[0], outputs[1:]
		}
		c.replace(state.cell, v)
		state.cell.version = state.version
	}
}
