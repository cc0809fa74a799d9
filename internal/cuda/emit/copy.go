package emit

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Copy returns a launch that takes a source and a destination of floats, and copies a grid of points.
// Of the two arguments it uses the strides and the alignment.
func Copy(dtype ir.DType, rows []int, cols int, from, to loop.Arg, arch Arch) Launch {
	from.DType, to.DType, to.Written = dtype, dtype, true
	return Loop(&loop.Kernel{
		Rows: rows, Cols: cols, Args: []loop.Arg{from, to},
		Instrs: []loop.Instr{{Kind: loop.Load, DType: ir.Float32}},
		Stores: []loop.Store{{Kind: loop.Element, Arg: 1}},
	}, arch)[0]
}
