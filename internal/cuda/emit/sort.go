package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

//go:embed kernels/sort.cu
var sortSource string

// Sorts reports whether Sort takes rows of a dtype and a size. A row must fit in shared memory on every card.
func Sorts(dtype ir.DType, size int) bool {
	return (dtype == ir.Float32 || dtype == ir.Int32 || dtype == ir.Int64) && size <= 8192
}

// Sort writes the first places of each sorted row.
func Sort(s *plan.Sort) Launch {
	padded := ceilPower(s.Size)
	method, threads, rowsOfBlock, shared := "by_network", min(max(padded/2, 32), 1024), 1, padded*(s.DType.Size()+4)
	if s.Size <= 1024 && s.Keep <= 32 {
		method, threads, rowsOfBlock, shared = "by_picking", 256, 8, 0
	}
	var t text
	t.line("typedef %s T;", storedType(s.DType))
	t.line("typedef %s Key;", map[int]string{4: "unsigned", 8: "u64"}[s.DType.Size()])
	t.line("constexpr int SIZE = %d, PADDED = %d, KEEP = %d, THREADS = %d;", s.Size, padded, s.Keep, threads)
	t.line("constexpr bool DESCENDING = %t;", s.Descending)
	t.WriteString(sortSource)
	t.line("KERNEL(THREADS, 1) %s(const T* x, int* order, i64 rows) { %s(x, order, rows); }", entry, method)
	launch := Launch{Function: newFunction("sort", t.String(), shared, 1), Threads: threads, TakesTurn: true}
	return followCount(launch, s.Rows, s.Varies != plan.Fixed, func(rows int) int { return ceilDiv(rows, rowsOfBlock) })
}
