package cuda

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// results runs the attention, and returns its output, statistics and gradients.
func (a modelAttention) results(t *testing.T, d *testGPU, p *program) (all [3][]float32) {
	run := a.newRun(t, d)
	if a.offsets != nil {
		live := int(a.offsets[len(a.offsets)-1])
		run.Counts = []int{live}
		for _, base := range []int{baseQKV, baseDOut} {
			if row := a.elements(base) / a.length; live < a.length {
				dead := (a.length - live) * row
				must(t, d.Copy(run.Bases[base]+device.Ptr(2*live*row), noise(t, d, ir.BFloat16, dead, math.NaN(), math.NaN()), int64(2*dead)))
			}
		}
	}
	p.runAll(t, run)
	for i, base := range []int{baseOut, baseDQKV} {
		all[i] = readBFloat16(t, d, run.Bases[base], a.elements(base))
	}
	all[2] = read[float32](t, d, run.Bases[baseStats], a.elements(baseStats))
	return all
}

func readBFloat16(t *testing.T, d *testGPU, p device.Ptr, count int) (values []float32) {
	for _, bits := range read[uint16](t, d, p, count) {
		values = append(values, ir.FromBFloat16(bits))
	}
	return values
}

func usesCuDNN(step []action) bool { return step[len(step)-1].fused != nil }

func relativeError(got, want []float32) float64 {
	var difference, size float64
	for i, x := range want {
		difference, size = difference+float64((got[i]-x)*(got[i]-x)), size+float64(x*x)
	}
	return math.Sqrt(difference / size)
}

// The conformance suite checks our own kernels against float64, but is too small to reach cuDNN.
func TestCuDNNAgreesWithOwnKernels(t *testing.T) {
	t.Setenv("SHERD_CACHE", t.TempDir())
	for _, a := range []modelAttention{
		causalAttention(2, 1024, 3, 3, 64), causalAttention(1, 1000, 9, 3, 64), causalAttention(40, 77, 10, 2, 16),
		causalAttention(3, 900, 1, 1, 128).twoWay(), causalAttention(4, 2048, 32, 8, 64),
		causalAttention(2, 1500, 4, 2, 64).within(200), causalAttention(1, 1024, 4, 1, 256),
		causalAttention(2, 1000, 4, 2, 256), causalAttention(2, 1280, 4, 2, 192).within(300), causalAttention(3, 1000, 4, 4, 128),
		packedAttention(9, 9, 300, 1024, 4, 4, 64), packedAttention(32, 64, 300, 2048, 32, 8, 96),
		packedAttention(200, 256, 10, 500, 16, 16, 128), packedAttention(12, 16, 300, 2048, 4, 1, 256),
		packedAttention(12, 16, 300, 1000, 8, 2, 32).within(100), packedAttention(12, 16, 200, 512, 6, 6, 80).twoWay(),
	} {
		t.Run(fmt.Sprint(a), func(t *testing.T) {
			t.Parallel()
			// The second device restores the plans that the first one built.
			for range 2 {
				d := openGPU(t, false)
				p := d.load(t, a.plan())
				ownGradient := a.size > 128 && (a.offsets != nil || a.length%128 != 0)
				if !usesCuDNN(p.steps[0]) || usesCuDNN(p.steps[1]) == ownGradient {
					t.Fatalf("cuDNN was not used where it should be: %q", d.notices)
				}
				got, want := a.results(t, d, p), a.results(t, d, d.loadWithoutCuDNN(t, a.plan()))
				for i, name := range []string{"output", "gradient", "statistics"} {
					if e := relativeError(got[i], want[i]); !(e < []float64{0.005, 0.005, 1e-5}[i]) {
						t.Errorf("the %s differs by %g", name, e)
					}
				}
			}
		})
	}
}

