package plan

import (
	"fmt"
	"slices"
)

// Verify checks that every kernel is well formed, that arguments stay in the arena, and that no compute step touches
// memory that a collective in flight is using.
func (p *Plan) Verify() error {
	var inFlight []int
	checked := map[Kernel]bool{}
	for i, step := range p.Steps {
		for _, arg := range append(slices.Clip(step.Args), step.Workspace) {
			if arg.Base >= p.Bases || arg.Low < 0 || arg.Base == 0 && arg.High > p.ArenaBytes {
				return fmt.Errorf("step %d (%s) reaches outside its memory", i, step.Kernel.Name())
			}
		}
		switch k := step.Kernel.(type) {
		case *Collective:
			inFlight = append(inFlight, i)
			continue
		case *Wait:
			ended := slices.Index(inFlight, k.Start)
			if ended < 0 {
				return fmt.Errorf("step %d waits for step %d, which is not a collective in flight", i, k.Start)
			}
			inFlight = inFlight[ended+1:]
		case *Loop:
			if !checked[k] {
				if err := k.Verify(); err != nil {
					return fmt.Errorf("step %d: %w", i, err)
				}
				checked[k] = true
			}
		}
		for _, start := range inFlight {
			if step.conflictsWith(&p.Steps[start]) {
				return fmt.Errorf("step %d (%s) races with the %s at step %d", i, step.Kernel.Name(), p.Steps[start].Kernel.Name(), start)
			}
		}
	}
	if len(inFlight) > 0 {
		return fmt.Errorf("nothing waits for the collective at step %d", inFlight[0])
	}
	return nil
}

func (s *Step) conflictsWith(other *Step) bool {
	conflicts := func(a Arg) bool {
		return slices.ContainsFunc(other.Args, func(b Arg) bool {
			return a.Base == b.Base && a.Low < b.High && b.Low < a.High && (a.Written || b.Written)
		})
	}
	return slices.ContainsFunc(s.Args, conflicts) || conflicts(s.Workspace)
}
