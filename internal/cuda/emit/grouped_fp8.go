package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

//go:embed kernels/grouped_slabs.cu
var groupedSlabsSource string

// slabDepth is SLAB in kernels/grouped.cu, which explains slabs.
const slabDepth = 128

// SlabBytes is the size of the copies that A and B of a grouped product need, or zero for one that is read as it lies.
func SlabBytes(k *plan.Grouped) (bytes [2]int) {
	switch each := slabDepth * slabCount(k, k.K); {
	case !ir.IsFP8(k.In):
	case k.Shared == plan.Depth:
		return [2]int{k.M * each, k.N * each}
	case k.B.Col == 1:
		return [2]int{0, k.N * each}
	}
	return bytes
}

func slabCount(k *plan.Grouped, depth int) int {
	if k.Shared == plan.Depth {
		return depth/slabDepth + k.Batch
	}
	return ceilDiv(depth, slabDepth) * k.Batch
}

// inSlabs describes the copy of an operand that has so many rows, if it is A, or columns.
func inSlabs(k *plan.Grouped, sides int, isB bool) groupedMatrix {
	return groupedMatrix{bytes: 1, isTurned: isB, pitch: slabDepth, lines: sides, size: slabDepth, isWide: true, slabs: slabCount(k, k.K)}
}

// CopyToSlabs returns the launch that copies operand 0 or 1. It comes after the first of Grouped, and takes the operand, its copy, the terms'
// scales, the greatest of each group and the workspace.
func CopyToSlabs(k *plan.Grouped, operand int) Launch {
	m := Transposed{DType: k.In, Cols: k.M, Pitch: slabDepth, Scaled: operand == 0 || k.Shared == plan.Rows}
	if operand == 1 {
		m.DType, m.Cols = ir.Float8E4M3, k.N
	}
	t := groupedTiles{k, 128, 128}.start()
	t.transposer(m)
	t.WriteString(groupedSlabsSource)
	t.line("KERNEL(256, 4) %s(const Code* a, Code* b, const float* terms, const float* most, const Work* work) { copy_to_slabs(a, b, terms, most, work); }", entry)
	launch := Launch{Function: newFunction("grouped_slabs", t.String(), 0, 1), Threads: 256, TakesTurn: true}
	launch.follow(k.K, k.Varies == plan.Depth, func(depth int) (int, []uint64) { return slabCount(k, depth) * ceilDiv(m.Cols, 128), nil })
	return launch
}

// DeepestFastSum bounds a sum of FP8 that tensor cores take alone. They add with 14 bits, and cut off the rest. Unless partial sums move to
// float32, which is slower, terms of one sign lose about 1.5% of their sum for each 1024 of them. Up to this depth that is less than one rounding
// may be, and the signs of a layer's weights differ. Those of a gradient's terms often agree, so a sum over tokens is never fast.
const DeepestFastSum = 2048

// partialDepth is that of the partial sums of a grouped product on sm_90, or zero if it needs none.
func partialDepth(k *plan.Grouped) int {
	switch {
	case ir.IsFP8(k.In) && k.Shared == plan.Depth:
		return 256
	case ir.IsFP8(k.In) && k.K > DeepestFastSum:
		return DeepestFastSum / 2
	}
	return 0
}
