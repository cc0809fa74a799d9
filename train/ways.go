package train

import "github.com/sherd-ml/sherd/nn"

// A way trades time for memory where the compiler cannot, since it changes the collectives. It leaves results as they are.
type way struct {
	Parallel string
	// Repeats has the backward pass run each block again. The compiler repeats no collective, so under --tp, --cp and --ep it must keep
	// what those have brought, where this keeps a block's input alone.
	Repeats bool
}

func (w way) on(r Recipe) Recipe {
	r.Parallel, r.repeats = w.Parallel, w.Repeats
	return r
}

// ways lists those for some ranks, the quickest first. Under fsdp a pipeline would gather and reduce every weight for each micro-batch.
func (r Recipe) ways(ranks int) (list []way) {
	if r.isOpen && r.PipelineRanks > 1 && r.dataRanks(ranks)*max(r.ContextRanks, 1) > max(r.Replicas, 1) {
		list = append(list, way{Parallel: "zero2"})
	}
	list = append(list, way{Parallel: r.Parallel})
	if max(r.TensorRanks, r.ContextRanks, r.ExpertRanks) > 1 && !r.Offload {
		list = append(list, way{r.Parallel, true})
	}
	return list
}

func (t *Trainer) repeatBlocks() error {
	for i := 0; t.recipe.repeats && i < len(t.Model.Blocks); i++ {
		if err := nn.Checkpoint(t.session, t.Model.Blocks[i]); err != nil {
			return err
		}
	}
	return nil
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
	if w.Repeats {
		j.monitor.notef("memory: the backward pass runs each block again, with its collectives, to fit")
	}
	j.Parallel = w.Parallel
}
