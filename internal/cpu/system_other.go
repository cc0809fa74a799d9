//go:build !linux && !darwin && !windows

package cpu

import (
	"errors"
	"runtime"
)

func availableMemory() (int64, error) {
	return 0, errors.New("cannot tell how much memory is free on " + runtime.GOOS)
}

func processorName() string { return runtime.GOARCH + " CPU" }
