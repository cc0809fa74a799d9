package fused

import (
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/loop"
)

func scatters(k *loop.Kernel) bool { return len(k.Stores) == 1 && k.Stores[0].Kind == loop.Scatter }

// scattersRows reports whether a kernel that scatters moves dense rows, and loads one index for each.
func scattersRows(k *loop.Kernel) bool {
	store := k.Stores[0]
	index := k.Instrs[store.Index]
	return index.Kind == loop.Load && k.Args[index.Arg].Col == 0 && k.Args[store.Arg].Col == 1 && store.Step > 0
}

// narrowestStrip is the fewest neighbouring elements of an array's row that a thread takes.
const narrowestStrip = 32

// headsFirst serves a scatter whose last dimension of rows lies along the array's, as heads do. It gives runs of those a first dimension.
func headsFirst(source *loop.Kernel) *loop.Kernel {
	last := len(source.Rows) - 1
	array := source.Args[source.Stores[0].Arg]
	if last < 1 || source.RowsVary || array.Rows[0] != 0 || array.Rows[last] != source.Cols || source.Cols >= 2*narrowestStrip {
		return source
	}
	heads := source.Rows[last]
	run := min(ceilDiv(narrowestStrip, source.Cols), heads)
	for heads%run != 0 {
		run++
	}
	k := withStrides(source, func(s *loop.Strides) { s.Rows = append([]int{run * s.Rows[last]}, s.Rows...) })
	k.Rows = append(append([]int{heads / run}, k.Rows[:last]...), run)
	return k
}

// runScatter shares out the first dimension, if that moves along the array, and then strips of the columns. If threads are still
// left, it deals out the lots, unless skipping a row takes as long as adding it.
func (l *Launcher) runScatter() {
	const shortestOwned = 16
	k := l.kernel
	tasks := max(min(l.team.Size(), int(k.time(l.area.Rows, l.area.Cols)/(4*shortestTask))), 1)
	l.taskRows = l.area.Rows
	if strides := k.source.Args[k.source.Stores[0].Arg].Rows; len(strides) > 0 && strides[0] != 0 {
		l.taskRows = roundUp(ceilDiv(l.area.Rows, tasks), k.rows/k.source.Rows[0])
	}
	down := ceilDiv(l.area.Rows, l.taskRows)
	tasks /= down
	l.across = max(min(tasks, l.area.Cols/narrowestStrip), 1)
	for tasks%l.across != 0 {
		l.across--
	}
	l.taskCols, l.owners = roundUp(ceilDiv(l.area.Cols, l.across), colUnit), tasks/l.across
	l.across = ceilDiv(l.area.Cols, l.taskCols)
	if l.area.Cols < shortestOwned {
		l.owners = 1
	}
	if l.scatterBody == nil {
		l.scatterBody = l.scatterTask
	}
	l.team.For(down*l.owners*l.across, l.scatterBody)
}

func (l *Launcher) scatterTask(worker, task int) {
	k, row, owner, col := l.kernel, task/l.across/l.owners*l.taskRows, task/l.across%l.owners, task%l.across*l.taskCols
	scratch := l.team.Scratch(worker, k.scratch)
	words := view[int](scratch, vec.HeaderWords)
	words[vec.WordFirstLot], words[vec.WordEndLot] = vec.Lots*owner/l.owners, vec.Lots*(owner+1)/l.owners
	k.runStrips(l.args, tile{l.area.Row + row, min(l.taskRows, l.area.Rows-row), col, min(l.taskCols, l.area.Cols-col)}, scratch)
}

// emitScatter writes a pass that adds to the row of an array, if that is the thread's own.
func (g *generator) emitScatter(pass func()) {
	s := g.Scatter
	g.out.IfOwn(g.home(s.Lot), func() {
		g.out.MoveCursor(s.Cursor, g.home(s.Index), s.Step)
		pass()
		g.out.MoveCursor(s.Cursor, g.home(s.Index), -s.Step)
	})
}

// scatter adds a block to the row of an array, if that is the thread's own.
func (at *visit) scatter(store loop.Store) {
	index, words := *place[int32](at.address(store.Index)), view[int](at.scratch, vec.HeaderWords)
	if lot := vec.LotOf(store, index); lot < words[vec.WordFirstLot] || lot >= words[vec.WordEndLot] {
		return
	}
	row := view[float32](at.element(store.Arg)+uintptr(4*int(index)*store.Step), at.n)
	for i, x := range view[float32](at.address(store.Value), at.n) {
		row[i] += x
	}
}
