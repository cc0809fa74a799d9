package train

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/pipeline"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/internal/simulate"
)

// rankPlan is what the first rank of a stage does, which stands for the stage's other ranks.
type rankPlan struct {
	rank    int
	own     *sherd.Plan
	params  int64
	stages  []int // by block; nil without a pipeline
	updates []observedUpdate
	rehearsal
}

// observedUpdate is the runs of a typical update, and its figures over all ranks.
type observedUpdate struct {
	runs   []simulate.Run
	tokens int64
	passes int // its micro-batches on a rank, of which an abridged plan has run only the first
}

// prediction is the mean time of an update.
type prediction struct {
	simulate.Times // of the busiest rank
	tokens         float64
	timelines      []simulate.Timeline // of the first update, for each rankPlan
	lanes          []report.Lane       // likewise, for each rank of a pipeline
}

// observe runs some typical updates on a fake trainer.
func (c calls) observe(t *Trainer) (observed []observedUpdate, err error) {
	count := 1
	if c.varies && c.whole == 0 {
		const mostUpdates, mostPasses = 12, 48
		count = min(max(mostPasses/max(c.most, 1), 1), mostUpdates)
	}
	updates, err := c.typical(count)
	if err != nil {
		return nil, err
	}
	for _, update := range updates {
		each, lengths := observedUpdate{tokens: update.Tokens, passes: len(update.MicroBatches)}, []int(nil)
		if c.whole > 0 {
			update.MicroBatches = update.MicroBatches[:min(c.most, each.passes)]
		}
		for _, batch := range update.MicroBatches {
			lengths = append(lengths, batch.Lengths...)
		}
		runs, err := bridge.Session(t.session).Executor().Observe(false, func() error { return c.take(t, update) })
		if err != nil {
			return nil, err
		}
		each.runs = withLengths(runs, lengths)
		observed = append(observed, each)
	}
	return observed, nil
}

// take trains on an update, or scores it if the load does not train.
func (c calls) take(t *Trainer, update data.Update) (err error) {
	if c.most > 0 {
		return freed(t.Update(update, 1e-4))
	}
	for _, batches := range t.calls(update.MicroBatches) {
		if err := freed(t.score(batches)); err != nil {
			return err
		}
	}
	return nil
}

func withLengths(observed []exec.Observed, lengths []int) (runs []simulate.Run) {
	for i := range observed {
		runs = append(runs, simulate.Run{Observed: &observed[i], Lengths: lengths})
	}
	return runs
}

// effort estimates the work to plan some calls, in passes of a dense block through the compiler.
func (r Recipe) effort(c calls) int {
	const ofExperts, rehearsalsInAPass = 4, 30
	blocks, ranks, passes := r.Source.Config.Layers, max(r.PipelineRanks, 1), max(c.most, len(c.scored))
	if r.Source.Config.Experts().Count > 0 {
		blocks *= ofExperts
	}
	if ranks == 1 {
		return blocks * min(passes, distinctPasses)
	}
	size := r.batchesInCall(passes)
	planned := ranks
	if c.whole > 0 {
		planned = min(ranks, abridgedRanks)
	}
	return blocks * planned * (size*min(ceilDiv(passes, size), distinctPasses)*rehearsalsInAPass/ranks + passes*(1+max(r.Interleave, 1))) / rehearsalsInAPass
}

// A pipeline's graphs grow with its micro-batches, and each rank has its own. Past mostEffort a plan is abridged: it compiles only
// abridgedRanks ranks, for as many micro-batches as fill the pipeline, and then follows the whole schedule with their passes' times.
const mostEffort, abridgedRanks = 1000, 3

// abridge shortens the calls of a large pipeline.
func (r Recipe) abridge(c calls) calls {
	if r.PipelineRanks <= 1 || c.most == 0 || r.effort(c) <= mostEffort {
		return c
	}
	return r.abridged(c)
}

func (r Recipe) abridged(c calls) calls {
	size := r.batchesInCall(c.most)
	enough := r.PipelineRanks + 1
	if r.Interleave > 1 {
		enough = 2 * ceilDiv(size, max(size/r.PipelineRanks, 1))
	}
	c.whole, c.most, c.scored = c.most, min(size, enough), nil
	return c
}

// plannedRanks lists the first rank of each stage. An abridged plan takes the first stage, the last, and the first with most blocks.
func (r Recipe) plannedRanks(c calls, ranks int) (list []int, err error) {
	stages := max(r.PipelineRanks, 1)
	for stage := range stages {
		list = append(list, stage*(ranks/stages))
	}
	if c.whole == 0 || stages <= abridgedRanks {
		return list, nil
	}
	blocks := make([]int, stages)
	err = withFakeTrainer(r, 0, ranks, io.Discard, func(t *Trainer) error {
		for _, stage := range t.pipeline.Stages() {
			blocks[stage%stages]++
		}
		return nil
	})
	return slices.Compact([]int{0, list[slices.Index(blocks, slices.Max(blocks[:stages-1]))], list[stages-1]}), err
}

// planRanks has a fake trainer for each planned rank fill in its plan. Several work at once.
func (r Recipe) planRanks(c calls, ranks int, warnings io.Writer, work func(*Trainer, *rankPlan) error) ([]rankPlan, error) {
	list, err := r.plannedRanks(c, ranks)
	if err != nil {
		return nil, err
	}
	plans := make([]rankPlan, len(list))
	return plans, inParallel(len(list), func(i int) error {
		plans[i].rank = list[i]
		own := warnings
		if i > 0 {
			own = io.Discard
		}
		return withFakeTrainer(r, list[i], ranks, own, func(t *Trainer) error {
			if t.pipeline != nil {
				plans[i].stages = t.pipeline.Stages()
			}
			return work(t, &plans[i])
		})
	})
}

// inParallel returns the error of the lowest index, whatever the timing. Each piece of work holds graphs, so only a few run at once.
func inParallel(count int, work func(i int) error) error {
	const most = 4
	var group errgroup.Group
	if count > abridgedRanks { // three long pieces on two cores would leave one of them idle for half the time
		group.SetLimit(min(runtime.GOMAXPROCS(0), most))
	}
	failures := make([]error, count)
	for i := range count {
		group.Go(func() error {
			if opErr := sherd.Try(func() { failures[i] = work(i) }); opErr != nil {
				failures[i] = opErr
			}
			return nil
		})
	}
	return cmp.Or(group.Wait(), cmp.Or(failures...))
}

// predict simulates the ranks' typical updates.
func (r Recipe) predict(c calls, ranks int, plans []rankPlan) (p prediction, err error) {
	s := r.simulation()
	if r.PipelineRanks > 1 {
		s.StageRanks = ranks / r.PipelineRanks
	}
	share := 1 / float64(len(plans[0].updates))
	for i, update := range plans[0].updates {
		var all []simulate.Rank
		for _, each := range plans {
			all = append(all, simulate.Rank{ID: each.rank, Runs: each.updates[i].runs})
		}
		var one prediction
		if c.whole > 0 {
			one, err = r.followSchedule(s, all, plans[0].stages, min(c.most, update.passes), update.passes)
		} else {
			one, err = together(s, all)
		}
		if err != nil {
			return p, err
		}
		if i == 0 {
			p.timelines, p.lanes = one.timelines, one.lanes
		}
		p.Add(one.Times, share)
		p.tokens += share * float64(update.tokens)
	}
	return p, nil
}

// together simulates every step of every stage.
func together(s simulate.Simulation, ranks []simulate.Rank) (p prediction, err error) {
	if p.timelines, err = s.Run(ranks...); err != nil {
		return p, err
	}
	var all []simulate.Times
	var seconds float64
	for i, each := range p.timelines {
		all, seconds = append(all, each.Times), max(seconds, each.Times.Total())
		if len(ranks) > 1 {
			p.lanes = append(p.lanes, report.LaneOf(fmt.Sprint("rank ", i), each))
		}
	}
	p.Times = busiest(all, seconds)
	return p, nil
}

// busiest is the times of the rank that waits least for other stages, in a step of some length.
func busiest(all []simulate.Times, seconds float64) simulate.Times {
	busy := func(t simulate.Times) float64 { return t.Total() - t[simulate.Stages] }
	times := slices.MaxFunc(all, func(a, b simulate.Times) int { return cmp.Compare(busy(a), busy(b)) })
	times[simulate.Stages] = max(seconds-busy(times), 0)
	return times
}

