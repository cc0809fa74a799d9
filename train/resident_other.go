//go:build !linux && !windows

package train

import (
	"runtime"
	"syscall"
)

// peakResident is the most memory that this process has held.
func peakResident() (int64, error) {
	var usage syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	if runtime.GOOS == "darwin" {
		return usage.Maxrss, err
	}
	return usage.Maxrss << 10, err
}
