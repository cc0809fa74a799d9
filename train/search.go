package train

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/sherd-ml/sherd/internal/pipeline"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/internal/simulate"
)

func (s Setup) isAuto() bool { return s.Parallel == "auto" }

// layout is what --parallel auto chooses. No degree is zero.
type layout struct {
	Parallel, Recompute                                                         string
	Replicas, TensorRanks, ContextRanks, PipelineRanks, Interleave, ExpertRanks int
	MicroBatch                                                                  int
}

func (l layout) on(s Setup) Setup {
	s.Parallel, s.Replicas, s.Interleave, s.isOpen = l.Parallel, l.Replicas, l.Interleave, false
	s.TensorRanks, s.ContextRanks, s.PipelineRanks, s.ExpertRanks = l.TensorRanks, l.ContextRanks, l.PipelineRanks, l.ExpertRanks
	s.Recompute = cmp.Or(l.Recompute, s.Recompute)
	return s
}

func (s Setup) layout() layout {
	return layout{s.Parallel, s.Recompute, s.Replicas, s.TensorRanks, s.ContextRanks, s.PipelineRanks, s.Interleave, s.ExpertRanks, 0}
}

func (l layout) withOnes() layout {
	for _, degree := range []*int{&l.Replicas, &l.TensorRanks, &l.ContextRanks, &l.PipelineRanks, &l.Interleave, &l.ExpertRanks} {
		*degree = max(*degree, 1)
	}
	return l
}

func (l layout) batchesInCall(passes int) int { return l.on(Setup{}).batchesInCall(passes) }

// kind leaves out what only tunes a layout.
func (l layout) kind() layout {
	l.Recompute, l.Replicas, l.Interleave, l.MicroBatch = "", min(l.Replicas, 2), 0, 0
	return l
}

// flagsOf is a layout as the command takes it.
func (s Setup) flagsOf(microBatch int) string {
	text := "--parallel " + s.strategy()
	if s.Replicas > 1 {
		text += fmt.Sprint(" --replicas ", s.Replicas)
	}
	if s.Layout == "flat" {
		text += " --layout flat"
	}
	if s.repeats(0) {
		text += " --recompute " + s.Recompute
	}
	return fmt.Sprint(text, " --micro-batch ", microBatch)
}

// candidate is a layout, with what is known of it.
type candidate struct {
	layout
	times        simulate.Times // estimated
	bytes, least float64        // likewise: the peak, and the least budget
	estimator    *estimator
	planned      *Planned
	failure      error // of planning it
}

// search chooses a layout. Degrees that the recipe sets stay, as does a load's micro-batch. It depends on no timing.
type search struct {
	recipe Recipe
	ranks  int
	trains bool
	loadOf func(Setup) (load, error)
	titled PlanOptions // as for planLoad

	kinds  []int // see blockKinds
	work   []pipeline.Part
	loads  map[[2]int]load
	groups map[[4]int]simulate.Group
	cuts   map[[2]int][][]float64
}

func (s *search) prepare() {
	s.loads, s.groups, s.cuts = map[[2]int]load{}, map[[4]int]simulate.Group{}, map[[2]int][][]float64{}
	s.recipe.Stance, s.recipe.Dump, s.recipe.groups, s.kinds = "", nil, nil, s.recipe.blockKinds()
	if s.recipe.Backend == "eager" { // which has no plan
		s.recipe.Backend = "aot_eager"
	}
}

// choose returns the layout whose plan is quickest, with that plan and the alternatives.
func (s *search) choose() (layout, *Planned, error) {
	s.prepare()
	all, err := s.estimateAll()
	if err != nil {
		return layout{}, nil, err
	}
	s.refine(all)
	best, err := s.planBest(all)
	if err != nil {
		return layout{}, nil, err
	}
	best.planned.Searched, best.planned.Alternatives = len(all), s.alternatives(best, all)
	return best.layout, best.planned, nil
}

func (s *search) load(l layout) (_ load, err error) {
	setup := l.on(s.recipe.Setup)
	key := [2]int{setup.dataRanks(s.ranks), min(l.PipelineRanks, 2)}
	if _, known := s.loads[key]; !known {
		if s.loads[key], err = s.loadOf(setup); err != nil {
			delete(s.loads, key)
		}
	}
	return s.loads[key], err
}

// degreesOf lists the divisors of some ranks that suit. A degree that is set is the only one.
func degreesOf(set, ranks int, suits func(int) bool) (list []int) {
	for d := 1; d <= ranks; d++ {
		if ranks%d == 0 && (d == set || set == 0 && (d == 1 || suits(d))) {
			list = append(list, d)
		}
	}
	return list
}

