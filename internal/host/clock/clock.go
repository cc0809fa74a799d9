//go:build !windows

// Package clock times what is short.
package clock

import "time"

var origin = time.Now()

// Now is the time since some moment before the program began its work.
func Now() time.Duration { return time.Since(origin) }
