// Package x86 assembles x86-64 machine code, with a vector layer that hides the differences between AVX2 and AVX-512.
// It works on any processor. Package kernels, below it, writes the CPU's kernels with it.
package x86

import (
	"runtime"

	"github.com/klauspost/cpuid/v2"
	"golang.org/x/sys/cpu"
)

// ISA is a level of the instruction set. Each level includes those before it.
type ISA uint8

// The levels.
const (
	Baseline   ISA = iota // too little to generate code for
	AVX2                  // with FMA, BMI1 and BMI2
	AVX512                // F, BW, DQ and VL
	AVX512BF16            // with the bfloat16 dot product and conversions
	AMX                   // with the matrix unit for bfloat16
)

var isaNames = [...]string{"baseline", "avx2", "avx512_nobf16", "avx512", "amx"}

func (i ISA) String() string { return isaNames[i] }

// Lanes is the number of 32-bit lanes in a vector.
func (i ISA) Lanes() int {
	if i >= AVX512 {
		return 16
	}
	return 8
}

// Detect returns the highest level below AMX that this processor and system support.
func Detect() ISA {
	switch c := &cpu.X86; {
	case runtime.GOARCH != "amd64" || !c.HasAVX2 || !c.HasFMA || !c.HasBMI1 || !c.HasBMI2:
		return Baseline
	case !c.HasAVX512F || !c.HasAVX512BW || !c.HasAVX512DQ || !c.HasAVX512VL:
		return AVX2
	case !c.HasAVX512BF16:
		return AVX512
	}
	return AVX512BF16
}

// Runs reports whether code of this level runs here. For AMX it asks the system to enable the matrix unit.
func (i ISA) Runs() bool {
	if i == AMX {
		return Detect() == AVX512BF16 && cpu.X86.HasAMXTile && cpu.X86.HasAMXBF16 && enableTiles()
	}
	return i <= Detect()
}

// FastDotPairs reports whether VDPBF16PS outruns multiply-adds on widened operands. On AMD's processors it does twice
// their work in a cycle, and on Intel's as little as half.
func FastDotPairs() bool { return Detect() == AVX512BF16 && cpuid.CPU.VendorID != cpuid.Intel }

// HasSpareAdders reports whether two vectors can be added in each cycle in which two are multiplied, as on AMD's Zen 3 and later.
func HasSpareAdders() bool {
	const zen3 = 0x19
	return cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Family >= zen3
}
