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

// runScatter gives each thread a strip of the columns. Where those would be too narrow, it also deals out the lots.
func (l *Launcher) runScatter() {
	const narrowestStrip = 32
	tasks := max(min(l.team.Size(), int(l.kernel.time(l.area.Rows, l.area.Cols)/(4*shortestTask))), 1)
	l.across = max(min(tasks, l.area.Cols/narrowestStrip), 1)
	for tasks%l.across != 0 {
		l.across--
	}
	l.taskCols, l.owners = roundUp(ceilDiv(l.area.Cols, l.across), colUnit), tasks/l.across
	l.across = ceilDiv(l.area.Cols, l.taskCols)
	if l.scatterBody == nil {
		l.scatterBody = l.scatterTask
	}
	l.team.For(l.owners*l.across, l.scatterBody)
}

func (l *Launcher) scatterTask(worker, task int) {
	k, owner, col := l.kernel, task/l.across, task%l.across*l.taskCols
	scratch := l.team.Scratch(worker, k.scratch)
	words := view[int](scratch, vec.HeaderWords)
	words[vec.WordFirstLot], words[vec.WordEndLot] = vec.Lots*owner/l.owners, vec.Lots*(owner+1)/l.owners
	k.runStrips(l.args, tile{l.area.Row, l.area.Rows, col, min(l.taskCols, l.area.Cols-col)}, scratch)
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
