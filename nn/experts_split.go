package nn

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
)

// localExperts maps the tokens that have come to a rank to the sums of its experts.
type localExperts func(*sherd.Tensor, *Dispatch) *sherd.Tensor

// acrossRanks sends each token once to each rank that has any of its experts, with its choices. There local makes that rank's
// sums, which go back and are added up. Ranks that compute together, and split the experts too, each send a part of the tokens.
func acrossRanks(weight *engine.Param, tokens *sherd.Tensor, routing Routing, local localExperts) *sherd.Tensor {
	split, c := shard.SplitOf(weight), engine.For("experts", value(tokens))
	chosen := operand.Index(c, "experts", value(tokens), value(routing.Experts), split.Experts, false)
	mesh, _ := split.Mesh.(*place.Mesh)
	if mesh == nil || c.IsElsewhere() {
		return sendTokens(weight, tokens, chosen, routing.Weights, local)
	}
	share := mesh.ShareOf(value(tokens), chosen, value(routing.Weights))
	own := func(x *sherd.Tensor) *sherd.Tensor {
		return tensor(share.Own(engine.For("experts", value(x)), value(x)))
	}
	y := sendTokens(weight, own(tokens), share.Own(c, chosen).Bounded(split.Experts), own(routing.Weights.Detach()), func(rows *sherd.Tensor, d *Dispatch) *sherd.Tensor {
		fetch := d.fetch
		d.fetch = func(values *sherd.Tensor) *sherd.Tensor { return fetch(own(values)) }
		return local(rows, d)
	})
	return tensor(share.Join(engine.For("experts", value(y)), value(y)))
}

// route is where a pass's tokens go.
type route struct {
	*shard.Split
	relays      bool     // a token goes once to each host, to the rank that has this one's place there, which passes it on
	room, relay ir.Shape // for the tokens that come to this rank's experts, and that it passes on
	limit       int      // unless zero, of the choices of either
	// placed, if not nil, is a weight on a mesh, each of whose ranks then sends only some columns of the tokens.
	placed *engine.Param
}

// sendTokens is acrossRanks for this rank's tokens. A rank has room for the tokens of all, since they may all choose it, unless the split limits that.
func sendTokens(weight *engine.Param, tokens *sherd.Tensor, chosen *engine.Value, weights *sherd.Tensor, local localExperts) *sherd.Tensor {
	c, s, choices := engine.For("experts", value(tokens)), tokens.Session(), chosen.Type().Dim(1)
	to, isAligned := route{Split: shard.SplitOf(weight)}, false
	rounds, back := roundsOf(tensor(chosen), tensor(timesChosen(c, to.Owners(c, chosen), to.Group.Comm.Size())), to.Rounds)
	to.room, to.relay, isAligned = to.Room(c, &value(rounds[0].byRank).Type().Shape, place.SeatOf(weight))
	to.relays, to.limit = to.Across != nil && shard.Relays(to.Across.Comm.Size(), choices), to.RowLimit(to.room, choices)
	if isAligned {
		to.placed = weight
	}
	var overflows *sherd.Tensor
	if to.limit > 0 {
		overflows = to.checkLimit(rounds, weights)
		to.room = to.limited(to.room)
		if to.relays {
			to.relay = to.limited(to.relay)
		}
	}
	travel := func(r round) *sherd.Tensor {
		if to.limit > 0 {
			r.byRank = sherd.Where(overflows, sherd.Zeros(s, sherd.Int32), r.byRank) // then no token travels
		}
		return to.travel(r, r.own(tokens), value(r.own(tensor(chosen))), local)
	}
	var y *sherd.Tensor
	if back == nil {
		y = travel(rounds[0])
	} else {
		results := make([]*sherd.Tensor, len(rounds))
		draw.Alike(c, len(rounds), func(i int) { // an adapter's dropout is drawn for all tokens
			results[i] = Recompute(s, func() (y *sherd.Tensor) { // so that more rounds take no more memory
				engine.For("experts", value(tokens)).Repeating(func() { y = travel(rounds[i]) })
				return y
			})
		})
		y = takeRows(sherd.Concat(0, results...), back)
	}
	if to.limit == 0 {
		return y
	}
	return y.Add(sherd.Where(overflows, sherd.Scalar(s, float32(math.NaN())), sherd.Zeros(s, sherd.Float32)).Cast(y.DType()))
}

func (to route) limited(room ir.Shape) ir.Shape {
	all := room.AtBound()
	return ir.Dims(min(all.Dim(0), to.limit+1))
}

// round is some tokens that travel together.
type round struct {
	tokens *sherd.Tensor // their numbers, or nil for all
	byRank *sherd.Tensor // [token, rank]: how many of its experts lie there
}

