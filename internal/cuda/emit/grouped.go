package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/grouped.cu
	groupedSource string
	//go:embed kernels/grouped_any.cu
	groupedAnySource string
	//go:embed kernels/grouped_hopper.cu
	groupedHopperSource string
)

// Groups reports whether Grouped takes a dtype.
func Groups(dtype ir.DType) bool {
	return dtype == ir.Float32 || dtype == ir.BFloat16 || dtype == ir.Float16
}

// GroupedWorkspace is the scratch memory that the kernels of Grouped need.
func GroupedWorkspace(k *plan.Grouped) int64 { return 24 * int64(k.Batch+2) }

// groupedMatrix is A, B or C of a grouped product.
type groupedMatrix struct {
	bytes       int  // of an element
	isTurned    bool // its columns are dense, and not its rows
	pitch, next int  // from line to line, and from group to group
	lines, size int  // how many lines a matrix has, and their length
	isShared    bool // the groups share out its lines
	isWide      bool // whatever the groups' sizes, a tile's lines start at multiples of 16 bytes
	slabs       int  // if it is a copy in slabs, how many
}

func groupedMatrices(k *plan.Grouped, aligned [3]bool) (a, b, c groupedMatrix) {
	describe := func(m plan.Matrix, dtype ir.DType, rows, cols int, sharesRows, sharesCols, isAligned bool) groupedMatrix {
		g := groupedMatrix{bytes: dtype.Size(), pitch: m.Row, lines: rows, size: cols, isShared: sharesRows}
		if m.Col != 1 || m.Row < cols {
			g.isTurned, g.pitch, g.lines, g.size, g.isShared = true, m.Col, cols, rows, sharesCols
		}
		if !sharesRows && !sharesCols && k.Batch > 1 {
			g.next = m.Batch
		}
		g.isWide = isAligned && (g.pitch|g.next)*g.bytes%16 == 0 && g.isShared == (sharesRows || sharesCols)
		return g
	}
	byDepth := k.Shared == plan.Depth
	a, b = describe(k.A, k.In, k.M, k.K, !byDepth, byDepth, aligned[0]), describe(k.B, k.In, k.K, k.N, byDepth, false, aligned[1])
	copies := SlabBytes(k)
	if copies[0] > 0 {
		a = inSlabs(k, k.M, false)
	}
	if copies[1] > 0 {
		b = inSlabs(k, k.N, true)
	}
	return a, b, describe(k.C, k.Out, k.M, k.N, !byDepth, false, aligned[2])
}

// Grouped returns the two kernels of a step, given which of A, B and C start at multiples of 16 bytes. They take those three or their copies,
// the sizes and the workspace. The second also takes the first two scales of a product in FP8. The length of the shared dimension is not compiled in.
func Grouped(k *plan.Grouped, aligned [3]bool, arch Arch) []Launch {
	a, b, c := groupedMatrices(k, aligned)
	isMapped := func(m groupedMatrix) bool {
		return m.isWide && m.pitch*m.bytes < longestPitch && (m.isShared || m.next > 0 || m.slabs > 0 || k.Batch == 1)
	}
	if arch == 90 && ir.IsNarrow(k.In) && isMapped(a) && isMapped(b) && isMapped(c) &&
		k.N*c.bytes%16 == 0 && (!k.Accumulate || k.Out != ir.Float16) {
		return groupedOnHopper(k, a, b, c)
	}
	return groupedOnAny(k, a, b, c)
}

// groupedTiles is a product with the size of its tiles.
type groupedTiles struct {
	*plan.Grouped
	height, width int
}

// sizes returns the length, or the bound, of the dimension that the groups share out, and that of the other of M and K.
func (g groupedTiles) sizes() (shared, fixed int) {
	if g.Shared == plan.Depth {
		return g.K, g.M
	}
	return g.M, g.K
}

// most bounds the number of tiles for any sizes of the groups.
func (g groupedTiles) most(live int) int {
	down := min(live, live/g.height+g.Batch+1)
	if g.Shared == plan.Depth {
		down = g.Batch * ceilDiv(g.M, g.height)
	}
	return down * ceilDiv(g.N, g.width)
}

// start writes what both kernels begin with.
func (g groupedTiles) start() *text {
	t := new(text)
	_, fixed := g.sizes()
	t.line("typedef %s T;", storedType(g.In))
	t.line("typedef %s Out;", storedType(g.Out))
	t.line("constexpr int GROUPS = %d, N = %d, FIXED = %d, TILE_M = %d, TILE_N = %d;", g.Batch, g.N, fixed, g.height, g.width)
	t.line("constexpr bool BY_DEPTH = %t, ACCUMULATE = %t;", g.Shared == plan.Depth, g.Accumulate)
	copies := SlabBytes(g.Grouped)
	t.line("constexpr bool A_SLABS = %t, B_SLABS = %t;", copies[0] > 0, copies[1] > 0)
	t.WriteString(groupedSource)
	return t
}

