//go:build unix

package jit

import "golang.org/x/sys/unix"

const noFollow = unix.O_NOFOLLOW
