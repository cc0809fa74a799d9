package emit

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// generator writes one loop kernel. In its C, aN is argument N and pN its current row; vN is the value of
// instruction N; t is the thread's place among those of its row; live is the first dimension of rows, if that varies.
type generator struct {
	*nest
	mapping
	text
	grouped bool
	// fetched is not nil for a loop within a product. It lists the loads that an earlier stage makes.
	fetched []int
	colType string
}

const narrowLimit = math.MaxInt32 - 1<<20 // leaves room for the threads past an end

func newGenerator(n *nest, m mapping) *generator {
	g := &generator{nest: n, mapping: m, grouped: hasStore(n.Kernel, loop.Column), colType: "int"}
	if n.Cols > narrowLimit {
		g.colType = "i64"
	}
	return g
}

// body writes the function that does the work.
func (g *generator) body() {
	g.signature()
	g.place()
	if g.grouped {
		g.group()
	} else {
		g.row()
	}
	g.line("}")
}

func generate(n *nest, m mapping) Launch {
	g := newGenerator(n, m)
	g.body()
	kind := [...]string{flat: "flat", tiled: "tiled", resident: "rows", streamed: "long_rows"}[m.shape]
	effort := 1 + len(n.Instrs)*m.width*m.depth/300
	body := g.text.String()
	head := fmt.Sprintf("KERNEL(%d, %d) %s", m.threads, m.residentBlocks, entry)
	var names, slots []string
	for i := range n.Args {
		names = append(names, fmt.Sprint("a", i))
		slots = append(slots, fmt.Sprintf("(%s*)all.of[blockIdx.y][%d]", storedType(n.Args[i].DType), i))
	}
	launch, tail := Launch{Blocks: m.blocks, Threads: m.threads, TakesTurn: true}, ""
	if n.RowsVary {
		names, slots, tail = append(names, "given"), append(slots, "all.given"), " u64 given;"
		launch.Extra, launch.At = []uint64{uint64(n.Rows[0])}, followRows(*n.Kernel, m)
	}
	launch.Capacity = min(mostBatched, (MaxWords-len(launch.Extra))/max(len(n.Args), 1))
	single := fmt.Sprintf("%s(%s) { body(%s); }\n", head, g.parameters(), strings.Join(names, ", "))
	batched := fmt.Sprintf("struct Batch { void* of[%d][%d];%s };\n%s(const __grid_constant__ Batch all) { body(%s); }\n",
		launch.Capacity, len(n.Args), tail, head, strings.Join(slots, ", "))
	launch.Function = newFunction(kind, body+single, g.sharedBytes(), effort)
	launch.Batched = newFunction(kind+"_batch", body+batched, g.sharedBytes(), effort)
	return launch
}

func followRows(bounded loop.Kernel, m mapping) func(int) (int, []uint64) {
	return func(live int) (int, []uint64) {
		k := bounded
		k.Rows = append([]int{live}, k.Rows[1:]...)
		return m.blocksFor(&k), []uint64{uint64(live)}
	}
}

// scaled is C for a number that is in proportion to the first dimension of rows, given its value at the bound.
func (g *generator) scaled(atBound int) string {
	if g.RowsVary {
		return fmt.Sprintf("(live * %d)", atBound/g.Rows[0])
	}
	return fmt.Sprint(atBound)
}

func (g *generator) sharedBytes() (bytes int) {
	for _, i := range g.stash {
		bytes += g.stashChunks * g.width * g.Args[g.Instrs[i].Arg].DType.Size()
	}
	for _, s := range g.Stores {
		if s.Kind == loop.Column && g.shape != streamed {
			_, size := g.columnType(s)
			bytes = max(bytes, g.threads*g.width*size)
		}
	}
	return bytes
}

// longestStretch is the most terms that a thread adds up in float.
const longestStretch = 128

