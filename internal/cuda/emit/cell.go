package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

//go:embed kernels/cell.cu
var cellSource string

// Cell is one position of a recurrence: a small bfloat16 product C[M,N] = A[M,K] B, and a loop that reads it. Only sm_90 has its
// kernel. That takes A, B, C and the loop's arguments. All matrices have rows that start at multiples of 16 bytes.
type Cell struct {
	M, N, K               int
	APitch, BPitch, Pitch int
	Varies                bool // M does
	// BByRows says that B lies as [K, N]. Otherwise it is transposed.
	BByRows bool
	// Loop has rows [M] and element stores alone. Its columns, a multiple of 8, cut C into equal parts.
	Loop *loop.Kernel
	// Parts tells, for each of the loop's arguments, which part of C it reads, or is -1.
	Parts []int
}

// The limits of a Cell's product.
const (
	MostCellParts   = 4
	LargestCell     = cellBlocks * largestCellTile // in elements
	largestCellTile = 128 * 128
)

// cellTiling is explained in cell.cu.
type cellTiling struct{ rows, partCols, parts, split int }

const (
	cellFinishers = 256
	cellBlocks    = 132 // the multiprocessors of a large card
	cellDepth     = 64  // of a stage
)

func (t cellTiling) cols() int       { return t.parts * t.partCols }
func (t cellTiling) ownRows() int    { return ceilDiv(t.rows, t.split) }
func (t cellTiling) stageBytes() int { return (t.rows + t.cols()) * cellDepth * ir.BFloat16.Size() }
func (t cellTiling) sumBytes() int   { return t.split * t.ownRows() * (t.cols() + 8) * ir.Float32.Size() }

// width is the number of columns at which a thread runs the loop.
func (t cellTiling) width() int {
	return max(ceilPower(ceilDiv(t.ownRows()*t.partCols, cellFinishers)), 2)
}

func (c *Cell) blocks(t cellTiling, rows int) int {
	return ceilDiv(rows, t.rows) * ceilDiv(c.Loop.Cols, t.partCols) * t.split
}

func (c *Cell) steps(t cellTiling) int { return ceilDiv(ceilDiv(c.K, cellDepth), t.split) }

// tiling picks the tiles with which each block fetches least, of those whose blocks all run at once.
func (c *Cell) tiling() (best cellTiling, found bool) {
	const (
		mostBytes = 512 << 10 // that a block fetches; a larger product is cuBLASLt's
		mostHeld  = 256       // bytes of the loop's operands, in each thread
		sumsCost  = 4         // a byte of sums that crosses to another block takes as long as so many that are fetched
	)
	// A cluster lies within one group of multiprocessors, so large ones leave some idle.
	mostBlocks := []int{1: cellBlocks, 2: cellBlocks, 3: 108}
	least, early := mostBytes+1, analyze(c.Loop).earlyBytes()
	for _, rows := range []int{32, 64, 128} {
		for _, partCols := range []int{16, 32, 64} {
			for split := 1; split < len(mostBlocks); split++ {
				t := cellTiling{rows, partCols, c.N / c.Loop.Cols, split}
				bytes := c.steps(t)*t.stageBytes() + min(split-1, 1)*sumsCost*t.sumBytes()
				if bytes < least && c.blocks(t, c.M) <= mostBlocks[split] && t.width() <= 8 && t.width()*early <= mostHeld &&
					rows*t.cols() <= largestCellTile && (partCols == 64 || !c.BByRows) {
					best, least = t, bytes
				}
			}
		}
	}
	return best, least <= mostBytes
}

// Fits reports whether the cell is small enough for its kernel.
func (c *Cell) Fits() bool {
	_, found := c.tiling()
	return found
}

