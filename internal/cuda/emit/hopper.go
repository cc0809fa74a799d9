package emit

import (
	_ "embed"
	"fmt"
	"strings"

	"github.com/sherd-ml/sherd/internal/ir"
)

//go:embed kernels/hopper.cu
var hopperSource string

// hopperWith returns hopper.cu, and after it multiply<N, B_BY_ROWS, A_BY_COLUMNS>(c, a, b, adds) for each of some widths N. With that, four
// warps start to add a product of 64 by 16 by N to their sums, or to set them to it. Its a describes shared memory, or points to four
// registers. An operand's flag is set if its depth is not dense. In FP8 that is 32, and always dense, and B is E4M3.
// No template can write the list of the sums' registers.
func hopperWith(dtype ir.DType, widths ...int) string {
	var t text
	t.WriteString(hopperSource)
	for _, a := range []struct{ parameter, places, turned, operands string }{
		{"u64 a", "%[5]s", "%[3]s, ", `"l"(a)`},
		{"const unsigned* a", "{%[5]s,%[6]s,%[7]s,%[8]s}", "", `"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])`},
	} {
		t.line("template <int N, int B_BY_ROWS, int A_BY_COLUMNS = 0> INLINE void multiply(float* c, %s, u64 b, bool adds = true) {", a.parameter)
		for _, n := range widths {
			var places, sums []string
			for i := range n / 2 {
				places, sums = append(places, fmt.Sprint("%", i)), append(sums, fmt.Sprintf(`"+f"(c[%d])`, i))
			}
			var rest []any // b, B_BY_ROWS, A_BY_COLUMNS, adds, and a
			for i := range 8 {
				rest = append(rest, fmt.Sprint("%", n/2+i))
			}
			t.line(`if constexpr (N == %d) asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %s, 0; "`, n, rest[3])
			kind, turned := fmt.Sprintf("k16.f32.%s.%[1]s", storedType(dtype)), ", "+a.turned+"%[2]s"
			if ir.IsFP8(dtype) {
				kind, turned = "k32.f32."+storedType(dtype)+".e4m3", ""
			}
			t.line(`  "wgmma.mma_async.sync.aligned.m64n%d%s {%s}, %s; }"`, n, kind, strings.Join(places, ","),
				fmt.Sprintf(a.places+", %[1]s, adds, 1, 1"+turned, rest...))
			t.line(`  : %s : "l"(b), "n"(B_BY_ROWS), "n"(A_BY_COLUMNS), "r"((int)adds), %s);`, strings.Join(sums, ","), a.operands)
			t.line("else")
		}
		t.line("static_assert(N < 0);")
		t.line("}")
	}
	return t.String()
}

// matrixMap is for boxes of 64 columns of a bfloat16 matrix.
func matrixMap(arg, rows, cols, pitch, boxRows int, varies bool) Map {
	array := Array{ElementBytes: 2, Sizes: [3]int{cols, rows, 1}, Box: [3]int{64, boxRows, 1}, Strides: [2]int{2 * pitch, 2 * pitch * rows}}
	return Map{Arg: arg, Array: array, Varies: varies}
}
