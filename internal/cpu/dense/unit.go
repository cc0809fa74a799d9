package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// The matrix unit, AMX, has eight registers that each hold a square of 16 by 16 words. A tile takes four for its sums,
// two for A and two for B. For every 32 of the depth a packed panel holds two squares, padded with zeros.
const (
	squareSide   = 16
	squareDepth  = 2 * squareSide
	squareBytes  = squareSide * lineBytes
	unitTileSide = 2 * squareSide
	// unitBandRows gives the next panel of B time to arrive while the first band is multiplied.
	unitBandRows = 4 * unitTileSide
	// unitDepth is the greatest depth of a slice. The unit is idle while a tile's sums leave it.
	unitDepth = 768
	// unitSpeedup is roughly how many times as fast as vectors the unit multiplies.
	unitSpeedup = 8
)

// matrixUnit emits the unit's instructions, so that tests can imitate them.
type matrixUnit struct {
	emit         func(v x86.Vector, op x86.Op, args ...x86.Operand)
	stagingBytes int
}

// configure makes every register a full square. The configuration belongs to the thread, and a goroutine may change
// threads between calls, so each call makes its own.
func (u *matrixUnit) configure(v x86.Vector) {
	const palette, bytesInRow, rows = 0, 16, 48
	var config [64]byte
	config[palette] = 1
	for i := range x86.Tiles {
		config[bytesInRow+2*i], config[rows+i] = lineBytes, squareSide
	}
	u.emit(v, x86.LDTILECFG, v.Data(config[:]))
}

func suitsUnit(k *plan.MatMul) bool {
	return k.In == ir.BFloat16 && k.M > tallTileRows && k.N*k.K >= squareSide*squareSide
}

// chooseSquares sets up a product on the matrix unit, for which both operands are packed.
func (p *product) chooseSquares(b *builder) tileSpec {
	p.sliceDepth = p.evenDepth(unitDepth, squareDepth)
	p.packA = b.squares(p.a, depthInRows, p.M, p.sliceDepth, p.K)
	p.packB = b.squares(p.b, sideInRows, p.N, p.sliceDepth, p.K)
	p.bandRows, p.maxRows, p.maxCols = unitBandRows, anyRows, min(max(b.l2Bytes*2/5/p.packB.panel, 1)*unitTileSide, 2048)
	tile := b.squareTile(p.packA, p.packB)
	p.chooseFetches(&tile)
	return tile
}

func (b *builder) squareTile(left, right *packer) tileSpec {
	return tileSpec{rows: unitTileSide, cols: unitTileSide, a: left.packed(), b: right.packed(), paired: true, unit: b.unit}
}

// unitTile multiplies on the matrix unit. The sums leave through memory, and vector code finishes them.
func (s *tileSpec) unitTile(v x86.Vector) {
	const regStride, regColdRow = x86.R12, regSchedule
	down, across, emit := ceilDiv(s.rows, squareSide), ceilDiv(s.cols, squareSide), s.unit.emit
	sum := func(i, j int) x86.Tile { return x86.Tile(2*i + j) }
	square := func(base x86.Reg, n int) x86.Mem { return x86.At(base, n*squareBytes).Indexed(regStride, 1) }
	for i := range down {
		for j := range across {
			emit(v, x86.TILEZERO, sum(i, j))
		}
	}
	v.Emit(x86.XOR, regColdRow, regColdRow)
	v.Emit(x86.MOV, regDepth, frameDepth)
	v.AddInt(regDepth, squareDepth-1)
	v.Emit(x86.SHR, regDepth, x86.Imm(s.roundShift(v)))
	loopBy(v, regDepth, 1, func() {
		v.Emit(x86.MOV, regStride, x86.Imm(lineBytes))
		for i := range down {
			a := x86.Tile(4 + i)
			emit(v, x86.TILELOADD, a, square(regA, i))
			for j := range across {
				b := x86.Tile(6 + j)
				if i == 0 {
					emit(v, x86.TILELOADDT1, b, square(regB, j)) // the hint leaves the first-level cache to A
				}
				emit(v, x86.TDPBF16PS, sum(i, j), a, b)
			}
		}
		v.AddInt(regA, 2*squareBytes)
		v.AddInt(regB, 2*squareBytes)
		if s.fetches {
			fetchSome(v, s.linesPerRound())
		}
		s.fetchResultRows(v, regColdRow)
	})
	v.Emit(x86.MOV, regA, frameStaging)
	v.Emit(x86.MOV, regStride, x86.Imm(lineBytes))
	for i := range down {
		for j := range across {
			emit(v, x86.TILESTORED, square(regA, int(sum(i, j))), sum(i, j))
		}
	}
	for row := range s.rows {
		for j := range across {
			v.Emit(x86.VMOVAPS, v.Reg(0), x86.At(regA, int(sum(row/squareSide, j))*squareBytes+row%squareSide*lineBytes))
			s.finish(v, v.Reg(0), row, j*squareSide, min(squareSide, s.cols-j*squareSide), v.Reg(1), v.Reg(2))
		}
	}
}

// fetchResultRows asks for one round's share of the result's rows. The register holds the offset of the first.
func (s *tileSpec) fetchResultRows(v x86.Vector, offset x86.Reg) {
	if s.coldDepth == 0 {
		return
	}
	rows := ceilDiv(s.rows, ceilDiv(s.coldDepth, squareDepth))
	for row := range rows {
		for line := 0; line < s.out.offset(0, s.cols); line += lineBytes {
			v.Emit(x86.PREFETCHT1, x86.At(regC, row*s.out.row+line).Indexed(offset, 1))
		}
	}
	v.AddInt(offset, rows*s.out.row)
}
