package lower

import (
	"cmp"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/plan"
)

// fewestAside is the size of a step's arguments from which it repays the forking.
const fewestAside = 1 << 21

// putAside marks the products and convolutions that may run beside the loops after them, as a weight's gradient may, and keeps
// their operands until those are done. That pays only where the loops pause for a sum to be finished, as a batch norm's do.
func (p *program) putAside() {
	for i, s := range p.steps {
		if !s.multiplies() || s.done != i || s.elements() < fewestAside {
			continue
		}
		first := i + 1
		if first < len(p.steps) && p.steps[first].multiplies() { // the layer's other gradient
			first++
		}
		end := first
		for end < len(p.steps) && p.steps[end].isLoop() {
			end++
		}
		if end < len(p.steps) && pauses(p.steps[first:end]) && !slices.ContainsFunc(p.steps[i+1:end], s.feeds) && (i == 0 || !p.steps[i-1].aside) {
			s.aside, s.done = true, end-1
		}
	}
}

// pauses reports whether one of some loops waits for a far smaller one that sums columns.
func pauses(loops []*step) bool {
	const small = 16
	points := func(s *step) int { return s.kernel.(*plan.Loop).NumRows() * s.kernel.(*plan.Loop).Cols }
	summed := map[*buffer]int{} // the points of such a loop that each follows from
	for _, s := range loops {
		least := math.MaxInt
		for _, a := range s.args {
			least = min(least, cmp.Or(summed[a.buffer.resolved()], least))
		}
		if least <= points(s)/small {
			return true
		}
		if s.kernel.(*plan.Loop).Group > 0 {
			least = min(least, points(s))
		}
		for _, a := range s.args {
			if a.written {
				summed[a.buffer.resolved()] = least
			}
		}
	}
	return false
}

func (s *step) elements() (count int) {
	for _, a := range s.args {
		count += a.Elements()
	}
	return count
}

func (s *step) isLoop() bool {
	_, is := s.kernel.(*plan.Loop)
	return is
}

func (s *step) multiplies() bool {
	switch s.kernel.(type) {
	case *plan.MatMul, *plan.Conv:
		return true
	}
	return false
}

// feeds reports whether another step uses a buffer that this one writes.
func (s *step) feeds(other *step) bool {
	return slices.ContainsFunc(s.args, func(w access) bool {
		return w.written && slices.ContainsFunc(other.args, func(a access) bool { return a.buffer.resolved() == w.buffer.resolved() })
	})
}
