package train

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/host/stop"
)

// ErrOtherRank matches a job's error on all ranks but one, so that a program can print it once.
var ErrOtherRank = errors.New("another rank reports this")

// job is this process's place among the ranks.
type job struct {
	Setup
	session *sherd.Session
	world   *dist.Group
	monitor Monitor // empty on all ranks but the first
	lag     int     // how many results stay unread, so that a GPU always has work queued
}

// spareProcs is how many goroutines may run beside the compute threads: collectives, heartbeats, batches and saves.
const spareProcs = 3

// withJob opens the device, joins the job that started this process, and does the work. The name says what the work is,
// and keeps out the ranks of another job. The end of ctx ends the wait for the other ranks.
func withJob(ctx context.Context, name string, setup Setup, seed uint64, monitor Monitor, work func(*job) error) error {
	ranks := jobSize()
	j := &job{Setup: setup.WithDefaults()}
	if j.onGPU() {
		j.lag = 2
	}
	j.Threads = cmp.Or(j.Threads, comm.Cores())
	if ranks > 1 && runtime.GOMAXPROCS(0) < j.Threads+spareProcs {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(j.Threads + spareProcs))
	}
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	var err error
	j.session, err = sherd.NewSession(sherd.Options{
		Device: j.Device, Threads: j.Threads, Seed: seed, Deterministic: j.Deterministic, Warnings: warnings{monitor},
	})
	if err != nil {
		return failWithoutDevice(ctx, name, err)
	}
	defer j.session.Close()
	if j.world, err = dist.JoinContext(ctx, j.session, dist.Options{Name: name}); err != nil {
		if ctx.Err() != nil {
			return stoppedEarly()
		}
		return outcome(err, err)
	}
	if j.leads() {
		j.monitor = monitor
	}
	j.describe()
	if opErr := sherd.Try(func() { err = work(j) }); opErr != nil {
		err = opErr
	}
	if err != nil {
		j.world.Fail(err)
	}
	closed := j.world.Close()
	if verdict, ok := errors.AsType[*comm.Failure](closed); ok && verdict.Cause == comm.Lost && stop.MayExit(ctx) {
		return stoppedEarly() // as the lost rank has
	}
	return outcome(err, closed)
}

// stoppedEarly is the error of a rank that was asked to stop before it had anything to save.
func stoppedEarly() error {
	err := fmt.Errorf("%w, with no new step to save", ErrStopped)
	if jobRank() != 0 {
		return fmt.Errorf("%w: %w", ErrOtherRank, err)
	}
	return err
}

func (j *job) leads() bool { return j.world.Rank() == 0 }

func (j *job) describe() {
	ranks := "1 rank"
	if j.world.Size() > 1 {
		ranks = fmt.Sprintf("%d ranks (%s over %s)", j.world.Size(), j.strategy(), j.world.Transport())
	}
	j.monitor.notef("device %s: %s; %s; %s", j.Device, j.session.Device(), j.products(), ranks)
	if idle := comm.IdleCores(); !j.onGPU() && idle >= runtime.NumCPU() && j.Threads >= runtime.NumCPU() {
		j.monitor.warnf("the launcher confines a rank to %d of the %d cores that it could have; mpirun has --bind-to none, and srun --cpus-per-task",
			runtime.NumCPU(), runtime.NumCPU()+idle)
	}
}

// failWithoutDevice joins the job only to end it, so that the other ranks neither wait for this one nor repeat its error.
func failWithoutDevice(ctx context.Context, name string, cause error) error {
	if jobSize() == 1 {
		return cause
	}
	joined, err := comm.Join(ctx, comm.Options{Name: name})
	if err != nil {
		return outcome(cause, err)
	}
	joined.Fail(cause)
	return outcome(cause, joined.Close())
}

// outcome combines this rank's error with that of leaving the job. All ranks learn the same first failure, which decides
// the one that reports it.
func outcome(err, closed error) error {
	var verdict *comm.Failure
	if jobSize() == 1 || !errors.As(closed, &verdict) {
		return cmp.Or(err, closed)
	}
	reporter := verdict.Rank
	if verdict.Cause != comm.Reported {
		reporter = 1 - min(verdict.Rank, 1) // the rank at fault may be dead
	}
	switch {
	case jobRank() != reporter:
		return fmt.Errorf("%w: %w", ErrOtherRank, verdict)
	case verdict.Unwrap() != nil && onOneHost():
		return cmp.Or(err, verdict.Unwrap())
	}
	return verdict
}

func onOneHost() bool {
	_, ranks, _, localRanks, _ := comm.Detect()
	return ranks == localRanks
}

// leaderFirst lets rank 0 fill a cache, and show its progress, before the others on its host look there.
func (j *job) leaderFirst(label string, work func() error) error {
	if !onOneHost() {
		return work()
	}
	if j.leads() {
		if err := work(); err != nil {
			return err
		}
	}
	if _, err := j.world.Exchange(label, nil); err != nil || j.leads() {
		return err
	}
	return work()
}

// gather gives every rank each rank's value. It runs on the host, and does not wait for a GPU.
func gather[T any](world *dist.Group, label string, own T) ([]T, error) {
	message, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	messages, err := world.Exchange(label, message)
	all := make([]T, len(messages))
	for i, message := range messages {
		err = cmp.Or(err, json.Unmarshal(message, &all[i]))
	}
	return all, err
}

// jobSize is the number of ranks in the job that started this process.
func jobSize() int {
	_, ranks, _, _, _ := comm.Detect()
	return ranks
}

// fromLeader gives every rank a value that rank 0 finds.
func fromLeader[T any](j *job, label string, find func() (T, error)) (value T, err error) {
	var own *T
	if j.leads() {
		if value, err = find(); err != nil {
			return value, err
		}
		own = &value
	}
	all, err := gather(j.world, label, own)
	if err != nil {
		return value, err
	}
	return *all[0], nil
}

// wishes is what a rank asks of all, between two steps.
type wishes uint8

const (
	wishStop wishes = 1 << iota
	wishSave
)

// agree returns all ranks' wishes together, with a stop if any rank's context has ended.
func (j *job) agree(ctx context.Context, own wishes) (wishes, error) {
	if ctx.Err() != nil {
		own |= wishStop
	}
	if j.world.Size() == 1 {
		return own, nil
	}
	all, err := j.world.Exchange("between steps", []byte{byte(own)})
	for _, each := range all {
		own |= wishes(each[0])
	}
	return own, err
}

func jobRank() int {
	rank, _, _, _, _ := comm.Detect()
	return rank
}
