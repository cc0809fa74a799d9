package pages

import (
	"os"
	"runtime"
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
func GrowHeap(bytes int) {
	room := uintptr(unsafe.Pointer(unsafe.SliceData(heapRoom(bytes))))
	adviseHuge(room, uintptr(bytes))
	runtime.GC()
}

//go:noinline
func heapRoom(bytes int) []byte { return make([]byte, bytes) }
