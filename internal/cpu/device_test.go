package cpu

import (
	"flag"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

var moreLoops = flag.Int("loops", 0, "check this many more random loop kernels")

func open(t testing.TB, opts Options) device.Device {
	t.Helper()
	d, err := Open(opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := d.Close(); err != nil {
			t.Error(err)
		}
	})
	return d
}

func TestKernels(t *testing.T) {
	for _, set := range isa.Supported() {
		t.Run(set.String(), func(t *testing.T) {
			t.Parallel()
			d := withGuardPages(open(t, Options{Threads: 2, ISA: set.String()}))
			devicetest.Kernels(t, d)
			devicetest.RandomLoops(t, d, 10_000, *moreLoops)
		})
	}
}

func TestResultsDoNotDependOnThreads(t *testing.T) {
	for _, set := range isa.Supported() {
		one, many := open(t, Options{Threads: 1, ISA: set.String()}), open(t, Options{Threads: 5, ISA: set.String()})
		devicetest.SameBits(t, one, withGuardPages(many), 60)
	}
}

func TestMatMul(t *testing.T)      { devicetest.MatMul(t, open(t, Options{})) }
func TestLearnedBias(t *testing.T) { devicetest.LearnedBias(t, open(t, Options{})) }

func TestPaddedAttention(t *testing.T) {
	if testenv.Effort(true, false) {
		t.Skip("the CPU has no path of its own for padding, so this runs only with SHERD_TEST_STRICT=1")
	}
	devicetest.PaddedAttention(t, open(t, Options{}))
}

func TestAttention(t *testing.T) { devicetest.Attention(t, open(t, Options{})) }
func TestMemory(t *testing.T)    { devicetest.Memory(t, open(t, Options{})) }
func TestRuns(t *testing.T)      { devicetest.Runs(t, open(t, Options{})) }

func TestCollectives(t *testing.T) {
	for threads := 1; threads <= 2; threads++ {
		devicetest.Collectives(t, open(t, Options{Threads: threads}), func(dst, src device.Ptr, bytes int64, _ uintptr) error {
			copy(view[byte](dst, int(bytes)), view[byte](src, int(bytes)))
			return nil
		})
	}
}

func BenchmarkLoops(b *testing.B)   { devicetest.BenchmarkLoops(b, open(b, Options{})) }
func BenchmarkCompile(b *testing.B) { devicetest.BenchmarkCompile(b, open(b, Options{})) }

func TestGroupedProductsAndSorts(t *testing.T) {
	d, rng := withGuardPages(open(t, Options{Threads: 2})), rand.New(rand.NewPCG(1, 2))
	for i := range 16 {
		shared, dtype := []plan.Extent{plan.Rows, plan.Depth}[i%2], []ir.DType{ir.Float32, ir.BFloat16}[i/8]
		devicetest.GroupedCase(t, d, rng, devicetest.RandomGrouped(rng, shared, 1+i%5, 70, 21, 90, dtype, i/2%4, 1+i%3/2*7))
	}
	for i, dtype := range []ir.DType{ir.Float32, ir.Int32, ir.Int64} {
		devicetest.SortCase(t, d, rng, &plan.Sort{Rows: 9, Size: 70, Keep: 1 + 34*i, DType: dtype, Descending: i != 1})
	}
}
