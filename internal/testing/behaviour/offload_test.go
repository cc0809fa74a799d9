package behaviour

import (
	"errors"
	"fmt"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// offloaded returns rank 0's results of a run, under a budget with offloading unless that is zero.
func (r languageRun) offloaded(t *testing.T, ranks int, budget int64) (first trained, err error) {
	r.options = []sherd.CompileOption{sherd.MemoryBudget(budget)}
	err = dist.Local(ranks, sherd.Options{Device: testkit.Device(), Threads: 1, Deterministic: true}, func(s *sherd.Session, world *dist.Group) error {
		bridge.Session(s).Executor().FillUnused.Store(true)
		if budget > 0 {
			s.Offload()
		}
		result, err := r.train(t, world)
		if world.Rank() == 0 {
			first = result
		}
		return err
	})
	return first, err
}

func TestOffloadingChangesNoBitAndKeepsToTheBudget(t *testing.T) {
	type trial struct {
		ranks, microBatches int
		policy              dist.Policy
	}
	trials := []trial{{1, 1, dist.Policy{Compute: sherd.BFloat16}}, {2, 2, dist.Policy{}}, {1, 3, dist.Policy{}}, {3, 1, dist.Policy{Flat: true}}}
	for _, each := range testenv.Sample(4, trials) {
		t.Run(fmt.Sprintf("%d ranks, %d micro-batches", each.ranks, each.microBatches), func(t *testing.T) {
			r := languageRun{preset: "micro", vocab: 64, rows: 4, length: 32, dropout: 0.1, microBatches: each.microBatches, policy: each.policy}
			want, err := r.offloaded(t, each.ranks, 0)
			testkit.Must(t, err)
			for _, percent := range testenv.Effort([]int64{200, 35}, []int64{200, 90, 60, 35}) {
				budget := want.peak * percent / 100
				got, err := r.offloaded(t, each.ranks, budget)
				testkit.Must(t, err)
				testkit.Close(t, "the weights", got.weights, want.weights, 0)
				p := got.plan
				if got.peak > budget || percent > 100 && p.HostBytes > 0 || percent < 50 && (p.HostBytes == 0 || p.OffloadedBytes == 0) {
					t.Errorf("with %d%% of the memory, the peak is %d of %d, and the plan\n%s", percent, got.peak, budget, p)
				}
			}
		})
	}
}

func TestARefusalUnderOffloadingNamesABudgetThatFits(t *testing.T) {
	r := languageRun{preset: "micro", vocab: 64, rows: 4, length: 32}
	_, err := r.offloaded(t, 1, 32<<10)
	short, ok := errors.AsType[*sherd.MemoryError](err)
	if !ok {
		t.Fatalf("got the error %v", err)
	}
	for less := range int64(testenv.Effort(1, 6)) { // or a rehearsal might fit by luck, and its run not
		if _, err := r.offloaded(t, 1, short.Needed-1-less*512); err == nil {
			t.Errorf("it fits %d bytes below the %d that it needs", 1+less*512, short.Needed)
		}
	}
	want, err := r.offloaded(t, 1, 0)
	testkit.Must(t, err)
	budget := short.Needed + 8<<10 // for the small tensors that appear later
	got, err := r.offloaded(t, 1, budget)
	testkit.Must(t, err)
	testkit.Close(t, "the weights", got.weights, want.weights, 1e-5) // the logits may be in chunks
	if got.peak > budget || got.plan.HostParts.Activations == 0 || got.plan.HostParts.Moments == 0 {
		t.Errorf("the peak is %d of %d, and the plan\n%s", got.peak, budget, got.plan)
	}
}
