// Package fused runs loop kernels on the CPU: as machine code generated for the kernel, or by an interpreter in Go.
package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Tile is a rectangle of a kernel's grid: its first row and column, and its size. Rows are numbered flat.
type Tile struct{ Row, Rows, Col, Cols int }

// TileAlign divides the column at which a tile starts, and the one at which it ends unless that is the kernel's last.
const TileAlign = 16

// backend computes a tile. The arguments of column stores point at the group's row of totals, which it adds to.
type backend interface {
	run(args []device.Ptr, t Tile, scratch uintptr)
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
	wholeRows    bool    // a row cannot be cut
	transposes   bool    // some argument is denser down the rows than along them
	pointTime    float64 // a rough figure in nanoseconds, for sizing tasks
	small        bool
}

// Compile prepares a kernel, which must not change afterwards. Generated code lives in the arena. A kernel that the
// generator does not cover, such as one with int64 values, is interpreted whatever the ISA.
func Compile(source *loop.Kernel, isa x86.ISA, arena *x86.Arena) (*Kernel, error) {
	if err := source.Verify(); err != nil {
		return nil, err
	}
	if source.Cols == 1 {
		source = withoutColumnStrides(source)
	}
	k := &Kernel{source: source, rows: source.NumRows(), native: isa != x86.Portable && canGenerate(source)}
	cost := 0
	for _, in := range source.Instrs {
		cost += instrCost(in)
		k.wholeRows = k.wholeRows || in.Kind == loop.Reduce
	}
	for _, store := range source.Stores {
		k.wholeRows = k.wholeRows || store.Kind == loop.Row
		if store.Kind == loop.Column {
			k.columnStores = append(k.columnStores, store)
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
	if k.native {
		var err error
		if k.backend, err = generate(source, isa, arena); err != nil {
			return nil, err
		}
		k.pointTime = float64(cost+1) / 80
	} else {
		k.backend = newInterpreter(source)
		k.pointTime = float64(cost+1) / 4
	}
	k.scratch = k.scratchBytes() + 8*loop.MaxArgs
	k.small = k.time(k.rows, source.Cols) < 2*shortestTask
	return k, nil
}

// withoutColumnStrides makes every value in a kernel of one column a value of its row.
func withoutColumnStrides(source *loop.Kernel) *loop.Kernel {
	k := *source
	k.Args, k.Instrs = slices.Clone(k.Args), slices.Clone(k.Instrs)
	for i := range k.Args {
		k.Args[i].Col = 0
	}
	for i := range k.Instrs {
		k.Instrs[i].Strides.Col = 0
	}
	return &k
}

// Native reports whether the kernel runs as generated code.
func (k *Kernel) Native() bool { return k.native }

// ScratchBytes is the memory that RunTile needs.
func (k *Kernel) ScratchBytes() int { return k.scratch }

// RunTile computes part of a kernel that has no reduction and stores only elements. The arguments are those of the
// whole kernel, the tile's columns respect TileAlign, and the scratch is aligned to 64 bytes.
func (k *Kernel) RunTile(args []device.Ptr, t Tile, scratch uintptr) {
	end := t.Col + t.Cols
	if k.wholeRows || k.columnStores != nil || len(args) != len(k.source.Args) ||
		min(t.Row, t.Col, t.Rows-1, t.Cols-1) < 0 || t.Row+t.Rows > k.rows || end > k.source.Cols ||
		t.Col%TileAlign != 0 || end%TileAlign != 0 && end != k.source.Cols {
		panic("fused: the kernel cannot run on this tile")
	}
	k.run(args, t, scratch)
}

// Durations in nanoseconds.
const (
	shortestTask = 2_000  // worth handing to another core
	longestTask  = 40_000 // keeps the cores level, and lets the collector in between calls
)

const (
	tasksPerWorker = 4
	narrowestTask  = 128 // columns
	// A transposing kernel works in strips, so that each cache line is used up while it is still near.
	stripCols, stripRows = 32, 64
)

func (k *Kernel) time(rows, cols int) float64 {
	const rowOverhead = 16 // in columns
	return k.pointTime * float64(rows) * float64(cols+rowOverhead)
}

// Launcher spreads kernels over a team without allocating. Its zero value is ready, and it serves one run at a time.
type Launcher struct {
	kernel             *Kernel
	team               *pool.Team
	args               []device.Ptr
	taskRows, taskCols int
	across             int // tasks that share the same rows
	body               func(worker, task int)
}

// Run computes the whole kernel. The result does not depend on the size of the team.
func (l *Launcher) Run(k *Kernel, team *pool.Team, args []device.Ptr) {
	cols := k.source.Cols
	if k.small {
		k.runGroups(args, Tile{0, k.rows, 0, cols}, team.Scratch(0, k.scratch))
		return
	}
	total := k.time(k.rows, cols)
	tasks := 1 + int(total/min(max(total/float64(tasksPerWorker*team.Size()), shortestTask), longestTask))
	tasks = roundUp(tasks-1, team.Size())
	unit := max(k.source.Group, 1)
	if k.transposes && k.columnStores == nil && !k.wholeRows {
		unit = stripRows
	}
	l.taskRows, l.taskCols = roundUp(ceilDiv(k.rows, tasks), unit), cols
	down := ceilDiv(k.rows, l.taskRows)
	if !k.wholeRows && 2*down <= tasks {
		l.taskCols = roundUp(ceilDiv(cols, tasks/down), narrowestTask)
	}
	l.kernel, l.team, l.args, l.across = k, team, args, ceilDiv(cols, l.taskCols)
	if l.body == nil {
		l.body = l.runTask
	}
	team.For(down*l.across, l.body)
}

func (l *Launcher) runTask(worker, task int) {
	k := l.kernel
	row, col := task/l.across*l.taskRows, task%l.across*l.taskCols
	t := Tile{row, min(l.taskRows, k.rows-row), col, min(l.taskCols, k.source.Cols-col)}
	k.runGroups(l.args, t, l.team.Scratch(worker, k.scratch))
}

// runGroups computes a tile that starts at the first row of a group.
func (k *Kernel) runGroups(args []device.Ptr, t Tile, scratch uintptr) {
	if k.columnStores == nil {
		k.runStrips(args, t, scratch)
		return
	}
	// The moved arguments follow the backend's own scratch, since a slice given to an interface would escape.
	source := k.source
	moved := view[device.Ptr](scratch+uintptr(k.scratch-8*loop.MaxArgs), len(args))
	copy(moved, args)
	for row := t.Row; row < t.Row+t.Rows; row += source.Group {
		for _, store := range k.columnStores {
			dtype := source.Args[store.Arg].DType
			moved[store.Arg] = args[store.Arg] + device.Ptr(row/source.Group*source.Cols*dtype.Size())
			fillIdentity(uintptr(moved[store.Arg])+uintptr(t.Col*dtype.Size()), t.Cols, store.Op, dtype)
		}
		k.runStrips(moved, Tile{row, min(source.Group, t.Row+t.Rows-row), t.Col, t.Cols}, scratch)
	}
}

func (k *Kernel) runStrips(args []device.Ptr, t Tile, scratch uintptr) {
	if k.small {
		k.run(args, t, scratch)
		return
	}
	rows, cols := 1+int(4*longestTask/k.time(1, t.Cols)), t.Cols
	if k.transposes && !k.wholeRows {
		rows, cols = stripRows, stripCols
	}
	for row := 0; row < t.Rows; row += rows {
		for col := 0; col < t.Cols; col += cols {
			k.run(args, Tile{t.Row + row, min(rows, t.Rows-row), t.Col + col, min(cols, t.Cols-col)}, scratch)
		}
	}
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
