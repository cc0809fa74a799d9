package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/ir"
)

// A value's data may be only this rank's part of it. Its type, its tape and its recipe stay those of the whole tensor, so
// nothing above an op can tell. Package place runs the ops on such values, through this file.

// Layout is how a tensor lies on several ranks.
type Layout interface {
	// Apply runs an op. It may replace operands by others that take their gradients. It returns results with no tape and,
	// if the op's own will not do, a gradient rule; or else results that it has taped itself.
	Apply(c *Context, op ir.Op, a *ir.Attrs, in []*Value) ([]*Value, func(*ir.Backward))
	// Whole returns all of v's data, with no gradient.
	Whole(c *Context, v *Value) *Value
}

// Mark is how a parameter lies on several ranks, before any unit shards what each has.
type Mark interface {
	// Layout is that of the parameter's reads, or nil if every rank has it whole.
	Layout() Layout
	// Piece returns this rank's part of a value for the parameter, and Gradient that of its gradient, as its unit takes it.
	Piece(c *Context, v *Value) *Value
	Gradient(c *Context, sum *Value) *Value
	// Shape is that of the parameter's reads.
	Shape() ir.Shape
	// Ranks is how many they are.
	Ranks() int
}

type part struct {
	of     *ir.Type // of the data
	layout Layout
}

// Layout is nil if the value's data is all of it.
func (v *Value) Layout() Layout {
	if v.part == nil {
		return nil
	}
	return v.part.layout
}

// Mark is nil unless the parameter has been placed.
func (p *Param) Mark() Mark { return p.mark }

// SetMark places the parameter.
func (p *Param) SetMark(m Mark) {
	p.mark = m
	p.dropCopies()
}

// SetSplit notes that the variable has kept a run of the first axis, which reads then show as the whole parameter.
func (p *Param) SetSplit(split any) {
	p.Split = split
	p.dropCopies()
}

// Within notes that the piece which the variable has kept was cut from a run of the first axis of a larger tensor.
func (v *Variable) Within(outer *box.Box) {
	v.extent.Box = &box.Box{Whole: outer.Whole, Axes: slices.Concat(outer.Axes[:1], v.extent.Box.Axes[1:])}
}

// Local returns v's data as a tensor with no gradient.
func (c *Context) Local(v *Value) *Value {
	local := c.Share(v)
	if v.part != nil {
		local.of, local.part = v.part.of, nil
	}
	return local
}

// Join is the inverse of Local. With a nil layout, the data is whole.
func (c *Context) Join(local *Value, whole ir.Shape, l Layout) *Value {
	return c.Share(local).asPartOf(whole, l)
}

// JoinWide is Join for data that is wider than the tensor's dtype.
func (c *Context) JoinWide(local *Value, whole *ir.Type, l Layout) *Value {
	v := c.Join(local, whole.Shape, l)
	v.of = whole
	return v
}

func (v *Value) asPartOf(whole ir.Shape, l Layout) *Value {
	if l != nil {
		v.of, v.part = &ir.Type{DType: v.of.DType, Shape: whole}, &part{v.of, l}
	}
	return v
}

// Whole returns v with all its data. If it had only a part, that is a collective, and the result has no gradient.
func (c *Context) Whole(v *Value) *Value {
	if v == nil || v.part == nil {
		return v
	}
	c.Use("gather", v)
	return c.Untaped(func() *Value { return v.part.layout.Whole(c, v) })
}

// Moved returns a tensor with v's gradient, and the data of another layout of it. Within a checkpointed region, whose
// recipes it would not have, it returns v.
func (c *Context) Moved(v, other *Value) *Value {
	if v.recipe != nil {
		return v
	}
	return c.Relink(v, other)
}

// Relink gives a new handle of v, in another layout, all that v has besides data.
func (c *Context) Relink(v, other *Value) *Value {
	other.origin, other.version, other.float32Grad, other.indexRange = v.origin, v.version, v.float32Grad, v.indexRange
	other.lineage, other.meanOf = v.lineage, v.meanOf
	c.Attach(other, v.node, v.result)
	return other
}

// Become has v itself take the data of another layout of it, so that its later readers need not move it again. A value from
// before a compiled call stays as it is.
func (c *Context) Become(v, other *Value) {
	if v.trace != c.trace || other.trace != c.trace {
		return
	}
	if other.storage != nil {
		c.session.memory.Disown(other.storage.Retain())
		c.session.memory.Release(v.storage)
	}
	v.storage, v.layout, v.id, v.part = other.storage, other.layout, other.id, other.part
}

// applyInParts has the operands' layout run an op.
func (c *Context) applyInParts(op ir.Op, a ir.Attrs, in []*Value) (done applied) {
	c.infer(op, &a, in)
	done.op, done.attrs = op, &a
	operands, l := slices.Clone(in), in[slices.IndexFunc(in, func(v *Value) bool { return v.part != nil })].part.layout
	var results []*Value
	c.Scoped(func() []*Value {
		results, done.rule = l.Apply(c, op, &a, operands)
		return slices.Concat(results, operands)
	})
	copy(in, operands)
	if t := c.trace; c.Recording() {
		done.site, done.results = t.path.Last().Site, t.newValues(len(results))
	} else {
		done.results = make([]Value, len(results))
	}
	for i, v := range results {
		if v.storage != nil {
			v.storage.Retain()
		}
		c.Attach(c.own(v.holdIn(&done.results[i])), v.node, v.result)
		v.Drop()
	}
	return done
}

// Once returns what create makes, which within a compiled call is the same for a key throughout.
func (c *Context) Once(key any, create func() *Value) *Value {
	if !c.Recording() {
		return create()
	}
	if c.trace.once[key] == nil {
		c.trace.once[key] = create()
	}
	return c.trace.once[key]
}
