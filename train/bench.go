package train

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/host/clock"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// workloads has each preset's rows for one rank, and their length.
var workloads = map[string]struct{ cpu, gpu data.Shape }{
	"micro":   {data.Shape{Rows: 2, Length: 16}, data.Shape{Rows: 2, Length: 16}},
	"small":   {data.Shape{Rows: 8, Length: 128}, data.Shape{Rows: 32, Length: 256}},
	"gpt2":    {data.Shape{Rows: 2, Length: 256}, data.Shape{Rows: 16, Length: 1024}},
	"smol":    {data.Shape{Rows: 2, Length: 256}, data.Shape{Rows: 8, Length: 2048}},
	"llama1b": {data.Shape{Rows: 1, Length: 256}, data.Shape{Rows: 4, Length: 2048}},
}

// These steps run before and after those that are timed.
const warmupSteps, profiledSteps = 3, 3

// BenchOptions configure Bench.
type BenchOptions struct {
	Setup
	Workload string // a preset
	Steps    int    // how many to time
	// Batch, over all ranks, and Seq replace the workload's unless zero. MicroBatch is as in Options.
	Batch, Seq, MicroBatch int
	LoRA                   models.LoRA // none at a Rank of zero
	// Profile runs three more steps, and times each of their kernels.
	Profile bool
	// Dump, if not nil, gets rank 0's graphs after each pass of the compiler.
	Dump    io.Writer
	Monitor Monitor

	Method
}

// Validate checks the options for a number of ranks, without looking at the machine.
func (o BenchOptions) Validate(ranks int) error {
	if _, known := workloads[o.Workload]; !known {
		return fmt.Errorf("there is no workload %q; there are %s", o.Workload, strings.Join(models.PresetNames(), ", "))
	}
	shape := workloads[o.Workload].cpu
	if o.onGPU() {
		shape = workloads[o.Workload].gpu
	}
	if err := cmp.Or(o.Setup.Validate(ranks), o.validateCluster(), o.validateMethod(), within("steps", o.Steps, 1, maxCount),
		within("lora", o.LoRA.Rank, 0, 4096), o.validateTraining(o.Method, o.LoRA.Rank > 0)); err != nil {
		return err
	}
	ranks = o.dataRanks(ranks)
	return checkFullUpdate(cmp.Or(o.Batch, shape.Rows*ranks), cmp.Or(o.Seq, shape.Length), o.MicroBatch, ranks)
}

// maxCount bounds the steps of a run, and the tokens of an update.
const maxCount = math.MaxInt32

func checkBatch(batch, seq, microBatch int) error {
	err := cmp.Or(within("batch", batch, 1, maxCount), within("seq", seq, 1, maxCount), within("micro-batch", microBatch, 0, maxCount))
	if err == nil && batch > maxCount/seq {
		return fmt.Errorf("--batch %d times --seq %d is over the limit of %d tokens in an update", batch, seq, maxCount)
	}
	return err
}

// checkFullUpdate bounds what fullUpdate holds on the host, and the calls that it takes.
func checkFullUpdate(batch, seq, microBatch, ranks int) error {
	const mostTokens, mostPasses = 1 << 24, 1 << 14
	if err := checkBatch(batch, seq, microBatch); err != nil {
		return err
	}
	switch share := ceilDiv(batch, ranks); {
	case share*seq > mostTokens:
		return fmt.Errorf("--batch %d and --seq %d give a rank more than the limit of %d tokens in an update", batch, seq, mostTokens)
	case microBatch > 0 && ceilDiv(share, microBatch) > mostPasses:
		return fmt.Errorf("--batch %d and --micro-batch %d give more than the limit of %d micro-batches in an update", batch, microBatch, mostPasses)
	}
	return nil
}

// Benchmark is what Bench measured.
type Benchmark struct {
	Workload   string `json:"workload"`
	Mode       string `json:"mode"` // the back end
	Parallel   string `json:"parallel"`
	Device     string `json:"device"`
	DType      string `json:"dtype"`
	FP8        bool   `json:"fp8"`
	Steps      int    `json:"steps"`
	World      int    `json:"world"`
	Params     int64  `json:"params"`
	Batch      int    `json:"batch"` // over all ranks
	Seq        int    `json:"seq"`
	MicroBatch int    `json:"micro_batch"`
	Layout     string `json:"layout"` // as flags

	FirstStepSeconds float64 `json:"first_step_s"` // with planning, compiling and filling the weights
	StepMillis       float64 `json:"step_ms"`      // the median
	TokensPerSecond  int64   `json:"tokens_per_s"`
	// PeakMiB is the largest rank's resident set on a CPU, and its tensor memory on a GPU. PeakBytes is tensor memory on both.
	PeakMiB       int64    `json:"peak_mib"`
	PeakBytes     int64    `json:"peak_bytes"`
	TensorPeakMiB int64    `json:"tensor_peak_mib"` // PeakBytes, rounded down
	Loss          *float64 `json:"loss"`            // of the last step; nil if not finite
	Compiles      int      `json:"compiles"`
	Hardware      string   `json:"hardware"`

	Profile *sherd.Profile `json:"-"` // if asked for
}

// Bench times the trainer's step on random tokens. Each step is timed from its tokens on the host to its loss on the host.
func Bench(opts BenchOptions) (result Benchmark, err error) {
	if err := opts.Validate(jobSize()); err != nil {
		return result, err
	}
	err = withJob(context.Background(), "bench "+opts.Workload, opts.Setup, 0, opts.Monitor.guarded(), func(j *job) (err error) {
		result, err = bench(j, opts)
		return err
	})
	return result, err
}

