package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/stop"
	"github.com/sherd-ml/sherd/optim"
)

// Without --save-every, the time between saves doubles from the first of these to the second.
const (
	firstSaveAfter = 30 * time.Second
	mostSaveAfter  = 10 * time.Minute
)

// loop takes a run through its steps. Every choice in it follows from values that all ranks share.
type loop struct {
	*run
	schedule  optim.Schedule
	evalEvery int

	unread    []issued
	skipped   int // updates in a row that were not finite
	lastSave  time.Time
	saveAfter time.Duration
}

// issued is a step that a GPU may still be working on.
type issued struct {
	Step
	result *sherd.Tensor
	// The host reads a result some steps late, so it cannot tell when that step ended.
	clock device.Stopwatch
}

func (r *run) train(ctx context.Context) error {
	l := &loop{run: r, schedule: r.opts.schedule(r.state.Steps), evalEvery: r.evalEvery(), lastSave: time.Now(), saveAfter: firstSaveAfter}
	if err := l.validateResumed(ctx); err != nil {
		return err
	}
	wished, err := l.agree(ctx, 0)
	for err == nil && wished&wishStop == 0 && !l.isOver() {
		wished, err = l.step(ctx)
	}
	if err == nil {
		err = l.readDownTo(0)
	}
	switch {
	case err != nil || l.isOver() && !l.owesJudgement(): // the last save goes with the export
		return err
	case l.state.Step == 0:
		return fmt.Errorf("%w before the first step", ErrStopped)
	}
	if err := l.save(false); err != nil {
		return err
	}
	return fmt.Errorf("%w at step %d of %d, which is saved; the same command resumes", ErrStopped, l.state.Step, l.state.Steps)
}

func (r *run) isOver() bool { return r.state.Step >= r.state.Steps || r.outOfPatience() }

func (l *loop) validationIsDue() bool {
	return l.validation != nil && l.state.Step > 0 && (l.state.Step%l.evalEvery == 0 || l.state.Step >= l.state.Steps)
}

// owesJudgement reports whether the choice of the best step still lacks the current one, since a stop cut its validation short.
func (l *loop) owesJudgement() bool {
	return l.state.Best != nil && l.validationIsDue() && l.state.Best.Judged < l.state.Step
}

// validateResumed makes up for such a validation. It repeats that of a finished run too, whose recorded loss may be of other data.
func (l *loop) validateResumed(ctx context.Context) error {
	owed := l.owesJudgement()
	if !owed && (l.validation == nil || l.state.Best != nil || !l.isOver()) {
		return nil
	}
	if err := l.validate(ctx); err != nil || !owed || l.owesJudgement() {
		return err
	}
	l.savedStep = 0 // its checkpoint lacks the judgement
	return l.save(false)
}

// evalEvery keeps validation, by default, to about a sixth of the time or less.
func (r *run) evalEvery() int {
	if r.validation == nil || r.opts.EvalEvery > 0 {
		return r.opts.EvalEvery
	}
	return max(ceilDiv(r.state.Steps, 10), 2*int(r.validation.UpdatesPerEpoch(r.opts.Data.Batch)))
}

// step issues one update, reads those that are due, and validates or saves if it is time.
func (l *loop) step(ctx context.Context) (wishes, error) {
	if err := l.folder.lostAlready(); err != nil {
		return 0, err
	}
	if err := l.issue(); err != nil {
		return 0, err
	}
	if err := l.catchUp(ctx); err != nil {
		return 0, err
	}
	stop.Postpone(ctx)
	var own wishes
	if every := l.opts.SaveEvery; every > 0 && l.state.Step%every == 0 || every == 0 && l.leads() && l.roomToSave && time.Since(l.lastSave) > l.saveAfter {
		own = wishSave
	}
	// This also confirms that the ranks agreed on every collective so far, which on a GPU a checkpoint must wait for.
	wished, err := l.agree(ctx, own)
	isBest := l.bestStep() == l.state.Step
	if err != nil || wished&wishStop != 0 || wished != wishSave && !isBest || l.isOver() {
		return wished, err
	}
	// While updates fail, a save would only push out an older checkpoint that may be the last good one.
	if err := l.readDownTo(0); err != nil || l.skipped > 0 && !isBest {
		return 0, err
	}
	err = l.save(true)
	l.lastSave, l.saveAfter = time.Now(), min(2*l.saveAfter, mostSaveAfter)
	return 0, err
}

