package ir

// FP8Grouped is FP8MatMul for experts: one of three grouped products, on floats, with the groups' sizes as its third operand. With
// TransposeRight it takes x [R, K] and the weights [G, N, K], with no flag the gradient [R, N] and the weights, and with TransposeLeft
// the gradient, x and any addend. The greatest of the terms' scales is that of each group, so no expert's rounding depends on another.
//
// ScaledGrouped is the same product on dense codes, and applies all the scales itself, since only it knows a row's group. After the
// sizes it takes:
//
//	TransposeRight  the rows' scales [R, 1], and the weights' [G, N, 1]
//	no flag         the rows' scales, the greatest of each matrix [G, 1, 1], and the weights' scales
//	TransposeLeft   the terms' scales [R, 1], the greatest of each group [G, 1, 1], and any addend
func init() {
	table[FP8Grouped] = Def{
		Name: "fp8_grouped", Class: Composite, Attrs: AttrDType, Flags: TransposeLeft | TransposeRight | Invariant, CoupledMayVary: true,
		Dims:  func(a *Attrs, in, out []*Type) DimRule { return plainGrouped(a).Dims(a, in, out) },
		Infer: func(a *Attrs, in []*Type) ([]Type, error) { return plainGrouped(a).Infer(a, in) },
		Uses:  []Use{Operand(1) | Operand(2), Operand(0) | Operand(2)}, Grad: fp8GroupedGrad, Decompose: decomposeFP8Grouped,
	}
	table[ScaledGrouped] = Def{
		Name: "scaled_grouped", Class: Composite, Attrs: AttrDType, Flags: TransposeLeft | TransposeRight, CoupledMayVary: true,
		NoGrad: "only a product's parts have it", Dims: scaledGroupedDims, Infer: inferScaledGrouped, Decompose: decomposeScaledGrouped,
	}
}

// plainGrouped is the op that a grouped product in FP8 would be without its roundings.
func plainGrouped(a *Attrs) *Def {
	if a.Has(TransposeLeft) {
		return &table[GroupedOuter]
	}
	return &table[GroupedMatMul]
}

func scaledGroupedDims(a *Attrs, in, _ []*Type) DimRule {
	const rows, groups, outputs, inputs = 0, 1, 2, 3
	x, y, weights := []int{rows, inputs}, []int{rows, outputs}, []int{groups, outputs, inputs}
	operands, result := [][]int{y, weights, {groups}, {rows}, {groups}, {groups, outputs}}, x
	switch {
	case a.Has(TransposeRight):
		operands[0], operands[4], result = x, operands[5], y
	case a.Has(TransposeLeft):
		operands[1], operands[5], result = x, weights, weights
	}
	return labelled([]Cut{Coupled, Coupled, Coupled, Coupled}, operands[:len(in)], [][]int{result})
}

func inferScaledGrouped(a *Attrs, in []*Type) ([]Type, error) {
	if err := require(len(in) >= 5 && IsFP8(in[0].DType) && in[1].DType == Float8E4M3 && Trains(a.DType), "it multiplies FP8 with its scales"); err != nil {
		return nil, err
	}
	out, err := plainGrouped(a).Infer(a, []*Type{{a.DType, in[0].Shape}, {a.DType, in[1].Shape}, in[2]})
	if err != nil {
		return nil, err
	}
	greatest, ofWeights := Type{Float32, Dims(in[2].Elements(), 1, 1)}, Type{Float32, in[1].With(-1, 1)}
	fits := len(in) == 6 && *in[4] == greatest && *in[5] == ofWeights
	switch {
	case a.Has(TransposeRight):
		fits = len(in) == 5 && *in[4] == ofWeights
	case a.Has(TransposeLeft):
		fits = *in[4] == greatest && (len(in) == 5 || *in[5] == out[0])
	}
	return results(out, require(fits && *in[3] == Type{Float32, in[0].With(1, 1)}, "the scales or the addend have the wrong type"))
}

