package vec

import "github.com/sherd-ml/sherd/internal/loop"

// Scatter is a store to the row of an array that an index names. Threads share such a kernel by lots: each row of the array has one,
// and a thread skips the rows of the kernel whose lot is not among its own. So every element gets its terms in their order.
type Scatter struct {
	Cursor     int
	Step       int // in bytes, by which the cursor moves for each unit of the index
	Index, Lot int // values that do not vary along the row
}

// Lots is the number of lots.
const Lots = 1 << (32 - lotShift)

const lotFactor, lotShift = 0x9e3779b1, 16

// runShift is the logarithm of the number of neighbouring rows that have one lot. They span pages, since a core also fetches the
// lines near those that it uses, and would take them from their owner.
func runShift(step int) (shift int) {
	for 4*step<<shift < 16<<10 {
		shift++
	}
	return shift
}

// LotOf is the lot of an index of a store.
func LotOf(store loop.Store, index int32) int {
	return int(uint32(index) >> runShift(store.Step) * lotFactor >> lotShift)
}

// scatter returns what a store leaves in its row.
func (g *Graph) scatter(k *loop.Kernel, store loop.Store, index, term int) int {
	run := index
	if shift := runShift(store.Step); shift > 0 {
		run = g.shift(ShiftRight, index, shift)
	}
	g.Scatter = &Scatter{store.Arg, 4 * store.Step, index, g.shift(ShiftRight, g.Do(MulI32, run, g.Word(lotFactor)), lotShift)}
	g.useAsTotals(store.Arg)
	return g.Do(AddF32, g.load(k, store.Arg, 0), term)
}
