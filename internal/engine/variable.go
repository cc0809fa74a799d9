package engine

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
)

// Variable is a tensor that changes. It takes no memory until it is first used.
type Variable struct {
	Cell
	session *Session
	of      *ir.Type // what this rank stores; replaced and never changed, since tensors share it
	extent  memory.Extent
	source  memory.Source
	mu      sync.Mutex
	filled  atomic.Bool
	changed func() // if not nil, hears of changes made outside any trace
	// rewritten, if not nil, hears of those that no op has made: a new fill, or a write to its memory.
	rewritten func()
	// Unit is, for a state, that of the innermost distributed module that holds it, or nil.
	Unit Unit
}

// NewVariable returns a variable of zeros.
func (s *Session) NewVariable(t ir.Type) *Variable {
	fault.Check("new variable", t.Check())
	return &Variable{session: s, of: &t, extent: memory.Extent{Whole: t.Shape, Count: t.Elements()}}
}

// NewLike returns a variable of zeros that is sharded as v is.
func (v *Variable) NewLike(dtype ir.DType) *Variable {
	return &Variable{Cell: Cell{role: memory.MomentRole}, session: v.session, of: &ir.Type{DType: dtype, Shape: v.of.Shape}, extent: v.extent}
}

// NewPerRun is NewLike for a variable with one element for each run of so many along the last axis. It is nil if this rank has
// only a part of some run.
func (v *Variable) NewPerRun(dtype ir.DType, run int) *Variable {
	e, local, whole := v.extent.PerRun(v.of.Shape, run)
	if !whole {
		return nil
	}
	return &Variable{Cell: Cell{role: memory.MomentRole}, session: v.session, of: &ir.Type{DType: dtype, Shape: local}, extent: e}
}

// Session is the variable's session.
func (v *Variable) Session() *Session { return v.session }

// Type is that of the part that this rank stores.
func (v *Variable) Type() *ir.Type { return v.of }

// Extent says which part that is.
func (v *Variable) Extent() memory.Extent { return v.extent }

// IsShardedAs reports whether two variables have the same Extent.
func (v *Variable) IsShardedAs(other *Variable) bool { return v.extent == other.extent }

// HasValue reports whether the variable has its memory yet.
func (v *Variable) HasValue() bool { return v.filled.Load() }

// Defer drops the variable's value. When it is next used, fill gives it a new one.
func (v *Variable) Defer(fill memory.Fill) { v.DeferTo(memory.Source{Fill: fill}) }

// DeferTo is Defer for any source.
func (v *Variable) DeferTo(source memory.Source) {
	v.refuseInTrace("initialise")
	v.value.Drop()
	v.value, v.source = nil, source.Within(v.extent.Box)
	v.filled.Store(false)
	v.noteChange()
}

// Shortcut follows Defer. If the variable has the same dtype when it is first used, it copies the stored bytes instead.
func (v *Variable) Shortcut(dtype ir.DType, read func(dst []byte, offset int) error) {
	v.source.Stored = memory.Source{Stored: memory.Stored{DType: dtype, Read: read}}.Within(v.extent.Box).Stored
}

// Values gives the elements of a whole variable, which need not have been filled. It is nil for zeros.
func (v *Variable) Values() memory.Fill {
	if v.filled.Load() {
		return v.Window().Floats(v.of.DType)
	}
	return v.source.Fill
}

// refuseInTrace fails direct access to the variable's memory within a compiled call, which could not undo it.
func (v *Variable) refuseInTrace(op string) {
	if v.session.Context().trace != nil && v.filled.Load() {
		fault.Fail(op, "a variable's memory cannot be reached directly within a compiled call")
	}
}

// noteChange tells of a new value that no op has made.
func (v *Variable) noteChange() {
	v.version++
	if v.rewritten != nil {
		v.rewritten()
	}
	if v.changed != nil {
		v.changed()
	}
}

