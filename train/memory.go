package train

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"runtime"
	"runtime/debug"
	"sort"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/freemem"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// fitted is how a load fits.
type fitted struct {
	Way        way
	MicroBatch int   // as in DataOptions
	PeakBytes  int64 // as planned; zero if there was plainly room
	HostBytes  int64 // likewise, with --offload

	rehearsal rehearsal // of the first rank, which alone knows it

	// These are known only for packed updates.
	secondsPerToken float64
	recomputes      bool
}

// newTrainer builds a trainer under the job's budget, and chooses the micro-batch. It refuses what cannot fit.
func (j *job) newTrainer(recipe Recipe, l load) (*Trainer, fitted, error) {
	l, usual := l.inStages(j.Setup)
	recipe.Setup, recipe.seq = j.Setup, l.seq
	var err error
	if recipe.groups, err = recipe.groupsOver(j.world); err != nil { // on a GPU they take memory, which then no longer counts as free
		return nil, fitted{}, err
	}
	j.warnOfFewHeads(recipe.Source.Config)
	if recipe.Offload && !j.onGPU() {
		j.monitor.warnf("--offload frees no memory on a CPU; with --memory it only rehearses what a GPU would do")
		recipe.Offload = recipe.Memory > 0
	}
	var free int64
	if recipe.Memory, free, err = j.budget(recipe.Source.Config); err != nil {
		return nil, fitted{}, err
	}
	if recipe.hardware, err = j.hardware(); err != nil {
		return nil, fitted{}, err
	}
	ways := recipe.plainWays(j.world.Size())
	if len(ways) > 1 || recipe.mostInterleave() > 1 {
		if ways, err = fromLeader(j, "ways", func() ([]way, error) { return recipe.ways(l, j.world.Size()), nil }); err != nil {
			return nil, fitted{}, err
		}
	}
	fit := fitted{Way: ways[0], MicroBatch: l.microBatch}
	var rehearsed rehearsal
	generous := generousPeak(recipe, l)
	readsBesideCompiling := j.onGPU() && recipe.Source.Pretrained // for which it needs the plan
	if j.isCompiled() && (j.Memory > 0 || generous > float64(recipe.Memory) || readsBesideCompiling) {
		p := planner{recipe: recipe, load: l, ranks: j.world.Size(), isFree: j.Memory == 0, shortages: map[int]*sherd.MemoryError{}}
		fit, err = fromLeader(j, "memory plan", func() (chosen fitted, err error) {
			chosen, err = p.choose(ways)
			rehearsed = chosen.rehearsal
			return chosen, err
		})
		if err != nil {
			return nil, fit, err
		}
		debug.FreeOSMemory() // the plans that were tried
		j.monitor.notef("memory: a rank's planned peak is %s of %s", report.Size(fit.PeakBytes), report.Size(recipe.Memory))
		if fit.HostBytes > 0 {
			j.monitor.notef("memory: it offloads %s to the host", report.Size(fit.HostBytes))
		}
		if fit.MicroBatch != l.microBatch {
			j.monitor.notef("memory: gradients accumulate over micro-batches of %d times %d tokens, to fit", fit.MicroBatch, l.seq)
		}
	}
	if free > 0 && !j.onGPU() {
		limitHeap(free - cmp.Or(fit.PeakBytes, int64(min(generous, float64(recipe.Memory)))))
	}
	if fit.PeakBytes > 0 || generous <= float64(recipe.Memory) {
		j.noteWay(fit.Way)
		recipe = fit.Way.on(recipe)
	}
	t, err := New(j.world, recipe)
	if err == nil {
		t.compileAhead(rehearsed)
	}
	fit.MicroBatch = cmp.Or(fit.MicroBatch, usual)
	return t, fit, err
}

// budget is Memory, or else what the free memory leaves for tensors, and then that too.
func (j *job) budget(c models.Config) (budget, free int64, err error) {
	if j.Memory > 0 {
		return j.Memory, 0, nil
	}
	free, err = j.freeMemory()
	return max(freemem.ForTensors(free)-j.graphBytes(c), 1), free, err
}

