//go:build unix

package dense

import (
	"cmp"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func TestMatMul(t *testing.T)            { eachMachine(t, devicetest.MatMul) }
func TestAttention(t *testing.T)         { eachMachine(t, devicetest.Attention) }
func TestAttentionDropout(t *testing.T)  { eachMachine(t, devicetest.AttentionDropout) }
func TestDeltaRule(t *testing.T)         { eachMachine(t, devicetest.DeltaRule) }
func TestAttentionVariants(t *testing.T) { eachMachine(t, devicetest.AttentionVariants) }

// These shapes are large enough to be fetched ahead, and to be cut in every direction.
func TestMatMulOfManyBlocks(t *testing.T) {
	eachMachine(t, func(t *testing.T, d device.Device) {
		rng := rand.New(rand.NewPCG(5, 6))
		for _, shape := range testenv.Sample(4, [][3]int{
			{101, 139, 811}, {12, 230, 777}, {1200, 3, 790}, {49, 16, 1601}, {290, 65, 301}, {300, 13, 130}, {199, 1043, 333}, {200, 140, 704},
		}) {
			for transposed := range 4 {
				for _, in := range []ir.DType{ir.Float32, ir.BFloat16} {
					devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, 1, shape[0], shape[1], shape[2], in, transposed))
				}
			}
		}
	})
}

func TestAttentionOfManyHeadsAndBlocks(t *testing.T) {
	eachMachine(t, func(t *testing.T, d device.Device) {
		rng := rand.New(rand.NewPCG(7, 8))
		for _, k := range []plan.Attention{
			{Batch: 3, Queries: 50, Keys: 50, Heads: 12, KVHeads: 6, Size: 20, Causal: true},
			{Batch: 1, Queries: 107, Keys: 531, Heads: 1, KVHeads: 1, Size: 33, HasSpans: true, HasDropout: true},
			{Batch: 1, Queries: 331, Keys: 290, Heads: 1, KVHeads: 1, Size: 40, Causal: true, HasSpans: true, HasBias: true},
		} {
			for _, k.DType = range []ir.DType{ir.Float32, ir.BFloat16, ir.Float32, ir.BFloat16} {
				devicetest.AttentionCase(t, d, rng, k)
			}
		}
	})
}

// TestMoreSeeds is for changes to the kernels: SHERD_DENSE_SEEDS=5000 go test -run MoreSeeds.
func TestMoreSeeds(t *testing.T) {
	seeds, err := strconv.Atoi(cmp.Or(os.Getenv("SHERD_DENSE_SEEDS"), "10"))
	if err != nil {
		t.Fatal(err)
	}
	eachMachine(t, func(t *testing.T, d device.Device) {
		for seed := range seeds {
			rng := rand.New(rand.NewPCG(uint64(seed), 9))
			size := func(most float64) int { return int(math.Pow(most, math.Sqrt(rng.Float64()))) }
			flip := func() bool { return rng.IntN(2) == 0 }
			dtype := []ir.DType{ir.Float32, ir.BFloat16}[seed%2]
			m, n := size(300), size(300)
			devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, size(2.5), m, n, min(size(2500), 2e6/m/n), dtype, rng.IntN(4)))
			kvHeads := size(2.3)
			devicetest.AttentionCase(t, d, rng, plan.Attention{
				Batch: size(2.3), Queries: size(130), Keys: size(350), Heads: kvHeads * size(2.5), KVHeads: kvHeads, Size: size(80),
				DType: dtype, Causal: flip(), HasSpans: flip(), HasBias: flip(), HasDropout: flip(),
			})
		}
	})
}

func TestLongStrides(t *testing.T) {
	const far = routine.MaxStride/wordBytes + 1
	k := &plan.MatMul{
		Batch: 1, M: 2, N: 9, K: 5, In: ir.Float32, Out: ir.Float32,
		A: plan.Matrix{Row: far, Col: 1}, B: plan.Matrix{Row: 9, Col: 1}, C: plan.Matrix{Row: 9, Col: 1},
	}
	devicetest.MatMulCase(t, newStrictDevice(t, hostMachine(isa.Best().Dense())), rand.New(rand.NewPCG(1, 1)), k)
}

// The code for each ISA must assemble, whether or not this processor can run it.
func TestEveryISAAssembles(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 3))
	check := func(kernel Kernel, err error) {
		if err != nil {
			t.Fatal(err)
		}
		_ = kernel.Close()
	}
	if jit.Forbidden() != nil {
		t.Skip("this system has no executable memory")
	}
	targets := []*routine.Target{dotPairs.Target()}
	for _, set := range isa.All {
		targets = append(targets, set.Dense())
	}
	for i := range 28 * len(targets) {
		m, size := hostMachine(targets[i/4%len(targets)]), func() int { return 1 + rng.IntN(1<<rng.IntN(12)) }
		check(newProduct(devicetest.RandomMatMul(rng, 1, size(), size(), size(), ir.BFloat16, i%4), m))
		h := plan.Heads{Position: 200}
		check(newAttention(&plan.Attention{
			Batch: 1, Queries: size(), Keys: size(), Heads: 1, KVHeads: 1, Size: 1 + rng.IntN(200), DType: ir.BFloat16,
			Backward: i%2 == 0, HasBias: true, HasDropout: true, HasSinks: true, Cap: float32(i % 3),
			Q: h, K: h, V: h, Out: h, DOut: h, DQ: h, DK: h, DV: h,
		}, m))
	}
}

