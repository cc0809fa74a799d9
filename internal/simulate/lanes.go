package simulate

import (
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// lane is the collectives that a run has started in one. The first placed of them have their spans, and the first awaited have
// been waited for.
type lane struct {
	started         []*collective
	placed, awaited int
	arrived         bool // at the meeting of the first that is not placed
}

// HasLanes reports whether collectives of different lanes run at once, as on a GPU.
func (h *Hardware) HasLanes() bool { return h.Device != "cpu" }

func (s Simulation) laneOf(w *walker, k *plan.Collective) *lane {
	if !s.HasLanes() {
		return &w.lanes[0]
	}
	return &w.lanes[k.Lane]
}

func (s Simulation) queue(w *walker, k *plan.Collective, c *collective) {
	own := s.laneOf(w, k)
	if s.HasLanes() {
		for other, count := range k.Follows(len(own.started)) {
			c.follows = append(c.follows, w.lanes[other].started[count-1])
		}
	} else {
		c.follows = own.started[max(len(own.started)-1, 0):]
	}
	c.issued, own.started = w.clock, append(own.started, c)
}

// place gives a collective its span, or tells the others that this rank has reached it. It reports whether it did either.
func (w *walker) place() bool {
	for i := range w.lanes {
		if own := &w.lanes[i]; own.placed < len(own.started) && w.placeIn(own) {
			return true
		}
	}
	return false
}

func (w *walker) placeIn(own *lane) bool {
	c := own.started[own.placed]
	start := c.issued
	for _, earlier := range c.follows {
		if earlier.span == nil {
			return false
		}
		start = max(start, earlier.span.End)
	}
	if m := c.meeting; m != nil {
		if !own.arrived {
			m.missing, m.start, own.arrived = m.missing-1, max(m.start, start), true
			return true
		} else if m.missing > 0 {
			return false
		}
		start = m.start
	}
	c.span, own.placed, own.arrived = &w.Spans[c.run][c.step], own.placed+1, false
	*c.span = passes.Span{Start: start, End: start + c.Seconds}
	for i := range w.lanes {
		if other := &w.lanes[i]; other != own {
			other.share(c)
		}
	}
	return true
}

// share has a collective of another lane divide the links with those that run beside it. While two ask more of a link than it
// has, each delays the other by the excess.
func (l *lane) share(c *collective) {
	free := 0.0
	for _, other := range l.started[l.awaited:l.placed] {
		late := max(free-other.span.Start, 0)
		other.span.Start, other.span.End = other.span.Start+late, other.span.End+late
		both := min(other.span.End, c.span.End) - max(other.span.Start, c.span.Start)
		delay := max(both, 0) * max(c.Within+other.Within-1, c.Between+other.Between-1, 0)
		c.span.End += delay
		other.span.End += delay
		free = other.span.End
	}
}

// wait charges each moment to the collective that holds the lane then, which may not be the one that is wanted.
func (s Simulation) wait(w *walker, step int) bool {
	own := s.laneOf(w, w.Runs[w.run].Plan.Steps[step].Kernel.(*plan.Collective))
	end := own.awaited
	for end < len(own.started) && own.started[end].step <= step {
		end++
	}
	if end > own.placed {
		return false
	}
	for _, c := range own.started[own.awaited:end] {
		s.charge(w, c.step, c.use, max(c.span.End-w.clock, 0))
	}
	own.awaited = end
	return true
}
