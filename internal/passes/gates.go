package passes

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// addBiasesByGate adds a bias to each slice of a layer's result instead of the whole, where only pointwise ops read those slices, as with the
// gates of a cell. The sums then share the kernel of those ops.
func addBiasesByGate(g *ir.Graph, _ *Options) *ir.Graph {
	isGated := map[*ir.Value]bool{}
	for _, n := range g.Nodes {
		if n.Op == ir.Add && n.In[1].Is(ir.Broadcast) && !n.In[0].Is(ir.Broadcast) {
			isGated[n.Out[0]] = true
		}
		for _, v := range n.In {
			if n.Op != ir.Slice || n.Attrs.Flags != 0 || n.Attrs.Axis != v.Of.Rank()-1 {
				delete(isGated, v)
			}
			if v.Is(ir.Slice) && !n.Op.IsElementwise() {
				delete(isGated, v.Node.In[0])
			}
		}
	}
	for _, out := range g.Outputs {
		delete(isGated, out.Value)
	}
	if len(isGated) == 0 {
		return g
	}
	r := newRewriter(g)
	return r.rewrite(g.Nodes, func(n *ir.Node) []*ir.Value {
		if n.Op != ir.Slice || !isGated[n.In[0]] {
			return r.keep(n)
		}
		terms := r.operands(n.In[0].Node)
		return r.add(ir.Add, &n.In[0].Node.Attrs, r.add(ir.Slice, &n.Attrs, terms[0])[0], r.add(ir.Slice, &n.Attrs, terms[1])[0])
	})
}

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
