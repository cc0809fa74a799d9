package ir

import "errors"

// The grouped products work on rows that lie group after group. Their third operand has the groups' sizes, as int32, and is
// read on the device. None is negative. The groups end with the rows at the latest, and may leave some over.
//
// GroupedMatMul: each group of [R, K] times its own matrix of [G, K, N], or the transpose of its own of [G, N, K]. A row in no
// group gives zeros.
//
// GroupedOuter: for each group, the transpose of its rows of [R, M] times its rows of [R, N], as [G, M, N].
//
// The compiler may give either a fourth operand, which is added to the result.
func init() {
	table[GroupedMatMul] = Def{
		Name: "grouped_matmul", Class: Composite, Attrs: AttrDType, Flags: TransposeRight, CoupledMayVary: true,
		Dims: func(a *Attrs, in, _ []*Type) DimRule {
			const rows, groups, depth, columns = 0, 1, 2, 3
			matrices := []int{groups, depth, columns}
			if a.Has(TransposeRight) {
				matrices = []int{groups, columns, depth}
			}
			operands, ofDepth := [][]int{{rows, depth}, matrices, {groups}, {rows, columns}}, Summed
			if len(in) > 3 {
				ofDepth = Coupled
			}
			return labelled([]Cut{Coupled, Coupled, ofDepth, Parallel}, operands[:len(in)], [][]int{{rows, columns}})
		},
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			x, w := in[0], in[1]
			if x.rank != 2 || w.rank != 3 {
				return nil, errors.New("it needs rows, and a matrix for each group")
			}
			k, n := w.dims[1], w.dims[2]
			if a.Has(TransposeRight) {
				k, n = n, k
			}
			return result(a.DType, x.With(1, n), checkGrouped(a, in, x.With(1, n)), require(x.dims[1] == k, "the inner dimensions differ"),
				require(w.dims[0] == in[2].Elements(), "each group needs one size and one matrix"))
		},
		Uses: []Use{Operand(1) | Operand(2), Operand(0) | Operand(2)},
		Grad: func(g *Backward) {
			dy, sizes := g.Cast(g.Grads[0], g.Types[0].DType), g.In[2]
			g.give(0, func() Val { return g.GroupedMatMul(dy, g.In[1], sizes, !g.Attrs.Has(TransposeRight), g.Want[0]) })
			g.give(1, func() Val {
				if g.Attrs.Has(TransposeRight) {
					return g.With(GroupedOuter, Attrs{DType: g.Want[1]}, dy, g.In[0], sizes)
				}
				return g.With(GroupedOuter, Attrs{DType: g.Want[1]}, g.In[0], dy, sizes)
			})
		},
		Decompose: decomposeGroupedMatMul,
		Samples: samples(
			sample(Attrs{DType: Float32}, floats(37, 19), floats(5, 19, 33), ints(12, 5)),
			sample(Attrs{DType: Float32, Flags: TransposeRight}, floats(9, 17), floats(12, 5, 17), ints(4, 12)),
			sample(Attrs{DType: Float32}, floats(1, 1), floats(1, 1, 3), ints(3, 1).in(1, 3)),
			sample(Attrs{DType: BFloat16, Flags: TransposeRight}, floats(30, 16).as(BFloat16), floats(3, 7, 16).as(BFloat16), ints(20, 3))),
	}
	table[GroupedOuter] = Def{
		Name: "grouped_outer", Class: Composite, Attrs: AttrDType, CoupledMayVary: true,
		Dims: func(_ *Attrs, in, _ []*Type) DimRule {
			const rows, groups, left, right = 0, 1, 2, 3
			sums := []int{groups, left, right}
			operands := [][]int{{rows, left}, {rows, right}, {groups}, sums}
			return labelled([]Cut{Coupled, Coupled, Parallel, Parallel}, operands[:len(in)], [][]int{sums})
		},
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			x, y := in[0], in[1]
			if x.rank != 2 || y.rank != 2 || x.dims[0] != y.dims[0] {
				return nil, errors.New("it needs two matrices with the same rows")
			}
			shape := Dims(in[2].Elements(), x.dims[1], y.dims[1])
			return result(a.DType, shape, checkGrouped(a, in, shape))
		},
		Uses: []Use{Operand(1) | Operand(2), Operand(0) | Operand(2)},
		Grad: func(g *Backward) {
			dSums, sizes := g.Cast(g.Grads[0], g.Types[0].DType), g.In[2]
			g.give(0, func() Val { return g.GroupedMatMul(g.In[1], dSums, sizes, true, g.Want[0]) })
			g.give(1, func() Val { return g.GroupedMatMul(g.In[0], dSums, sizes, false, g.Want[1]) })
		},
		Decompose: decomposeGroupedOuter,
		Samples: samples(
			sample(Attrs{DType: Float32}, floats(37, 19), floats(37, 33), ints(12, 5)),
			sample(Attrs{DType: Float32}, floats(9, 5), floats(9, 17), ints(3, 12)),
			sample(Attrs{DType: Float32}, floats(30, 16).as(BFloat16), floats(30, 7).as(BFloat16), ints(20, 3))),
	}
}

