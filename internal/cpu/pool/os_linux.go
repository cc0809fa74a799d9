package pool

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func yieldCore() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// adviseHuge is only advice: without transparent huge pages the memory still works.
func adviseHuge(address, bytes uintptr) {
	_ = unix.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(address)), bytes), unix.MADV_HUGEPAGE)
}
