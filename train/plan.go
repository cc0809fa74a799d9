package train

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/format/plain"
	"github.com/sherd-ml/sherd/internal/report"
	"github.com/sherd-ml/sherd/internal/simulate"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

const mostPlannedRanks = 1 << 16

// PlanOptions configure Plan.
type PlanOptions struct {
	// Setup's Device need not be there. A Memory of zero is that of any Hardware, and otherwise no budget.
	Setup
	Model   string // as for models.Open
	Adapter string // as in ModelOptions
	Ranks   int    // zero is one
	// Batch is over all ranks. A MicroBatch of zero is a rank's share, or the largest part of it that fits Memory.
	Batch, Seq, MicroBatch int
	LoRA                   models.LoRA
	Monitor                Monitor

	Method
}

// Validate checks the options, without looking at the machine.
func (o PlanOptions) Validate() error {
	ranks := cmp.Or(o.Ranks, 1)
	if err := cmp.Or(within("ranks", ranks, 1, mostPlannedRanks), o.Setup.Validate(ranks), o.validateMethod(),
		o.validateTraining(o.Method, o.LoRA.Rank > 0 || o.Adapter != "")); err != nil {
		return err
	}
	return checkFullUpdate(o.Batch, o.Seq, o.MicroBatch, o.dataRanks(ranks))
}

// Planned is the plan of one rank's update, and the settings that it is for.
type Planned struct {
	*sherd.Plan
	Model      string `json:"model"`
	Device     string `json:"device"`
	DType      string `json:"dtype"`
	FP8        bool   `json:"fp8"`
	Parallel   string `json:"parallel"`
	World      int    `json:"world"`
	Params     int64  `json:"params"`
	Batch      int    `json:"batch"` // over all ranks
	Seq        int    `json:"seq"`
	MicroBatch int    `json:"micro_batch"`
	// PackedTokens and PackedTargets are the most in a micro-batch of packed examples. Otherwise they are zero.
	PackedTokens  int `json:"packed_tokens,omitempty"`
	PackedTargets int `json:"packed_targets,omitempty"`

	// Pipeline has each rank of --pp. The Plan is that of the one with the highest peak.
	Pipeline []PipelineRank `json:"pipeline,omitempty"`
	// Abridged, unless zero, says that a large pipeline was compiled only for some ranks, and for so many micro-batches.
	Abridged int `json:"abridged,omitempty"`

	Layout       string `json:"layout"` // as flags
	Hardware     string `json:"hardware"`
	RanksPerHost int    `json:"ranks_per_host"`
	// These are predictions, for an update and over all ranks. Millis divides the busiest rank's step by its uses.
	StepMillis      float64            `json:"step_ms"`
	TokensPerSecond int64              `json:"tokens_per_s"`
	Millis          map[string]float64 `json:"step_parts_ms"`

	// Under --parallel auto, Searched counts the layouts. Alternatives has the choice, and then the best few of the others.
	Searched     int           `json:"searched,omitempty"`
	Alternatives []Alternative `json:"alternatives,omitempty"`

	strategy string
	times    simulate.Times
}

// PipelineRank is what a plan asks of one rank of a pipeline.
type PipelineRank struct {
	Blocks    []int `json:"blocks"`     // the first rank also has the embedding, and the last the head
	PeakBytes int64 `json:"peak_bytes"` // zero if an abridged plan has left it out
}

// Plan compiles the trainer's update for the rank that takes most memory, with no device, no weights and no other ranks. It predicts
// the update's time by simulating the ranks' plans on the Hardware.
func Plan(ctx context.Context, opts PlanOptions) (*Planned, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts.Ranks, opts.Monitor = cmp.Or(opts.Ranks, 1), opts.Monitor.guarded()
	setup, hardware, err := opts.forPlan(opts.Ranks)
	if err != nil {
		return nil, err
	}
	opts.Setup = setup
	m, err := opts.findModel(ctx)
	if err == nil {
		err = opts.openModels(func(name string) (*model, error) { return opts.Monitor.findBare(ctx, name) })
	}
	if err != nil {
		return nil, err
	}
	if _, err := m.cutFor(opts.Seq, 0); err != nil {
		return nil, err
	}
	if err := opts.suit(m.Config); err != nil {
		return nil, err
	}
	if ranks := opts.dataRanks(opts.Ranks); !opts.isAuto() && opts.Batch < ranks {
		opts.Monitor.warnf("--batch %d leaves %d of the %d parts of the data without a row; raise it, or see --parallel auto", opts.Batch, ranks-opts.Batch, ranks)
	}
	opts.Seq *= opts.objectiveKind().rows.Sequences()
	recipe := Recipe{Setup: opts.Setup, Source: m.Source, LoRA: opts.LoRA, WeightDecay: 0.1, Clip: 1, Method: opts.Method, hardware: hardware}
	return planLoad(recipe, fullLoads(opts.Batch, opts.Seq, opts.MicroBatch, opts.Ranks), opts)
}

