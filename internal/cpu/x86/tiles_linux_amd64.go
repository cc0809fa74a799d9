package x86

import (
	"sync"

	"golang.org/x/sys/unix"
)

// enableTiles asks Linux to let every thread of the process use the matrix unit. Its registers add 8 KiB to a signal's
// frame, so Linux refuses if any thread's signal stack is too small for that. Go's have 32 KiB.
var enableTiles = sync.OnceValue(func() bool {
	const requestPermission, tileData = 0x1023, 18
	_, _, errno := unix.RawSyscall(unix.SYS_ARCH_PRCTL, requestPermission, tileData, 0)
	return errno == 0
})
