package pool

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"
)

func TestConcurrentRunsDoEachTaskOnce(t *testing.T) {
	p := New(4, Options{Spin: 20 * time.Microsecond})
	defer p.Close()
	var runs sync.WaitGroup
	for range 3 {
		runs.Go(func() {
			for round := range 2000 {
				team := p.Acquire()
				counts := make([]int, round%37)
				busy := make([]atomic.Bool, team.Size())
				team.For(len(counts), func(worker, task int) {
					if busy[worker].Swap(true) {
						t.Errorf("two tasks run as worker %d", worker)
					}
					counts[task]++
					busy[worker].Store(false)
				})
				team.Release()
				for task, count := range counts {
					if count != 1 {
						t.Errorf("task %d of %d ran %d times", task, len(counts), count)
					}
				}
			}
		})
	}
	runs.Wait()
}

func TestSleepingWorkersWake(t *testing.T) {
	p := New(3, Options{Spin: time.Microsecond})
	defer p.Close()
	team := p.Acquire()
	defer team.Release()
	for range 20 {
		time.Sleep(time.Millisecond)
		var all sync.WaitGroup
		all.Add(3)
		team.For(3, func(_, _ int) { all.Done(); all.Wait() })
	}
}

func TestFreeWorkersTakeOverAShare(t *testing.T) {
	p := New(2, Options{})
	defer p.Close()
	team := p.Acquire()
	defer team.Release()
	const tasks = 10
	for stuck := range tasks {
		var others sync.WaitGroup
		others.Add(tasks - 1)
		team.For(tasks, func(_, task int) {
			if task == stuck {
				others.Wait() // hangs unless the other worker runs the rest of this one's share
			} else {
				others.Done()
			}
		})
	}
}

func TestSecondTeamIsTheCallerAlone(t *testing.T) {
	p := New(3, Options{})
	defer p.Close()
	first, second := p.Acquire(), p.Acquire()
	defer first.Release()
	defer second.Release()
	if first.Size() != 3 || second.Size() != 1 || first.Scratch(0, 1) == second.Scratch(0, 1) {
		t.Errorf("teams of %d and %d, or shared scratch", first.Size(), second.Size())
	}
}

func TestScratchGrowsAndIsReused(t *testing.T) {
	p := New(1, Options{})
	defer p.Close()
	team := p.Acquire()
	defer team.Release()
	for _, size := range []int{1, 1 << 20, 5<<20 + 3} {
		address := team.Scratch(0, size)
		clear(unsafe.Slice((*byte)(unsafe.Pointer(address)), size))
		if address%64 != 0 || team.Scratch(0, size/2) != address {
			t.Errorf("scratch of %d bytes at %#x is unaligned or moved", size, address)
		}
	}
}

func TestCloseEndsWorkers(t *testing.T) {
	before := runtime.NumGoroutine()
	New(8, Options{}).Close()
	for deadline := time.Now().Add(10 * time.Second); runtime.NumGoroutine() > before; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d goroutines, from %d", runtime.NumGoroutine(), before)
		}
	}
}

func BenchmarkForkJoin(b *testing.B) {
	p := New(runtime.GOMAXPROCS(0), Options{})
	defer p.Close()
	team := p.Acquire()
	defer team.Release()
	b.ReportAllocs()
	for b.Loop() {
		team.For(team.Size(), func(_, _ int) {})
	}
}

func TestErrandTakesEachReadyStepOnceAndInOrder(t *testing.T) {
	p := New(3, Options{Spin: 20 * time.Microsecond})
	defer p.Close()
	var ready atomic.Int64
	taken, endings := 0, 0
	e := Errand{Steps: 8, Ended: func() { endings++ }, Step: func(_ *Team, step int) bool {
		if step != taken || int64(step) >= ready.Load() {
			t.Errorf("step %d was taken after %d, with %d ready", step, taken, ready.Load())
		}
		taken++
		return true
	}}
	for round := range 300 {
		taken, endings = 1, 0
		ready.Store(2)
		if !p.Post(&e, 1, 2) {
			t.Fatal("an idle pool refused an errand")
		}
		if round%50 == 0 {
			time.Sleep(time.Millisecond) // the worker leaves, and all fall asleep
		}
		for to := 3; to <= 2+round%7; to++ {
			ready.Store(int64(to))
			if !e.Extend(to) {
				break
			}
			runtime.Gosched()
		}
		if round%2 == 0 {
			p.Await(&e)
		}
		if next := p.Recall(&e); next != taken || endings != 1 {
			t.Fatalf("round %d: step %d is said to be next after %d, and the errand ended %d times", round, next, taken, endings)
		}
	}
}

func TestErrandsAreRefusedWithoutAnIdleWorker(t *testing.T) {
	alone, crowded := New(1, Options{}), New(2, Options{})
	defer alone.Close()
	defer crowded.Close()
	first, second := crowded.Acquire(), crowded.Acquire()
	first.Release()
	second.Release()
	if e := new(Errand); alone.Post(e, 0, 1) || crowded.Post(e, 0, 1) {
		t.Error("an errand was taken")
	}
}

func TestAwaitLeavesAnErrandThatHasBegunToEnd(t *testing.T) {
	p := New(2, Options{})
	defer p.Close()
	begun := make(chan struct{})
	e := Errand{Steps: 3, Ended: func() {}, Step: func(_ *Team, step int) bool {
		if step == 0 {
			close(begun)
		}
		time.Sleep(time.Millisecond)
		return true
	}}
	if !p.Post(&e, 0, 3) {
		t.Fatal("the errand was refused")
	}
	<-begun
	p.Await(&e)
	if next := p.Recall(&e); next != 3 {
		t.Errorf("the errand was cut short at step %d", next)
	}
}
