package ir

import "errors"

// A product in FP8 rounds each operand once, by rows: a row is codes times a scale, the least power of two that brings it into
// their range. Activations and weights take Float8E4M3, and gradients Float8E5M2. A row's scale follows from that row alone, so
// the kernel that computes the row can write its codes, and a power of two moves no rounding, so the kernel that reads a product
// can apply the scales.
//
// ToFP8 gives the codes [M, K] and the float32 scales [M, 1] of a matrix, or of a stack of them. A row that is not finite has a scale of
// NaN. FromFP8 undoes it, and for Float8E4M3, ToFP8 then gives the same codes and scales again.
//
// FP8MatMul is one of a linear layer's three products, on floats. With TransposeRight it takes x and the weight, with no flag the
// gradient and the weight, and with TransposeLeft the gradient and x. The compiler may give that last one an addend. Gradients
// pass through the roundings as if there were none.
//
// ScaledMatMul is the same product on dense codes. The two of the backward pass sum over rows, whose scales cannot wait for the
// result. They also take the terms' scales [rows, 1] and the greatest of those, [1, 1], and then any addend. The first operand
// whose rows are summed is multiplied by their ratio and rounded again, which changes only what underflows. A product with
// TransposeLeft, which may have to add itself to a gradient, is then multiplied by the greatest.
func init() {
	const internal = "only a product's parts have it"
	rows := func(_ *Attrs, in, out []*Type) DimRule {
		var rule DimRule
		last := in[0].Rank() - 1
		for axis := range last {
			rule = append(rule, Factor{Cut: Parallel, In: each(len(in), axis), Out: each(len(out), axis)})
		}
		return append(rule, Factor{Cut: Coupled, In: AxisOf{0: last}, Out: AxisOf{0: last}})
	}
	table[ToFP8] = Def{
		Name: "to_fp8", Class: Composite, Attrs: AttrDType, Dims: rows, NoGrad: internal,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			if in[0].rank < 2 || !IsFP8(a.DType) {
				return nil, errors.New("it takes a matrix to FP8")
			}
			return results([]Type{{a.DType, in[0].Shape}, {Float32, in[0].With(-1, 1)}}, checkDType(in[0], floatTypes))
		},
		Decompose: func(b *Builder, a *Attrs, in []Val) []Val { return b.JoinedToFP8(a.DType, in[0]) },
	}
	table[FromFP8] = Def{
		Name: "from_fp8", Class: Composite, Attrs: AttrDType, Dims: rows, NoGrad: internal,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			return result(a.DType, in[0].Shape, require(in[0].rank >= 2 && IsFP8(in[0].DType) && a.DType.IsFloat() &&
				*in[1] == Type{Float32, in[0].With(-1, 1)}, "it needs a matrix of FP8, and a float32 scale for each row"))
		},
		Decompose: func(b *Builder, a *Attrs, in []Val) []Val { return []Val{b.timesRows(in[0], in[1], a.DType)} },
	}
	table[FP8MatMul] = Def{
		Name: "fp8_matmul", Class: Composite, Attrs: AttrDType, Flags: TransposeLeft | TransposeRight | Invariant, Dims: fp8ProductDims,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			shape, err := fp8ProductShape(a, in)
			return result(a.DType, shape, err, checkDType(in[0], floatTypes),
				require(in[0].DType == in[1].DType && (a.DType == in[0].DType || a.DType == Float32), "the dtypes differ"),
				require(len(in) == 2 || a.Has(TransposeLeft) && *in[2] == Type{Float32, shape}, "the addend must have the result's type"))
		},
		Uses: []Use{Operand(1), Operand(0)}, Grad: fp8MatMulGrad, Decompose: decomposeFP8MatMul,
	}
	table[ScaledMatMul] = Def{
		Name: "scaled_matmul", Class: Composite, Attrs: AttrDType, Flags: TransposeLeft | TransposeRight, NoGrad: internal,
		Dims: func(a *Attrs, in, out []*Type) DimRule {
			rule := fp8ProductDims(a, in[:2], out)
			if len(in) > 2 {
				rule[2].In[2] = 0
			}
			return rule
		},
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			shape, err := fp8ProductShape(a, in)
			scaled := len(in) >= 4 && *in[2] == Type{Float32, in[1].With(1, 1)} && *in[3] == Type{Float32, Dims(1, 1)}
			return result(a.DType, shape, err, require(IsFP8(in[0].DType) && in[1].DType == Float8E4M3 && Trains(a.DType), "it multiplies FP8"),
				require(scaled != a.Has(TransposeRight), "a sum over rows needs their scales, and no other has any"),
				require(len(in) < 5 || *in[4] == Type{a.DType, shape}, "the addend must have the result's type"))
		},
		Decompose: decomposeScaledMatMul,
	}
}

