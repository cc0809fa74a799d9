package place

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Heads that do not go round are shared by their queries. Each is copied n times, the copies are dealt out as heads are, and copy
// i takes every nth query from the ith on. That is an even part of the work for any mix of lengths.

const positionsAxis = 1

// sharing is how attention's heads are shared out. It counts those that one rank has before it trades its positions.
type sharing struct {
	owners, heads int // the ranks that have other heads, and the heads of each
	whole         int // of those, how many go round
	copies        int // of each of the others
}

// sharingOf has no copies if they would gain little.
func (c context) sharingOf(a *ir.Attrs, operands []*engine.Value) (s sharing) {
	const mostOnARank, worthIt = 3, 0.85
	q := operands[0].Type()
	traders, within, largest := c.traders(operands[0]), c.sieves(c.layoutOf(operands[0]).cuts, headsAxis, -1), q.AtBound()
	fewest, most := extremes(q.Dim(headsAxis), within)
	if !a.Has(ir.Causal) || a.Has(ir.WithBias) || fewest != most || most%traders == 0 || q.Dim(batchAxis) >= traders ||
		q.Dim(positionsAxis) != operands[1].Type().Dim(positionsAxis) || q.Varies() && !a.Has(ir.WithExamples) {
		return s
	}
	if slices.ContainsFunc(c.layoutOf(operands[0]).cuts, func(k cut) bool { return k.isAlong(batchAxis) }) {
		return s
	}
	s.owners, s.heads, s.whole = q.Dim(headsAxis)/most, most, most-most%traders
	// Costs are in the work of a head. Every copy travels whole, in collectives apart from those of the heads that go round.
	travel, slowdown := 4096/float64(largest.Dim(positionsAxis)), 1.0
	if c.Session().Device().Target().Name == "cpu" {
		travel = min(travel, 0.1)
	} else if ir.IsNarrow(q.DType) && !a.Has(ir.WithSpans|ir.WithDropout) && a.Float == 0 {
		slowdown = 2.5 // spans take a GPU's slower kernels
	}
	least := worthIt * (1 + travel)
	for copies := 2; copies <= min(traders, largest.Dim(positionsAxis)/2); copies++ {
		all := (s.heads - s.whole) * copies
		own := share(all, 0, traders)
		if cost := float64(own)*(slowdown/float64(copies)+travel) + travel*float64(min(s.whole, 1)); all >= traders && own <= mostOnARank && cost < least {
			s.copies, least = copies, cost
		}
	}
	return s
}

