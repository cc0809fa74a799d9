package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// findSumRuns returns, by its last addition, each long run of additions of small sums down columns. An unrolled recurrence leaves one for the
// gradient of a bias. A run has no collective in it.
func findSumRuns(g *ir.Graph, uses useCounts) map[*ir.Node][]*ir.Node {
	const largestTerm, longestRun = 1 << 20, 64
	runs, interrupted := map[*ir.Node][]*ir.Node{}, 0
	for _, n := range g.Nodes {
		if n.Op == ir.MatMul && !isLate(n) || n.Op.IsCollective() {
			interrupted = n.ID
		}
		if n.Op != ir.Add {
			continue
		}
		if sum := uses.sole(n.In[1]); sum == nil || !sum.Is(ir.Sum) || sum.Node.Attrs.Axis != 0 || sum.Node.In[0].Of.Elements() > largestTerm {
			continue
		}
		run := runs[n.In[0].Node]
		if len(run) > 0 && len(run) < longestRun && uses[n.In[0]] == 1 && run[0].ID > interrupted {
			delete(runs, n.In[0].Node)
		} else {
			run = nil
		}
		runs[n] = append(slices.Clip(run), n)
	}
	for n, run := range runs {
		if len(run) < fewestProducts {
			delete(runs, n)
		}
	}
	return runs
}

// sumTogether makes all the terms of a run, and then adds them in their order. No position waits for them, and a GPU makes them in one launch.
func (r *rewriter) sumTogether(run []*ir.Node) *ir.Value {
	var again func(v *ir.Value) *ir.Value
	again = func(v *ir.Value) *ir.Value {
		if n := v.Node; n.Op == ir.Reshape || n.Op == ir.Sum || lower.IsWidening(n) {
			return r.add(n.Op, &n.Attrs, again(n.In[0]))[0]
		}
		return r.value(v)
	}
	terms := make([]*ir.Value, len(run))
	for i, n := range run {
		terms[i] = again(n.In[1])
	}
	total := r.value(run[0].In[0])
	for _, term := range terms {
		total = r.add(ir.Add, &run[0].Attrs, total, term)[0]
	}
	return total
}
