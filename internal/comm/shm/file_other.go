//go:build unix && !linux

package shm

import "os"

// newFile makes a file that only this user can open. It has a name only while its group forms.
func newFile() (file *os.File, name string, unlink func(), err error) {
	if file, err = os.CreateTemp("", "sherd-shm-"); err != nil {
		return nil, "", nil, err
	}
	return file, file.Name(), func() { os.Remove(file.Name()) }, nil
}
