// Package launch starts a program as the ranks of a job on this host, and sees that none outlives it.
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sherd-ml/sherd/internal/format/plain"
	"github.com/sherd-ml/sherd/internal/host/turns"
)

// MaxRanks is the most ranks that Run starts.
const MaxRanks = 1024

// Options describe a job.
type Options struct {
	Ranks   int
	Command []string // the program and its arguments, passed as they are
	Env     []string // added to this process's environment
	// MaxRestarts is how often all ranks are started again after one fails. A job that was asked to stop never restarts,
	// whether here or at a rank that then exits with 128 and the signal's number. Nor does one whose rank exits with 78.
	MaxRestarts int
	// MinRanks, if not zero, has each restart leave out the ranks that died or froze, for as long as so many remain.
	MinRanks int
	// Shrink, if not nil, chooses how many of the ranks that remain to start, at least MinRanks, and arguments to add for them.
	Shrink func(remaining int) (ranks int, args []string)
	// Grace is how long the other ranks have to end by themselves after one fails. They are then sent SIGTERM, and
	// killed after half as long again. The default is 5 seconds.
	Grace time.Duration

	// Stdin goes to rank 0. All ranks share Stdout and Stderr. Nil means this process's own.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Notify hears of each restart. By default it writes to Stderr.
	Notify func(string)
}

// ExitError is the end of the rank that is the likeliest cause of a job's failure.
type ExitError struct {
	Rank   int
	Code   int            // for a signal, 128 and its number, as in a shell
	Signal syscall.Signal // zero if the rank exited
	Asked  bool           // it died of a signal to stop, after the job was asked to
}

func (e *ExitError) Error() string {
	if e.Signal != 0 {
		return fmt.Sprintf("rank %d died of signal %d (%v)", e.Rank, int(e.Signal), e.Signal)
	}
	return fmt.Sprintf("rank %d exited with status %d", e.Rank, e.Code)
}

// StatusLasting is EX_CONFIG of sysexits.h, by which a rank says that it would only fail again.
const StatusLasting = 78

// isFinal reports whether the rank chose to end the job.
func (e *ExitError) isFinal() bool {
	return e.Signal == 0 && (e.Code == StatusLasting || asksToStop(syscall.Signal(e.Code-128)) || slices.Contains(SaveSignals, os.Signal(syscall.Signal(e.Code-128))))
}

// Run starts the ranks and waits until they, and any processes that they started, are gone. It returns nil if all
// exited with status 0, and an *ExitError if one did not.
//
// Each rank has RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, SHERD_SLOT and SHERD_RESTARTS in its environment. Signals to this
// process reach each rank once, and ranks may take as long as they need to save. The end of ctx counts as a SIGTERM,
// so do not tie it to signals as well.
func Run(ctx context.Context, opts Options) error {
	if err := opts.complete(); err != nil {
		return err
	}
	// Linux kills a rank when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := &supervisor{Options: opts, signals: make(chan os.Signal, 16), cancelled: ctx.Done(), program: opts.Command}
	for slot := range opts.Ranks {
		s.slots = append(s.slots, slot)
	}
	// A signal that is ignored, as under nohup, stays so.
	signal.Notify(s.signals, slices.DeleteFunc(slices.Clone(forwarded), ignoredHangup)...)
	defer signal.Stop(s.signals)
	for restarts := 0; ; restarts++ {
		err := s.attempt(restarts)
		var exit *ExitError
		if !errors.As(err, &exit) || exit.isFinal() || restarts >= opts.MaxRestarts || s.stopping || ctx.Err() != nil {
			return err
		}
		opts.Notify(fmt.Sprintf("%v; starting %s (restart %d of %d)", err, s.shrink(exit.Rank), restarts+1, opts.MaxRestarts))
	}
}

func ignoredHangup(s os.Signal) bool { return s == syscall.SIGHUP && signal.Ignored(s) }

func (o *Options) complete() error {
	switch {
	case o.Ranks < 1 || o.Ranks > MaxRanks:
		return fmt.Errorf("cannot start %d ranks; want 1 to %d", o.Ranks, MaxRanks)
	case len(o.Command) == 0:
		return errors.New("no program to start")
	case o.MinRanks < 0 || o.MinRanks > o.Ranks:
		return fmt.Errorf("cannot go on with at least %d of %d ranks", o.MinRanks, o.Ranks)
	case o.MaxRestarts < 0 || o.Grace < 0:
		return errors.New("the number of restarts and the grace time cannot be negative")
	}
	o.Grace = cmp.Or(o.Grace, 5*time.Second)
	if o.Stdin == nil {
		o.Stdin = os.Stdin
	}
	mu := new(sync.Mutex)
	o.Stdout, o.Stderr = shareable(o.Stdout, os.Stdout, mu), shareable(o.Stderr, os.Stderr, mu)
	if o.Notify == nil {
		o.Notify = func(text string) { fmt.Fprintln(o.Stderr, "sherd:", plain.Line(text)) }
	}
	return nil
}

// shareable leaves a file as it is, so that ranks can tell a terminal.
func shareable(w io.Writer, fallback *os.File, mu *sync.Mutex) io.Writer {
	switch w.(type) {
	case nil:
		return fallback
	case *os.File:
		return w
	}
	return turns.Writer(mu, w)
}

func (o *Options) command(rank, slot int, job string, restarts int) *exec.Cmd {
	cmd := exec.Command(o.Command[0], o.Command[1:]...)
	cmd.Env = append(append(os.Environ(), o.Env...),
		fmt.Sprint("RANK=", rank), fmt.Sprint("LOCAL_RANK=", rank),
		fmt.Sprint("WORLD_SIZE=", o.Ranks), fmt.Sprint("LOCAL_WORLD_SIZE=", o.Ranks),
		"SHERD_JOB="+job, fmt.Sprint("SHERD_SLOT=", slot), fmt.Sprint("SHERD_RESTARTS=", restarts))
	cmd.Stdout, cmd.Stderr = o.Stdout, o.Stderr
	cmd.WaitDelay = o.Grace // a rank's child may hold its output open
	if rank == 0 {
		cmd.Stdin = o.Stdin
	}
	return cmd
}
