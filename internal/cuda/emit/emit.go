// Package emit writes CUDA C for a plan's kernels. It needs neither a GPU nor any library.
package emit

import (
	"crypto/sha256"
	_ "embed"
	"fmt"
	"math/bits"
	"strings"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

//go:embed kernels/prelude.cu
var prelude string

// Prelude is the text that must come before the functions of a module.
func Prelude() string {
	return fmt.Sprintf("#define HASH_FACTOR_1 %#xu\n#define HASH_FACTOR_2 %#xu\n", ir.HashFactor1, ir.HashFactor2) + prelude
}

// Function is the source of one kernel. Its name is unique to its source.
type Function struct {
	Name, Source string
	Shared       int // bytes of dynamic shared memory
	Effort       int // roughly how long it takes to compile; a plain kernel is 1
}

// Launch is a function with its grid. It takes the step's addresses and then Extra, each as a 64-bit word.
type Launch struct {
	Function
	Blocks, Threads int
	Extra           []uint64
	// At, if a size varies, returns Blocks and Extra for a live size of 1 or more. The fields are then for its bound.
	At func(live int) (blocks int, extra []uint64)
	// TakesScratch adds to Extra the address of ScratchBytes, which hold nothing from one launch to the next.
	TakesScratch bool
	// Maps follow Extra, from the next multiple of 64 bytes.
	Maps []Map
	// Persistent, if not zero, says that the blocks share out the work. No more than so many are launched for each multiprocessor.
	Persistent int
	// TakesTurn says that from sm_90 on the function itself waits for the kernel before it, and so may start early.
	TakesTurn bool

	// Batched does the work of up to Capacity independent launches, one in each layer of its grid. It takes their
	// addresses one after another, and after room for them all one Extra. Capacity is zero if there is no such function.
	Batched  Function
	Capacity int
}

// follow sizes a launch by a count, which is a bound if it varies.
func (l *Launch) follow(count int, varies bool, sized func(count int) (blocks int, extra []uint64)) {
	l.Blocks, l.Extra = sized(count)
	if varies {
		l.At = sized
	}
}

// followCount is follow for a function whose last parameter is the count.
func followCount(l Launch, count int, varies bool, blocks func(count int) int) Launch {
	l.follow(count, varies, func(n int) (int, []uint64) { return blocks(n), []uint64{uint64(n)} })
	return l
}

// followKernel is follow for the count of a kernel. sized gets the kernel as it is in each run.
func followKernel[K plan.Kernel](l Launch, k K, sized func(at K) (blocks int, extra []uint64)) Launch {
	extent, bound := plan.Varying(k)
	l.follow(bound, extent != plan.Fixed, func(live int) (int, []uint64) {
		if live == bound {
			return sized(k)
		}
		return sized(plan.At(k, live).(K))
	})
	return l
}

// Map is an array for the bulk copy engine, which starts at one of a launch's addresses.
type Map struct {
	Arg    int
	Array  Array
	Varies bool // Sizes[1] is the live size
}

// Array converts to an nv.TensorMap.
type Array struct {
	ElementBytes       int
	Sizes, Box         [3]int
	Strides            [2]int
	Outer, OuterStride int
}

// ScratchBytes is the size of a device's scratch memory.
const ScratchBytes = 32 << 20

// MaxWords bounds what a function takes.
const MaxWords = 500

const mostBatched = 64

// Arch is a compute capability, such as 90.
type Arch int

// sharedBytes is the dynamic shared memory that a multiprocessor can give one block, less room for static arrays.
func (a Arch) sharedBytes() int {
	switch {
	case a == 80 || a == 87:
		return 160 << 10
	case a >= 90 && a < 120:
		return 222 << 10
	}
	return 97 << 10
}

// entry stands for a kernel's name in its text.
const entry = "$ENTRY"

func newFunction(kind, text string, shared, effort int) Function {
	sum := sha256.Sum256(fmt.Append(nil, text, shared))
	name := fmt.Sprintf("%s_%x", kind, sum[:10])
	source := fmt.Sprintf("namespace in_%s {\n%s}\n", name, strings.Replace(text, entry, name, 1))
	return Function{Name: name, Source: source, Shared: shared, Effort: effort}
}

// cTypes names each dtype that kernels support, as it lies in memory. For a narrow float the prelude also has
// round_NAME.
var cTypes = map[ir.DType]string{
	ir.Float32: "float", ir.BFloat16: "bf16", ir.Float16: "f16", ir.Int32: "int", ir.Int64: "i64", ir.Bool: "flag",
	ir.Float8E4M3: "e4m3", ir.Float8E5M2: "e5m2",
}

// Check refuses the dtypes for which no source can be written.
func Check(dtypes ...ir.DType) error {
	for _, d := range dtypes {
		if cTypes[d] == "" {
			return fmt.Errorf("a GPU has no kernels for %s", d)
		}
	}
	return nil
}

// storedType is the C type of an element in memory.
func storedType(d ir.DType) string { return cTypes[d] }

// valueType is the C type of a value in a register.
func valueType(d ir.DType) string {
	if d == ir.Bool {
		return "bool"
	}
	return storedType(ir.Widened(d))
}

// totalType is the C type of a long sum.
func totalType(d ir.DType) string {
	if d.IsFloat() {
		return "double"
	}
	return valueType(d)
}

// text collects lines of C, and indents them by their braces.
type text struct {
	strings.Builder
	indent int
}

func (t *text) line(format string, args ...any) {
	if strings.HasPrefix(format, "}") {
		t.indent--
	}
	t.WriteString(strings.Repeat("  ", t.indent))
	fmt.Fprintf(t, format+"\n", args...)
	if strings.HasSuffix(format, "{") {
		t.indent++
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// ceilPower rounds up to a power of two.
func ceilPower(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

func abs(n int) int { return max(n, -n) }
