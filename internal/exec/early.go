package exec

import (
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// earlyResults are the small results that a run hands over part of the way through, as a loss is complete before the backward
// pass. A program that reads one then prepares its next call while a GPU still works on this one.
type earlyResults struct {
	steps   int    // that come before; zero if no result is early
	isEarly []bool // by output
	areAll  bool
}

// findEarlyResults picks the last point that completes a small result and leaves enough work to be worth a second launch.
func (e *Executable) findEarlyResults() (early earlyResults) {
	const leastSeconds, leastShare = 100e-6, 0.2
	forced := e.x.ForceHeadStarts.Load()
	if e.smallBytes == 0 || !e.x.Device.IsGPU() && !forced {
		return early
	}
	spans, total := e.Estimate(e.x.Device.Target())
	least := leastShare * total
	if !forced {
		least = max(least, leastSeconds)
	}
	complete := stepsToComplete(e.Plan)
	for i, base := range e.Outputs {
		if steps := complete[base]; e.small[i] >= 0 && steps < len(spans) && total-spans[steps].Start >= least {
			early.steps = max(early.steps, steps)
		}
	}
	if early.steps == 0 {
		return early
	}
	early.isEarly, early.areAll = make([]bool, len(e.Outputs)), true
	for i, base := range e.Outputs {
		if e.small[i] >= 0 {
			early.isEarly[i] = complete[base] <= early.steps
			early.areAll = early.areAll && early.isEarly[i]
		}
	}
	return early
}

// stepsToComplete says, for each base, after how many steps nothing writes it any more. A collective writes until a wait ends it.
func stepsToComplete(p *plan.Plan) []int {
	complete := make([]int, p.Bases)
	var awaited [plan.Lanes]int // how many steps it takes for the latest collective so far, going back, to end
	for lane := range awaited {
		awaited[lane] = len(p.Steps)
	}
	waits := map[int]int{}
	for i := len(p.Steps) - 1; i >= 0; i-- {
		step, steps := &p.Steps[i], i+1
		if wait, is := step.Kernel.(*plan.Wait); is {
			waits[wait.Start] = steps
		} else if passes.IsCollective(step) {
			lane := p.LaneOf(i)
			if own, has := waits[i]; has {
				awaited[lane] = min(awaited[lane], own)
			}
			steps = awaited[lane]
		}
		for arg := range step.Touches {
			if arg.Written {
				complete[arg.Base] = max(complete[arg.Base], steps)
			}
		}
	}
	return complete
}
