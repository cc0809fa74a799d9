package shard

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/box"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/operand"
)

// Split is experts that lie on the ranks of a group, each of which has tokens of its own. A rank keeps a run of the first axis
// of their parameters. To the model, to a mesh and to a unit, that run is the parameter.
type Split struct {
	Group   *Group
	Experts int
	// If the group has as many ranks in a row on each of several hosts, Within is those on this host, and Across those that have this
	// rank's place on theirs. Otherwise both are nil.
	Within, Across *Group
	// Mesh is nil unless some of the group's ranks compute together on one. The experts are then on no mesh: each of its ranks, which
	// Twins lists by their numbers in the job, brings them a part of the tokens.
	Mesh  any
	Twins []int
	// Slack, unless zero, limits a rank's room to so many times its even share of the tokens' choices. A pass that needs more gives
	// NaN, and sets the float32 scalar Overflowed. Whoever sets Slack, alike on all ranks, must then repeat the pass with more.
	Slack float64
	// Rounds, if above 1, has the tokens travel in so many parts, one after another. Slack then holds for each.
	Rounds     int
	Overflowed *engine.Variable
	team       team
}

// SplitOf is nil for a parameter that is not split.
func SplitOf(p *engine.Param) *Split {
	s, _ := p.Stores().Split.(*Split)
	return s
}

// SplitExperts has this rank keep its run of parameters that are whole, and whose first axes are equal and long enough.
func SplitExperts(c *engine.Context, params []*engine.Param, g, within, across *Group) {
	s := &Split{Group: g, Within: within, Across: across, Experts: params[0].Var().Type().Dim(0), team: team{groups: []*Group{g}}}
	for _, p := range params {
		first, end := s.Own()
		own := &box.Box{Whole: p.Var().Extent().Whole, Axes: []box.Ranges{{{first, end}}}}
		for _, length := range own.Whole.Slice()[1:] {
			own.Axes = append(own.Axes, box.Ranges{{0, length}})
		}
		shape := own.Shape()
		c.KeepPart(p.Var(), memory.Extent{Box: own, Whole: shape, Count: shape.Elements()}, shape, func(v *engine.Value) *engine.Value {
			return c.With(ir.Cast, ir.Attrs{DType: v.Type().DType}, s.Piece(c, v)).(*engine.Value) // a view would hold the whole
		})
		p.SetSplit(s)
	}
}

// Hosts is a session's belief about them. Unless Ranks is zero, so many ranks in a row are taken to share each.
type Hosts struct{ Ranks int }

// Relays reports whether a token with so many choices should go once to each host, and from there to its ranks. With more hosts than
// choices, few of them share one.
func Relays(hosts, choices int) bool { return hosts > 1 && hosts <= choices }

func (s *Split) first(rank int) int { return s.Experts * rank / s.Group.Comm.Size() }

// Own is this rank's experts, from first up to end.
func (s *Split) Own() (first, end int) {
	rank := s.Group.Comm.Rank()
	return s.first(rank), s.first(rank + 1)
}

// Owners gives the rank of each of some experts.
func (s *Split) Owners(c *engine.Context, experts ir.Val) ir.Val {
	wide := c.Cast(experts, ir.Int64)
	return c.Cast(c.Div(c.Shift(c.Scale(c.Shift(wide, 1), float64(s.Group.Comm.Size())), -1), c.Like(wide, float64(s.Experts))), ir.Int32)
}

// Piece is this rank's run of a whole value.
func (s *Split) Piece(c *engine.Context, whole *engine.Value) *engine.Value {
	if t := whole.Type(); t.Rank() == 0 || t.Dim(0) != s.Experts {
		c.FailOn("set", []*engine.Value{whole}, "the whole variable has %d experts", s.Experts)
	}
	first, end := s.Own()
	return c.Slice(whole, 0, first, end).(*engine.Value)
}

// Whole gathers the ranks' runs. No gradient flows.
func (s *Split) Whole(c *engine.Context, piece *engine.Value) *engine.Value {
	ranks := s.Group.Comm.Size()
	most := ceilDiv(s.Experts, ranks)
	return c.Untaped(func() *engine.Value {
		all := c.With(ir.AllGather, ir.Attrs{Ranks: s.Group.Ranks(ir.Activations, "experts")}, c.Pad(piece, 0, 0, most-piece.Type().Dim(0)))
		runs := make([]ir.Val, ranks)
		for rank := range runs {
			runs[rank] = c.Slice(all, 0, rank*most, rank*most+s.first(rank+1)-s.first(rank))
		}
		return c.Do(ir.Concat, runs...).(*engine.Value)
	})
}

// Room is the shape of a vector with an element for each row that any rank has, given this rank's rows, and relay likewise for the ranks
// of Across. They vary if any of those ranks' do. The ranks tell each other on the host, which does not wait for the device. They also tell
// their seats on a mesh, or zero for none, and isAligned says that those are all the same one.
func (s *Split) Room(c *engine.Context, rows *ir.Shape, seat int) (room, relay ir.Shape, isAligned bool) {
	largest := rows.AtBound()
	all := s.team.exchange(context{c}, "the tokens for experts", []int{rows.Dim(0), largest.Dim(0), rows.VaryingAxis(), seat})
	isAligned = seat != 0 && !slices.ContainsFunc(all, func(each []int) bool { return each[3] != seat })
	roomOf := func(first, stride int) ir.Shape {
		count, bound, varies := 0, 0, false
		for i := first; i < len(all); i += stride {
			count, bound, varies = count+all[i][0], bound+all[i][1], varies || all[i][2] == 0
		}
		if varies {
			return operand.NewRows(count, bound)
		}
		return ir.Dims(count)
	}
	if s.Within != nil {
		relay = roomOf(s.Within.Comm.Rank(), s.Within.Comm.Size())
	}
	return roomOf(0, 1), relay, isAligned
}

// RowLimit is how many choices a rank has room for under Slack, given the Room and a token's choices. It is zero if all fit.
func (s *Split) RowLimit(room ir.Shape, choices int) int {
	all := room.AtBound()
	limit := int(math.Ceil(s.Slack * float64(all.Dim(0)*choices) / float64(s.Group.Comm.Size())))
	if limit+1 >= all.Dim(0)*choices {
		return 0
	}
	return limit
}

// takeSum is that of the pass. Experts have had the tokens of all their ranks, so where a unit averages, it does so over those too,
// but for twins, which have one loss between them.
func (b *backwardPass) takeSum(p *member) *engine.Value {
	sum, s := b.tape.TakeSum(p.Param), SplitOf(p.Param)
	if sum == nil || s == nil || p.unit.Reduction != ir.RankMean {
		return sum
	}
	defer sum.Drop()
	return b.Scale(sum, float64(max(len(s.Twins), 1))/float64(s.Group.Comm.Size())).(*engine.Value).Hold()
}
