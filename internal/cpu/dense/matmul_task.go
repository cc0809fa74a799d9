package dense

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/plan"
)

// productSize has the sizes of a product that may vary.
type productSize struct{ batch, rows, depth int }

func liveSize(k *plan.MatMul, live int) productSize {
	switch k.Varies {
	case plan.Batch:
		return productSize{live, k.M, k.K}
	case plan.Rows:
		return productSize{k.Batch, live, k.K}
	case plan.Depth:
		return productSize{k.Batch, k.M, live}
	default:
		return productSize{k.Batch, k.M, k.K}
	}
}

// split cuts each matrix of C into down by across blocks. A task takes one block of several matrices.
type split struct{ matrices, down, across int }

// region is a part of one matrix of C: the rows from row up to rowEnd, and the columns from col up to colEnd.
type region struct{ batch, row, rowEnd, col, colEnd int }

// productJob is one run of a product. Jobs are reused, so that a run allocates nothing.
type productJob struct {
	*product
	split
	live                productSize
	threads             int
	team                *pool.Team
	aBase, bBase, cBase uintptr
	relays              bool // its tasks are worth sharing further
	wideB               bool // if the tiles are crossed, B has the wide leeway, and not A
	relay               *relay
	body                func(worker, task int)
}

// prepare cuts a run of some size into tasks.
func (j *productJob) prepare(live productSize, threads int) {
	j.threads, j.live, j.split = threads, live, j.chooseSplit(live, threads)
	j.relays = threads > 1 && j.matrices == 1 && live.rows*j.N*live.depth >= 2*j.giftWork*j.down*j.across
}

// chooseSplit finds the blocks with which the slowest thread ends first.
func (p *product) chooseSplit(live productSize, threads int) split {
	// Fetching or packing an element of an operand takes about as long as this many multiply-adds.
	fetchCost, packCost := 6, 20
	tile := &p.first.Tile
	work := max(live.rows, tallTileRows) * p.N * live.depth
	if tile.AMX {
		packCost, work = packCost*amxSpeedup/2, work/amxSpeedup
	}
	threads = max(min(threads, live.batch*work/taskWork), 1)
	rowTiles, colTiles := ceilDiv(live.rows, tile.Rows), ceilDiv(p.N, tile.Cols)
	least := split{1, ceilDiv(rowTiles, p.maxRows/tile.Rows), ceilDiv(colTiles, p.maxCols/tile.Cols)}
	if least.down*least.across == 1 && work < taskWork {
		least.matrices = ceilDiv(live.batch, min(4*threads-3, live.batch))
		return least
	}
	aCost := 0
	if p.packsA() {
		aCost = packCost - fetchCost
	}
	best, bestTime := least, math.MaxInt
	for down := least.down; down <= min(rowTiles, least.down+threads); down++ {
		for across := least.across; across <= min(colTiles, least.across+threads); across++ {
			rows, cols := ceilDiv(rowTiles, down)*tile.Rows, ceilDiv(colTiles, across)*tile.Cols
			time := ceilDiv(live.batch*down*across, threads) * (rows*cols + (aCost+fetchCost*ceilDiv(cols, p.stripCols))*rows + packCost*cols)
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

// regionOf returns a task's part of the first of its matrices.
func (j *productJob) regionOf(task int) region {
	r := region{rowEnd: j.live.rows, colEnd: j.N}
	if blocks := j.down * j.across; blocks > 1 {
		r.row, r.rowEnd = share(j.live.rows, j.first.Rows, task%blocks/j.across, j.down)
		r.col, r.colEnd = share(j.N, j.first.Cols, task%j.across, j.across)
		task /= blocks
	}
	r.batch = task * j.matrices
	return r
}

func (j *productJob) runTask(worker, task int) {
	r := j.regionOf(task)
	for end := min(r.batch+j.matrices, j.live.batch); r.batch < end; r.batch++ {
		b := j.newBlock(worker, r)
		b.run(j)
	}
}
