// Package kernels is all that the CPU's kernels know of x86. It selects instructions for fused loops (rewrite.go,
// select.go and loops.go), and has the hand-written routines of products and attention (routines.go and the rest).
package kernels

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
)

// Level is a level of x86 as an isa.Set.
type Level x86.ISA

// The levels.
const (
	AVX2       = Level(x86.AVX2)
	AVX512     = Level(x86.AVX512)
	AVX512BF16 = Level(x86.AVX512BF16)
	AMX        = Level(x86.AMX)
)

func (l Level) String() string { return x86.ISA(l).String() }

// Runs implements isa.Set.
func (l Level) Runs() bool { return x86.ISA(l).Runs() }

// Loops implements isa.Set.
func (l Level) Loops() *vec.Target {
	v := x86.Vector{Level: x86.ISA(l)}
	target := &vec.Target{
		Lanes: v.Lanes(), Registers: v.Registers(), Rewrite: rewrite,
		NewEmitter: func(g *vec.Graph) vec.Emitter { return newEmitter(g, x86.ISA(l)) },
	}
	if v.Wide() {
		target.Rewrite = rewriteAVX512
	}
	return target
}

// Dense implements isa.Set.
func (l Level) Dense() *routine.Target { return l.Machine().Target() }

// Machine says how this processor is to multiply at the level.
func (l Level) Machine() Machine {
	m := Machine{ISA: x86.ISA(l), Crosses: l == AVX2 && x86.HasSpareAdders()}
	if l >= AVX512BF16 && x86.FastDotPairs() {
		m.DotPairs = DotPairs
	}
	if l >= AMX {
		m.AMX, m.AMXStagingBytes = x86.Vector.Emit, 4*squareBytes
	}
	return m
}
