//go:build unix

package pages

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

func roundUp(n, unit uintptr) uintptr { return (n + unit - 1) &^ (unit - 1) }

// reserved is addresses that nothing has touched, from which Map cuts all but large blocks. So those share huge pages, and
// need no call of mmap, which would wait for the threads that populate earlier ones.
var reserved struct {
	sync.Mutex
	start, size uintptr
}

const reserveBytes, largestCut = 32 * Huge, 8 * Huge

// Map takes zeroed pages from the system, huge ones where it can. Each takes memory from its first use on.
func Map(bytes int64) (uintptr, error) {
	size := roundUp(uintptr(bytes), uintptr(os.Getpagesize()))
	if size > largestCut {
		return mapAligned(size)
	}
	reserved.Lock()
	defer reserved.Unlock()
	if reserved.size < size {
		start, err := mapAligned(reserveBytes)
		if err != nil {
			return mapAnywhere(size)
		}
		if reserved.size > 0 {
			Unmap(reserved.start, int64(reserved.size))
		}
		reserved.start, reserved.size = start, reserveBytes
	}
	reserved.start, reserved.size = reserved.start+size, reserved.size-size
	return reserved.start - size, nil
}

func mapAligned(size uintptr) (uintptr, error) {
	start, err := mapAnywhere(size + Huge)
	if err != nil {
		return 0, err
	}
	aligned := roundUp(start, Huge)
	if aligned > start {
		Unmap(start, int64(aligned-start))
	}
	Unmap(aligned+size, int64(start+Huge-aligned))
	adviseHuge(aligned, size)
	return aligned, nil
}

func mapAnywhere(size uintptr) (uintptr, error) {
	p, err := unix.MmapPtr(-1, 0, nil, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return 0, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return uintptr(p), nil
}

// Unmap returns the pages of one call of Map.
func Unmap(address uintptr, bytes int64) { _ = unix.MunmapPtr(unsafe.Pointer(address), uintptr(bytes)) }