// depthAxes returns the axis of each operand that a product sums over.
func depthAxes(a *Attrs) (left, right int) {
	return 1 - int(truth(a.Has(TransposeLeft))), int(truth(a.Has(TransposeRight)))
}

func fp8ProductShape(a *Attrs, in []*Type) (Shape, error) {
	left, right := depthAxes(a)
	if in[0].rank != 2 || in[1].rank != 2 || in[0].dims[left] != in[1].dims[right] || left < right {
		return Shape{}, errors.New("it needs two matrices of one depth, and transposes one at most")
	}
	return Dims(in[0].dims[1-left], in[1].dims[1-right]), nil
}

func fp8ProductDims(a *Attrs, in, _ []*Type) DimRule {
	left, right := depthAxes(a)
	m := Factor{Cut: Parallel, In: AxisOf{0: 1 - left}, Out: AxisOf{0: 0}}
	n := Factor{Cut: Parallel, In: AxisOf{1: 1 - right}, Out: AxisOf{0: 1}}
	if len(in) > 2 {
		m.In[2], n.In[2] = 0, 1
	}
	return DimRule{m, n, {Cut: Summed, In: AxisOf{0: left, 1: right}, Addends: len(in) > 2}}
}

// fp8MatMulGrad leaves second derivatives to plain products. So it does the weight's gradient of an Invariant product, which sums
// over rows that a layout shares out.
func fp8MatMulGrad(g *Backward) {
	dy, a := g.Cast(g.Grads[0], g.Types[0].DType), *g.Attrs
	switch {
	case a.Has(TransposeLeft):
		g.give(0, func() Val { return g.MatMul(g.In[1], dy, true, g.Want[0]) })
		g.give(1, func() Val { return g.MatMul(g.In[0], dy, false, g.Want[1]) })
	case a.Has(TransposeRight):
		g.give(0, func() Val { return g.With(FP8MatMul, Attrs{DType: g.Want[0], Flags: a.Flags & Invariant}, dy, g.In[1]) })
		g.give(1, func() Val {
			if a.Has(Invariant) {
				return g.MatMul(g.Transpose(dy), g.In[0], false, g.Want[1])
			}
			return g.With(FP8MatMul, Attrs{DType: g.Want[1], Flags: TransposeLeft}, dy, g.In[0])
		})
	default:
		table[MatMul].Grad(g)
	}
}

// ToFP8 returns the codes and the scales of a matrix.
func (b *Builder) ToFP8(x Val, dtype DType) (codes, scales Val) {
	out := b.Multi(ToFP8, Attrs{DType: dtype}, x)
	return out[0], out[1]
}

// JoinedToFP8 decomposes ToFP8 of matrices of one shape that lie side by side, which so need not be joined first.
func (b *Builder) JoinedToFP8(dtype DType, parts ...Val) []Val {
	var sizes Val
	wide := make([]Val, len(parts))
	for i, part := range parts {
		wide[i] = b.Float(part)
		if size := b.Do(Abs, wide[i]); i == 0 {
			sizes = size
		} else {
			sizes = b.Do(Max, sizes, size)
		}
	}
	scales := b.scalesFor(dtype, b.ReduceLast(ReduceMax, sizes))
	inverse := b.Div(b.Like(scales, 1), scales)
	for i, part := range wide {
		wide[i] = b.timesRows(part, inverse, dtype)
	}
	if len(wide) > 1 {
		wide[0] = b.With(Concat, Attrs{Axis: 1}, wide...)
	}
	return []Val{wide[0], b.Do(Barrier, scales)} // or each reader would compute them again
}

