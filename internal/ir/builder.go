package ir

// Val is a tensor as an Emitter knows it: a node of a graph, a recorded value or an Array.
type Val interface{ Type() *Type }

// Emitter applies ops. It appends the results to out, neither keeps nor changes a or in, and panics on a type error.
type Emitter interface {
	Emit(op Op, a *Attrs, in, out []Val) []Val
}

// Builder writes gradient rules and decompositions once, for every Emitter. It allocates nothing once warm.
type Builder struct {
	Emitter Emitter
	attrs   Attrs
	in, out []Val
}

// Multi applies an op. The slice that it returns is valid until the next op.
func (b *Builder) Multi(op Op, a Attrs, in ...Val) []Val {
	b.attrs = a
	return b.emit(op, &b.attrs, in...)
}

// noAttrs spares most ops the copying of their attributes.
var noAttrs Attrs

func (b *Builder) emit(op Op, a *Attrs, in ...Val) []Val {
	b.in = b.in[:0]
	for _, v := range in { //nolint:staticcheck // quicker than a copy, for so few
		b.in = append(b.in, v)
	}
	b.out = b.Emitter.Emit(op, a, b.in, b.out[:0])
	return b.out
}

// Forget drops the builder's references to values.
func (b *Builder) Forget() {
	clear(b.in[:cap(b.in)])
	clear(b.out[:cap(b.out)])
}

// With applies an op that has attributes, and returns its first result.
func (b *Builder) With(op Op, a Attrs, in ...Val) Val {
	b.attrs = a
	return b.emit(op, &b.attrs, in...)[0]
}

// Do applies an op that has no attributes.
func (b *Builder) Do(op Op, in ...Val) Val { return b.emit(op, &noAttrs, in...)[0] }

// Add is x+y.
func (b *Builder) Add(x, y Val) Val { return b.Do(Add, x, y) }

// Sub is x-y.
func (b *Builder) Sub(x, y Val) Val { return b.Do(Sub, x, y) }

// Mul is x*y.
func (b *Builder) Mul(x, y Val) Val { return b.Do(Mul, x, y) }

// Div is x/y.
func (b *Builder) Div(x, y Val) Val { return b.Do(Div, x, y) }

// Full is a tensor of one constant.
func (b *Builder) Full(dtype DType, shape Shape, value float64) Val {
	return b.With(Const, Attrs{DType: dtype, Shape: shape, Float: value})
}

// Like is a constant of x's type.
func (b *Builder) Like(x Val, value float64) Val {
	return b.Full(x.Type().DType, x.Type().Shape, value)
}

// Scale is x times a constant.
func (b *Builder) Scale(x Val, factor float64) Val { return b.Mul(x, b.Like(x, factor)) }

// Shift is x plus a constant.
func (b *Builder) Shift(x Val, term float64) Val { return b.Add(x, b.Like(x, term)) }

// Mask is x where keep holds, and zero elsewhere.
func (b *Builder) Mask(keep, x Val) Val { return b.Do(Select, keep, x, b.Like(x, 0)) }

// Cast converts x, unless it has the dtype.
func (b *Builder) Cast(x Val, dtype DType) Val {
	if x.Type().DType == dtype {
		return x
	}
	return b.With(Cast, Attrs{DType: dtype}, x)
}

// Float converts x to float32.
func (b *Builder) Float(x Val) Val { return b.Cast(x, Float32) }

// view is With for the commonest attribute, which it copies only once.
func (b *Builder) view(op Op, x Val, shape *Shape) Val {
	b.attrs = Attrs{}
	b.attrs.Shape = *shape
	return b.emit(op, &b.attrs, x)[0]
}

// Reshape changes x's shape, unless it has it.
func (b *Builder) Reshape(x Val, shape Shape) Val {
	t := x.Type()
	if t.SameSize(&shape) {
		return x
	}
	if t.Varies() || shape.Varies() {
		shape = t.Rearranged(shape)
	}
	return b.view(Reshape, x, &shape)
}