// own takes the round's rows of a tensor with one for each token.
func (r round) own(x *sherd.Tensor) *sherd.Tensor {
	if r.tokens == nil {
		return x
	}
	return takeRows(x, r.tokens)
}

// roundsOf deals the tokens out in turn, since neighbours tend to choose alike. Rounds have one fixed size, and are filled up with tokens that go
// nowhere. back has each token's place in all rounds together, and is nil if there is only one.
func roundsOf(chosen, byRank *sherd.Tensor, count int) (rounds []round, back *sherd.Tensor) {
	if count <= 1 {
		return []round{{byRank: byRank}}, nil
	}
	c, shape := engine.For("experts", value(chosen)), value(chosen).Type().Axes(0, 1)
	largest := shape.AtBound()
	size := (largest.Dim(0) + count - 1) / count
	numbers, firsts := c.Indices(shape, 0), c.Scale(c.Indices(ir.Dims(size), 0), float64(count))
	end := c.Spread(c.Reduce(ir.Sum, c.Like(numbers, 1), 0, 1), firsts)
	for i := range count {
		own := c.Shift(firsts, float64(i))
		r := round{tokens: tensor(c.Do(ir.Min, own, c.Shift(end, -1)))}
		r.byRank = sherd.Where(tensor(c.Do(ir.Less, own, end)).Unsqueeze(1), r.own(byRank), sherd.Zeros(chosen.Session(), sherd.Int32))
		rounds = append(rounds, r)
	}
	within := c.Div(numbers, c.Like(numbers, float64(count)))
	return rounds, tensor(c.Add(c.Scale(c.Sub(numbers, c.Scale(within, float64(count))), float64(size)), within))
}

// leg is one all-to-all on the tokens' way.
type leg struct {
	group  *shard.Group
	away   *Dispatch     // of the rows that leave, by the members that they go to
	counts *sherd.Tensor // of those, and of those that come
	room   ir.Shape
	// Rows that are wider than narrow travel by columns, if placed is not nil.
	placed *engine.Param
	narrow int
}

// orNone puts the number count, which stands for none, where a condition fails.
func orNone(c *engine.Context, holds, x ir.Val, count int) *engine.Value {
	return c.Do(ir.Select, holds, x, c.Like(x, float64(count))).(*engine.Value).Bounded(count + 1)
}

// isBelow tells which numbers are from zero up to an end.
func isBelow(c *engine.Context, numbers ir.Val, end int) ir.Val {
	return c.Do(ir.And, c.Do(ir.LessEqual, c.Like(numbers, 0), numbers), c.Do(ir.Less, numbers, c.Like(numbers, float64(end))))
}

// legTo takes [row, member]: how many of a row's choices lie that way.
func (to route) legTo(group *shard.Group, byMember *sherd.Tensor, choices int, room ir.Shape) leg {
	c, members := engine.For("experts", value(byMember)), group.Comm.Size()
	times, owners := byMember.TopK(1, min(choices, members))
	away := newDispatch(orNone(c, c.Cast(value(times), ir.Bool), value(owners), members), members, true)
	received := c.With(ir.AllToAll, ir.Attrs{Ranks: group.Ranks(ir.Activations, "the counts of tokens for experts")}, value(away.sizes))
	return leg{group, away, sherd.Stack(0, away.sizes, tensor(received)), room, to.placed, choices}
}

func (l leg) move(label string, rows, counts *sherd.Tensor, length ir.Shape) *sherd.Tensor {
	a := ir.Attrs{Ranks: l.group.Ranks(ir.Activations, label), Shape: followedBy(length, rows.Dim(1))}
	if l.placed != nil && rows.Dim(1) > l.narrow {
		if cut := place.ByColumns(engine.For("experts", value(rows)), l.placed, value(rows)); cut != nil {
			rows, a.Flags = tensor(cut), ir.Moves
		}
	}
	return tensor(engine.For("experts", value(rows)).With(ir.AllToAllRows, a, value(rows), value(counts)))
}

// along sends a row for each token along some legs.
func along(legs []leg, label string, rows *sherd.Tensor) *sherd.Tensor {
	for _, l := range legs {
		rows = l.move(label, l.away.Spread(rows), l.counts, l.room)
	}
	return rows
}

// byHost adds up the last axis of counts by rank.
func (to route) byHost(byRank *sherd.Tensor) *sherd.Tensor {
	return byRank.Reshape(append(byRank.Shape()[:byRank.Rank()-1], to.Across.Comm.Size(), -1)...).Sum(byRank.Rank()).Cast(sherd.Int32)
}

