package place

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// partIn returns this rank's part of a value in a layout.
func (c context) partIn(v *engine.Value, to *Layout) ir.Val {
	from := c.layoutOf(v)
	if from == c.whole {
		v = c.Whole(v) // it may lie on another mesh
	}
	return c.moveAs(to.stores(v.Type().DType), c.Local(v), &v.Type().Shape, from.cuts, to.cuts)
}

// move takes this rank's part of a tensor from some cuts to others. It first keeps less where it can, so that less travels.
func (c context) move(x ir.Val, shape *ir.Shape, from, to []cut) ir.Val {
	return c.moveAs(x.Type().DType, x, shape, from, to)
}

// moveAs casts what has come, too.
func (c context) moveAs(dtype ir.DType, x ir.Val, shape *ir.Shape, from, to []cut) ir.Val {
	if slices.EqualFunc(from, to, cut.equal) {
		return c.Cast(x, dtype)
	}
	last := shape.Rank() - 1
	width := c.pieceWidth(shape, from, to)
	if width == 0 {
		return c.Cast(c.moveAtOnce(x, shape, from, to), dtype)
	}
	var moved []ir.Val
	for start := 0; start < shape.Dim(last); start += width {
		own := shape.With(last, min(width, shape.Dim(last)-start))
		moved = append(moved, c.Cast(c.moveAtOnce(c.Slice(x, last, start, start+own.Dim(last)), &own, from, to), dtype))
	}
	return c.With(ir.Concat, ir.Attrs{Axis: last}, moved...)
}

// LeastPiece is the elements below which a collective's latency costs more than a piece can hide. Tests lower it.
var LeastPiece = 1 << 22

// pieceWidth, unless zero, has large terms added up so many columns at a time. They mostly come from a product, whose next
// piece the compiler then computes meanwhile. A backward pass has the gradients of the weights for that, unless they are frozen.
func (c context) pieceWidth(shape *ir.Shape, from, to []cut) int {
	const mostPieces, tile = 4, 128
	if c.InBackward() && !c.hasFrozen {
		return 0
	}
	last, largest := shape.Rank()-1, shape.AtBound()
	elements, scatters := largest.Elements(), false
	for dim, k := range from {
		if k.isAlong(last) || to[dim].isAlong(last) {
			return 0
		} else if k.kind == pieces {
			elements /= c.ranks(dim)
		}
		scatters = scatters || k.kind == terms && to[dim].kind == pieces
	}
	count := min(elements/LeastPiece, mostPieces)
	if !scatters || count < 2 || shape.VaryingAxis() == last {
		return 0
	}
	width := share(shape.Dim(last), 0, count)
	if width > tile {
		width = share(width, 0, tile) * tile
	}
	return width
}

func (c context) moveAtOnce(x ir.Val, shape *ir.Shape, from, to []cut) ir.Val {
	now := slices.Clone(from)
	for dim := range now {
		if now[dim].kind == whole && c.fitsWith(now, dim, to[dim], shape) {
			x = c.keep(x, shape, now, dim, to[dim])
		}
	}
	switch axis := shape.VaryingAxis(); {
	case slices.EqualFunc(now, to, cut.equal):
		return x
	case axis >= 0:
		fixedNow, fixed := c.inCells(now, shape)
		fixedTo, _ := c.inCells(to, shape)
		x = c.moveAtOnce(c.intoCells(x, axis, c.rowsOf(now, shape)), &fixed, fixedNow, fixedTo)
		return c.outOfCells(x, axis, c.rowsOf(to, shape))
	}
	// Gathers come last, since they make a part larger.
	for _, gathers := range []bool{false, true} {
		for dim, k := range now {
			if k.kind != whole && !k.equal(to[dim]) {
				x = c.send(x, shape, now, dim, to[dim], gathers)
			}
		}
	}
	for dim := range now {
		if now[dim].kind == whole {
			x = c.keep(x, shape, now, dim, to[dim])
		}
	}
	return x
}

func (m *Mesh) fitsWith(cuts []cut, dim int, k cut, shape *ir.Shape) bool {
	cuts = slices.Clone(cuts)
	cuts[dim] = k
	return m.fits(cuts, shape)
}

// keep cuts what is whole along a dimension, with no communication, and notes that in now.
func (c context) keep(x ir.Val, shape *ir.Shape, now []cut, dim int, to cut) ir.Val {
	before := slices.Clone(now)
	now[dim] = to
	switch to.kind {
	case whole:
		return x
	case terms:
		return c.Mask(c.Spread(c.Scalar(ir.Bool, float64(max(1-c.rank(dim), 0))), x), x)
	}
	core := c.unstretched(x)
	switch {
	case core.Type().Dim(to.axis) == 1:
	case to.axis == shape.VaryingAxis():
		core = c.fewerRows(core, to.axis, c.rowsOf(before, shape), c.rowsOf(now, shape))
	default:
		core = c.pick(core, to.axis, among(c.own(now, shape, to.axis), c.own(before, shape, to.axis)))
	}
	return c.Broadcast(core, c.localShape(now, shape))
}

// unstretched is x with a length of 1 along the axes that it is known to be the same along. Cutting that moves no copies.
func (c context) unstretched(x ir.Val) ir.Val {
	core := c.coreOf(value(x), lookDepth)
	return c.Reshape(core, ir.Dims(append(slices.Repeat([]int{1}, x.Type().Rank()-core.Type().Rank()), core.Type().Slice()...)...))
}

