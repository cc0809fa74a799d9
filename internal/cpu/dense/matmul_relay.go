package dense

import (
	"sync/atomic"
	"time"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/ir"
)

const (
	// giftWork is the fewest multiply-adds that repay another thread's fetching and packing their operands.
	giftWork = 1 << 21
	// giftWait is longer than a band takes. A thread that gets nothing in that time waits for one that has lost its core.
	giftWait = 500 * time.Microsecond
)

// relay evens out a product among threads of unequal speeds, such as those that share a core. Smaller tasks would do that too,
// but would each pack their operands. Instead a thread that has run out of tasks asks, and one that is between two bands gives it
// up to half of what is left of its block. Each element still gets the same slices in the same order, from the same kind of tile.
type relay struct {
	unbegun atomic.Int32   // tasks
	givers  atomic.Int32   // blocks that have not reached their last band
	states  []atomic.Int32 // of each worker
	gifts   []block
}

// A worker's states.
const (
	working int32 = iota
	asking
	claimed // by a giver, which may use its scratch memory
	given
)

func (r *relay) start(workers, tasks int) {
	if len(r.states) < workers {
		r.states, r.gifts = make([]atomic.Int32, workers), make([]block, workers)
	}
	r.unbegun.Store(int32(tasks))
	r.givers.Store(int32(tasks))
}

// runAndHelp runs a task and, if no more are left, whatever it is given of the others.
func (j *productJob) runAndHelp(worker, task int) {
	if !j.relays {
		j.runTask(worker, task)
		return
	}
	j.relay.unbegun.Add(-1)
	j.runTask(worker, task)
	for j.relay.unbegun.Load() == 0 && j.relay.ask(worker) {
		gift := j.relay.gifts[worker]
		gift.run(j)
	}
}

// ask reports whether a worker has been given a block. It keeps its core meanwhile, since the job cannot end without it.
func (r *relay) ask(worker int) bool {
	if r.givers.Load() == 0 {
		return false
	}
	state := &r.states[worker]
	state.Store(asking)
	for start := time.Now(); state.Load() == asking && r.givers.Load() > 0 && time.Since(start) < giftWait; {
		pool.Relax()
	}
	if state.CompareAndSwap(asking, working) {
		return false
	}
	for backoff := (pool.Backoff{}); !state.CompareAndSwap(given, working); {
		backoff.Pause()
	}
	return true
}

// give passes a part of a block to a worker that asks, if there is one, before a band is multiplied.
func (j *productJob) give(b *block, now *band) {
	r := j.relay
	for worker := range r.states {
		if r.states[worker].Load() != asking {
			continue
		}
		row, col, ok := b.cut(now)
		if !ok {
			return
		}
		if !r.states[worker].CompareAndSwap(asking, claimed) {
			continue
		}
		gift := &r.gifts[worker]
		*gift = j.newBlock(worker, region{b.batch, b.row + row, b.rowEnd, b.col + col, b.colEnd})
		gift.firstK = now.k
		for i := 0; i < gift.rows && now.k > 0 && b.sums.DType != ir.Invalid; i++ {
			copy(view[float32](at(gift.sumsAt, i*b.sums.Row), gift.cols), view[float32](at(b.sumsAt, b.sums.Offset(row+i, col)), gift.cols))
		}
		if row > 0 {
			b.rows, b.rowEnd = row, gift.row
		} else {
			b.cols, b.colEnd, now.cols = col, gift.col, min(now.cols, col-now.col)
		}
		r.givers.Add(1)
		r.states[worker].Store(given)
		return
	}
}

// cut finds the corner of a part of the block that no band of this slice has reached: its last columns, or its last rows. Once rows
// have gone, the block has no further strip to begin in any slice.
func (b *block) cut(now *band) (row, col int, ok bool) {
	depth := b.depth - now.k
	var done band // for good
	if depth == now.depth {
		done = *now
	}
	begun := now.cols
	if now.row == 0 {
		begun = b.first.Cols
	}
	col = max(alignUp((done.col+b.cols)/2, b.first.Cols), now.col+begun)
	row = max(alignUp((done.row+b.rows)/2, b.first.Rows), now.row+now.rows)
	if now.col > 0 { // the bands that are kept must stay as they were packed
		row = alignUp(row, b.bandRows)
	}
	byCols, byRows := (b.cols-col)*b.rows, (b.rows-row)*now.cols
	if now.col+now.cols < b.cols || now.col > done.col || b.rows-row < b.bandRows/2 && now.col > 0 {
		byRows = 0
	}
	// The receiver packs B again if it gets rows, and A if it gets columns.
	if byCols > 0 && (byRows <= 0 || !b.packsA() || b.cols-col >= b.rows-row) {
		return 0, col, byCols*depth >= b.giftWork
	}
	return row, now.col, byRows*depth >= b.giftWork
}
