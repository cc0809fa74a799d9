package ir

import "fmt"

// view defines a view op from its rule for shapes. Layout.View gives its meaning.
func view(op Op, shape func(a *Attrs, x *Type) (Shape, error), grad func(g *Backward, dy Val) Val, list ...Sample) {
	table[op] = Def{
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			out, err := shape(a, in[0])
			return result(in[0].DType, out, err)
		},
		Grad: func(g *Backward) { g.Results[0] = grad(g, g.Grads[0]) },
		Reference: func(a *Attrs, in, out []*Array) {
			dense := Dense(in[0].Of.Shape)
			layout, _ := dense.View(op, a)
			for i := range out[0].Data {
				out[0].Data[i] = in[0].Data[layout.At(i)]
			}
		},
		Samples: samples(list...),
	}
}

func init() {
	x := floats(2, 3, 20)
	// Reshape and Broadcast: Ints is the result's shape. Broadcast may add leading dimensions.
	view(Reshape, func(a *Attrs, x *Type) (Shape, error) {
		if a.Ints.Check() != nil || a.Ints.Elements() != x.Elements() {
			return Shape{}, fmt.Errorf("cannot arrange %d elements as %s", x.Elements(), a.Ints)
		}
		return a.Ints, nil
	}, func(g *Backward, dy Val) Val { return g.Reshape(dy, g.Types[0].Shape) }, sample(Attrs{Ints: Dims(12, 10)}, x))

	view(Broadcast, func(a *Attrs, x *Type) (Shape, error) {
		if both, ok := BroadcastShapes(&x.Shape, &a.Ints); !ok || both != a.Ints {
			return Shape{}, fmt.Errorf("cannot broadcast to %s", a.Ints)
		}
		return a.Ints, nil
	}, func(g *Backward, dy Val) Val { return g.SumTo(dy, g.Types[0].Shape) },
		sample(Attrs{Ints: Dims(4, 3, 5, 18)}, floats(3, 1, 18)),
		sample(Attrs{Ints: Dims(3, 5, 18)}, floats(1, 5, 1).as(BFloat16)),
		sample(Attrs{Ints: Dims(7, 2)}, floats()))

	// Permute: axis i of the result is axis Ints[i] of the operand.
	view(Permute, func(a *Attrs, x *Type) (shape Shape, err error) {
		seen := 0
		for _, from := range a.Ints.Slice() {
			if checkAxis(x, from) == nil {
				seen |= 1 << from
				shape.Append(x.dims[from])
			}
		}
		if seen != 1<<x.rank-1 || a.Ints.rank != x.rank {
			err = fmt.Errorf("%s is not an order of %d axes", a.Ints, x.rank)
		}
		return shape, err
	}, func(g *Backward, dy Val) Val {
		inverse := g.Attrs.Ints
		for axis, from := range g.Attrs.Ints.Slice() {
			inverse.dims[from] = axis
		}
		return g.With(Permute, Attrs{Ints: inverse}, dy)
	}, sample(Attrs{Ints: Dims(2, 0, 1)}, x), sample(Attrs{Ints: Dims(1, 0)}, floats(33, 17).as(BFloat16)))

	// Slice: Ints is the start and the end along Axis.
	view(Slice, func(a *Attrs, x *Type) (Shape, error) {
		if err := checkAxis(x, a.Axis); err != nil {
			return Shape{}, err
		}
		start, end := a.Ints.dims[0], a.Ints.dims[1]
		if start < 0 || end <= start || end > x.dims[a.Axis] {
			return Shape{}, fmt.Errorf("range %d:%d is empty or outside axis %d", start, end, a.Axis)
		}
		return x.With(a.Axis, end-start), nil
	}, func(g *Backward, dy Val) Val {
		a := g.Attrs
		return g.Pad(dy, a.Axis, a.Ints.dims[0], g.Types[0].dims[a.Axis]-a.Ints.dims[1])
	}, sample(Attrs{Axis: 2, Ints: Dims(3, 14)}, x), sample(Attrs{Axis: 0, Ints: Dims(1, 2)}, x))

	view(Flip, func(a *Attrs, x *Type) (Shape, error) { return x.Shape, checkAxis(x, a.Axis) },
		func(g *Backward, dy Val) Val { return g.With(Flip, *g.Attrs, dy) },
		sample(Attrs{Axis: 1}, x), sample(Attrs{Axis: 2}, x))

	view(Barrier, func(_ *Attrs, x *Type) (Shape, error) { return x.Shape, nil },
		func(_ *Backward, dy Val) Val { return dy }, sample(Attrs{}, x))

	table[Concat] = Def{
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			if err := checkAxis(in[0], a.Axis); err != nil {
				return nil, err
			}
			length := 0
			for _, t := range in {
				if t.DType != in[0].DType || t.With(a.Axis, 1) != in[0].With(a.Axis, 1) {
					return nil, fmt.Errorf("%s and %s differ in more than axis %d", in[0], t, a.Axis)
				}
				length += t.dims[a.Axis]
			}
			return result(in[0].DType, in[0].With(a.Axis, length))
		},
		Grad: func(g *Backward) {
			start := 0
			for i, t := range g.Types {
				end := start + t.dims[g.Attrs.Axis]
				g.give(i, func() Val { return g.Slice(g.Grads[0], g.Attrs.Axis, start, end) })
				start = end
			}
		},
		Reference: func(a *Attrs, in, out []*Array) {
			rest := out[0].Data
			for outer := range out[0].Of.Span(0, a.Axis) {
				for _, part := range in {
					n := part.Of.Span(a.Axis, part.Of.rank)
					rest = rest[copy(rest, part.Data[outer*n:][:n]):]
				}
			}
		},
		Samples: samples(
			sample(Attrs{Axis: 1}, x, floats(2, 1, 20), x),
			sample(Attrs{Axis: 1}, floats(4, 3).as(BFloat16), floats(4, 18).as(BFloat16)),
			sample(Attrs{}, ints(9, 3).as(Int64), ints(9, 2).as(Int64))),
	}
}
