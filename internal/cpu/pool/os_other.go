//go:build unix && !linux

package pool

func yieldCore() {}

func adviseHuge(_, _ uintptr) {}