// estimateAll lists every layout that is worth a thought, the quickest first. Experts are split only beside the best splits of the rest.
func (s *search) estimateAll() ([]*candidate, error) {
	const fewestPositions, bestSplits = 1024, 3
	r, c := s.recipe, s.recipe.Source.Config
	whole, err := s.load(layout{TensorRanks: s.ranks, PipelineRanks: 1})
	if err != nil {
		if whole, err = s.load(layout{PipelineRanks: 1}); err != nil {
			return nil, err
		}
		whole.rows *= s.ranks
	}
	s.recipe.seq = whole.seq
	left := s.ranks / max(r.PipelineRanks, 1) / max(r.Replicas, 1)
	var splits []layout
	for _, tp := range degreesOf(r.TensorRanks, left/max(r.ContextRanks, 1), func(d int) bool { return d <= min(r.hardware.RanksPerHost, c.Heads) }) {
		for _, cp := range degreesOf(r.ContextRanks, left/tp, func(d int) bool {
			return whole.seq/d >= fewestPositions || tp*d <= c.Heads && d <= whole.seq && whole.rows*tp*d < 2*s.ranks
		}) {
			splits = append(splits, layout{TensorRanks: tp, ContextRanks: cp, ExpertRanks: max(r.ExpertRanks, 1)})
		}
	}
	all, err := s.estimateSplits(splits, whole.rows)
	if err != nil || r.ExpertRanks > 0 || c.Experts().Count == 0 {
		return all, err
	}
	best := splits[:1]
	for _, each := range all {
		if split := (layout{TensorRanks: each.TensorRanks, ContextRanks: each.ContextRanks, ExpertRanks: 1}); len(best) < bestSplits && !slices.Contains(best, split) {
			best = append(slices.Clip(best), split)
		}
	}
	splits = nil
	for _, split := range best {
		for _, ep := range degreesOf(0, left, func(d int) bool { return c.Experts().Count%d == 0 })[1:] {
			split.ExpertRanks = ep
			splits = append(splits, split)
		}
	}
	more, _ := s.estimateSplits(splits, whole.rows) // there may be none
	all = append(all, more...)
	s.sort(all)
	return all, nil
}

// estimateSplits samples each way to split a block at one row and at several, and estimates all layouts that have it. It fails if none is left.
func (s *search) estimateSplits(splits []layout, rows int) (all []*candidate, err error) {
	const manyTokens = 1 << 14
	if s.kinds == nil {
		return nil, cmp.Or(withFakeTrainer(s.recipe.sharded(), 0, s.ranks, io.Discard, func(*Trainer) error { return nil }), errors.New("the model has no blocks"))
	}
	several := func(l layout) int {
		together := l.TensorRanks * l.ContextRanks
		return max(min(ceilDiv(rows*together, s.ranks), manyTokens*together/s.recipe.seq), 2)
	}
	samples, failures := make([]sample, 2*len(splits)), make([]error, 2*len(splits))
	err = inParallel(len(samples), func(i int) error {
		r := s.recipe
		r.Setup = splits[i/2].on(r.Setup)
		samples[i], failures[i] = r.takeSample(slices.Max(s.kinds)+1, []int{1, several(splits[i/2])}[i%2], s.trains)
		return nil
	})
	for i, split := range splits {
		if cmp.Or(failures[2*i], failures[2*i+1]) != nil { // a feature refuses this split
			continue
		}
		sampleAt := map[int]sample{}
		for _, l := range s.layoutsWith(split) {
			own, loadErr := s.load(l)
			if loadErr != nil {
				failures = append(failures, loadErr)
				continue
			}
			for _, size := range own.microBatches() {
				if _, known := sampleAt[size]; !known {
					sampleAt[size] = between(samples[2*i], samples[2*i+1], float64(size-1)/float64(several(split)-1))
				}
				l.MicroBatch = size
				all = append(all, s.candidateOf(l, sampleAt[size], ceilDiv(own.rows, size)))
			}
		}
	}
	if all == nil {
		return nil, cmp.Or(err, cmp.Or(failures...), fmt.Errorf("--parallel auto finds no layout of %s with the degrees that are given", count(int64(s.ranks), "rank")))
	}
	s.sort(all)
	return all, nil
}

// candidateOf estimates a layout. If that does not fit, it takes full recomputation where this needs less.
func (s *search) candidateOf(l layout, taken sample, passes int) *candidate {
	c := &candidate{layout: l, estimator: &estimator{layout: l, search: s, sample: taken, passes: passes}}
	c.times, c.bytes, c.least = c.estimator.estimate()
	if s.trains && s.recipe.Memory > 0 && c.least > float64(s.recipe.Memory) && l.on(s.recipe.Setup).gainsByRepeating() {
		l.Recompute = "full"
		if other := s.candidateOf(l, taken, passes); other.least < c.least {
			return other
		}
	}
	return c
}

