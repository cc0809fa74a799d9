//go:build (linux || darwin) && !static

package mpi

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

// Supported says whether this build can load MPI.
const Supported = true

// Open MPI's plug-ins expect its symbols to be global.
func dlopen(path string) (uintptr, error) {
	return purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_GLOBAL)
}

func dlsym(handle uintptr, name string) (uintptr, error) { return purego.Dlsym(handle, name) }

//go:uintptrescapes
func call(fn uintptr, args ...uintptr) int32 {
	result, _, _ := purego.SyscallN(fn, args...)
	return int32(result)
}

// saveSignals returns a function that puts Go's signal handlers back. MPI's libraries install their own, which would
// turn a recoverable panic into a crash, and a request to save into an exit.
func saveSignals() (restore func()) {
	sigaction, err := purego.Dlsym(purego.RTLD_DEFAULT, "sigaction")
	if err != nil {
		return func() {}
	}
	saved := new([32][32]uint64) // each is larger than any struct sigaction
	for signal := 1; signal < len(saved); signal++ {
		call(sigaction, uintptr(signal), 0, uintptr(unsafe.Pointer(&saved[signal])))
	}
	return func() {
		for signal := 1; signal < len(saved); signal++ {
			call(sigaction, uintptr(signal), uintptr(unsafe.Pointer(&saved[signal])), 0)
		}
	}
}
