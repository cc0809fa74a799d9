package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/loop"
)

// regrid returns a kernel that stores the same values, on a grid that suits vectors.
func regrid(k *loop.Kernel) *loop.Kernel {
	// Loading lane by lane along another dimension beats vectors that are nearly empty.
	const mostCols, fewestRows = 4, 16
	if k.Cols == 1 {
		// Every value is then a value of its row, as a row store needs.
		k = withStrides(k, func(s *loop.Strides) { s.Col = 0 })
	}
	if k.Cols > mostCols || slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Reduce }) ||
		slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return s.Kind != loop.Element }) {
		return k
	}
	for d, size := range slices.Backward(k.Rows) {
		if size < fewestRows {
			continue
		}
		k = withStrides(k, func(s *loop.Strides) { s.Rows[d], s.Col = s.Col, s.Rows[d] })
		k.Rows[d], k.Cols = k.Cols, size
		break
	}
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
