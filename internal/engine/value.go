package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
)

// Value is a handle of a tensor. It is ready, with storage; or traced, a result of a trace's op; or, among what
// autograd saves, only a recipe.
type Value struct {
	of      *ir.Type
	session *Session
	storage *memory.Storage
	layout  *ir.Layout // nil if the value is dense from the start of its storage
	part    *part      // nil unless the data is only this rank's part of the value
	Tag     *StageTag  // nil unless the value belongs to a stage of a pipeline
	trace   *trace
	id      int32
	gone    absence
	kept    bool // no scope frees it

	lineage     lineage
	float32Grad bool  // a narrow view or cast of a parameter, whose gradient is not rounded
	node        *Node // the op that its gradient flows to, if any
	recipe      *recipe
	// result and portion say which result of its node, and of its recipe, the value is.
	result, portion int32
	meanOf          int32 // see MeanOf
	// origin is the parameter that this is a view or a cast of, as it was at a version.
	origin     *Param
	version    uint64
	indexRange *ir.Range // nil if an integer tensor may hold anything
	source     *Source
}

// absence says why a value has no data.
type absence uint8

const (
	present absence = iota
	freed
	expired
	elsewhere // another stage of a pipeline has the data
	listed    // no absence: finish marks a handle so for a moment, to take it only once
)

// Type implements ir.Val.
func (v *Value) Type() *ir.Type { return v.of }

// Session is the value's session.
func (v *Value) Session() *Session { return v.session }

// NeedsGrad reports whether a gradient flows back from the value.
func (v *Value) NeedsGrad() bool { return v.node != nil }

// Node is the op that the value's gradient flows to, or nil.
func (v *Value) Node() *Node { return v.node }

// IsReady reports whether reading the value would break no graph.
func (v *Value) IsReady() bool { return v.storage != nil && v.gone == present }

func (v *Value) placement() ir.Layout {
	if v.layout != nil {
		return *v.layout
	}
	return ir.Dense(v.of.Shape)
}

func (v *Value) place(l ir.Layout) {
	of := v.of
	if v.part != nil {
		of = v.part.of
	}
	v.layout = exec.Placed(of, l)
}

// Use checks that a value can be an operand here.
func (c *Context) Use(op string, v *Value) {
	if v.Tag != nil && c.Stager != nil && v.session == c.session && (v.gone == present || v.gone == elsewhere) {
		c.Stager.Use(c, op, v)
		if v.gone == elsewhere {
			return
		}
	}
	switch {
	case v.session == c.session && v.gone == present && (v.trace == nil || v.trace == c.trace):
	case v.session == nil:
		c.FailOn(op, nil, "a tensor was not made by a session")
	case v.session.IsFake() != c.session.IsFake():
		c.FailOn(op, []*Value{v}, "fake and real tensors cannot be mixed")
	case v.session != c.session:
		c.FailOn(op, []*Value{v}, "the tensors belong to different sessions")
	case v.gone == freed:
		c.FailOn(op, []*Value{v}, "the tensor was freed, by Free or at the end of its scope; Keep prevents the latter")
	case v.gone == elsewhere:
		c.FailOn(op, []*Value{v}, "the tensor is from a pipeline's function, and only one stage had its values; return it from the function")
	case v.gone == expired:
		c.FailOn(op, []*Value{v}, "the tensor is from a compiled call that has ended; return it from the call, or Keep it")
	default:
		c.FailOn(op, []*Value{v}, "the tensor is being traced by another goroutine")
	}
}

// Hold returns a handle of v's data with no gradient, which the caller must drop.
func (v *Value) Hold() *Value {
	if v.trace != nil {
		return v.holdIn(&v.trace.newValues(1)[0])
	}
	if v.gone == elsewhere {
		return v.holdIn(&Value{gone: elsewhere})
	}
	v.storage.Retain()
	return v.holdIn(new(Value))
}

// Share is Hold for a handle that the innermost scope frees.
func (c *Context) Share(v *Value) *Value { return c.own(v.Hold()) }

