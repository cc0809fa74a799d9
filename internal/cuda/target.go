package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Target describes a GPU to the compiler. It is the same for every card, so that ranks agree on their plans.
func Target() *plan.Target {
	return &plan.Target{
		Name:           "cuda",
		GroupRows:      groupRows,
		SpareGroups:    3,
		RowLength:      1 << 14,
		ManyRows:       256,
		RowAlignment:   64,
		WaveRows:       33 * 128, // tiles of 128 by 256 on 132 multiprocessors, for each 1024 columns
		QuickGathers:   true,
		HasKernel:      hasKernel,
		Joins:          joins,
		Feeds:          func(product, loop plan.Kernel) bool { return shallowOf(product, loop) != nil },
		Branches:       true,
		Workspace:      workspace,
		Float32FLOPs:   50e12,
		NarrowFLOPs:    650e12,
		BytesPerSecond: 3.5e12,
		FewestChannels: 8,
		AlignedFrom:    1 << 22,
		WidestSums:     8192,
		FarStride:      8,
		LoopsScatter:   true,
		CacheBytes:     16 << 20,
	}
}

// TargetFor is Target for a device whose results may have to repeat.
func TargetFor(deterministic bool) *plan.Target {
	t := Target()
	t.LoopsScatter = !deterministic
	return t
}

func hasKernel(op ir.Op, a *ir.Attrs, in []*ir.Type) bool {
	switch op {
	case ir.MatMul:
		return nv.Multiplies(in[0].DType)
	case ir.ScaledMatMul:
		return multipliesFP8(a, in)
	case ir.ScaledGrouped:
		return groupsFP8(in)
	case ir.GroupedMatMul, ir.GroupedOuter:
		return emit.Groups(in[0].DType)
	case ir.ArgSort:
		return emit.Sorts(in[0].DType, in[0].Dim(-1))
	case ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad:
		return convolves(plan.ConvOf(op, a, in))
	case ir.DeltaRule, ir.DeltaRuleGrad:
		return true
	case ir.Attention, ir.AttentionGrad:
		// Sinks rescale the forward results. The gradient then finds them in those, as cuDNN's does unawares.
		return emit.Attends(in[0].DType) && in[1].Dim(3) == in[2].Dim(3) && (op == ir.AttentionGrad || !a.Has(ir.WithSinks)) &&
			(!a.Has(ir.BiasGrad) || a.Float == 0)
	}
	return false
}

// groupRows aims at two groups for each multiprocessor of a large card, since a kernel that also reduces its rows
// gives a whole group to one block. A second stage then needs no third.
func groupRows(rows, cols int) int {
	const (
		groups     = 256
		fewestRows = 16
		mostRows   = 1024
		fewPoints  = 1 << 14
	)
	if rows <= groups || rows <= mostRows && rows*cols <= fewPoints {
		return rows
	}
	return min(max(ceilDiv(rows, groups), fewestRows), mostRows)
}

func workspace(kernel plan.Kernel) int64 {
	switch k := kernel.(type) {
	case *plan.MatMul:
		if ir.IsFP8(k.In) {
			return fp8Workspace(k)
		}
		return repackWorkspace(k)
	case *plan.Grouped:
		_, bytes := groupedWorkspace(k)
		return int64(bytes)
	case *plan.DeltaRule:
		_, bytes := emit.DeltaWorkspace(k)
		return int64(bytes)
	case *plan.Conv:
		return convWorkspace(k)
	case *plan.Attention:
		return attentionWorkspace(k)
	}
	return 0
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }
