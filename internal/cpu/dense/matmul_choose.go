package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// chooseDots sets up a product of few rows or few columns, whose operands are dense in depth.
func (p *product) chooseDots(b *builder, rows, cols int) routine.Tile {
	tile := routine.Tile{Rows: rows, Cols: cols, A: p.a, B: p.b, DotDepth: p.K, DotsDown: p.M > rows}
	tile.A.Tile, tile.B.Tile = rows*p.a.Side, cols*p.b.Side
	p.sliceDepth, p.stripCols = p.K, alignUp(ceilDiv(b.l2Bytes, p.K), cols)
	p.limitBlocks(&tile)
	return tile
}

// chooseBlocks decides what to pack, and the sizes of blocks.
func (p *product) chooseBlocks(b *builder) routine.Tile {
	size := p.In.Size()
	streams := p.b.Side == size && p.M <= tallTileRows
	tile := routine.Tile{Rows: tileRows, Cols: b.TileCols, A: p.a, B: p.b}
	if b.TallTiles {
		// The tall shape is also cheaper to pack.
		tall, wide := p.stepTime(b.Lanes, tallTileRows, tallTileCols), p.stepTime(b.Lanes, tile.Rows, tile.Cols)
		if tall < wide || p.a.Step != size && tall <= wide+wide/64 {
			tile.Rows, tile.Cols = tallTileRows, tallTileCols
		}
	}
	tile.Cols = min(tile.Cols, alignUp(p.N, b.Lanes))
	tile.Paired = p.In == ir.BFloat16 && b.Pairs && !streams
	tile.A.Tile, tile.B.Tile = tile.Rows*p.a.Side, tile.Cols*p.b.Side
	perWord := 1
	if tile.Paired {
		perWord = 2
	}
	switch {
	case p.sliceDepth > 0:
		tile.InOrder = true
	case !b.TallTiles && p.a.Step != size && p.N > 128 && p.N <= 256:
		// Shallower slices pay if one strip of a small cache then holds all of B, so that a transposed A need not be kept.
		p.sliceDepth = p.evenDepth(blockWords/2*perWord, 32)
	default:
		p.sliceDepth = p.evenDepth(blockWords*perWord, 32)
	}
	p.stripCols = max(b.l2Bytes*2/5/(ceilDiv(p.sliceDepth, perWord)*wordBytes)/tile.Cols, 1) * tile.Cols
	p.stripCols = min(p.stripCols, blockCols/tile.Cols*tile.Cols)

	isPanel := p.b.Step == tile.Cols*wordBytes && p.N == tile.Cols
	switch {
	case streams && p.K*p.b.Step > smallBytes:
		p.sliceDepth, p.stripCols = min(p.K, streamDepth), 4096/tile.Cols*tile.Cols
	case streams, p.In == ir.Float32 && p.b.Side == size && (p.K*p.b.Step <= smallBytes || isPanel):
	default:
		p.packB = b.panels(p.b, tile.Paired, tile.Cols, exactly(p.N), p.sliceDepth, p.depthExtent())
		tile.B, tile.Padded = p.packB.Packed(), true
		if p.M <= bandRows && p.N*p.K*size <= nearBytes { // one band uses the panels, while they are in the first-level cache
			p.stripCols = min(p.stripCols, max(smallBytes/p.packB.Panel, 1)*tile.Cols)
		}
	}

	switch {
	case p.a.Step == size && (p.In == ir.Float32 || tile.Paired):
		tile.A.Step = wordBytes
	case p.a.Step == size:
		row := oddLines(p.sliceDepth * wordBytes)
		p.packA, p.widensRows = b.rowCopier(routine.Layout{DType: p.In, Row: p.a.Side}, false, p.depthExtent(), row), true
		tile.A = routine.Operand{DType: ir.Float32, Side: row, Step: wordBytes, Tile: tile.Rows * row}
	case p.In == ir.BFloat16 || p.K*p.a.Step > smallBytes:
		p.packA = b.panels(p.a, tile.Paired, tile.Rows, p.rowExtent(), p.sliceDepth, p.depthExtent())
		tile.A = p.packA.Packed()
	}
	p.limitBlocks(&tile)
	if b.code != nil {
		p.chooseFetches(&tile)
	}
	if b.TilesCopy && p.packA != nil && p.aLines.offsets != nil && p.M > 2*bandRows && p.N > tile.Cols && max(p.a.Side, p.a.Step) <= routine.MaxStride {
		p.copy = p.chooseCopy(&tile)
	}
	return tile
}

