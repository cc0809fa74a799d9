package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// AMX, the matrix unit, multiplies squares. A tile is two of them high, and two wide.
const (
	squareSide, squareDepth, squareBytes = routine.SquareSide, routine.SquareDepth, routine.SquareBytes

	amxTileSide = 2 * squareSide
	// amxBandRows gives the next panel of B time to arrive while the first band is multiplied.
	amxBandRows = 4 * amxTileSide
	// amxDepth is the greatest depth of a slice. The unit is idle while a tile's sums leave it.
	amxDepth = 768
	// amxSpeedup is roughly how many times as fast as vectors the unit multiplies.
	amxSpeedup = 8
)

func suitsAMX(k *plan.MatMul) bool {
	return k.In == ir.BFloat16 && k.M > tallTileRows && k.N*k.K >= squareSide*squareSide
}

// chooseSquares sets up a product on the matrix unit, for which both operands are packed.
func (p *product) chooseSquares(b *builder) routine.Tile {
	p.sliceDepth, p.stagingBytes = p.evenDepth(amxDepth, squareDepth), b.AMXStagingBytes
	p.packA = b.squares(p.a, routine.DepthInRows, p.rowExtent(), p.sliceDepth, p.depthExtent())
	p.packB = b.squares(p.b, routine.SideInRows, exactly(p.N), p.sliceDepth, p.depthExtent())
	p.bandRows, p.stripCols = amxBandRows, min(max(b.l2Bytes*2/5/p.packB.Panel, 1)*amxTileSide, blockCols)
	tile := b.squareTile(p.packA, p.packB)
	p.giftWork *= amxSpeedup / 2
	p.limitBlocks(&tile)
	p.chooseFetches(&tile)
	return tile
}

func (b *builder) squareTile(left, right *packer) routine.Tile {
	return routine.Tile{Rows: amxTileSide, Cols: amxTileSide, A: left.Packed(), B: right.Packed(), Paired: true, AMX: true}
}

// squares is panels for the matrix unit.
func (b *builder) squares(source routine.Operand, order routine.SquareOrder, total extent, maxDepth int, wholeDepth extent) *packer {
	return b.packer(routine.Pack{
		Source: source, Paired: true, Width: amxTileSide, Step: amxTileSide * wordBytes,
		Panel:      ceilDiv(maxDepth, squareDepth) * 2 * squareBytes,
		Transposed: source.Side != source.DType.Size(), Squares: order,
	}, total, wholeDepth)
}
