//go:build unix

package shm

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// segment is mapped memory that others can open by name until it is sealed.
type segment struct {
	memory []byte
	name   string
	seal   func()
}

func create(size int) (*segment, error) {
	file, name, unlink, err := newFile()
	if err != nil {
		return nil, err
	}
	s := &segment{name: name, seal: func() { unlink(); file.Close() }}
	if err = file.Truncate(int64(size)); err == nil {
		err = s.mapFile(file, size)
	}
	if err != nil {
		s.seal()
		return nil, err
	}
	return s, nil
}

func open(name string, size int) (*segment, error) {
	file, err := os.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("%w; ranks on one host must run as one user, in one container", err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Size() != int64(size) {
		return nil, fmt.Errorf("%s is not this group's segment", name)
	}
	s := &segment{}
	if err := s.mapFile(file, size); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *segment) mapFile(file *os.File, size int) (err error) {
	s.memory, err = unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return os.NewSyscallError("mmap", err)
}

func (s *segment) close() error { return unix.Munmap(s.memory) }
