package cuda

import (
	"time"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// lanes is the compute stream and one for each lane of collectives, with the events between them.
type lanes struct {
	compute nv.Stream
	fork    nv.Event
	beside  [plan.Lanes]lane
}

type lane struct {
	stream nv.Stream
	// done has an event for each program's nth collective in the lane. When runs overlap, a wait may thus be for a later
	// collective than its own, which is safe.
	done []nv.Event
}

func (l *lanes) open(driver *nv.Driver) (err error) {
	if l.compute, err = driver.NewStream(false); err != nil {
		return err
	}
	for i := range l.beside {
		if l.beside[i].stream, err = driver.NewStream(true); err != nil {
			return err
		}
	}
	l.fork, err = driver.NewEvent(false)
	return err
}

// follow returns a collective's stream, which it holds until the computing issued so far is done, and what else the collective follows.
func (l *lanes) follow(driver *nv.Driver, k *plan.Collective) (nv.Stream, error) {
	stream := l.beside[k.Lane].stream
	for other, count := range k.Follows(0) {
		done, err := l.beside[other].event(driver, count-1)
		if err == nil {
			err = driver.Await(stream, done)
		}
		if err != nil {
			return 0, err
		}
	}
	if err := driver.Record(l.fork, l.compute); err != nil {
		return 0, err
	}
	return stream, driver.Await(stream, l.fork)
}

func (l *lane) event(driver *nv.Driver, ordinal int) (nv.Event, error) {
	for len(l.done) <= ordinal {
		event, err := driver.NewEvent(false)
		if err != nil {
			return 0, err
		}
		l.done = append(l.done, event)
	}
	return l.done[ordinal], nil
}

func (l *lanes) drain(driver *nv.Driver) error {
	err := driver.SyncStream(l.compute)
	for i := 0; i < len(l.beside) && err == nil; i++ {
		err = driver.SyncStream(l.beside[i].stream)
	}
	return err
}

func (l *lanes) close(driver *nv.Driver) {
	for _, each := range l.beside {
		for _, event := range each.done {
			driver.DestroyEvent(event)
		}
		driver.DestroyStream(each.stream)
	}
	driver.DestroyEvent(l.fork)
	driver.DestroyStream(l.compute)
}

// stopwatch notes points in streams' work. It keeps its first error for read.
type stopwatch struct {
	events []nv.Event
	laps   int
	err    error
}

func (w *stopwatch) reset() { w.laps, w.err = 0, nil }

// lap returns the point's index in what read returns.
func (w *stopwatch) lap(driver *nv.Driver, s nv.Stream) int {
	if w.err == nil && w.laps == len(w.events) {
		var event nv.Event
		event, w.err = driver.NewEvent(true)
		if w.err == nil {
			w.events = append(w.events, event)
		}
	}
	if w.err == nil {
		w.err = driver.Record(w.events[w.laps], s)
	}
	w.laps++
	return w.laps - 1
}

// read waits for every point, and returns their times from the first.
func (w *stopwatch) read(driver *nv.Driver) ([]time.Duration, error) {
	times := make([]time.Duration, w.laps)
	for i := 1; i < w.laps && w.err == nil; i++ {
		times[i], w.err = driver.Elapsed(w.events[0], w.events[i])
	}
	return times, w.err
}

func (w *stopwatch) close(driver *nv.Driver) {
	for _, event := range w.events {
		driver.DestroyEvent(event)
	}
}