// findModel takes the model's name and the settings of LoRA from the adapter, if there is one.
func (o *PlanOptions) findModel(ctx context.Context) (*model, error) {
	if o.Adapter == "" {
		return o.Monitor.findBare(ctx, o.Model)
	}
	m, err := findModel(ctx, ModelOptions{Model: o.Model, Adapter: o.Adapter}, o.Monitor, false)
	if err != nil {
		return nil, err
	}
	o.Model, o.LoRA.Rank, o.LoRA.Dropout = m.Adapter.Base, cmp.Or(o.LoRA.Rank, m.Adapter.LoRA.Rank), cmp.Or(o.LoRA.Dropout, m.Adapter.LoRA.Dropout)
	return m, nil
}

// findBare finds a model's config alone.
func (m Monitor) findBare(ctx context.Context, name string) (*model, error) {
	source, err := models.Open(ctx, name, models.OpenOptions{NoWeights: true, Progress: m.Progress, Warn: m.Warn})
	return &model{Source: source}, err
}

// validatePlan checks the options for planRun, without looking at the machine.
func (o Options) validatePlan(ranks int) error {
	o.Out = "unused"
	return cmp.Or(within("ranks", ranks, 1, mostPlannedRanks), o.validate(ranks))
}

// planRun is Plan for the updates that Run would take on some ranks, whose peak it so gives. It reads the data, and neither
// weights nor Out. A Memory of zero is no budget.
func planRun(ctx context.Context, opts Options, ranks int) (*Planned, error) {
	if err := opts.validatePlan(ranks); err != nil {
		return nil, err
	}
	setup, hardware, err := opts.forPlan(ranks)
	if err != nil {
		return nil, err
	}
	opts.Setup, opts.Monitor = setup, opts.Monitor.guarded()
	s, err := sherd.NewSession(sherd.Options{Device: "cpu", Threads: 1, Fake: true})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	r := &run{job: &job{Setup: opts.Setup, session: s, monitor: opts.Monitor}, opts: opts}
	defer r.closeSets()
	if r.world, err = dist.Fake(s, 0, 1); err != nil { // this process reads the data alone
		return nil, err
	}
	if r.model, err = findModel(ctx, opts.ModelOptions, opts.Monitor, false); err != nil {
		return nil, err
	}
	if err := opts.openModels(func(name string) (*model, error) {
		return findModel(ctx, ModelOptions{Model: name}, opts.Monitor, false)
	}); err != nil {
		return nil, err
	}
	if err := r.openSets(ctx, nil); err != nil {
		return nil, err
	}
	if err := opts.checkSecondModels(r.model, longestSequence(r.set, r.validation), Monitor{}); err != nil {
		return nil, err
	}
	steps, err := r.length()
	if err != nil {
		return nil, err
	}
	r.monitor.notef("run: %s; --steps or --epochs sets another length, with other updates", count(int64(steps), "step"))
	opts.Model, opts.LoRA = r.opts.Model, r.opts.LoRA
	opts.LoRA.BaseDType = 0
	recipe := opts.recipe(r.model)
	recipe.hardware = hardware
	return planLoad(recipe, r.loads(steps, ranks), PlanOptions{Model: opts.Model, Ranks: ranks, Batch: r.batch(), Seq: longestItem(r.set), Monitor: opts.Monitor})
}

// planLoad takes the ranks, the monitor and the title's settings from opts.
func planLoad(recipe Recipe, loadOf func(Setup) (load, error), opts PlanOptions) (*Planned, error) {
	if m := recipe.Source; recipe.LoRA.BaseDType == 0 && recipe.compute() == sherd.BFloat16 && m.Pretrained && m.DType == "bfloat16" {
		recipe.LoRA.BaseDType = sherd.BFloat16 // as Run does
	}
	if recipe.isAuto() {
		_, p, err := (&search{recipe: recipe, ranks: opts.Ranks, trains: true, loadOf: loadOf, titled: opts}).choose()
		return p, err
	}
	l, err := loadOf(recipe.Setup)
	if err != nil {
		return nil, err
	}
	l, _ = l.inStages(recipe.Setup)
	recipe.seq = l.seq
	in := func(w way) (*Planned, error) {
		screener := planner{recipe: w.on(recipe), load: l, ranks: opts.Ranks, screens: recipe.Memory > 0}
		if err := screener.screen(l.microBatch); err != nil {
			return nil, err
		}
		return planCalls(screener.recipe, l, opts)
	}
	ways := recipe.ways(l, opts.Ranks)
	p, err := in(ways[0])
	for asShortage(err) != nil && len(ways) > 1 && (l.microBatch > 0 || l.rows == 1) { // there is no micro-batch to choose
		ways = ways[1:]
		p, err = in(ways[0])
	}
	mayBeQuicker := err == nil && p.PackedTokens > 0 && p.RecomputedBytes > 0 && l.microBatch == 0
	if asShortage(err) == nil && !mayBeQuicker {
		return p, err
	}
	// The trainer would now try smaller micro-batches, or refuse.
	fit, err := planner{
		recipe: recipe, load: l, ranks: opts.Ranks, isFree: recipe.isAllMemory, abridges: true,
		shortages: map[int]*sherd.MemoryError{l.microBatch: asShortage(err)},
	}.choose(ways)
	if err != nil {
		return nil, err
	}
	l.microBatch = fit.MicroBatch
	return planCalls(fit.Way.on(recipe), l, opts)
}

