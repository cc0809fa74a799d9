package shard

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/rng"
	"github.com/sherd-ml/sherd/internal/sparse"
)

// Ranks may reach different parameters in a backward pass, or the same in another order. So before a pass, the ranks of
// each team compare a digest of what they are about to do. If it is the same, as it nearly always is, the pass runs as
// it is. Otherwise they merge their lists into one order, which each then keeps, with zeros for what it does not reach.

// agreement is one team's part in a backward pass.
type agreement struct {
	team   *team
	units  []*Unit
	events []event // in this rank's order
	means  []*engine.Node
	order  *order // nil unless the ranks differ
}

// event is a point of a backward pass that may take a collective.
type event struct {
	kind eventKind
	// number is that of the parameter, or of the unit's first. reads is a digest of what was read of a unit.
	number, reads int
	at            *engine.Node // it comes before this node's visit
	use           *unitUse
}

type eventKind int

const (
	finishes  eventKind = iota // a parameter has its whole gradient
	regathers                  // a unit is gathered again
	meets                      // a node runs a collective of its own, which all ranks must have
)

// The fields of the message that opens an agreement. Those of each mean follow.
const (
	saysNoSync = iota
	saysDigest
	saysUnagreed
	saysUnchecked
	saysSeveralTeams
	saysMeans
)

// agree settles with the other ranks what the pass will reduce and gather, and in which order.
func (b *backwardPass) agree(root *engine.Value) {
	units := b.units
	if stage, isStage := root.Node().Note.(*Stage); isStage && len(units) == 0 {
		units = stage.Units
	}
	for _, u := range units {
		if u.team != nil {
			a := b.agreementOf(u.team)
			a.units = append(a.units, u)
		}
		for _, t := range u.related {
			b.agreementOf(t)
		}
	}
	b.listEvents()
	slices.SortFunc(b.agreements, func(x, y *agreement) int { return cmp.Compare(x.team.born, y.team.born) })
	for _, a := range b.agreements {
		// Replicas may take unequal numbers of passes under NoSync, and should not wait for each other in them.
		if !b.IsNoSync() || a.team.hasShards || len(a.events) > 0 {
			b.negotiate(a)
		}
	}
	// A graph drops the gathers of a forward pass whose result nothing needs, and that may now hold on some ranks only.
	if !root.IsReady() && b.Recording() && slices.ContainsFunc(b.agreements, func(a *agreement) bool { return a.order != nil }) {
		b.Keep(b.Slice(b.flatten(root.Hold()), 0, 0, 1).(*engine.Value))
	}
}

func (b *backwardPass) agreementOf(t *team) *agreement {
	for _, a := range b.agreements {
		if a.team == t {
			return a
		}
	}
	b.agreements = append(b.agreements, &agreement{team: t})
	return b.agreements[len(b.agreements)-1]
}

// listEvents gives each team's agreement the points of the tape that may take a collective, in the order of the pass.
func (b *backwardPass) listEvents() {
	averaging, reads, listed := b.averagingTeam(), map[*member]int{}, map[*unitUse]bool{}
	add := func(a *agreement, e event) { a.events = append(a.events, e) }
	combined := feedingCollectives(b.tape.Nodes)
	for _, n := range b.tape.Nodes {
		n.EachLoan(func(loan *engine.Loan) {
			if use := useOfLoan(loan); !listed[use] {
				listed[use] = true
				add(b.agreementOf(use.unit.team), event{regathers, use.unit.first, use.reads, n, use})
			}
		})
		switch {
		case n.Param != nil && Ranks(n.Param) > 1 && !b.IsNoSync():
			p := memberOf(n.Param)
			reads[p]++
			if reads[p] == p.Reads {
				add(b.agreementOf(p.unit.team), event{kind: finishes, number: p.number()})
			}
		case meanOf(n) != nil:
			meanOf(n).over = nil
			if averaging != nil && (meanOf(n).results == 1 || !combined[n]) { // else it is a statistic, as a norm takes
				averaging.means = append(averaging.means, n)
				add(averaging, event{kind: meets, at: n})
			}
		case n.Ranks() != nil:
			for _, a := range b.agreements {
				if slices.Contains(a.team.groups, n.Ranks().Comm.(*Group)) || n.Ranks().Size == jobSize(b.Session()) {
					add(a, event{kind: meets, at: n})
				}
			}
		}
	}
}

// negotiate is agree for one team.
func (b *backwardPass) negotiate(a *agreement) {
	t, own := a.team, b.opening(a)
	says := func(all [][]int, field int) bool {
		return slices.ContainsFunc(all, func(other []int) bool { return other[field] != 0 })
	}
	const label = "the start of a backward pass"
	all := t.exchange(b.context, label, own)
	for slices.ContainsFunc(all, func(other []int) bool { return other[saysNoSync] != own[saysNoSync] }) {
		if b.IsNoSync() { // the others have no such pass, and wait for this rank's last
			return
		}
		all = t.exchange(b.context, label, own)
	}
	if says(all, saysUnchecked) {
		t.compareReplicas(b.context)
	}
	if says(all, saysUnagreed) && !b.IsNoSync() {
		t.shareLeftovers(b)
	}
	a.pairMeans(b.context, all)
	if slices.ContainsFunc(all, func(other []int) bool { return other[saysDigest] != own[saysDigest] }) {
		t.compareHistories(b.context, a.units)
		b.keepOneOrder(a, says(all, saysSeveralTeams))
	}
}

// opening is what this rank tells its team before a pass: the fields named says..., and then those of each mean.
func (b *backwardPass) opening(a *agreement) []int {
	var digest uint64
	for _, u := range a.units {
		digest = rng.Key(digest, u.history)
	}
	for _, e := range a.events {
		digest = rng.Key(digest, uint64(e.kind), uint64(e.number), uint64(e.reads))
	}
	number := map[bool]int{true: 1}
	own := []int{
		saysNoSync: number[b.IsNoSync()], saysDigest: int(digest), saysUnagreed: number[a.team.unagreed],
		saysUnchecked: number[len(a.team.unchecked) > 0], saysSeveralTeams: number[len(b.agreements) > 1],
	}
	return a.describeMeans(own, b.tape.Nodes)
}

// shareLeftovers gives this rank zeros for each unreduced gradient that only others have, and reduces the rows of
// sparse parameters. Those travel under the complement of their numbers.
func (t *team) shareLeftovers(b *backwardPass) {
	c := b.context
	var own []int
	for number, each := range t.params {
		p := each.Value()
		if p != nil && c.Unreduced(p.Param) != nil {
			own = append(own, number)
		}
		if p != nil && sparse.HasUnreduced(c.Context, p.Param) {
			own = append(own, ^number)
		}
	}
	for _, number := range t.union(c, "the gradients left by NoSync", own) {
		if number < 0 {
			b.settleRows(t.param(^number))
		} else if p := t.param(number); c.Unreduced(p.Param) == nil {
			c.Scope(func() { c.AddUnreduced(p.Param, c.zeroGrad(p)) })
		}
	}
	t.setUnagreed(c, false)
}
