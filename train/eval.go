package train

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/nn"
)

// EvalOptions configure Evaluate.
type EvalOptions struct {
	Setup
	ModelOptions
	Data    DataOptions
	Seed    uint64 // of fresh weights
	Monitor Monitor

	Method
}

// Validate checks the options for a number of ranks, without looking at the machine.
func (o EvalOptions) Validate(ranks int) error {
	return cmp.Or(o.requireModel(), o.refuseFP8(), o.Data.validate(), o.Setup.Validate(ranks), o.validateCluster(), o.validateMethod())
}

func (o ModelOptions) requireModel() error {
	if o.Model == "" && o.Adapter == "" {
		return errors.New("--model is required, unless there is an --adapter")
	}
	return nil
}

// Evaluation is a model's mean loss on some data.
type Evaluation struct {
	Loss   float64 `json:"loss"`
	Tokens int64   `json:"tokens"` // the targets, each counted once
	// Accuracy is the share of them that the model would have picked, under the objective "sft".
	Accuracy float64 `json:"mean_token_accuracy"`

	sources *[]SourceEvaluation // a slice would keep evaluations from being compared
	metrics *map[string]float64
}

// Metrics returns those of another objective than "sft", under their names in metrics.jsonl, and the count of "items". One that
// is not defined, such as the precision of a class that was never picked, is absent.
func (e Evaluation) Metrics() map[string]float64 { return orZero(e.metrics) }

// Sources returns the same for each source of the data, if it has several.
func (e Evaluation) Sources() []SourceEvaluation { return orZero(e.sources) }

// SourceEvaluation is the part of an Evaluation that falls on one source.
type SourceEvaluation struct {
	Name   string  `json:"name"`
	Loss   float64 `json:"loss"`
	Tokens int64   `json:"tokens"`
}

// Evaluate measures a model's loss, without dropout.
func Evaluate(ctx context.Context, opts EvalOptions) (result Evaluation, err error) {
	if err := opts.Validate(jobSize()); err != nil {
		return result, err
	}
	err = withJob(ctx, "eval "+opts.Model, opts.Setup, opts.Seed, opts.Monitor.guarded(), func(j *job) (err error) {
		result, err = evaluate(ctx, j, opts)
		return err
	})
	return result, err
}

func evaluate(ctx context.Context, j *job, opts EvalOptions) (result Evaluation, err error) {
	opts.Data.heldOut = true
	err = j.checkDataFirst(ctx, opts.ModelOptions, func(m *model) error {
		set, err := j.openScored(ctx, &opts, m)
		if err != nil {
			return err
		}
		return set.Close()
	})
	if err != nil {
		return result, err
	}
	m, err := j.openFinished(ctx, opts.ModelOptions)
	if err != nil {
		return result, err
	}
	set, err := j.openScored(ctx, &opts, m)
	if err != nil {
		return result, err
	}
	defer set.Close()
	if err := j.openMethod(ctx, &opts.Method); err != nil {
		return result, err
	}
	if err := opts.checkSecondModels(m, longestSequence(set), j.monitor); err != nil {
		return result, err
	}
	recipe := Recipe{Source: m.Source, Method: opts.Method, accuracy: true}
	microBatch, err := j.settleLayout(recipe, opts.Data.MicroBatch, false, func(s Setup) (load, error) {
		return loadOf(nil, s.newFeed(set, m.Config, opts.Data.Batch, 0, 0), s.dataRanks(j.world.Size()), opts.Data.MicroBatch)
	})
	if err != nil {
		return result, err
	}
	scored := j.newFeed(set, m.Config, opts.Data.Batch, 0, 0)
	l, err := loadOf(nil, scored, j.dataRanks(j.world.Size()), microBatch)
	if err != nil {
		return result, err
	}
	t, fit, err := j.newTrainer(recipe, l)
	if err != nil {
		return result, err
	}
	batching, err := scored.of(t, fit.MicroBatch)
	if err != nil {
		return result, err
	}
	if r := t.objective.reference; r != nil && r.model == t.Model {
		j.monitor.warnf("without --reference the model is compared with itself, so every reward is zero")
	}
	if err := j.prepare(ctx, t, stretch{set, batching, 0}); err != nil {
		return result, err
	}
	result, metrics, err := j.score(ctx, t, set, batching, true)
	if opts.settled()["objective"] != usualMethod["objective"] {
		result.metrics = &map[string]float64{"items": float64(set.Len())}
		for _, each := range metrics {
			if name := strings.TrimPrefix(each.name, validationPrefix); each.value != nil && !strings.HasPrefix(name, "loss/") {
				result.Metrics()[name] = *each.value
			}
		}
	}
	if err == nil && finite(result.Loss) == nil {
		err = errors.New("the loss is not finite; the weights may have diverged")
	}
	return result, err
}

