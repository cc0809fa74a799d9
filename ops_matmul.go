package sherd

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// MatMul is the matrix product over the last two axes; the others broadcast. A vector counts as one row on the left,
// and as one column on the right. The product is in bfloat16 if either operand is, and always sums in float32.
func (t *Tensor) MatMul(other *Tensor) *Tensor {
	c := contextOf("matmul", t, other)
	dtype := operand.ProductType(c, "matmul", t.value(), other.value())
	if t.Rank() == 0 || other.Rank() == 0 || t.Dim(-1) != other.Dim(max(other.Rank()-2, 0)) {
		t.fail("matmul", []*Tensor{other}, "the inner dimensions differ")
	}
	inner := t.Dim(-1)
	if other.Rank() == 1 {
		return t.MatMul(other.Cast(dtype).Reshape(inner, 1)).Squeeze(-1)
	}
	if other.Rank() == 2 { // one product of all rows, whose gradient needs no sum over a batch
		return tensor(operand.RowWise(c, t.Cast(dtype).value(), func(x ir.Val) ir.Val {
			rows := c.Reshape(x, ir.Dims(t.Len()/inner, inner))
			return c.Reshape(c.MatMul(rows, c.Convert(other.value(), dtype), false, dtype), x.Type().With(-1, other.Dim(-1)))
		}))
	}
	if t.Rank() == 1 {
		return t.Reshape(1, inner).MatMul(other).Squeeze(-2)
	}
	left, right := t.of().Axes(0, t.Rank()-2), other.of().Axes(0, other.Rank()-2)
	batch, ok := ir.BroadcastShapes(&left, &right)
	if !ok {
		t.fail("matmul", []*Tensor{other}, "the batch dimensions do not broadcast")
	}
	batched := func(x *Tensor) ir.Val {
		shape := batch
		shape.Append(x.Dim(-2))
		shape.Append(x.Dim(-1))
		return x.as(c, dtype, shape)
	}
	return tensor(c.MatMul(batched(t), batched(other), false, dtype))
}

// GroupedMatMul multiplies each group of t's rows [rows, in] by its own matrix of [groups, in, out]. The groups lie one after
// another, and sizes has their numbers of rows, which may be zero. It is read on the device, so other sizes compile nothing.
//
// A row after the last group gives zeros. Sizes from the host that add up to more than the rows are an error, and computed ones
// are cut off at the last row. The dtypes are those of [Tensor.MatMul].
func (t *Tensor) GroupedMatMul(matrices, sizes *Tensor) *Tensor {
	const op = "grouped matmul"
	c := contextOf(op, t, matrices, sizes)
	dtype := operand.ProductType(c, op, t.value(), matrices.value())
	if t.Rank() != 2 || matrices.Rank() != 3 || sizes.Rank() != 1 || !sizes.DType().IsInt() {
		t.fail(op, []*Tensor{matrices, sizes}, "it needs rows, a matrix for each group, and a vector of integers")
	}
	if sizes.value().Bounds().Exact {
		operand.Index(c, op+": the total of the sizes", t.value(), sizes.Sum().value(), t.Dim(0)+1, false)
	}
	checked := operand.Index(c, op+": a size", t.value(), sizes.value(), math.MaxInt32, false)
	return tensor(c.GroupedMatMul(t.Cast(dtype).value(), c.Convert(matrices.value(), dtype), checked, false, dtype))
}
