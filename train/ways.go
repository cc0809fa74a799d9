package train

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/simulate"
)

// A way trades time for memory where the compiler cannot, since it changes the collectives. It leaves results as they are.
type way struct {
	Parallel   string
	Interleave int
	// Recompute may be "full" where the user's was not. The compiler repeats no collective, so under --tp, --cp and --ep it must keep
	// what those have brought, where that keeps a block's input alone.
	Recompute string
}

func (s Setup) way() way { return way{s.Parallel, s.Interleave, s.Recompute} }

func (w way) on(r Recipe) Recipe {
	r.Parallel, r.Interleave, r.Recompute = w.Parallel, w.Interleave, w.Recompute
	return r
}

// gainsByRepeating reports whether full recomputation can free more than the compiler's own.
func (s Setup) gainsByRepeating() bool {
	return max(s.TensorRanks, s.ContextRanks, s.ExpertRanks) > 1 && !s.Offload && s.Recompute != "full"
}

// plainWays lists those for some ranks, the quickest first. Under fsdp a pipeline would gather and reduce every weight for each micro-batch.
func (r Recipe) plainWays(ranks int) (list []way) {
	if r.isOpen && r.PipelineRanks > 1 && r.dataRanks(ranks)*max(r.ContextRanks, 1) > max(r.Replicas, 1) {
		list = append(list, way{"zero2", r.Interleave, r.Recompute})
	}
	list = append(list, r.way())
	if r.gainsByRepeating() {
		list = append(list, way{r.Parallel, r.Interleave, "full"})
	}
	return list
}

// mostInterleave bounds one that is left open. Stages of fewer blocks are hard to balance, and leave the ranks' memory uneven.
func (r Recipe) mostInterleave() int {
	const fewestBlocks, most = 3, 8
	if r.Interleave > 0 || r.PipelineRanks <= 1 || !r.isCompiled() {
		return 1
	}
	return min(r.Source.Config.Layers/r.PipelineRanks/fewestBlocks, most)
}

// ways is plainWays as far as estimates speak for them, each after the interleave that is quickest in it. A plan that does not fit takes as
// long as one that does, so for a large load it leaves out the ways that are plainly too large, but for the last, and
// one that only just fits and would gain little.
func (r Recipe) ways(l load, ranks int) (list []way) {
	const worthIt, worthARisk, doubt, longEffort = 0.98, 0.03, 1.05, 200
	plain := r.plainWays(ranks)
	c, err := l.largest(r.dataRanks(ranks), l.microBatch)
	if err != nil || c.most == 0 || r.mostInterleave() <= 1 && (len(plain) == 1 || r.Memory == 0 || r.effort(c) < longEffort) {
		return plain
	}
	s, rows := &search{recipe: r, ranks: ranks, trains: true}, l.rowsAt(l.microBatch)
	s.prepare()
	if s.kinds == nil {
		return plain
	}
	taken, err := s.recipe.takeSample(slices.Max(s.kinds)+1, rows, true)
	if err != nil { // planning will say why
		return plain
	}
	estimate := func(w way) (_ simulate.Times, share float64) {
		e := &estimator{layout: w.on(r).layout().withOnes(), search: s, sample: taken, passes: c.most, follows: true}
		e.MicroBatch = rows
		times, _, least := e.estimate()
		if r.Memory > 0 {
			share = least / float64(r.Memory)
		}
		return times, share
	}
	for i, w := range plain {
		times, share := estimate(w)
		best, toBeat := w, times.Total()
		for other := (way{w.Parallel, 2, w.Recompute}); other.Interleave <= r.mostInterleave(); other.Interleave++ {
			if its, own := estimate(other); own <= 1 && its.Total() < worthIt*toBeat {
				best, toBeat = other, its.Total()
			}
		}
		if best != w {
			list = append(list, best)
		}
		isWorthATry := share <= doubt
		if isWorthATry && share > 1/doubt && w.Parallel != r.Parallel && r.effort(c) >= longEffort { // it may well fail
			next, _ := estimate(plain[i+1])
			isWorthATry = next[simulate.Weights]-times[simulate.Weights] > worthARisk*next.Total()
		}
		if canHalve := l.microBatch == 0 && rows > 1; isWorthATry || canHalve || r.Offload || i == len(plain)-1 {
			list = append(list, w)
		}
	}
	return list
}

// choose takes the first way in which the load fits, if need be in smaller micro-batches. The planner's shortages are those of the first.
func (p planner) choose(ways []way) (fit fitted, err error) {
	for i, w := range ways {
		p.recipe = w.on(p.recipe)
		if i > 0 {
			clear(p.shortages)
		}
		fit, err = p.halve(p.load.microBatch == 0 || i == len(ways)-1)
		if asShortage(err) == nil {
			break
		}
	}
	if err == nil && p.load.microBatch == 0 {
		return p.quickest(fit)
	}
	if asShortage(err) == nil && (err != nil || fit.MicroBatch == p.load.microBatch) {
		return fit, err
	}
	return fit, p.refusal(fit, err == nil)
}

func (j *job) noteWay(w way) {
	if w.Parallel != j.Parallel {
		j.monitor.notef("memory: each stage keeps its gathered weights through an update, as with --parallel %s", w.Parallel)
	}
	if w.Interleave != j.Interleave {
		j.monitor.notef("layout: each rank of the pipeline has %d stages, as with --interleave %[1]d", w.Interleave)
	}
	if w.Recompute != j.Recompute {
		j.monitor.notef("memory: the backward pass runs each block again, as with --recompute full, to fit")
	}
	j.Parallel, j.Interleave, j.Recompute = w.Parallel, w.Interleave, w.Recompute
}
