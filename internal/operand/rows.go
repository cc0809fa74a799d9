package operand

import (
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// RowWise applies f, which treats all axes but the last alike and keeps them. One of those that varies is brought to the front
// meanwhile, where kernels can take it. A recurrent state [layer, batch, width] needs that.
func RowWise(c *engine.Context, x ir.Val, f func(x ir.Val) ir.Val) ir.Val {
	of := x.Type()
	if !of.IsTurned() || of.VaryingAxis() == of.Rank()-1 {
		return f(x)
	}
	to, back := of.Uprighting()
	return c.With(ir.Permute, ir.Attrs{Order: back}, f(c.With(ir.Permute, ir.Attrs{Order: to}, x)))
}