// Launch returns the kernel of a cell that fits.
func (c *Cell) Launch() Launch {
	const gateBytes, alignment, mostStages = 16, 1024, 8
	tiling, _ := c.tiling()
	stages := min(c.steps(tiling), mostStages, (Arch(90).sharedBytes()-tiling.sumBytes())/tiling.stageBytes())
	var t text
	t.WriteString(hopperWith(ir.BFloat16, tiling.cols()))
	t.line("constexpr int ADDRESSES = %d, ROWS = %d, PARTS = %d, PART_COLS = %d, LOOP_COLS = %d, WIDE = %d, WIDTH = %d;",
		3+len(c.Loop.Args), tiling.rows, tiling.parts, tiling.partCols, c.Loop.Cols, ceilDiv(c.Loop.Cols, tiling.partCols), tiling.width())
	t.line("constexpr int SPLIT = %d, STEPS = %d, STAGES = %d;", tiling.split, c.steps(tiling), stages)
	t.line("constexpr bool B_BY_ROWS = %t;", c.BByRows)
	t.WriteString(cellSource)
	cluster := ""
	if tiling.split > 1 {
		cluster = "__cluster_dims__(SPLIT, 1, 1)"
	}
	t.line("KERNEL(FINISHERS + 32, 1) %s %s(const __grid_constant__ Problem p) {", cluster, entry)
	t.WriteString(c.loop(tiling.width()))
	t.line("}")
	shared := alignment + stages*(tiling.stageBytes()+gateBytes) + tiling.sumBytes()
	l := Launch{Function: newFunction("cell", t.String(), shared, 4), Threads: cellFinishers + 32, Maps: c.maps(tiling), TakesTurn: true}
	return followCount(l, c.M, c.Varies, func(rows int) int { return c.blocks(tiling, rows) })
}

// maps gives B's parts a dimension of their own, so that one box takes the same columns of each.
func (c *Cell) maps(t cellTiling) []Map {
	cols := c.Loop.Cols
	b := Array{
		ElementBytes: 2, Sizes: [3]int{c.K, cols, t.parts}, Box: [3]int{cellDepth, t.partCols, t.parts},
		Strides: [2]int{2 * c.BPitch, 2 * c.BPitch * cols},
	}
	if c.BByRows {
		b.Sizes, b.Box, b.Strides[1] = [3]int{cols, c.K, t.parts}, [3]int{t.partCols, cellDepth, t.parts}, 2*cols
	}
	return []Map{matrixMap(0, c.M, c.K, c.APitch, t.rows, c.Varies), {Arg: 1, Array: b}}
}

// loop writes the kernel's body. The loop's other operands are on their way while the product is made.
func (c *Cell) loop(width int) string {
	n := analyze(c.Loop)
	g := &generator{nest: n, mapping: mapping{shape: flat, width: width, depth: 1, lanes: 1, across: -1, phase: []int{0}}}
	g.indent = 1
	g.line("const Block block;")
	g.line("typedef unsigned U; typedef int C;")
	for i, a := range n.Args {
		g.line("auto* a%d = (%s*)p.of[%d];", i, storedType(a.DType), 3+i)
	}
	g.line("const bool b_in[1] = {block.has_points(p.rows)};")
	g.line("const U row = b_in[0] ? block.row() : 0; const C b_at[1] = {b_in[0] ? block.col() : 0};")
	g.locate()
	g.line("if (!block.begin(p)) return;")
	g.rowValues(0)
	s := &span{"b", 1, width, make([]bool, len(n.Instrs))}
	var fromC []int
	for i, in := range n.Instrs {
		if in.Kind == loop.Load && c.Parts[in.Arg] >= 0 {
			fromC = append(fromC, i)
		} else if n.live[i] && n.isFetch(i) {
			g.line("%s b%d[1][%d];", valueType(in.DType), i, width)
			g.line("UNROLL(n, 1) %s", g.fetch(i, s))
		} else {
			continue
		}
		s.known[i] = true
	}
	g.line("float c[PARTS][WIDTH];")
	g.line("block.make_product(c);")
	g.line("if (b_in[0]) UNROLL(part, PARTS) store((bf16*)p.of[2] + (i64)row * %d + part * LOOP_COLS + b_at[0], c[part]);", c.Pitch)
	for _, i := range fromC {
		g.line("auto* b%d = c + %d;", i, c.Parts[n.Instrs[i].Arg])
	}
	g.pass(s, 0)
	return g.text.String()
}
