package shard

import (
	"cmp"
	"strings"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
)

// Reshard says whether gathered parameters are freed after the forward pass, and gathered again for the backward pass.
type Reshard uint8

// The choices. The outermost unit's backward pass begins as soon as its forward pass ends, so it seldom pays there.
const (
	UnlessOutermost Reshard = iota
	Always
	Never
)

// Distribution says how a unit's parameters and gradients are spread over ranks.
type Distribution struct {
	// Shard and Replicate are the groups that share the parameters, and that hold copies. A group of one rank is nil.
	Shard, Replicate *Group
	Sharded          bool // sharding was asked for, even if over one rank
	Flat             bool
	Reshard          Reshard
	Compute          ir.DType // in which the model reads float32 parameters
	Reduce           ir.DType // in which gradients travel
	Reduction        ir.Reduction
	BucketBytes      int64 // without sharding, the size at which a bucket of gradients is reduced
}

// Unit is parameters that are gathered together, and whose gradients are reduced together.
type Unit struct {
	Distribution
	params   []*member
	bundles  []bundle
	places   []place   // of each parameter
	labels   []string  // of the parameters in collectives
	gathers  *ir.Ranks // the attribute of the unit's gathers, once there has been one
	states   map[*engine.Variable]*state
	nested   bool         // it lies within another
	implicit *engine.Loan // in eager mode, gathered by a read outside the module's boundary
	held     *engine.Loan // within HoldGathered
	tables   *Unit        // that of its module's sparse parameters, or nil
	lookups  *team        // of such a unit, the ranks that share its rows

	team    *team   // nil if the unit has one rank
	first   int     // the team's number of its first parameter
	related []*team // those of all the units of its model
	history uint64  // a digest of its updates

	// During a backward pass: how many parameters are still to come, and those that wait to be reduced.
	unfinished  int
	bucket      []*member
	bucketBytes int64
}

// bundle is one tensor of a unit's collectives: a parameter padded to whole rows, or several in one flat buffer.
type bundle struct {
	params  []*member
	offsets []int // of each parameter, in elements
	share   int   // the elements of each rank
}

// place is where a parameter lies among the bundles.
type place struct{ bundle, index int }

// flatAlignment, in elements, keeps the views of a flat buffer fit for vector loads.
const flatAlignment = 64

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// NewUnit distributes parameters that belong to no unit. One that has a value keeps only this rank's part of it.
func NewUnit(s *engine.Session, params []*engine.Param, d Distribution) *Unit {
	u, c := &Unit{Distribution: d}, context{s.Context()}
	if c.InCompiledCall() {
		fault.Fail("distribute", "a model cannot be distributed within a compiled call")
	}
	for _, p := range params {
		if c.HasGrad(p) {
			fault.Fail("distribute", "%s already has a gradient", p.Name())
		}
	}
	params = keepHeld(params, d)
	for i, p := range params {
		u.params = append(u.params, &member{Param: p, unit: u, part: i})
		p.Place(u.params[i])
	}
	distributorOf(s).join(u)
	if u.Shard == nil {
		return u
	}
	ranks, rank := u.Shard.Comm.Size(), u.Shard.Comm.Rank()
	u.bundles = bundleParams(u.params, u.Flat, ranks)
	u.places = make([]place, len(params))
	for number, b := range u.bundles {
		for i, p := range b.params {
			u.places[p.part] = place{number, i}
			start, count := b.rangeOf(i, rank)
			// No tensor is empty, so a rank with no part of a parameter stores one zero.
			local := ir.Dims(max(count, 1))
			if !u.Flat {
				local = rowsShape(p.extent().Whole, ceilDiv(rowsOf(p.extent().Whole), ranks))
			}
			part := memory.Extent{Whole: p.extent().Whole, Start: start, Count: count, Box: p.extent().Box}
			c.KeepPart(p.Var(), part, local, func(whole *engine.Value) *engine.Value { return c.partOf(whole, part, local) })
		}
	}
	return u
}

func rowsOf(whole ir.Shape) int {
	if whole.Rank() == 0 {
		return 1
	}
	return whole.Dim(0)
}

func rowsShape(whole ir.Shape, rows int) ir.Shape {
	if whole.Rank() == 0 {
		return ir.Dims(rows)
	}
	return whole.With(0, rows)
}

