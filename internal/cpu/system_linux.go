package cpu

import (
	"errors"
	"os"
	"runtime"
	"strings"
)

func availableMemory() (int64, error) {
	root := os.DirFS("/")
	kib := parseCount(strings.TrimSuffix(lineAfter(readText(root, "proc", "meminfo"), "MemAvailable:"), " kB"))
	if kib < 0 {
		return 0, errors.New("cannot tell how much memory is free: /proc/meminfo gives no MemAvailable")
	}
	return min(kib<<10, cgroupRoom(root)), nil
}

func processorName() string {
	if name := lineAfter(readText(os.DirFS("/"), "proc", "cpuinfo"), "model name"); name != "" {
		return strings.TrimPrefix(name, ": ")
	}
	return runtime.GOARCH + " CPU"
}
