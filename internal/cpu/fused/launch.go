package fused

import (
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/loop"
)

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
	area               tile
	taskRows, taskCols int
	across             int // tasks that share the same rows
	owners             int // among which a scatter's lots are dealt
	body, scatterBody  func(worker, task int)
}

// Run computes the kernel. If its rows vary, live is the size of their first dimension, from one up to the bound.
// The result does not depend on the size of the team.
func (l *Launcher) Run(k *Kernel, team *pool.Team, args []device.Ptr, live int) {
	area := tile{0, k.rows, 0, k.source.Cols}
	if k.stepRows > 0 {
		done := 0
		switch group := k.source.Group; {
		case k.long == nil:
		case group > 0:
			done = live / group * group
			l.runArea(k.long, team, args, tile{0, live / group, 0, group})
		default:
			done = live / colUnit * colUnit
			l.runArea(k.long, team, args, tile{0, k.long.rows, 0, done * k.stepCols})
		}
		area.Row, area.Rows = done*k.stepRows, (live-done)*k.stepRows
	}
	l.runArea(k, team, args, area)
}

// runArea computes a tile that starts at the first column, and at the first row of a group.
func (l *Launcher) runArea(k *Kernel, team *pool.Team, args []device.Ptr, area tile) {
	rows, cols := area.Rows, area.Cols
	if rows == 0 || cols == 0 {
		return
	}
	if k.scatters {
		l.kernel, l.team, l.args, l.area = k, team, args, area
		l.runScatter()
		return
	}
	total := k.time(rows, cols)
	if total < 2*shortestTask || team.Size() == 1 && total < longestTask {
		k.runGroups(args, area, team.Scratch(0, k.scratch))
		return
	}
	tasks := 1 + int(total/min(max(total/float64(tasksPerWorker*team.Size()), shortestTask), longestTask))
	tasks = roundUp(tasks-1, team.Size())
	unit := max(k.source.Group, 1)
	if k.transposes && k.columnStores == nil && !k.wholeRows {
		unit = stripRows
	}
	l.taskRows, l.taskCols = roundUp(ceilDiv(rows, tasks), unit), cols
	down := ceilDiv(rows, l.taskRows)
	if !k.wholeRows && 2*down <= tasks {
		l.taskCols = roundUp(ceilDiv(cols, tasks/down), narrowestTask)
	}
	l.kernel, l.team, l.args, l.area, l.across = k, team, args, area, ceilDiv(cols, l.taskCols)
	if l.body == nil {
		l.body = l.runTask
	}
	team.For(down*l.across, l.body)
}

func (l *Launcher) runTask(worker, task int) {
	k := l.kernel
	row, col := task/l.across*l.taskRows, task%l.across*l.taskCols
	part := tile{l.area.Row + row, min(l.taskRows, l.area.Rows-row), col, min(l.taskCols, l.area.Cols-col)}
	k.runGroups(l.args, part, l.team.Scratch(worker, k.scratch))
}

// runGroups computes a tile that starts at the first row of a group.
func (k *Kernel) runGroups(args []device.Ptr, t tile, scratch uintptr) {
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
		group := tile{row, min(source.Group, t.Row+t.Rows-row), t.Col, t.Cols}
		if k.longSums == nil {
			k.runStrips(moved, group, scratch)
			continue
		}
		for end := t.Col + t.Cols; group.Col < end; group.Col += group.Cols {
			group.Cols = min(k.stretchCols(), end-group.Col)
			k.runStretches(moved, group, scratch)
		}
	}
}

// stretchRows is the most rows that are added up in float32.
const stretchRows = 64

// stretchCols is the most columns that runStretches takes.
func (k *Kernel) stretchCols() int {
	if k.wholeRows {
		return k.source.Cols
	}
	return min(k.source.Cols, 1<<14)
}

// runStretches computes a part of one group. After each stretch of rows, it moves the sums into totals in float64.
func (k *Kernel) runStretches(args []device.Ptr, t tile, scratch uintptr) {
	all := view[float64](scratch+uintptr(k.scratchBytes()), len(k.longSums)*t.Cols)
	clear(all)
	for row, end := t.Row, t.Row+t.Rows; row < end; row += stretchRows {
		k.runStrips(args, tile{row, min(stretchRows, end-row), t.Col, t.Cols}, scratch)
		for i, arg := range k.longSums {
			sums, totals := view[float32](uintptr(args[arg])+uintptr(4*t.Col), t.Cols), all[i*t.Cols:][:t.Cols]
			if row+stretchRows >= end {
				for col, sum := range sums {
					sums[col] = float32(totals[col] + float64(sum))
				}
				continue
			}
			for col, sum := range sums {
				totals[col] += float64(sum)
			}
			clear(sums)
		}
	}
}

func (k *Kernel) runStrips(args []device.Ptr, t tile, scratch uintptr) {
	if k.small {
		k.run(args, t, scratch)
		return
	}
	rows, cols := 1+int(4*longestTask/k.time(1, t.Cols)), t.Cols
	if k.transposes && !k.wholeRows {
		rows, cols = stripRows, stripCols*(stripRows/min(t.Rows, stripRows))
	}
	for row := 0; row < t.Rows; row += rows {
		for col := 0; col < t.Cols; col += cols {
			k.run(args, tile{t.Row + row, min(rows, t.Rows-row), t.Col + col, min(cols, t.Cols-col)}, scratch)
		}
	}
}
