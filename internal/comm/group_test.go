package comm

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/comm/control"
	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// ranks runs f as each rank of a job of goroutines, closes the job, and returns each rank's error.
func ranks(n int, opts Options, f func(j *Job) error) []error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for rank, j := range Local(n, opts) {
		wg.Go(func() { errs[rank] = finish(j, f(j)) })
	}
	wg.Wait()
	return errs
}

func finish(j *Job, err error) error {
	if err != nil {
		j.Fail(err)
	}
	if closed := j.Close(); closed != nil {
		return closed
	}
	return err
}

func inWorld(name string, f func(j *Job, world *Group) error) func(*Job) error {
	return func(j *Job) error {
		world, err := j.NewGroup(everyone(j), name, nil)
		if err != nil {
			return err
		}
		return f(j, world)
	}
}

func succeed(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func contain(t testing.TB, text any, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(fmt.Sprint(text), want) {
			t.Errorf("%q lacks %q", fmt.Sprint(text), want)
		}
	}
}

func allSay(t *testing.T, errs []error, wants ...string) {
	t.Helper()
	for _, err := range errs {
		contain(t, err, wants...)
	}
}

func onEachTransport(t *testing.T, f func(t *testing.T, name string)) {
	for _, name := range []string{"local", "shm"} {
		t.Run(name, func(t *testing.T) { f(t, name) })
	}
}

func TestEveryCollectiveBetweenGoroutines(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		for _, n := range testenv.Effort([]int{2}, []int{1, 2, 3, 4}) {
			succeed(t, ranks(n, Options{}, func(j *Job) error { return checkEverything(j, name, name) })...)
		}
	})
}

func TestBadGroupsAreRefusedAndHarmNothing(t *testing.T) {
	succeed(t, ranks(3, Options{}, func(j *Job) error {
		for _, bad := range []struct {
			ranks      []int
			name, want string
		}{
			{[]int{(j.Rank() + 1) % 3}, "", fmt.Sprintf("rank %d is not a member", j.Rank())},
			{nil, "", "not a member"},
			{[]int{0, 1, 2, 3}, "", "lists rank 3"},
			{[]int{0, 1, 2, 1}, "", "rank 1 twice"},
			{everyone(j), "gloo", `no transport "gloo"`},
			{everyone(j), "nccl", "needs tensors on a GPU"},
			{everyone(j), "mpi", "start the job with mpirun"},
		} {
			_, err := j.NewGroup(bad.ranks, bad.name, nil)
			contain(t, err, bad.want)
		}
		return inWorld("", func(_ *Job, world *Group) error { return sum(world, "w") })(j)
	})...)
}

func TestMembersMustFormAGroupAlike(t *testing.T) {
	allSay(t, ranks(2, Options{}, func(j *Job) error {
		_, err := j.NewGroup([]int{0, 1}, []string{"local", "shm"}[j.Rank()], nil)
		return err
	}), "ranks 0 and 1 disagree", "on local", "on shm")
	allSay(t, ranks(2, Options{}, func(j *Job) error {
		_, err := j.NewGroup([]int{j.Rank(), 1 - j.Rank()}, "", nil)
		return err
	}), "ranks 0 and 1 disagree", "[0 1]", "[1 0]")
}

func TestBadCollectivesFailTheJob(t *testing.T) {
	for want, c := range map[string]*plan.Collective{
		"is not a collective":     {Op: ir.MatMul},
		"op 255 in lane 0 is not": {Op: 255},
		"the root is rank 2":      {Op: ir.BroadcastFrom, Root: 2},
		"a mean needs floats":     {Op: ir.AllReduce, Reduce: ir.RankMean, Parts: []plan.Part{{DType: ir.Int32, Count: 1}}},
		"no such tensor":          {Op: ir.AllGather, Parts: []plan.Part{{DType: ir.Int32, Count: -1}}},
		"takes 2 addresses":       {Op: ir.AllGather, Parts: []plan.Part{{DType: ir.Int32, Count: 1}}},
	} {
		allSay(t, ranks(2, Options{}, inWorld("", func(_ *Job, world *Group) error { return run(world, c) })), want)
	}
}

// The group refuses it first, so this calls each transport itself.
func TestNoTransportRunsAnUnknownCollective(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		allSay(t, ranks(2, Options{}, inWorld(name, func(_ *Job, world *Group) error {
			c := &plan.Collective{Op: ir.MatMul, Parts: []plan.Part{{DType: ir.Int32, Count: 1}}}
			memory, _, offsets := trial{Collective: c}.image(world.Rank(), 2)
			defer runtime.KeepAlive(memory)
			return world.transport.Run(c, 1, addresses(transport.Address(memory), offsets), 0)
		})), "cannot run op")
	})
}

func disagree(j *Job, world *Group) error {
	if err := sum(world, "embed"); err != nil {
		return err
	}
	err := sum(world, "norm", []string{"left.weight", "right.weight"}[j.Rank()%2], "head")
	if err == nil {
		panic("ranks that disagree got a result")
	}
	return err
}

var disagreement = []string{"ranks 0 and 1 disagree", "rank 0 runs all_reduce (sum) of left.weight", "rank 1 runs all_reduce (sum) of right.weight"}

func TestDisagreementNamesBothRanksAndLabels(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		allSay(t, ranks(2, Options{}, inWorld(name, disagree)), disagreement...)
	})
}

func TestBarrierAgainstCollectiveIsADisagreement(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		allSay(t, ranks(2, Options{}, inWorld(name, func(j *Job, world *Group) error {
			if j.Rank() == 0 {
				return sum(world, "w")
			}
			_, err := world.Exchange("save", nil)
			return err
		})), "ranks 0 and 1 disagree", `exchange "save"`, "of w")
	})
}

