package cuda

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/devicetest"
)

func TestConformance(t *testing.T) {
	suites := map[string]func(*testing.T, device.Device){
		"Memory": devicetest.Memory, "Runs": devicetest.Runs, "Primitives": devicetest.Primitives,
		"TypicalLoops": devicetest.TypicalLoops, "Scatter": devicetest.Scatter, "Scan": devicetest.Scan,
		"MatMul": devicetest.MatMul, "Attention": devicetest.Attention, "AttentionDropout": devicetest.AttentionDropout,
		"VaryingLoops": devicetest.VaryingLoops, "VaryingMatMul": devicetest.VaryingMatMul, "VaryingRuns": devicetest.VaryingRuns,
		"VaryingAttention": devicetest.VaryingAttention, "VaryingAttentionDropout": devicetest.VaryingAttentionDropout,
		"VaryingScatter": devicetest.VaryingScatter, "AttentionVariants": devicetest.AttentionVariants, "DeltaRule": devicetest.DeltaRule,
		"LargeDeltaRule": devicetest.LargeDeltaRule, "LargeAttention": devicetest.LargeAttention, "PaddedAttention": devicetest.PaddedAttention,
		"LearnedBias": devicetest.LearnedBias,
		"SameBits":    func(t *testing.T, d device.Device) { devicetest.SameBits(t, d, d, 40) },
		"Collectives": func(t *testing.T, d device.Device) {
			devicetest.Collectives(t, d, func(dst, src device.Ptr, bytes int64, stream uintptr) error {
				return d.(*testGPU).driver.Copy(uintptr(dst), uintptr(src), bytes, nv.Stream(stream))
			})
		},
	}
	for part := range 5 {
		suites[fmt.Sprint("RandomLoops", part)] = func(t *testing.T, d device.Device) { devicetest.RandomLoops(t, d, 1+100*part, 100) }
	}
	for name, suite := range suites {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// The suite for scatters compares bits.
			suite(t, openGPU(t, strings.HasSuffix(name, "Scatter")))
		})
	}
}

// smallCard runs the kernels that are meant for sm_86, which has the least shared memory and none of Hopper's products.
type smallCard struct{ *testGPU }

func (d smallCard) Load(p *plan.Plan) (device.Program, error) {
	steps, err := lowerPlan(p, 86, false, nil)
	if err == nil {
		err = d.Do(func() error { return d.loadKernels(kernelsOf(steps)) })
	}
	return d.newProgram(p, steps), err
}

func TestKernelsOfSmallCards(t *testing.T) {
	d := smallCard{openGPU(t, false)}
	t.Run("DeltaRule", func(t *testing.T) { devicetest.LargeDeltaRule(t, d) })
	t.Run("Attention", func(t *testing.T) { devicetest.LargeAttention(t, d) })
}

// Only large products are repacked and trimmed, and only long batches are cut.
func TestLargeOddProducts(t *testing.T) {
	for transposed := range 4 {
		t.Run(fmt.Sprint(transposed), func(t *testing.T) {
			t.Parallel()
			d, rng := openGPU(t, false), rand.New(rand.NewPCG(4, uint64(transposed)))
			devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, 1, 1025, 1027, 1029, ir.BFloat16, transposed))
			devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, 3, 1031, 523, 701, ir.BFloat16, transposed))
			devicetest.MatMulCase(t, d, rng, devicetest.RandomMatMul(rng, 70_000, 2, 3, 4, ir.Float32, transposed))
			devicetest.MatMulCase(t, d, rng, roundedOnce(devicetest.RandomMatMul(rng, 1, 1025, 1027, 1029, ir.Float16, transposed)))
		})
	}
}

// roundedOnce gives a product a float32 result. A narrow one with a trimmed depth rounds twice; see piece.cut.
func roundedOnce(k *plan.MatMul) *plan.MatMul {
	k.Out = ir.Float32
	return k
}

func TestLargeVaryingProducts(t *testing.T) {
	for transposed := range 4 {
		for _, extent := range []plan.Extent{plan.Rows, plan.Depth, plan.Batch} {
			t.Run(fmt.Sprint(transposed, "_", extent), func(t *testing.T) {
				t.Parallel()
				d, rng := openGPU(t, false), rand.New(rand.NewPCG(5, uint64(transposed)))
				k, sizes := roundedOnce(devicetest.RandomMatMul(rng, 2, 1031, 763, 701, ir.BFloat16, transposed)), []int{1, 201}
				if extent == plan.Batch {
					k.Varies = extent
					devicetest.VaryingMatMulCase(t, d, rng, k, 1)
					k, sizes = devicetest.RandomMatMul(rng, 70_000, 2, 3, 4, ir.Float32, transposed), []int{5, mostMatrices, 40_000}
				}
				k.Varies = extent
				devicetest.VaryingMatMulCase(t, d, rng, k, sizes...)
			})
		}
	}
}