// passTimes is a rank's time for one micro-batch, and what it takes once in an update.
type passTimes struct{ forward, backward, once simulate.Times }

// phaseTimes is that of the phase in which a step lies.
func (p *passTimes) phaseTimes(run simulate.Run, step int) *simulate.Times {
	nodes := run.Nodes[step]
	if len(nodes) == 0 || nodes[len(nodes)-1].Site == nil {
		return &p.once
	}
	switch nodes[len(nodes)-1].Site.Phase {
	case ir.Forward:
		return &p.forward
	case ir.Update:
		return &p.once
	}
	return &p.backward
}

// followSchedule takes the passes' times from some ranks that have each run a few micro-batches alone, and lays out the whole
// schedule with them. The other ranks take as long for a block as the last but one of those.
func (r Recipe) followSchedule(s simulate.Simulation, ranks []simulate.Rank, stageOf []int, planned, passes int) (p prediction, err error) {
	count, size := r.PipelineRanks, r.batchesInCall(passes)
	blocks, ofRank := make([]float64, count*max(r.Interleave, 1)), make([]float64, count)
	for _, stage := range stageOf {
		blocks[stage]++
		ofRank[stage%count]++
	}
	times, costs := map[int]*passTimes{}, pipeline.Costs{Forward: make([]float64, len(blocks)), Backward: make([]float64, len(blocks))}
	var sent float64
	costs.Transfer = func(from, to int) float64 {
		return s.Collective(ir.BroadcastFrom, sent, s.GroupOf([]int{from * s.StageRanks, to * s.StageRanks}))
	}
	for _, rank := range ranks {
		own := new(passTimes)
		s.Observe = func(run simulate.Run, step int, use simulate.Use, seconds float64) {
			to := own.phaseTimes(run, step)
			k, isCollective := run.Plan.Steps[step].Kernel.(*plan.Collective)
			switch {
			case isCollective && use == simulate.Stages && k.Op == ir.BroadcastFrom:
				sent = max(sent, float64(run.Work(step).Bytes))
			case use == simulate.Stages, use == simulate.Weights && r.Parallel != "fsdp":
				own.once[use] += seconds * float64(ceilDiv(passes, size))
			case to == &own.once:
				to[use] += seconds
			default:
				to[use] += seconds / float64(planned)
				costs.Blocking = costs.Blocking || isCollective && !s.HasLanes()
			}
		}
		timelines, err := s.Run(rank)
		if err != nil {
			return p, err
		}
		p.timelines, times[rank.ID/s.StageRanks] = append(p.timelines, timelines[0]), own
	}
	usual := ranks[len(ranks)-2].ID / s.StageRanks
	all, once := []simulate.Times(nil), 0.0
	for stage := range blocks {
		from := stage % count
		if times[from] == nil {
			from = usual
		}
		weight, whole := blocks[stage], max(ofRank[from], 1)
		if from == count-1 { // the head weighs as much as the blocks that would fill the rest of the rank's time
			head := max(times[from].forward.Total()/times[usual].forward.Total()*ofRank[usual]-ofRank[from], 0.01)
			whole = ofRank[from] + head
			if stage == len(blocks)-1 {
				weight += head
			}
		}
		costs.Forward[stage], costs.Backward[stage] = times[from].forward.Total()*weight/whole, times[from].backward.Total()*weight/whole
	}
	for rank := range count {
		if own := times[rank]; own != nil {
			sum := own.once
			sum.Add(own.forward, float64(passes))
			sum.Add(own.backward, float64(passes))
			all, once = append(all, sum), max(once, own.once.Total())
		}
	}
	p.lanes = make([]report.Lane, count)
	var seconds float64
	for left := passes; left > 0; left -= size {
		timed, end := pipeline.Timeline(count, min(left, size), costs)
		for rank, each := range timed {
			for _, pass := range each {
				p.lanes[rank].Add(map[bool]ir.Phase{false: ir.Forward, true: ir.Gradient}[pass.IsBackward].String(), seconds+pass.Start, seconds+pass.End)
			}
		}
		seconds += end
	}
	for rank := range p.lanes {
		p.lanes[rank].Label = fmt.Sprint("rank ", rank)
		p.lanes[rank].Add(ir.Update.String(), seconds, seconds+once)
	}
	p.Times = busiest(all, seconds+once)
	return p, nil
}
