package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/internal/mlflow"
	"github.com/sherd-ml/sherd/nn"
)

// ErrStopped matches the error of work that ended early because a rank's context did.
var ErrStopped = errors.New("stopped")

// Result is what a finished run leaves. But for Steps, it is known on rank 0 alone.
type Result struct {
	// Steps is how many were taken, which Options.Patience may make fewer than were planned.
	Steps int
	// BestStep is the step that was exported for having the least validation loss, or zero.
	BestStep int
	// Loss is the mean over the last steps, up to 20, and ValLoss that of the result on the validation data. Either may be nil.
	Loss, ValLoss *float64
	// The paths of the results. Adapter is empty without LoRA, and Curve without a finite loss.
	Model, Adapter, Curve string
	// Sample is the model's continuation of Prompt, the start of an item of the data.
	Prompt, Sample string

	seen string // for the command
}

// run is one process's part in a training run.
type run struct {
	*job
	opts            Options
	earlier         inheritance
	folder          *runFolder
	model           *model
	set, validation *data.Dataset // validation may be nil
	trainer         *Trainer
	batching        data.Batching
	valBatching     data.Batching
	microBatch      int // as it was chosen
	state           state
	series          *checkpoint.Series
	savedStep       int
	roomToSave      bool            // if not, no save is tried at intervals
	savedCurve      *curve          // of the checkpoint that `sherd export` has restored
	drawn           bool            // the curve
	valLoss         *float64        // of this process's latest validation
	valMetrics      []metric        // likewise
	history         *history        // nil on all ranks but the first
	tracker         *mlflow.Tracker // likewise, and unless one is asked for
}

// Run trains a model in the folder opts.Out, from the newest whole checkpoint there, and exports it.
// When ctx ends on any rank, all of them save at one step and return an error that matches ErrStopped.
func Run(ctx context.Context, opts Options) (result Result, err error) {
	earlier := opts.inherit()
	if err := opts.validate(jobSize()); err != nil {
		return result, err
	}
	var stop error // which is no failure of the job
	err = withJob(ctx, "train "+filepath.Clean(opts.Out), opts.Setup, opts.Seed, opts.Monitor.guarded(), func(j *job) (err error) {
		if result, err = (&run{job: j, opts: opts, earlier: earlier}).do(ctx); errors.Is(err, ErrStopped) {
			stop, err = err, nil
		} else if ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx))) {
			err = fmt.Errorf("%w before the first step", ErrStopped)
		}
		return err
	})
	if stop != nil && jobRank() != 0 {
		stop = fmt.Errorf("%w: %w", ErrOtherRank, stop)
	}
	return result, cmp.Or(err, stop)
}

func (r *run) do(ctx context.Context) (result Result, err error) {
	if r.folder, err = r.openFolder(ctx, r.opts.Out); err != nil {
		return result, err
	}
	defer r.folder.close()
	defer func() { err = r.close(err) }()
	r.monitor = r.monitor.mapped(r.folder.named)
	if len(r.earlier.taken) > 0 {
		r.monitor.notef("taken from the run in %s: %s", r.opts.Out, strings.Join(r.earlier.taken, " "))
	}
	for _, prepare := range []func(context.Context) error{r.openInputs, r.build, r.resume, r.readyFolder} {
		if err := prepare(ctx); err != nil {
			return result, err
		}
	}
	if err := r.train(ctx); err != nil {
		return result, err
	}
	return r.finish(ctx)
}

// readyFolder finds before the first step whatever would stop the run from saving, and opens the logs.
func (r *run) readyFolder(context.Context) error {
	return r.onLeader("folder", func() error {
		if r.state.Step == 0 {
			if err := r.folder.startAfresh(r.monitor); err != nil {
				return err
			}
		}
		if err := r.checkRoom(); err != nil {
			return err
		}
		r.writeSettings()
		r.history = openHistory(r.folder.dir, r.state.Step, r.monitor)
		r.tracker = r.startTracking()
		return nil
	})
}

// close waits for a save in the background, and draws the curve of a run that ended early too.
func (r *run) close(err error) error {
	err = r.folder.namedError(err)
	if r.series != nil {
		if err != nil && !errors.Is(err, ErrStopped) {
			r.world.Fail(err) // or closing the series would wait for ranks that wait for this one
		}
		err = cmp.Or(err, r.folder.namedError(r.series.Close()))
	}
	if r.history != nil {
		r.drawCurve()
		r.history.close()
		r.endTracking(err)
	}
	r.closeSets()
	return err
}

func (r *run) closeSets() {
	for _, set := range []*data.Dataset{r.set, r.validation} {
		if set != nil {
			set.Close()
		}
	}
}