// columnType is the C type, and its size, in which a thread gathers a column store.
func (g *generator) columnType(s loop.Store) (string, int) {
	dtype := g.Instrs[s.Value].DType
	if s.Op == ir.Add && dtype.IsFloat() && g.shape == tiled && min(g.Group, g.NumRows())/g.slots+g.slots > longestStretch {
		return totalType(dtype), 8
	}
	return valueType(dtype), dtype.Size()
}

// longSums lists the reductions of a pass that move into a double after each step along the row.
func (g *generator) longSums(pass int) []int {
	if g.shape != streamed || g.Cols <= longestStretch*g.lanes {
		return nil
	}
	return slices.DeleteFunc(g.reductions(pass), func(i int) bool { return g.Instrs[i].Op != ir.Add || !g.Instrs[i].DType.IsFloat() })
}

// parameters are never __restrict__: a load could then count as invariant, and move ahead of take_turn.
func (g *generator) parameters() string {
	params := make([]string, len(g.Args))
	for i, a := range g.Args {
		params[i] = fmt.Sprintf("%s* a%d", storedType(a.DType), i)
	}
	if g.RowsVary {
		params = append(params, "u64 given")
	}
	return strings.Join(params, ", ")
}

func (g *generator) signature() {
	g.line("INLINE void body(%s) {", g.parameters())
	g.line("take_turn();")
	if max(g.blocks*g.threads, g.NumRows()+g.Group) > narrowLimit {
		g.line("typedef u64 U;")
	} else {
		g.line("typedef unsigned U;")
	}
	g.line("typedef %s C;", g.colType)
	if g.RowsVary {
		g.line("const U live = given;")
	}
	g.line("const unsigned block = %s;", g.blockNumber())
}

// blockNumber is C for the place of a block's work among that of all.
func (g *generator) blockNumber() string {
	switch {
	case g.sharesCache() && g.RowsVary:
		return "gridDim.x - 1 - blockIdx.x"
	case g.sharesCache():
		return fmt.Sprintf("%d - blockIdx.x", g.blocks-1)
	}
	return "blockIdx.x"
}

// place finds the thread's row, or its first row if it has several.
func (g *generator) place() {
	if g.shape == flat {
		g.line("U id = (U)block * %d + threadIdx.x;", g.threads)
		rows := g.NumRows()
		if g.down {
			rows /= g.depth
		}
		if g.across >= 0 {
			rows = rows / g.Rows[g.across] * ceilDiv(g.Rows[g.across], acrossRows)
			g.line("U beside = id %% %d;", acrossRows)
			g.line("id /= %d;", acrossRows)
		}
		if g.across != 0 || !g.RowsVary { // otherwise locate finds the end
			g.line("if (id >= %s) return;", g.scaled(rows*g.lanes))
		}
		if g.down {
			g.line("const U row = id / %d * %d; const C t = id %% %[1]d;", g.lanes, g.depth)
		} else if rows == 1 && !g.RowsVary {
			g.line("const U row = 0; const C t = id;")
		} else {
			g.line("const U row = id / %d; const C t = id %% %[1]d;", g.lanes)
		}
		return
	}
	g.line("const unsigned slot = threadIdx.x / %d;", g.lanes)
	g.line("const C t = threadIdx.x %% %d + (C)(block %% %d) * %d;", g.lanes, g.tiles, g.lanes*g.depth)
	for i, in := range g.Instrs {
		if in.Kind == loop.Reduce && g.live[i] && g.lanes > 32 {
			// Two sets, because a warp may reach the next row while another still reads this one's.
			g.line("__shared__ %s parts%d[2][%d];", valueType(in.DType), i, g.threads/32)
		}
	}
	g.line("int turn = 0;")
	if !g.grouped {
		g.line("const U row = (U)block * %d + slot;", g.slots)
		g.line("if (row >= %s) return;", g.scaled(g.NumRows()))
	}
}