// fp8GroupedGrad leaves to plain products what fp8MatMulGrad does.
func fp8GroupedGrad(g *Backward) {
	if !g.Attrs.Has(TransposeRight) {
		plainGrouped(g.Attrs).Grad(g)
		return
	}
	dy, sizes, invariant := g.Cast(g.Grads[0], g.Types[0].DType), g.In[2], g.Attrs.Flags&Invariant
	g.give(0, func() Val { return g.With(FP8Grouped, Attrs{DType: g.Want[0], Flags: invariant}, dy, g.In[1], sizes) })
	g.give(1, func() Val {
		if invariant != 0 {
			return g.With(GroupedOuter, Attrs{DType: g.Want[1]}, dy, g.In[0], sizes)
		}
		return g.With(FP8Grouped, Attrs{DType: g.Want[1], Flags: TransposeLeft}, dy, g.In[0], sizes)
	})
}

// membership says of each row of a matrix whether it is in each group, as [R, G].
func membership(b *Builder, rows, sizes Val) Val {
	shape := rows.Type().With(1, sizes.Type().Elements())
	numbers, ends := b.Indices(shape, 0), b.Do(CumSum, sizes)
	return b.Do(And, b.Do(LessEqual, acrossGroups(b, b.Sub(ends, sizes), numbers), numbers), b.Do(Less, numbers, acrossGroups(b, ends, numbers)))
}

// acrossGroups gives each row of a matrix [R, G] the same number for each group.
func acrossGroups(b *Builder, x, like Val) Val {
	return b.Spread(b.Reshape(x, Dims(1, x.Type().Elements())), like)
}

func decomposeFP8Grouped(b *Builder, a *Attrs, in []Val) []Val {
	product, leftType := fp8Product(a)
	left, leftScales := b.ToFP8(in[0], leftType)
	right, rightScales := b.ToFP8(in[1], Float8E4M3)
	operands := []Val{left, right, in[2]}
	switch {
	case a.Has(TransposeRight):
		operands = append(operands, leftScales, rightScales)
	case a.Has(TransposeLeft):
		terms, isOwn := termScales(b, leftScales, rightScales), membership(b, left, in[2])
		greatest := b.Reduce(ReduceMax, b.Mask(isOwn, b.Spread(terms, isOwn)), 0, 1)
		operands = append(append(operands, terms, b.Reshape(greatest, Dims(greatest.Type().Dim(1), 1, 1))), in[3:]...)
	default:
		operands = append(operands, leftScales, b.Reduce(ReduceMax, rightScales, 1, 2), rightScales)
	}
	return []Val{b.Cast(b.With(ScaledGrouped, product, operands...), a.DType)}
}

// decomposeScaledGrouped multiplies in bfloat16, which holds every code times its scale.
func decomposeScaledGrouped(b *Builder, a *Attrs, in []Val) []Val {
	left, right, sizes := in[0], in[1], in[2]
	if a.Has(TransposeLeft) {
		isOwn := membership(b, left, sizes)
		greatest := b.ReduceLast(ReduceMax, b.Mask(isOwn, acrossGroups(b, in[4], isOwn)))
		left = b.timesRows(left, b.Div(in[3], greatest), left.Type().DType)
		sums := b.With(GroupedOuter, Attrs{DType: Float32}, b.Cast(left, BFloat16), b.Cast(right, BFloat16), sizes)
		sums = b.timesRows(sums, in[4], a.DType)
		if len(in) > 5 {
			sums = b.Add(sums, in[5])
		}
		return []Val{sums}
	}
	if !a.Has(TransposeRight) {
		right = b.timesRows(right, b.Div(in[5], b.Spread(in[4], in[5])), Float8E4M3)
	}
	return []Val{b.GroupedMatMul(b.timesRows(left, in[3], BFloat16), b.timesRows(right, in[4], BFloat16), sizes, a.Has(TransposeRight), a.DType)}
}
