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

// UseFP8 has linear layers multiply with a weight by an ir.FP8MatMul with some flags, if its shape suits that. It asks nothing of
// the number of rows, which depends on the layout.
func UseFP8(p *engine.Param, flags ir.Flags) {
	const op = "use FP8"
	if card, has := p.Session().Device().(interface{ CheckFP8() error }); has {
		fault.Check(op, card.CheckFP8())
	}
	if p.Stores().Placement() != nil || p.Mark() != nil || p.Holding != nil || p.Session().Context().InCompiledCall() {
		fault.Fail(op, "%s can take it only before it is distributed, and outside any compiled call", p.Name())
	}
	if t := p.Var().Type(); t.Rank() == 2 && min(t.Dim(0), t.Dim(1)) >= NarrowestFP8 && (t.Dim(0)|t.Dim(1))%fp8Alignment == 0 {
		p.FP8 = ir.TransposeRight | flags
	}
}
