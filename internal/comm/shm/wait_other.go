//go:build !linux

package shm

import (
	"sync/atomic"
	"time"

	"github.com/sherd-ml/sherd/internal/comm/transport"
)

// sleepWhile polls, since there is no portable way to wake another process.
func sleepWhile(_ *atomic.Uint32, _ uint32, waited time.Duration) { transport.Pause(waited) }

func wakeAll(*atomic.Uint32) {}
