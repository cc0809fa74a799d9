package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/x86"
)

// prefetch asks for the memory some bytes past a cursor's current column.
type prefetch struct {
	cursor, bytes int
	code          x86.Op
}

const (
	fewestPrefetchedPoints = 1 << 16
	prefetchDistance       = 2048
)

// prefetches lists what a pass fetches early. A lone pass runs ahead of itself. Of several, the busiest later one
// fetches the next row, so that memory is not idle while it computes on a row that is already in the cache.
func (g *generator) prefetches(pass int) (list []prefetch) {
	if g.kernel.NumRows()*g.kernel.Cols < fewestPrefetchedPoints || pass != g.busiestPass() {
		return nil
	}
	code := x86.PREFETCHT0
	if 4*g.kernel.Cols > 2*prefetchDistance {
		code = x86.PREFETCHT1 // a long row would push the current one out of the first cache
	}
	for _, op := range g.ops {
		if op.kind != opStore && (op.kind != opLoad || op.count > 0) ||
			slices.ContainsFunc(list, func(p prefetch) bool { return p.cursor == op.cursor }) {
			continue
		}
		c := &g.cursors[op.cursor]
		switch nextRows := g.rowsAhead(c); {
		case c.Col != 1 || g.kernel.NumRows() > 1 && !factOf(c.Strides).ByRow:
		case pass == 0 && (g.kernel.Cols*c.size >= 2*prefetchDistance || nextRows == 0):
			list = append(list, prefetch{op.cursor, prefetchDistance, x86.PREFETCHT0})
		case nextRows != 0 && abs(nextRows) < 1<<30 && (op.kind == opLoad || g.kernel.Cols <= shortRow):
			list = append(list, prefetch{op.cursor, nextRows, code})
		}
	}
	return list
}

// rowsAhead is the offset of a row that the kernel reaches about prefetchDistance bytes later, or of the next row.
func (g *generator) rowsAhead(c *cursor) int {
	passed := g.kernel.Cols * c.size // by one step of a dimension
	for d, size := range slices.Backward(g.kernel.Rows) {
		if steps := ceilDiv(prefetchDistance, passed); d == 0 || 4*steps <= size {
			return steps * c.Rows[d] * c.size
		}
		passed *= size
	}
	return 0
}

func (g *generator) busiestPass() (busiest int) {
	for i := 1; i < len(g.passes); i++ {
		if n := len(g.passes[i].body); n > 0 && (busiest == 0 || n > len(g.passes[busiest].body)) {
			busiest = i
		}
	}
	return busiest
}

func (g *generator) emitPrefetches(list []prefetch, cols int) {
	for _, p := range list {
		size := g.cursors[p.cursor].size
		at := x86.At(g.cursorReg(p.cursor), p.bytes).Indexed(colReg, size)
		for line := 0; line < cols*size; line += 64 {
			g.Emit(p.code, at.Plus(line))
		}
	}
}
