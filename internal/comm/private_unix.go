//go:build unix

package comm

import (
	"fmt"
	"os"
	"syscall"
)

// openPrivate opens a file in a shared folder, unless another user could have written or read it.
func openPrivate(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Mode().Perm()&0o077 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		file.Close()
		return nil, fmt.Errorf("%s is not a private file of this user; remove it, or set TMPDIR to another folder", path)
	}
	return file, nil
}
