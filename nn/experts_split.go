package nn

import (
	"math"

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
// sums, which go back and are added up.
//
// A rank has room for the tokens of all, since they may all choose it, unless the split limits that.
func acrossRanks(weight *engine.Param, tokens *sherd.Tensor, routing Routing, local localExperts) *sherd.Tensor {
	split := shard.SplitOf(weight)
	c, s, ranks := engine.For("experts", value(tokens)), tokens.Session(), split.Group.Comm.Size()
	chosen := operand.Index(c, "experts", value(tokens), value(routing.Experts), split.Experts, false)
	rounds, back := roundsOf(tensor(chosen), tensor(timesChosen(c, split.Owners(c, chosen), ranks)), split.Rounds)
	room, isAligned := split.Room(c, &value(rounds[0].byRank).Type().Shape, place.SeatOf(weight))
	limit := split.RowLimit(room, routing.Experts.Dim(1))
	var overflows *sherd.Tensor
	if limit > 0 {
		overflows = checkLimit(split, rounds, routing.Weights, limit)
		all := room.AtBound()
		room = ir.Dims(min(all.Dim(0), limit+1))
	}
	travel := func(r round) *sherd.Tensor {
		if isAligned {
			r.placed = weight
		}
		if limit > 0 {
			r.byRank = sherd.Where(overflows, sherd.Zeros(s, sherd.Int32), r.byRank) // then no token travels
		}
		return r.travel(split, r.own(tokens), value(r.own(tensor(chosen))), room, limit, local)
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
	if limit == 0 {
		return y
	}
	return y.Add(sherd.Where(overflows, sherd.Scalar(s, float32(math.NaN())), sherd.Zeros(s, sherd.Float32)).Cast(y.DType()))
}

// round is some tokens that travel together.
type round struct {
	tokens *sherd.Tensor // their numbers, or nil for all
	byRank *sherd.Tensor // [token, rank]: how many of its experts lie there
	// placed, if not nil, is a weight on a mesh, each of whose ranks then sends only some columns of the tokens.
	placed *engine.Param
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

// travel takes a round's tokens to their experts and back. None of the room is saved: the backward pass sends the tokens again.
func (r round) travel(split *shard.Split, tokens *sherd.Tensor, chosen *engine.Value, room ir.Shape, limit int, local localExperts) *sherd.Tensor {
	c, ranks, choices := engine.For("experts", value(tokens)), split.Group.Comm.Size(), chosen.Type().Dim(1)
	// orNone puts the number count, which stands for none, where a condition fails.
	orNone := func(holds, x ir.Val, count int) *engine.Value {
		return c.Do(ir.Select, holds, x, c.Like(x, float64(count))).(*engine.Value).Bounded(count + 1)
	}
	times, owners := r.byRank.TopK(1, min(choices, ranks))
	away := newDispatch(orNone(c.Cast(value(times), ir.Bool), value(owners), ranks), ranks, true)

	received := c.With(ir.AllToAll, ir.Attrs{Ranks: split.Group.Ranks(ir.Activations, "the counts of tokens for experts")}, value(away.sizes))
	counts := sherd.Stack(0, away.sizes, tensor(received))
	move := func(label string, rows, counts *sherd.Tensor, length ir.Shape) *sherd.Tensor {
		a := ir.Attrs{Ranks: split.Group.Ranks(ir.Activations, label), Shape: followedBy(length, rows.Dim(1))}
		if r.placed != nil && rows.Dim(1) > choices {
			if cut := place.ByColumns(c, r.placed, value(rows)); cut != nil {
				rows, a.Flags = tensor(cut), ir.Moves
			}
		}
		return tensor(engine.For("experts", value(rows)).With(ir.AllToAllRows, a, value(rows), value(counts)))
	}
	// Room that stays empty has zeros, so the experts travel as their numbers plus one.
	first, end := split.Own()
	numbers := c.Shift(value(move("the choices of experts", away.Spread(tensor(c.Shift(chosen, 1))), counts, room)), float64(-first-1))
	isOwn := c.Do(ir.And, c.Do(ir.LessEqual, c.Like(numbers, 0), numbers), c.Do(ir.Less, numbers, c.Like(numbers, float64(end-first))))
	here := newDispatch(orNone(isOwn, numbers, end-first), end-first, true)
	if limit > 0 {
		here.keep(limit + 1)
	}
	here.fetch = func(values *sherd.Tensor) *sherd.Tensor {
		all := value(move("values of choices of experts", away.Spread(r.own(values)), counts, room).Reshape(room.Dim(0), choices, -1))
		return tensor(c.Mask(c.SpreadLeading(isOwn, all.Type().Shape), all)).Reshape(room.Dim(0), -1)
	}
	sums := Recompute(tokens.Session(), func() *sherd.Tensor {
		var arrived *sherd.Tensor
		engine.For("experts", value(tokens)).Repeating(func() { arrived = move("tokens for experts", away.Spread(tokens), counts, room) })
		return local(arrived, here)
	})
	return away.Collect(move("the results of experts", sums, counts.Flip(0), value(away.choices).Type().Shape))
}

// checkLimit tells all ranks whether any would get more choices in a round than the limit, and notes that in the split. Tokens that
// are not finite all choose alike, but are spoilt already, so they ask for no more room.
func checkLimit(split *shard.Split, rounds []round, weights *sherd.Tensor, limit int) *sherd.Tensor {
	c, s, ranks := engine.For("experts", value(weights)), weights.Session(), split.Group.Comm.Size()
	var loads []*sherd.Tensor
	for _, r := range rounds {
		loads = append(loads, r.byRank.Sum(0).Cast(sherd.Int32))
	}
	own := sherd.Concat(0, append(loads, weights.Detach().IsFinite().All().Cast(sherd.Int32).Reshape(1))...)
	all := tensor(c.With(ir.AllReduce, ir.Attrs{Ranks: split.Group.Ranks(ir.Activations, "the load on experts")}, value(own)))
	overflows := all.Slice(0, 0, ranks*len(rounds)).Max().Greater(sherd.Scalar(s, int32(limit)))
	flag := bridge.State(split.Overflowed)
	flag.Set(sherd.Where(overflows.And(all.At(0, ranks*len(rounds)).Equal(sherd.Scalar(s, int32(ranks)))), sherd.Ones(s, sherd.Float32), flag.Tensor()))
	return overflows
}
