package lower

import "github.com/sherd-ml/sherd/internal/ir"

// EndsPhase marks, by node ID, the sums down columns after which a new kernel must begin, because later nodes spread their
// results over the rows again, as a batch norm does. No kernel can have both, so as at a step of its own, a cheap value is
// better computed again on the far side than stored.
func EndsPhase(g *ir.Graph) []bool {
	ends := make([]bool, len(g.Nodes))
	// By node ID: the latest such sum that it follows from, and how many elements that sum took.
	sums, points := make([]int, len(g.Nodes)), make([]int, len(g.Nodes))
	start, latest := 0, 0
	for _, n := range g.Nodes {
		switch {
		case IsOwnStep(n):
			start = n.ID
		case IsReduction(n) && goesDownColumns(n):
			latest, sums[n.ID], points[n.ID] = n.ID, n.ID, n.In[0].Of.Elements()
		case n.Out[0].Of.Elements() > 1:
			for _, v := range n.In {
				if from := v.Node.ID; sums[from] > start {
					sums[n.ID], points[n.ID] = max(sums[n.ID], sums[from]), max(points[n.ID], points[from])
				}
			}
			if sums[n.ID] > start && !n.Op.IsView() && n.Out[0].Of.Elements() >= points[n.ID] {
				ends[latest], start = true, latest
			}
		}
	}
	return ends
}
