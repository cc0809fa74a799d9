//go:build unix && !linux

package pool

func yieldCore() {}
