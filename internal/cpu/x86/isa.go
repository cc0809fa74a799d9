// Package x86 generates and runs x86-64 machine code: an assembler, executable memory, a way to call it, and a
// vector layer that hides the differences between AVX2 and AVX-512. It compiles everywhere, and runs code on amd64.
package x86

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/cpu"
)

// ISA is a level of the instruction set. Each level includes those before it.
type ISA uint8

// The levels.
const (
	Portable   ISA = iota // no generated code
	AVX2                  // with FMA, BMI1 and BMI2
	AVX512                // F, BW, DQ and VL
	AVX512BF16            // with the bfloat16 dot product and conversions
)

var isaNames = [...]string{"portable", "avx2", "avx512_nobf16", "avx512"}

func (i ISA) String() string { return isaNames[i] }

// Lanes is the number of 32-bit lanes in a vector. Portable code counts as AVX2.
func (i ISA) Lanes() int {
	if i >= AVX512 {
		return 16
	}
	return 8
}

// Detect returns the highest level that this processor and system support.
func Detect() ISA {
	switch c := &cpu.X86; {
	case !canRun || !c.HasAVX2 || !c.HasFMA || !c.HasBMI1 || !c.HasBMI2:
		return Portable
	case !c.HasAVX512F || !c.HasAVX512BW || !c.HasAVX512DQ || !c.HasAVX512VL:
		return AVX2
	case !c.HasAVX512BF16:
		return AVX512
	}
	return AVX512BF16
}

// Supported lists the levels that run here, lowest first.
func Supported() []ISA {
	var levels []ISA
	for isa := range Detect() + 1 {
		levels = append(levels, isa)
	}
	return levels
}

// Parse returns the level with this name.
func Parse(name string) (ISA, error) {
	for i, known := range isaNames {
		if strings.EqualFold(name, known) {
			return ISA(i), nil
		}
	}
	return Portable, fmt.Errorf("unknown instruction set %q: use one of %s", name, strings.Join(isaNames[:], ", "))
}

// Choose returns the detected level, lowered to SHERD_ISA if that is set.
func Choose() (ISA, error) {
	name := os.Getenv("SHERD_ISA")
	if name == "" {
		return Detect(), nil
	}
	limit, err := Parse(name)
	if err != nil {
		return Portable, fmt.Errorf("SHERD_ISA: %w", err)
	}
	return min(limit, Detect()), nil
}
