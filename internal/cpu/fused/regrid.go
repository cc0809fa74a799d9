package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/loop"
)

const (
	// Loading lane by lane along another dimension beats vectors that are nearly empty.
	mostTurnedCols = 4
	// Rows this short are better joined end to end, where they lie so.
	mostJoinedCols = 63
	// colUnit is the number of columns at which a tile may end.
	colUnit = 16
)

// regrid returns a kernel that stores the same values, on a grid that suits vectors. Rows that vary stay the first dimension.
func regrid(k *loop.Kernel) *loop.Kernel {
	if scatters(k) {
		return headsFirst(k)
	}
	if k.Cols == 1 {
		// Every value is then a value of its row, as a row store needs.
		k = withStrides(k, func(s *loop.Strides) { s.Col = 0 })
	}
	if k.Cols > mostTurnedCols || !isPointwise(k) {
		return k
	}
	for d, size := range slices.Backward(k.Rows) {
		if size >= colUnit && (d > 0 || !k.RowsVary) {
			return turned(k, d)
		}
	}
	return k
}

// lengthwise returns a fixed kernel whose columns run along the short rows of a varying one, and how many columns each
// step of the varying dimension makes. It covers a multiple of colUnit steps. It is nil if the rows are better as they are.
func lengthwise(k *loop.Kernel) (_ *loop.Kernel, colsPerStep int) {
	if scatters(k) || k.Rows[0] < colUnit || k.Cols > mostJoinedCols || !isPointwise(k) {
		return nil, 0
	}
	joins, colsPerStep := len(k.Rows) == 1, k.Cols
	long := withStrides(k, func(s *loop.Strides) { joins, s.Rows = joins && s.Rows[0] == s.Col*k.Cols, nil })
	switch {
	case joins:
		long.Rows = nil
	case k.Cols <= mostTurnedCols:
		long, colsPerStep = turned(k, 0), 1
	default:
		return nil, 0
	}
	long.Cols, long.RowsVary = k.Rows[0]/colUnit*colUnit*colsPerStep, false
	return long, colsPerStep
}

// byGroups returns a fixed kernel with a row for each whole group of a varying vector, which it reduces along that row.
// It is nil for any other kernel.
func byGroups(vector *loop.Kernel) *loop.Kernel {
	if len(vector.Rows) != 1 || vector.Cols != 1 || vector.Group < colUnit || vector.Group > vector.Rows[0] || needsWholeRows(vector) {
		return nil
	}
	k := withStrides(vector, func(s *loop.Strides) { s.Rows[0], s.Col = s.Rows[0]*vector.Group, s.Rows[0] })
	k.Rows[0], k.Cols, k.Group, k.RowsVary, k.Stores = k.Rows[0]/k.Group, k.Group, 0, false, slices.Clone(k.Stores)
	for i, store := range k.Stores {
		if store.Kind == loop.Column {
			total := loop.Instr{Kind: loop.Reduce, Op: store.Op, DType: k.Instrs[store.Value].DType, In: []int{store.Value}}
			k.Stores[i] = loop.Store{Kind: loop.Row, Arg: store.Arg, Value: len(k.Instrs)}
			k.Instrs, k.Args[store.Arg].Rows[0] = append(k.Instrs, total), 1
		}
	}
	return k
}

func needsWholeRows(k *loop.Kernel) bool {
	return slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Reduce }) ||
		slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return s.Kind == loop.Row })
}

func isPointwise(k *loop.Kernel) bool { return k.Group == 0 && !needsWholeRows(k) }

// turned swaps the columns with a dimension of the rows.
func turned(source *loop.Kernel, d int) *loop.Kernel {
	k := withStrides(source, func(s *loop.Strides) { s.Rows[d], s.Col = s.Col, s.Rows[d] })
	k.Rows[d], k.Cols = k.Cols, k.Rows[d]
	return k
}

// withStrides copies a kernel, and changes the strides of each argument and index.
func withStrides(source *loop.Kernel, change func(*loop.Strides)) *loop.Kernel {
	k := *source
	k.Rows, k.Args, k.Instrs = slices.Clone(k.Rows), slices.Clone(k.Args), slices.Clone(k.Instrs)
	apply := func(s *loop.Strides) {
		s.Rows = slices.Clone(s.Rows)
		change(s)
	}
	for i := range k.Args {
		apply(&k.Args[i].Strides)
	}
	for i := range k.Instrs {
		if k.Instrs[i].Kind == loop.Index {
			apply(&k.Instrs[i].Strides)
		}
	}
	return &k
}
