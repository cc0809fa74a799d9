package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

// chooseDots sets up a product of few rows or few columns, whose operands are dense in depth.
func (p *product) chooseDots(b *builder, rows, cols int) tileSpec {
	tile := tileSpec{rows: rows, cols: cols, a: p.a, b: p.b, dotDepth: p.K, dotsDown: p.M > rows}
	tile.a.tile, tile.b.tile = rows*p.a.side, cols*p.b.side
	p.sliceDepth, p.maxRows, p.maxCols = p.K, anyRows, alignUp(ceilDiv(b.l2Bytes, p.K), cols)
	return tile
}

// chooseBlocks decides what to pack, and the sizes of blocks.
func (p *product) chooseBlocks(b *builder) tileSpec {
	size := p.In.Size()
	streams := p.b.side == size && p.M <= tallTileRows
	tile := tileSpec{rows: tileRows, cols: b.tileCols(), a: p.a, b: p.b}
	if b.isa >= x86.AVX512 {
		// The tall shape is also cheaper to pack.
		tall, wide := p.stepTime(tallTileRows, tallTileCols), p.stepTime(tile.rows, tile.cols)
		if tall < wide || p.a.step != size && tall <= wide+wide/64 {
			tile.rows, tile.cols = tallTileRows, tallTileCols
		}
	}
	tile.cols = min(tile.cols, alignUp(p.N, b.isa.Lanes()))
	tile.paired = p.In == ir.BFloat16 && b.dotPairs != nil && !streams
	tile.a.tile, tile.b.tile = tile.rows*p.a.side, tile.cols*p.b.side
	perWord := 1
	if tile.paired {
		perWord = 2
	}
	p.sliceDepth = p.evenDepth(blockWords*perWord, 32)
	p.maxRows = anyRows
	p.maxCols = max(b.l2Bytes*2/5/(ceilDiv(p.sliceDepth, perWord)*wordBytes)/tile.cols, 1) * tile.cols
	p.maxCols = min(p.maxCols, 2048)
	// A transposed A is packed again for each block of columns, which a small cache makes narrow.
	if b.isa == x86.AVX2 && p.a.step != size && p.M > wideBandRows && p.N > p.maxCols && p.M*p.K*size > nearBytes {
		p.isWide, p.maxCols, p.bandRows = true, wideCols, wideBandRows
		p.sliceDepth = p.evenDepth(wideDepth, 32)
	}

	isPanel := p.b.step == tile.cols*wordBytes && p.N == tile.cols
	switch {
	case streams && p.K*p.b.step > smallBytes:
		p.sliceDepth, p.maxCols = min(p.K, streamDepth), 4096
	case streams, p.In == ir.Float32 && p.b.side == size && (p.K*p.b.step <= smallBytes || isPanel):
	default:
		p.packB = b.panels(p.b, tile.paired, tile.cols, p.N, p.sliceDepth, p.K)
		tile.b, tile.padded = p.packB.packed(), true
	}

	switch {
	case p.a.step == size && (p.In == ir.Float32 || tile.paired):
		tile.a.step = wordBytes
	case p.a.step == size:
		row := oddLines(p.sliceDepth * wordBytes)
		p.packA, p.widensRows = b.rowCopier(layout{p.In, p.a.side}, false, p.K, row), true
		tile.a = operand{dtype: ir.Float32, side: row, step: wordBytes, tile: tile.rows * row}
	case p.In == ir.BFloat16 || p.K*p.a.step > smallBytes:
		p.packA = b.panels(p.a, tile.paired, tile.rows, p.M, p.sliceDepth, p.K)
		tile.a = p.packA.packed()
	}
	if b.isa != x86.Portable {
		p.chooseFetches(&tile)
	}
	return tile
}

// evenDepth is the depth of the fewest nearly equal slices that are no deeper than most, as a multiple of unit.
func (p *product) evenDepth(most, unit int) int {
	return min(p.K, alignUp(ceilDiv(p.K, ceilDiv(p.K, most)), unit))
}

// stepTime estimates the time of one step of depth over all of C, with AVX-512 tiles of this shape. The smaller tiles
// along the edges wait for their loads.
func (p *product) stepTime(rows, cols int) int {
	const multiplyTime, loadTime = 4, 7
	tile := func(rows, cols int) int {
		vectors := ceilDiv(cols, x86.AVX512.Lanes())
		if rows == 0 || vectors == 0 {
			return 0
		}
		return max(rows*vectors*multiplyTime, (rows+vectors)*loadTime)
	}
	across := func(rows int) int { return p.N/cols*tile(rows, cols) + tile(rows, p.N%cols) }
	return p.M/rows*across(rows) + across(p.M%rows)
}

func (p *product) chooseFetches(tile *tileSpec) {
	size, depthUnit := p.In.Size(), 8
	if tile.unit != nil {
		depthUnit = squareDepth
	}
	switch {
	case p.M*p.K*size <= nearBytes || p.M <= tile.rows:
	case p.a.step == size:
		p.aLines = newLineList(p.bandRows, p.sliceDepth*size, p.a.side)
	default:
		p.chunkDepth = alignUp(ceilDiv(p.sliceDepth, p.bandRows/tile.rows), depthUnit)
		p.aLines = newLineList(p.sliceDepth, min(p.bandRows, p.M)*size, p.a.step)
	}
	switch {
	case p.N*p.K*size <= nearBytes || p.packB == nil:
	case p.packB.transposed:
		p.bLines = newLineList(tile.cols, p.sliceDepth*size, p.b.side)
	default:
		p.bLines = newLineList(p.sliceDepth, tile.cols*size, p.b.step)
	}
	tile.fetches = p.aLines.offsets != nil || p.bLines.offsets != nil
	if p.M*p.N*p.Out.Size() > nearBytes {
		tile.coldDepth = p.sliceDepth
	}
}