// Broadcast stretches x to a shape, unless it has it.
func (b *Builder) Broadcast(x Val, shape Shape) Val {
	t := x.Type()
	if t.SameSize(&shape) {
		return x
	}
	if t.Varies() {
		shape = t.Stretched(shape)
	}
	return b.view(Broadcast, x, &shape)
}

// Spread stretches x to the shape of like.
func (b *Builder) Spread(x, like Val) Val { return b.Broadcast(x, like.Type().Shape) }

// SpreadLeading stretches x, whose dimensions are the first of shape, over the rest.
func (b *Builder) SpreadLeading(x Val, shape Shape) Val {
	padded := x.Type().Shape
	for padded.rank < shape.rank {
		padded.Append(1)
	}
	return b.Broadcast(b.Reshape(x, padded), shape)
}

// Permute reorders x's axes.
func (b *Builder) Permute(x Val, order ...int) Val {
	return b.With(Permute, Attrs{Order: OrderOf(order...)}, x)
}

// Swap exchanges two axes.
func (b *Builder) Swap(x Val, first, second int) Val {
	return b.With(Permute, Attrs{Order: Exchanging(first, second, x.Type().rank)}, x)
}

// Exchanging is the order that swaps two axes of so many.
func Exchanging(first, second, rank int) (order Order) {
	for axis := range rank {
		order[axis] = uint8(axis)
	}
	order[first], order[second] = order[second], order[first]
	return order
}

// Transpose exchanges the last two axes.
func (b *Builder) Transpose(x Val) Val { return b.Swap(x, x.Type().rank-2, x.Type().rank-1) }

// Slice takes start..end-1 along an axis.
func (b *Builder) Slice(x Val, axis, start, end int) Val {
	if start == 0 && end == x.Type().dims[axis] {
		return x
	}
	return b.With(Slice, Attrs{Axis: axis, Start: start, End: end}, x)
}

// Pad adds zeros before and after x along an axis.
func (b *Builder) Pad(x Val, axis, before, after int) Val {
	t := x.Type()
	parts := make([]Val, 0, 3)
	if before > 0 {
		parts = append(parts, b.Full(t.DType, t.With(axis, before), 0))
	}
	parts = append(parts, x)
	if after > 0 {
		parts = append(parts, b.Full(t.DType, t.With(axis, after), 0))
	}
	if len(parts) == 1 {
		return x
	}
	return b.With(Concat, Attrs{Axis: axis}, parts...)
}

// Reduce applies Sum or ReduceMax to the axes from..to-1, which become dimensions of 1.
func (b *Builder) Reduce(op Op, x Val, from, to int) Val {
	if x.Type().Span(from, to) == 1 {
		return x
	}
	return b.With(op, Over(from, to), x)
}

// ReduceLast reduces the last axis to a dimension of 1.
func (b *Builder) ReduceLast(op Op, x Val) Val {
	return b.Reduce(op, x, x.Type().rank-1, x.Type().rank)
}

// SumTo undoes a broadcast from shape by summing. It sums a narrow float in float32, and returns that.
func (b *Builder) SumTo(x Val, shape Shape) Val {
	t := x.Type()
	if IsNarrow(t.DType) {
		x = b.Float(x)
	}
	stretched := func(axis int) bool {
		axis -= t.rank - shape.rank
		return axis < 0 || shape.dims[axis] == 1
	}
	for to := t.rank; to > 0; to-- {
		from := to
		for from > 0 && stretched(from-1) {
			from--
		}
		x, to = b.Reduce(Sum, x, from, to), from
	}
	return b.Reshape(x, shape)
}

// Indices is an int32 tensor of a shape that holds each element's index along an axis.
func (b *Builder) Indices(shape Shape, axis int) Val {
	along := shape.Axes(axis, axis+1)
	indices := b.With(Iota, Attrs{Shape: along})
	for range shape.rank - axis - 1 {
		along.Append(1)
	}
	return b.Broadcast(b.Reshape(indices, along), shape)
}

// MatMul is x times y, or times y transposed.
func (b *Builder) MatMul(x, y Val, transposeY bool, dtype DType) Val {
	return b.With(MatMul, Attrs{DType: dtype, Flags: TransposeRight.If(transposeY)}, x, y)
}
