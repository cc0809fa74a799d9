//go:build !amd64

package x86

import "unsafe"

const canRun = false

func call(uintptr, unsafe.Pointer) { panic("x86: generated code needs an x86-64 processor") }

func cpuid(_, _ uint32) (eax, ebx, ecx, edx uint32) { return 0, 0, 0, 0 }
