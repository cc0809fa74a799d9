package transport

import (
	"runtime"
	"time"
)

// Pause gives way between two polls of a wait that has lasted so long. It lengthens a wait by a small fraction.
func Pause(waited time.Duration) {
	if waited < 100*time.Microsecond {
		runtime.Gosched()
		return
	}
	Sleep(min(waited/16, time.Millisecond))
}
