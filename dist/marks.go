package dist

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/nn"
)

// Marks says how some parameters are cut, with a placement for each dimension of a mesh.
type Marks map[*sherd.Param][]Placement

// Segment is a stretch of an axis, made of blocks that stay on one rank each, such as the rows of a head.
type Segment struct{ Length, Block int }

// Segmented is [Sharded] for [Mesh.Place] and [Mesh.Lay], but gives each rank a part of each segment of the axis. It suits a
// weight that holds several layers, such as queries, keys and values.
func Segmented(axis int, segments ...Segment) Placement {
	list := []place.Segment{}
	for _, s := range segments {
		list = append(list, place.Segment(s))
	}
	return Placement{kind: sharded, axis: axis, segments: &list}
}

// Place puts a module's parameters on the mesh. A rank keeps its part of those that are marked, and all of the others. From
// then on the mesh's ranks compute one result together: they run the same code on the same data, every tensor shows its
// whole shape, and ops move the parts as they need to. Parts need not be equal.
//
// Every rank of the mesh calls it, before [Shard] or [Replicate] and before the first step.
func (m *Mesh) Place(module any, marks Marks) error {
	const op = "place"
	return sherd.Try(func() {
		s := bridge.Session(m.of.session)
		c, params := s.Context(), nn.NamedParams(module)
		if v := reflect.ValueOf(module); v.Kind() != reflect.Pointer || v.IsNil() || c.InCompiledCall() {
			fault.Fail(op, "a module is given by a pointer, and outside any compiled call; this is a %T", module)
		}
		marks = marks.asStored()
		var free []*engine.Param
		layouts, description, marked := map[*engine.Param]*place.Layout{}, fmt.Sprintf("seed %d\n", s.Random().State().Seed), 0
		for _, named := range params {
			p, placements := bridge.Param(named.Value), make([]Placement, len(m.dims))
			if given, ok := marks[named.Value]; ok {
				placements, marked = given, marked+1
			}
			if m.takesTokens(op, p) {
				continue
			}
			layouts[p], free = m.layoutOfParam(c, p, placements), append(free, p)
			description += fmt.Sprintf("%s, %v\n", p.Describe(false), placements)
		}
		if marked < len(marks) {
			fault.Fail(op, "%d of the marked parameters are not in the module", len(marks)-marked)
		}
		for _, g := range m.groups {
			g.agree(op, description+"no further parameter")
			if !s.IsFake() {
				startAlike(op, c, shard.Distribution{Replicate: several(g)}, free, nn.NamedStates(module))
			}
		}
		for _, p := range free {
			if layouts[p] != nil {
				place.Place(c, p, layouts[p])
			}
		}
	})
}

// layoutOfParam is nil on a mesh of one rank.
func (m *Mesh) layoutOfParam(c *engine.Context, p *engine.Param, placements []Placement) *place.Layout {
	const op = "place"
	switch {
	case p.Session() != c.Session():
		fault.Fail(op, "%s and the mesh belong to different sessions", p.Name())
	case p.Mark() != nil || shard.HoldingOf(p) != nil || shard.UnitOf(p) != nil || c.HasGrad(p):
		fault.Fail(op, "%s is already placed, in a pipeline or a unit, or has a gradient; call Place once, before NewPipeline, Shard "+
			"and Replicate", p.Name())
	case p.Split != nil && slices.ContainsFunc(placements, func(each Placement) bool { return each.kind == sharded && each.axis == 0 }):
		fault.Fail(op, "the experts of %s are split, so its first axis cannot be cut again", p.Name())
	}
	l, err := m.layoutFor(op, p.Var().Type(), placements, true)
	if errors.Is(err, place.ErrTooShort) {
		fault.Fail(op, "%s %s cannot be %v on the mesh %v: %w; %s", p.Name(), p.Var().Type().Shape, placements, m.dims, err, mostRanks(p, placements))
	} else if err != nil {
		fault.Fail(op, "%s: %w", p.Name(), err)
	}
	return l
}

// mostRanks names the sizes that work.
func mostRanks(p *engine.Param, placements []Placement) string {
	var limits []string
	for _, each := range placements {
		if each.kind != sharded {
			continue
		}
		most := p.Var().Type().Dim(each.axis)
		if each.segments != nil {
			most = 0
			for _, s := range *each.segments {
				most += s.Length / s.Block
			}
		}
		limits = append(limits, fmt.Sprintf("1 to %d ranks can share axis %d", most, each.axis))
	}
	return strings.Join(slices.Compact(limits), ", and ")
}

