package dense

import (
	"errors"
	"fmt"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	// bandRows is the height of the part of A that is packed, and multiplied, at a time.
	bandRows = 8 * tileRows
	// blockWords is the greatest depth of a slice. Deeper ones pass over C less often, and over A more often.
	blockWords = 384
	// A block is at most this wide, and keeps this much of a packed A for its strips, and of partial sums for its slices.
	blockCols, keptBytes, sumsBytes = 2048, 2 << 20, 3 << 20
	// streamDepth is the number of rows of an unpacked B that are read side by side.
	streamDepth = 32
	// smallBytes is the size of an operand that stays in the first-level cache, whatever its layout.
	smallBytes = 16 << 10
	// anyRows stands for no limit on the height of a block.
	anyRows = 1 << 30
	// nearBytes is the size of a matrix that is not worth fetching ahead.
	nearBytes = 128 << 10
)

// product is a prepared plan.MatMul.
//
// A task owns a block of C. For each slice of the depth it packs a strip of B to fill two fifths of its core's second-level cache, and
// passes the rows of A over that. Tasks share nothing but what one gives to another (matmul_relay.go), and the slices depend
// only on the shape.
// A size that varies is planned for at its bound, with a routine for each way in which it can end.
type product struct {
	plan.MatMul
	code jit.Arena
	jobs sync.Pool

	a, b              routine.Operand // as given, with a step for each element
	c                 routine.Layout
	packA, packB      *packer        // nil for an operand that is read in place
	widensRows        bool           // packA copies rows, and does not make panels
	first, next, last *tiler         // for the slices of the depth
	only              *tiler         // for a depth of one slice
	sums              routine.Layout // partial sums in scratch memory, if C's type or its large contents would round them
	sliceDepth        int
	stagingBytes      int // for the matrix unit
	bandRows          int
	slotBytes         int           // of a band of A, if it is packed
	stripCols         int           // of B, that are packed at a time
	copy              *routine.Copy // how one of a band's panels packs the next band, if it does
	crossing          *crossing     // if the tiles are crossed
	giftWork          int           // see the constant
	// While tiles multiply, they fetch the next panel of B, or a chunk of the next band of A: some tiles' rows if A is
	// dense in depth, and otherwise a multiple of chunkUnit of the depth. An operand that is small has no list.
	aLines, bLines   lineList
	keptLines        lineList // of a packed band
	chunkUnit        int
	maxRows, maxCols int // of a block
	// few takes over when the rows vary and are too few to repay balancing B, or packing it.
	few *product
}

// packsA reports whether tiles read A from slots.
func (p *product) packsA() bool { return p.packA != nil || p.crossing != nil }

func (p *product) rowExtent() extent   { return extent{p.M, p.Varies == plan.Rows} }
func (p *product) depthExtent() extent { return extent{p.K, p.Varies == plan.Depth} }

// NewMatMul prepares a product.
func NewMatMul(k *plan.MatMul, target *routine.Target) (Kernel, error) {
	return newMatMul(k, hostMachine(target))
}

func newMatMul(k *plan.MatMul, m machine) (Kernel, error) {
	if k.InPanels {
		return newPanelProduct(k, m)
	}
	if err := checkMatMul(k); err != nil {
		return nil, err
	}
	if deepParts(k) > 1 {
		return newDeepProduct(k, m)
	}
	if isNarrow(k) {
		return newNarrowProduct(k, m)
	}
	p, err := newProductWithFew(k, m)
	if err == nil && p.isSmall() {
		return smallProduct{p}, nil
	}
	return p, err
}

func newProductWithFew(k *plan.MatMul, m machine) (*product, error) {
	p, err := newProduct(k, m)
	few := *k
	switch {
	case p.crossing != nil:
		few.M = leastCrossed - 1
	case p.b.Side != k.In.Size():
		few.M = maxDotRows
	default:
		few.M = tallTileRows
	}
	if err == nil && k.Varies == plan.Rows && k.M > few.M {
		p.few, err = newProductWithFew(&few, m)
	}
	return p, err
}

func checkMatMul(k *plan.MatMul) error {
	switch {
	case min(k.Batch, k.M, k.N, k.K) < 1:
		return fmt.Errorf("matmul: %d products of %dx%dx%d: no size may be zero", k.Batch, k.M, k.N, k.K)
	case !Multiplies(k.In) || k.Out != ir.Float32 && k.Out != k.In:
		return fmt.Errorf("matmul: no product takes %v to %v", k.In, k.Out)
	case k.A.Row != 1 && k.A.Col != 1, k.B.Row != 1 && k.B.Col != 1, k.C.Col != 1:
		return fmt.Errorf("matmul: strides %+v, %+v and %+v: operands need dense rows or columns, and the result dense rows",
			k.A, k.B, k.C)
	}
	return nil
}

func newProduct(k *plan.MatMul, m machine) (*product, error) { return newProductOfDepth(k, m, 0) }

