//go:build static || !(linux || darwin)

package mpi

import "errors"

// Supported says whether this build can load MPI.
const Supported = false

var errUnsupported = errors.New("MPI needs Linux or macOS, and a build of sherd without the tag `static`")

func dlopen(string) (uintptr, error) { return 0, errUnsupported }

func dlsym(uintptr, string) (uintptr, error) { return 0, errUnsupported }

func call(uintptr, ...uintptr) int32 { panic(errUnsupported) }

func saveSignals() (restore func()) { return func() {} }
