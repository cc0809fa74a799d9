package pipeline

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
)

// operationsPerElement is about how many operations of a product take as long as an element of any other op, once fused.
const operationsPerElement = 16

// costOf estimates an op's time, in operations of a product.
func costOf(op ir.Op, a *ir.Attrs, in []*ir.Type, out []ir.Type) float64 {
	if op.IsView() || op.IsSource() || len(out) == 0 {
		return 0
	}
	return passes.Operations(op, a, in, out) + operationsPerElement*float64(out[0].Elements())
}

// bytesOf estimates what an op leaves for the backward pass: about twice the results of products and attention.
func bytesOf(op ir.Op, a *ir.Attrs, in []*ir.Type, out []ir.Type) float64 {
	if len(out) == 0 || passes.Operations(op, a, in, out) == 0 {
		return 0
	}
	return 2 * float64(out[0].Bytes())
}

// Part is what a layer asks of its stage.
type Part struct {
	Cost float64 // its time
	// Held is the bytes of its weights, gradients and moments, and Saved those of a micro-batch's activations.
	Held, Saved float64
}

// Balance cuts a row of parts into runs, none empty, that lie on some ranks in turn. The costliest run is nearly as cheap as it can be.
// Of such cuts it takes that whose largest run takes least memory, and then the most even. It returns the run of each part.
func Balance(parts []Part, runs, ranks int) []int {
	const tolerance = 1.02 // the costs are no more exact
	total := make([]Part, len(parts)+1)
	for i, p := range parts {
		total[i+1] = Part{total[i].Cost + p.Cost, total[i].Held + p.Held, total[i].Saved + p.Saved}
	}
	mostCost, mostBytes := math.Inf(1), math.Inf(1)
	// cut finds the least value of a whole row within those limits, given what a run adds to that of those before it.
	cut := func(add func(before, cost, bytes float64) float64) (least float64, starts [][]int) {
		best := make([]float64, len(total)) // by the end of the runs so far
		for end := 1; end < len(total); end++ {
			best[end] = math.Inf(1)
		}
		for run := range runs {
			starts = append(starts, make([]int, len(total)))
			inFlight := float64(ranks - run) // micro-batches
			for end := len(parts); end >= 0; end-- {
				best[end] = math.Inf(1)
				for start := run; start < end; start++ {
					from, to := total[start], total[end]
					cost, bytes := to.Cost-from.Cost, to.Held-from.Held+inFlight*(to.Saved-from.Saved)
					if cost > mostCost || bytes > mostBytes {
						continue
					}
					if value := add(best[start], cost, bytes); value < best[end]*(1-1e-9) {
						best[end], starts[run][end] = value, start
					}
				}
			}
		}
		return best[len(parts)] * (1 + 1e-6), starts
	}
	mostCost, _ = cut(func(before, cost, _ float64) float64 { return max(before, cost) })
	if runs == ranks { // otherwise a rank's time and memory are those of several runs, which only even ones keep even
		mostCost *= tolerance
		mostBytes, _ = cut(func(before, _, bytes float64) float64 { return max(before, bytes) })
	}
	_, starts := cut(func(before, cost, _ float64) float64 { return before + cost*cost })
	runOf := make([]int, len(parts))
	for run, end := runs-1, len(parts); run >= 0; run, end = run-1, starts[run][end] {
		for i := starts[run][end]; i < end; i++ {
			runOf[i] = run
		}
	}
	return runOf
}