func (l *loop) issue() error {
	clock, before := bridge.Session(l.session).Executor().Device.NewStopwatch(), l.session.Stats()
	update, err := l.set.Update(l.state.Position, l.batching)
	if err != nil {
		return err
	}
	lr := l.schedule(l.state.Step)
	result, err := l.trainer.Update(update, lr)
	if err != nil {
		return fmt.Errorf("step %d: %w", l.state.Step+1, err)
	}
	clock.Stop()
	l.state.Step, l.state.Position = l.state.Step+1, update.Next
	after := l.session.Stats()
	l.unread = append(l.unread, issued{result: result, clock: clock, Step: Step{
		Step: l.state.Step, LR: lr, Tokens: update.Targets, World: l.world.Size(), Epoch: update.Epoch + 1,
		InputTokens: update.Tokens, PaddedTokens: update.Padding, Compiles: after.Graphs, PeakBytes: after.PeakBytes,
		Collectives: Collectives{
			AllGather: after.AllGathers - before.AllGathers, ReduceScatter: after.ReduceScatters - before.ReduceScatters,
			AllReduce: after.AllReduces - before.AllReduces,
		},
	}})
	return nil
}

// catchUp reads the steps that are due. Before a validation that is all of them, and the latest gets its result.
func (l *loop) catchUp(ctx context.Context) error {
	if !l.validationIsDue() {
		return l.readDownTo(l.lag)
	}
	if err := l.readDownTo(1); err != nil {
		return err
	}
	s, metrics, err := l.read(l.unread[0])
	if err != nil {
		return err
	}
	l.unread = nil
	if err := l.validate(ctx); err != nil {
		return err
	}
	s.ValLoss = l.valLoss
	return l.record(s, append(metrics, l.valMetrics...))
}

// validate sets valLoss, to nil if the run is stopped meanwhile.
func (l *loop) validate(ctx context.Context) error {
	l.valLoss, l.valMetrics = nil, nil
	switch result, metrics, err := l.score(ctx, l.trainer, l.validation, l.valBatching, false); {
	case err == nil:
		l.valLoss, l.valMetrics = finite(result.Loss), metrics
		if l.state.Best != nil {
			l.judge(l.valLoss, l.state.Step%l.evalEvery == 0)
		}
	case !errors.Is(err, ErrStopped):
		return fmt.Errorf("validation after step %d: %w", l.state.Step, err)
	}
	return nil
}

// readDownTo waits for the oldest steps until only so many are unread, and records them.
func (l *loop) readDownTo(left int) error {
	for ; len(l.unread) > left; l.unread = l.unread[1:] {
		s, metrics, err := l.read(l.unread[0])
		if err == nil {
			err = l.record(s, metrics)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *loop) read(s issued) (step Step, metrics []metric, err error) {
	values := s.result.Floats()
	s.result.Free()
	took, err := s.clock.Read()
	if err != nil {
		return step, nil, err
	}
	s.Millis = max(round(took.Seconds()*1e3, 3), 0.001)
	s.Loss, s.GradNorm = finite(float64(values[0])), finite(float64(values[1]))
	s.Skipped = s.Loss == nil || s.GradNorm == nil
	for i, name := range slices.Concat(l.trainer.objective.metrics, l.trainer.balancer.metrics()) {
		metrics = append(metrics, metric{name, finite(float64(values[2+i]))})
	}
	return s.Step, metrics, nil
}

func (l *loop) record(s Step, metrics []metric) error {
	if l.history != nil {
		l.history.add(s, metrics)
	}
	if l.monitor.Step != nil {
		l.monitor.Step(s, l.state.Steps)
	}
	if !s.Skipped {
		l.skipped = 0
		return nil
	}
	l.skipped++
	l.state.Skipped++
	l.monitor.warnf("step %d was skipped, because its loss or gradient norm is not finite", s.Step)
	if l.skipped < l.opts.MaxSkipped && (s.Step < l.state.Steps || l.skipped < min(2, s.Step)) {
		return nil
	}
	remains := "no checkpoint was saved. Try a lower --lr"
	if l.savedStep > 0 {
		remains = fmt.Sprintf("the checkpoint of step %d is intact. Try a lower --lr, with another --out", l.savedStep)
	}
	return errors.Join(fmt.Errorf("gave up at step %d after %s in a row whose loss or gradient norm was not finite; %s",
		s.Step, count(int64(l.skipped), "update"), remains), l.series.Wait())
}

// save writes a checkpoint of the current step, unless there is one. No step may be unread. It fails on all ranks or none.
func (r *run) save(inBackground bool) (err error) {
	if r.savedStep == r.state.Step {
		return r.series.Wait()
	}
	if r.history != nil {
		r.history.sync()
	}
	if err := r.onLeader("owner", r.folder.checkOwner); err != nil {
		return err
	}
	saved := r.state
	if inBackground {
		_, err = r.series.Start(saved.Step, r.contents(&saved))
	} else {
		err = r.series.Save(saved.Step, r.contents(&saved))
	}
	r.savedStep = saved.Step
	return err
}

// onLeader has rank 0 do some work, and gives every rank its error. The job goes on.
func (r *run) onLeader(label string, work func() error) error {
	var own error
	message, err := fromLeader(r.job, label, func() (string, error) {
		own = work()
		if own == nil {
			return "", nil
		}
		return own.Error(), nil
	})
	if err == nil && message != "" {
		return cmp.Or(own, errors.New(message))
	}
	return err
}