// legs finds the way of a round's tokens, and returns the choices of those that have come, or -1 where the room stays empty.
func (to route) legs(r round, chosen *engine.Value) (legs []leg, come ir.Val) {
	c, choices := engine.For("experts", chosen), chosen.Type().Dim(1)
	send := func(l leg, chosen ir.Val) ir.Val { // empty room has zeros, so the experts travel as their numbers plus one
		legs = append(legs, l)
		return c.Shift(value(along([]leg{l}, "the choices of experts", tensor(c.Shift(chosen, 1)))), -1)
	}
	if !to.relays {
		come = send(to.legTo(to.Group, r.byRank, choices, to.room), chosen)
		return legs, come
	}
	passing, members := send(to.legTo(to.Across, to.byHost(r.byRank), choices, to.relay), chosen), to.Within.Comm.Size()
	owners := c.Shift(to.Owners(c, c.Do(ir.Max, passing, c.Like(passing, 0))), float64(-members*to.Across.Comm.Rank()))
	isHere := c.Do(ir.And, isBelow(c, passing, to.Experts), isBelow(c, owners, members))
	byMember := tensor(timesChosen(c, orNone(c, isHere, owners, members), members+1)).Slice(1, 0, members)
	last := to.legTo(to.Within, byMember, choices, to.room)
	if to.limit > 0 && last.away.choices.Len() > to.limit+1 {
		last.away.keep(to.limit + 1)
	}
	come = send(last, passing)
	return legs, come
}

// travel takes a round's tokens to their experts and back. None of the room is saved: the backward pass sends the tokens again.
func (to route) travel(r round, tokens *sherd.Tensor, chosen *engine.Value, local localExperts) *sherd.Tensor {
	c, rows := engine.For("experts", value(tokens)), to.room.Dim(0)
	legs, come := to.legs(r, chosen)
	first, end := to.Own()
	numbers := c.Shift(come, float64(-first))
	isOwn := isBelow(c, numbers, end-first)
	here := newDispatch(orNone(c, isOwn, numbers, end-first), end-first, true)
	if to.limit > 0 {
		here.keep(to.limit + 1)
	}
	here.fetch = func(values *sherd.Tensor) *sherd.Tensor {
		all := value(along(legs, "values of choices of experts", r.own(values)).Reshape(rows, chosen.Type().Dim(1), -1))
		return tensor(c.Mask(c.SpreadLeading(isOwn, all.Type().Shape), all)).Reshape(rows, -1)
	}
	return Recompute(tokens.Session(), func() (y *sherd.Tensor) {
		c := engine.For("experts", value(tokens))
		c.Repeating(func() { y = along(legs, "tokens for experts", tokens) })
		sums := local(y, here)
		c.Repeating(func() {
			y = sums
			for _, l := range slices.Backward(legs) {
				y = l.away.Collect(l.move("the results of experts", y, l.counts.Flip(0), value(l.away.choices).Type().Shape))
			}
		})
		if !c.Recording() || value(sums).Layout() != nil {
			return y
		}
		return askingFirst(y, sums)
	})
}

// askingFirst returns y, whose backward pass begins by making a tensor again. The compiler keeps of that only what the gradients
// need, and can run it while they travel.
func askingFirst(y, again *sherd.Tensor) *sherd.Tensor {
	return sherd.Function{
		Forward:  func([]*sherd.Tensor) (out, saved []*sherd.Tensor) { return []*sherd.Tensor{y}, []*sherd.Tensor{again} },
		Backward: func(_, grads []*sherd.Tensor) []*sherd.Tensor { return grads },
	}.Apply(y)[0]
}

// checkLimit tells all ranks whether any would get, or pass on, more choices in a round than the limit, and notes that in the split. Tokens that
// are not finite all choose alike, but are spoilt already, so they ask for no more room.
func (to route) checkLimit(rounds []round, weights *sherd.Tensor) *sherd.Tensor {
	c, s, ranks := engine.For("experts", value(weights)), weights.Session(), to.Group.Comm.Size()
	var loads []*sherd.Tensor
	for _, r := range rounds {
		byRank := r.byRank.Sum(0).Cast(sherd.Int32)
		loads = append(loads, byRank)
		if to.relays {
			seat := to.Within.Comm.Rank()
			loads = append(loads, to.byHost(byRank).Unsqueeze(1).Pad(1, seat, to.Within.Comm.Size()-1-seat).Reshape(-1))
		}
	}
	own := sherd.Concat(0, append(loads, weights.Detach().IsFinite().All().Cast(sherd.Int32).Reshape(1))...)
	all := tensor(c.With(ir.AllReduce, ir.Attrs{Ranks: to.Group.Ranks(ir.Activations, "the load on experts")}, value(own)))
	overflows := all.Slice(0, 0, ranks*len(loads)).Max().Greater(sherd.Scalar(s, int32(to.limit)))
	flag := bridge.State(to.Overflowed)
	flag.Set(sherd.Where(overflows.And(all.At(0, ranks*len(loads)).Equal(sherd.Scalar(s, int32(ranks)))), sherd.Ones(s, sherd.Float32), flag.Tensor()))
	return overflows
}
