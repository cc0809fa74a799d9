package cpu

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Target describes CPUs to the compiler. It is the same on every host, so plans, and with them the order of every sum,
// do not depend on the number of cores.
func Target() *plan.Target {
	return &plan.Target{
		Name:           "cpu",
		GroupRows:      groupRows,
		RowLength:      1 << 16,
		ManyRows:       32,
		RowAlignment:   16,
		HasKernel:      hasKernel,
		Workspace:      dense.Workspace,
		Float32FLOPs:   300e9,
		NarrowFLOPs:    600e9,
		BytesPerSecond: 30e9,
		Panels:         true,
		LateTables:     true,
		LoopsScatter:   true,
		ScattersRows:   true,
	}
}

func hasKernel(op ir.Op, a *ir.Attrs, in []*ir.Type) bool {
	switch op {
	case ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad:
		return in[0].DType == ir.Float32 && dense.Convolves(plan.ConvOf(op, a, in))
	case ir.AttentionGrad:
		if a.Has(ir.BiasGrad) {
			return in[0].DType == ir.Float32 && a.Float == 0
		}
	case ir.ArgSort:
		return sorts(in[0].DType)
	case ir.GroupedMatMul, ir.GroupedOuter, ir.DeltaRule, ir.DeltaRuleGrad:
		return dense.Multiplies(in[0].DType)
	}
	return (op == ir.MatMul || op == ir.Attention || op == ir.AttentionGrad) && dense.Multiplies(in[0].DType)
}

// groupRows makes enough groups to occupy many cores, but keeps their partial sums a small part of the traffic.
func groupRows(rows, cols int) int {
	const (
		mostGroups   = 64
		fewestRows   = 32
		mostRows     = 4096
		fewestPoints = 1 << 14
	)
	group := min(max(ceilDiv(rows, mostGroups), fewestRows, ceilDiv(fewestPoints, max(cols, 1))), mostRows)
	if rows <= 2*group {
		return rows
	}
	return group
}
