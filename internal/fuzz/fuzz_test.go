package fuzz

import (
	"flag"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testkit"
)

var (
	firstSeed = flag.Uint64("first", 0, "the seed of the first random program")
	programs  = flag.Uint64("programs", 300, "how many random programs to run")
	workers   = flag.Int("workers", 2, "how many to run at once")
)

func TestRandomProgramsEqualEager(t *testing.T) {
	ways := []Way{
		{Name: "fused"},
		{Name: "aot_eager", Options: []sherd.CompileOption{sherd.WithBackend(sherd.AOTEager)}},
		{Name: "eager back end", Options: []sherd.CompileOption{sherd.WithBackend(sherd.Eager)}},
	}
	halves := []Way{{Name: "forward alone", Forward: true}, {Name: "backward alone", Backward: true}, {Name: "both apart", Forward: true, Backward: true}}
	var started, finished, failed atomic.Uint64
	var all sync.WaitGroup
	for range *workers {
		s := testkit.Open(t, sherd.Options{Threads: 1})
		all.Go(func() {
			for n := started.Add(1); n <= *programs && failed.Load() < 5; n = started.Add(1) {
				seed := *firstSeed + n - 1
				if err := Compare(s, seed, append(ways[:3:3], halves[seed%3])); err != nil {
					failed.Add(1)
					t.Error(err)
				}
				if n := finished.Add(1); n%100 == 0 {
					t.Log(n, "programs have run")
				}
			}
		})
	}
	all.Wait()
}