func bench(j *job, opts BenchOptions) (Benchmark, error) {
	shape, ranks := workloads[opts.Workload].cpu, j.dataRanks(j.world.Size())
	if j.onGPU() {
		shape = workloads[opts.Workload].gpu
	}
	b := Benchmark{
		Workload: opts.Workload, Mode: j.Backend, Parallel: j.Parallel, Device: j.Device, DType: j.DType, FP8: j.inFP8(), Steps: opts.Steps,
		World: j.world.Size(), Batch: cmp.Or(opts.Batch, shape.Rows*ranks), Seq: cmp.Or(opts.Seq, shape.Length), Hardware: j.session.Device(),
	}
	if err := checkFullUpdate(b.Batch, b.Seq, opts.MicroBatch, ranks); err != nil { // the device was not known before
		return b, err
	}
	config, err := models.Preset(opts.Workload)
	if err != nil {
		return b, err
	}
	config.MaxPositions = max(config.MaxPositions, b.Seq)
	if err := j.openMethod(context.Background(), &opts.Method); err != nil {
		return b, err
	}
	if err := opts.checkSecondModels(&model{Source: &models.Source{Config: config}}, b.Seq, Monitor{}); err != nil {
		return b, err
	}
	recipe := Recipe{Source: &models.Source{Config: config}, LoRA: opts.LoRA, WeightDecay: 0.01, Clip: 1, Method: opts.Method}
	if j.leads() {
		recipe.Dump = opts.Dump
	}
	length := b.Seq * opts.objectiveKind().rows.Sequences() // of an item
	start := clock.Now()
	if opts.MicroBatch, err = j.settleLayout(recipe, opts.MicroBatch, true, fullLoads(b.Batch, length, opts.MicroBatch, b.World)); err != nil {
		return b, err
	}
	ranks = j.dataRanks(b.World)
	t, fit, err := j.newTrainer(recipe, fullLoad(b.Batch, length, opts.MicroBatch, ranks))
	planning := (clock.Now() - start).Seconds()
	if err != nil {
		return b, err
	}
	b.Parallel, t.Optimizer.Beta2 = j.Parallel, 0.999
	update := fullUpdate(b.Batch, length, fit.MicroBatch, ranks)
	b.Params, b.MicroBatch = countElements(nn.Params(t.Model)), update.MicroBatches[0].Rows

	b.Layout = j.flagsOf(b.MicroBatch)

	random := rand.New(rand.NewPCG(0, uint64(t.ranks.data.Rank())))
	var seconds []float64
	var loss float32
	refill := func() error {
		fillRandomly(update, ceilDiv(b.Batch-t.ranks.data.Rank(), ranks), int32(config.Vocab), random)
		if r := t.objective.reference; r != nil { // which a run computes beforehand
			r.updated = false
		}
		return t.Prepare(update)
	}
	run := func(steps int) error {
		for range steps {
			if err := refill(); err != nil {
				return err
			}
			start := clock.Now()
			result, err := t.Update(update, 1e-4)
			if err != nil {
				return err
			}
			loss = result.Floats()[0]
			if err := j.session.Sync(); err != nil { // a GPU may give the loss before the step has ended
				return err
			}
			seconds = append(seconds, (clock.Now() - start).Seconds())
			result.Free()
		}
		return nil
	}
	if err := run(warmupSteps + opts.Steps); err != nil {
		return b, err
	}
	step := median(seconds[warmupSteps:])
	b.FirstStepSeconds, b.StepMillis = round(planning+seconds[0], 3), round(step*1e3, 3)
	b.TokensPerSecond, b.Loss = int64(math.Round(float64(update.Targets)/step)), finite(round(float64(loss), 3))
	if err = b.measureMemory(j); err == nil && opts.Profile {
		refill = func() error { return nil } // a reference is no part of a step
		b.Profile, err = j.session.Profile(func() error { return run(profiledSteps) })
	}
	return b, err
}

// fillRandomly gives a number of rows random tokens, and masks the rest.
func fillRandomly(update data.Update, rows int, vocab int32, random *rand.Rand) {
	for _, batch := range update.MicroBatches {
		for row := range batch.Rows {
			token := random.Int32N(vocab)
			for i := row * batch.Length; i < (row+1)*batch.Length; i++ {
				batch.Inputs[i], token = token, random.Int32N(vocab)
				batch.Targets[i] = token
				if rows <= 0 {
					batch.Targets[i] = data.NoTarget
				}
			}
			rows--
		}
	}
}

func (b *Benchmark) measureMemory(j *job) (err error) {
	stats := j.session.Stats()
	own := [2]int64{stats.PeakBytes, stats.PeakBytes}
	if !j.onGPU() {
		if own[1], err = peakResident(); err != nil {
			return err
		}
	}
	peaks, err := gather(j.world, "peak memory", own)
	for _, peak := range peaks {
		b.PeakBytes, b.PeakMiB = max(b.PeakBytes, peak[0]), max(b.PeakMiB, peak[1]>>20)
	}
	b.Compiles, b.TensorPeakMiB = stats.Graphs, b.PeakBytes>>20
	return err
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func round(x float64, decimals int) float64 {
	return math.Round(x*math.Pow10(decimals)) / math.Pow10(decimals)
}
