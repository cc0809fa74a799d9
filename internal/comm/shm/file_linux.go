package shm

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// newFile makes a file that is in no folder, so that it ends with the last process that maps it, however that ends.
// Only processes of this user can follow its name. A container's small /dev/shm does not limit it.
func newFile() (file *os.File, name string, unlink func(), err error) {
	fd, err := unix.MemfdCreate("sherd", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, "", nil, os.NewSyscallError("memfd_create", err)
	}
	file = os.NewFile(uintptr(fd), "shared memory")
	if err := file.Chmod(0o600); err != nil {
		file.Close()
		return nil, "", nil, err
	}
	return file, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd), func() {}, nil
}