// scalesFor returns the least powers of two, from 2^-96 on, that bring some sizes into the range of a dtype.
func (b *Builder) scalesFor(dtype DType, sizes Val) Val {
	const digits = 1 << 24 // of float32
	limit := float64(E5M2Form.Greatest)
	if dtype == Float8E4M3 {
		limit = 464 // the last to round to 448, so that rounded values have the scale that they had before
	}
	low := b.Do(Max, b.Div(sizes, b.Like(sizes, limit*digits)), b.Like(sizes, 0x1p-120))
	// Added to its multiple, a number rounds up to the next power of two, or to zero if it is one.
	high := b.Scale(low, digits)
	return b.Scale(b.Do(Max, b.Sub(b.Add(high, low), high), low), digits)
}

// timesRows multiplies x in float32 by what broadcasts to it.
func (b *Builder) timesRows(x, factors Val, dtype DType) Val {
	return b.Cast(b.Mul(b.Float(x), b.Spread(factors, x)), dtype)
}

// fp8Product returns the attributes of a product's codes' own product, and the dtype of the first operand's codes.
func fp8Product(a *Attrs) (product Attrs, left DType) {
	product = Attrs{DType: InfoOf(a.DType).Gradient, Flags: a.Flags &^ Invariant} // which has the range of float32
	if a.Has(TransposeRight) {
		return product, Float8E4M3
	}
	return product, Float8E5M2
}

// termScales are those of a sum over the rows of two matrices.
func termScales(b *Builder, left, right Val) Val {
	return b.Do(Max, b.Mul(left, right), b.Like(left, 0x1p-126)) // two rows of zeros have scales whose product is none
}

func decomposeFP8MatMul(b *Builder, a *Attrs, in []Val) []Val {
	product, leftType := fp8Product(a)
	left, leftScales := b.ToFP8(in[0], leftType)
	right, rightScales := b.ToFP8(in[1], Float8E4M3)
	switch {
	case a.Has(TransposeRight):
		y := b.With(ScaledMatMul, product, left, right)
		columns := b.Reshape(rightScales, Dims(1, y.Type().Dim(1)))
		return []Val{b.timesRows(y, b.Mul(b.Spread(leftScales, y), b.Spread(columns, y)), a.DType)}
	case a.Has(TransposeLeft):
		terms := termScales(b, leftScales, rightScales)
		operands := append([]Val{left, right, terms, b.Reduce(ReduceMax, terms, 0, 1)}, in[2:]...)
		return []Val{b.Cast(b.With(ScaledMatMul, product, operands...), a.DType)}
	}
	greatest := b.Reduce(ReduceMax, rightScales, 0, 1)
	dx := b.With(ScaledMatMul, product, left, right, rightScales, greatest)
	return []Val{b.timesRows(dx, b.Mul(b.Spread(leftScales, dx), b.Spread(greatest, dx)), a.DType)}
}

// decomposeScaledMatMul multiplies in bfloat16, which holds every code.
func decomposeScaledMatMul(b *Builder, a *Attrs, in []Val) []Val {
	left, right := in[0], in[1]
	relative := func(codes Val) Val {
		return b.timesRows(codes, b.Div(in[2], b.Spread(in[3], in[2])), codes.Type().DType)
	}
	switch {
	case a.Has(TransposeLeft):
		left = b.Transpose(b.Cast(relative(left), BFloat16))
	case !a.Has(TransposeRight):
		right = relative(right)
	}
	sum := b.MatMul(b.Cast(left, BFloat16), b.Cast(right, BFloat16), a.Has(TransposeRight), a.DType)
	if a.Has(TransposeLeft) {
		sum = b.timesRows(sum, in[3], a.DType)
	}
	if len(in) > 4 {
		sum = b.Add(sum, in[4])
	}
	return []Val{sum}
}
