// Package place runs one program on the ranks of a mesh, each with a part of its tensors. A few tensors are marked as cut.
// While the engine records, each op on them picks a way to run from its Dims (choose.go), its operands are moved to suit
// that (move.go), and it runs on the parts (apply.go). Its gradient rule then runs on the same parts. The engine calls in
// through the interfaces of its parts.go, and functions fail as package fault says.
//
// Every choice follows from whole types and layouts alone, so all ranks make the same. No part is padded or empty.
package place

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Mesh is ranks that compute together, along dimensions of several ranks each.
type Mesh struct {
	groups []*shard.Group
	size   int
	whole  *Layout

	hasFrozen bool         // some parameter that is cut was frozen when it was placed
	compared  atomic.Int32 // see alike.go
	watches   []*Watch     // by dimension
	isDue     bool         // an op has run since the ranks last compared what those have seen

	mu      sync.Mutex
	methods map[string]*method
}

// NewMesh takes this rank's group along each dimension.
func NewMesh(s *engine.Session, groups []*shard.Group) *Mesh {
	m := &Mesh{groups: groups, size: 1, methods: map[string]*method{}}
	for _, g := range groups {
		m.size, m.watches = m.size*g.Comm.Size(), append(m.watches, NewWatch(s, g))
	}
	m.whole = m.layout(make([]cut, len(groups)), false)
	return m
}

func (m *Mesh) ranks(dim int) int { return m.groups[dim].Comm.Size() }
func (m *Mesh) rank(dim int) int  { return m.groups[dim].Comm.Rank() }

// cut is how a tensor lies along one dimension of a mesh. The zero value is whole on each rank.
type cut struct {
	kind    cutKind
	axis    int
	pattern pattern      // nil on an axis that varies; see varying.go
	by      ir.Reduction // of terms
	rounded bool         // of terms; see stores. Cuts that differ only in this are equal, since a cast leads from one to the other
}

type cutKind uint8

const (
	whole cutKind = iota
	pieces
	terms // the tensor is their sum, or only for a moment their maximum
)

var summed = cut{kind: terms}

func (k cut) equal(other cut) bool {
	return k.kind == other.kind && k.axis == other.axis && k.by == other.by && slices.Equal(k.pattern, other.pattern)
}

func (k cut) isAlong(axis int) bool { return k.kind == pieces && k.axis == axis }

// Layout is how a tensor lies on a mesh. A rank holds the elements that every dimension gives it, in their order, so
// dimensions that cut one axis need no order. It never changes.
type Layout struct {
	mesh *Mesh
	cuts []cut
	// firm says that the tensor follows from parameters alone. The user has chosen their layout, so others give way to it.
	firm bool
	key  string
}

func (m *Mesh) layout(cuts []cut, firm bool) *Layout {
	return &Layout{m, cuts, firm, fmt.Sprint(cuts, firm)}
}

func (l *Layout) has(kind cutKind) bool {
	return slices.ContainsFunc(l.cuts, func(k cut) bool { return k.kind == kind })
}

// HasTerms reports whether ranks have yet to add a tensor up.
func HasTerms(v *engine.Value) bool {
	l, isPlaced := v.Layout().(*Layout)
	return isPlaced && l.has(terms)
}

func (l *Layout) isWhole() bool { return !l.has(pieces) && !l.has(terms) }

// with returns the layout with another cut along one dimension.
func (l *Layout) with(dim int, k cut) *Layout {
	cuts := slices.Clone(l.cuts)
	cuts[dim] = k
	return l.mesh.layout(cuts, l.firm)
}

// Axes has, for each dimension of the mesh, the axis that it cuts, or else Whole or Terms.
func (l *Layout) Axes() []int {
	axes := make([]int, len(l.cuts))
	for dim, k := range l.cuts {
		axes[dim] = [...]int{whole: Whole, pieces: k.axis, terms: Terms}[k.kind]
	}
	return axes
}

// What a dimension does if it cuts no axis.
const (
	Whole = -1
	Terms = -2
)

