package emit

import (
	"cmp"
	_ "embed"
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

//go:embed kernels/product.cu
var productSource string

// Product is C[M,N], a sum of bfloat16 products, and a loop that reads it. Only sm_90 has its kernel. That takes each term's A and B,
// then C, and then the loop's arguments. All matrices have rows that start at multiples of 16 bytes.
type Product struct {
	M, N, Pitch int
	Varies      bool // M does
	// BByRows says that each B lies as [Depth, columns]. Otherwise it is transposed.
	BByRows bool
	// Shares lets the multiprocessors that the last wave of tiles leaves spare take some of their depth.
	Shares bool
	// The first term has all columns, and a depth of LeastDepth or more.
	Terms []Term
	// Loop may be nil. It has rows [M], element stores alone, and N columns or half as many. Then that is a multiple of
	// HalfTile. At each point it reads of C only that point, and the same of the right half.
	Loop *loop.Kernel
	// ReadsC tells which of the loop's arguments are C.
	ReadsC []bool
}

// Term is A[M,Depth] times B, which adds to the columns of C from First to End. First is a multiple of 8.
type Term struct{ Depth, First, End, APitch, BPitch int }

// The sizes of a Product's kernel.
const (
	LeastDepth = 1024
	HalfTile   = 128
	tileSide   = 2 * HalfTile // of what a cluster makes at once
)

// Tiles is how many a product has at some number of rows. Each takes two multiprocessors.
func (p *Product) Tiles(rows int) int { return ceilDiv(rows, tileSide) * ceilDiv(p.N, tileSide) }

// Overhang is the work that tiles do past the last column, as a share of the rest.
func (p *Product) Overhang() float64 {
	return float64(ceilDiv(p.N, tileSide)*tileSide)/float64(p.N) - 1
}

// CanFinish reports whether a loop is light enough for the few warps and registers that a product of some depth and columns leaves it.
func CanFinish(k *loop.Kernel, depth, cols int) bool {
	const transcendental = 24 // any loop with such an op takes as long as so many plain ones, since its warps mostly wait
	n, work, least := analyze(k), 0, 0
	for i, in := range k.Instrs {
		if !n.live[i] || !n.facts[i].ByCol {
			continue
		}
		work++
		if in.Kind == loop.Compute && in.Op.Def().Costly {
			least = transcendental
		}
		if in.Kind == loop.Compute && in.Op.Def().Costly && (!n.approximate[i] || !slices.Contains([]ir.Op{ir.Exp, ir.Tanh, ir.Div}, in.Op)) {
			work += 16
		}
	}
	const depthForEach, mostBytes = 80, 16
	return max(work, least)*k.Cols*depthForEach <= depth*cols && n.earlyBytes() <= mostBytes
}

// Launch returns the kernel.
func (p *Product) Launch() Launch {
	const (
		shared    = 226 << 10 // four stages, two boxes for each warp that multiplies, and the gates
		bandBytes = 12 << 20  // of A, which stay in the cache
		leastBand = 8
	)
	tileCols, secondHalf := tileSide, HalfTile
	if p.Loop != nil && p.Loop.Cols < p.N {
		tileCols, secondHalf = HalfTile, p.Loop.Cols
	}
	addresses := 2*len(p.Terms) + 1
	var t text
	t.WriteString(hopperWith(ir.BFloat16, tileSide))
	lanes, effort := p.writeLoop(&t, addresses, tileCols)
	if p.Loop != nil {
		addresses += len(p.Loop.Args)
	}
	t.line("constexpr int ADDRESSES = %d, TERMS = %d, WIDE = %d, BAND = %d;", addresses, len(p.Terms), ceilDiv(p.N, tileSide),
		max(bandBytes/(2*tileSide*p.Terms[0].Depth), leastBand))
	t.line("constexpr int TILE_COLS = %d, SECOND_HALF = %d, LANES = %d;", tileCols, secondHalf, lanes)
	t.line("constexpr bool B_BY_ROWS = %t, FINISHES = %t, SHARES = %t;", p.BByRows, p.Loop != nil, p.Shares)
	t.line("constexpr int MOST_PIECES = %d;", p.mostPieces())
	for i, name := range []string{"depth", "first", "end"} {
		fmt.Fprintf(&t, "INLINE constexpr int term_%s(int i) { return ", name)
		for n, term := range p.Terms {
			fmt.Fprintf(&t, "i == %d ? %d : ", n, []int{term.Depth, term.First, term.End}[i])
		}
		t.line("0; }")
	}
	t.WriteString(productSource)
	t.line("KERNEL(384, 1) __cluster_dims__(2, 1, 1) %s(const __grid_constant__ Problem p) { product(p); }", entry)
	l := Launch{Function: newFunction("product", t.String(), shared, 6+effort), Threads: 384, Maps: p.maps(), TakesTurn: true, Persistent: 1, TakesScratch: true}
	return followCount(l, p.M, p.Varies, func(rows int) int { return 2 * (1 + p.mostPieces()) * p.Tiles(rows) })
}

// mostPieces is how many spare clusters may help with one tile. More shorten its depth, but its owner adds their sums one by one.
func (p *Product) mostPieces() int {
	const depthToAdd = 256 // takes as long as adding one
	return max(int(math.Sqrt(float64(p.Terms[0].Depth/depthToAdd)))-1, 3)
}

func (p *Product) maps() (maps []Map) {
	add := func(rows, cols, pitch, boxRows int, varies bool) {
		maps = append(maps, matrixMap(len(maps), rows, cols, pitch, boxRows, varies))
	}
	for _, term := range p.Terms {
		add(p.M, term.Depth, term.APitch, 128, p.Varies)
		if p.BByRows {
			add(term.Depth, term.End-term.First, term.BPitch, 64, false)
		} else {
			add(term.End-term.First, term.Depth, term.BPitch, HalfTile, false)
		}
	}
	add(p.M, p.N, p.Pitch, 16, p.Varies)
	return maps
}

// writeLoop writes the loop as three stages, which work on different rows at once. It returns how many threads share a row of a tile.
// The loop's arguments start at some place among the addresses.
func (p *Product) writeLoop(t *text, first, tileCols int) (lanes, effort int) {
	k := *cmp.Or(p.Loop, &loop.Kernel{Rows: []int{p.M}, Cols: p.N})
	k.Stores = slices.Clone(k.Stores)
	roundOnce(&k, ir.IsNarrow)
	n := analyze(&k)
	m := mapping{shape: flat, width: 8, depth: 2, tiles: ceilDiv(n.Cols, tileCols), across: -1, phase: []int{0}}
	m.lanes = tileCols / m.width / m.depth
	g := &generator{nest: n, mapping: m, fetched: []int{}}
	for i, in := range n.Instrs {
		if in.Kind == loop.Load && n.live[i] && n.isBulk(n.Args[in.Arg]) && n.Args[in.Arg].DType.Size() == 2 {
			g.fetched = append(g.fetched, i)
		}
	}
	g.line("struct Fetched { uint4 of[%d][%d]; };", max(len(g.fetched), 1), m.depth)
	stage := func(name string, body func()) {
		g.line("INLINE void %s(void* const* of, unsigned row, int t, Fetched& fetched) {", name)
		g.line("typedef unsigned U; typedef int C;")
		for i, a := range n.Args {
			g.line("auto* a%d = (%s*)of[%d];", i, storedType(a.DType), first+i)
		}
		body()
		g.line("}")
	}
	stage("call_for", func() {
		g.locate()
		g.bodySpan("t")
		for i, in := range n.Instrs {
			if in.Kind == loop.Load && n.isEarly(i) && !p.ReadsC[in.Arg] {
				g.line("UNROLL(n, %d) prefetch(p%d + b_at[n]);", m.depth, in.Arg)
			}
		}
	})
	stage("fetch_row", func() {
		g.locate()
		g.bodySpan("t")
		for place, i := range g.fetched {
			g.line("UNROLL(n, %d) fetched.of[%d][n] = load_fresh(p%d + b_at[n]);", m.depth, place, n.Instrs[i].Arg)
		}
	})
	stage("finish_row", g.row)
	t.WriteString(g.text.String())
	return m.lanes, len(n.Instrs) * m.width * m.depth / 300
}
