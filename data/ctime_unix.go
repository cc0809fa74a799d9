//go:build linux || darwin

package data

import "golang.org/x/sys/unix"

// changeTime returns a time that moves even when a tool restores the time of modification, as cp -p does.
func changeTime(path string) int64 {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return 0
	}
	return stat.Ctim.Nano()
}