func (j *job) openScored(ctx context.Context, opts *EvalOptions, m *model) (*data.Dataset, error) {
	c, err := m.cutFor(opts.Data.Seq, m.usable())
	if err = cmp.Or(err, opts.suit(m.Config)); err != nil {
		return nil, err
	}
	if m.Pretrained && c.seq > m.usable() {
		j.monitor.warnf("--seq %d is past the %d tokens that the model was trained on", c.seq, m.usable())
	}
	opts.Data.kind = opts.objectiveKind().rows
	set, err := j.openData(ctx, "data", opts.Data, c, m)
	if err != nil {
		return nil, err
	}
	if err := m.settleHead(opts.Method, false, j.monitor, set); err != nil {
		return nil, errors.Join(err, set.Close())
	}
	return set, nil
}

// score returns this rank's sums of the objective on the micro-batches of a call, without dropout. It leaves training as it was.
func (t *Trainer) score(batches []data.MicroBatch) (*sherd.Tensor, error) {
	if t.drops {
		nn.SetTraining(t.Model, false)
		defer nn.SetTraining(t.Model, true)
	}
	sum := func() *sherd.Tensor {
		return t.sumWithoutGrad(batches, func(batch data.MicroBatch) *sherd.Tensor {
			_, sums := t.sums(batch, true)
			return sums
		})
	}
	return t.withRoom(func() (*sherd.Tensor, error) {
		return t.cacheFor(call{purpose: "scoring", batches: len(batches)}).Run(sum)
	}, nil)
}

// score goes through a data set once. If any rank's context ends, all return an error that matches ErrStopped.
func (j *job) score(ctx context.Context, t *Trainer, set *data.Dataset, b data.Batching, showProgress bool) (result Evaluation, metrics []metric, err error) {
	var divisor float64
	var sums []float64
	var unread []*sherd.Tensor
	readDownTo := func(left int) {
		for ; len(unread) > left; unread = unread[1:] {
			sums = append(sums, make([]float64, unread[0].Len()-len(sums))...)
			for i, sum := range unread[0].Floats() {
				sums[i] += float64(sum)
			}
			unread[0].Free()
		}
	}
	apart := sourceLosses{sources: dataInternals.Sources(set)}
	for update, err := range set.InOrder(b) {
		if err != nil {
			return result, nil, err
		}
		if wished, err := j.agree(ctx, 0); err != nil || wished&wishStop != 0 {
			readDownTo(0)
			return result, nil, cmp.Or(err, ErrStopped)
		}
		for _, batches := range t.calls(update.MicroBatches) {
			loss, err := t.score(batches)
			if err != nil {
				return result, nil, err
			}
			unread = append(unread, loss)
			readDownTo(j.lag)
		}
		result.Tokens, divisor = result.Tokens+update.Targets, divisor+float64(t.objective.count(update))
		if apart.endsAt(update.Next) {
			readDownTo(0)
			apart.add(sums[0], divisor, result.Tokens)
		}
		if showProgress {
			j.monitor.progress("evaluating", update.Next, set.Len())
		}
	}
	readDownTo(0)
	sums = append(sums, apart.sums...)
	if rank, _ := t.ranks.at(pipelineAxis, contextAxis, tensorAxis); rank > 0 { // those that share examples have the same sums
		clear(sums)
	}
	means, err := j.meansOverRanks(sums, divisor)
	if err != nil {
		return result, nil, err
	}
	result.Loss = means[0]
	for i, name := range t.objective.metrics {
		metrics = append(metrics, metric{validationPrefix + name, finite(means[1+i])})
		if name == accuracyMetric {
			result.Accuracy = means[1+i]
		}
	}
	if details := t.objective.details; details != nil {
		for _, each := range details(means[1+len(t.objective.metrics):]) {
			metrics = append(metrics, metric{validationPrefix + each.name, each.value})
		}
	}
	if apart.sources != nil {
		result.sources = new(apart.results(means[len(means)-len(apart.sums):], divisor))
	}
	for _, s := range result.Sources() {
		metrics = append(metrics, metric{validationPrefix + "loss/" + s.Name, finite(s.Loss)})
	}
	return result, metrics, nil
}

func (j *job) meansOverRanks(sums []float64, divisor float64) ([]float64, error) {
	var own []uint64 // JSON has no NaN
	for _, sum := range sums {
		own = append(own, math.Float64bits(sum))
	}
	all, err := gather(j.world, "evaluation", own)
	means := make([]float64, len(sums))
	for _, each := range all {
		for i, bits := range each {
			means[i] += math.Float64frombits(bits) / divisor
		}
	}
	return means, err
}
