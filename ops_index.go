package sherd

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// indexFor checks an index into an axis of t, and stretches it to t's shape in every other axis.
func (t *Tensor) indexFor(c *engine.Context, op string, axis int, index *Tensor) ir.Val {
	if index.Rank() != t.Rank() {
		t.fail(op, []*Tensor{index}, "the index must have as many dimensions as the tensor")
	}
	shape := t.of().With(axis, index.Dim(axis))
	if both, ok := ir.BroadcastShapes(&shape, &index.of().Shape); !ok || !both.SameSize(&shape) {
		t.fail(op, []*Tensor{index}, "the index must match the tensor, or be 1, in every axis but %d", axis)
	}
	return c.Broadcast(operand.Index(c, op, t.value(), index.value(), t.Dim(axis), false), shape)
}

// Gather picks along an axis: for axis 1, result[i][j][k] is t[i][index[i][j][k]][k]. The index broadcasts in the other
// axes. An index out of range is an error, here and in every op that takes one.
func (t *Tensor) Gather(axis int, index *Tensor) *Tensor {
	c := contextOf("gather", t, index)
	axis = t.axis("gather", axis, t.Rank())
	return tensor(c.With(ir.Gather, ir.Attrs{Axis: axis}, t.value(), t.indexFor(c, "gather", axis, index)))
}

// Take picks whole slices along an axis, which the index's shape replaces. Along axis 0 it is an embedding.
func (t *Tensor) Take(axis int, index *Tensor) *Tensor {
	c := contextOf("take", t, index)
	axis = t.axis("take", axis, t.Rank())
	checked := tensor(operand.Index(c, "take", t.value(), index.value(), t.Dim(axis), false))
	spread := c.Broadcast(t.along(axis, checked).value(), t.of().With(axis, index.Len()))
	taken := tensor(c.With(ir.Gather, ir.Attrs{Axis: axis}, t.value(), spread))
	return taken.Reshape(slices.Replace(t.Shape(), axis, axis+1, index.of().Slice()...)...)
}

// OneHot adds a last axis of a number of classes, and is true at each element's class alone. An integer that is no
// class is an error.
func (t *Tensor) OneHot(classes int) *Tensor {
	c, all := contextOf("one hot", t), Arange(t.Session(), classes)
	return tensor(operand.Index(c, "one hot", all.value(), t.value(), classes, false)).Unsqueeze(-1).Equal(all)
}

// along lays an index's elements along one of t's axes.
func (t *Tensor) along(axis int, index *Tensor) *Tensor {
	dims := slices.Repeat([]int{1}, t.Rank())
	dims[axis] = index.Len()
	return index.Reshape(dims...)
}

// Scatter returns t with source written at the places that Gather would read. Where indices repeat, the last wins.
func (t *Tensor) Scatter(axis int, index, source *Tensor) *Tensor {
	return t.scatter(ir.ScatterSet, axis, index, source)
}

// ScatterAdd returns t with source added at the places that Gather would read.
func (t *Tensor) ScatterAdd(axis int, index, source *Tensor) *Tensor {
	contextOf("scatter add", t)
	if ir.IsNarrow(t.DType()) {
		return t.Cast(Float32).ScatterAdd(axis, index, source).Cast(t.DType())
	}
	return t.scatter(ir.ScatterAdd, axis, index, source)
}

// ScatterMax returns the greatest of each of t's elements and those of source that ScatterAdd would add to it, as PyTorch's
// scatter_reduce does for "amax". Tied elements share the gradient.
func (t *Tensor) ScatterMax(axis int, index, source *Tensor) *Tensor {
	const op = "scatter max"
	c := contextOf(op, t, index, source)
	axis = t.axis(op, axis, t.Rank())
	if !t.DType().IsFloat() {
		t.fail(op, []*Tensor{index, source}, "the tensor must be floats")
	}
	places := t.indexFor(c, op, axis, index)
	from := c.Float(source.as(c, t.DType(), places.Type().Shape))
	return tensor(c.With(ir.ScatterMax, ir.Attrs{Axis: axis}, c.Float(t.value()), places, from)).Cast(t.DType())
}

func (t *Tensor) scatter(op ir.Op, axis int, index, source *Tensor) *Tensor {
	c := contextOf(op.String(), t, index, source)
	axis = t.axis(op.String(), axis, t.Rank())
	if kindOf(source.DType()) > kindOf(t.DType()) ||
		t.DType() == Int32 && source.DType() == Int64 && !operand.Fits(c, op.String(), source.value(), math.MinInt32, math.MaxInt32) {
		t.fail(op.String(), []*Tensor{index, source}, "the source does not fit the tensor's dtype")
	}
	places := t.indexFor(c, op.String(), axis, index)
	return tensor(c.With(op, ir.Attrs{Axis: axis}, t.value(), places, source.as(c, t.DType(), places.Type().Shape)))
}

// Window takes length slices along an axis from an offset. In a compiled call, a new offset compiles nothing.
func (t *Tensor) Window(axis, offset, length int) *Tensor {
	return t.Take(axis, t.windowIndex("window", axis, offset, length))
}

// WithWindow returns t with source written along an axis from an offset, such as a position in a cache.
// In a compiled call, a new offset compiles nothing.
func (t *Tensor) WithWindow(axis, offset int, source *Tensor) *Tensor {
	contextOf("with window", t, source)
	axis = t.axis("with window", axis, t.Rank())
	if source.Rank() != t.Rank() {
		t.fail("with window", []*Tensor{source}, "the source must have as many dimensions as the tensor")
	}
	return t.Scatter(axis, t.along(axis, t.windowIndex("with window", axis, offset, source.Dim(axis))), source)
}

func (t *Tensor) windowIndex(op string, axis, offset, length int) *Tensor {
	contextOf(op, t)
	if offset < 0 || length < 1 || offset > t.Dim(axis)-length {
		t.fail(op, nil, "%d slices from %d lie outside axis %d", length, offset, axis)
	}
	return Arange(t.Session(), length).Add(Scalar(t.Session(), int32(offset)))
}
