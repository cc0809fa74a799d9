package train

import (
	"sync"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/nn"
)

// rehearsal is what a fake trainer did in an update, and so what the real one will need.
type rehearsal struct {
	plans []*plan.Plan
	reads []bool // by parameter
}

func rehearsalOf(fake *Trainer, update observedUpdate) (r rehearsal) {
	seen := map[*plan.Plan]bool{}
	for _, run := range update.runs {
		if !seen[run.Plan] {
			seen[run.Plan], r.plans = true, append(r.plans, run.Plan)
		}
	}
	for _, p := range nn.Params(fake.Model) {
		r.reads = append(r.reads, bridge.Param(p).Var().HasValue())
	}
	return r
}

// compileAhead has the device compile a rehearsal's kernels in the background, which on a GPU takes about as long as reading
// the weights. The step's own plans then find them ready. A failure is left for the step to meet again and report.
func (t *Trainer) compileAhead(r rehearsal) {
	var compiling sync.WaitGroup
	device := bridge.Session(t.session).Executor().Device
	compiling.Go(func() {
		for _, p := range r.plans {
			_, _ = device.Load(p)
		}
	})
	t.settle = sync.OnceFunc(func() {
		defer compiling.Wait() // products are timed on a card that does nothing else
		if t.recipe.Offload {  // where a weight goes is then the step's choice
			return
		}
		_ = sherd.Try(func() {
			for i, p := range nn.Params(t.Model)[:len(r.reads)] {
				if r.reads[i] {
					bridge.Param(p).Var().Materialise()
				}
			}
		})
	})
}