// group walks down a group of rows, and then combines and writes the column stores.
func (g *generator) group() {
	group := min(g.Group, g.NumRows())
	g.line("const U group = block / %d, top = group * %d, bottom = lesser(top + %[2]d, (U)%s);", g.tiles, group, g.scaled(g.NumRows()))
	for i, s := range g.Stores {
		if s.Kind != loop.Column {
			continue
		}
		dtype := g.Instrs[s.Value].DType
		g.line("auto* sums%d = a%d + (i64)group * %d;", i, s.Arg, g.Cols)
		if g.shape != streamed {
			cType, _ := g.columnType(s)
			g.line("%s column%d[%d][%d];", cType, i, g.depth, g.width)
			g.line("UNROLL(n, %d) UNROLL(j, %d) column%d[n][j] = %s;", g.depth, g.width, i, identity(s.Op, dtype))
		}
	}
	unroll := 1
	if g.shape == tiled && !hasStore(g.Kernel, loop.Element) {
		unroll = 4
		if g.NumGroups() == 1 && len(g.Instrs) <= 4 { // its few blocks do little but wait for their loads
			unroll = 8
		}
	}
	g.line(`_Pragma("unroll %d") for (U row = top + slot; row < bottom; row += %d, turn ^= 1) {`, unroll, g.slots)
	g.askAhead()
	g.row()
	g.line("}")
	for i, s := range g.Stores {
		if s.Kind == loop.Column && g.shape != streamed {
			g.line("UNROLL(n, %d) {", g.depth)
			g.line("i64 left = ((i64)(block %% %d) * %d + n) * %d;", g.tiles, g.depth, g.lanes*g.width)
			g.line("fold_columns<%s, %d, %d>(sums%d + left, %d - left, column%[4]d[n]);", combiner(s.Op), g.slots, g.lanes, i, g.Cols)
			g.line("}")
		}
	}
}

// row writes all the passes over one row.
func (g *generator) row() {
	g.locate()
	g.fillStash()
	var spans []*span
	if g.shape != streamed {
		spans = append(spans, g.bodySpan("t"))
	}
	if g.peeled && g.shape == resident {
		spans = append(spans, g.edgeSpan())
	}
	for pass := range g.lastPass + 1 {
		g.rowValues(pass)
		for _, i := range g.reductions(pass) {
			g.line("%s v%d = %s;", valueType(g.Instrs[i].DType), i, identity(g.Instrs[i].Op, g.Instrs[i].DType))
		}
		if len(g.results(pass)) == 0 {
			continue
		}
		for _, s := range spans {
			g.pass(s, pass)
		}
		if g.shape == streamed {
			g.stream(pass)
		}
		if g.peeled && g.shape != resident {
			g.line("if (t < edge) {")
			g.pass(g.edgeSpan(), pass)
			g.line("}")
		}
		g.finishReductions(pass)
	}
	for _, s := range g.Stores {
		if s.Kind == loop.Row {
			g.line("if (t == 0) put(p%d, v%d);", s.Arg, s.Value)
		}
	}
}

// stream writes one pass as a loop along the row.
func (g *generator) stream(pass int) {
	long := g.longSums(pass)
	for _, i := range long {
		g.line("double total%d = 0;", i)
	}
	g.line(`_Pragma("unroll %d") for (C first = t; first < chunks; first += %d) {`, max(2/g.depth, 1), g.lanes*g.depth)
	g.pass(g.bodySpan("first"), pass)
	for _, i := range long {
		g.line("total%d += v%[1]d, v%[1]d = 0;", i)
	}
	g.line("}")
	for _, i := range long {
		g.line("v%d = total%[1]d;", i)
	}
}