// send runs one collective along a dimension of a fixed tensor, and notes its new cut in now. If none leads to the wanted
// cut, it makes the tensor whole there, or does nothing if it may not.
func (c context) send(x ir.Val, shape *ir.Shape, now []cut, dim int, to cut, mayGather bool) ir.Val {
	from := now[dim]
	if to.kind != pieces || from.isAlong(to.axis) || !c.fitsWith(now, dim, to, shape) {
		if !mayGather {
			return x
		}
		to = cut{}
	}
	before := describe(now)
	now[dim] = to
	label := fmt.Sprintf("%s from %s to %s", shape, before, describe(now))
	a := ir.Attrs{Ranks: c.groups[dim].Ranks(ir.Activations, label), Reduction: from.by, Flags: ir.Moves | c.flags}
	if from.kind == terms && to.kind == whole {
		return c.With(ir.AllReduce, a, x)
	}
	// Every rank sends as much as the one with most.
	piece, op := x.Type().Shape, ir.AllToAll
	var have, want division
	if from.kind == pieces {
		have = c.divisionOf(shape, now, dim, from)
		x, piece = c.Pad(x, from.axis, 0, have.most-piece.Dim(from.axis)), piece.With(from.axis, have.most)
	} else {
		op = ir.ReduceScatter
	}
	if to.kind == pieces {
		want = c.divisionOf(shape, now, dim, to)
		piece = piece.With(to.axis, want.most)
		x = c.pick(x, to.axis, want.byRank())
		x = c.Swap(c.Reshape(x, ir.Dims(piece.Span(0, to.axis), c.ranks(dim), piece.Span(to.axis, piece.Rank()))), 0, 1)
	} else {
		op = ir.AllGather
	}
	x = c.With(op, a, c.Reshape(x, ir.Dims(x.Type().Elements())))
	if from.kind == pieces {
		x = c.Swap(c.Reshape(x, ir.Dims(c.ranks(dim), piece.Span(0, from.axis), piece.Span(from.axis, piece.Rank()))), 0, 1)
		x = c.pick(c.Reshape(x, piece.With(from.axis, c.ranks(dim)*have.most)), from.axis, have.inOrder())
	} else {
		x = c.Reshape(x, piece)
	}
	if to.kind == pieces {
		x = c.Slice(x, to.axis, 0, want.counts[c.rank(dim)])
	}
	return x
}

// division is how the ranks of one dimension share the indices of an axis that the other dimensions leave them.
type division struct {
	runs   pattern
	counts []int
	most   int
}

func (m *Mesh) divisionOf(shape *ir.Shape, cuts []cut, dim int, k cut) (d division) {
	cells, _, own := overlay(shape.Dim(k.axis), m.sieves(cuts, k.axis, dim))
	for _, kept := range cells.of(own) {
		for _, r := range k.pattern.over(kept[0], kept[1]) {
			d.runs = d.runs.add(r.length, r.owner)
		}
	}
	d.counts = d.runs.counts(m.ranks(dim))
	d.most = slices.Max(d.counts)
	return d
}

// byRank lists each rank's indices in turn, and after them any that make them as many as the most.
func (d division) byRank() (ranges box.Ranges) {
	for rank, count := range d.counts {
		for _, r := range d.runs.of(rank) {
			ranges = ranges.Append(r[0], r[1])
		}
		ranges = ranges.Append(0, d.most-count)
	}
	return ranges
}

// inOrder undoes byRank.
func (d division) inOrder() (ranges box.Ranges) {
	taken := make([]int, len(d.counts))
	for _, r := range d.runs {
		at := r.owner*d.most + taken[r.owner]
		ranges, taken[r.owner] = ranges.Append(at, at+r.length), taken[r.owner]+r.length
	}
	return ranges
}

// pick joins ranges of a fixed axis.
func (c context) pick(x ir.Val, axis int, ranges box.Ranges) ir.Val {
	const mostSlices = 4 // each takes a kernel
	switch {
	case len(ranges) == 1:
		return c.Slice(x, axis, ranges[0][0], ranges[0][1])
	case len(ranges) > mostSlices:
		return c.take(x, axis, c.indices(indexKey{purpose: fmt.Sprint(ranges)}, ir.Dims(ranges.Len()), func() []int32 { return listed(ranges) }))
	}
	parts := make([]ir.Val, len(ranges))
	for i, r := range ranges {
		parts[i] = c.Slice(x, axis, r[0], r[1])
	}
	return c.With(ir.Concat, ir.Attrs{Axis: axis}, parts...)
}

// take picks along an axis by a vector of indices, whose length may vary.
func (c context) take(x ir.Val, axis int, index ir.Val) ir.Val {
	of := index.Type()
	if of.Varies() && x.Type().Span(0, axis) > 1 { // no kernel writes a turned tensor
		return c.Swap(c.take(c.Swap(x, 0, axis), 0, index), 0, axis)
	}
	line := ir.Dims(slices.Repeat([]int{1}, x.Type().Rank())...)
	shape := x.Type().With(axis, of.Dim(0))
	if of.Varies() {
		shape = shape.VaryingAs(axis, &of.Shape)
	}
	return c.With(ir.Gather, ir.Attrs{Axis: axis}, x, c.Broadcast(c.Reshape(index, line.With(axis, of.Dim(0))), shape))
}
