package pages

import (
	"os"
	"runtime"
	"runtime/debug"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Populate takes the pages of a part of a block at once, and keeps its contents. For a small page, a fault costs more than
// clearing it does. Linux before 5.14 refuses, and leaves the faults for later.
func Populate(address uintptr, bytes int64) {
	start := address &^ uintptr(os.Getpagesize()-1)
	advise(start, address-start+uintptr(bytes), unix.MADV_POPULATE_WRITE)
}

// adviseHuge is only advice: without transparent huge pages the memory still works.
func adviseHuge(address, bytes uintptr) { advise(address, bytes, unix.MADV_HUGEPAGE) }

func advise(address, bytes uintptr, advice int) {
	_ = unix.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(address)), bytes), advice)
}

// GrowHeap gives Go's heap so much room in huge pages, which take memory only once they are used. A third of a first compile
// is otherwise faults on the heap's small pages. It runs the collector, so it is for the start of a program.
//
// Two thirds as much again stay taken but untouched. The collector then counts that as live, and waits until as much is new.
// It would otherwise run every few MiB, four times in a small first step.
func GrowHeap(bytes int) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	// Go clears all of a block that begins in memory that it has handed out before. So the ballast lies on both sides of the room.
	ballast[0] = heapRoom(bytes / 3)
	adviseHuge(uintptr(unsafe.Pointer(unsafe.SliceData(heapRoom(bytes)))), uintptr(bytes))
	ballast[1] = heapRoom(bytes / 3)
	runtime.GC()
}

var ballast [2][]byte

//go:noinline
func heapRoom(bytes int) []byte { return make([]byte, bytes) }
