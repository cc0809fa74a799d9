package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
)

// prefetch asks for the memory some bytes past a cursor's current column.
type prefetch struct {
	cursor, bytes int
	far           bool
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
	far := 4*g.kernel.Cols > 2*prefetchDistance // a long row would push the current one out of the first cache
	for _, op := range g.Ops {
		if op.Op != vec.Store && (op.Op != vec.Load || op.Count > 0) ||
			slices.ContainsFunc(list, func(p prefetch) bool { return p.cursor == op.Cursor }) {
			continue
		}
		c := &g.Cursors[op.Cursor]
		switch nextRows := g.rowsAhead(c); {
		case c.Col != 1 || g.kernel.NumRows() > 1 && !c.ByRow():
		case pass == 0 && (g.kernel.Cols*c.Size >= 2*prefetchDistance || nextRows == 0):
			list = append(list, prefetch{op.Cursor, prefetchDistance, false})
		case nextRows != 0 && abs(nextRows) < 1<<30 && (op.Op == vec.Load || g.kernel.Cols <= shortRow):
			list = append(list, prefetch{op.Cursor, nextRows, far})
		}
	}
	return list
}

// rowsAhead is the offset of a row that the kernel reaches about prefetchDistance bytes later, or of the next row.
func (g *generator) rowsAhead(c *vec.Cursor) int {
	passed := g.kernel.Cols * c.Size // by one step of a dimension
	for d, size := range slices.Backward(g.kernel.Rows) {
		if steps := ceilDiv(prefetchDistance, passed); d == 0 || 4*steps <= size {
			return steps * c.Rows[d] * c.Size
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

// linesAhead has a request for each cache line that a list's cursors pass in this many columns, or none for part of a vector.
func (g *generator) linesAhead(list []prefetch, cols int) (lines []prefetch) {
	const lineBytes = 64
	if cols < g.Lanes {
		return nil
	}
	for _, p := range list {
		for line := 0; line < cols*g.Cursors[p.cursor].Size; line += lineBytes {
			lines = append(lines, prefetch{p.cursor, p.bytes + line, p.far})
		}
	}
	return lines
}
