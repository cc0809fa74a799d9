package cuda

import (
	"time"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// time runs a segment launch by launch, and waits for it. The steps of a batch get equal parts of its time, and
// the main one of some linked steps gets all.
func (p *program) time(s *segment, run *device.Run) error {
	d, on := p.gpu, &p.gpu.live
	if err := d.driver.SyncStream(on.compute); err != nil {
		return err
	}
	var clock stopwatch
	defer clock.close(d.driver)
	origin, latest := time.Since(d.opened), clock.lap(d.driver, on.compute)
	starts, ends := make([]int, len(s.actions)), make([]int, len(s.actions))
	for i := range s.actions {
		a, stream := &s.actions[i], on.compute
		starts[i] = latest
		if k, is := p.plan.Steps[a.steps[0]].Kernel.(*plan.Collective); is {
			var err error
			if stream, err = on.follow(d.driver, k); err != nil {
				return err
			}
			starts[i] = clock.lap(d.driver, stream)
		}
		if err := p.enqueue(a, run, on.compute); err != nil {
			return err
		}
		ends[i] = clock.lap(d.driver, stream)
		if stream == on.compute {
			latest = ends[i]
		}
	}
	times, err := clock.read(d.driver)
	if err != nil {
		return err
	}
	for i, a := range s.actions {
		start, length, parts := origin+times[starts[i]], times[ends[i]]-times[starts[i]], time.Duration(len(a.steps))
		if c := a.linked; c != nil {
			for step := c.first; step <= c.last && (i == 0 || s.actions[i-1].linked != c); step++ {
				run.Timings[step].Start, run.Timings[step].End = start, start
			}
			run.Timings[c.main].End += length
			continue
		}
		for n, step := range a.steps {
			if i == 0 || s.actions[i-1].steps[0] != step {
				run.Timings[step].Start = start + length*time.Duration(n)/parts
			}
			run.Timings[step].End = start + length*time.Duration(n+1)/parts
		}
	}
	return nil
}

// NewStopwatch implements device.Timer.
func (d *gpu) NewStopwatch() device.Stopwatch {
	w := &workStopwatch{gpu: d}
	w.lap()
	return w
}

// workStopwatch has a lap at each end of some work on the compute stream.
type workStopwatch struct {
	gpu  *gpu
	laps stopwatch
}

func (w *workStopwatch) Stop() { w.lap() }

func (w *workStopwatch) lap() {
	d := w.gpu
	if err := d.locked(func() error { w.laps.lap(d.driver, d.live.compute); return nil }); err != nil {
		w.laps.err = err
	}
}

func (w *workStopwatch) Read() (took time.Duration, err error) {
	d := w.gpu
	err = d.use(func() error {
		defer w.laps.close(d.driver)
		times, err := w.laps.read(d.driver)
		if err == nil {
			took = times[1]
		}
		return err
	})
	return took, err
}
