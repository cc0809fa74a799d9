package jit

import (
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// This file follows Apple's "Porting just-in-time compilers to Apple silicon". Each thread sees a MAP_JIT region as either
// writable or executable. A program under the Hardened Runtime that lacks the entitlement com.apple.security.cs.allow-jit
// is refused the region, and so runs portable code; with ordinary pages it would be killed at the first call.

type systemCalls struct{ writeProtect, invalidate uintptr }

var system = sync.OnceValues(func() (systemCalls, error) {
	library, err := purego.Dlopen("/usr/lib/libSystem.B.dylib", purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return systemCalls{}, err
	}
	writeProtect, protectErr := purego.Dlsym(library, "pthread_jit_write_protect_np")
	invalidate, invalidateErr := purego.Dlsym(library, "sys_icache_invalidate")
	return systemCalls{writeProtect, invalidate}, errors.Join(protectErr, invalidateErr)
})

// Under the Hardened Runtime a process may make only one region. Its pages take no memory until they are written.
var onlyRegion = sync.OnceValues(func() (*region, error) {
	all, err := unix.Mmap(-1, 0, 1<<30, unix.PROT_READ|unix.PROT_WRITE|unix.PROT_EXEC, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_JIT)
	return &region{rest: all}, err
})

func reserve(size int) ([]byte, error) {
	r, err := onlyRegion()
	if err != nil {
		return nil, err
	}
	return r.take(size)
}

func unmap(chunk []byte) error {
	r, err := onlyRegion()
	r.giveBack(chunk)
	return err
}

func install(pages, code []byte) error {
	calls, err := system()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	purego.SyscallN(calls.writeProtect, 0)
	copy(pages, code)
	purego.SyscallN(calls.writeProtect, 1)
	purego.SyscallN(calls.invalidate, uintptr(unsafe.Pointer(&pages[0])), uintptr(len(code)))
	return nil
}
