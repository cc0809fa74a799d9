package ir

import (
	"errors"
	"math"
	"slices"
)

// One axis of a shape may vary: its length is a multiple of a count that changes from call to call, up to a bound.
//
// The engine's shapes hold true lengths, so that whatever reads one is right. A graph's shapes hold the bounds, and number
// the counts, so that one plan serves every call. If only 1s come before the axis, the live elements are the first of the
// memory at the bound. That holds for every computed value. A view may have the axis anywhere, and is then turned.

// Count is a number of rows in one call. It is at least 2, since an axis of 1 broadcasts, and no op could tell it from others.
type Count struct {
	ID       uint16 // tells apart counts that happen to be equal. It may wrap, since those may as well be taken for one
	N, Bound int
}

// variation is zero in a fixed shape. Like Attrs, it has no padding.
type variation struct {
	axis    uint8
	inGraph bool
	count   uint16 // its ID, or in a graph its number
	bound   int32
	// The live length is per times the count, less skip, within zero and the shape's own. Only a chunk of rows skips any.
	per, skip int32
}

// Varies reports whether the length of an axis varies.
func (s *Shape) Varies() bool { return s.varies.per != 0 }

// VaryingAxis is the axis that varies, or -1.
func (s *Shape) VaryingAxis() int {
	if !s.Varies() {
		return -1
	}
	return int(s.varies.axis)
}

// IsTurned reports whether an axis varies that has more than 1s before it.
func (s *Shape) IsTurned() bool { return s.Varies() && s.Span(0, s.VaryingAxis()) > 1 }

// Fixed is the shape with the lengths that it holds now, for good.
func (s *Shape) Fixed() Shape { return Shape{rank: s.rank, dims: s.dims} }

// Fixed is the type with the lengths that it holds now, for good.
func (t *Type) Fixed() Type { return Type{t.DType, t.Shape.Fixed()} }

// SameSize reports whether two shapes hold the same lengths, whichever vary.
func (s *Shape) SameSize(other *Shape) bool { return slices.Equal(s.Slice(), other.Slice()) }

// Vector is the true shape of one element for each row.
func (c Count) Vector() Shape {
	return Shape{rank: 1, dims: [MaxRank]int{c.N}, varies: variation{count: c.ID, bound: int32(c.Bound), per: 1}}
}

// Count is that of a true shape that varies.
func (s *Shape) Count() Count {
	return Count{s.varies.count, s.dims[s.varies.axis] / int(s.varies.per), int(s.varies.bound)}
}

// AtBound is a true shape at its largest, in which nothing varies.
func (s *Shape) AtBound() Shape {
	if !s.Varies() {
		return *s
	}
	return s.With(s.VaryingAxis(), int(s.varies.bound)*int(s.varies.per))
}

// Room is the bytes of a dense tensor of a true type at its largest.
func (t *Type) Room() int64 {
	if !t.Varies() {
		return t.Bytes()
	}
	return t.Bytes() / int64(t.Count().N) * int64(t.varies.bound)
}

// AppendDeadRows pads the data of a type up to its bound. They read as NaN, so that a kernel cannot use them unnoticed.
func AppendDeadRows(data []byte, of *Type) []byte {
	dead := int(of.Room() - of.Bytes())
	data = slices.Grow(data, dead)[:len(data)+dead]
	rest := data[len(data)-dead:]
	for done := copy(rest, "\xff"); done < dead; {
		done += copy(rest[done:], rest[:done])
	}
	return data
}

// Counts has the counts of a call, by their numbers in its graphs.
type Counts []Count

// TrueType is a type of a graph as a call with these counts has it.
func (counts Counts) TrueType(t *Type) *Type {
	if !t.Varies() {
		return t
	}
	return &Type{DType: t.DType, Shape: counts.True(&t.Shape)}
}

