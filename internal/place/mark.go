package place

import (
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Wish is how the user wants a tensor to lie along one dimension of a mesh.
type Wish struct {
	Axis     int       // or Whole
	Segments []Segment // if not nil, they make up the axis
}

// ErrTooShort is the answer to wishes that would leave a rank with no part.
var ErrTooShort = errors.New("some rank would have no part of it")

// LayoutFor takes a wish for each dimension. A later one cuts the parts of an earlier one.
func (m *Mesh) LayoutFor(shape *ir.Shape, wishes []Wish, firm bool) (*Layout, error) {
	cuts := make([]cut, len(wishes))
	for dim, w := range wishes {
		length := 0
		for _, s := range w.Segments {
			if s.Block < 1 || s.Length < 1 || s.Length%s.Block != 0 || s.Length > ir.MaxElements {
				return nil, fmt.Errorf("a segment of %d is not made of blocks of %d", s.Length, s.Block)
			}
			length += s.Length
		}
		switch {
		case w.Axis == Whole:
		case w.Axis == shape.VaryingAxis() && w.Segments == nil:
			cuts[dim] = piecesOf(w.Axis, nil)
		case w.Axis == shape.VaryingAxis():
			return nil, errors.New("an axis that varies has no segments")
		case w.Segments == nil:
			cuts[dim] = piecesOf(w.Axis, evenly(shape.Dim(w.Axis), m.ranks(dim), m.sieves(cuts, w.Axis, dim)))
		case length != shape.Dim(w.Axis):
			return nil, fmt.Errorf("the segments add up to %d, but axis %d has %d", length, w.Axis, shape.Dim(w.Axis))
		default:
			cuts[dim] = piecesOf(w.Axis, segmented(w.Segments, m.ranks(dim)))
		}
	}
	if !m.fits(cuts, shape) {
		return nil, ErrTooShort
	}
	return m.layout(cuts, firm), nil
}

// Lay returns the same tensor, with the same gradient, in a layout.
func (l *Layout) Lay(in *engine.Context, v *engine.Value) *engine.Value {
	c := l.mesh.on(in)
	c.compare(v)
	return c.Relink(v, c.Untaped(func() *engine.Value { return c.join(c.partIn(v, l), v.Type(), l) }))
}

// LayoutOf is how a value lies on the mesh.
func (m *Mesh) LayoutOf(v *engine.Value) *Layout { return m.layoutOf(v) }

// Mark is a parameter on a mesh, and its engine.Mark. A unit may then shard or replicate each rank's piece.
type Mark struct {
	param  *engine.Param
	layout *Layout
	shape  ir.Shape
	// spanned has the dimensions whose ranks all lie in the parameter's unit, which so adds up their terms of the gradient.
	spanned []bool
}

// MarkOf is nil for a parameter on no mesh.
func MarkOf(p *engine.Param) *Mark {
	m, _ := p.Mark().(*Mark)
	return m
}

// SeatOf is a number for this rank's place on a parameter's mesh, and for that mesh's shape. It is zero for a parameter on none.
func SeatOf(p *engine.Param) (seat int) {
	if mark := MarkOf(p); mark != nil {
		const mostRanks = 1 << 16
		for dim, m := 0, mark.layout.mesh; dim < len(m.groups); dim++ {
			seat = (seat*mostRanks+m.ranks(dim))*m.ranks(dim) + m.rank(dim)
		}
	}
	return seat
}

// ByColumns readies a matrix for an ir.AllToAllRows with ir.Moves, on a parameter's mesh. It returns nil if there are too few columns.
func ByColumns(c *engine.Context, p *engine.Param, v *engine.Value) *engine.Value {
	m := MarkOf(p).layout.mesh
	l, err := m.LayoutFor(&v.Type().Shape, slices.Repeat([]Wish{{Axis: 1}}, len(m.groups)), false)
	switch {
	case err != nil:
		return nil
	case m.layoutOf(v).isWhole(): // no op on it would reach the mesh
		return l.Lay(c, v)
	}
	return v
}

// Place has this rank keep only its piece of a parameter, which is in no unit and on no mesh.
func Place(in *engine.Context, p *engine.Param, l *Layout) {
	c, m := l.mesh.on(in), &Mark{p, l, p.Var().Extent().Whole, make([]bool, len(l.cuts))}
	if !l.isWhole() {
		c.hasFrozen = c.hasFrozen || p.Frozen()
		own := &box.Box{Whole: m.shape}
		for axis := range m.shape.Rank() {
			own.Axes = append(own.Axes, c.own(l.cuts, &m.shape, axis))
		}
		shape, experts := own.Shape(), p.Var().Extent().Box
		c.KeepPart(p.Var(), memory.Extent{Box: own, Whole: shape, Count: shape.Elements()}, shape, func(v *engine.Value) *engine.Value {
			return m.Piece(in, v)
		})
		if experts != nil {
			p.Var().Within(experts)
		}
	}
	p.SetMark(m)
}

// Layout implements engine.Mark.
func (m *Mark) Layout() engine.Layout {
	if m.layout.isWhole() {
		return nil
	}
	return m.layout
}

// Shape implements engine.Mark.
func (m *Mark) Shape() ir.Shape { return m.shape }

// Ranks implements engine.Mark.
func (m *Mark) Ranks() int { return m.layout.mesh.size }

// Piece implements engine.Mark.
func (m *Mark) Piece(c *engine.Context, v *engine.Value) *engine.Value {
	if !v.Type().SameSize(&m.shape) {
		c.FailOn("set", []*engine.Value{v}, "the whole variable is %s", m.shape)
	}
	return c.Untaped(func() *engine.Value { return value(m.layout.mesh.on(c).partIn(c.Pin("set", v), m.layout)) })
}

// Gradient implements engine.Mark. Ranks that hold the same piece get the same bits, even of a gradient that each has
// computed whole: the last digits depend on what else is in a rank's graph.
func (m *Mark) Gradient(in *engine.Context, sum *engine.Value) *engine.Value {
	c, to, scale := m.layout.mesh.on(in), m.layout, 1
	for dim, isSpanned := range m.spanned {
		if isSpanned {
			to, scale = to.with(dim, summed), scale*c.ranks(dim)
		}
	}
	grad := c.partIn(sum, to)
	for dim, k := range to.cuts {
		if k.kind == whole && c.layoutOf(sum).cuts[dim].kind == whole {
			ranks := c.groups[dim].Ranks(ir.Activations, "a gradient")
			grad = c.With(ir.BroadcastFrom, ir.Attrs{Ranks: ranks, Flags: ir.Moves | ir.IsRoot.If(c.rank(dim) == 0)}, grad)
		}
	}
	if scale > 1 && shard.UnitOf(m.param).Reduction == ir.RankMean {
		grad = c.Scale(grad, float64(scale))
	}
	return value(grad)
}

// Groups has this rank's group along each dimension of the mesh.
func (m *Mark) Groups() []*shard.Group { return m.layout.mesh.groups }

// Cuts reports whether a dimension cuts the parameter.
func (m *Mark) Cuts(dim int) bool { return m.layout.cuts[dim].kind == pieces }

// Span notes that the parameter's unit has all the ranks of a dimension.
func (m *Mark) Span(dim int) { m.spanned[dim] = true }

// Whole gathers the pieces of a tensor that is cut as the parameter is.
func (m *Mark) Whole(c *engine.Context, piece *engine.Value) *engine.Value {
	return c.Whole(c.Join(piece, m.shape, m.Layout()))
}

// groupsWhere lists the groups of a parameter's mesh, if it has one, along some dimensions.
func groupsWhere(p *engine.Param, holds func(m *Mark, dim int) bool) (groups []*shard.Group) {
	if m := MarkOf(p); m != nil {
		for dim, g := range m.Groups() {
			if holds(m, dim) {
				groups = append(groups, g)
			}
		}
	}
	return groups
}

// Cutting lists the groups whose ranks have different pieces of a parameter.
func Cutting(p *engine.Param) []*shard.Group { return withSplit(p, groupsWhere(p, (*Mark).Cuts)) }

// withSplit adds the group over which a parameter's experts are split, if they are.
func withSplit(p *engine.Param, groups []*shard.Group) []*shard.Group {
	if split := shard.SplitOf(p); split != nil {
		return append(groups, split.Group)
	}
	return groups
}

// Pieces counts the different pieces of a parameter.
func Pieces(p *engine.Param) int { return ranksIn(Cutting(p)) }

// Twins counts the ranks of a parameter's unit that work on the same examples as this one, itself included.
func Twins(p *engine.Param) int {
	return ranksIn(groupsWhere(p, func(m *Mark, dim int) bool { return m.spanned[dim] }))
}

func ranksIn(groups []*shard.Group) int {
	ranks := 1
	for _, g := range groups {
		ranks *= g.Comm.Size()
	}
	return ranks
}

// OverMeshes reduces a value over the ranks of the parameters' meshes and splits that their units do not have.
func OverMeshes(c *engine.Context, params []*engine.Param, x ir.Val, by ir.Reduction) ir.Val {
	var done []*shard.Group
	for _, p := range params {
		for _, g := range withSplit(p, groupsWhere(p, func(m *Mark, dim int) bool { return !m.spanned[dim] })) {
			if !slices.Contains(done, g) {
				x, done = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations), Reduction: by}, x), append(done, g)
			}
		}
	}
	return x
}