// newProductOfDepth is newProduct. If it is given the depth of a slice, it is not crossed, and adds each slice's terms in order.
func newProductOfDepth(k *plan.MatMul, m machine, sliceDepth int) (*product, error) {
	// The stride of a dimension of one is free, and counts as dense.
	stride := func(stride, size int) int {
		if size == 1 {
			stride = 1
		}
		return stride * k.In.Size()
	}
	p := &product{
		MatMul:     *k,
		bandRows:   bandRows,
		sliceDepth: sliceDepth,
		giftWork:   giftWork,
		a:          routine.Operand{DType: k.In, Side: stride(k.A.Row, k.M), Step: stride(k.A.Col, k.K)},
		b:          routine.Operand{DType: k.In, Side: stride(k.B.Col, k.N), Step: stride(k.B.Row, k.K)},
		c:          routine.Layout{DType: k.Out, Row: k.C.Row * k.Out.Size()},
	}
	p.jobs.New = func() any {
		j := &productJob{product: p, relay: new(relay)}
		j.body = j.runAndHelp
		return j
	}
	b := newBuilder(m, max(p.a.Side, p.a.Step, p.b.Side, p.b.Step, p.c.Row))
	denseInDepth := p.a.Step == k.In.Size() && p.b.Step == k.In.Size() && k.Varies != plan.Depth
	switch {
	case b.hasAMX() && suitsAMX(k):
		p.addTilers(b, p.chooseSquares(b))
	case b.Crosses && sliceDepth == 0 && suitsCrossing(k):
		p.addTilers(b, p.chooseCrossed(b))
	case denseInDepth && k.M <= maxDotRows && k.K >= b.Lanes:
		p.addTilers(b, p.chooseDots(b, k.M, dotCols(k.M)))
	case denseInDepth && k.N <= b.Lanes && k.K >= 256 && b.Registers >= 32 && k.N*k.K*k.In.Size() <= b.l2Bytes/2:
		// A tile that is one vector wide would load for every multiplication.
		p.addTilers(b, p.chooseDots(b, tileRows, 4))
	default:
		if b.Narrower != nil && k.N <= b.Narrower.Lanes && (k.In == ir.Float32 || !b.Pairs) {
			b = newBuilder(machine{b.Narrower, b.l2Bytes}, 0) // half-empty vectors only load more slowly
		}
		p.addTilers(b, p.chooseBlocks(b))
	}
	return p, b.load(&p.code, fmt.Sprintf("matmul_%v_%dx%dx%d", k.In, k.M, k.N, k.K))
}

func (p *product) addTilers(b *builder, tile routine.Tile) {
	rows := p.rowExtent().sizes(tile.Rows)
	if tile.Crossed {
		rows = []int{tile.Rows}
	}
	add := func(addend, out routine.Layout) *tiler {
		tile.Addend, tile.Out = addend, out
		t := b.tiler(tile, rows, []int{p.N})
		if p.copy != nil {
			copying := tile
			copying.Copies, copying.Fetches = p.copy, false
			t.copying = b.add(&copying)
		}
		return t
	}
	var initial routine.Layout
	if p.Accumulate {
		initial = p.c
	}
	if p.sliceDepth == p.K || p.Varies == plan.Depth {
		p.only = add(initial, p.c)
	}
	switch {
	case p.sliceDepth == p.K:
		p.first = p.only
	case p.Out == ir.Float32 && !p.Accumulate:
		p.next = add(p.c, p.c)
		p.first, p.last = add(routine.Layout{}, p.c), p.next
	default:
		p.maxCols = min(p.maxCols, max(p.stripCols, blockCols/2))
		p.sums = routine.Layout{DType: ir.Float32, Row: oddLines(min(p.maxCols, p.N) * wordBytes)}
		p.maxRows = min(p.maxRows, max(sumsBytes/p.sums.Row/p.bandRows, 1)*p.bandRows)
		p.first = add(routine.Layout{}, p.sums)
		if p.K > 2*p.sliceDepth {
			p.next = add(p.sums, p.sums)
		}
		tile.AddsToOut = p.Accumulate
		p.last = add(p.sums, p.c)
	}
}

// Close implements Kernel.
func (p *product) Close() error {
	err := p.code.Close()
	if p.few != nil {
		err = errors.Join(err, p.few.Close())
	}
	if p.crossing != nil && p.crossing.uncrossed.product != nil {
		err = errors.Join(err, p.crossing.uncrossed.product.Close())
	}
	return err
}

// forLive is the product that suits a live size.
func (p *product) forLive(live int) *product {
	if p.few != nil && live <= p.few.M {
		return p.few.forLive(live)
	}
	return p
}

// Run implements Kernel.
func (p *product) Run(team *pool.Team, args []device.Ptr, _ device.Ptr, live int) {
	size := liveSize(&p.MatMul, live)
	p, wideB := p.forLive(live).forOperands(team, args, size)
	j := p.jobs.Get().(*productJob)
	j.wideB = wideB
	if j.threads != team.Size() || j.live != size {
		j.prepare(size, team.Size())
	}
	j.team, j.aBase, j.bBase, j.cBase = team, uintptr(args[0]), uintptr(args[1]), uintptr(args[2])
	tasks := ceilDiv(j.live.batch, j.matrices) * j.down * j.across
	if j.relays {
		j.relay.start(j.threads, tasks)
	}
	team.For(tasks, j.body)
	j.team = nil
	p.jobs.Put(j)
}
