package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/scatter.cu
	scatterSource string
	//go:embed kernels/scan.cu
	scanSource string
)

// Scatter adds floats in any order unless ordered is set. Stores always keep their order.
func Scatter(s *plan.Scatter, ordered bool) Launch {
	width := 1
	if s.Index[2] == 0 {
		width = 32
	}
	lines, tiles := s.Outer*s.Inner, s.Outer*ceilDiv(s.Inner, width)
	owners := min(ceilPower(8192/tiles), ceilPower(s.Size), ceilPower(s.Count/8))
	const mostCrowded, crowd = 8192, 64 // a small array that many terms meet in, as a table of buckets or types has
	method := "by_owner"
	switch {
	case s.Greatest:
		method = "unordered"
	case s.Count <= 8:
		method = "by_line"
	case s.Add && !ordered && s.DType == ir.Float32 && s.Outer == 1 && s.Size*s.Inner <= mostCrowded && s.Count >= crowd*s.Size && s.Count*s.Inner >= 1<<16:
		method = "by_block"
	case s.Add && (!ordered || s.DType.IsInt()):
		method = "unordered"
	case width == 1 && lines >= 8192:
		method = "by_line"
	}
	blocks := func(at *plan.Scatter) int {
		switch method {
		case "by_line":
			return ceilDiv(at.Outer*at.Inner, 256)
		case "by_block":
			return min(ceilDiv(at.Count*at.Inner, max(4*at.Size*at.Inner, 2048)), 1024)
		case "unordered":
			return ceilDiv(at.Outer*at.Inner*at.Count, 256)
		}
		return ceilDiv(32*at.Outer*ceilDiv(at.Inner, width)*owners, 256)
	}
	launch, parameter, sizes := Launch{Blocks: blocks(s), Threads: 256}, "", "OUTER, COUNT"
	if s.Varies != plan.Fixed {
		parameter, sizes = ", i64 live", map[plan.Extent]string{plan.Batch: "live, COUNT", plan.Positions: "OUTER, live"}[s.Varies]
		_, bound := plan.Varying(s)
		launch = followCount(launch, bound, true, func(live int) int { return blocks(plan.At(s, live).(*plan.Scatter)) })
	}
	var t text
	t.line("typedef %s T;", storedType(s.DType))
	t.line("constexpr bool ADD = %t, GREATEST = %t;", s.Add, s.Greatest)
	t.line("constexpr i64 OUTER = %d, SIZE = %d, COUNT = %d, INNER = %d;", s.Outer, s.Size, s.Count, s.Inner)
	t.line("constexpr int OWNERS = %d, WIDTH = %d;", owners, width)
	for i := range s.Index {
		t.line("constexpr i64 INDEX_%d = %d, SOURCE_%[1]d = %[3]d;", i, s.Index[i], s.Source[i])
	}
	t.WriteString(scatterSource)
	t.line("KERNEL(256, 1) %s(T* array, const int* index, const T* source%s) { %s(array, index, source, %s); }", entry, parameter, method, sizes)
	launch.Function = newFunction("scatter", t.String(), 0, 1)
	return launch
}

// Scan writes running sums.
func Scan(s *plan.Scan) Launch {
	lines := s.Outer * s.Inner
	method, blocks := "by_block", lines
	if s.Size <= 64 || s.Inner >= 16 && lines >= 2048 {
		method, blocks = "by_thread", ceilDiv(lines, 256)
	}
	var t text
	t.line("typedef %s T;", storedType(s.DType))
	t.line("typedef %s Total;", totalType(s.DType))
	t.line("constexpr i64 OUTER = %d, SIZE = %d, INNER = %d;", s.Outer, s.Size, s.Inner)
	t.WriteString(scanSource)
	t.line("KERNEL(256, 1) %s(const T* source, T* result) { %s(source, result); }", entry, method)
	return Launch{Function: newFunction("scan", t.String(), 0, 1), Blocks: blocks, Threads: 256}
}