func TestRefusals(t *testing.T) {
	row := plan.Matrix{Row: 2, Col: 1}
	for want, k := range map[string]plan.MatMul{
		"no size may be zero": {Batch: 1, M: 2, N: 2, In: ir.Float32, Out: ir.Float32, A: row, B: row, C: row},
		"no product takes":    {Batch: 1, M: 2, N: 2, K: 2, In: ir.Float32, Out: ir.BFloat16, A: row, B: row, C: row},
		"dense rows":          {Batch: 1, M: 2, N: 2, K: 2, In: ir.Float32, Out: ir.Float32, A: plan.Matrix{Row: 4, Col: 2}, B: row, C: row},
	} {
		if _, err := NewMatMul(&k, isa.Best().Dense()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", k, err, want)
		}
	}
	for want, k := range map[string]plan.Attention{
		"no size may be zero": {Batch: 1, Queries: 1, Heads: 1, KVHeads: 1, Size: 1, DType: ir.Float32},
		"not a multiple":      {Batch: 1, Queries: 1, Keys: 1, Heads: 3, KVHeads: 2, Size: 1, DType: ir.Float32},
		"needs floats":        {Batch: 1, Queries: 1, Keys: 1, Heads: 1, KVHeads: 1, Size: 1, DType: ir.Int32},
	} {
		if _, err := NewAttention(&k, isa.Best().Dense()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", k, err, want)
		}
	}
}

func filled(t *testing.T, count int, x float32) ([]float32, device.Ptr) {
	address, err := pages.Map(int64(count * wordBytes))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pages.Unmap(address, int64(count*wordBytes)) })
	values := view[float32](address, count)
	for i := range values {
		values[i] = x
	}
	return values, device.Ptr(address)
}

func newTeam(t *testing.T, threads int) *pool.Team {
	p := pool.New(threads, pool.Options{Spin: 1})
	team := p.Acquire()
	t.Cleanup(func() {
		team.Release()
		p.Close()
	})
	return team
}

// A mask written as a large negative bias hides the scores of a row, but its probabilities still sum to one.
func TestGradientUnderLargeBias(t *testing.T) {
	const keys, size = 8, 4
	h := plan.Heads{Position: size}
	for _, set := range isa.Supported() {
		kernel, err := NewAttention(&plan.Attention{
			Batch: 1, Queries: 1, Keys: keys, Heads: 1, KVHeads: 1, Size: size, DType: ir.Float32, Scale: 1,
			HasBias: true, Backward: true, Q: h, K: h, V: h, Out: h, DOut: h, DQ: h, DK: h, DV: h,
		}, set.Dense())
		if err != nil {
			t.Fatal(err)
		}
		args, values := make([]device.Ptr, plan.AttnDV+1), make([][]float32, plan.AttnDV+1)
		for i := range args {
			values[i], args[i] = filled(t, keys*size, 1)
		}
		values[plan.AttnBias][0], values[plan.AttnStats][0] = -math.MaxFloat32, -math.MaxFloat32
		team := newTeam(t, 1)
		kernel.Run(team, args, 0, 0)
		if dV := values[plan.AttnDV]; slices.Min(dV) != 1.0/keys || slices.Max(dV) != 1.0/keys {
			t.Errorf("%v: the values' gradients are %v, want %v", set, dV, 1.0/keys)
		}
		if allocations := testing.AllocsPerRun(2000, func() { kernel.Run(team, args, 0, 0) }); allocations != 0 {
			t.Errorf("%v: a run allocates %v times", set, allocations)
		}
		_ = kernel.Close()
	}
}

// A NaN in one query must show in its own results, so that a diverging run is noticed, and in no other query's.
func TestNaNStaysInItsRow(t *testing.T) {
	const length, size, bad = 20, 8, 9
	h := plan.Heads{Position: size}
	for _, set := range isa.Supported() {
		for result, backward := range map[int]bool{plan.AttnOut: false, plan.AttnDQ: true} {
			kernel, err := NewAttention(&plan.Attention{
				Batch: 1, Queries: length, Keys: length, Heads: 1, KVHeads: 1, Size: size, DType: ir.Float32, Scale: 1,
				Causal: true, Backward: backward, Q: h, K: h, V: h, Out: h, DOut: h, DQ: h, DK: h, DV: h,
			}, set.Dense())
			if err != nil {
				t.Fatal(err)
			}
			args, values := make([]device.Ptr, plan.AttnDV+1), make([][]float32, plan.AttnDV+1)
			for i := range args {
				values[i], args[i] = filled(t, length*size, 1)
			}
			values[plan.AttnQ][bad*size] = float32(math.NaN())
			kernel.Run(newTeam(t, 1), args, 0, 0)
			for i, x := range values[result] {
				if math.IsNaN(float64(x)) != (i/size == bad) {
					t.Fatalf("%v, backward %v: query %d has %v", set, backward, i/size, x)
				}
			}
			_ = kernel.Close()
		}
	}
}

func TestLogSum(t *testing.T) {
	for x := float32(1); x < 1e9; x *= 1.001 {
		if got, want := float64(logSum(x)), math.Log(float64(x)); math.Abs(got-want) > 3e-7*want {
			t.Fatalf("log(%v) = %v, want %v", x, got, want)
		}
	}
	if !math.IsNaN(float64(logSum(float32(math.NaN())))) {
		t.Error("NaN is lost")
	}
}

func TestL2BytesMatchesLinux(t *testing.T) {
	text, err := os.ReadFile("/sys/devices/system/cpu/cpu0/cache/index2/size")
	if err != nil || runtime.GOARCH != "amd64" {
		t.Skip("needs Linux's list of an x86 processor's caches")
	}
	kib, err := strconv.Atoi(strings.TrimSuffix(string(text), "K\n"))
	if err != nil {
		t.Fatal(err)
	}
	// A processor with two kinds of core has two sizes.
	if got := hostMachine(&routine.Portable).l2Bytes >> 10; got > 4*kib || 4*got < kib {
		t.Errorf("got %d KiB, and Linux says %d", got, kib)
	}
}