// refine follows the schedules of the pipelines among the best layouts, and of those that then take their places. Should that not
// end, those that are left stay behind the best that are known well.
func (s *search) refine(all []*candidate) {
	const best, mostRounds = 24, 6
	isRough := func(c *candidate) bool { return s.trains && c.PipelineRanks > 1 && !c.estimator.follows }
	for range mostRounds {
		rough := slices.DeleteFunc(slices.Clone(all[:min(best, len(all))]), func(c *candidate) bool { return !isRough(c) })
		if len(rough) == 0 {
			return
		}
		for _, c := range rough {
			c.estimator.follows = true
			c.times, c.bytes, c.least = c.estimator.estimate()
		}
		s.sort(all)
	}
	if i := slices.IndexFunc(all, func(c *candidate) bool { return !isRough(c) }); i > 0 {
		first := all[i]
		copy(all[1:], all[:i])
		all[0] = first
	}
}

// sharded is the recipe under plain FSDP.
func (r Recipe) sharded() Recipe {
	r.Setup = layout{Parallel: "fsdp"}.on(r.Setup)
	return r
}

// sort puts first those that fit, by their time, and then the others by their need. Of equals, the plainer stays first.
func (s *search) sort(all []*candidate) {
	over := func(c *candidate) float64 {
		if s.recipe.Memory == 0 {
			return 0
		}
		return max(c.least-float64(s.recipe.Memory), 0)
	}
	slices.SortStableFunc(all, func(a, b *candidate) int {
		return cmp.Or(cmp.Compare(over(a), over(b)), cmp.Compare(a.times.Total(), b.times.Total()))
	})
}

// layoutsWith lists the ways to use the ranks that a split leaves.
func (s *search) layoutsWith(l layout) (list []layout) {
	const mostInterleave = 8
	r, left := s.recipe, s.ranks/l.TensorRanks/l.ContextRanks/l.on(Setup{}).expertDataRanks()
	for _, l.PipelineRanks = range degreesOf(r.PipelineRanks, left, func(d int) bool { return d <= len(s.kinds) }) {
		interleaves := []int{max(r.Interleave, 1)}
		for v := 2; r.Interleave == 0 && l.PipelineRanks > 1 && v <= mostInterleave; v *= 2 {
			interleaves = append(interleaves, v)
		}
		shares := left / l.PipelineRanks
		shards := shares * l.ContextRanks * l.on(Setup{}).expertDataRanks()
		for _, l.Interleave = range interleaves {
			if l.PipelineRanks*l.Interleave > len(s.kinds)+1 || l.Interleave > 1 && l.PipelineRanks == 1 {
				continue
			}
			for _, l.Replicas = range degreesOf(r.Replicas, shares, func(d int) bool { return d < shards }) {
				for _, l.Parallel = range []string{"fsdp", "zero2", "ddp"} {
					if l.Parallel == "fsdp" || shards > 1 && (l.Parallel == "zero2" || l.Replicas == 1) {
						list = append(list, l)
					}
				}
			}
		}
	}
	return list
}

// microBatches lists those that divide a load evenly into one pass, two, three, four, six, eight and so on.
func (l load) microBatches() (sizes []int) {
	if l.microBatch > 0 {
		return []int{l.rowsAt(l.microBatch)}
	}
	for passes := 1; passes < 2*l.rows; passes *= 2 {
		sizes = append(sizes, ceilDiv(l.rows, passes), ceilDiv(l.rows, passes+passes/2))
	}
	return slices.Compact(sizes)
}

// groupAlong is the group of rank 0 along two axes, each with a count and a stride.
func (s *search) groupAlong(outer, outerStride, inner, innerStride int) simulate.Group {
	key := [4]int{outer, outerStride, inner, innerStride}
	if _, known := s.groups[key]; !known {
		members := make([]int, outer*inner)
		for i := range members {
			members[i] = i/inner*outerStride + i%inner*innerStride
		}
		s.groups[key] = s.recipe.hardware.GroupOf(members)
	}
	return s.groups[key]
}

