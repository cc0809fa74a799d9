package device

import (
	"time"

	"github.com/sherd-ml/sherd/internal/host/clock"
)

// Timer is a Device that runs behind the host, and so must say itself how long some work took.
type Timer interface {
	NewStopwatch() Stopwatch
}

// Stopwatch times the work that is issued between its making and Stop. Its time starts when the device has ended the work before.
type Stopwatch interface {
	Stop()
	// Read waits for that work, and frees the stopwatch.
	Read() (time.Duration, error)
}

// NewStopwatch implements Timer for any device.
func (d *Gate) NewStopwatch() Stopwatch {
	if timer, ok := d.Device.(Timer); ok {
		return timer.NewStopwatch()
	}
	return &hostStopwatch{start: clock.Now()}
}

type hostStopwatch struct{ start, took time.Duration }

func (w *hostStopwatch) Stop()                        { w.took = clock.Now() - w.start }
func (w *hostStopwatch) Read() (time.Duration, error) { return w.took, nil }