// withSharedHeads is attention, without its second result. Its ops are taped.
func (c context) withSharedHeads(a *ir.Attrs, operands []*engine.Value, s sharing) *engine.Value {
	o := ir.NameAttentionOperands(a, operands)
	hasHeads := func(i int) bool { return i <= 2 || operands[i] == o.Sinks || operands[i] == o.Seeds }
	// take gives an operand with heads only a run of each owner's.
	take := func(i, start, end int) *engine.Value {
		v := operands[i]
		if v == o.Sinks {
			v = value(c.Reshape(v, ir.Dims(1, 1, v.Type().Dim(0), 1)))
		}
		v = c.repeatHeads(v, s.owners*s.heads/v.Type().Dim(headsAxis))
		return c.joinHeads(c.Slice(c.groupHeads(v, s.owners), headsAxis+1, start, end))
	}
	queries := c.repeatHeads(take(0, s.whole, s.heads), s.copies)
	spread, parts := c.byHeads(queries), make([]ir.Val, len(operands))
	for i, v := range operands {
		switch {
		case i == 0:
			parts[i] = c.enter(queries, spread)
		case hasHeads(i):
			parts[i] = c.enter(c.repeatHeads(take(i, s.whole, s.heads), s.copies), spread)
		default:
			parts[i] = c.enter(v, c.whole)
		}
	}
	var results []ir.Val
	for place, head := range listed(c.own(spread.cuts, &queries.Type().Shape, headsAxis)) {
		in := slices.Clone(parts)
		for i := range in {
			if hasHeads(i) {
				in[i] = c.Slice(in[i], headsAxis, place, place+1)
			}
		}
		results = append(results, c.everyNth(a, ir.NameAttentionOperands(a, in), s.copies, int(head)%s.copies))
	}
	of := &ir.Type{DType: o.Q.Type().DType, Shape: queries.Type().With(3, o.V.Type().Dim(3))}
	copies := c.leave(c.With(ir.Concat, ir.Attrs{Axis: headsAxis}, results...), of, spread, c.layoutOf(queries))
	shared := c.Cast(c.joinHeads(c.Reduce(ir.Sum, c.Float(c.groupHeads(copies, of.Dim(headsAxis)/s.copies)), headsAxis+1, headsAxis+2)), of.DType)
	if s.whole == 0 {
		return value(shared)
	}
	for i, v := range operands {
		parts[i] = v
		if hasHeads(i) {
			parts[i] = take(i, 0, s.whole)
		}
		if v == o.Sinks {
			parts[i] = c.Reshape(parts[i], ir.Dims(s.owners*s.whole))
		}
	}
	rest := c.Multi(ir.Attention, *a, parts...)[0]
	return c.joinHeads(c.With(ir.Concat, ir.Attrs{Axis: headsAxis + 1}, c.groupHeads(rest, s.owners), c.groupHeads(shared, s.owners)))
}

// everyNth is causal attention of one head on this rank, for every nth query from a first. The others' results are zeros. Spans
// tell each query its keys. They need fixed sizes, so the rows are filled up to their bound, with queries that see no key.
func (c context) everyNth(a *ir.Attrs, o ir.AttentionOperands[ir.Val], n, first int) ir.Val {
	largest, starts := o.Q.Type().AtBound(), c.Full(ir.Int32, ir.Dims(1), 0)
	batch, length := largest.Dim(batchAxis), largest.Dim(positionsAxis)
	last := c.Like(starts, float64(length-1))
	if o.Offsets != nil {
		examples := o.Offsets.Type().Dim(0) - 1
		starts, last = c.Slice(o.Offsets, 0, 0, examples), c.Shift(c.Slice(o.Offsets, 0, examples, examples+1), -1)
	}
	live := func(positions ir.Val) ir.Val { return c.Do(ir.Min, positions, c.Spread(last, positions)) }
	wanted := c.Shift(c.Scale(c.Indices(ir.Dims(share(length, 0, n)), 0), float64(n)), float64(first))
	own, queries := live(wanted), wanted.Type().Dim(0)
	in := []ir.Val{c.take(o.Q, positionsAxis, own), o.K, o.V}
	if o.Q.Type().Varies() {
		all := live(c.Indices(ir.Dims(length), 0))
		in[1], in[2] = c.take(o.K, positionsAxis, all), c.take(o.V, positionsAxis, all)
	}
	if o.Sinks != nil {
		in = append(in, c.Reshape(o.Sinks, ir.Dims(1)))
	}
	column := func(x ir.Val) ir.Val {
		return c.Broadcast(c.Reshape(x, ir.Dims(queries, 1)), ir.Dims(batch, queries, 1))
	}
	starts = c.Broadcast(starts, ir.Dims(queries, starts.Type().Dim(0)))
	start := column(c.ReduceLast(ir.ReduceMax, c.Mask(c.Do(ir.LessEqual, starts, c.SpreadLeading(own, starts.Type().Shape)), starts)))
	end := column(c.Mask(c.Do(ir.Equal, own, wanted), c.Shift(own, 1)))
	if a.Window > 0 {
		start = c.Do(ir.Max, start, column(c.Shift(own, float64(1-a.Window))))
	}
	if o.Spans != nil {
		given := c.take(o.Spans, positionsAxis, own)
		start, end = c.Do(ir.Max, start, c.Slice(given, 2, 0, 1)), c.Do(ir.Min, end, c.Slice(given, 2, 1, 2))
	}
	in = append(in, c.With(ir.Concat, ir.Attrs{Axis: 2}, start, c.Do(ir.Max, start, end)))
	if o.Seeds != nil {
		in = append(in, c.take(o.Seeds, positionsAxis, own), o.Rate)
	}
	results := c.With(ir.Attention, ir.Attrs{Float: a.Float, Flags: a.Flags&^(ir.Causal|ir.WithExamples) | ir.WithSpans}, in...)
	positions := c.Indices(o.Q.Type().Axes(positionsAxis, positionsAxis+1), 0)
	rows := c.Div(positions, c.Like(positions, float64(n)))
	isOwn := c.Do(ir.Equal, c.Shift(c.Scale(rows, float64(n)), float64(first)), positions)
	results = c.take(results, positionsAxis, rows)
	return c.Mask(c.Spread(c.Reshape(isOwn, ir.Dims(1, isOwn.Type().Dim(0), 1, 1)), results), results)
}

