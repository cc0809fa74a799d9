package emit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/internal/loop"
)

// CanFollowTotals reports whether a kernel does nothing but reduce its columns to one row, and another works on such a row alone.
func CanFollowTotals(sums, rest *loop.Kernel) bool {
	stores := func(k *loop.Kernel, kind loop.StoreKind) bool {
		return !k.RowsVary && !hasReduce(k) && !slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return s.Kind != kind })
	}
	return sums.NumGroups() == 1 && rest.NumRows() == 1 && sums.Cols == rest.Cols && rest.Cols > 1 && rest.Cols <= narrowLimit &&
		stores(sums, loop.Column) && stores(rest, loop.Element) &&
		!slices.ContainsFunc(rest.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather })
}

// Totals runs two such kernels in one, which takes the arguments of both. Each block goes on with the columns that it has summed.
func Totals(sums, rest *loop.Kernel) Launch {
	first, second := analyze(simplify(sums)), analyze(simplify(rest))
	g := newGenerator(first, first.mapping(0))
	g.line("namespace sums {")
	g.body()
	g.line("}")

	after := newGenerator(second, mapping{shape: flat, width: 1, depth: 1, lanes: second.Cols, across: -1})
	after.line("INLINE void follow(unsigned block, %s) {", after.parameters())
	after.line("typedef unsigned U;")
	after.line("typedef int C;")
	after.line("const U row = 0;")
	columns := g.lanes * g.width * g.depth
	after.line("for (C t = block * %d + threadIdx.x; t < lesser((C)(block + 1) * %[1]d, %d); t += %d) {", columns, second.Cols, g.threads)
	after.row()
	after.line("}")
	after.line("}")

	var params, names []string
	for i, a := range slices.Concat(sums.Args, rest.Args) {
		params, names = append(params, fmt.Sprintf("%s* a%d", storedType(a.DType), i)), append(names, fmt.Sprint("a", i))
	}
	g.WriteString(after.text.String())
	g.line("KERNEL(%d, 1) %s(%s) {", g.threads, entry, strings.Join(params, ", "))
	g.line("sums::body(%s);", strings.Join(names[:len(sums.Args)], ", "))
	g.line("__syncthreads();")
	g.line("follow(%s, %s);", g.blockNumber(), strings.Join(names[len(sums.Args):], ", "))
	g.line("}")
	return Launch{Function: newFunction("totals", g.text.String(), g.sharedBytes(), 1), Blocks: g.blocks, Threads: g.threads, TakesTurn: true}
}
