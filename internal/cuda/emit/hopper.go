package emit

import (
	_ "embed"
	"fmt"
	"strings"
)

//go:embed kernels/hopper.cu
var hopperSource string

// teamProduct is the source of multiply_N, with which four warps add a product of 64 by 16 by N to their sums, or set them to it. No
// template can write the list of its registers. multiply_held_N takes its left operand in registers.
func teamProduct(n int, held bool) string {
	var places, operands []string
	for i := range n / 2 {
		places, operands = append(places, fmt.Sprint("%", i)), append(operands, fmt.Sprintf(`"+f"(c[%d])`, i))
	}
	next := func(i int) string { return fmt.Sprint("%", n/2+i) }
	name, aType, aPlaces, aOperands, transposesA := "multiply", "u64", next(3), `"l"(a)`, "0, "
	if held {
		name, aType, aOperands, transposesA = "multiply_held", "const unsigned*", `"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])`, ""
		aPlaces = fmt.Sprintf("{%s,%s,%s,%s}", next(3), next(4), next(5), next(6))
	}
	return fmt.Sprintf(`template <int B_BY_ROWS> INLINE void %s_%d(float* c, %s a, u64 b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %s, 0; wgmma.mma_async.sync.aligned.m64n%dk16.f32.bf16.bf16 {%s}, %s, %s, adds, 1, 1, %s%s; }"
               : %s : "l"(b), "n"(B_BY_ROWS), "r"((int)adds), %s);
}
`, name, n, aType, next(2), n, strings.Join(places, ","), aPlaces, next(0), transposesA, next(1), strings.Join(operands, ","), aOperands)
}

// matrixMap is for boxes of 64 columns of a bfloat16 matrix.
func matrixMap(arg, rows, cols, pitch, boxRows int, varies bool) Map {
	array := Array{ElementBytes: 2, Sizes: [3]int{cols, rows, 1}, Box: [3]int{64, boxRows, 1}, Strides: [2]int{2 * pitch, 2 * pitch * rows}}
	return Map{Arg: arg, Array: array, Varies: varies}
}

// follow sizes a launch by its rows.
func (l *Launch) follow(rows int, varies bool, sized func(rows int) (blocks int, extra []uint64)) {
	l.Blocks, l.Extra = sized(rows)
	if varies {
		l.At = sized
	}
}