// partsByRank says how many of each of a sample's parts each rank of a pipeline has. The embedding counts with the head.
func (s *search) partsByRank(ranks, interleave int) [][]float64 {
	key := [2]int{ranks, interleave}
	if s.cuts[key] != nil {
		return s.cuts[key]
	}
	if s.work == nil {
		w := workOf(s.recipe.Source.Config)
		block := pipeline.Part{Cost: (w.Token + w.Square*float64(s.recipe.seq)) / float64(len(s.kinds))}
		s.work = append(slices.Repeat([]pipeline.Part{block}, len(s.kinds)), pipeline.Part{Cost: w.Target})
	}
	counts, rest := make([][]float64, ranks), slices.Max(s.kinds)+1
	for rank := range counts {
		counts[rank] = make([]float64, rest+1)
	}
	for i, stage := range pipeline.Balance(s.work, ranks*interleave, ranks) {
		counts[stage%ranks][append(slices.Clip(s.kinds), rest)[i]]++
	}
	s.cuts[key] = counts
	return counts
}

// planBest plans the most promising layout of each of a few kinds, as far as the effort allows, and goes on until one fits.
func (s *search) planBest(all []*candidate) (best *candidate, err error) {
	const mostPlans, mostFailures, promising = 5, 6, 1.2
	var done []layout
	var failed []*candidate
	effort, tooMuch := 0, float64(0) // the least estimate of a budget that has proved too low
	for _, c := range all {
		if best != nil && (len(done) == mostPlans || c.times.Total() > promising*best.times.Total()) || len(failed) == mostFailures {
			break
		}
		isHopeless := tooMuch > 0 && c.least > 0.95*tooMuch || best != nil && s.recipe.Memory > 0 && c.least > float64(s.recipe.Memory)
		if isHopeless || slices.Contains(done, c.kind()) {
			continue
		}
		r := s.recipe
		r.Setup = c.on(r.Setup)
		l, _ := s.load(c.layout) // which is known
		l.microBatch = c.MicroBatch
		calls, err := l.largest(r.dataRanks(s.ranks), l.microBatch)
		if err != nil {
			return nil, err
		}
		own := r.effort(r.abridge(calls))
		if c.times[simulate.Recomputing] > 0 { // the compiler then weighs several plans
			own *= 3
		}
		if best != nil && effort+own > mostEffort {
			continue
		}
		effort += own
		c.planned, c.failure = planCalls(r, l, s.titled)
		if asShortage(c.failure) != nil {
			failed, tooMuch = append(failed, c), c.least
			continue
		}
		done = append(done, c.kind())
		if c.failure != nil {
			failed = append(failed, c)
		} else if best == nil || c.planned.times.Total() < 0.995*best.planned.times.Total() {
			best = c
		}
	}
	if best != nil {
		return best, nil
	}
	last := failed[len(failed)-1]
	if shortage := asShortage(last.failure); shortage != nil {
		return nil, fmt.Errorf("no layout of %s fits in %s each; with %s a rank needs %s, so take more ranks, a shorter --seq, or --lora",
			count(int64(s.ranks), "rank"), report.Size(s.recipe.Memory), s.flagsOf(last), report.Size(shortage.Needed))
	}
	return nil, failed[0].failure
}

func (s *search) flagsOf(c *candidate) string { return c.on(s.recipe.Setup).flagsOf(c.MicroBatch) }

// settleLayout has rank 0 choose for all, under --parallel auto. It returns the micro-batch, which is otherwise the one that it is given.
func (j *job) settleLayout(recipe Recipe, microBatch int, trains bool, loadOf func(Setup) (load, error)) (_ int, err error) {
	if !j.isAuto() {
		return microBatch, nil
	}
	recipe.Setup = j.Setup
	if recipe.Memory, _, err = j.budget(recipe.Source.Config); err != nil {
		return 0, err
	}
	if j.Memory == 0 && j.onGPU() && j.world.Size() > 1 {
		recipe.Memory -= min(collectiveBytes, recipe.Memory/2)
	}
	chosen, err := fromLeader(j, "layout", func() (chosen layout, err error) {
		if recipe.hardware, err = j.hardware(); err != nil {
			return chosen, err
		}
		s := &search{recipe: recipe, ranks: j.world.Size(), trains: trains, loadOf: loadOf, titled: PlanOptions{Ranks: j.world.Size(), Monitor: Monitor{}.guarded()}}
		chosen, p, err := s.choose()
		if err == nil {
			j.monitor.notef("layout: %s, the quickest of %d by prediction", p.Layout, p.Searched)
			for _, other := range p.Alternatives[1:min(len(p.Alternatives), 4)] {
				j.monitor.notef("layout: not %s: %s", other.Layout, other.Why)
			}
		}
		return chosen, err
	})
	if err != nil {
		return 0, err
	}
	j.Setup = chosen.on(j.Setup)
	return chosen.MicroBatch, nil
}