// TrueAttrs is TrueType for attributes.
func (counts Counts) TrueAttrs(a *Attrs) *Attrs {
	if !a.Shape.Varies() {
		return a
	}
	live := *a
	live.Shape = counts.True(&a.Shape)
	return &live
}

// InGraph turns a true shape into a graph's. It numbers a count that is new.
func (counts *Counts) InGraph(s *Shape) Shape {
	if !s.Varies() {
		return *s
	}
	number := slices.Index(*counts, s.Count())
	if number < 0 {
		number, *counts = len(*counts), append(*counts, s.Count())
	}
	bounded := s.AtBound()
	bounded.varies = s.varies
	bounded.varies.inGraph, bounded.varies.count = true, uint16(number)
	return bounded
}

// MaxCounts is how many counts one call can number.
const MaxCounts = math.MaxUint16 + 1

// True undoes InGraph.
func (counts Counts) True(s *Shape) Shape {
	live := *s
	if v := &live.varies; s.Varies() {
		count := counts[v.count]
		live.dims[v.axis], v.inGraph, v.count = count.N*int(v.per), false, count.ID
	}
	return live
}

// Length says how a size in a graph follows from a count: Per times that, less Skip, within zero and Most, and then in groups.
// The zero value stands for a size that is fixed.
type Length struct{ Count, Per, Skip, Most, Group int }

// Length is that of the varying axis of a graph's shape.
func (s *Shape) Length() Length {
	if !s.Varies() {
		return Length{}
	}
	v := s.varies
	return Length{int(v.count), int(v.per), int(v.skip), s.dims[v.axis], 1}
}

// At is the live size in a call.
func (l Length) At(counts Counts) int {
	return (min(max(counts[l.Count].N*l.Per-l.Skip, 0), l.Most) + l.Group - 1) / l.Group
}

// Times is a multiple of a length that has no groups.
func (l Length) Times(n int) Length {
	return Length{l.Count, l.Per * n, l.Skip * n, l.Most * n, l.Group}
}

// Coarsest is the least length of which l is always a multiple. Two shapes that differ by a reshape have the same.
func (l Length) Coarsest() Length {
	n := max(gcd(gcd(l.Per, l.Skip), l.Most), 1)
	return Length{l.Count, l.Per / n, l.Skip / n, l.Most / n, l.Group}
}

// VaryingAs has an axis of s, which is as long as the varying axis of another shape, vary as that does.
func (s *Shape) VaryingAs(axis int, other *Shape) Shape {
	varying := s.Fixed()
	if other.Varies() {
		varying.varies = other.varies
		varying.varies.axis = uint8(axis)
	}
	return varying
}

// Axes is the shape of the axes from..to-1.
func (s *Shape) Axes(from, to int) Shape {
	part := Dims(s.dims[from:to]...)
	if axis := s.VaryingAxis(); from <= axis && axis < to {
		return part.VaryingAs(axis-from, s)
	}
	return part
}

// Rearranged is what a reshape of s to some lengths gives. Its varying axis is found by position: it is the first that is
// longer than 1. The result is fixed if that axis is no multiple of the count.
func (s *Shape) Rearranged(to Shape) Shape {
	if s.SameSize(&to) {
		return *s
	}
	to.varies = variation{}
	if !s.Varies() || s.IsTurned() {
		return to
	}
	axis := slices.IndexFunc(to.Slice(), func(n int) bool { return n > 1 })
	unit := Length{Per: int(s.varies.per), Skip: int(s.varies.skip), Most: s.dims[s.varies.axis]}.Coarsest()
	if axis < 0 || to.dims[axis]%unit.Most != 0 {
		return to
	}
	if l := unit.Times(to.dims[axis] / unit.Most); max(l.Per, l.Skip) <= math.MaxInt32 {
		to = to.VaryingAs(axis, s)
		to.varies.per, to.varies.skip = int32(l.Per), int32(l.Skip)
	}
	return to
}