// layoutFor returns nil on a mesh of one rank.
func (m *Mesh) layoutFor(op string, of *ir.Type, placements []Placement, firm bool) (*place.Layout, error) {
	var wishes []place.Wish
	for i, p := range m.checkPlacements(op, of.DType, of.Rank(), placements) {
		w := place.Wish{Axis: place.Whole}
		switch p.kind {
		case partial:
			return nil, errors.New("a mark is Replicated, Sharded or Segmented; only ops make partial tensors")
		case sharded:
			w.Axis = p.axis
		}
		if p.segments != nil {
			w.Segments = *p.segments
		}
		if m.dims[i].Size > 1 {
			wishes = append(wishes, w)
		}
	}
	if wishes == nil {
		return nil, nil
	}
	return m.core(op).LayoutFor(&of.Shape, wishes, firm)
}

// core is the mesh as ops know it. From its first use on, the mesh's ranks draw the same random numbers.
func (m *Mesh) core(op string) *place.Mesh {
	var names []string
	var groups []*shard.Group
	for i, dim := range m.dims {
		if dim.Size > 1 {
			names, groups = append(names, dim.Name), append(groups, m.groups[i].core)
		}
	}
	key := fmt.Sprintf("%q", names)
	if m.cores[key] != nil {
		return m.cores[key]
	}
	random, members := bridge.Session(m.of.session).Random(), m.ranksAlong(names...)
	number, meshes, stride := 0, 1, m.of.Size()
	for _, dim := range m.all {
		stride /= dim.Size
		if !slices.Contains(names, dim.Name) {
			number, meshes = number*dim.Size+m.of.Rank()/stride%dim.Size, meshes*dim.Size
		}
	}
	if _, ranks := random.Rank(); ranks > m.of.Size() { // other groups may have meshes of other sizes
		number, meshes = m.of.ranks[members[0]], ranks
	}
	if !random.ShareRows(number, meshes) {
		fault.Fail(op, "the session already computes on a mesh of other ranks than %v; use one mesh with all the dimensions", m.dims)
	}
	m.cores[key] = place.NewMesh(bridge.Session(m.of.session), groups)
	return m.cores[key]
}

// Lay returns the same tensor, with the same gradient, cut as the placements say. Ops carry that on, as they do the cuts
// of [Mesh.Place]. So laying a batch out along its positions has each rank keep a part of every activation.
//
// A tensor that is whole takes no communication. One that is too short to give each rank a part stays whole.
func (m *Mesh) Lay(t *sherd.Tensor, placements ...Placement) *sherd.Tensor {
	const op = "lay"
	m.checkTensor(op, t)
	v := bridge.Value(t)
	c := engine.For(op, v)
	c.Use(op, v)
	l, err := m.layoutFor(op, v.Type(), placements, false)
	if errors.Is(err, place.ErrTooShort) {
		l, err = m.layoutFor(op, v.Type(), make([]Placement, len(m.dims)), false)
	}
	if err != nil {
		c.FailOn(op, []*engine.Value{v}, "%w", err)
	}
	own := t.Reshape(t.Shape()...) // with hooks of its own
	if l == nil || bridge.Value(own).IsStandIn() {
		return own
	}
	return bridge.Tensor(l.Lay(c, bridge.Value(own)))
}

// PlacementsOf tells how a tensor lies along each dimension of the mesh. That changes no value, so it serves to see what the
// ops have made of some marks.
func (m *Mesh) PlacementsOf(t *sherd.Tensor) []Placement {
	const op = "placements"
	m.checkTensor(op, t)
	placements := make([]Placement, len(m.dims))
	if bridge.Value(t).Layout() == nil {
		return placements
	}
	axes := m.core(op).LayoutOf(bridge.Value(t)).Axes()
	for i, dim := range m.dims {
		if dim.Size == 1 {
			continue
		}
		if axes[0] == place.Terms {
			placements[i] = Partial(Sum)
		} else if axes[0] != place.Whole {
			placements[i] = Sharded(axes[0])
		}
		axes = axes[1:]
	}
	return placements
}

// spanMeshes finds the dimensions of each parameter's mesh whose ranks lie in its unit's groups, which may be nil.
func spanMeshes(op string, params []*engine.Param, groups ...*Group) {
	for _, p := range params {
		mark := place.MarkOf(p)
		if mark == nil {
			continue
		}
		for dim, core := range mark.Groups() {
			along := core.Owner.(*Group)
			for _, g := range groups {
				switch {
				case g == nil || sharedRanks(g, along) == 1:
				case mark.Cuts(dim):
					fault.Fail(op, "%s is cut over the ranks %v, so its unit's group %v may have only one of them", p.Name(), along.ranks, g.ranks)
				case sharedRanks(g, along) < along.Size():
					fault.Fail(op, "the ranks %v compute together, so the group %v must have one of them, or all", along.ranks, g.ranks)
				default:
					mark.Span(dim)
				}
			}
		}
	}
}