// graphBytes is what a model's graphs and plans take of the tensors' memory. They are on the Go heap, and grow with
// the depth of the model, whatever its width.
func (j *job) graphBytes(c models.Config) int64 {
	if j.onGPU() {
		return 0
	}
	return int64(c.Layers) * 2 << 20
}

// limitHeap has the collector work harder as the Go heap fills the room that tensors leave, where it would otherwise
// let the heap double. withJob lifts the limit again.
func limitHeap(room int64) {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	debug.SetMemoryLimit(min(debug.SetMemoryLimit(-1), int64(stats.HeapInuse)+room/4*3))
}

// freeMemory is what the rank with least may take. Ranks divide the memory of a card or host that they share.
func (j *job) freeMemory() (int64, error) {
	type room struct {
		Bytes int64
		Of    string
	}
	available, own := freemem.Available, room{Bytes: math.MaxInt64 / 2, Of: string(comm.HostIdentity())}
	if gpu, ok := bridge.Session(j.session).Device().(device.GPU); ok {
		available, own.Of = gpu.Available, gpu.Identity()
	}
	if _, err := j.world.Exchange("inputs opened", nil); err != nil { // which takes memory too
		return 0, err
	}
	if free, err := available(); err == nil { // not every system says
		own.Bytes = min(own.Bytes, free)
	}
	rooms, err := gather(j.world, "free memory", own)
	sharers, least := map[string]int64{}, int64(math.MaxInt64)
	for _, r := range rooms {
		sharers[r.Of]++
	}
	for _, r := range rooms {
		least = min(least, r.Bytes/sharers[r.Of])
	}
	return max(least, 1), err
}

// generousPeak is well above a step's peak without sharding. It only spares small runs the time to plan: the compiler
// holds them to the budget too.
func generousPeak(recipe Recipe, l load) float64 {
	c, tokens := recipe.Source.Config, float64(l.rowsAt(l.microBatch))*float64(l.seq)
	perToken := float64(c.Layers)*float64(16*max(c.Width, c.Heads*c.HeadSize)+6*c.Hidden) + 3*float64(c.Vocab)
	if e := c.Experts(); e.Count > 0 { // a rank may get the tokens of all that split them
		perToken += float64(max(recipe.ExpertRanks, 1)) * float64(c.Layers) * float64(e.Active) * float64(6*e.Hidden+4*c.Width)
	}
	bytes := 4.0
	if recipe.DType == "bfloat16" {
		bytes = 2.5
	}
	others := 0.0
	for _, second := range recipe.opened { // its weights, and the logits of both in float32
		others += 8*roughParams(second.Config) + 16*tokens*float64(c.Vocab)
	}
	return 32*roughParams(c) + bytes*tokens*perToken + others + 64<<20
}

// roughParams counts the elements of a model's matrices. One that cannot be built, as planning will say, has infinitely many.
func roughParams(c models.Config) (count float64) {
	built := inspectBlank(c, func(m *models.Model) {
		for _, p := range nn.Params(m) {
			if len(p.Shape()) >= 2 {
				count += float64(countElements([]*sherd.Param{p}))
			}
		}
	})
	if !built {
		return math.Inf(1)
	}
	return count
}

// planner tries settings on a fake session. The first rank of each stage stands for all, since no shard is larger than its.
type planner struct {
	recipe   Recipe
	load     load
	ranks    int
	isFree   bool // the budget is the free memory
	abridges bool // a large pipeline, as a plan does
	isFrugal bool // each call takes its smallest plan, and a try's PeakBytes is the budget that those need
	screens  bool // a try may well fail, so a few blocks go first
	// shortages has the micro-batches that are known not to fit the recipe as it is, since each try compiles the step.
	shortages map[int]*sherd.MemoryError
}

