package sherd

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// Reshape gives the same elements, in row-major order, another shape. One dimension may be -1, to be worked out.
func (t *Tensor) Reshape(dims ...int) *Tensor {
	c := contextOf("reshape", t)
	var room [ir.MaxRank]int
	known, free := append(room[:0], dims...), slices.Index(dims, -1)
	if free >= 0 {
		known[free] = 1
	}
	if len(dims) > ir.MaxRank {
		t.fail("reshape", nil, "a tensor has at most %d dimensions", ir.MaxRank)
	}
	shape := ir.Dims(known...)
	if shape.Check() == nil && free >= 0 {
		shape = shape.With(free, t.Len()/shape.Elements())
	}
	if shape.Check() != nil || shape.Elements() != t.Len() {
		t.fail("reshape", nil, "cannot arrange %d elements as %v", t.Len(), slices.Clone(dims))
	}
	return t.distinct(c, c.Reshape(t.value(), shape))
}

// Unsqueeze inserts a dimension of 1, which becomes the given axis.
func (t *Tensor) Unsqueeze(axis int) *Tensor {
	contextOf("unsqueeze", t)
	return t.Reshape(slices.Insert(t.Shape(), t.axis("unsqueeze", axis, t.Rank()+1), 1)...)
}

// Squeeze removes an axis whose dimension is 1.
func (t *Tensor) Squeeze(axis int) *Tensor {
	contextOf("squeeze", t)
	axis = t.axis("squeeze", axis, t.Rank())
	if t.Dim(axis) != 1 {
		t.fail("squeeze", nil, "axis %d is not a dimension of 1", axis)
	}
	return t.Reshape(slices.Delete(t.Shape(), axis, axis+1)...)
}

// Broadcast stretches dimensions of 1, and may add leading ones.
func (t *Tensor) Broadcast(dims ...int) *Tensor {
	c := contextOf("broadcast", t)
	return t.distinct(c, c.Broadcast(t.value(), operand.Shape("broadcast", dims)))
}

// Permute reorders the axes: axis i of the result is axis order[i] of t.
func (t *Tensor) Permute(order ...int) *Tensor {
	c := contextOf("permute", t)
	if len(order) != t.Rank() {
		t.fail("permute", nil, "the order has %d axes", len(order))
	}
	var resolved ir.Order
	for i, axis := range order {
		resolved[i] = uint8(t.axis("permute", axis, t.Rank()))
	}
	return tensor(c.With(ir.Permute, ir.Attrs{Order: resolved}, t.value()))
}

// Transpose exchanges two axes.
func (t *Tensor) Transpose(first, second int) *Tensor {
	c := contextOf("transpose", t)
	return tensor(c.Swap(t.value(), t.axis("transpose", first, t.Rank()), t.axis("transpose", second, t.Rank())))
}

// Flip reverses an axis.
func (t *Tensor) Flip(axis int) *Tensor {
	c := contextOf("flip", t)
	return tensor(c.With(ir.Flip, ir.Attrs{Axis: t.axis("flip", axis, t.Rank())}, t.value()))
}

// Slice takes start to end-1 along an axis. The bounds are a part of the graph: for ones that move, use [Tensor.Window].
func (t *Tensor) Slice(axis, start, end int) *Tensor {
	c := contextOf("slice", t)
	return t.distinct(c, c.Slice(t.value(), t.axis("slice", axis, t.Rank()), start, end))
}

// At takes one slice along an axis, which it removes. A negative index counts from the end.
func (t *Tensor) At(axis, index int) *Tensor {
	n := t.Dim(t.axis("at", axis, t.Rank()))
	if index < -n || index >= n {
		t.fail("at", nil, "index %d is outside axis %d", index, axis)
	}
	index = (index + n) % n
	if (index == 0 || index == n-1) && t.of().VaryingAxis() == t.axis("at", axis, t.Rank()) { // a slice would pin the size
		return t.Window(axis, index, 1).Squeeze(axis)
	}
	return t.Slice(axis, index, index+1).Squeeze(axis)
}

// Split cuts an axis into pieces of the given lengths.
func (t *Tensor) Split(axis int, lengths ...int) []*Tensor {
	contextOf("split", t)
	pieces, start := make([]*Tensor, len(lengths)), 0
	for i, n := range lengths {
		pieces[i], start = t.Slice(axis, start, start+n), start+n
	}
	if start != t.Dim(axis) {
		t.fail("split", nil, "the lengths add up to %d along axis %d", start, axis)
	}
	return pieces
}

// Pad adds zeros before and after t along an axis.
func (t *Tensor) Pad(axis, before, after int) *Tensor {
	c := contextOf("pad", t)
	if before < 0 || after < 0 {
		t.fail("pad", nil, "the lengths %d and %d must not be negative", before, after)
	}
	return t.distinct(c, c.Pad(t.value(), t.axis("pad", axis, t.Rank()), before, after))
}

// Concat joins tensors along an axis. They must agree in every other.
func Concat(axis int, tensors ...*Tensor) *Tensor {
	if len(tensors) == 0 {
		fault.Fail("concat", "there are no tensors")
	}
	first := tensors[0]
	c := contextOf("concat", first, tensors...)
	axis = first.axis("concat", axis, first.Rank())
	common := *first.of()
	for _, t := range tensors {
		common.DType = promote(&common, t.of())
	}
	parts := make([]ir.Val, len(tensors))
	for i, t := range tensors {
		parts[i] = c.Convert(t.value(), common.DType)
	}
	return tensor(c.With(ir.Concat, ir.Attrs{Axis: axis}, parts...))
}

// Stack joins tensors of one shape along a new axis.
func Stack(axis int, tensors ...*Tensor) *Tensor {
	parts := make([]*Tensor, len(tensors))
	for i, t := range tensors {
		parts[i] = t.Unsqueeze(axis)
	}
	return Concat(axis, parts...)
}