// locate points each argument at the row, and cuts the row into chunks.
func (g *generator) locate() {
	inner := 1
	for d, size := range slices.Backward(g.Rows) {
		if d == g.across {
			size = ceilDiv(size, acrossRows)
		}
		index := fmt.Sprintf("row / %d", inner)
		if d > 0 {
			index += fmt.Sprintf(" %% %d", size)
		}
		if d == g.across {
			g.line("const U i%d = %s * %d + beside;", d, index, acrossRows)
			end := fmt.Sprint(g.Rows[d])
			if d == 0 {
				end = g.scaled(g.Rows[0])
			}
			g.line("if (i%d >= %s) return;", d, end)
		} else {
			g.line("const U i%d = %s;", d, index)
		}
		inner *= size
	}
	for i, a := range g.Args {
		reach, offsetType := 0, "int"
		for d, stride := range a.Rows {
			reach += abs(stride) * g.Rows[d]
		}
		if reach > narrowLimit {
			offsetType = "i64"
		}
		g.line("auto* p%d = a%[1]d + %s;", i, rowOffset(a.Rows, offsetType))
	}
	if !g.peeled {
		g.line("const C head = 0, chunks = %d;", g.Cols/g.width)
		return
	}
	g.line("const C head = -%s & %d, chunks = (%d - head) / %d;", rowOffset(g.phase, "unsigned"), g.width-1, g.Cols, g.width)
	g.line("const C edge = %d - chunks * %d;", g.Cols, g.width)
}

func rowOffset(strides []int, cType string) string {
	terms := []string{"(" + cType + ")0"}
	for d, stride := range strides {
		if stride != 0 {
			terms = append(terms, fmt.Sprintf("(%s)i%d * (%[1]s)%[3]d", cType, d, stride))
		}
	}
	return "(" + strings.Join(terms, " + ") + ")"
}

// fillStash copies the row to shared memory. A thread copies the chunks that it will read, so no barrier follows.
func (g *generator) fillStash() {
	offset := 0
	for _, i := range g.stash {
		arg := g.Instrs[i].Arg
		dtype := g.Args[arg].DType
		g.line("%s* stash%d = (%[1]s*)(dynamic_shared + %[3]d);", storedType(dtype), i, offset)
		g.line("for (C c = t * %d; c < lesser(chunks, (C)%d) * %[1]d; c += %[3]d)", g.width, g.stashChunks, g.lanes*g.width)
		g.line("  UNROLL(j, %d) start_copy(stash%d + c + j * %d, p%d + head + c + j * %[3]d);", g.width*dtype.Size()/16, i, 16/dtype.Size(), arg)
		offset += g.stashChunks * g.width * dtype.Size()
	}
}

// rowValues computes the values that are constant along the row and become known in a pass.
func (g *generator) rowValues(pass int) {
	for i, in := range g.Instrs {
		if g.live[i] && !g.facts[i].ByCol && g.facts[i].Pass == pass && in.Kind != loop.Reduce {
			g.line("const %s v%d = %s;", valueType(in.DType), i, g.expression(i, nil))
		}
	}
	if pass == 0 && len(g.stash) > 0 {
		g.line("finish_copies();")
	}
}

// finishReductions combines what the row's threads accumulated in a pass, and gives each of them the results.
func (g *generator) finishReductions(pass int) {
	reductions := g.reductions(pass)
	for _, i := range reductions {
		g.line("v%d = across_lanes<%s, %d>(v%[1]d);", i, combiner(g.Instrs[i].Op), min(g.lanes, 32))
	}
	if g.lanes <= 32 || len(reductions) == 0 {
		return
	}
	for _, i := range reductions {
		g.line("if (threadIdx.x %% 32 == 0) parts%d[turn][threadIdx.x / 32] = v%[1]d;", i)
	}
	if g.slots == 1 {
		g.line("__syncthreads();")
	} else {
		g.line("barrier(1 + slot, %d);", g.lanes)
	}
	for _, i := range reductions {
		in := g.Instrs[i]
		g.line("v%d = across_warps<%s, %d>(parts%[1]d[turn], %[4]s);", i, combiner(in.Op), g.lanes/32, identity(in.Op, in.DType))
	}
}
