package plan

import "github.com/sherd-ml/sherd/internal/ir"

// Grouped is a product for each of Batch groups, which share out the rows or the depth, one after another. Its arguments are
// A, B, C and the groups' sizes as dense int32. No size is negative, and the groups end with the live rows or depth at the
// latest. An operand that has the shared dimension has no batch stride.
//
// Unless it accumulates, rows that are in no group become zeros, and so does the C of a group without depth. A product may be
// rounded before it is added to a narrow C.
//
// If In is FP8, the matrices are dense as in MatMul, and the scales of an ir.ScaledGrouped follow the sizes.
type Grouped struct {
	MatMul        // whose Varies is Fixed or Shared
	Shared Extent // Rows or Depth
}

// Name implements Kernel.
func (*Grouped) Name() string { return "grouped_matmul" }

// Sort writes, for each row of a dense [Rows, Size] array, the places of its first Keep elements as ir.ArgSort orders them.
// Its arguments are the array and the dense int32 result.
type Sort struct {
	Rows, Size, Keep int
	DType            ir.DType // float32, int32 or int64
	Descending       bool
	Varies           Extent // Rows, if any
}

// Name implements Kernel.
func (*Sort) Name() string { return "sort" }