// Stretched is what a broadcast of s to a shape gives. That varies where s does, unless it has a varying axis of its own.
func (s *Shape) Stretched(to Shape) Shape {
	if axis := s.VaryingAxis() + to.rank - s.rank; s.Varies() && !to.Varies() && to.rank >= s.rank && to.dims[axis] == s.dims[s.varies.axis] {
		return to.VaryingAs(axis, s)
	}
	return to
}

// Piece is a graph's shape with start..end-1 of an axis. A piece of the varying axis varies too, and may be empty.
func (s *Shape) Piece(axis, start, end int) Shape {
	piece := s.With(axis, end-start)
	if axis == s.VaryingAxis() {
		piece.varies = s.varies
		piece.varies.skip += int32(start)
	}
	return piece
}

// Uprighting returns the permutation that brings the varying axis to the front, and its inverse.
func (s *Shape) Uprighting() (to, back Order) {
	varying := s.VaryingAxis()
	for axis := range s.rank {
		from := axis
		if axis <= varying {
			from = (axis + varying) % (varying + 1)
		}
		to[axis], back[from] = uint8(from), uint8(axis)
	}
	return to, back
}

// Upright is a varying shape with that axis in front.
func (s *Shape) Upright() Shape {
	order, _ := s.Uprighting()
	upright := *s
	for axis, from := range order[:s.rank] {
		upright.dims[axis] = s.dims[from]
	}
	return upright.VaryingAs(0, s)
}

// UprightAttrs returns the attributes with which an op does its work on operands whose varying axis is brought to the front, and the
// order that turns its result back. It reports false if there are none, or they are no help.
func UprightAttrs(op Op, a Attrs, in []*Type) (upright Attrs, back Order, ok bool) {
	if len(in) == 0 || in[0].VaryingAxis() <= 0 {
		return a, back, false
	}
	first := &in[0].Shape
	varying := first.VaryingAxis()
	_, back = first.Uprighting()
	switch {
	case op.IsElementwise():
		ok = first.IsTurned() && !slices.ContainsFunc(in, func(t *Type) bool { return t.Shape != *first })
	case op == Concat:
		ok = a.Axis != varying && !slices.ContainsFunc(in, func(t *Type) bool { return t.VaryingAxis() != varying })
		a.Axis = int(back[a.Axis])
	case op == Sum || op == ReduceMax: // the axes must still be neighbours
		from, to := a.Reduced()
		if ok = to-from == 1 || varying < from || varying >= to; ok {
			a.Axis = int(back[from])
		}
		ok = ok || from == 0
	case op == Reshape && first.IsTurned(): // it must keep the axis
		for axis, n := range a.Shape.Slice() {
			if n == first.dims[varying] && a.Shape.Span(0, axis) == first.Span(0, varying) {
				turned := a.Shape.VaryingAs(axis, first)
				_, back = turned.Uprighting()
				a.Shape = turned.Upright()
				return a, back, true
			}
		}
	}
	return a, back, ok
}

// ErrNoRule is Infer's answer for operands that would suit an op if their sizes were fixed.
var ErrNoRule = errors.New("the op has no rule for a size that varies there")

