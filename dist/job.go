// Package dist spreads training over ranks: groups and their collectives, and sharding or replicating a model in place.
// When a rank dies, freezes or disagrees with another, every other gets an error that names it.
package dist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/host/turns"
)

// Options configure Join. A zero time takes the environment variable beside it, or else the default.
type Options struct {
	// Name says what the job does, such as where it writes. Rank 0 refuses a rank that gives another, so that two jobs
	// which are started with the same variables cannot take each other's ranks.
	Name string
	// Transport is "shm", "mpi" or "nccl". Empty picks the one that suits the device and the hosts.
	Transport string
	// JoinTimeout is how long Join waits for all ranks. SHERD_JOIN_TIMEOUT; 5 minutes.
	JoinTimeout time.Duration
	// FreezeTimeout is how long a rank may send no heartbeat, and how long a network may be down.
	// SHERD_FREEZE_TIMEOUT; 1 minute.
	FreezeTimeout time.Duration
	// CollectiveTimeout is how long a rank waits before it says for whom. It then waits on for as long as they are
	// alive. SHERD_COLLECTIVE_TIMEOUT; 30 seconds.
	CollectiveTimeout time.Duration
}

// Join returns the group of all ranks of the job that started this process: under sherd run, mpirun, srun or torchrun.
// Any other process is a job of one rank. Close the group when the work is done, before the session.
func Join(s *sherd.Session, opts Options) (*Group, error) {
	return JoinContext(context.Background(), s, opts)
}

// JoinContext is [Join], but gives up the wait for the other ranks when ctx ends. Once it has returned, ctx has no effect.
func JoinContext(ctx context.Context, s *sherd.Session, opts Options) (*Group, error) {
	if s.IsFake() {
		return nil, errors.New("a fake session cannot join a job; use Fake")
	}
	job, err := comm.Join(ctx, comm.Options{
		Name:        opts.Name,
		JoinTimeout: opts.JoinTimeout, FreezeTimeout: opts.FreezeTimeout, CollectiveTimeout: opts.CollectiveTimeout,
		Notify: bridge.Session(s).Notify,
	})
	if err != nil {
		return nil, err
	}
	return newWorld(s, job, opts.Transport)
}

func allRanks(n int) []int {
	ranks := make([]int, n)
	for i := range ranks {
		ranks[i] = i
	}
	return ranks
}

func newWorld(s *sherd.Session, job *comm.Job, transport string) (*Group, error) {
	world, err := formGroup(s, job, allRanks(job.Size()), transport)
	if err != nil {
		job.Fail(err)
		return nil, cmp.Or(job.Close(), err)
	}
	world.isWorld = true
	bridge.Session(s).Random().SetRank(job.Rank(), job.Size())
	return world, nil
}

// Fake returns one rank's end of a job that does not exist, for a fake session to plan with.
func Fake(s *sherd.Session, rank, size int) (*Group, error) {
	if !s.IsFake() || rank < 0 || rank >= size {
		return nil, fmt.Errorf("a fake group needs a fake session, and a rank below its size; got rank %d of %d", rank, size)
	}
	return fakeGroup(s, rank, allRanks(size)), nil
}

// Local runs a job of n ranks as goroutines of this process, each with a session of its own, and waits for them.
// It suits tests. It returns the error of the rank that failed first; an op's [*sherd.Error] counts as one.
func Local(n int, opts sherd.Options, rank func(s *sherd.Session, world *Group) error) error {
	if n < 1 {
		return fmt.Errorf("a job needs a rank or more, not %d", n)
	}
	opts.Threads = cmp.Or(opts.Threads, max(cpu.Cores()/n, 1))
	var writing sync.Mutex
	if opts.Warnings == nil {
		opts.Warnings = os.Stderr
	}
	opts.Warnings = turns.Writer(&writing, opts.Warnings)
	if opts.Log != nil {
		opts.Log = turns.Writer(&writing, opts.Log)
	}
	notify := func(text string) { fmt.Fprintln(opts.Warnings, "sherd:", text) }
	var ranks sync.WaitGroup
	failures := make([]error, n)
	for i, job := range comm.Local(n, comm.Options{Notify: notify}) {
		ranks.Go(func() { failures[i] = runLocal(job, opts, rank) })
	}
	ranks.Wait()
	// Only the rank at fault has the cause itself; the others have its text.
	var failure *comm.Failure
	if first := cmp.Or(failures...); !errors.As(first, &failure) || failure.Rank < 0 || failure.Rank >= n {
		return first
	}
	return cmp.Or(failures[failure.Rank], error(failure))
}

func runLocal(job *comm.Job, opts sherd.Options, rank func(*sherd.Session, *Group) error) (err error) {
	var s *sherd.Session
	err = errors.New("the rank's goroutine ended early")
	defer func() {
		if err != nil {
			job.Fail(err)
			err = job.Err()
		}
		if err = cmp.Or(err, job.Close()); s != nil {
			err = cmp.Or(err, s.Close())
		}
	}()
	s, openErr := sherd.NewSession(opts)
	if openErr != nil {
		return openErr
	}
	world, joinErr := newWorld(s, job, "")
	if joinErr != nil {
		return joinErr
	}
	var returned error
	caught := sherd.Try(func() { returned = rank(s, world) })
	return cmp.Or(caught, returned)
}