// groupHeads turns [batch, position, head, size] into [batch, position, group, head, size], and joinHeads undoes that.
func (c context) groupHeads(x ir.Val, groups int) ir.Val {
	d := x.Type().Slice()
	return c.Reshape(x, ir.Dims(d[0], d[1], groups, d[2]/groups, d[3]))
}

func (c context) joinHeads(x ir.Val) *engine.Value {
	d := x.Type().Slice()
	return value(c.Reshape(x, ir.Dims(d[0], d[1], d[2]*d[3], d[4])))
}

// byHeads is the layout in which the ranks have traded whatever else they cut of queries for heads.
func (c context) byHeads(q *engine.Value) *Layout {
	cuts := slices.Clone(c.layoutOf(q).cuts)
	for dim, k := range cuts {
		if k.kind != whole && !k.isAlong(headsAxis) {
			cuts[dim] = piecesOf(headsAxis, evenly(q.Type().Dim(headsAxis), c.ranks(dim), c.sieves(cuts, headsAxis, dim)))
		}
	}
	return c.layout(cuts, false)
}

// withoutTerms is the layout in which the gradient of a tensor lies.
func (l *Layout) withoutTerms() *Layout {
	for dim, k := range l.cuts {
		if k.kind == terms {
			l = l.with(dim, cut{})
		}
	}
	return l
}

// enter returns this rank's part of a value in a layout, for taped ops of the rank's own. leave takes their result back.
func (c context) enter(v *engine.Value, l *Layout) ir.Val {
	from, shape, session, mesh := c.layoutOf(v).withoutTerms(), v.Type().Shape, c.Session(), c.Mesh
	return c.Custom([]*engine.Value{v}, func() (out, saved []*engine.Value) {
		return []*engine.Value{value(c.partIn(v, l))}, nil
	}, func(_, grads []*engine.Value) []*engine.Value {
		c, of := mesh.on(session.Context()), &ir.Type{DType: grads[0].Type().DType, Shape: shape}
		return []*engine.Value{c.join(c.move(grads[0], &shape, l.cuts, from.cuts), of, from)}
	})[0]
}

func (c context) leave(part ir.Val, of *ir.Type, l, to *Layout) *engine.Value {
	to = to.withoutTerms()
	session, mesh := c.Session(), c.Mesh
	return c.Custom([]*engine.Value{value(part)}, func() (out, saved []*engine.Value) {
		return []*engine.Value{c.join(c.move(part, &of.Shape, l.cuts, to.cuts), of, to)}, nil
	}, func(_, grads []*engine.Value) []*engine.Value {
		c := mesh.on(session.Context())
		return []*engine.Value{value(c.partIn(c.varyingAs(grads[0], &of.Shape), l))}
	})[0]
}
