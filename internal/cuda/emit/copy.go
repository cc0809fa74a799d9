package emit

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Copy returns a launch that takes a source and a destination of floats, and copies the points of a kernel's grid.
// Of the two arguments it uses the strides and the alignment.
func Copy(dtype ir.DType, grid loop.Kernel, from, to loop.Arg, arch Arch) Launch {
	return Convert(dtype, dtype, grid, from, to, arch)
}

// Convert is Copy from one type of floats to another.
func Convert(source, destination ir.DType, grid loop.Kernel, from, to loop.Arg, arch Arch) Launch {
	from.DType, to.DType, to.Written = source, destination, true
	grid.Args = []loop.Arg{from, to}
	grid.Instrs = []loop.Instr{{Kind: loop.Load, DType: ir.Float32}}
	grid.Stores = []loop.Store{{Kind: loop.Element, Arg: 1}}
	return Loop(&grid, arch)[0]
}