func (r *run) openInputs(ctx context.Context) (err error) {
	o := &r.opts
	if err := r.checkDataFirst(ctx, o.ModelOptions, func(m *model) error { return r.checkSets(ctx, m) }); err != nil {
		return err
	}
	if r.model, err = r.openModel(ctx, o.ModelOptions); err != nil {
		return err
	}
	if r.leads() {
		if err := r.model.checkKeptBy(o.Out); err != nil {
			return err
		}
	}
	return r.openSets(ctx, ownPaths(o.Out))
}

// openSets opens the data and the validation data for the model, without the run's own paths.
func (r *run) openSets(ctx context.Context, own []string) error {
	o := &r.opts
	if err := o.suit(r.model.Config); err != nil {
		return err
	}
	o.Data.kind = o.objectiveKind().rows
	r.settleDropout()
	r.trainNewTokens()
	if err := r.settleAdapter(); err != nil {
		return err
	}
	c, err := r.model.cutFor(o.Data.Seq, max(r.model.usable(), r.model.Config.MaxPositions))
	if err != nil {
		return err
	}
	if r.earlier.whole {
		c.most = max(c.seq, r.model.usable(), r.model.Config.MaxPositions)
	}
	heldOut := slices.DeleteFunc(pathsOf(o.ValPaths), func(path string) bool { return slices.Contains(pathsOf(o.Data.Paths), path) })
	if r.set, err = r.openData(ctx, "data", o.Data, c, r.model, slices.Concat(own, heldOut)...); err != nil {
		return err
	}
	o.Data.Seq = r.set.Fingerprint().Seq
	c.seq = o.Data.Seq
	r.model.teachEnds(r.set.Stats().Examples > 0)
	switch {
	case len(o.ValPaths) > 0:
		held := o.Data
		held.Paths, held.Split, held.heldOut = o.ValPaths, "", true
		r.validation, err = r.openData(ctx, "validation data", held, c, r.model, own...)
	case o.ValSplit > 0:
		var rest *data.Dataset
		if rest, r.validation, err = r.set.Split(o.ValSplit); err != nil {
			return fmt.Errorf("--val-split: %w", err)
		}
		r.set = rest
		r.monitor.notef("validation data: %d of these are set aside", r.validation.Len())
	}
	if err != nil {
		return err
	}
	return r.model.settleHead(o.Method, true, r.monitor, r.set, r.validation)
}

// build makes the trainer and the series of checkpoints.
func (r *run) build(ctx context.Context) error {
	reading, stopReading := context.WithCancel(ctx)
	defer stopReading()
	weights, awaitDigest, err := r.beginComparing(reading, r.model, true) // the disk works while the step is planned
	if err != nil {
		return err
	}
	if err := r.openMethod(ctx, &r.opts.Method); err != nil {
		return err
	}
	if err := r.opts.checkSecondModels(r.model, longestSequence(r.set, r.validation), r.monitor); err != nil {
		return err
	}
	steps, err := r.length()
	if err != nil {
		return err
	}
	r.settleRate(steps)
	r.state = r.newState(steps)
	if err := r.compareSettings(); err != nil {
		return err
	}
	o := r.opts
	o.LoRA.BaseDType = sherd.Float32
	if weights.bfloat16 && r.compute() == sherd.BFloat16 {
		o.LoRA.BaseDType = sherd.BFloat16 // which loses nothing
	}
	fit, err := r.buildTrainer(o.recipe(r.model))
	if err != nil {
		return err
	}
	r.microBatch = fit.MicroBatch
	adam := r.trainer.Optimizer
	adam.Beta1, adam.Beta2, adam.Epsilon = *o.AdamBeta1, *o.AdamBeta2, *o.AdamEpsilon
	if r.state.Weights, err = awaitDigest(); err != nil {
		return err
	}
	r.describe()
	if err := r.prepareRun(ctx); err != nil {
		return err
	}
	keeping := checkpoint.SeriesOptions{Keep: o.Keep}
	if o.keepsBest() {
		keeping.Spare = r.isNamedBest
	}
	if r.Memory > 0 && !r.onGPU() { // a snapshot is then in the memory that the budget is for
		keeping.SnapshotBytes = cmp.Or(r.Memory-cmp.Or(fit.PeakBytes, r.Memory), -1)
	}
	r.series, err = checkpoint.OpenSeries(r.folder.path(checkpointFolder), r.world, keeping)
	return err
}

// batch is the items of a full update.
func (r *run) batch() int { return int(min(int64(r.opts.Data.Batch), r.set.Len())) }

