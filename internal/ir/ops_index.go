package ir

import "slices"

// checkIndex checks an index that picks along an axis of x, and matches x in every other.
func checkIndex(x, index *Type, axis int) error {
	if err := checkAxis(x, axis); err != nil {
		return err
	}
	return require(index.DType == Int32 && index.With(axis, 1) == x.With(axis, 1),
		"the index must be int32, and match the tensor in every other axis")
}

// indexed is the place in x that element i of the index names.
func indexed(x, index *Array, axis, i int) int {
	inner := x.Of.Span(axis+1, x.Of.rank)
	outer := i / (inner * index.Of.dims[axis])
	return (outer*x.Of.dims[axis]+int(index.Data[i]))*inner + i%inner
}

// scatterDims is the rule of a scatter, given what a piece of its index leaves.
func scatterDims(ofIndex Cut) func(*Attrs, []*Type, []*Type) DimRule {
	return func(a *Attrs, in, out []*Type) DimRule {
		return append(apartFrom(a.Axis, in, out), Factor{Cut: Coupled, In: AxisOf{0: a.Axis}, Out: AxisOf{0: a.Axis}},
			Factor{Cut: ofIndex, In: AxisOf{1: a.Axis, 2: a.Axis}, Addends: ofIndex == Summed})
	}
}

// scatter defines an op on a base, an index along Axis, and a source of the index's shape.
func scatter(name string, accepted []DType, combine func(old, source float64) float64, grad func(*Backward), list ...Sample) Def {
	return Def{
		Name: name, Class: Library, Attrs: AttrAxis, CoupledMayVary: true,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			return result(in[0].DType, in[0].Shape, checkIndex(in[0], in[1], a.Axis), checkDType(in[0], accepted),
				require(*in[2] == Type{in[0].DType, in[1].Shape}, "the source must have the index's shape and the base's dtype"))
		},
		Uses: []Use{Operand(1), 0, Operand(1)}, Grad: grad,
		Reference: func(a *Attrs, in, out []*Array) {
			copy(out[0].Data, in[0].Data)
			for i, source := range in[2].Data {
				to := &out[0].Data[indexed(in[0], in[1], a.Axis, i)]
				*to = combine(*to, source)
			}
		},
		Samples: samples(list...),
	}
}

// IsScatter reports whether an op updates its first operand at the places that its second names.
func (o Op) IsScatter() bool { return o == ScatterAdd || o == ScatterSet || o == ScatterMax }

// shareAmongTies is the gradient of ScatterMax.
func shareAmongTies(g *Backward) {
	a, index, greatest := *g.Attrs, g.In[1], g.Out[0]
	stays, wins := g.Do(Equal, g.In[0], greatest), g.Do(Equal, g.In[2], g.With(Gather, a, greatest, index))
	share := g.Div(g.Grads[0], g.Float(g.With(ScatterAdd, a, g.Cast(stays, Int32), index, g.Cast(wins, Int32))))
	g.give(0, func() Val { return g.Mask(stays, share) })
	g.give(2, func() Val { return g.Mask(wins, g.With(Gather, a, share, index)) })
}

// Indices are known to be in range: the engine proves or checks that before it records one of these ops.
func init() {
	table[Gather] = Def{
		Name: "gather", Class: Lookup, Attrs: AttrAxis, CoupledMayVary: true, Range: partOfRange,
		Dims: func(a *Attrs, in, out []*Type) DimRule {
			return append(apartFrom(a.Axis, in, out),
				Factor{Cut: Coupled, In: AxisOf{0: a.Axis}}, Factor{Cut: Parallel, In: AxisOf{1: a.Axis}, Out: AxisOf{0: a.Axis}})
		},
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			return result(in[0].DType, in[1].Shape, checkIndex(in[0], in[1], a.Axis))
		},
		Uses: []Use{Operand(1)},
		Grad: func(g *Backward) {
			g.Results[0] = g.With(ScatterAdd, *g.Attrs, g.Full(Float32, g.Types[0].Shape, 0), g.In[1], g.Float(g.Grads[0]))
		},
		Reference: func(a *Attrs, in, out []*Array) {
			for i := range out[0].Data {
				out[0].Data[i] = in[0].Data[indexed(in[0], in[1], a.Axis, i)]
			}
		},
		Samples: samples(
			sample(Attrs{}, floats(5, 19), ints(5, 8, 19)),
			sample(Attrs{Axis: 1}, floats(3, 6).as(BFloat16), ints(6, 3, 20)),
			sample(Attrs{Axis: 1}, ints(9, 2, 4, 3), ints(4, 2, 1, 3))),
	}
	overlapping := []Sample{
		sample(Attrs{}, floats(5, 19), ints(5, 8, 19), floats(8, 19)),
		sample(Attrs{Axis: 1}, floats(2, 6, 3), ints(6, 2, 4, 3), floats(2, 4, 3)),
		sample(Attrs{}, ints(9, 4), ints(4, 9), ints(9, 9)),
	}
	table[ScatterAdd] = scatter("scatter_add", summandTypes, func(old, source float64) float64 { return old + source },
		func(g *Backward) {
			g.Results[0] = g.Grads[0]
			g.give(2, func() Val { return g.With(Gather, *g.Attrs, g.Grads[0], g.In[1]) })
		}, overlapping...)
	table[ScatterAdd].Dims = scatterDims(Summed)
	table[ScatterAdd].Range = func(a *Attrs, in []Bounded) Range {
		return corners(in[0].Range, sumRange(in[2].Range, 0, in[2].Dim(a.Axis)), plus)
	}
	// Where indices repeat the last one wins, and it alone gets the gradient.
	table[ScatterSet] = scatter("scatter_set", allTypes, func(_, source float64) float64 { return source }, func(g *Backward) {
		a, index, dy := *g.Attrs, g.In[1], g.Grads[0]
		g.give(0, func() Val { return g.With(ScatterSet, a, dy, index, g.Full(dy.Type().DType, index.Type().Shape, 0)) })
		g.give(2, func() Val {
			writers := g.Indices(index.Type().Shape, a.Axis)
			winners := g.With(ScatterSet, a, g.Full(Int32, dy.Type().Shape, 0), index, writers)
			return g.Mask(g.Do(Equal, g.With(Gather, a, winners, index), writers), g.With(Gather, a, dy, index))
		})
	}, overlapping...)
	table[ScatterMax] = scatter("scatter_max", []DType{Float32}, func(old, source float64) float64 { return max(old, source) }, shareAmongTies, overlapping[:2]...)
	table[ScatterMax].Uses = slices.Repeat([]Use{Operand(0) | Operand(1) | Operand(2) | Result(0)}, 3)
	table[ScatterMax].Dims = scatterDims(Coupled)
	table[ScatterSet].Dims = scatterDims(Coupled)
	table[ScatterSet].Range = func(_ *Attrs, in []Bounded) Range { return union(in[0], in[2]) }
}