// inferVarying is Infer where a size varies. Which ops can take that follows from their Dims.
func inferVarying(op Op, a *Attrs, in []*Type) ([]Type, error) {
	fixedAttrs, fixed := *a, make([]*Type, len(in))
	fixedAttrs.Shape = a.Shape.Fixed()
	for i, t := range in {
		fixed[i] = new(t.Fixed())
	}
	out, err := Infer(op, &fixedAttrs, fixed)
	if err != nil {
		return nil, err
	}
	hasRule := true
	switch {
	case op == Slice && a.Has(FixesSize):
	case op == Slice && a.Has(Piecewise):
		out[0].Shape = in[0].Piece(a.Axis, a.Start, a.End)
	case op == Concat && a.Has(Piecewise):
		out[0].Shape = in[0].Piece(a.Axis, 0, out[0].dims[a.Axis])
	case op == Reshape:
		out[0].Shape = in[0].Rearranged(a.Shape)
		hasRule = out[0].Varies()
	case op == AllToAllRows:
		out[0].Shape, hasRule = a.Shape, in[0].VaryingAxis() <= 0 && a.Shape.VaryingAxis() <= 0
	case op.IsSource() || op == HostCall:
		for i := range out {
			out[i].Shape = a.Shape
		}
	default:
		hasRule = !op.IsCollective() && op != SumSquares && followFactors(op, a, in, out, Dimensions(op, &fixedAttrs, fixed, pointersTo(out)))
	}
	if !hasRule || len(out) > 0 && op.Def().Attrs&AttrShape != 0 && out[0].Shape != a.Shape || !kernelsCanVary(op, a, in, out) {
		return nil, ErrNoRule
	}
	return out, nil
}

func pointersTo(types []Type) (pointers []*Type) {
	for i := range types {
		pointers = append(pointers, &types[i])
	}
	return pointers
}

// followFactors has the results' axes vary with the operands'. It reports whether every varying axis is in a factor that may
// vary, and in which all do alike.
func followFactors(op Op, a *Attrs, in []*Type, out []Type, rule DimRule) bool {
	followed := make([]bool, len(in))
	for _, f := range rule {
		var lead *Shape
		if axis, has := f.Out[0]; has && axis == a.Shape.VaryingAxis() {
			lead = &a.Shape
		}
		for i, axis := range f.In {
			if axis == in[i].VaryingAxis() {
				lead = &in[i].Shape
			}
		}
		if lead == nil {
			continue
		}
		if f.Cut == Coupled && !op.Def().CoupledMayVary {
			return false
		}
		for i, axis := range f.In {
			if axis != in[i].VaryingAxis() || !variesAlike(&in[i].Shape, lead) {
				return false
			}
			followed[i] = true
		}
		for i, axis := range f.Out {
			if out[i].Varies() {
				return false
			}
			out[i].Shape = out[i].VaryingAs(axis, lead)
		}
	}
	for i, t := range in {
		if t.Varies() && !followed[i] {
			return false
		}
	}
	return true
}

func variesAlike(x, y *Shape) bool {
	return x.Length() == y.Length() && x.varies.bound == y.varies.bound
}

// kernelsCanVary holds an op to the sizes that vary in a plan's kernels; see plan.Extent.
func kernelsCanVary(op Op, a *Attrs, in []*Type, out []Type) bool {
	if op.IsView() || op == Input {
		return true
	}
	for i, t := range in {
		if t.IsTurned() && op != MatMul && (op != Gather || i > 0) {
			return false
		}
	}
	if slices.ContainsFunc(pointersTo(out), (*Type).IsTurned) {
		return false
	}
	switch op {
	case MatMul:
		return out[0].VaryingAxis() != out[0].rank-1
	case FP8MatMul, ScaledMatMul:
		return in[0].VaryingAxis() == 0 && in[1].Varies() == a.Has(TransposeLeft)
	case GroupedMatMul, GroupedOuter, FP8Grouped, ScaledGrouped:
		return onlyRowsVary(in)
	case Conv, ConvTransposed, ConvWeightGrad:
		return in[0].VaryingAxis() == 0 && in[1].Varies() == (op == ConvWeightGrad)
	case ScatterAdd, ScatterSet, ScatterMax:
		return out[0].VaryingAxis() <= a.Axis
	case CausalConv, CausalConvGrad, DeltaRule, DeltaRuleGrad:
		return in[0].VaryingAxis() == 0 || in[0].VaryingAxis() == 1
	case Attention, AttentionGrad:
		q, k := &in[0].Shape, &in[1].Shape
		return q.VaryingAxis() == 0 || q.VaryingAxis() == 1 && k.VaryingAxis() == 1 && a.Has(WithExamples) && variesAlike(q, k)
	}
	return true
}
