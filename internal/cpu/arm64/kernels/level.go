// Package kernels is all that the CPU's kernels know of Arm. It selects NEON instructions for fused loops (select.go and
// loops.go), and has the hand-written routines of products and attention (routines.go and the rest).
package kernels

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/arm64"
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
)

// Level is NEON as an isa.Set.
type Level uint8

// The levels.
const (
	// NoBF16 leaves out the bfloat16 instructions of a processor that has them.
	NoBF16 Level = iota
	// NEON takes them where the processor has them.
	NEON
)

func (l Level) String() string { return [...]string{"neon_nobf16", "neon"}[l] }

// Runs implements isa.Set.
func (l Level) Runs() bool { return arm64.Runs() && (l == NEON || arm64.HasBF16()) }

// Loops implements isa.Set.
func (l Level) Loops() *vec.Target { return l.machine().Loops() }

// Dense implements isa.Set.
func (l Level) Dense() *routine.Target { return l.machine().Dense() }

var host = sync.OnceValue(func() Machine { return Machine{BF16: arm64.HasBF16(), Pairs: arm64.FastPairs()} })

func (l Level) machine() Machine {
	if l == NoBF16 {
		return Machine{}
	}
	return host()
}

// Machine is what code is written for.
type Machine struct {
	BF16  bool // one instruction rounds to bfloat16
	Pairs bool // and others multiply it without widening
}

// Loops describes the machine to package fused.
func (m Machine) Loops() *vec.Target {
	return &vec.Target{
		Lanes: lanes, Registers: arm64.Registers, Rewrite: m.rewrite,
		NewEmitter: func(g *vec.Graph) vec.Emitter { return newEmitter(g) },
	}
}

// Dense describes the machine to package dense.
func (m Machine) Dense() *routine.Target {
	return &routine.Target{
		Lanes: lanes, Registers: arm64.Registers, TileCols: 4 * lanes, Pairs: m.Pairs,
		NewCode: func() routine.Code { return routines{&arm64.Assembler{BF16: m.BF16}} },
	}
}
