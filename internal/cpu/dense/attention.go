package dense

import (
	"fmt"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// attention is a prepared plan.Attention.
//
// A task packs one key head, and takes the queries that read it in bands of bandRows. A band goes in strips of
// tileRows: each scores only the keys that it sees, so masked parts cost nothing. Where the keys outgrow the cache,
// a band's strips go side by side through one block of keys after another.
// Going backward, each band then adds to the task's own sums for the gradients of the keys and values.
// Packed examples are taken one by one, as the rows of a batch are, by routines that suit any length (attention_job.go).
type attention struct {
	plan.Attention
	code jit.Arena
	jobs sync.Pool

	lanes, panelKeys int
	gradientParts    int // at the bound
	planeBytes       int
	paired           bool
	softmaxes        [tileRows + 1]*callable
	softmax          routine.Softmax

	blocking       // of the longest keys
	cachedKeys int // the most keys that are taken strip by strip, whatever that says

	scores  scorer // Q Kᵀ
	mix     mixer  // P V going forward, and dS K going backward
	dScores scorer // dOut Vᵀ
	dK, dV  summer
	amx     *amxAttention             // nil if vectors multiply
	lines   [plan.AttnDV + 1]lineList // of each argument's rows, if they are worth fetching ahead
	fetches bool
	heads   [plan.AttnDV + 1]plan.Heads

	// Offsets in scratch memory.
	stripAt, weightsAt, pairsAt, onesAt int
	scratch                             space
}

// blocking says how many queries are scored before any is mixed: a strip, or a band if the keys take several blocks.
type blocking struct{ groupRows, blockKeys int }

// scorer multiplies a strip of rows by each key's row.
type scorer struct {
	*tiler
	widen, keys     *packer // either is nil if its operand is read in place
	widenAt, keysAt int
	size            int // of a head
}

// mixer sums the keys' rows, under the weights of each query of a strip.
type mixer struct {
	*tiler
	keys   *packer // nil if they are read in place
	keysAt int
	size   int // of a head
	// For a strip's blocks of keys, if there are several. They pass on sums in scratch memory.
	first, next, last *tiler
	sumsAt            int
}

// summer adds a band's rows, under the weights of each key, to that key's gradient.
type summer struct {
	*tiler
	rows   *packer
	rowsAt int
	size   int     // of a head
	pairs  *packer // pairs the weights of neighbouring queries
	finish *tiler  // adds up the tasks' sums into the result
}

// NewAttention prepares attention or its gradient.
func NewAttention(k *plan.Attention, target *routine.Target) (Kernel, error) {
	a, err := newAttention(k, hostMachine(target))
	if err != nil {
		return nil, err
	}
	return a, nil
}

func checkAttention(k *plan.Attention) error {
	switch {
	case min(k.Batch, k.Queries, k.Keys, k.Heads, k.KVHeads, k.Size, k.SizeOf(plan.AttnV)) < 1:
		return fmt.Errorf("attention: batch %d, %d queries, %d keys, %d and %d heads of %d: no size may be zero",
			k.Batch, k.Queries, k.Keys, k.Heads, k.KVHeads, k.Size)
	case k.Heads%k.KVHeads != 0:
		return fmt.Errorf("attention: %d query heads are not a multiple of %d key heads", k.Heads, k.KVHeads)
	case !Multiplies(k.DType):
		return fmt.Errorf("attention: needs floats that the CPU multiplies, not %v", k.DType)
	case k.Examples > 0 && (k.Batch != 1 || k.Queries != k.Keys || k.HasSpans):
		return fmt.Errorf("attention: packed examples need one row, no spans and a key for each query, not %d of %d by %d",
			k.Batch, k.Queries, k.Keys)
	}
	return nil
}

func newAttention(k *plan.Attention, m machine) (*attention, error) {
	if err := checkAttention(k); err != nil {
		return nil, err
	}
	a := &attention{Attention: *k, heads: headsOf(k), planeBytes: planeBytes(k)}
	a.jobs.New = func() any {
		j := &attentionJob{attention: a, examples: make([]example, 0, a.Examples)}
		j.body, j.finishBody = j.runTask, j.finishTask
		return j
	}
	largest := max(k.Keys*wordBytes, a.planeBytes/32)
	for _, h := range a.heads {
		largest = max(largest, abs(a.rowsOf(h).Row))
	}
	b := newBuilder(m, largest)
	inPlace := !k.Backward && k.Queries <= maxDotRows
	a.lanes, a.panelKeys = b.Lanes, b.TileCols
	onAMX := b.hasAMX() && suitsAMXAttention(k)
	a.paired = onAMX || k.DType == ir.BFloat16 && b.Pairs && !inPlace
	a.groupRows, a.blockKeys = tileRows, a.keyRoom()
	if onAMX {
		a.groupRows, a.panelKeys = bandRows, amxTileSide
	} else if keyBytes := a.bytesPerKey(); k.Keys*keyBytes > b.l2Bytes*3/4 && !inPlace {
		a.groupRows, a.blockKeys = bandRows, alignUp(ceilDiv(b.l2Bytes/4, keyBytes), maxTileCols)
		a.cachedKeys = b.l2Bytes * 3 / 4 / keyBytes
	}
	if b.code != nil && !inPlace && !onAMX && k.Batch*k.Heads*k.Queries*k.Size*k.DType.Size() > nearBytes/4 {
		a.fetches = true
		for arg, h := range a.heads {
			a.lines[arg] = newLineList(bandRows, k.SizeOf(arg)*k.DType.Size(), a.rowsOf(h).Row)
		}
	}
	a.addSoftmax(b)
	values := k.SizeOf(plan.AttnV)
	switch {
	case onAMX:
		a.addAMXProducts(b)
	case inPlace:
		a.scores, a.mix = a.dotScorer(b), a.newMixer(b, k.V, k.Out, values, false)
	case !k.Backward:
		a.scores, a.mix = a.newScorer(b, k.Q, k.K, k.Size), a.newMixer(b, k.V, k.Out, values, true)
	default:
		a.scores, a.dScores = a.newScorer(b, k.Q, k.K, k.Size), a.newScorer(b, k.DOut, k.V, values)
		a.mix = a.newMixer(b, k.K, k.DQ, k.Size, true)
		a.dK, a.dV = a.newSummer(b, k.Q, k.DK, k.Size), a.newSummer(b, k.DOut, k.DV, values)
	}
	if k.Backward {
		a.gradientParts = gradientParts(k.Batch*k.KVHeads, bands(k, k.Queries))
		a.onesAt = a.scratch.take(mostParts * wordBytes)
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
	size := (a.Size + a.SizeOf(plan.AttnV) + 1) / 2
	packed := size * wordBytes
	if a.paired {
		packed /= 2
	}
	if a.Backward {
		return 3*packed + 2*(size+bandRows)*wordBytes
	}
	return 2 * packed
}

// widestHead is the larger of the keys' size and the values'.
func widestHead(k *plan.Attention) int { return max(k.Size, k.ValueSize) }

func abs(n int) int { return max(n, -n) }

// length is the extent of one row's queries or keys, or of one example's.
func (a *attention) length(most int) extent { return extent{most, a.Examples > 0} }

// stripRows lists the heights that a strip can have, give or take full ones.
func (a *attention) stripRows() []int { return a.length(a.Queries).sizes(tileRows) }

func (a *attention) rowsOf(h plan.Heads) routine.Layout {
	return routine.Layout{DType: a.DType, Row: h.Position * a.DType.Size()}
}

// keyRoom is the length of a row of scores or weights: the keys, and what whole vectors and tiles may overrun.
func (a *attention) keyRoom() int { return alignUp(a.Keys+tileRows, maxTileCols) }

func (a *attention) addSoftmax(b *builder) {
	weights := ir.Float32
	if a.paired {
		weights = ir.BFloat16
	}
	a.softmax = routine.Softmax{
		Scale: a.Scale, Cap: a.Cap, Sink: a.HasSinks, Bias: a.HasBias, Dropout: a.HasDropout, Backward: a.Backward,
		Out: routine.Layout{DType: weights, Row: oddLines(a.keyRoom() * wordBytes)},
	}
	row := a.softmax.Out.Row
	a.stripAt = a.scratch.take(routine.StripBytes + a.softmax.WorkRows()*row)
	if a.Backward {
		a.softmax.GradientsAt = bandRows * row
		a.weightsAt = a.scratch.take(2 * bandRows * row)
	} else {
		a.weightsAt = a.scratch.take(a.groupRows * row)
	}
	if a.Backward && a.paired {
		a.pairsAt = a.scratch.take(bandRows / 2 * row)
	}
	for _, rows := range tileSizes(a.stripRows(), tileRows) {
		s := a.softmax
		s.Rows = rows
		a.softmaxes[rows] = b.add(&s)
	}
}

func (a *attention) newScorer(b *builder, queries, keys plan.Heads, size int) scorer {
	s := scorer{size: size}
	source := routine.Operand{DType: a.DType, Side: a.rowsOf(keys).Row, Step: a.DType.Size()}
	s.keys = b.panels(source, a.paired, a.panelKeys, a.length(a.Keys), size, exactly(size))
	s.keysAt = a.scratch.take(s.keys.bytes(a.Keys))
	rows := a.rowsOf(queries)
	if a.DType == ir.BFloat16 && !a.paired {
		wide := routine.Layout{DType: ir.Float32, Row: oddLines(size * wordBytes)}
		s.widen, s.widenAt = b.rowCopier(rows, false, exactly(size), wide.Row), a.scratch.take(a.groupRows*wide.Row)
		rows = wide
	}
	var widths []int
	for n := a.lanes; n <= min(a.panelKeys, alignUp(a.Keys, a.lanes)); n += a.lanes {
		widths = append(widths, n)
	}
	s.tiler = b.tiler(routine.Tile{
		Rows: tileRows, Cols: a.panelKeys, Paired: a.paired, Fetches: a.fetches, Padded: true,
		A: routine.Operand{DType: rows.DType, Side: rows.Row, Step: wordBytes, Tile: tileRows * rows.Row}, B: s.keys.Packed(),
		Out: routine.Layout{DType: ir.Float32, Row: a.softmax.Out.Row},
	}, a.stripRows(), widths)
	return s
}

// dotScorer reads the keys in place, for queries too few to repay packing them.
func (a *attention) dotScorer(b *builder) scorer {
	size, cols, keyRow := a.DType.Size(), dotCols(a.Queries), a.rowsOf(a.K).Row
	return scorer{size: a.Size, tiler: b.tiler(routine.Tile{
		Rows: a.Queries, Cols: cols, DotDepth: a.Size,
		A:   routine.Operand{DType: a.DType, Side: a.rowsOf(a.Q).Row, Step: size},
		B:   routine.Operand{DType: a.DType, Side: keyRow, Step: size, Tile: cols * keyRow},
		Out: routine.Layout{DType: ir.Float32, Row: a.softmax.Out.Row},
	}, a.stripRows(), []int{1, 2, 3, 4})}
}

func (a *attention) newMixer(b *builder, keys, out plan.Heads, size int, pack bool) mixer {
	m := mixer{size: size}
	element, weights := a.DType.Size(), a.softmax.Out
	tile := routine.Tile{
		Rows: tileRows, Cols: b.TileCols, Paired: a.paired, Fetches: a.fetches, Padded: pack,
		A: routine.Operand{DType: weights.DType, Side: weights.Row, Step: wordBytes},
		B: routine.Operand{DType: a.DType, Side: element, Step: a.rowsOf(keys).Row, Tile: b.TileCols * element},
	}
	if pack {
		m.keys = b.panels(tile.B, a.paired, tile.Cols, exactly(size), a.Keys, a.length(a.Keys))
		m.keysAt, tile.B = a.scratch.take(m.keys.bytes(size)), m.keys.Packed()
	}
	add := func(addend, out routine.Layout) *tiler {
		tile.Addend, tile.Out = addend, out
		return b.tiler(tile, a.stripRows(), []int{size})
	}
	m.tiler = add(routine.Layout{}, a.rowsOf(out))
	if a.groupRows > tileRows {
		sums := routine.Layout{DType: ir.Float32, Row: oddLines(size * wordBytes)}
		m.first, m.next, m.last = add(routine.Layout{}, sums), add(sums, sums), add(sums, a.rowsOf(out))
		m.sumsAt = a.scratch.take(a.groupRows * sums.Row)
	}
	return m
}

func (a *attention) newSummer(b *builder, rows, out plan.Heads, size int) summer {
	s := summer{size: size}
	cols, weights, sums := b.TileCols, a.softmax.Out, routine.Layout{DType: ir.Float32, Row: size * wordBytes}
	source := routine.Operand{DType: a.DType, Side: a.DType.Size(), Step: a.rowsOf(rows).Row}
	s.rows = b.panels(source, a.paired, cols, exactly(size), bandRows, exactly(bandRows))
	s.rowsAt = a.scratch.take(s.rows.bytes(size))
	if a.paired {
		s.pairs = b.rowCopier(weights, true, exactly(a.keyRoom()), a.softmax.Out.Row)
	}
	s.tiler = b.tiler(routine.Tile{
		Rows: tileRows, Cols: cols, Paired: a.paired, Fetches: a.fetches, Padded: true, Addend: sums, Out: sums, ColdDepth: bandRows,
		A: routine.Operand{DType: weights.DType, Side: wordBytes, Step: weights.Row, Tile: tileRows * wordBytes}, B: s.rows.Packed(),
	}, []int{tileRows}, []int{size})
	s.finish = a.newFinisher(b, out, size)
	return s
}

// newFinisher multiplies a row of ones by the tasks' sums, one key at a time.
func (a *attention) newFinisher(b *builder, out plan.Heads, size int) *tiler {
	return b.tiler(routine.Tile{
		Rows: 1, Cols: b.TileCols, BDown: size * wordBytes, Out: a.rowsOf(out),
		A: routine.Operand{DType: ir.Float32, Step: wordBytes},
		B: routine.Operand{DType: ir.Float32, Side: wordBytes, Step: a.planeBytes, Tile: b.TileCols * wordBytes},
	}, []int{1}, []int{size})
}

// Close implements Kernel.
func (a *attention) Close() error { return a.code.Close() }
