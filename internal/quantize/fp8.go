package quantize

import (
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

// NarrowestFP8 is the shortest side of a weight whose products gain more from FP8 than their roundings cost. Tests lower it.
var NarrowestFP8 = 512

// fp8Alignment divides the sides of every matrix that a GPU multiplies in FP8.
const fp8Alignment = 16

// UseFP8 has layers multiply with a weight, or a stack of them, in FP8 and with some flags, if its shape suits that. It asks nothing of
// the number of rows, which depends on the layout.
func UseFP8(p *engine.Param, flags ir.Flags) {
	const op = "use FP8"
	if card, has := p.Session().Device().(interface{ CheckFP8() error }); has {
		fault.Check(op, card.CheckFP8())
	}
	if p.Stores().Placement() != nil || p.Mark() != nil || p.Holding != nil || p.Session().Context().InCompiledCall() {
		fault.Fail(op, "%s can take it only before it is distributed, and outside any compiled call", p.Name())
	}
	if t := p.Var().Type(); t.Rank() >= 2 && min(t.Dim(-2), t.Dim(-1)) >= NarrowestFP8 && (t.Dim(-2)|t.Dim(-1))%fp8Alignment == 0 {
		p.FP8 = ir.TransposeRight | flags
	}
}

// AsInTraining calls f, within which products take FP8 even under NoGrad.
func AsInTraining(s *engine.Session, f func()) {
	c := s.Context()
	c.Within(func() { c.RoundsFP8 = true; f() })
}

// InFP8 returns the flags with which a layer now multiplies by a weight in FP8, or zero if it does not.
func InFP8(p *engine.Param) ir.Flags {
	if p.FP8 == 0 {
		return 0
	}
	c := p.Session().Context()
	return p.FP8.If(c.Taping() || c.RoundsFP8)
}
