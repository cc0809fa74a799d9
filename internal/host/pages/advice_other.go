//go:build !linux

package pages

// Populate leaves the faults on fresh memory to its first use.
func Populate(uintptr, int64) {}

func adviseHuge(_, _ uintptr) {}

// GrowHeap does nothing without huge pages.
func GrowHeap(int) {}
