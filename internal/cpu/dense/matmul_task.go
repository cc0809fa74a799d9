package dense

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/ir"
)

// split cuts each matrix of C into down by across blocks. A task takes one block of several matrices.
type split struct{ matrices, down, across int }

// productJob is one run of a product. Jobs are reused, so that a run allocates nothing.
type productJob struct {
	*Product
	split
	threads             int
	team                *pool.Team
	aBase, bBase, cBase uintptr
	epilogue            func(worker int, done Region)
	body                func(worker, task int)
}

// chooseSplit finds the blocks with which the slowest thread ends first.
func (p *Product) chooseSplit(threads int) split {
	// Fetching or packing an element of an operand takes about as long as this many multiply-adds.
	const fetchCost, packCost = 6, 20
	tile := &p.first.tileSpec
	work := max(p.M, packLanes) * p.N * p.K
	threads = max(min(threads, p.Batch*work/taskWork), 1)
	rowTiles, colTiles := ceilDiv(p.M, tile.rows), ceilDiv(p.N, tile.cols)
	least := split{1, ceilDiv(rowTiles, p.maxRows/tile.rows), ceilDiv(colTiles, p.maxCols/tile.cols)}
	if least.down*least.across == 1 && work < taskWork {
		least.matrices = ceilDiv(p.Batch, min(4*threads-3, p.Batch))
		return least
	}
	aCost := fetchCost
	if p.packA != nil {
		aCost = packCost
	}
	best, bestTime := least, math.MaxInt
	for down := least.down; down <= min(rowTiles, least.down+threads); down++ {
		for across := least.across; across <= min(colTiles, least.across+threads); across++ {
			rows, cols := ceilDiv(rowTiles, down)*tile.rows, ceilDiv(colTiles, across)*tile.cols
			time := ceilDiv(p.Batch*down*across, threads) * (rows*cols + aCost*rows + packCost*cols)
			if time < bestTime {
				best, bestTime = split{1, down, across}, time
			}
		}
	}
	return best
}

// share returns the bounds of one of several nearly equal parts of n, cut at multiples of unit.
func share(n, unit, part, parts int) (from, to int) {
	units := ceilDiv(n, unit)
	return units * part / parts * unit, min(units*(part+1)/parts*unit, n)
}

func (j *productJob) runTask(worker, task int) {
	r := Region{RowEnd: j.M, ColEnd: j.N}
	if blocks := j.down * j.across; blocks > 1 {
		r.Row, r.RowEnd = share(j.M, j.first.rows, task%blocks/j.across, j.down)
		r.Col, r.ColEnd = share(j.N, j.first.cols, task%j.across, j.across)
		task /= blocks
	}
	for r.Batch = task * j.matrices; r.Batch < min((task+1)*j.matrices, j.Batch); r.Batch++ {
		j.runBlock(worker, r)
	}
}

func (j *productJob) runBlock(worker int, r Region) {
	rows, cols := r.RowEnd-r.Row, r.ColEnd-r.Col
	a := at(j.aBase, r.Batch*j.A.Batch*j.In.Size()+r.Row*j.a.side)
	b := at(j.bBase, r.Batch*j.B.Batch*j.In.Size()+r.Col*j.b.side)
	c := at(j.cBase, r.Batch*j.C.Batch*j.Out.Size()+j.c.offset(r.Row, r.Col))
	packedA, packedB, sums := j.scratch(worker, rows, cols)
	for k := 0; k < j.K; k += j.sliceDepth {
		f := frame{b: at(b, k*j.b.step), depth: min(j.sliceDepth, j.K-k)}
		t, isLast := j.next, k+f.depth == j.K
		if k == 0 {
			t = j.first
		} else if isLast {
			t = j.last
		}
		if j.packB != nil {
			j.packB.pack(packedB, f.b, cols, f.depth)
			f.b = packedB
		}
		for row := 0; row < rows; row += bandRows {
			band := min(bandRows, rows-row)
			f.a = at(a, row*j.a.side+k*j.a.step)
			if j.widensRows {
				j.packA.pack(packedA, f.a, f.depth, band)
				f.a = packedA
			} else if j.packA != nil {
				j.packA.pack(packedA, f.a, band, f.depth)
				f.a = packedA
			}
			f.c = at(c, row*j.c.row)
			f.addend = f.c
			if j.sums.dtype != ir.Invalid && k > 0 {
				f.addend = at(sums, row*j.sums.row)
			}
			if j.sums.dtype != ir.Invalid && !isLast {
				f.c = at(sums, row*j.sums.row)
			}
			t.multiply(band, cols, f)
			if isLast && j.epilogue != nil {
				j.epilogue(worker, Region{r.Batch, r.Row + row, r.Row + row + band, r.Col, r.ColEnd})
			}
		}
	}
}

func (j *productJob) scratch(worker, rows, cols int) (packedA, packedB, sums uintptr) {
	var s space
	if j.packA != nil {
		s.take(bandRows / tileRows * j.first.a.tile)
	}
	bAt := int(s)
	if j.packB != nil {
		s.take(j.packB.bytes(cols))
	}
	sumsAt := s.take(rows * j.sums.row)
	base := j.team.Scratch(worker, int(s))
	return base, at(base, bAt), at(base, sumsAt)
}
