package dense

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	crossRows, crossCols = routine.CrossRows, routine.CrossCols
	// leastCrossed is the size of each side of a product that repays balancing its operands.
	leastCrossed = 128
	// crossBandRows is a multiple of a tile's height, and of turnedRows. A byte can name each row.
	crossBandRows = 32 * crossRows
	// crossDepth keeps a panel of B, and two tiles' rows, in the first-level cache.
	crossDepth = 288
	// crossStripCols is the width of a block. Its panels are read in order, and so need not stay in the second-level cache.
	crossStripCols = 1024
	// turnedRows is how many rows of a transposed A are packed at a time.
	turnedRows = 16
)

// crossing is what a product of crossed tiles has beside its packers; see routine.CrossRows.
//
// The tiles of a band take first its even rows and then the others, so a row's results do not depend on its neighbours.
// A slot holds the tiles' rows, the number of tiles, and their lists. A transposed A first becomes rows in the staging memory.
type crossing struct {
	uncrossed                     uncrossed
	balanceRows, balancePanels    *callable
	tileBytes, turnedRow, listsAt int
}

// suitsCrossing leaves out batches, whose columns are often other examples' keys. It also leaves out a dense A that is far deeper
// than the result is wide: that sums over classes, whose gradients are too uneven, and its rows may not be judged by samples.
func suitsCrossing(k *plan.MatMul) bool {
	if k.Batch > 1 || min(k.M, k.N, k.K) < leastCrossed {
		return false
	}
	if k.A.Col == 1 {
		return k.K <= 32*k.N
	}
	return k.Varies != plan.Rows
}

func (p *product) chooseCrossed(b *builder) routine.Tile {
	p.bandRows, p.sliceDepth = crossBandRows, p.evenDepth(crossDepth, 32)
	p.packB = b.panels(p.b, false, crossCols, exactly(p.N), p.sliceDepth, p.depthExtent())
	// The routines that pack are called for one panel at a time, and so never use the stride that they were written for.
	p.packB.Panel = oddLines(routine.PanelHeadBytes + p.sliceDepth*p.packB.Step)
	p.stripCols = crossStripCols

	c := &crossing{tileBytes: (1 + ceilDiv(p.sliceDepth, routine.CrossHalf)) * routine.HalfBytes}
	c.listsAt = (p.bandRows/crossRows + 1) * c.tileBytes
	source := routine.Layout{DType: p.In, Row: p.a.Side}
	if p.a.Step != p.In.Size() {
		const width = routine.CrossHalf
		c.turnedRow = oddLines(alignUp(p.sliceDepth, width) * wordBytes)
		p.stagingBytes = (p.bandRows + 2*turnedRows) * c.turnedRow
		p.packA = b.packer(routine.Pack{
			Source: routine.Operand{DType: p.In, Side: p.a.Step, Step: p.a.Side},
			Width:  width, Step: c.turnedRow, Panel: width * wordBytes, Transposed: true,
		}, p.depthExtent(), exactly(routine.PackDepth))
		source = routine.Layout{DType: ir.Float32, Row: c.turnedRow}
	}
	c.balanceRows = b.add(&routine.Balance{Source: source, TileBytes: c.tileBytes})
	c.balancePanels = b.add(&routine.Balance{})
	p.crossing, c.uncrossed.machine = c, b.machine
	p.slotBytes = alignUp(c.listsAt+8+(p.bandRows/crossRows+1)*routine.RowListBytes, lineBytes)

	tile := routine.Tile{
		Rows: crossRows, Cols: crossCols, Crossed: true, Padded: true, B: p.packB.Packed(),
		A: routine.Operand{DType: ir.Float32, Tile: c.tileBytes},
	}
	p.maxRows, p.maxCols = anyRows, p.stripCols
	if b.code != nil {
		p.chooseFetches(&tile)
	}
	return tile
}

// packCrossedPanels packs and balances some columns of B.
func (b *block) packCrossedPanels(dst, src uintptr, cols, depth int) {
	for ; cols > 0; cols -= crossCols {
		b.packB.pack(at(dst, routine.PanelHeadBytes), src, min(cols, crossCols), depth)
		b.crossing.balancePanels.call(&routine.Frame{C: dst, Depth: depth, Leeway: b.leeways().columns})
		head := &view[routine.PanelHead](dst, 1)[0]
		least := head.Large[0]
		for _, large := range head.Large[1:] {
			least = min(least, large)
		}
		head.Plain = 1
		if routine.Even(least, depth) {
			head.Plain = 0
		}
		dst, src = at(dst, b.packB.Panel), at(src, crossCols*b.b.Side)
	}
}

// head is the offset of a row's head in its slot.
func (c *crossing) head(row int) int {
	return row/crossRows*c.tileBytes + row%crossRows*routine.RowHeadBytes
}

// turned is where a row of a band lies between its transposing and its balancing.
func (b *block) turned(row int) uintptr { return at(b.staging, (turnedRows+row)*b.crossing.turnedRow) }

// packCrossedRows packs a part of a band. Rows that must be transposed are balanced later, when they are whole.
func (b *block) packCrossedRows(whole, part *band) {
	if b.packA == nil {
		b.balanceRows(at(b.slot(whole), b.crossing.head(part.row-whole.row)), b.sourceA(part), b.a.Side, part.rows, part.depth)
		return
	}
	// The packer takes whole groups of rows. If the matrix ends before the last of those, they all start earlier.
	rows := alignUp(part.rows, turnedRows)
	back := max(b.row+part.row+rows-b.M, 0)
	if back > b.row+part.row {
		b.turnRows(whole, part, 0, turnedRows)
		rows, back = rows-turnedRows, back-turnedRows
	}
	b.turnRows(whole, part, -back, rows)
}

func (b *block) turnRows(whole, part *band, first, rows int) {
	dst := at(b.turned(first), (part.k-whole.k)*wordBytes)
	b.packA.pack(dst, at(b.sourceA(part), first*b.a.Side), part.depth, rows)
}

func (b *block) balanceRows(dst, src uintptr, stride, rows, depth int) {
	f := routine.Frame{A: src, C: dst, Depth: depth, Down: crossRows, Across: rows / crossRows, Leeway: b.leeways().rows}
	if f.Across > 0 {
		b.crossing.balanceRows.call(&f)
	}
	if done := f.Across * crossRows; done < rows {
		f.A, f.C, f.Down, f.Across = at(src, done*stride), at(dst, b.crossing.head(done)), rows-done, 1
		b.crossing.balanceRows.call(&f)
	}
}

// leeways say how uneven the operands may be. The worst error grows with the product of the two, so only one can be wide.
// Normal numbers, as in weights, do with a narrow one, and products of those, as in a gated layer, need the wide one.
type leeways struct{ rows, columns float32 }

func (b *block) leeways() leeways {
	if b.wideB {
		return leeways{6, 32}
	}
	return leeways{24, 8}
}

func (b *block) rowLists(whole *band) (count *int, lists []routine.RowList) {
	start := at(b.slot(whole), b.crossing.listsAt)
	return &view[int](start, 1)[0], view[routine.RowList](at(start, 8), b.bandRows/crossRows+1)
}

var inOrder = func() (names [crossBandRows + crossRows]uint8) {
	for i := range names {
		names[i] = uint8(i)
	}
	return names
}()

// dealRows deals the rows of a band that has been packed to its tiles.
func (b *block) dealRows(whole *band) {
	c, first := b.crossing, b.slot(whole)
	if b.packA != nil {
		b.balanceRows(first, b.turned(0), c.turnedRow, whole.rows, whole.depth)
	}
	names, even := inOrder, 0 // of the row in each place
	for heads := first; even+crossRows <= whole.rows; heads, even = at(heads, c.tileBytes), even+crossRows {
		h := (*[crossRows]routine.RowHead)(unsafe.Pointer(heads))
		if !routine.Even(min(h[0].Large, h[1].Large, h[2].Large, h[3].Large, h[4].Large), whole.depth) {
			break
		}
	}
	for end := whole.rows; even < end; {
		switch {
		case c.isEven(first, even, whole.depth):
			even++
		case c.isEven(first, end-1, whole.depth):
			c.swap(first, names[:], even, end-1)
		default:
			end--
		}
	}
	// The others start a tile of their own.
	plain := alignUp(even, crossRows)
	for place := even; place < min(plain, whole.rows); place++ {
		c.swap(first, names[:], place, max(plain, whole.rows)+place-even)
	}
	end := plain + whole.rows - even
	for place := even; place < plain; place++ {
		names[place] = names[even-1]
	}
	for place := end; place%crossRows != 0; place++ {
		names[place] = names[end-1]
	}
	count, lists := b.rowLists(whole)
	*count = ceilDiv(end, crossRows)
	for tile := range *count {
		lists[tile].Rows = [crossRows]uint8(names[tile*crossRows:])
		lists[tile].Plain = tile*crossRows >= plain
	}
}

func (c *crossing) isEven(slot uintptr, place, depth int) bool {
	return routine.Even((*routine.RowHead)(unsafe.Pointer(at(slot, c.head(place)))).Large, depth)
}

// swap exchanges the rows in two places, and their names.
func (c *crossing) swap(slot uintptr, names []uint8, i, j int) {
	type piece = [routine.RowHeadBytes]byte
	x, y := at(slot, c.head(i)), at(slot, c.head(j))
	for offset := 0; offset < c.tileBytes; offset += routine.HalfBytes {
		p, q := (*piece)(unsafe.Pointer(at(x, offset))), (*piece)(unsafe.Pointer(at(y, offset)))
		*p, *q = *q, *p
	}
	names[i], names[j] = names[j], names[i]
}

// multiplyCrossed is multiply, but its rows count places in the band's lists. The last take all that are left.
func (b *block) multiplyCrossed(now *band, row, rows, col, cols int, f *routine.Frame) {
	t := b.aim(f, now, 0, col)
	count, _ := b.rowLists(now)
	first, end := row/crossRows, (row+rows)/crossRows
	if row+rows == now.rows {
		end = *count
	}
	f.A, f.From, f.Down = at(b.slot(now), first*t.A.Tile), at(b.slot(now), b.crossing.listsAt+8+first*routine.RowListBytes), end-first
	t.band(t.routines[crossRows], cols/crossCols, cols, f)
}

// runAcross multiplies a band a few panels at a time, each of which fetches a chunk of the next band.
func (b *block) runAcross(now, next *band) {
	chunks := min(ceilDiv(now.cols, crossCols), 4)
	parts := chunks
	if next.row == 0 && chunks > 1 && b.bLines.offsets != nil {
		chunks--
	}
	for i := range parts {
		col, end := share(now.cols, crossCols, i, parts)
		if i == chunks {
			b.multiply(now, 0, now.rows, col, end-col, b.fetchPanel(next, 0))
			break
		}
		chunk := b.chunk(*next, i, chunks)
		b.multiply(now, 0, now.rows, col, end-col, b.fetchSource(&chunk))
		b.packChunk(next, &chunk)
	}
}