// describe is for errors about ranks that disagree.
func describe(cuts []cut) string {
	words := make([]string, len(cuts))
	for dim, k := range cuts {
		words[dim] = [...]string{whole: "replicated", pieces: fmt.Sprintf("sharded(%d)", k.axis), terms: "partial"}[k.kind]
	}
	return strings.Join(words, ",")
}

// sieves are the patterns of a fixed axis, apart from that of one dimension.
func (m *Mesh) sieves(cuts []cut, axis, except int) (list []sieve) {
	for dim, k := range cuts {
		if k.isAlong(axis) && dim != except {
			list = append(list, sieve{k.pattern, m.rank(dim), m.ranks(dim)})
		}
	}
	return list
}

// fits reports whether every rank would have a part of a tensor.
func (m *Mesh) fits(cuts []cut, shape *ir.Shape) bool {
	for _, k := range cuts {
		switch {
		case k.kind != pieces:
		case k.axis == shape.VaryingAxis():
			if !m.canCutRows(shape) {
				return false
			}
		case k.pattern == nil || shape.Dim(k.axis)%k.pattern.period() != 0:
			return false
		default:
			if least, _ := extremes(shape.Dim(k.axis), m.sieves(cuts, k.axis, -1)); least == 0 {
				return false
			}
		}
	}
	return true
}

// own lists this rank's indices along an axis of a tensor.
func (m *Mesh) own(cuts []cut, shape *ir.Shape, axis int) box.Ranges {
	if axis == shape.VaryingAxis() {
		return m.rowsOf(cuts, shape).own()
	}
	cells, _, own := overlay(shape.Dim(axis), m.sieves(cuts, axis, -1))
	return cells.of(own)
}

// localShape is that of this rank's part of a tensor.
func (m *Mesh) localShape(cuts []cut, shape *ir.Shape) ir.Shape {
	local := *shape
	for _, k := range cuts {
		switch {
		case k.kind != pieces:
		case k.axis == shape.VaryingAxis():
			vector := m.rowsOf(cuts, shape).vector()
			local = local.With(k.axis, vector.Dim(0))
			local = local.VaryingAs(k.axis, &vector)
		default:
			local = local.With(k.axis, m.own(cuts, shape, k.axis).Len())
		}
	}
	return local
}

// context is the engine's, with the ops of a mesh. They tape nothing.
type context struct {
	*engine.Context
	*Mesh
	flags ir.Flags // of its moves
}

func (m *Mesh) on(c *engine.Context) context { return context{Context: c, Mesh: m} }

func value(v ir.Val) *engine.Value { return v.(*engine.Value) }

// layoutOf is how a value lies on the mesh. To it, that of another mesh is whole.
func (m *Mesh) layoutOf(v *engine.Value) *Layout {
	if l, _ := v.Layout().(*Layout); l != nil && l.mesh == m {
		return l
	}
	return m.whole
}

// stores is the dtype of a rank's part of a tensor. Terms are not rounded to a narrow float before their sum is, which would
// make results depend on the layout, unless they come from a product in FP8 that promises no better.
func (l *Layout) stores(dtype ir.DType) ir.DType {
	if ir.IsNarrow(dtype) && slices.ContainsFunc(l.cuts, func(k cut) bool { return k.kind == terms && !k.rounded }) {
		return ir.Float32
	}
	return dtype
}

// join takes data as this rank's part of a tensor.
func (c context) join(local ir.Val, of *ir.Type, l *Layout) *engine.Value {
	if !of.Varies() { // as the gradient of a tensor that has met one that varies
		local = c.Pin("a gradient", value(local))
	}
	local = c.Cast(local, l.stores(of.DType))
	if l.isWhole() {
		return c.Join(value(local), of.Shape, nil)
	}
	return c.JoinWide(value(local), of, l)
}

// Whole implements engine.Layout.
func (l *Layout) Whole(c *engine.Context, v *engine.Value) *engine.Value {
	l.mesh.on(c).compareSeen()
	return value(l.mesh.on(c).partIn(v, l.mesh.whole))
}
