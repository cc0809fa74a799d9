// Package clock times what is short.
package clock

import (
	"time"
	"unsafe"

	"golang.org/x/sys/windows"
)

var (
	kernel  = windows.NewLazySystemDLL("kernel32.dll")
	counter = kernel.NewProc("QueryPerformanceCounter")
	rate    = query(kernel.NewProc("QueryPerformanceFrequency"))
)

func query(f *windows.LazyProc) (n time.Duration) {
	_, _, _ = f.Call(uintptr(unsafe.Pointer(&n))) // neither can fail
	return n
}

// Now is the time since some moment before the program began its work. Go's own clock moves here only every 0.5 to 16 ms.
func Now() time.Duration {
	ticks := query(counter)
	return ticks/rate*time.Second + ticks%rate*time.Second/rate
}