// feeds returns those of training and of validation, which may be nil.
func (r *run) feeds(s Setup, steps int) (trained, scored *feed) {
	o := r.opts
	if r.validation != nil {
		scored = s.newFeed(r.validation, r.model.Config, o.Data.Batch, 0, 0)
	}
	return s.newFeed(r.set, r.model.Config, o.Data.Batch, o.Seed, steps), scored
}

// loads gives the run's load under any layout of some ranks.
func (r *run) loads(steps, ranks int) func(Setup) (load, error) {
	return func(s Setup) (load, error) {
		trained, scored := r.feeds(s, steps)
		return loadOf(trained, scored, s.dataRanks(ranks), r.opts.Data.MicroBatch)
	}
}

// buildTrainer also settles the layout, and cuts the data into micro-batches that fit.
func (r *run) buildTrainer(recipe Recipe) (fit fitted, err error) {
	microBatch, err := r.settleLayout(recipe, r.opts.Data.MicroBatch, true, r.loads(r.state.Steps, r.world.Size()))
	if err != nil {
		return fit, err
	}
	trained, scored := r.feeds(r.Setup, r.state.Steps)
	l, err := loadOf(trained, scored, r.dataRanks(r.world.Size()), microBatch)
	if err == nil {
		r.trainer, fit, err = r.newTrainer(recipe, l)
	}
	if err == nil {
		r.batching, err = trained.of(r.trainer, fit.MicroBatch)
	}
	if err == nil && scored != nil {
		r.valBatching, err = scored.of(r.trainer, fit.MicroBatch)
	}
	return fit, err
}

// compareSettings catches ranks that were started by hand with different commands.
func (r *run) compareSettings() error {
	first, err := fromLeader(r.job, "settings", func() (state, error) { return r.state, nil })
	if err != nil {
		return err
	}
	found := r.state.differencesFrom(first)
	if first.Steps != r.state.Steps {
		found = append(found, fmt.Sprintf("the length was %d and is now %d", first.Steps, r.state.Steps))
	}
	for _, name := range []string{"eval-every", "keep-best", "patience", "min-delta"} { // which decide what all ranks do next
		if was, now := first.Flags[name], r.state.Flags[name]; string(was) != string(now) {
			found = append(found, fmt.Sprintf("--%s was %s and is now %s", name, was, now))
		}
	}
	if found != nil {
		return fmt.Errorf("from rank 0 to rank %d, %s", r.world.Rank(), strings.Join(found, "; "))
	}
	return nil
}

func (r *run) describe() {
	o, all, trained := r.opts, countElements(nn.Params(r.trainer.Model)), countElements(r.trainer.trained)
	size := count(all, "parameter")
	if trained != all {
		size += fmt.Sprintf(", of which %d are trained", trained)
	}
	if !r.model.Pretrained {
		size += ", with fresh weights"
	}
	if o.Adapter != "" {
		size += ", with the adapter " + o.Adapter
	}
	r.monitor.notef("model: %s, %s", o.Model, size)
	epochs := float64(r.state.Steps) / float64(r.set.UpdatesPerEpoch(o.Data.Batch))
	hint := ""
	if r.state.Trial {
		hint = "; this is a short trial, and --steps or --epochs sets another length"
	} else if o.Steps == 0 && o.Epochs == 0 {
		hint = "; --steps or --epochs sets another length"
	}
	r.monitor.notef("run: %s of batch %d, %s, up to %d tokens each, learning rate %g%s",
		count(int64(r.state.Steps), "step"), r.batch(), count(round(epochs, 2), "epoch"), longestSequence(r.set), *o.LR, hint)
	r.describeMix()
	if idle := r.world.Size() - r.batch()*r.modelRanks(); idle > 0 {
		r.monitor.warnf("a batch of %d leaves %d of the %d ranks without data", r.batch(), idle, r.world.Size())
	}
	if o.inFP8() && !multipliesInFP8(r.trainer.Model) {
		r.monitor.warnf("--fp8 changes nothing, since the blocks of %s have no matrix that is wide enough to gain", o.Model)
	}
	if o.LoRA.Rank > 0 && !r.model.Pretrained {
		r.monitor.warnf("--lora freezes the weights of %s, which are random", o.Model)
	}
}

// trainedByName leaves out frozen weights, which the model's own files or the seed give again.
func (r *run) trainedByName() map[string]*sherd.Param {
	trained := map[string]*sherd.Param{}
	for _, p := range r.trainer.namedTrained() {
		trained[p.Name] = p.Value
	}
	return trained
}

func (r *run) contents(user *state) checkpoint.Contents {
	return checkpoint.Contents{Model: r.trainedByName(), Optimizer: r.trainer.steppers(), User: user, FirstRankOnly: true} // paths may differ between hosts
}
