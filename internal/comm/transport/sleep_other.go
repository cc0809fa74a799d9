//go:build !linux

package transport

import "time"

// Sleep pauses for about d.
func Sleep(d time.Duration) { time.Sleep(d) }
