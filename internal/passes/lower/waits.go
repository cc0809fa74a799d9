package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// ScattersInFlight bounds the buckets that are being scattered at once, since each holds a unit's whole gradients.
const ScattersInFlight = 2

// IsScatteredBucket reports whether a node counts towards ScattersInFlight.
func IsScatteredBucket(n *ir.Node) bool { return n.Op == ir.ReduceScatter && n.Serves(ir.ReduceGrads) }

// IsMove reports whether a node takes activations to other ranks of a mesh, or tokens to their experts.
func IsMove(n *ir.Node) bool {
	return n.Op.IsCollective() && (n.Attrs.Has(ir.Moves) || n.Op.Pattern().Counted)
}

func (s *step) collective() *plan.Collective {
	c, _ := s.kernel.(*plan.Collective)
	return c
}

// assignLanes gives each group the lane that suits what the plan does with it. Two stages may also sum their loss or a tied gradient
// in their group, which must not put their transfers before a mesh's moves.
func (p *program) assignLanes() {
	byPrecedence := []plan.Lane{plan.MovesLane, plan.StagesLane, plan.MovesLane, plan.GradientsLane, plan.WeightsLane}
	kinds := make([]int, len(p.groups))
	for _, s := range p.steps {
		if c := s.collective(); c != nil {
			n := s.nodes[0]
			isTransfer, isMove := n.Op == ir.BroadcastFrom, IsMove(n)
			isOther := n.Serves(ir.Activations) && !isTransfer && !isMove
			suits := []bool{isOther, isTransfer && !isMove, isMove && n.Serves(ir.Activations), n.Serves(ir.ReduceGrads), true}
			kinds[c.Group] = max(kinds[c.Group], slices.Index(suits, true))
		}
	}
	for _, s := range p.steps {
		if c := s.collective(); c != nil {
			c.Lane = byPrecedence[kinds[c.Group]]
		}
	}
}

// insertWaits waits for each collective as late as it can. One that needs another lane's result follows that, and holds up no kernel.
func (p *program) insertWaits() {
	var steps []*step
	var started [plan.RankLanes][]*step
	var ended, all plan.Progress
	var scatters []plan.Progress
	// These say what has ended once a buffer's writers have, or all its users.
	writers, users := map[*buffer]plan.Progress{}, map[*buffer]plan.Progress{}
	note := func(in map[*buffer]plan.Progress, b *buffer, more plan.Progress) {
		more.Join(in[b])
		in[b] = more
	}
	waitFor := func(needed plan.Progress) {
		for lane, count := range needed {
			if count > ended[lane] {
				steps, ended[lane] = append(steps, &step{kernel: &plan.Wait{}, awaited: started[lane][count-1]}), count
			}
		}
	}
	for _, s := range p.steps {
		c := s.collective()
		var needed plan.Progress
		for _, a := range s.args {
			needed.Join(writers[a.buffer])
			if c != nil && c.Op.Pattern().InPlace() { // it may come to overwrite its operand
				needed.Join(users[a.buffer])
			}
		}
		if c == nil {
			waitFor(needed)
			steps = append(steps, s)
			continue
		}
		if earlier := started[c.Lane]; len(earlier) > 0 {
			needed.Join(earlier[len(earlier)-1].collective().After)
		}
		started[c.Lane] = append(started[c.Lane], s)
		c.After, needed[c.Lane] = needed, len(started[c.Lane])
		if IsScatteredBucket(s.nodes[0]) {
			scatters = append(scatters, needed)
			if len(scatters) > ScattersInFlight {
				waitFor(scatters[len(scatters)-1-ScattersInFlight])
			}
		}
		steps = append(steps, s)
		all.Join(needed)
		for _, a := range s.args {
			note(users, a.buffer, needed)
			if a.written {
				note(writers, a.buffer, needed)
			}
		}
	}
	waitFor(all)
	p.steps = steps
}

// findLifetimes sets the steps of every buffer that is used, and returns them in the order of their first use.
func (p *program) findLifetimes() (used []*buffer) {
	var pending [plan.RankLanes][]*step
	for i, s := range p.steps {
		s.done, s.aside = i, false
		if c := s.collective(); c != nil {
			pending[c.Lane] = append(pending[c.Lane], s)
		} else if s.awaited != nil {
			own := &pending[s.awaited.collective().Lane]
			ended := slices.Index(*own, s.awaited) + 1
			for _, c := range (*own)[:ended] {
				c.done = i
			}
			*own = (*own)[ended:]
		}
	}
	for i := len(p.steps) - 2; i >= 0 && p.target.Joins != nil; i-- {
		if p.target.Joins(p.steps[i].kernel, p.steps[i+1].kernel) {
			p.steps[i].done = p.steps[i+1].done
		}
	}
	if p.target.Branches {
		p.putAside()
	}
	seen := map[*buffer]bool{}
	for _, b := range p.inputs {
		b.last, b.busy = -1, -1
	}
	for i, s := range p.steps {
		for j := range s.args {
			b := s.args[j].buffer.resolved()
			s.args[j].buffer = b
			if b == nil {
				continue
			}
			if !seen[b] {
				seen[b], b.first, b.busy, used = true, i, i, append(used, b)
				b.firstArgs, b.lastArgs = b.firstArgs[:0], b.lastArgs[:0]
			}
			if b.first == i {
				b.firstArgs = append(b.firstArgs, j)
			}
			if b.last != i {
				b.lastArgs = b.lastArgs[:0]
			}
			b.lastArgs = append(b.lastArgs, j)
			b.last, b.busy = i, max(b.busy, s.done)
		}
	}
	return used
}
