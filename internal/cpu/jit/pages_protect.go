//go:build unix && !(darwin && arm64)

package jit

import "golang.org/x/sys/unix"

func reserve(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
}

func unmap(chunk []byte) error { return unix.Munmap(chunk) }

func install(pages, code []byte) error {
	copy(pages, code)
	flush(pages[:len(code)])
	return unix.Mprotect(pages, unix.PROT_READ|unix.PROT_EXEC)
}
