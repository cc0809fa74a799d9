package shard

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
)

// order is the one sequence in which ranks that differ take the events of a backward pass. A gradient is still reduced
// as soon as every rank that has one has finished it.
type order struct {
	turns []turn
	// A parameter's turn may be taken once this rank has finished it, or at once if it is absent from this rank's pass.
	finished, absent map[*member]bool
	// late puts all reductions off to the end. The orders of two teams say nothing about each other.
	late bool
}

// turn is an event of some rank.
type turn struct {
	event
	own int // its index in this rank's list, or -1; unused where a parameter finishes
}

// keepOneOrder has the ranks exchange their events, and prepares the pass for those that only others have.
func (b *backwardPass) keepOneOrder(a *agreement, late bool) {
	a.events = slices.DeleteFunc(a.events, func(e event) bool { return e.kind == meets && meanOf(e.at) != nil && meanOf(e.at).over == nil })
	var own []int
	for _, e := range a.events {
		own = append(own, int(e.kind), e.number)
	}
	var lists [][]event
	for _, numbers := range a.team.exchange(b.context, "the order of a backward pass", own) {
		var list []event
		for pair := range slices.Chunk(numbers, 2) {
			list = append(list, event{kind: eventKind(pair[0]), number: pair[1]})
		}
		lists = append(lists, list)
	}
	a.order = &order{turns: merge(lists, a.team.rank()), finished: map[*member]bool{}, absent: map[*member]bool{}, late: late}
	if late {
		isLate := map[eventKind]int{finishes: 1}
		slices.SortStableFunc(a.order.turns, func(x, y turn) int { return isLate[x.kind] - isLate[y.kind] })
	}
	for _, each := range a.order.turns {
		if p := each.paramOf(a.team); each.kind == finishes && p.Reads == 0 {
			a.order.absent[p] = true
			b.expect(p.unit)
		}
	}
}

func (e event) paramOf(t *team) *member {
	if e.kind == meets {
		return nil
	}
	return t.param(e.number)
}

// merge returns an order that each rank can keep: its own gathers and meetings stay in order, and a parameter comes
// after all that any rank needs to finish it. It depends on the rank only in the field own.
func merge(lists [][]event, rank int) (turns []turn) {
	unfinished, progress, at := map[int]int{}, map[int]int{}, make([]int, len(lists))
	for _, e := range slices.Concat(lists...) {
		if e.kind == finishes {
			unfinished[e.number]++
		}
	}
	for {
		var finished []turn
		var wanted []event
		for r, list := range lists {
			for ; at[r] < len(list) && list[at[r]].kind == finishes; at[r]++ {
				number := list[at[r]].number
				progress[number] = max(progress[number], at[r]<<24/len(list))
				unfinished[number]--
				if unfinished[number] == 0 {
					finished = append(finished, turn{event: list[at[r]]})
				}
			}
			if at[r] < len(list) && !slices.Contains(wanted, list[at[r]]) {
				wanted = append(wanted, list[at[r]])
			}
		}
		// Ranks go at much the same pace, so a parameter comes where the last of them reaches it.
		slices.SortStableFunc(finished, func(x, y turn) int { return progress[x.number] - progress[y.number] })
		turns = append(turns, finished...)
		if len(wanted) == 0 {
			return turns
		}
		// A meeting waits for all. A gather is best taken when no rank would need it again later.
		early := func(e event) (ranks int) {
			for r, list := range lists {
				if slices.Index(list[at[r]:], e) > 0 {
					ranks++
				}
			}
			return ranks
		}
		next := turn{slices.MinFunc(wanted, func(x, y event) int { return cmp.Or(int(x.kind-y.kind), early(x)-early(y)) }), -1}
		for r, list := range lists {
			if at[r] < len(list) && list[at[r]] == next.event {
				if r == rank {
					next.own = at[r]
				}
				at[r]++
			}
		}
		turns = append(turns, next)
	}
}

// Before implements autograd.Reducer. It does what the agreed orders ask for before a node's visit.
// With nil it does the rest.
func (b *backwardPass) Before(n *engine.Node) {
	for _, a := range b.agreements {
		for o := a.order; o != nil && len(o.turns) > 0 && a.isDue(o.turns[0], n); {
			next := o.turns[0]
			o.turns = o.turns[1:]
			switch p := next.paramOf(a.team); next.kind {
			case finishes:
				b.tape.Step(nil, func() {
					if o.absent[p] && !p.IsSparse() {
						b.collect(p, b.zeroGrad(p).Hold())
					} else {
						b.collect(p, b.takeSum(p))
					}
				})
				b.tape.RunParamHooks()
			case regathers:
				b.tape.Step(nil, func() { a.regather(b.context, p.unit, next.own) })
			case meets:
				if next.own >= 0 { // what follows it must wait for the visit
					o = nil
				}
			}
		}
	}
}

func (a *agreement) isDue(next turn, n *engine.Node) bool {
	switch {
	case n == nil:
		return true
	case next.kind == finishes:
		p := a.team.param(next.number)
		return !a.order.late && (a.order.finished[p] || a.order.absent[p])
	}
	return next.own < 0 || a.events[next.own].at == n
}

// regather gathers a unit for one of this rank's events, or with -1 only for the other ranks.
func (a *agreement) regather(c context, u *Unit, own int) {
	params := c.gather(&unitUse{unit: u, fixed: true})
	if own >= 0 && a.events[own].use.loan.Supply(params) {
		return
	}
	for _, v := range params {
		v.Drop()
	}
}
