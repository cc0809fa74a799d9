package lower

import (
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// isFill reports whether the step only writes one number.
func (s *step) isFill() bool {
	k, ok := s.kernel.(*plan.Loop)
	return ok && len(k.Args) == 1 && len(k.Instrs) == 1 && k.Instrs[0].Kind == loop.Const
}

// postponeTables puts off the dense gradient of a table, which is a fill and a scatter of fewer rows, until a step uses it or changes what
// it reads. A model with many tables then holds one at a time, and its optimizer finds that in the cache.
func (p *program) postponeTables() {
	fills, lastUse := map[*step]int{}, map[*buffer]int{}
	for i, s := range p.steps {
		if k, ok := s.kernel.(*plan.Scatter); ok && k.Count < k.Size {
			if before, ok := lastUse[s.args[0].buffer]; ok && p.steps[before].isFill() {
				fills[s] = before
			}
		}
		for _, a := range s.args {
			lastUse[a.buffer] = i
		}
	}
	if len(fills) == 0 {
		return
	}
	// Going backwards, these have the place of the next step that uses each buffer, and of the next that writes it.
	used, written := map[*buffer]int{}, map[*buffer]int{}
	next := func(places map[*buffer]int, b *buffer) int {
		if place, ok := places[b]; ok {
			return place
		}
		return len(p.steps)
	}
	ahead, moved := make([][]*step, len(p.steps)+1), make([]bool, len(p.steps))
	for i := len(p.steps) - 1; i >= 0; i-- {
		s := p.steps[i]
		if fill, ok := fills[s]; ok {
			place := min(next(used, s.args[0].buffer), next(written, s.args[1].buffer), next(written, s.args[2].buffer))
			ahead[place], moved[fill], moved[i] = append(ahead[place], p.steps[fill], s), true, true
		}
		for _, a := range s.args {
			used[a.buffer] = i
			if a.written {
				written[a.buffer] = i
			}
		}
	}
	var steps []*step
	for i, s := range p.steps {
		steps = append(steps, ahead[i]...)
		if !moved[i] {
			steps = append(steps, s)
		}
	}
	p.steps = append(steps, ahead[len(p.steps)]...)
}
