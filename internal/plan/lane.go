package plan

import "iter"

// Lane is a queue of collectives, which run in order, and beside those of other lanes.
//
// A plan keeps each group in one lane, and all ranks start their collectives in one order. So the earliest that has not ended is
// first in its lane on every member, and no ranks wait in a circle. That needs room on a card for a kernel of each lane at once,
// which is why groups share a few lanes. A device may also run all lanes as one, in the plan's order.
type Lane uint8

// The lanes. Those from RankLanes on are for transfers, which involve no other rank.
const (
	MovesLane     Lane = iota // activations, which the next kernels mostly wait for
	WeightsLane               // groups that gather parameters, and reduce their gradients
	GradientsLane             // groups that only reduce gradients, often over slower links
	StagesLane                // groups that send and receive
	toHostLane
	fromHostLane
	Lanes

	RankLanes = toHostLane
)

// Progress counts, for each lane between ranks, some of a plan's collectives from its first.
type Progress [RankLanes]int

// Join raises each count to another's.
func (p *Progress) Join(other Progress) {
	for lane, count := range other {
		p[lane] = max(p[lane], count)
	}
}

// Follows yields the lanes in which a collective follows any, and how many. It is given how many come before it in its own.
func (c *Collective) Follows(earlier int) iter.Seq2[Lane, int] {
	return func(yield func(Lane, int) bool) {
		for lane, count := range c.After {
			if count > 0 && Lane(lane) != c.Lane && !yield(Lane(lane), count) {
				return
			}
		}
		if earlier > 0 {
			yield(c.Lane, earlier)
		}
	}
}

// LaneOf is that of the collective at a step.
func (p *Plan) LaneOf(step int) Lane { return p.Steps[step].Kernel.(*Collective).Lane }

// Ends has, for each step, the last during which it uses its memory. For a collective that is the first wait that covers it.
func (p *Plan) Ends() []int {
	ends := make([]int, len(p.Steps))
	var pending [Lanes][]int
	for i, s := range p.Steps {
		ends[i] = i
		switch k := s.Kernel.(type) {
		case *Collective:
			pending[k.Lane] = append(pending[k.Lane], i)
		case *Wait:
			for own := &pending[p.LaneOf(k.Start)]; len(*own) > 0 && (*own)[0] <= k.Start; *own = (*own)[1:] {
				ends[(*own)[0]] = i
			}
		}
	}
	return ends
}
