package cpu

import (
	"runtime"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/clock"
	"github.com/sherd-ml/sherd/internal/plan"
)

// stream performs one run's collectives in order, whatever their lanes, since each would take a core.
// A goroutine works through them while the run computes, and lives only
// as long as there are some. A run that must wait performs them itself if the goroutine has not begun, and otherwise
// sleeps, so it never takes a core from the collective that it waits for.
type stream struct {
	device *host
	drain  func()

	mu       sync.Mutex
	advanced sync.Cond
	queue    []transfer
	reported int  // transfers that a wait has covered
	done     int  // transfers performed, or dropped after a failure
	busy     bool // someone is performing queue[done]
	draining bool // the goroutine exists
	err      error
}

type transfer struct {
	step   int
	op     *plan.Collective
	comm   device.Comm
	args   []device.Ptr
	timing device.Timing
}

func newStream(d *host) *stream {
	s := &stream{device: d}
	s.advanced.L = &s.mu
	s.drain = func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		for !s.busy && s.done < len(s.queue) {
			s.performNext()
		}
		s.draining = false
	}
	return s
}

func (s *stream) push(index int, st *step, run *device.Run) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.queue); n > 0 && s.queue[n-1].step >= index {
		s.reset() // the last run stopped half-way, for a reason outside the device
	}
	n := len(s.queue)
	if s.done == n {
		s.device.streamsChanged(1)
	}
	var args []device.Ptr
	if n < cap(s.queue) {
		args = s.queue[:n+1][n].args
	}
	if cap(args) < len(st.args) {
		args = make([]device.Ptr, len(st.args))
	}
	op := st.kernel.(*plan.Collective)
	s.queue = append(s.queue, transfer{step: index, op: op, comm: run.Groups[op.Group], args: st.resolve(args, run.Bases)})
}

// start makes sure that the goroutine is at work, if there is any.
func (s *stream) start() {
	s.mu.Lock()
	needed := !s.draining && s.done < len(s.queue)
	s.draining = s.draining || needed
	s.mu.Unlock()
	if !needed {
		return
	}
	go s.drain()
	if s.device.noSpareProc {
		runtime.Gosched() // or it would sit behind this goroutine until the next preemption
	}
}

// performNext is called with the lock held, and gives it up meanwhile.
func (s *stream) performNext() {
	if s.err == nil {
		t := s.queue[s.done]
		s.busy = true
		s.mu.Unlock()
		t.timing.Start = clock.Now()
		err := t.comm.Run(t.op, t.args, 0)
		t.timing.End = clock.Now()
		s.mu.Lock()
		s.busy, s.err, s.queue[s.done].timing = false, err, t.timing
	}
	s.done++
	if s.done == len(s.queue) {
		s.device.streamsChanged(-1)
	}
	s.advanced.Broadcast()
}

func (s *stream) finishThrough(step int) {
	for s.done < len(s.queue) && s.queue[s.done].step <= step {
		if s.busy {
			s.advanced.Wait()
		} else {
			s.performNext()
		}
	}
}

// wait returns once the collective at a step is done, and corrects the timings of those that it covers.
func (s *stream) wait(step int, timings []device.Timing) error {
	s.mu.Lock()
	s.finishThrough(step)
	for ; s.reported < s.done && s.queue[s.reported].step <= step; s.reported++ {
		if t := &s.queue[s.reported]; timings != nil {
			timings[t.step] = t.timing
		}
	}
	err := s.err
	if err != nil || s.reported == len(s.queue) {
		s.reset()
	}
	s.mu.Unlock()
	s.start() // the goroutine leaves when it finds the run at work
	return err
}

// abandon ends the run's part in the stream. Queued collectives still run, since other ranks wait for them.
func (s *stream) abandon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reset()
}

func (s *stream) reset() {
	if n := len(s.queue); n > 0 {
		s.finishThrough(s.queue[n-1].step)
	}
	s.queue, s.reported, s.done, s.err = s.queue[:0], 0, 0, nil
}
