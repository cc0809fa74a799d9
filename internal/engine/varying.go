package engine

import (
	"errors"
	"fmt"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Values have true shapes, and records and plans have those of graphs; see ir.Count. This file passes between the two.

// buffer is a ready value as a graph takes it.
func (v *Value) buffer(counts *ir.Counts) exec.Buffer {
	b := exec.Buffer{Type: v.of, Layout: v.layout, Storage: v.storage}
	if v.of.Varies() {
		b.Type = &ir.Type{DType: v.of.DType, Shape: counts.InGraph(&v.of.Shape)}
		if v.layout != nil {
			b.Layout = new(v.placementAtBound())
		}
	}
	return b
}

// placementAtBound is a ready value's layout in a graph. Strides do not depend on the count.
func (v *Value) placementAtBound() ir.Layout {
	l := v.placement()
	l.Shape = v.of.AtBound()
	return l
}

// inGraph returns attributes as the trace records them. They are good until the next call.
func (t *trace) inGraph(c *Context, a *ir.Attrs) *ir.Attrs {
	if !a.Shape.Varies() {
		return a
	}
	t.attrs = *a
	t.attrs.Shape = t.counts.InGraph(&a.Shape)
	if len(t.counts) > ir.MaxCounts {
		c.FailOn("rows", nil, "a compiled call has more than %d counts of rows", ir.MaxCounts)
	}
	return &t.attrs
}

// canVary reports whether an op has a rule for the sizes that vary in it. It is true too if the op would fail anyway.
func (c *Context) canVary(op ir.Op, a *ir.Attrs, in []*Value, isUntraced bool) bool {
	if t := c.trace; c.Recording() && !isUntraced {
		ids := t.idsOf(c, in)
		if t.path.Last().Find(op, t.inGraph(c, a), ids, nil) != nil {
			return true
		}
	}
	_, err := ir.Infer(op, a, typesOf(in))
	if err == nil && (op == ir.Attention || op == ir.AttentionGrad) { // its decomposition has a square of scores
		a, types := ir.PlainAttention(a, typesOf(in))
		bounded, wide := make([]*ir.Type, len(types)), make([]*ir.Type, len(types))
		for i, t := range types {
			bounded[i], wide[i] = &ir.Type{DType: t.DType, Shape: t.AtBound()}, &ir.Type{DType: ir.Widened(t.DType), Shape: t.AtBound()}
		}
		hasKernel := c.session.Device().Target().HasKernel
		return hasKernel(op, a, bounded) || hasKernel(op, a, wide)
	}
	return !errors.Is(err, ir.ErrNoRule)
}

// applyOtherwise applies an op that canVary refuses. Where the varying axis is only in the wrong place, it works on
// transposes. Otherwise it pins sizes.
func (c *Context) applyOtherwise(op ir.Op, a ir.Attrs, in []*Value) []Value {
	permute := func(order ir.Order, v *Value) []Value { return c.apply(ir.Permute, &ir.Attrs{Order: order}, v) }
	upright, back, canTurn := ir.UprightAttrs(op, a, typesOf(in))
	switch {
	case op == ir.Const:
		_, back = a.Shape.Uprighting()
		a.Shape = a.Shape.Upright()
		return permute(back, &c.apply(op, &a)[0])
	case canTurn:
		to, _ := in[0].of.Uprighting()
		for i, v := range in {
			in[i] = &permute(to, v)[0]
		}
		return permute(back, &c.apply(op, &upright, in...)[0])
	case (op == ir.Sum || op == ir.ReduceMax) && in[0].of.IsTurned() && a.Axes > 1: // the varying axis is among several, and goes first
		axis := in[0].of.VaryingAxis()
		return c.apply(op, &a, &c.apply(op, new(ir.Over(axis, axis+1)), in[0])[0])
	case op == ir.MatMul && in[0].of.Varies() && in[1].of.VaryingAxis() == columnsOfRight(&a, in[1]): // scores keep the count of their rows
		return c.apply(op, &a, in[0], c.Pin(op.String(), in[1]))
	case op == ir.MatMul && in[0].of.Rank() == in[1].of.Rank() && !in[0].of.Varies() && in[1].of.VaryingAxis() == columnsOfRight(&a, in[1]):
		swap, rows := ir.Exchanging(in[1].of.Rank()-2, in[1].of.Rank()-1, in[1].of.Rank()), in[1]
		if !a.Has(ir.TransposeRight) {
			rows = &permute(swap, rows)[0]
		}
		a.Flags |= ir.TransposeRight
		return permute(swap, &c.apply(op, &a, rows, in[0])[0])
	}
	c.notePin(op.String(), in)
	for i, v := range in {
		in[i] = c.pin(v)
	}
	a.Shape = a.Shape.Fixed()
	return c.apply(op, &a, in...)
}

// columnsOfRight is the axis of a product's second matrix that has the columns.
func columnsOfRight(a *ir.Attrs, right *Value) int {
	if a.Has(ir.TransposeRight) {
		return right.of.Rank() - 2
	}
	return right.of.Rank() - 1
}

// pin returns a value as one of a fixed size. The trace then has that size, and so serves no other.
func (c *Context) pin(v *Value) *Value {
	axis := v.of.VaryingAxis()
	if axis < 0 {
		return v
	}
	return &c.apply(ir.Slice, &ir.Attrs{Flags: ir.FixesSize, Axis: axis, End: v.of.Dim(axis)}, v)[0]
}

// Pin is pin for a use that is no op.
func (c *Context) Pin(op string, v *Value) *Value {
	if !v.of.Varies() {
		return v
	}
	c.notePin(op, []*Value{v})
	return c.pin(v)
}

// notePin keeps the first op of a call that pins a size. The later ones mostly follow from it.
func (c *Context) notePin(op string, in []*Value) {
	if t := c.trace; c.Recording() && t.pinned == "" {
		t.pinned = fmt.Sprintf("%s at %s has no rule for the size that varies in %v, so each count compiles", op, c.Here(in), typesOf(in))
	}
}

// reportPin tells of a pin in a trace that has been compiled. Once it has cost a second compile, the user should know.
func (f *Compiled) reportPin(t *trace) {
	if t.pinned == "" {
		return
	}
	if log := f.session.options.Log; log != nil {
		log("pinned size: " + t.pinned)
	}
	f.pinnedTraces++
	if f.pinnedTraces == 2 {
		f.session.Notify(t.pinned)
	}
}