// copyDepth is the depth of a round of the tiles that copy, and the width of their vectors.
const copyDepth = bandRows / tileRows

// chooseCopy deals the packing of a band among the rounds of one column of tiles. Each round widens some depth of its tile's
// rows, or else gives one step of depth to all the panels.
func (p *product) chooseCopy(tile *routine.Tile) *routine.Copy {
	c := &routine.Copy{DType: p.In, Round: routine.Move{From: p.a.Step, To: tile.A.Step}}
	if !p.widensRows {
		for i := range copyDepth {
			from := i * tileRows
			c.Runs = append(c.Runs, routine.Run{Move: routine.Move{From: from * p.a.Side, To: i * tile.A.Tile}, Count: min(copyDepth, bandRows-from)})
		}
		return c
	}
	for i := range tileRows {
		c.Runs = append(c.Runs, routine.Run{Move: routine.Move{From: i * p.a.Side, To: i * tile.A.Side}, Count: copyDepth})
	}
	c.Round = routine.Move{From: copyDepth * p.a.Step, To: copyDepth * tile.A.Step}
	c.Tile = routine.Move{From: tileRows*p.a.Side - p.sliceDepth*p.a.Step, To: tile.A.Tile - p.sliceDepth*tile.A.Step}
	return c
}

// limitBlocks sets the greatest size of a task's block, given that of a strip.
func (p *product) limitBlocks(tile *routine.Tile) {
	p.maxRows, p.maxCols = anyRows, p.stripCols
	if p.packB != nil && p.M > p.bandRows {
		p.maxCols = max(blockCols/p.stripCols, 1) * p.stripCols
	}
	if p.packA == nil {
		return
	}
	p.slotBytes = p.bandRows / tile.Rows * tile.A.Tile
	if min(p.N, p.maxCols) > p.stripCols {
		p.maxRows = max(keptBytes/p.slotBytes, 1) * p.bandRows
	}
}

// evenDepth is the depth of the fewest nearly equal slices that are no deeper than most, as a multiple of unit.
func (p *product) evenDepth(most, unit int) int {
	return min(p.K, alignUp(ceilDiv(p.K, ceilDiv(p.K, most)), unit))
}

// stepTime estimates the time of one step of depth over all of C, with tiles of this shape. The smaller tiles
// along the edges wait for their loads.
func (p *product) stepTime(lanes, rows, cols int) int {
	const multiplyTime, loadTime = 4, 7
	tile := func(rows, cols int) int {
		vectors := ceilDiv(cols, lanes)
		if rows == 0 || vectors == 0 {
			return 0
		}
		return max(rows*vectors*multiplyTime, (rows+vectors)*loadTime)
	}
	across := func(rows int) int { return p.N/cols*tile(rows, cols) + tile(rows, p.N%cols) }
	return p.M/rows*across(rows) + across(p.M%rows)
}

func (p *product) chooseFetches(tile *routine.Tile) {
	size, depthUnit := p.In.Size(), 8
	if tile.AMX {
		depthUnit = squareDepth
	}
	switch {
	case p.M*p.K*size <= nearBytes || p.M <= tile.Rows:
	case p.a.Step == size:
		p.aLines = newLineList(p.bandRows, p.sliceDepth*size, p.a.Side)
	default:
		p.chunkUnit = depthUnit
		p.aLines = newLineList(p.sliceDepth, min(p.bandRows, p.M)*size, p.a.Step)
	}
	switch {
	case p.N*p.K*size <= nearBytes || p.packB == nil:
	case p.packB.Transposed:
		p.bLines = newLineList(tile.Cols, p.sliceDepth*size, p.b.Side)
	default:
		p.bLines = newLineList(p.sliceDepth, tile.Cols*size, p.b.Step)
	}
	if p.aLines.offsets != nil && p.packA != nil && min(p.N, p.maxCols) > p.stripCols {
		row := ceilDiv(p.slotBytes/p.bandRows, lineBytes) * lineBytes
		p.keptLines = newLineList(p.bandRows, row, row)
	}
	tile.Fetches = p.aLines.offsets != nil || p.bLines.offsets != nil
	if p.M*p.N*p.Out.Size() > nearBytes {
		tile.ColdDepth = p.sliceDepth
	}
}
