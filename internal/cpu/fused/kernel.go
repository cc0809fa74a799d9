// Package fused runs loop kernels on the CPU: as machine code generated for the kernel, or by an interpreter in Go.
package fused

import (
	"errors"
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// tile is a rectangle of a kernel's grid: its first row and column, and its size. Rows are numbered flat.
// Its columns start at a multiple of 16, and end at one or with the row.
type tile struct{ Row, Rows, Col, Cols int }

// backend computes a tile. The arguments of column stores point at the group's row of totals, which it adds to.
type backend interface {
	run(args []device.Ptr, t tile, scratch uintptr)
	scratchBytes() int
}

// Kernel is a compiled loop kernel. Runs may overlap.
type Kernel struct {
	backend
	source       *loop.Kernel
	native       bool
	rows         int
	scratch      int
	columnStores []loop.Store
	longSums     []int   // the arguments of those that add floats over more than stretchRows
	wholeRows    bool    // a row cannot be cut
	transposes   bool    // some argument is denser down the rows than along them
	pointTime    float64 // a rough figure in nanoseconds, for sizing tasks
	small        bool
	scatters     bool
	// If the rows vary, stepRows is the number of flat rows in a step of the first dimension. If they are short too,
	// long may take all but the last few steps, as stepCols columns each, or else the whole groups, as a row each.
	stepRows, stepCols int
	long               *Kernel
}

// Compile prepares a kernel, which must not change afterwards. Generated code lives in the arena. The kernel is
// interpreted if the target is nil.
func Compile(source *loop.Kernel, target *vec.Target, arena *jit.Arena) (*Kernel, error) {
	if err := source.Verify(); err != nil {
		return nil, err
	}
	source = regrid(source)
	k := &Kernel{source: source, rows: source.NumRows(), native: target != nil, scatters: scatters(source)}
	if k.scatters && !scattersRows(source) {
		return nil, errors.New("the CPU's loops scatter only dense rows, with a stored index for each")
	}
	k.wholeRows = needsWholeRows(source)
	cost := 0
	for _, in := range source.Instrs {
		cost += instrCost(in)
	}
	for _, store := range source.Stores {
		if store.Kind == loop.Column {
			k.columnStores = append(k.columnStores, store)
			if store.Op == ir.Add && source.Args[store.Arg].DType == ir.Float32 && min(source.Group, k.rows) > stretchRows {
				k.longSums = append(k.longSums, store.Arg)
			}
		}
	}
	for _, arg := range source.Args {
		if abs(arg.Col) > 1 {
			cost += 16
			k.transposes = k.transposes || slices.ContainsFunc(arg.Rows, func(n int) bool { return abs(n) == 1 })
		} else if arg.Col != 0 {
			cost += arg.DType.Size()
		}
	}
	var err error
	if k.native {
		k.backend, err = generate(source, target, arena)
		k.pointTime = float64(cost+1) / 80
	} else {
		k.backend, err = newInterpreter(source)
		k.pointTime = float64(cost+1) / 4
	}
	if err != nil {
		return nil, err
	}
	k.scratch = k.scratchBytes() + 8*len(k.longSums)*k.stretchCols() + 8*loop.MaxArgs
	k.small = k.time(k.rows, source.Cols) < 2*shortestTask && !k.scatters // which needs its lots
	if source.RowsVary && len(source.Rows) > 0 {
		err = k.prepareVarying(target, arena)
	}
	return k, err
}

func (k *Kernel) prepareVarying(target *vec.Target, arena *jit.Arena) (err error) {
	k.stepRows = k.rows / k.source.Rows[0]
	source, stepCols := lengthwise(k.source)
	if source == nil {
		source = byGroups(k.source)
	}
	if source != nil {
		k.stepCols = stepCols
		k.long, err = Compile(source, target, arena)
	}
	return err
}

// Native reports whether the kernel runs as generated code.
func (k *Kernel) Native() bool { return k.native }

// ScratchBytes is the memory that RunAlone needs.
func (k *Kernel) ScratchBytes() int { return k.scratch }

// RunAlone computes a whole kernel that does not scatter, on the calling thread. The scratch is aligned to 64 bytes.
func (k *Kernel) RunAlone(args []device.Ptr, scratch uintptr) {
	k.runGroups(args, tile{0, k.rows, 0, k.source.Cols}, scratch)
}

// instrCost is roughly the number of vector operations in an instruction.
func instrCost(in loop.Instr) int {
	switch {
	case in.Kind == loop.Const:
		return 0
	case in.Kind == loop.Gather || in.Kind == loop.Round:
		return 5
	case in.Kind != loop.Compute:
		return 1
	}
	switch in.Op {
	case ir.Div, ir.Sqrt, ir.Hash:
		return 8
	case ir.Exp, ir.Tanh, ir.Log:
		return 18
	case ir.Sin, ir.Cos, ir.Erf:
		return 32
	case ir.Pow:
		return 160
	default:
		return 1
	}
}

// locate finds the coordinates of a flat row number.
func locate(coordinates, sizes []int, row int) {
	for d := len(sizes) - 1; d >= 0; d-- {
		if row < sizes[d] {
			coordinates[d], row = row, 0
		} else {
			coordinates[d], row = row%sizes[d], row/sizes[d]
		}
	}
}

func dot(coordinates, strides []int) int {
	sum := 0
	for d, stride := range strides {
		sum += coordinates[d] * stride
	}
	return sum
}

func abs(n int) int           { return max(n, -n) }
func ceilDiv(n, unit int) int { return (n + unit - 1) / unit }
func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }
