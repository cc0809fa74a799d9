package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// block is a worker's progress through a region of C. It goes slice by slice of the depth, strip by strip of the columns within a
// slice, and band by band within a strip. Memory is fetched one step before it is needed, so that only the first step waits for it.
type block struct {
	*product
	region
	rows, cols, depth int
	firstK            int // another worker has done the depth before it
	wideB             bool
	aAt, bAt, cAt     uintptr
	// In scratch memory.
	packedA, packedB, sumsAt, staging uintptr
	// The bands of A are packed during a slice's first strip, into a ring of slots. One is filled while another is multiplied,
	// and if there are more strips, all the bands stay for those.
	slots int
}

// band is some rows of a block, in one strip and one slice.
type band struct{ row, rows, col, cols, k, depth, slot int }

// newBlock lays a block out in a worker's scratch memory.
func (j *productJob) newBlock(worker int, r region) block {
	b := block{product: j.product, region: r, rows: r.rowEnd - r.row, cols: r.colEnd - r.col, depth: j.live.depth, slots: 2, wideB: j.wideB}
	b.aAt = at(j.aBase, r.batch*j.A.Batch*j.In.Size()+r.row*j.a.Side)
	b.bAt = at(j.bBase, r.batch*j.B.Batch*j.In.Size()+r.col*j.b.Side)
	b.cAt = at(j.cBase, r.batch*j.C.Batch*j.Out.Size()+j.c.Offset(r.row, r.col))
	if b.cols > b.stripCols {
		b.slots = ceilDiv(b.rows, b.bandRows) + 1
	}
	var s space
	s.take(b.slots * b.slotBytes)
	staging := s.take(j.stagingBytes)
	sums, packedB := s.take(b.rows*j.sums.Row), int(s)
	if j.packB != nil {
		s.take(j.packB.bytes(min(b.cols, b.stripCols)))
	}
	b.packedA = j.team.Scratch(worker, int(s))
	b.packedB, b.sumsAt, b.staging = at(b.packedA, packedB), at(b.packedA, sums), at(b.packedA, staging)
	return b
}

func (b *block) run(j *productJob) {
	now := b.sized(band{k: b.firstK})
	b.packBand(&now)
	for now.depth > 0 {
		if j.relays {
			j.give(b, &now)
		}
		next := b.after(now)
		if j.relays && next.depth == 0 {
			j.relay.givers.Add(-1)
		}
		b.runBand(&now, &next)
		now = next
	}
}

// after returns the band that follows one. Past the last slice it has no depth.
func (b *block) after(next band) band {
	next.row, next.slot = next.row+next.rows, next.slot+1
	switch {
	case next.row < b.rows:
	case next.col+next.cols < b.cols:
		next.row, next.col, next.slot = 0, next.col+next.cols, next.slot+1 // past the free slot
	default:
		next.row, next.col, next.k = 0, 0, next.k+next.depth
	}
	if next.slot >= b.slots {
		next.slot -= b.slots
	}
	return b.sized(next)
}

// sized gives a band its sizes. The last has about half the usual rows or more, since a short one would have no time to fetch what follows it.
func (b *block) sized(n band) band {
	n.rows, n.cols, n.depth = b.rows-n.row, min(b.stripCols, b.cols-n.col), min(b.sliceDepth, b.depth-n.k)
	if n.rows > b.bandRows {
		n.rows = min(b.bandRows, alignUp(n.rows-b.bandRows/2, b.first.Rows))
	}
	return n
}

// mustPack reports whether a band's rows are packed before it is multiplied.
func (b *block) mustPack(n *band) bool { return b.packsA() && n.col == 0 && n.depth > 0 }

// runBand multiplies one band, and packs the next.
func (b *block) runBand(now, next *band) {
	if b.crossing != nil && b.mustPack(now) {
		b.dealRows(now)
	}
	switch {
	case now.row == 0 && b.bLines.offsets != nil:
		b.runByPanels(now, next)
		return
	case now.row == 0 && b.packB != nil:
		b.packPanels(b.packedB, b.sourceB(now.k, now.col), now.cols, now.depth)
	}
	height := b.first.Rows
	if b.aLines.offsets == nil || !b.mustPack(next) {
		b.multiply(now, 0, now.rows, 0, now.cols, b.fetchAhead(now, next, height))
		b.packBand(next)
		return
	}
	if b.crossing != nil {
		b.runAcross(now, next)
		return
	}
	if b.canCopy(now, next) {
		b.runCopying(now, next)
		return
	}
	// Each two rows of tiles fetch a chunk of the next band. If that starts a slice, the last are left for its first panel.
	height *= 2
	chunks := ceilDiv(now.rows, height)
	if next.row == 0 && chunks > 1 && b.bLines.offsets != nil {
		chunks--
	}
	for i := range chunks {
		chunk := b.chunk(*next, i, chunks)
		b.multiply(now, i*height, min(height, now.rows-i*height), 0, now.cols, b.fetchSource(&chunk))
		b.packChunk(next, &chunk)
	}
	if done := chunks * height; done < now.rows {
		b.multiply(now, done, now.rows-done, 0, now.cols, b.fetchPanel(next, 0))
	}
}

// canCopy reports whether two bands have the shape that the product's Copy was made for.
func (b *block) canCopy(now, next *band) bool {
	return b.copy != nil && now.rows == bandRows && next.rows == bandRows && next.row > 0 && now.cols > b.first.Cols &&
		now.depth%copyDepth == 0 && (now.depth == b.sliceDepth || !b.widensRows)
}

// runCopying multiplies a full band. Its other panels fetch the next band, and then its first packs that.
func (b *block) runCopying(now, next *band) {
	width := b.first.Cols
	b.multiply(now, 0, now.rows, width, now.cols-width, b.fetchSource(next))
	var f routine.Frame
	t := b.aim(&f, now, 0, 0)
	f.Down, f.Across, f.From, f.To = bandRows/tileRows, 1, b.sourceA(next), b.slot(next)
	t.copying.call(&f)
}

// runByPanels multiplies the first band of a strip, and packs each panel of B just before its first use. Meanwhile its upper rows
// fetch the next panel, and its lower ones a chunk of the next band, if that is to be packed.
func (b *block) runByPanels(now, next *band) {
	width, upper := b.first.Cols, now.rows
	if b.aLines.offsets != nil && b.mustPack(next) {
		upper = min(alignUp(now.rows*2/3, b.first.Rows), now.rows)
	}
	for i, panels := 0, ceilDiv(now.cols, width); i < panels; i++ {
		col := i * width
		cols := min(width, now.cols-col)
		b.packPanels(b.panel(col), b.sourceB(now.k, now.col+col), cols, now.depth)
		if i+1 < panels {
			b.multiply(now, 0, upper, col, cols, b.fetchPanel(now, col+width))
		} else {
			b.multiply(now, 0, upper, col, cols, b.fetchAhead(now, next, now.rows))
		}
		if upper < now.rows {
			chunk := b.chunk(*next, i, panels)
			b.multiply(now, upper, now.rows-upper, col, cols, b.fetchSource(&chunk))
			b.packChunk(next, &chunk)
		}
	}
	if upper == now.rows {
		b.packBand(next)
	}
}

// fetchAhead chooses what a band fetches if it has nothing to pack. At the end of a strip that is the next one's first panel,
// and otherwise the rows of A as tiles read them, from this far below its own first.
func (b *block) fetchAhead(now, next *band, lead int) routine.Fetch {
	switch {
	case next.row == 0 && next.depth > 0 && b.bLines.offsets != nil:
		return b.fetchPanel(next, 0)
	case !b.packsA():
		return b.aLines.from(at(b.sourceA(now), lead*b.a.Side), min(now.rows, b.rows-now.row-lead))
	case now.col > 0:
		return b.keptLines.from(at(b.slot(now), quotient(lead, b.first.Rows)*b.first.A.Tile), now.rows)
	default:
		return routine.Fetch{}
	}
}

func (b *block) fetchPanel(strip *band, col int) routine.Fetch {
	source := b.sourceB(strip.k, strip.col+col)
	if b.packB.Transposed {
		return b.bLines.from(source, min(b.first.Cols, strip.cols-col))
	}
	return b.bLines.from(source, strip.depth)
}

func (b *block) fetchSource(part *band) routine.Fetch {
	if b.chunkUnit > 0 {
		return b.aLines.from(b.sourceA(part), part.depth)
	}
	return b.aLines.from(b.sourceA(part), part.rows)
}

func (b *block) sourceA(part *band) uintptr { return at(b.aAt, part.row*b.a.Side+part.k*b.a.Step) }
func (b *block) sourceB(k, col int) uintptr { return at(b.bAt, k*b.b.Step+col*b.b.Side) }
func (b *block) slot(whole *band) uintptr   { return at(b.packedA, whole.slot*b.slotBytes) }

// panel returns where a column of a strip is packed. A block of one band that packs each panel as it goes needs only one.
func (b *block) panel(col int) uintptr {
	if col == 0 || b.rows <= b.bandRows && b.bLines.offsets != nil {
		return b.packedB
	}
	return at(b.packedB, quotient(col, b.first.Cols)*b.packB.Panel)
}

// chunk returns one of several parts of a band, cut along whichever way its source is not dense. It may be empty.
func (b *block) chunk(part band, i, parts int) band {
	if b.chunkUnit > 0 {
		from, to := share(part.depth, b.chunkUnit, i, parts)
		part.k, part.depth = part.k+from, to-from
	} else {
		from, to := share(part.rows, b.first.Rows, i, parts)
		part.row, part.rows = part.row+from, to-from
	}
	return part
}

func (b *block) packPanels(dst, src uintptr, cols, depth int) {
	if b.crossing != nil {
		b.packCrossedPanels(dst, src, cols, depth)
	} else {
		b.packB.pack(dst, src, cols, depth)
	}
}

func (b *block) packBand(whole *band) { b.packChunk(whole, whole) }

func (b *block) packChunk(whole, part *band) {
	switch {
	case !b.mustPack(part) || part.rows <= 0:
	case b.crossing != nil:
		b.packCrossedRows(whole, part)
	case b.widensRows:
		b.packA.pack(at(b.slot(whole), (part.row-whole.row)*b.packA.Step), b.sourceA(part), part.depth, part.rows)
	default:
		offset := quotient(part.row-whole.row, b.packA.Width)*b.packA.Panel + b.packA.Words(part.k-whole.k)*b.packA.Step
		b.packA.pack(at(b.slot(whole), offset), b.sourceA(part), part.rows, part.depth)
	}
}

// multiply computes some of a band's rows and columns, counted from its first.
func (b *block) multiply(now *band, row, rows, col, cols int, lines routine.Fetch) {
	f := routine.Frame{Fetch: lines}
	if b.crossing != nil {
		b.multiplyCrossed(now, row, rows, col, cols, &f)
		return
	}
	b.aim(&f, now, row, col).multiply(rows, cols, &f)
}

// aim points a frame at a row and a column of a band, and returns the tiles for its slice.
func (b *block) aim(f *routine.Frame, now *band, row, col int) *tiler {
	t, isLast := b.next, now.k+now.depth == b.depth
	switch {
	case now.k == 0 && isLast:
		t = b.only
	case now.k == 0:
		t = b.first
	case isLast:
		t = b.last
	}
	f.A, f.B, f.Depth = b.slot(now), b.sourceB(now.k, now.col+col), now.depth
	f.C = at(b.cAt, b.c.Offset(now.row+row, now.col+col))
	if b.packA == nil {
		f.A = b.sourceA(now)
	}
	if b.packB != nil {
		f.B = b.panel(col)
	}
	f.A, f.Addend, f.Staging = at(f.A, quotient(row, t.Rows)*t.A.Tile), f.C, b.staging
	if b.sums.DType != ir.Invalid {
		sums := at(b.sumsAt, b.sums.Offset(now.row+row, now.col+col))
		if now.k > 0 {
			f.Addend = sums
		}
		if !isLast {
			f.C = sums
		}
	}
	return t
}