func checkGrouped(a *Attrs, in []*Type, result Shape) error {
	x, sizes := in[0], in[2]
	_, err := results(nil, checkDType(x, floatTypes),
		require(x.DType == in[1].DType && (a.DType == x.DType || a.DType == Float32), "the dtypes differ"),
		require(len(in) == 3 || *in[3] == Type{a.DType, result}, "the addend must have the result's type"),
		require(sizes.DType == Int32 && sizes.rank == 1, "the sizes must be a vector of int32"),
		require(max(x.dims[0], sizes.Elements()) <= 1<<29, "there are more than 2^29 rows or groups"))
	return err
}

// onlyRowsVary reports whether no other size of a grouped product varies.
func onlyRowsVary(in []*Type) bool {
	return in[0].VaryingAxis() == 0 && !in[2].Varies() && (in[1].rank == 2 || !in[1].Varies())
}

// GroupedMatMul is each group of x's rows times its matrix of w, or the transpose of that.
func (b *Builder) GroupedMatMul(x, w, sizes Val, transposeW bool, dtype DType) Val {
	return b.With(GroupedMatMul, Attrs{DType: dtype, Flags: TransposeRight.If(transposeW)}, x, w, sizes)
}

// TakeRows is the slices of x along its first axis that a vector of indices names.
func (b *Builder) TakeRows(x, indices Val) Val {
	shape := x.Type().With(0, indices.Type().Dim(0))
	return b.Do(Gather, x, b.SpreadLeading(indices, shape.VaryingAs(0, &indices.Type().Shape)))
}

// eachGroup calls f with a function that says which elements of some rows are the group's. Every back end has kernels for the grouped
// products, so their decompositions only define them, and multiply all rows for each group.
func eachGroup(b *Builder, sizes Val, f func(group int, isOwn func(rows Val) Val)) {
	wide := b.Cast(sizes, Int64)
	ends := b.Do(CumSum, wide)
	starts := b.Sub(ends, wide)
	for group := range sizes.Type().Dim(0) {
		f(group, func(rows Val) Val {
			numbers := b.Cast(b.Indices(rows.Type().Shape, 0), Int64)
			edge := func(edges Val) Val { return b.Spread(b.Reshape(b.Slice(edges, 0, group, group+1), Shape{}), numbers) }
			return b.Do(And, b.Do(LessEqual, edge(starts), numbers), b.Do(Less, numbers, edge(ends)))
		})
	}
}

// withAddend ends a grouped product whose float32 sums are given.
func withAddend(b *Builder, a *Attrs, in []Val, sums Val) []Val {
	if len(in) > 3 {
		sums = b.Add(b.Float(in[3]), sums)
	}
	return []Val{b.Cast(sums, a.DType)}
}

func decomposeGroupedMatMul(b *Builder, a *Attrs, in []Val) []Val {
	var y Val
	eachGroup(b, in[2], func(group int, isOwn func(Val) Val) {
		matrix := b.Reshape(b.Slice(in[1], 0, group, group+1), in[1].Type().Axes(1, 3))
		product := b.MatMul(in[0], matrix, a.Has(TransposeRight), Float32)
		if group == 0 {
			y = b.Like(product, 0)
		}
		y = b.Do(Select, isOwn(product), product, y)
	})
	return withAddend(b, a, in, y)
}

func decomposeGroupedOuter(b *Builder, a *Attrs, in []Val) []Val {
	var sums []Val
	eachGroup(b, in[2], func(_ int, isOwn func(Val) Val) {
		x, y := b.Mask(isOwn(in[0]), in[0]), b.Mask(isOwn(in[1]), in[1])
		sums = append(sums, b.Reshape(b.MatMul(b.Transpose(x), y, false, Float32), Dims(1, x.Type().Dim(1), y.Type().Dim(1))))
	})
	return withAddend(b, a, in, b.Do(Concat, sums...))
}
