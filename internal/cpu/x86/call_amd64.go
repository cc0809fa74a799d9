package x86

import "unsafe"

const canRun = true

//go:noescape
func call(entry uintptr, frame unsafe.Pointer)

func cpuid(leaf, sub uint32) (eax, ebx, ecx, edx uint32)