// holdIn fills a new handle field by field, since copying a whole Value takes several times as long.
func (v *Value) holdIn(held *Value) *Value {
	held.of, held.session, held.storage, held.layout, held.part, held.Tag = v.of, v.session, v.storage, v.layout, v.part, v.Tag
	held.trace, held.id, held.lineage, held.meanOf, held.indexRange, held.source = v.trace, v.id, v.lineage, v.meanOf, v.indexRange, v.source
	return held
}

// Drop gives up a handle's reference to its data. The handle may be nil, or dropped already.
func (v *Value) Drop() {
	if v == nil || v.gone != present {
		return
	}
	v.gone = freed
	if v.storage != nil {
		v.session.memory.Release(v.storage)
		v.storage = nil
	}
}

func dropAll(values []Value) {
	for i := range values {
		values[i].Drop()
	}
}

// Free gives up the value's memory now.
func (v *Value) Free() {
	v.Drop()
	if p := v.LeafParam(); p != nil && p.ofLeaf { // only this handle could read the gradient
		p.grad.value.Drop()
		p.grad.value = nil
	}
	v.node, v.recipe = nil, nil
}

// Detach returns v's data with no gradient.
func (c *Context) Detach(v *Value) *Value {
	c.Use("detach", v)
	detached := c.Share(v)
	// A gathered parameter is still gathered again, and freed with its unit.
	if r := v.recipe; r != nil && r.loan != nil {
		detached.recipe, detached.portion, detached.origin, detached.version = r, v.portion, v.origin, v.version
		r.loan.adopt(detached)
	}
	return c.follow(detached)
}

// From makes a tensor from a copy of the data. In a trace the data is no part of the graph.
func (c *Context) From(t ir.Type, data []byte) *Value {
	var v *Value
	if c.Recording() {
		v = c.trace.slot(c, t, data)
	} else {
		v = c.own(c.session.upload(t, ir.AppendDeadRows(slices.Clip(data), &t)))
	}
	if len(data) > t.DType.Size() {
		v.lineage = ofRows
	}
	if t.DType.IsInt() {
		v.indexRange = new(exec.RangeOf(t.DType, data))
	}
	return v
}

// upload returns a ready copy of data, which the caller must drop.
func (s *Session) upload(t ir.Type, data []byte) *Value {
	return &Value{of: &t, session: s, storage: s.memory.Upload(data)}
}

// Scalar is From for one number, which is converted to the dtype.
func (c *Context) Scalar(dtype ir.DType, x float64) *Value {
	var data [8]byte
	return c.From(ir.Type{DType: dtype}, ir.AppendElement(data[:0], dtype, x))
}

// Read copies a value's elements, in row-major order, to dst. In a trace it breaks the graph.
func (c *Context) Read(v *Value, dst []byte) {
	c.Use("read", v)
	c.RefuseStaged("read", v)
	s := c.session
	if s.IsFake() {
		c.FailOn("read", []*Value{v}, "%w", device.ErrFake)
	}
	if v.part != nil {
		v = c.Whole(v)
		defer v.Drop()
	}
	if v.trace != nil {
		v = c.force("a value is read", v)[0]
	}
	if v.storage.Host != nil {
		data, size := s.memory.HostBytes(v.storage), v.of.DType.Size()
		if v.layout == nil {
			copy(dst, data)
			return
		}
		for i := range v.of.Elements() {
			copy(dst[i*size:][:size], data[v.layout.At(i)*size:])
		}
		return
	}
	if v.of.IsTurned() { // it has no dense form at the bound
		v = &Value{of: new(v.of.Fixed()), session: s, storage: v.storage, layout: v.layout}
	}
	if v.layout != nil {
		v = c.compact(v)
		defer v.Drop()
	}
	s.readAt(dst, v.storage, 0)
}

func (s *Session) readAt(dst []byte, st *memory.Storage, offset int64) {
	fault.Check("read", s.memory.Window(st).Read(dst, offset))
}

// AsWeight has a new value take a float32 gradient, as a parameter's narrow read does.
func (v *Value) AsWeight() *Value {
	v.float32Grad = ir.IsNarrow(v.of.DType)
	return v
}
