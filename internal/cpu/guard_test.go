//go:build linux || darwin

package cpu

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
)

// fenced ends each allocation at a page that faults, and has another before it.
type fenced struct{ device.Device }

func withGuardPages(d device.Device) device.Device { return fenced{d} }

func fencedBytes(bytes int64) (page, inner int64) {
	page = int64(os.Getpagesize())
	return page, (bytes + page - 1) / page * page
}

func (fenced) Alloc(bytes int64) (device.Ptr, error) {
	page, inner := fencedBytes(bytes)
	start, err := pages.Map(inner + 2*page)
	for _, guard := range []int64{0, page + inner} {
		if err == nil {
			err = unix.Mprotect(unsafe.Slice((*byte)(unsafe.Pointer(start+uintptr(guard))), page), unix.PROT_NONE)
		}
	}
	return device.Ptr(start) + device.Ptr(page+inner-bytes), err
}

func (fenced) Free(p device.Ptr, bytes int64) {
	page, inner := fencedBytes(bytes)
	pages.Unmap(uintptr(p)-uintptr(page+inner-bytes), inner+2*page)
}