func (p planner) try(microBatch int) (fitted, error) {
	fit := fitted{Way: p.recipe.way(), MicroBatch: microBatch}
	c, err := p.load.largest(p.recipe.dataRanks(p.ranks), microBatch)
	if err = cmp.Or(err, p.screen(microBatch)); err != nil {
		return fit, err
	}
	p.recipe.Stance, p.recipe.Dump, p.recipe.groups = "", nil, nil
	if p.abridges {
		c = p.recipe.abridge(c)
	}
	plans, err := p.recipe.planRanks(c, p.ranks, io.Discard, func(t *Trainer, own *rankPlan) error {
		executor := bridge.Session(t.session).Executor()
		if p.isFrugal {
			executor.LeastBudget = new(int64)
		}
		err := c.try(t)
		own.own = &sherd.Plan{PeakBytes: t.session.Stats().PeakBytes, HostBytes: executor.Memory.HeldOnHost().Total()}
		if err == nil {
			own.updates, err = c.observe(t)
		}
		if err == nil && !p.abridges { // a run that is accepted must not fail for its routing
			err = c.tryRounds(t)
		}
		if err == nil && len(own.updates) > 0 {
			own.rehearsal = rehearsalOf(t, own.updates[0])
		}
		if p.isFrugal {
			own.own.PeakBytes = *executor.LeastBudget
		}
		return err
	})
	if err != nil {
		return fit, err
	}
	for _, each := range plans {
		fit.PeakBytes, fit.HostBytes = max(fit.PeakBytes, each.own.PeakBytes), max(fit.HostBytes, each.own.HostBytes)
	}
	fit.rehearsal = plans[0].rehearsal
	if c.trained.Lengths != nil {
		err = fit.time(p.recipe, c, p.ranks, plans)
	}
	return fit, err
}

// screen returns the shortage of a deep model's first blocks, which take a fraction of the time to plan, and less memory.
func (p planner) screen(microBatch int) error {
	const blocks = 6 // enough for those with experts to overlap, after DeepSeek's three without
	if !p.screens || p.recipe.PipelineRanks > 1 || p.recipe.Source.Config.Layers < 3*blocks {
		return nil
	}
	p.screens, p.recipe.blocks = false, blocks
	if _, err := p.try(microBatch); asShortage(err) != nil {
		return err
	}
	return nil
}

// withFakeTrainer does some work as one rank, with no device, no weights and no other ranks.
func withFakeTrainer(recipe Recipe, rank, ranks int, warnings io.Writer, work func(*Trainer) error) error {
	s, err := sherd.NewSession(sherd.Options{Device: recipe.Device, Fake: true, Warnings: warnings})
	if err != nil {
		return err
	}
	defer s.Close()
	world, err := dist.Fake(s, rank, ranks)
	if err != nil {
		return err
	}
	t, err := New(world, recipe)
	if err != nil {
		return err
	}
	return work(t)
}

func asShortage(err error) *sherd.MemoryError {
	shortage, _ := errors.AsType[*sherd.MemoryError](err)
	return shortage
}

// halve returns the first micro-batch that fits, from the load's own downwards. Unless it may go on, it tries only that.
func (p planner) halve(goesOn bool) (fitted, error) {
	for microBatch := p.load.microBatch; ; {
		fit, err := fitted{MicroBatch: microBatch}, error(p.shortages[microBatch])
		if p.shortages[microBatch] == nil {
			fit, err = p.try(microBatch)
			p.shortages[microBatch] = asShortage(err)
		}
		rows := p.load.rowsAt(microBatch)
		if shortage := asShortage(err); shortage == nil || !goesOn || rows == 1 || shortage.Held >= shortage.Budget {
			return fit, err
		}
		microBatch, p.screens = ceilDiv(rows, 2), true
	}
}

// refusal names settings that have each been planned to fit.
func (p planner) refusal(smaller fitted, smallerFits bool) error {
	limit := fmt.Sprint("--memory is ", report.Size(p.recipe.Memory))
	if p.isFree {
		limit = fmt.Sprintf("only %s is free for each", report.Size(p.recipe.Memory))
	}
	// Each remedy takes plans of its own to check, which for a large pipeline would be minutes.
	if c, err := p.load.largest(p.recipe.dataRanks(p.ranks), p.load.microBatch); err == nil && p.abridges && !smallerFits && p.recipe.abridge(c).whole > 0 {
		return fmt.Errorf("a rank needs at least %s of memory, but %s; --parallel auto looks for a layout that fits",
			report.Size(p.shortages[smaller.MicroBatch].Needed), limit)
	}
	needed, microBatches := int64(math.MaxInt64), []int{p.load.microBatch}
	if p.load.microBatch == 0 && p.load.rows > 1 {
		microBatches = []int{1, 0} // the whole share may need less, since it holds no gradients between calls
	}
	for _, microBatch := range microBatches {
		if known := p.shortages[microBatch]; known != nil && known.Needed >= needed { // each try is a whole search
			continue
		}
		least, err := p.leastBudget(microBatch)
		if err != nil {
			return err
		}
		needed = min(needed, least)
	}
	remedies := fmt.Sprintf("--memory %dMiB", needed>>20)
	if p.isFree {
		remedies = "more memory"
	}
	if smallerFits {
		remedies = fmt.Sprintf("--micro-batch %d, or with %s", smaller.MicroBatch, remedies)
	} else {
		p.screens = true
		for _, flags := range []string{p.splitExperts(), p.sharding(), p.fewerBits(needed)} {
			if flags != "" {
				remedies += ", or with " + flags
			}
		}
	}
	return fmt.Errorf("a rank needs %d MiB of memory, but %s; it would fit with %s", needed>>20, limit, remedies)
}