// launches puts the kernel that lists the parts before a product, which takes so many blocks for so many tiles.
func (g groupedTiles) launches(product Launch, blocks func(tiles int) int) []Launch {
	t := g.start()
	t.line("KERNEL(LISTERS, 1) %s(void*, void*, void*, const int* sizes, Work* work, i64 live) { list_parts(sizes, work, live); }", entry)
	bound, _ := g.sizes()
	list := Launch{Function: newFunction("grouped_parts", t.String(), 0, 1), Threads: 1024, TakesTurn: true}
	product.TakesTurn = true
	product.follow(bound, g.Varies != plan.Fixed, func(live int) (int, []uint64) { return blocks(g.most(live)), nil })
	return []Launch{followCount(list, bound, g.Varies != plan.Fixed, func(int) int { return 1 }), product}
}

func groupedOnAny(k *plan.Grouped, a, b, c groupedMatrix) []Launch {
	const stages, mostPanelBytes = 4, 128 * 80
	g := groupedTiles{k, 128, 128}
	t := g.start()
	t.line("constexpr bool A_DENSE = %t, A_WIDE = %t, B_DENSE = %t, B_WIDE = %t;", !a.isTurned, a.isWide, b.isTurned, b.isWide)
	t.line("constexpr i64 A_PITCH = %d, B_PITCH = %d, C_PITCH = %d, B_NEXT = %d, C_NEXT = %d;", a.pitch, b.pitch, k.C.Row, b.next, c.next)
	t.line("constexpr bool C_PAIRS = %t;", c.isWide && k.N%2 == 0)
	t.line("constexpr int STAGES = %d;", stages)
	t.WriteString(groupedAnySource)
	t.line("KERNEL(THREADS, 2) %s(const T* a, const T* b, Out* c, void*, const Work* work, const float* rows, const float* groups) {", entry)
	t.line("product(a, b, c, work, Scales{rows, groups}); }")
	product := Launch{Function: newFunction("grouped", t.String(), stages*2*mostPanelBytes, 5), Threads: 256}
	return g.launches(product, func(tiles int) int { return tiles })
}

// hopperWidth is the width of tile that covers n columns soonest. A narrow one fetches more for each of its products.
func hopperWidth(n, widest int) (best int) {
	cost := func(width int) int { return ceilDiv(n, width) * (width + 48) }
	best = widest
	for _, width := range []int{192, 128, 64} {
		if width < widest && cost(width) < cost(best) {
			best = width
		}
	}
	return best
}

func groupedOnHopper(k *plan.Grouped, a, b, c groupedMatrix) []Launch {
	const (
		sharedBytes = 224 << 10
		bufferBytes = 8 * 2048 // one for each warp
	)
	blocks, step, widest := 2, 128/a.bytes, 256
	if partialDepth(k) > 0 { // the registers hold two sums
		widest = 128
	}
	g := groupedTiles{k, 0, hopperWidth(k.N, widest)}
	if k.M <= 128 || g.width == 64 {
		blocks = 1
	}
	g.height = 128 * blocks
	stageBytes := 128 * (128 + g.width)
	stages := min((sharedBytes-2*bufferBytes)/stageBytes, 8)
	t := g.start()
	t.line("constexpr int BLOCKS = %d, STEP = %d, STAGES = %d, BUFFERS = %d;", blocks, step, stages, min((sharedBytes-stages*stageBytes)/bufferBytes, 4))
	t.line("constexpr int PARTIAL = %d;", partialDepth(k))
	t.line("constexpr bool A_DENSE = %t, B_DENSE = %t;", !a.isTurned, b.isTurned)
	t.WriteString(hopperWith(k.In, g.width) + groupedHopperSource)
	t.line("KERNEL(384, 1) __cluster_dims__(BLOCKS, 1, 1) %s(const __grid_constant__ Problem p) { product(p); }", entry)
	product := Launch{Function: newFunction("grouped", t.String(), sharedBytes+1024, 6), Threads: 384, Persistent: 1}
	for arg, m := range []groupedMatrix{a, b, c} {
		product.Maps = append(product.Maps, m.mapped(arg, k.Batch, []int{64, 64, 16}[arg]))
	}
	return g.launches(product, func(tiles int) int { return tiles * blocks })
}

// mapped describes the matrix to the copy engine, which moves so many lines at once. grouped_hopper.cu explains the shared form.
func (m groupedMatrix) mapped(arg, groups, lines int) Map {
	const far = 1 << 30
	pitch := m.pitch * m.bytes
	array := Array{ElementBytes: m.bytes, Box: [3]int{128 / m.bytes, lines, 1}}
	switch {
	case m.slabs > 0:
		array.Sizes, array.Strides = [3]int{m.size, m.lines, m.slabs}, [2]int{pitch, pitch * m.lines}
	case m.isShared:
		array.Sizes, array.Strides = [3]int{m.size, far, m.lines + 1}, [2]int{pitch, pitch}
		array.Outer, array.OuterStride = far+1, longestPitch-pitch
	default:
		array.Sizes, array.Strides = [3]int{m.size, m.lines, groups}, [2]int{pitch, max(m.next*m.bytes, 16)}
	}
	return Map{Arg: arg, Array: array}
}

// longestPitch is in bytes.
const longestPitch = 1 << 34
