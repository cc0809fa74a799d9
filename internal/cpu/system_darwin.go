package cpu

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

func availableMemory() (int64, error) {
	total, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0, fmt.Errorf("cannot tell how much memory is free: %w", err)
	}
	percentFree, err := unix.SysctlUint32("kern.memorystatus_level")
	if err != nil {
		percentFree = 100
	}
	return int64(total / 100 * uint64(percentFree)), nil
}

func processorName() string {
	if name, err := unix.Sysctl("machdep.cpu.brand_string"); err == nil {
		return name
	}
	return runtime.GOARCH + " CPU"
}