func TestAnnouncementsMayBeCutDifferently(t *testing.T) {
	succeed(t, ranks(2, Options{}, inWorld("", func(j *Job, world *Group) error {
		steps := []*plan.Collective{{Op: ir.AllGather}, {Op: ir.AllReduce}, {Op: ir.ReduceScatter}}
		errs := []error{world.Announce(steps[:j.Rank()+1]), world.Announce(steps[j.Rank()+1:])}
		for _, c := range steps {
			errs = append(errs, world.Run(c, nil, 0))
		}
		return errors.Join(errs...)
	}))...)
}

func TestRankThatLeavesEarlyIsNamed(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		errs := ranks(3, Options{}, inWorld(name, func(j *Job, world *Group) error {
			if j.Rank() == 1 {
				return nil
			}
			return sum(world, "w")
		}))
		allSay(t, []error{errs[0], errs[2]}, "rank 1 closed while", "of w")
	})
}

func TestFailReachesEveryRank(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		cause := errors.New("disk full")
		errs := ranks(3, Options{}, inWorld(name, func(j *Job, world *Group) error {
			if j.Rank() == 2 {
				return cause
			}
			return sum(world, "w")
		}))
		allSay(t, errs, "rank 2 failed: disk full")
		if failure := new(Failure); !errors.Is(errs[2], cause) || !errors.As(errs[0], &failure) || failure.Rank != 2 {
			t.Errorf("the errors lose their cause or rank: %#v", errs)
		}
	})
}

func TestWaitsInACircleAreADeadlock(t *testing.T) {
	allSay(t, ranks(2, Options{DeadlockTimeout: 100 * time.Millisecond}, inWorld("", func(j *Job, first *Group) error {
		second, err := j.NewGroup(everyone(j), "", nil)
		if err != nil {
			return err
		}
		return sum([]*Group{first, second}[j.Rank()], fmt.Sprint("w", j.Rank()))
	})), "ranks 0 and 1 wait for each other", "of w0", "of w1")
}

func TestBusyRankSurvivesAndIsNamed(t *testing.T) {
	onEachTransport(t, func(t *testing.T, name string) {
		notices := make(chan string, 100)
		opts := Options{CollectiveTimeout: 50 * time.Millisecond, DeadlockTimeout: 50 * time.Millisecond, Notify: func(s string) { notices <- s }}
		succeed(t, ranks(3, opts, inWorld(name, func(j *Job, world *Group) error {
			for j.Rank() == 1 && !strings.Contains(<-notices, "rank 0 has waited 200ms for rank 1 in") {
			}
			return sum(world, "w")
		}))...)
	})
}

func TestExchangeGathersInTheGroupsOrder(t *testing.T) {
	message := func(rank int) []byte { return bytes.Repeat([]byte{byte(rank)}, rank*control.MaxExchange/2) }
	allSay(t, ranks(3, Options{}, func(j *Job) error {
		g, err := j.NewGroup([]int{2, 0, 1}, "", nil)
		if err != nil {
			return err
		}
		got, err := g.Exchange("x", message(j.Rank()))
		for i, rank := range g.Ranks() {
			if err != nil || !bytes.Equal(got[i], message(rank)) {
				t.Errorf("message %d is not rank %d's: %v", i, rank, err)
			}
		}
		if got, err := g.Exchange("alike", []byte("a")); err != nil || string(bytes.Join(got, []byte(","))) != "a,a,a" {
			t.Errorf("equal messages came back as %q: %v", got, err)
		}
		_, err = g.Exchange("y", make([]byte, control.MaxExchange+1))
		return err
	}), "over the limit")
}

func TestCallsAfterCloseFail(t *testing.T) {
	j := Local(1, Options{})[0]
	g, err := j.NewGroup([]int{0}, "", nil)
	succeed(t, err, j.Close(), j.Close())
	_, formed := j.NewGroup([]int{0}, "", nil)
	_, exchanged := g.Exchange("x", nil)
	for _, err := range []error{formed, exchanged, sum(g, "w"), g.Run(&plan.Collective{Op: ir.AllGather}, nil, 0)} {
		if !errors.Is(err, ErrClosed) {
			t.Errorf("got %v", err)
		}
	}
}

func TestThrottleDelaysAndKeepsResults(t *testing.T) {
	succeed(t, ranks(2, Options{}, inWorld("", func(_ *Job, world *Group) error {
		contain(t, world.Throttle(-1), "zero or more")
		start := time.Now()
		err := errors.Join(world.Throttle(16/0.05), sum(world, "w"))
		if took := time.Since(start); took < 50*time.Millisecond {
			t.Errorf("16 bytes at 320 a second took only %v", took)
		}
		return errors.Join(err, world.Throttle(1e-9), world.Throttle(0), sum(world, "w"))
	}))...)
}

func TestTimeoutsComeFromTheEnvironment(t *testing.T) {
	t.Setenv("SHERD_FREEZE_TIMEOUT", "1.5")
	t.Setenv("SHERD_JOIN_TIMEOUT", "2m")
	t.Setenv("SHERD_DEADLOCK_TIMEOUT", "9s")
	got, err := Options{DeadlockTimeout: time.Second}.complete()
	if err != nil || got.FreezeTimeout != 1500*time.Millisecond || got.JoinTimeout != 2*time.Minute || got.DeadlockTimeout != time.Second {
		t.Errorf("got %+v, %v", got, err)
	}
	t.Setenv("SHERD_JOIN_TIMEOUT", "soon")
	_, err = Join(t.Context(), Options{})
	contain(t, err, `SHERD_JOIN_TIMEOUT is "soon"`)
}