// bundleParams keeps frozen parameters apart in the flat layout, so that no gradient's buffer has room for them.
func bundleParams(params []*member, flat bool, ranks int) (bundles []bundle) {
	type kind struct {
		dtype  ir.DType
		frozen bool
		exact  bool
		held   *Holding // the stages that share a parameter must cut it alike
		row    int      // ranks share out weights that travel in FP8 by whole rows
	}
	byKind, lengths := map[kind]int{}, map[int]int{}
	for _, p := range params {
		whole := p.extent().Whole
		if !flat {
			rows := rowsOf(whole)
			bundles = append(bundles, bundle{[]*member{p}, []int{0}, ceilDiv(rows, ranks) * (whole.Elements() / rows)})
			continue
		}
		own := kind{p.local().DType, p.Frozen(), p.Reading == engine.ReadExactly, HoldingOf(p.Param), p.codedRow()}
		index, ok := byKind[own]
		if !ok {
			index, bundles = len(bundles), append(bundles, bundle{})
			byKind[own] = index
		}
		b := &bundles[index]
		b.params, b.offsets = append(b.params, p), append(b.offsets, lengths[index])
		grain := cmp.Or(own.row, flatAlignment)
		for grain%flatAlignment != 0 {
			grain *= 2
		}
		lengths[index] += ceilDiv(whole.Elements(), grain) * grain
		b.share = ceilDiv(lengths[index], ranks*grain) * grain
	}
	return bundles
}

// PartOf cuts a whole tensor down to the part that this rank stores of a parameter.
func PartOf(in *engine.Context, p *engine.Param, whole *engine.Value) *engine.Value {
	c, u, extent, local := context{in}, UnitOf(p), p.Var().Extent(), p.Var().Type()
	if split := SplitOf(p); split != nil {
		whole = split.Piece(in, whole)
	}
	if p.Mark() != nil {
		whole = p.Mark().Piece(in, whole)
	}
	whole = c.Whole(whole)
	if !whole.Type().SameSize(&extent.Whole) {
		c.FailOn("set", []*engine.Value{whole}, "the whole variable is %s", extent.Whole)
	}
	c.AwaitIfEager(whole)
	part := c.partOf(whole, extent, local.Shape)
	// In a graph, every rank records one op that is no view, as in flatShare.
	switch {
	case !c.Recording() || u == nil || u.Shard == nil:
	case extent.Count == 0:
		return c.dependingOn(part, whole).(*engine.Value)
	case extent.Count == local.Elements():
		return c.With(ir.Cast, ir.Attrs{DType: part.Type().DType}, part).(*engine.Value)
	}
	return part
}

func (c context) partOf(whole *engine.Value, e memory.Extent, local ir.Shape) *engine.Value {
	if e.Count == 0 {
		return c.Full(whole.Type().DType, local, 0).(*engine.Value)
	}
	part := c.Slice(c.flatten(whole), 0, e.Start, e.Start+e.Count)
	return c.Reshape(c.Pad(part, 0, 0, local.Elements()-e.Count), local).(*engine.Value)
}

func (c context) flatten(v ir.Val) ir.Val { return c.Reshape(v, ir.Dims(v.Type().Elements())) }

func (u *Unit) label(p *member) string {
	if u.labels == nil {
		cmp.Or(u.Shard, u.Replicate).nameUnits()
	}
	return u.labels[p.part]
}

// bundleLabel names a bundle, and those of its parameters that are left out. Otherwise ranks that have gradients for
// different parts of a flat buffer would seem to agree.
func (u *Unit) bundleLabel(b *bundle, leftOut []string) string {
	label := u.label(b.params[0])
	if len(b.params) > 1 {
		label += ".." + u.label(b.params[len(b.params)-1])
	}
	if len(leftOut) > 0 {
		label += "(without " + strings.Join(leftOut, ",") + ")"
	}
	return label
}

// laidOut joins flat tensors, each at its offset, with zeros between them.
type laidOut struct {
	context
	dtype   ir.DType
	parts   []ir.Val
	reached int
}

func (l *laidOut) put(v ir.Val, offset int) {
	l.zerosUpTo(offset)
	l.parts, l.reached = append(l.parts, v), offset+v.Type().Elements()
}

func (l *laidOut) zerosUpTo(end int) {
	if end > l.reached {
		l.parts = append(l.parts, l.Full(l.dtype, ir.Dims(end-l.reached), 0))
	}
}

func (l *laidOut) join(length int) ir.Val {
	l.zerosUpTo(length)
	if len(l.parts) == 1 {
		return l.parts[0]
	}
	return l.Do(ir.Concat, l.parts...)
}

// offsetInShare is where this rank's part of a bundle's parameter lies in the rank's share.
func (u *Unit) offsetInShare(b *bundle, i int) int {
	return b.offsets[i] + b.params[i].extent().Start - u.Shard.Comm.Rank()*b.share
}

// rangeOf is the elements of a bundle's parameter that a rank stores.
func (b *bundle) rangeOf(i, rank int) (start, count int) {
	n := b.params[i].elements()
	start = min(max(rank*b.share-b.offsets[i], 0), n)
	return start, min(max((rank+1)*b.share-b.offsets[i], 0), n) - start
}
