package shard

import (
	"encoding/binary"
	"slices"
	"weak"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

// team is the ranks that some units are spread over. They meet in one group, or in the two of a hybrid.
type team struct {
	groups []*Group
	born   uint64 // orders the teams of a session, as they are ordered on the other ranks
	// hasShards says that even a pass under NoSync may take collectives.
	hasShards bool
	// params are numbered alike on all ranks, which make the same units in the same order.
	params []weak.Pointer[member]
	// unagreed says that passes under NoSync have left gradients, of which the other ranks do not know.
	unagreed bool
	// unchecked says, by a parameter's number, before how many more backward passes its replicas are compared.
	unchecked map[int]int
	// unspent has the exchanges of a call that failed. If it failed on this rank alone, the others are past them.
	unspent []exchanged
}

type exchanged struct {
	own []int
	all [][]int
}

// join makes a unit's parameters those of a team, unless it has one rank.
func (d *distributor) join(u *Unit) {
	groups := slices.DeleteFunc([]*Group{u.Shard, u.Replicate}, func(g *Group) bool { return g == nil })
	if len(groups) == 0 {
		return
	}
	first := groups[0]
	i := slices.IndexFunc(first.teams, func(t *team) bool { return slices.Equal(t.groups, groups) })
	if i < 0 {
		i = len(first.teams)
		first.teams = append(first.teams, &team{groups: groups, born: d.teams.Add(1), unchecked: map[int]int{}})
	}
	first.teams[i].add(u)
	first.adopt(u)
}

// add numbers a unit's parameters, which may have been another team's.
func (t *team) add(u *Unit) {
	old, first := u.team, u.first
	u.team, u.first, t.hasShards = t, len(t.params), t.hasShards || u.Shard != nil
	for i, p := range u.params {
		t.params = append(t.params, weak.Make(p))
		if old != nil {
			old.params[first+i] = weak.Pointer[member]{}
			if passes := old.unchecked[first+i]; passes > 0 {
				t.unchecked[p.number()] = passes
			}
		}
	}
}

// Enclose notes that other units lie within this one. A backward pass that reaches any of them then meets the teams of all,
// since other ranks may reach those. Units that span the whole job become one team, so that they keep one order.
func Enclose(s *engine.Session, u *Unit, inner []*Unit) {
	var related []*team
	var whole *team
	units := append([]*Unit{u}, inner...)
	for _, each := range units {
		if each.team != nil && each.team != whole && each.team.size() == jobSize(s) {
			if whole == nil {
				whole = each.team
			} else {
				whole.add(each)
			}
		}
		if each.team != nil && !slices.Contains(related, each.team) {
			related = append(related, each.team)
		}
	}
	for _, each := range units {
		each.related, each.nested = related, each != u
	}
}

// number is a parameter's place in its team.
func (p *member) number() int { return p.unit.first + p.part }

// param finds the parameter that another rank speaks of.
func (t *team) param(number int) *member {
	if number < len(t.params) {
		if p := t.params[number].Value(); p != nil {
			return p
		}
	}
	fault.Fail("backward", "another rank uses a model that this one no longer has")
	return nil
}

func (t *team) size() int {
	size := 1
	for _, g := range t.groups {
		size *= g.Comm.Size()
	}
	return size
}

// rank is this rank's index in the result of exchange.
func (t *team) rank() (rank int) {
	for _, g := range slices.Backward(t.groups) {
		rank = rank*g.Comm.Size() + g.Comm.Rank()
	}
	return rank
}

// exchange gives every rank each rank's numbers. It runs at once, on the host, even in a trace, and does not wait for
// the device. A call that is tried again gets the answers of the one that failed, for as long as it asks the same.
func (t *team) exchange(c context, label string, own []int) [][]int {
	e := exchanged{own: own}
	if len(t.unspent) > 0 && slices.Equal(t.unspent[0].own, own) {
		e, t.unspent = t.unspent[0], t.unspent[1:]
	} else {
		t.unspent = nil
		e.all = t.exchangeNow(label, own)
	}
	c.OnFailure(func() { t.unspent = slices.Insert(t.unspent, 0, e) })
	return e.all
}

func (t *team) exchangeNow(label string, own []int) (all [][]int) {
	message := binary.AppendVarint(nil, int64(len(own)))
	for _, n := range own {
		message = binary.AppendVarint(message, int64(n))
	}
	for _, g := range t.groups {
		messages, err := g.Owner.Exchange(label, message)
		fault.Check("collective", err)
		message = slices.Concat(messages...)
	}
	next := func() int {
		n, size := binary.Varint(message)
		message = message[size:]
		return int(n)
	}
	for len(message) > 0 {
		numbers := make([]int, next())
		for i := range numbers {
			numbers[i] = next()
		}
		all = append(all, numbers)
	}
	return all
}

// union is the numbers that any rank has, in order.
func (t *team) union(c context, label string, own []int) []int {
	all := slices.Concat(t.exchange(c, label, own)...)
	slices.Sort(all)
	return slices.Compact(all)
}

// setUnagreed changes the flag, unless the call fails.
func (t *team) setUnagreed(c context, unagreed bool) {
	if t.unagreed != unagreed {
		t.unagreed = unagreed
		c.OnFailure(func() { t.unagreed = !unagreed })
	}
}

// Ranks is how many ranks a parameter's unit spreads it over.
func Ranks(p *engine.Param) int { return SharersOf(p).Count() }

// OnAllRanks turns a Bool into whether it holds on every rank that shares any of the parameters.
func OnAllRanks(c *engine.Context, params []*engine.Param, condition ir.Val) ir.Val {
	for _, g := range pipelinesOf(params) {
		condition = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations), Reduction: ir.RankMin}, condition)
	}
	return reduceOver(c, params, condition, ir.RankMin, func(u *Unit) [2]*Group { return [2]*Group{u.Shard, u.Replicate} })
}

// AlikeOnReplicas gives the parameters' replicas the same bits of a sum that each has computed. Its last digits depend on
// the processor, and on what else is in the rank's graph.
func AlikeOnReplicas(c *engine.Context, params []*engine.Param, sum ir.Val) ir.Val {
	return reduceOver(c, params, sum, ir.RankMax, func(u *Unit) [2]*Group { return [2]*Group{u.Replicate} })
}

func reduceOver(c *engine.Context, params []*engine.Param, x ir.Val, by ir.Reduction, groups func(*Unit) [2]*Group) ir.Val {
	done := []*Group{nil}
	for _, p := range params {
		u := UnitOf(p)
		if u == nil || u.Shard == nil && u.Replicate == nil {
			continue
		}
		for _, g := range groups(u) {
			if !slices.Contains(done, g) {
				x, done = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations), Reduction: by}, x), append(done, g)
			}
		}
	}
	return x
}
