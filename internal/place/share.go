package place

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Share deals out the first axis of some tensors, so that each rank of a mesh can run code of its own on its rows. To that code they
// are plain tensors, and each row counts on one rank alone.
type Share struct {
	rows ir.Shape // of that axis
	// given is the rows that a rank gets, and counted those that count. Where rows are too few to cut, all ranks get them, and only
	// the first one's count.
	given, counted *Layout
}

// ShareOf takes tensors with as many rows. It keeps the first one's layout, if every dimension cuts its rows.
func (m *Mesh) ShareOf(values ...*engine.Value) *Share {
	rows, cuts := values[0].Type().Axes(0, 1), m.layoutOf(values[0]).cuts
	s := &Share{rows, m.whole, m.layout(slices.Repeat([]cut{summed}, len(cuts)), false)}
	if slices.ContainsFunc(values, func(v *engine.Value) bool { return v.Type().Axes(0, 1) != rows }) { // only some vary
		return s
	}
	l, err := m.layout(cuts, false), error(nil)
	if slices.ContainsFunc(cuts, func(k cut) bool { return !k.isAlong(0) }) {
		l, err = m.LayoutFor(&rows, make([]Wish, len(cuts)), false)
	}
	if err == nil {
		s.given, s.counted = l, l
	}
	return s
}

// Own returns this rank's rows of a tensor. The ranks' gradients of those make up the tensor's.
func (s *Share) Own(in *engine.Context, v *engine.Value) *engine.Value {
	mesh, session, shape := s.given.mesh, in.Session(), v.Type().Shape
	return in.Custom([]*engine.Value{v}, func() (out, saved []*engine.Value) {
		c := mesh.on(in)
		c.see(v)
		return []*engine.Value{value(c.partIn(v, s.given))}, nil
	}, func(_, grads []*engine.Value) []*engine.Value {
		return []*engine.Value{mesh.on(session.Context()).join(grads[0], &ir.Type{DType: grads[0].Type().DType, Shape: shape}, s.counted)}
	})[0]
}

// Join is the inverse of Own, for a matrix.
func (s *Share) Join(in *engine.Context, own *engine.Value) *engine.Value {
	mesh, session := s.given.mesh, in.Session()
	of := &ir.Type{DType: own.Type().DType, Shape: ir.Dims(s.rows.Dim(0), own.Type().Dim(1))}
	if s.rows.VaryingAxis() == 0 {
		of.Shape = of.VaryingAs(0, &s.rows)
	}
	return in.Custom([]*engine.Value{own}, func() (out, saved []*engine.Value) {
		c := mesh.on(in)
		return []*engine.Value{c.join(c.move(own, &of.Shape, s.given.cuts, s.counted.cuts), of, s.counted)}, nil
	}, func(_, grads []*engine.Value) []*engine.Value {
		c := mesh.on(session.Context())
		c.compareSeen()
		return []*engine.Value{value(c.Cast(c.partIn(c.varyingAs(grads[0], &of.Shape), s.counted), grads[0].Type().DType))}
	})[0]
}