// leastBudget is in whole mebibytes. Each call of an update may ask for more than the one before. What is offloaded depends on
// the budget, so then each rise takes another try.
func (p planner) leastBudget(microBatch int) (int64, error) {
	if !p.recipe.Offload {
		p.isFrugal, p.recipe.Memory = true, 0
		fit, err := p.try(microBatch)
		return (fit.PeakBytes>>20 + 1) << 20, err
	}
	for shortage := p.shortages[microBatch]; ; {
		if shortage != nil {
			p.recipe.Memory = (max(shortage.Needed, p.recipe.Memory)>>20 + 1) << 20
		}
		_, err := p.try(microBatch)
		shortage = asShortage(err)
		if shortage == nil {
			return p.recipe.Memory, err
		}
	}
}

// splitExperts returns the flag that splits them over as many of the ranks as it can, if that fits. No rank then gathers a whole block.
func (p planner) splitExperts() string {
	experts := p.recipe.Source.Config.Experts().Count
	ranks := gcd(experts, p.recipe.dataRanks(p.ranks)/max(p.recipe.Replicas, 1))
	if experts == 0 || ranks == 1 || p.recipe.ExpertRanks > 1 || p.recipe.modelRanks() > 1 {
		return ""
	}
	p.recipe.ExpertRanks = ranks
	ways := p.recipe.plainWays(p.ranks)
	p.recipe = ways[len(ways)-1].on(p.recipe)
	if _, err := p.try(cmp.Or(p.load.microBatch, 1)); err != nil {
		return ""
	}
	return fmt.Sprint("--ep ", ranks)
}

// sharding returns the flags of the least sharding that fits, or nothing.
func (p planner) sharding() string {
	const mostRanks = 1024
	if p.isFree && !p.recipe.onGPU() {
		return "" // more ranks on this host would share the same memory
	}
	flags := ""
	if p.recipe.Parallel != "fsdp" || p.recipe.Replicas > 1 {
		flags = "--parallel fsdp "
		if p.recipe.Replicas > 1 {
			flags += "--replicas 1 "
		}
	} else {
		p.ranks *= 2
	}
	p.recipe.Parallel, p.recipe.Replicas = "fsdp", 1
	if p.load.microBatch > 1 {
		flags += "--micro-batch 1 "
	}
	leastWeightBytes := 2 * roughParams(p.recipe.Source.Config)
	var counts []int
	for ranks := p.ranks; ranks <= min(mostRanks, p.recipe.Source.Config.Width); ranks *= 2 { // more would only add padding
		if leastWeightBytes/float64(ranks) <= float64(p.recipe.Memory) {
			counts = append(counts, ranks)
		}
	}
	least := firstThatFits(len(counts), func(i int) bool {
		p.ranks = counts[i]
		_, err := p.try(1)
		return err == nil
	})
	if least == len(counts) {
		return ""
	}
	return fmt.Sprintf("%s--ranks %d", flags, counts[least])
}

// firstThatFits searches choices of which each takes less memory than the one before, and returns their number if none fits. A
// try that fails is the dearest, since the compiler first weighs every trade. So it starts with the last, which may settle all.
func firstThatFits(choices int, fits func(int) bool) int {
	if choices == 0 || !fits(choices-1) {
		return choices
	}
	return sort.Search(choices-1, fits)
}