// Materialise gives the variable its memory and first value now.
func (v *Variable) Materialise() {
	if v.filled.Load() {
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.filled.Load() {
		return
	}
	s := v.session
	value := &Value{of: v.of, session: s, storage: v.newStorage()}
	if err := s.memory.Initialise(value.storage, v.source, v.of.DType, v.extent); err != nil {
		value.Drop()
		fault.Check("initialise", err)
	}
	s.memory.Label(value.storage, v.role)
	v.value, v.source = value, memory.Source{}
	v.filled.Store(true)
}

func (v *Variable) newStorage() *memory.Storage {
	return v.session.memory.NewLasting(v.of.Bytes(), v.role, v.session.budget)
}

// budget is that of the compiled call that the goroutine is in. Outside any, none is known yet, and it is zero.
func (s *Session) budget() int64 {
	if t := s.Context().trace; t != nil {
		return s.executor.BudgetOr(t.owner.options.Passes.Budget)
	}
	return 0
}

// Bytes views a slice of numbers as its memory.
func Bytes[T any](data []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(element)))
}

// ReadAt copies bytes of the part that this rank stores.
func (v *Variable) ReadAt(dst []byte, offset int64) {
	v.Materialise()
	v.checkRange("read", dst, offset)
	v.session.readAt(dst, v.value.storage, offset)
}

// WriteAt changes bytes of the part that this rank stores. The rest of a variable not yet used becomes zeros.
func (v *Variable) WriteAt(src []byte, offset int64) {
	if !v.filled.Load() {
		v.source = memory.Source{}
		v.Materialise()
	}
	v.checkRange("write", src, offset)
	s := v.session
	if old := v.value; old.storage.Refs() > 1 { // a tensor still shows the old value
		v.value = s.Context().compact(old)
		old.Drop()
	}
	window := s.memory.Window(v.value.storage)
	fault.Check("write", errors.Join(window.Write(src, offset), window.Seal(v.of.Bytes())))
	v.noteChange()
}

func (v *Variable) checkRange(op string, data []byte, offset int64) {
	v.refuseInTrace(op)
	if offset < 0 || offset+int64(len(data)) > v.of.Bytes() {
		fault.Fail(op, "%d bytes from %d lie outside %s", len(data), offset, v.of)
	}
}

// Get is the variable's value, with no gradient.
func (c *Context) Get(v *Variable) *Value {
	if c.Stager != nil {
		return c.Stager.Get(c, v)
	}
	v.Materialise()
	return c.Load(&v.Cell)
}

// Set gives the variable a new value of its type.
func (c *Context) Set(v *Variable, to *Value) {
	c.Use("set", to)
	if to.of.DType != v.of.DType || !to.of.SameSize(&v.of.Shape) {
		c.FailOn("set", []*Value{to}, "the variable holds %s", v.of)
	}
	if c.Stager != nil && v.changed != nil {
		c.FailOn("set", nil, "a parameter cannot be set within a pipeline's function")
	}
	if c.Stager != nil && !c.Stager.Sets(v) {
		return
	}
	to = c.Whole(c.Pin("set", to))
	if c.trace != nil {
		v.Materialise() // so that the first call is like the later ones
	}
	c.Store(&v.Cell, to)
	if c.trace == nil {
		v.filled.Store(true)
		v.source = memory.Source{}
		if v.changed != nil {
			v.changed()
		}
	}
}

// Clone returns a new variable with the same value.
func (c *Context) Clone(v *Variable) *Variable {
	v.Materialise()
	s, clone := c.session, v.NewLike(v.of.DType)
	clone.value = &Value{of: clone.of, session: s, storage: s.memory.Clone(v.value.storage)}
	s.memory.Label(clone.value.storage, clone.role)
	clone.filled.Store(true)
	if state := c.pendingWrite(&v.Cell); state != nil {
		c.Store(&clone.Cell, state.value)
	}
	return clone
}

// Reinterpret views a slice as one of another type of the same size.
func Reinterpret[To, From any](data []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(data))), len(data))
}
