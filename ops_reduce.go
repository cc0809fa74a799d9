package sherd

import (
	"math"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/shard"
)

// reduction combines elements along some axes of a tensor. It computes bfloat16 in float32, and bools as int32.
type reduction struct {
	*engine.Context
	source  *Tensor
	x       ir.Val
	reduced uint8 // a bit for each axis
	shape   ir.Shape
	count   int  // the elements that make one result
	varies  bool // their number does
}

func (t *Tensor) over(op string, axes []int) reduction {
	r := reduction{Context: contextOf(op, t), source: t, x: t.value()}
	for _, axis := range axes {
		bit := uint8(1) << t.axis(op, axis, t.Rank())
		if r.reduced&bit != 0 {
			t.fail(op, nil, "axis %d is named twice", axis)
		}
		r.reduced |= bit
	}
	if len(axes) == 0 {
		r.reduced = math.MaxUint8
	}
	r.varies = t.of().Varies() && r.reduced>>t.of().VaryingAxis()&1 == 1
	for axis, n := range t.of().Slice() {
		if r.reduced>>axis&1 == 0 {
			r.shape.Append(n)
		}
	}
	r.count = t.Len() / r.shape.Elements()
	switch {
	case ir.IsNarrow(t.DType()):
		r.x = r.Float(r.x)
	case t.DType() == Bool:
		r.x = r.Cast(r.x, Int32)
	}
	return r
}

// apply reduces each run of neighbouring axes at once, and leaves dimensions of 1.
func (r reduction) apply(op ir.Op, x ir.Val) ir.Val {
	for to := x.Type().Rank(); to > 0; to-- {
		from := to
		for from > 0 && r.reduced>>(from-1)&1 == 1 {
			from--
		}
		x, to = r.Reduce(op, x, from, to), from
	}
	return x
}

// number is Like for a number that follows from the count, and so is no constant if that varies.
func (r reduction) number(like ir.Val, value float64) ir.Val {
	if r.varies {
		return r.Spread(r.Scalar(like.Type().DType, value), like)
	}
	return r.Like(like, value)
}

func (r reduction) mean(x ir.Val) ir.Val {
	sum := r.apply(ir.Sum, r.Float(x))
	return r.Div(sum, r.number(sum, float64(r.count)))
}

func (r reduction) result(x ir.Val) *Tensor {
	result := r.source.distinct(r.Context, r.Reshape(x, r.shape))
	if r.isOverRows() {
		result.value().NoteTotal()
	}
	return result
}

// summands is the operand, in a dtype that holds its sums.
func (r reduction) summands() ir.Val {
	if dtype := r.source.DType(); dtype == Int32 || dtype == Bool && r.count > math.MaxInt32 {
		return r.Cast(r.x, Int64)
	}
	return r.x
}

// total gives sums their dtype, and notes the range of a count.
func (r reduction) total(sums *Tensor) *Tensor {
	if r.source.DType() == Bool {
		sums.value().Bounded(r.count + 1)
	}
	return r.source.like(sums)
}

// Sum adds along the axes, which it removes, or over all elements if there are none. Integers give Int64. Bools are
// counted in Int32, unless there are too many for it.
func (t *Tensor) Sum(axes ...int) *Tensor {
	r := t.over("sum", axes)
	sums := r.total(r.result(r.apply(ir.Sum, r.summands())))
	shard.NoteSum(sums.value())
	return sums
}

// Mean averages along the axes, or over all elements. Where ranks average their gradients, a mean over the first axis that
// is a term of the loss has the gradient of the mean over all their rows.
func (t *Tensor) Mean(axes ...int) *Tensor {
	r := t.over("mean", axes)
	mean := r.statistic(t.like(r.result(r.mean(r.x)))).value()
	if !r.isOverRows() {
		return tensor(mean)
	}
	if r.varies { // ranks whose counts happen to be equal must record the same ops as ever
		return tensor(shard.AsMeanOf(r.Context, mean, r.Scalar(Float32, float64(r.count))))
	}
	mean = shard.AsMean(r.Context, mean, r.count)
	if t.Rank() > 1 && t.Dim(0) == 1 {
		shard.NoteExamples(mean, 1)
	}
	return tensor(mean)
}

// isOverRows reports whether the first axis is among those reduced, or the first after the 1 of a packed batch.
func (r reduction) isOverRows() bool { return r.reduced&1 == 1 || r.varies }

// statistic notes that a result is a mean over rows, if it is.
func (r reduction) statistic(mean *Tensor) *Tensor {
	if r.isOverRows() && r.source.Rank() > 0 {
		mean.value().NoteMeanOf(r.count)
	}
	return mean
}

// Var is the mean squared distance from the mean. It divides by the count, not by one less.
func (t *Tensor) Var(axes ...int) *Tensor {
	r := t.over("var", axes)
	x := r.x
	shared := func(x ir.Val) ir.Val { return r.Mul(x, r.number(x, 1/float64(r.count))) }
	if x.Type().DType.IsInt() { // large integers may differ only in digits that float32 lacks
		x = r.Cast(x, Int64)
		top := r.Spread(r.apply(ir.ReduceMax, x), x)
		gap := r.Sub(top, x)
		x = r.Do(ir.Select, r.Do(ir.Less, gap, r.Like(gap, 0)), r.Sub(r.Float(top), r.Float(x)), r.Float(gap)) // it has wrapped
	}
	// The second mean removes the rounding error of the first. Terms are scaled before their sum, which could overflow.
	rough := r.apply(ir.Sum, shared(r.Detach(x.(*engine.Value))))
	x = r.Sub(x, r.Spread(rough, x))
	x = r.Sub(x, r.Spread(r.mean(x), x))
	return r.statistic(t.like(r.result(r.apply(ir.Sum, r.Mul(x, shared(x))))))
}