func TestPackedKernelsAgreeWithGeneralOnes(t *testing.T) {
	tiny := causalAttention(1, 3, 32, 8, 64)
	tiny.offsets = []int32{0, 0, 1, 3}
	for _, a := range []modelAttention{
		packedAttention(14, 64, 300, 2048, 32, 8, 64), packedAttention(200, 256, 10, 500, 16, 8, 128), tiny,
		packedAttention(12, 16, 300, 2048, 6, 2, 128).within(100), packedAttention(3, 3, 6000, 9000, 7, 1, 64).within(1000),
	} {
		t.Run(fmt.Sprint(a), func(t *testing.T) {
			t.Parallel()
			d := openGPU(t, false)
			if d.arch() != 90 {
				t.Skip("only sm_90 has these kernels")
			}
			a.length += 1000 // rows past the count
			p := a.plan()
			for _, step := range p.Steps {
				step.Kernel.(*plan.Attention).Varies = plan.Positions
			}
			packed := d.load(t, p)
			if !strings.HasPrefix(packed.steps[1][2].kernel.Name, "packed") {
				t.Fatal("the step has other kernels")
			}
			got, again, want := a.results(t, d, packed), a.results(t, d, packed), a.results(t, d, d.loadGeneral(t, p))
			for i, name := range []string{"output", "gradient", "statistics"} {
				live := len(got[i]) / a.length * (a.length - 1000)
				if e := relativeError(got[i][:live], want[i][:live]); !(e < []float64{0.005, 0.005, 1e-5}[i]) {
					t.Errorf("the %s differs by %g", name, e)
				}
				if !slices.Equal(got[i], again[i]) || !slices.Equal(got[i][live:], want[i][live:]) {
					t.Errorf("the %s differs between runs, or has rows past the count", name)
				}
			}
		})
	}
}

// A tile's unused keys score zero, which overflows beside scores that are all far below zero unless they are masked.
func TestCuDNNMasksTheEndOfATile(t *testing.T) {
	d, a := openGPU(t, false), causalAttention(3, 900, 2, 2, 64).twoWay()
	loaded, run := d.load(t, a.plan()), a.newRun(t, d)
	qkv := make([]uint16, a.elements(baseQKV))
	for i := range qkv {
		qkv[i] = ir.ToBFloat16([]float32{-4, 4, float32(i % 7)}[i/(a.heads*a.size)%3])
	}
	must(t, d.Write(run.Bases[baseQKV], bytesOf(qkv)))
	loaded.runAll(t, run)
	d.expectSilence(t)
	for i, bits := range read[uint16](t, d, run.Bases[baseDQKV], a.elements(baseDQKV)) {
		if x := ir.FromBFloat16(bits); !(x > -1e6 && x < 1e6) {
			t.Fatalf("element %d of the gradient is %v", i, x)
		}
	}
}

func TestFaultyReleasesOfCuDNNAreNotAsked(t *testing.T) {
	forward, backward, packed := &plan.Attention{Size: 64}, &plan.Attention{Size: 64, Backward: true}, &plan.Attention{Size: 64, Examples: 2}
	for release, want := range map[int][3]bool{
		90100: {true, false, false}, 90501: {true, false, false}, 90600: {true, true, true},
		91000: {}, 91001: {}, 91002: {true, true, true}, 91400: {true, true, true},
	} {
		for i, k := range []*plan.Attention{forward, backward, packed} {
			if limit := limitOf(release); (limit == nil || !limit.covers(k)) != want[i] {
				t.Errorf("release %d is asked for %+v: %t", release, k, !want[i])
			}
		}
	}
}

func TestDeterministicAttentionRepeats(t *testing.T) {
	d, a := openGPU(t, true), causalAttention(8, 1024, 12, 4, 64)
	p := d.load(t, a.plan())
	want := a.results(t, d, p)
	for range 2 {
		if got := a.results(t, d, p); !slices.Equal(got[0], want[0]) || !slices.Equal(got[1], want[1]) {
			t.Fatal("two runs differ")
		}
	}
}

func TestDeclinedAttentionIsSaidOnce(t *testing.T) {
	d := openGPU(t, false)
	for _, length := range []int{1024, 2048} {
		p := causalAttention(2, length, 2, 2, 20).plan()
		d.load(t, &plan.Plan{Steps: p.Steps[:1], Bases: p.Bases})
	}
	if len(d.notices) != 1 || !strings.Contains(d.notices[0], "heads of size 20") {
		t.Errorf("the device said %q", d.notices)
	}
}
