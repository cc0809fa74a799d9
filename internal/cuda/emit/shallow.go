package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

//go:embed kernels/shallow.cu
var shallowSource string

// Shallow is a bfloat16 product C[M,N] = A[M,K] B of so little depth that writing C takes much of its time, and a loop that reads it.
// Only sm_90 has its kernel. That takes A, B, C and the loop's arguments. The rows of A and C start at multiples of 16 bytes.
type Shallow struct {
	M, N, K               int
	APitch, BPitch, Pitch int
	Varies                bool // M does
	// BByRows says that B lies as [K, N]. Otherwise it is transposed.
	BByRows bool
	// Loop has M rows in all, and N columns, a multiple of 8. It stores elements, and may add up float32 columns in pooled groups.
	Loop *loop.Kernel
	// ReadsC tells which of the loop's arguments are C, at the loop's own point.
	ReadsC []bool
	// StoresC says that a later step reads C too.
	StoresC bool
}

const (
	shallowRows  = 64 // of a tile
	shallowTeams = 3
	shallowStage = shallowRows * 128 // bytes
	shallowRoom  = 225 << 10         // for B and the stages
)

func (s *Shallow) weightBytes(cols int) int { return ceilDiv(s.K, 64) * cols * 128 }

// cols picks the width of a tile that leaves a block least to do. It is zero if B does not fit.
func (s *Shallow) cols() (best int) {
	const fewestStages, mostWide, colsToFetch = 4, 64, 32 // fetching A takes about as long as so many more columns
	least := 0.0
	for _, cols := range []int{128, 96, 64} {
		wide := ceilDiv(s.N, cols)
		if wide > mostWide || s.weightBytes(cols)+fewestStages*shallowStage > shallowRoom {
			continue
		}
		if work := float64(cols+colsToFetch) / float64(cellBlocks/wide); best == 0 || work < least {
			best, least = cols, work
		}
	}
	return best
}

// Fits reports whether the kernel has room for B and for the loop's operands, and enough tiles to repay fetching B in every block.
func (s *Shallow) Fits() bool {
	const (
		fewestTiles, mostTiles = 2, 256 // for each team; it adds two rows of each to its sums, in float32
		mostBytes, mostSums    = 10, 2  // at each of the loop's points
		mostInstrs             = 64     // a heavier loop needs more warps than the kernel has
	)
	cols, sums := s.cols(), 0
	if cols == 0 || len(s.Loop.Instrs) > mostInstrs {
		return false
	}
	for _, store := range s.Loop.Stores {
		if store.Kind == loop.Column {
			sums++
		}
	}
	tiles := ceilDiv(s.M, shallowRows) / (shallowTeams * min(s.walkers(s.M), cellBlocks/ceilDiv(s.N, cols)))
	return tiles >= fewestTiles && (sums == 0 || tiles <= mostTiles) && analyze(s.Loop).earlyBytes()+4*sums <= mostBytes && sums <= mostSums
}

// walkers is the most blocks that may share some rows.
func (s *Shallow) walkers(rows int) int {
	most := ceilDiv(rows, shallowRows)
	if s.Loop.Group > 0 {
		most = min(most, ceilDiv(rows, s.Loop.Group))
	}
	return most
}

// Launch returns the kernel of a product that fits.
func (s *Shallow) Launch() Launch {
	const alignment, gateBytes, mostStages = 1024, 512, 16
	cols := s.cols()
	stages := min((shallowRoom-s.weightBytes(cols))/shallowStage, mostStages)
	var t text
	t.WriteString(hopperWith(ir.BFloat16, cols))
	t.line("constexpr int ADDRESSES = %d, N = %d, DEPTH = %d, B_PITCH = %d, COLS = %d, WIDE = %d, STAGES = %d;",
		3+len(s.Loop.Args), s.N, s.K, s.BPitch, cols, ceilDiv(s.N, cols), stages)
	t.line("constexpr bool B_BY_ROWS = %t;", s.BByRows)
	t.WriteString(shallowSource)
	t.line("KERNEL(WORKERS + 128, 1) %s(const __grid_constant__ Problem p) {", entry)
	t.WriteString(s.loop(cols))
	t.line("}")
	l := Launch{
		Function: newFunction("shallow", t.String(), alignment+s.weightBytes(cols)+stages*shallowStage+gateBytes, 4+len(s.Loop.Instrs)/5),
		Threads:  128 * (shallowTeams + 1), Maps: []Map{matrixMap(0, s.M, s.K, s.APitch, shallowRows, s.Varies)}, TakesTurn: true, Persistent: 1,
	}
	return followCount(l, s.M, s.Varies, func(rows int) int { return ceilDiv(s.N, cols) * s.walkers(rows) })
}

// loop writes the kernel's body. The cache fetches the loop's other operands while a team waits for its turn.
func (s *Shallow) loop(cols int) string {
	n := analyze(s.Loop)
	m := mapping{shape: flat, width: 8, depth: cols / 32, lanes: 4, tiles: ceilDiv(s.N, cols), across: -1, phase: make([]int, len(n.Rows))}
	g := &generator{nest: n, mapping: m}
	g.indent = 1
	g.line("const Block block;")
	g.line("if (!block.begin(p)) return;")
	g.line("typedef unsigned U; typedef int C;")
	g.line("const C t = block.left / 8 + block.lane %% 4;")
	for i, a := range n.Args {
		g.line("auto* a%d = (%s*)p.of[%d];", i, storedType(a.DType), 3+i)
	}
	var sums []int
	for i, store := range n.Stores {
		if store.Kind == loop.Column {
			sums = append(sums, i)
			g.line("float column%d[CHUNKS][8] = {};", i)
		}
	}
	readsC := func(in loop.Instr) bool { return in.Kind == loop.Load && s.ReadsC[in.Arg] }
	eachRow := func(body func(*span)) {
		g.line("UNROLL(half, 2) if (const U row = block.row(tile, half); row < p.rows) {")
		g.locate()
		body(g.bodySpan("t"))
		g.line("}")
	}
	g.line(`_Pragma("unroll 1") for (unsigned tile = block.warp / 4; block.top(tile) < p.rows; tile += TEAMS) {`)
	eachRow(func(*span) {
		for i, in := range n.Instrs {
			if in.Kind == loop.Load && n.isEarly(i) && !readsC(in) {
				g.line("UNROLL(n, CHUNKS) prefetch(p%d + b_at[n]);", in.Arg)
			}
		}
	})
	g.line("Rounded c;")
	g.line("block.multiply_tile(c, tile);")
	eachRow(func(points *span) {
		g.rowValues(0)
		if s.StoresC {
			g.line("UNROLL(n, CHUNKS) if (b_in[n]) *(uint4*)((bf16*)p.of[2] + (i64)row * %d + b_at[n]) = {c[half][n][0], c[half][n][1], c[half][n][2], c[half][n][3]};", s.Pitch)
		}
		for i, in := range n.Instrs {
			if readsC(in) {
				points.known[i] = true
				g.line("float b%d[CHUNKS][8];", i)
				g.line("UNROLL(n, CHUNKS) UNROLL(j, 8) b%d[n][j] = element(p%d, c[half][n], j);", i, in.Arg)
			}
		}
		g.pass(points, 0)
	})
	g.line("__syncwarp();")
	g.line("}")
	for _, i := range sums {
		g.line("block.fold(a%d, (p.rows + %d - 1) / %[2]d, column%d);", n.Stores[i].Arg, n.Group, i)
	}
	return g.text.String()
}