// Max is the greatest along the axes, or of all elements. Tied elements share the gradient.
func (t *Tensor) Max(axes ...int) *Tensor {
	r := t.over("max", axes)
	return r.result(r.apply(ir.ReduceMax, r.x)).Cast(t.DType())
}

// Min is the least along the axes, or of all elements.
func (t *Tensor) Min(axes ...int) *Tensor {
	r := t.over("min", axes)
	return r.result(r.reversed(r.apply(ir.ReduceMax, r.reversed(r.x)))).Cast(t.DType())
}

// reversed turns the order of numbers around. The least integer has no negative, so integers become -1-x.
func (r reduction) reversed(x ir.Val) ir.Val {
	if x.Type().DType.IsInt() {
		return r.Sub(r.Like(x, -1), x)
	}
	return r.Do(ir.Neg, x)
}

// Any tells whether some element along the axes, or at all, is not zero.
func (t *Tensor) Any(axes ...int) *Tensor { return t.Cast(Bool).Max(axes...) }

// All tells whether no element along the axes, or at all, is zero.
func (t *Tensor) All(axes ...int) *Tensor { return t.Cast(Bool).Not().Max(axes...).Not() }

// LogSumExp is the logarithm of the sum of exponentials along the axes, or of all elements, without overflow.
func (t *Tensor) LogSumExp(axes ...int) *Tensor {
	r := t.float().over("log sum exp", axes)
	top := tensor(r.apply(ir.ReduceMax, r.Detach(r.x.(*engine.Value))))
	level := r.Mask(top.IsFinite().value(), top.value())
	total := r.apply(ir.Sum, r.Do(ir.Exp, r.Sub(r.x, r.Spread(level, r.x))))
	return t.like(r.result(r.Add(level, r.Do(ir.Log, total))))
}

// ArgMax is the Int32 index of the first greatest element along an axis. NaN counts as greatest.
func (t *Tensor) ArgMax(axis int) *Tensor { return t.argExtreme("argmax", axis, false) }

// ArgMin is the Int32 index of the first least element along an axis. NaN counts as least.
func (t *Tensor) ArgMin(axis int) *Tensor { return t.argExtreme("argmin", axis, true) }

func (t *Tensor) argExtreme(op string, axis int, least bool) *Tensor {
	r := t.Detach().over(op, []int{axis})
	x := r.x
	if least {
		x = r.reversed(x)
	}
	won := r.Do(ir.Or, r.Do(ir.Equal, x, r.Spread(r.apply(ir.ReduceMax, x), x)), r.Do(ir.Not, r.Do(ir.Equal, x, x)))
	indices := r.Indices(t.of().Shape, t.axis(op, axis, t.Rank()))
	last := float64(r.count - 1)
	fromEnd := r.apply(ir.ReduceMax, r.Mask(won, r.Sub(r.number(indices, last), indices)))
	return tensor(r.result(r.Sub(r.number(fromEnd, last), fromEnd)).value().Bounded(r.count))
}

// CumSum is the running sum along an axis, in the dtype of [Tensor.Sum].
func (t *Tensor) CumSum(axis int) *Tensor {
	r := t.over("cumsum", []int{axis})
	return r.total(tensor(r.With(ir.CumSum, ir.Attrs{Axis: t.axis("cumsum", axis, t.Rank())}, r.summands())))
}

// Softmax turns scores along an axis into probabilities.
func (t *Tensor) Softmax(axis int) *Tensor { return t.softmax("softmax", axis, false) }

// LogSoftmax is the logarithm of Softmax.
func (t *Tensor) LogSoftmax(axis int) *Tensor { return t.softmax("log softmax", axis, true) }

func (t *Tensor) softmax(op string, axis int, logarithm bool) *Tensor {
	c := contextOf(op, t)
	axis = t.axis(op, axis, t.Rank())
	if axis == t.of().VaryingAxis() { // the op's own rows cannot vary in length
		r := t.float().over(op, []int{axis})
		x := r.Sub(r.x, r.Spread(r.apply(ir.ReduceMax, r.Detach(r.x.(*engine.Value))), r.x))
		e := r.Do(ir.Exp, x)
		if logarithm {
			return t.like(tensor(r.Sub(x, r.Spread(r.Do(ir.Log, r.apply(ir.Sum, e)), x))))
		}
		return t.like(tensor(r.Div(e, r.Spread(r.apply(ir.Sum, e), e))))
	}
	if axis != t.Rank()-1 {
		return t.Transpose(axis, -1).softmax(op, -1, logarithm).Transpose(axis, -1)
	}
	return tensor(operand.RowWise(c, t.float().value(), func(x ir.Val) ir.Val {
		return c.With(ir.Softmax, ir.Attrs{Flags: ir.Logarithm.If(logarithm)}, x)
	}))
}
