package transport

import (
	"time"

	"golang.org/x/sys/unix"
)

// Sleep pauses for d or less. Unlike time.Sleep in an idle process, it does not round up to a millisecond.
func Sleep(d time.Duration) {
	if d > 2*time.Millisecond {
		time.Sleep(d - time.Millisecond)
		return
	}
	span := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&span, nil) // a signal only shortens it
}
