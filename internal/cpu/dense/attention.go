package dense

import (
	"fmt"
	"math"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// attention is a prepared plan.Attention.
//
// A task packs one key head, and takes the queries that read it in bands of bandRows. A band goes in strips of
// tileRows: each scores only the keys that it sees, so masked parts cost nothing. Where the keys outgrow the cache,
// a band's strips go side by side through one block of keys after another.
// Going backward, each band then adds to the task's own sums for the gradients of the keys and values.
type attention struct {
	plan.Attention
	code x86.Arena
	jobs sync.Pool

	lanes, panelKeys int
	gradientParts    int
	paired           bool
	softmaxes        [tileRows + 1]*routine
	softmax          softmaxSpec

	// A group of queries is scored before any of it is mixed: a strip, or a band if the keys take several blocks.
	groupRows, blockKeys int

	scores  scorer // Q Kᵀ
	mix     mixer  // P V going forward, and dS K going backward
	dScores scorer // dOut Vᵀ
	dK, dV  summer
	unit    *unitAttention            // nil if vectors multiply
	lines   [plan.AttnDV + 1]lineList // of each argument's rows, if they are worth fetching ahead
	fetches bool
	heads   [plan.AttnDV + 1]plan.Heads

	// Offsets in scratch memory.
	stripAt, weightsAt, pairsAt, sumsAt, onesAt int
	scratch                                     space
}

// scorer multiplies a strip of rows by each key's row.
type scorer struct {
	*tiler
	widen, keys     *packer // either is nil if its operand is read in place
	widenAt, keysAt int
}

// mixer sums the keys' rows, under the weights of each query of a strip.
type mixer struct {
	*tiler
	keys   *packer // nil if they are read in place
	keysAt int
	// For a strip's blocks of keys, if there are several. They pass on sums in scratch memory.
	first, next, last *tiler
	sumsAt            int
}

// summer adds a band's rows, under the weights of each key, to that key's gradient.
type summer struct {
	*tiler
	rows   *packer
	rowsAt int
	pairs  *packer // pairs the weights of neighbouring queries
	finish *tiler  // adds up the tasks' sums into the result
}

// NewAttention prepares attention or its gradient.
func NewAttention(k *plan.Attention, isa x86.ISA) (Kernel, error) {
	a, err := newAttention(k, hostMachine(isa))
	if err != nil {
		return nil, err
	}
	return a, nil
}

func checkAttention(k *plan.Attention) error {
	switch {
	case min(k.Batch, k.Queries, k.Keys, k.Heads, k.KVHeads, k.Size) < 1:
		return fmt.Errorf("attention: batch %d, %d queries, %d keys, %d and %d heads of %d: no size may be zero",
			k.Batch, k.Queries, k.Keys, k.Heads, k.KVHeads, k.Size)
	case k.Heads%k.KVHeads != 0:
		return fmt.Errorf("attention: %d query heads are not a multiple of %d key heads", k.Heads, k.KVHeads)
	case !k.DType.IsFloat():
		return fmt.Errorf("attention: needs floats, not %v", k.DType)
	}
	return nil
}

func newAttention(k *plan.Attention, m machine) (*attention, error) {
	if err := checkAttention(k); err != nil {
		return nil, err
	}
	a := &attention{Attention: *k, heads: headsOf(k)}
	a.jobs.New = func() any {
		j := &attentionJob{attention: a}
		j.body, j.finishBody = j.runTask, j.finishTask
		return j
	}
	largest := max(k.Keys*wordBytes, sumBytes(k)/16)
	for _, h := range a.heads {
		largest = max(largest, abs(a.rowsOf(h).row))
	}
	b := newBuilder(m, largest)
	inPlace := !k.Backward && k.Queries <= maxDotRows
	a.lanes, a.panelKeys = b.isa.Lanes(), b.tileCols()
	onUnit := b.unit != nil && suitsUnitAttention(k)
	a.paired = onUnit || k.DType == ir.BFloat16 && b.dotPairs != nil && !inPlace
	a.groupRows, a.blockKeys = tileRows, a.keyRoom()
	if onUnit {
		a.groupRows, a.panelKeys = bandRows, unitTileSide
	} else if keyBytes := a.bytesPerKey(); k.Keys*keyBytes > b.l2Bytes*3/4 && !inPlace {
		a.groupRows, a.blockKeys = bandRows, alignUp(ceilDiv(b.l2Bytes/4, keyBytes), maxTileCols)
	}
	if b.isa != x86.Portable && !inPlace && !onUnit && k.Batch*k.Heads*k.Queries*k.Size*k.DType.Size() > nearBytes/4 {
		a.fetches = true
		for arg, h := range a.heads {
			a.lines[arg] = newLineList(bandRows, k.Size*k.DType.Size(), a.rowsOf(h).row)
		}
	}
	a.addSoftmax(b)
	switch {
	case onUnit:
		a.addUnitProducts(b)
	case inPlace:
		a.scores, a.mix = a.dotScorer(b), a.newMixer(b, k.V, k.Out, false)
	case !k.Backward:
		a.scores, a.mix = a.newScorer(b, k.Q, k.K), a.newMixer(b, k.V, k.Out, true)
	default:
		a.scores, a.dScores = a.newScorer(b, k.Q, k.K), a.newScorer(b, k.DOut, k.V)
		a.mix = a.newMixer(b, k.K, k.DQ, true)
		a.dK, a.dV = a.newSummer(b, k.Q, k.DK), a.newSummer(b, k.DOut, k.DV)
	}
	if k.Backward {
		a.gradientParts = gradientParts(k)
		a.onesAt = a.scratch.take(a.gradientParts * wordBytes)
		if a.gradientParts == 1 {
			a.sumsAt = a.scratch.take(2 * sumBytes(k))
		}
	}
	return a, b.load(&a.code, fmt.Sprintf("%s_%v_%dx%dx%d", k.Name(), k.DType, k.Queries, k.Keys, k.Size))
}

// headsOf returns the layouts by the positions of their arguments.
func headsOf(k *plan.Attention) [plan.AttnDV + 1]plan.Heads {
	return [...]plan.Heads{
		plan.AttnQ: k.Q, plan.AttnK: k.K, plan.AttnV: k.V, plan.AttnOut: k.Out,
		plan.AttnDOut: k.DOut, plan.AttnDQ: k.DQ, plan.AttnDK: k.DK, plan.AttnDV: k.DV,
	}
}

// bytesPerKey is the memory that a task keeps returning to for each key.
func (a *attention) bytesPerKey() int {
	packed := a.Size * wordBytes
	if a.paired {
		packed /= 2
	}
	if a.Backward {
		return 3*packed + 2*(a.Size+bandRows)*wordBytes
	}
	return 2 * packed
}

func abs(n int) int { return max(n, -n) }

func (a *attention) rowsOf(h plan.Heads) layout { return layout{a.DType, h.Position * a.DType.Size()} }

// keyRoom is the length of a row of scores or weights: the keys, and what whole vectors and tiles may overrun.
func (a *attention) keyRoom() int { return alignUp(a.Keys+tileRows, maxTileCols) }

func (a *attention) addSoftmax(b *builder) {
	weights := ir.Float32
	if a.paired {
		weights = ir.BFloat16
	}
	a.softmax = softmaxSpec{
		scale: a.Scale, bias: a.HasBias, dropout: a.HasDropout, backward: a.Backward,
		out: layout{weights, oddLines(a.keyRoom() * wordBytes)},
	}
	row := a.softmax.out.row
	a.stripAt = a.scratch.take(stripBytes + tileRows*row)
	if a.Backward {
		a.softmax.gradientsAt = bandRows * row
		a.weightsAt = a.scratch.take(2 * bandRows * row)
	} else {
		a.weightsAt = a.scratch.take(a.groupRows * row)
	}
	if a.Backward && a.paired {
		a.pairsAt = a.scratch.take(bandRows / 2 * row)
	}
	for _, rows := range tileSizes([]int{a.Queries}, tileRows) {
		s := a.softmax
		s.rows = rows
		a.softmaxes[rows] = b.add(&s)
	}
}

func (a *attention) newScorer(b *builder, queries, keys plan.Heads) scorer {
	var s scorer
	source := operand{dtype: a.DType, side: a.rowsOf(keys).row, step: a.DType.Size()}
	s.keys = b.panels(source, a.paired, a.panelKeys, a.Keys, a.Size, a.Size)
	s.keysAt = a.scratch.take(s.keys.bytes(a.Keys))
	rows := a.rowsOf(queries)
	if a.DType == ir.BFloat16 && !a.paired {
		wide := layout{ir.Float32, oddLines(a.Size * wordBytes)}
		s.widen, s.widenAt = b.rowCopier(rows, false, a.Size, wide.row), a.scratch.take(a.groupRows*wide.row)
		rows = wide
	}
	var widths []int
	for n := a.lanes; n <= min(a.panelKeys, alignUp(a.Keys, a.lanes)); n += a.lanes {
		widths = append(widths, n)
	}
	s.tiler = b.tiler(tileSpec{
		rows: tileRows, cols: a.panelKeys, paired: a.paired, fetches: a.fetches, padded: true,
		a: operand{rows.dtype, rows.row, wordBytes, tileRows * rows.row}, b: s.keys.packed(),
		out: layout{ir.Float32, a.softmax.out.row}, coldDepth: a.Size,
	}, []int{a.Queries}, widths)
	return s
}

// dotScorer reads the keys in place, for queries too few to repay packing them.
func (a *attention) dotScorer(b *builder) scorer {
	size, cols, keyRow := a.DType.Size(), dotCols(a.Queries), a.rowsOf(a.K).row
	return scorer{tiler: b.tiler(tileSpec{
		rows: a.Queries, cols: cols, dotDepth: a.Size,
		a: operand{a.DType, a.rowsOf(a.Q).row, size, 0}, b: operand{a.DType, keyRow, size, cols * keyRow},
		out: layout{ir.Float32, a.softmax.out.row},
	}, []int{a.Queries}, []int{1, 2, 3, 4})}
}

func (a *attention) newMixer(b *builder, keys, out plan.Heads, pack bool) mixer {
	var m mixer
	size, weights := a.DType.Size(), a.softmax.out
	tile := tileSpec{
		rows: tileRows, cols: b.tileCols(), paired: a.paired, fetches: a.fetches, padded: pack,
		a: operand{weights.dtype, weights.row, wordBytes, 0},
		b: operand{a.DType, size, a.rowsOf(keys).row, b.tileCols() * size},
	}
	if pack {
		m.keys = b.panels(tile.b, a.paired, tile.cols, a.Size, a.Keys, a.Keys)
		m.keysAt, tile.b = a.scratch.take(m.keys.bytes(a.Size)), m.keys.packed()
	}
	add := func(addend, out layout) *tiler {
		tile.addend, tile.out = addend, out
		return b.tiler(tile, []int{a.Queries}, []int{a.Size})
	}
	m.tiler = add(layout{}, a.rowsOf(out))
	if a.groupRows > tileRows {
		sums := layout{ir.Float32, oddLines(a.Size * wordBytes)}
		m.first, m.next, m.last = add(layout{}, sums), add(sums, sums), add(sums, a.rowsOf(out))
		m.sumsAt = a.scratch.take(a.groupRows * sums.row)
	}
	return m
}

func (a *attention) newSummer(b *builder, rows, out plan.Heads) summer {
	var s summer
	cols, weights, sums := b.tileCols(), a.softmax.out, layout{ir.Float32, a.Size * wordBytes}
	source := operand{dtype: a.DType, side: a.DType.Size(), step: a.rowsOf(rows).row}
	s.rows = b.panels(source, a.paired, cols, a.Size, bandRows, bandRows)
	s.rowsAt = a.scratch.take(s.rows.bytes(a.Size))
	if a.paired {
		s.pairs = b.rowCopier(weights, true, a.keyRoom(), a.softmax.out.row)
	}
	s.tiler = b.tiler(tileSpec{
		rows: tileRows, cols: cols, paired: a.paired, fetches: a.fetches, padded: true, addend: sums, out: sums, coldDepth: bandRows,
		a: operand{weights.dtype, wordBytes, weights.row, tileRows * wordBytes}, b: s.rows.packed(),
	}, []int{tileRows}, []int{a.Size})
	s.finish = a.newFinisher(b, out)
	return s
}

// newFinisher multiplies a row of ones by the tasks' sums, one key at a time.
func (a *attention) newFinisher(b *builder, out plan.Heads) *tiler {
	return b.tiler(tileSpec{
		rows: 1, cols: b.tileCols(), bDown: a.Size * wordBytes, out: a.rowsOf(out),
		a: operand{dtype: ir.Float32, step: wordBytes},
		b: operand{ir.Float32, wordBytes, 2 * sumBytes(&a.Attention), b.tileCols() * wordBytes},
	}, []int{1}, []int{a.Size})
}

// bands is the number of bands of queries that read one key head.
func bands(k *plan.Attention) int { return k.Heads / k.KVHeads * ceilDiv(k.Queries, bandRows) }

// gradientParts is the number of tasks that share a key head going backward. It fixes the order of the sums, so it
// follows from the shape alone: it wastes the least time over teams of several sizes.
func gradientParts(k *plan.Attention) int {
	const mostParts, bandTime, partTime = 32, 5, 3 // each part packs the keys, and clears and adds its sums
	heads := k.Batch * k.KVHeads
	best, bestTime := 1, math.MaxInt
	for parts := 1; parts <= min(bands(k)/2, ceilDiv(mostParts, heads)); parts++ {
		time := 0
		for _, threads := range [...]int{2, 4, 8, 16, 32} {
			time += min(threads, 8) * ceilDiv(heads*parts, threads) * (ceilDiv(bands(k), parts)*bandTime + partTime)
		}
		if time < bestTime {
			best, bestTime = parts, time
		}
	}
	return best
}

// sumBytes is the size of a task's sums for the keys' gradients, or for the values'.
func sumBytes(k *plan.Attention) int {
	return oddLines(max(k.Keys+tileRows, alignUp(k.Keys, unitTileSide)) * k.Size * wordBytes)
}

// Close implements Kernel.
func (a *attention) Close() error { return a.code.Close() }

// Run implements Kernel.
func (a *attention) Run(team *pool.Team, args []device.Ptr, workspace device.Ptr) {
	j := a.jobs.Get().(*attentionJob)
	for i, p := range args {
		j.args[i] = uintptr(p)
	}
	heads := a.Batch * a.KVHeads
	j.team, j.workspace, j.parts = team, uintptr(workspace), 1
	if a.Backward {
		j.parts = a.gradientParts
	} else if heads%team.Size() != 0 {
		j.parts = min(bands(&a.Attention), ceilDiv(4*team.Size(), heads))
	}
	if a.Batch*a.Heads*max(a.Queries, tileRows)*a.Keys*a.Size < taskWork/2 {
		for task := range heads * j.parts {
			j.runTask(0, task)
		}
	} else {
		team.For(heads*j.parts, j.body)
	}
	if a.Backward && j.parts > 1 {
		team.For(heads*ceilDiv(a.Keys, finishKeys), j.finishBody)
	}
	j.team = nil
	a.jobs.Put(j)
}
