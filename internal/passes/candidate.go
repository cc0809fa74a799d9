package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// choice is one way to trade time for memory. None changes the collectives or their order, so ranks whose graphs or
// budgets differ need not agree.
type choice struct {
	chunks       int
	chunksMade   int // the chunk pass fills this in
	repeatLogits bool
	lateGathers  bool
	lean         bool              // so much is saved that each trade is made that costs next to no time
	dropped      []*ir.Value       // of the graph that the recompute pass is given
	apart        map[*ir.Site]bool // that pass fills this in, if it is not nil or the plan offloads; see lower.Options
}

// candidate is the plan for a choice.
type candidate struct {
	*Result
	choice  choice
	seconds float64
	// kept is the graph before anything is dropped, and final that after the last pass.
	kept, final stage
	drops       []drop // ranked when first needed
}

// build plans a choice that drops nothing. It returns nil if the plan would not meet the other ranks' collectives.
func (f *fitter) build(ch choice) *candidate {
	opts := f.opts
	opts.choice = ch
	return f.finish(f.shared.through(firstChosen, firstDropping, &opts), &opts)
}

// dropping plans a candidate's choice with some values computed again. It returns nil as build does.
func (f *fitter) dropping(base *candidate, drops []drop) *candidate {
	if len(drops) == 0 {
		return base
	}
	opts := f.opts
	opts.choice = base.choice
	for _, d := range drops {
		opts.choice.dropped = append(opts.choice.dropped, d.value)
	}
	return f.finish(base.kept, &opts)
}

// finish runs the last passes and lowers their graph. It returns nil if the effects differ from the plain plan's.
func (f *fitter) finish(kept stage, opts *Options) *candidate {
	c := &candidate{choice: opts.choice, kept: kept, final: kept.through(firstDropping, "", opts)}
	c.Result = planGraph(c.final, opts)
	if f.plain != nil && !slices.Equal(effectsOf(c.Result), effectsOf(f.plain.Result)) {
		return nil
	}
	_, c.seconds = c.Estimate(opts.Target)
	c.Savings = Savings{LogitChunks: c.choice.chunksMade, LateGathers: c.choice.lateGathers, Recomputed: len(c.choice.dropped)}
	for _, v := range c.choice.dropped {
		c.Savings.RecomputedBytes += v.Of.Bytes()
	}
	return c
}

// effectsOf lists a plan's collectives and calls of Go code, by the captured ops that they are.
func effectsOf(r *Result) (origins []int) {
	for i, step := range r.Plan.Steps {
		switch step.Kernel.(type) {
		case *plan.Collective, *plan.Host:
			origins = append(origins, r.Nodes[i][0].Origin)
		}
	}
	return origins
}

// stressed is the plan for Options.Stress.
func (f *fitter) stressed() *candidate {
	base := cmp.Or(f.build(choice{chunks: 2 + f.opts.Stress, repeatLogits: true, lateGathers: true}), f.plain)
	_, candidates := newDropper(base.kept.graph, base.Result, f.opts.Target)
	drops := f.dropsOf(base)
	for i := 0; i < len(candidates); i += f.opts.Stress {
		drops = append(drops, drop{value: candidates[i]})
	}
	return cmp.Or(f.dropping(base, drops), base)
}
