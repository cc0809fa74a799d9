package report

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Part is a use of memory.
type Part int

// The parts.
const (
	Weights Part = iota
	Moments
	Gradients
	Gathered
	Activations
	Workspace
	Other
	partCount
)

func (p Part) String() string {
	return [partCount]string{"weights", "moments", "gradients", "gathered weights", "activations", "workspace", "other"}[p]
}

// Parts is bytes by part.
type Parts [partCount]int64

// Total is the bytes of all parts.
func (p *Parts) Total() (bytes int64) {
	for _, each := range p {
		bytes += each
	}
	return bytes
}

// Plan sums up the runs of one step.
type Plan struct {
	// Peak is the memory of the largest run, at the step where most of its arena is in use. The rest of the arena
	// counts as workspace.
	Peak Parts
	// Host is the most pinned memory of any run. Its arena, which may hold gradients too, counts as activations.
	Host                     Parts
	BytesOffloaded           int64
	Kernels, DistinctKernels int
	Collectives              map[string]int
	BytesSent                int64
	Savings                  passes.Savings // of the largest run
	Prediction               *Prediction    // may be nil

	target            *plan.Target
	runs              []exec.Observed
	peakRun, peakStep int
}

// NewPlan studies runs.
func NewPlan(runs []exec.Observed, target *plan.Target) *Plan {
	p := &Plan{Collectives: map[string]int{}, target: target, runs: runs}
	distinct := map[plan.Kernel]bool{}
	// Runs share an arena, so of two that hold the same memory the one that uses more of it is the larger.
	size := func(run *exec.Observed) []int64 {
		return []int64{run.Held.Total() + run.Fresh + run.Arenas, run.Plan.ArenaBytes}
	}
	for i := range runs {
		run := &runs[i]
		if slices.Compare(size(run), size(&runs[p.peakRun])) > 0 {
			p.peakRun = i
		}
		if host := run.OnHost; host.Total() > p.Host.Total() {
			p.Host = Parts{Weights: host[memory.WeightRole], Moments: host[memory.MomentRole], Activations: host[memory.NoRole]}
		}
		for j, step := range run.Plan.Steps {
			switch k := step.Kernel.(type) {
			case *plan.Collective:
				if k.Way != 0 {
					p.BytesOffloaded += k.ShareBytes()
					continue
				}
				p.Collectives[k.Name()]++
				p.BytesSent += run.Work(j).Bytes
			case *plan.Wait, *plan.Host:
			default:
				p.Kernels++
				distinct[k] = true
			}
		}
	}
	p.DistinctKernels = len(distinct)
	if len(runs) == 0 {
		return p
	}
	run := &runs[p.peakRun]
	if live := run.Live(); len(live) > 0 {
		p.peakStep = slices.Index(live, slices.Max(live))
	}
	p.Peak, p.Savings = partsByStep(run)[p.peakStep], run.Savings
	p.Peak[Workspace] += size(run)[0] - p.Peak.Total()
	return p
}

// partsByStep is the memory in use at each step of a run, and then after it.
func partsByStep(run *exec.Observed) []Parts {
	steps, gradients := make([]Parts, len(run.Plan.Steps)+1), parameterGradients(run.Graph)
	steps[0] = Parts{
		Weights: run.Held[memory.WeightRole], Moments: run.Held[memory.MomentRole],
		Gradients: run.Held[memory.GradientRole], Other: run.Held[memory.NoRole],
	}
	var fresh int64
	for _, out := range run.Graph.Outputs {
		if out.Over == ir.Fresh && gradients[out.Value] {
			fresh += out.Value.Of.Bytes()
		}
	}
	fresh = min(fresh, run.Fresh)
	steps[0][Gradients] += fresh
	steps[0][Activations] += run.Fresh - fresh
	for _, b := range run.Buffers {
		part := partOf(&b, gradients)
		steps[b.First][part] += b.Bytes
		steps[min(b.Last+1, len(steps)-1)][part] -= b.Bytes
	}
	for i := 1; i < len(steps); i++ {
		for part, bytes := range steps[i-1] {
			steps[i][part] += bytes
		}
	}
	return steps
}

func partOf(b *lower.Buffer, gradients map[*ir.Value]bool) Part {
	if len(b.Values) == 0 {
		return Workspace
	}
	switch v := b.Values[0]; {
	case v.Node.Serves(ir.GatherParams):
		return Gathered
	case gradients[v]:
		return Gradients
	case phaseOf(v.Node) == ir.Update:
		return Workspace
	}
	return Activations
}

// parameterGradients tells the gradients of parameters from those of activations: they reach the optimizer, a
// reduction or an output with no further product.
func parameterGradients(g *ir.Graph) map[*ir.Value]bool {
	found := map[*ir.Value]bool{}
	mark := func(values ...*ir.Value) {
		for _, v := range values {
			if phaseOf(v.Node) == ir.Gradient {
				found[v] = true
			}
		}
	}
	for _, out := range g.Outputs {
		mark(out.Value)
	}
	for _, n := range slices.Backward(g.Nodes) {
		switch {
		case phaseOf(n) == ir.Update, n.Serves(ir.ReduceGrads):
			mark(n.In...)
		case len(n.Out) == 0 || !found[n.Out[0]]:
		case n.Op == ir.MatMul:
			mark(n.In[2:]...)
		case n.Op == ir.ScaledMatMul:
			mark(n.In[min(4, len(n.In)):]...)
		case n.Op == ir.ScaledGrouped && n.Attrs.Has(ir.TransposeLeft):
			mark(n.In[5:]...)
		case n.Op == ir.GroupedOuter:
			mark(n.In[3:]...)
		case n.Op == ir.ScatterAdd:
			mark(n.In[0])
		case n.Op.IsView() || n.Op.IsElementwise() || n.Op == ir.Concat:
			mark(n.In...)
		}
	}
	return found
}
