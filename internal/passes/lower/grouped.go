package lower

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// groupedKernel describes a grouped product. The settle pass has made a and b readable as matrices.
func groupedKernel(n *ir.Node, a, b, c access) *plan.Grouped {
	if b.Rank() == 3 {
		k := &plan.Grouped{MatMul: *matMulKernel(n, a, b, c), Shared: plan.Rows}
		k.Batch, k.Accumulate = b.Dim(0), UpdatedOperand(n) >= 0
		return k
	}
	a.Layout, _ = a.View(ir.Permute, &ir.Attrs{Order: ir.OrderOf(1, 0)})
	k := &plan.Grouped{MatMul: *matMulKernel(n, a, b, c), Shared: plan.Depth}
	k.Accumulate = UpdatedOperand(n) >= 0
	return k
}

func sortKernel(n *ir.Node) *plan.Sort {
	x := &n.In[0].Of
	return &plan.Sort{
		Rows: x.Span(0, x.Rank()-1), Size: x.Dim(-1), Keep: n.Attrs.End, DType: x.DType, Descending: n.Attrs.Has(ir.Descending),
	}
}
