package shm

import (
	"crypto/rand"
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/device"
)

// segment is a named section of the paging file. It has its maker's default access list, loses its name with its last
// handle, and ends with its last view.
type segment struct {
	memory []byte
	name   string
	seal   func()
}

func create(size int) (*segment, error) { return section(`Local\sherd-`+rand.Text(), size) }

func open(name string, size int) (*segment, error) {
	s, err := section(name, size)
	if err == nil {
		s.seal()
	}
	return s, err
}

func section(name string, size int) (*segment, error) {
	wide, err := windows.UTF16PtrFromString(name)
	if err != nil {
		return nil, err
	}
	handle, err := windows.CreateFileMapping(windows.InvalidHandle, nil, windows.PAGE_READWRITE, uint32(uint64(size)>>32), uint32(size), wide)
	if err != nil && (handle == 0 || !errors.Is(err, windows.ERROR_ALREADY_EXISTS)) {
		return nil, os.NewSyscallError("CreateFileMapping", err)
	}
	s := &segment{name: name, seal: func() { _ = windows.CloseHandle(handle) }}
	view, err := windows.MapViewOfFile(handle, windows.FILE_MAP_WRITE, 0, 0, uintptr(size))
	if err != nil {
		s.seal()
		return nil, os.NewSyscallError("MapViewOfFile", err)
	}
	s.memory = unsafe.Slice((*byte)(transport.Pointer(device.Ptr(view))), size)
	return s, nil
}

func (s *segment) close() error { return windows.UnmapViewOfFile(uintptr(transport.Address(s.memory))) }