// planCalls plans the longest update, or validation if that takes more memory.
func planCalls(recipe Recipe, l load, opts PlanOptions) (*Planned, error) {
	c, err := l.largest(recipe.dataRanks(opts.Ranks), l.microBatch)
	if err != nil {
		return nil, err
	}
	p := &Planned{
		Model: opts.Model, Device: recipe.Device, DType: recipe.DType, FP8: recipe.inFP8(), Parallel: recipe.Parallel,
		World: opts.Ranks, strategy: recipe.strategy(),
		Batch: opts.Batch, Seq: opts.Seq, MicroBatch: c.trained.Rows, PackedTokens: c.trained.Budget.Tokens, PackedTargets: c.trained.Budget.Targets,
	}
	if p.PackedTokens > 0 {
		p.MicroBatch = ceilDiv(p.PackedTokens, l.seq)
	}
	p.Layout, c = recipe.flagsOf(l.rowsAt(l.microBatch)), recipe.abridge(c)
	plans, err := recipe.planRanks(c, opts.Ranks, warnings{opts.Monitor}, c.plan)
	if err != nil {
		return nil, err
	}
	predicted, err := recipe.predict(c, opts.Ranks, plans)
	if err != nil {
		return nil, err
	}
	if c.whole > 0 {
		p.Abridged = c.most
	}
	p.fill(recipe, plans, predicted)
	return p, nil
}

// plan fills in a rank's plan.
func (c calls) plan(t *Trainer, rank *rankPlan) (err error) {
	rank.params = countElements(nn.Params(t.Model))
	if c.most > 0 {
		// The first update makes the optimizer's state, which is there for all micro-batches of the later ones.
		if err := c.update(t, c.most); err != nil {
			return err
		}
		if rank.own, err = t.session.Plan(func() error { return c.update(t, c.most) }); err != nil {
			return err
		}
	}
	if c.scored != nil {
		scoring, err := t.session.Plan(func() error { return c.score(t) })
		if err != nil {
			return err
		}
		if rank.own == nil || scoring.PeakBytes > rank.own.PeakBytes {
			rank.own = scoring
		}
	}
	if c.scored != nil || c.varies {
		rank.updates, err = c.observe(t)
		return err
	}
	updates, err := c.typical(1) // whose runs are those of the plan
	if err == nil {
		rank.updates = []observedUpdate{{withLengths(bridge.Report(rank.own).Runs(), nil), updates[0].Tokens, cmp.Or(c.whole, c.most)}}
	}
	return err
}

// fill takes the plan of the rank with the highest peak, and the prediction.
func (p *Planned) fill(recipe Recipe, plans []rankPlan, predicted prediction) {
	highest := 0
	for i, each := range plans {
		if each.own.PeakBytes > plans[highest].own.PeakBytes {
			highest = i
		}
	}
	p.Plan, p.Params, p.times = plans[highest].own, plans[0].params, predicted.Times
	p.Hardware, p.RanksPerHost, p.Millis = recipe.hardware.Name, recipe.hardware.RanksPerHost, map[string]float64{}
	p.StepMillis, p.TokensPerSecond = round(1e3*predicted.Total(), 3), int64(math.Round(predicted.tokens/predicted.Total()))
	for use, seconds := range predicted.Times {
		p.Millis[strings.ReplaceAll(simulate.Use(use).String(), " ", "_")] = round(1e3*seconds, 3)
	}
	bridge.Report(p.Plan).Prediction = &report.Prediction{
		Hardware: p.cluster(), Times: p.times, TokensPerSecond: p.TokensPerSecond, Own: predicted.timelines[highest], Lanes: predicted.lanes,
	}
	if recipe.PipelineRanks <= 1 {
		return
	}
	p.Pipeline = slices.Repeat([]PipelineRank{{Blocks: []int{}}}, recipe.PipelineRanks)
	for block, stage := range plans[0].stages {
		rank := &p.Pipeline[stage%len(p.Pipeline)]
		rank.Blocks = append(rank.Blocks, block)
	}
	for _, each := range plans {
		p.Pipeline[each.rank*len(p.Pipeline)/p.World].PeakBytes = each.own.PeakBytes
	}
}

// Title describes the settings in one line.
func (p *Planned) Title() string {
	ranks := "1 rank"
	if p.World > 1 {
		ranks = fmt.Sprintf("%d ranks with %s", p.World, cmp.Or(p.strategy, p.Parallel))
	}
	sizes := fmt.Sprintf("micro-batch %d, %d tokens each", p.MicroBatch, p.Seq)
	if p.PackedTokens > 0 {
		sizes = fmt.Sprintf("micro-batches of up to %d tokens and %d targets", p.PackedTokens, p.PackedTargets)
	}
	products := Setup{DType: p.DType, FP8: p.FP8}.products()
	return fmt.Sprintf("%s (%d parameters) on %s in %s, %s; batch %d, %s", plain.Line(p.Model), p.Params, p.Device, products, ranks, p.Batch, sizes)
}
