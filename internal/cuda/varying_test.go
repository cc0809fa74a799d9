package cuda

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// varyingIncrement adds one to the live rows of a base.
func varyingIncrement(base, count, bound int) plan.Step {
	step := addStep([2]int{base, 0}, [2]int{base, 0}, 1)
	k := step.Kernel.(*plan.Loop)
	k.Rows, k.RowsVary, step.Count = []int{bound}, true, count
	for i := range k.Args {
		k.Args[i].Strides, step.Args[i].High = loop.Strides{Rows: []int{rowFloats}, Col: 1}, int64(4*rowFloats*bound)
	}
	return step
}

func TestVaryingKernelsCompile(t *testing.T) {
	openCompiler(t)
	repacked := productStep([3]int{1, 2, 3}, 1025, 1025, 1025, ir.BFloat16, ir.Float32, 1, 1)
	repacked.Kernel.(*plan.MatMul).Varies = plan.Rows
	scatter := &plan.Scatter{Outer: 1, Size: 9, Count: 99, Inner: 4, DType: ir.Float32, Add: true, Varies: plan.Positions}
	must(t, CompilePlan(planOf(4, varyingIncrement(1, 0, 9), varyingIncrement(2, 0, 9), repacked,
		plan.Step{Kernel: scatter, Args: make([]plan.Arg, 3)}), "sm_90"))
}

func TestALongBatchIsCutAtItsLiveSize(t *testing.T) {
	step := productStep([3]int{1, 2, 3}, 2, 2, 2, ir.Float32, ir.Float32, 0, 1)
	k := step.Kernel.(*plan.MatMul)
	k.Batch, k.Varies, k.C.Batch = 70_000, plan.Batch, 4
	steps, err := lowerPlan(planOf(4, step), 90, false, nil)
	must(t, err)
	for _, live := range []int{1, mostMatrices, mostMatrices + 1, k.Batch} {
		done := 0
		for _, a := range steps[0] {
			if call, hasWork := a.product.at(live); hasWork && a.addresses[2].offset == int64(16*done) {
				done += call.Batch
			}
		}
		if done != live {
			t.Errorf("the calls cover %d of %d matrices", done, live)
		}
	}
}

// Launches share a batch only if they share a count, and a graph serves only the counts that it was captured with.
func TestGraphsFollowTheirCounts(t *testing.T) {
	const bound, rounds = 300, 3
	d := openGPU(t, false)
	var steps []plan.Step
	for range rounds {
		steps = append(steps, varyingIncrement(0, 0, bound), varyingIncrement(1, 0, bound), varyingIncrement(2, 1, bound))
	}
	p, want := d.load(t, planOf(3, steps...)), map[device.Ptr][]float32{}
	var places []device.Ptr
	for i := range 4 {
		places = append(places, noise(t, d, ir.Float32, bound*rowFloats, 0, 0))
		want[places[i]] = make([]float32, bound*rowFloats)
	}
	for _, counts := range [][]int{{17, 5}, {17, 0}, {0, 0}, {bound, 1}, {17, 5}} {
		for turn := range 4 {
			run := &device.Run{Bases: []device.Ptr{places[turn], places[(turn+1)%4], places[(turn+2)%4]}, Counts: counts}
			p.runAll(t, run)
			for base, place := range run.Bases {
				for i := range counts[base/2] * rowFloats {
					want[place][i] += rounds
				}
			}
		}
	}
	for place, values := range want {
		if !slices.Equal(read[float32](t, d, place, len(values)), values) {
			t.Error("some rows were missed, or were not live")
		}
	}
	if s := p.segments[0]; len(s.actions) != 2*rounds || len(s.stretches[0].captured) != 4 {
		t.Errorf("there are %d launches and %d graphs", len(s.actions), len(s.stretches[0].captured))
	}
	for message, counts := range map[string][]int{"has 1 counts": {1}, "bound of 300": {1, bound + 1}} {
		if err := p.Run(&device.Run{Bases: places, Counts: counts}, 0, len(steps)); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("got %v, want an error with %q", err, message)
		}
	}
	d.expectSilence(t)
}

// A long plan's products are timed at some sizes, and their algorithms then meet others.
func TestTunedProductsTakeEverySize(t *testing.T) {
	const bound, in, out = 6000, 512, 1536
	d, bases := openGPU(t, false), [3]int{1, 2, 3}
	for _, extent := range []plan.Extent{plan.Rows, plan.Depth} {
		at := func(n int) plan.Step { return productStep(bases, n, out, in, ir.BFloat16, ir.Float32, 2, 1) }
		if extent == plan.Depth {
			at = func(n int) plan.Step { return productStep(bases, out, in, n, ir.BFloat16, ir.Float32, 1, 1) }
		}
		step := at(bound)
		step.Kernel.(*plan.MatMul).Varies = extent
		p, operands := d.load(t, planOf(4, slices.Repeat([]plan.Step{step}, fewestTunedSteps)...)), noise(t, d, ir.BFloat16, bound*out, -1, 1)
		for _, live := range []int{1, 1025, 2047, 3001, 4097, bound} {
			var results [2][]float32
			for i, each := range []*program{p, d.load(t, planOf(4, at(live)))} {
				result := noise(t, d, ir.Float32, bound*out, 0, 0)
				must(t, each.Run(&device.Run{Bases: []device.Ptr{0, operands, operands, result}, Counts: []int{live}}, 0, 1))
				results[i] = read[float32](t, d, result, bound*out)
			}
			if e := relativeError(results[0], results[1]); !(e < 1e-5) {
				t.Errorf("extent %d at %d differs by %g", extent, live, e)
			}
		}
	}
	d.expectSilence(t)
}

// varying returns the plan whose bound is this attention's length, or else its batch.
func (a modelAttention) varying() *plan.Plan {
	p := a.plan()
	for _, step := range p.Steps {
		step.Kernel.(*plan.Attention).Varies = plan.Positions
		if a.offsets == nil {
			step.Kernel.(*plan.Attention).Varies = plan.Batch
		}
	}
	return planOf(p.Bases, p.Steps...)
}

// cut keeps the first positions of packed examples, or else the first elements of the batch.
func (a modelAttention) cut(live int) modelAttention {
	if a.offsets == nil {
		a.batch = live
		return a
	}
	a.length, a.offsets = live, slices.Clone(a.offsets)
	for i := range a.offsets {
		a.offsets[i] = min(a.offsets[i], int32(live))
	}
	return a
}

func TestCuDNNKeepsToLiveRows(t *testing.T) {
	for _, bound := range []modelAttention{
		packedAttention(16, 32, 300, 2048, 32, 8, 32), packedAttention(9, 9, 300, 1024, 4, 4, 64), packedAttention(2, 2, 3000, 9000, 16, 8, 96),
		packedAttention(12, 16, 300, 1000, 8, 2, 32).within(100), causalAttention(11, 512, 4, 2, 64), causalAttention(7, 333, 4, 4, 128),
	} {
		t.Run(fmt.Sprint(bound), func(t *testing.T) {
			t.Parallel()
			d, varying := openGPU(t, false), bound.varying()
			p, most := d.load(t, varying), liveSizeOf(&varying.Steps[0]).bound
			if !usesCuDNN(p.steps[0]) || !usesCuDNN(p.steps[1]) {
				t.Fatalf("cuDNN was not used: %q", d.notices)
			}
			for _, live := range []int{most, 2, most/2 | 1, most - 1} {
				a := bound.cut(live)
				exact, run := a.newRun(t, d), &device.Run{Counts: []int{live}}
				d.loadWithoutCuDNN(t, a.plan()).runAll(t, exact)
				poison := func(bytes int) device.Ptr { return noise(t, d, ir.BFloat16, bytes/2, math.NaN(), math.NaN()) }
				run.Bases = append(run.Bases, poison(int(varying.ArenaBytes)+4))
				for base := baseQKV; base <= baseDQKV; base++ {
					run.Bases = append(run.Bases, poison(4*bound.elements(base)))
					if base == baseQKV || base == baseDOut {
						must(t, d.Copy(run.Bases[base], exact.Bases[base], int64(2*a.elements(base))))
					}
				}
				run.Bases = append(run.Bases, exact.Bases[baseOffsets])
				p.runAll(t, run)
				for _, base := range []int{baseOut, baseDQKV} {
					got := readBFloat16(t, d, run.Bases[base], bound.elements(base))
					if e := relativeError(got, readBFloat16(t, d, exact.Bases[base], a.elements(base))); !(e < 0.005) {
						t.Errorf("at %d, base %d differs by %g", live, base, e)
					}
					if slices.ContainsFunc(got[a.elements(base):], func(x float32) bool { return !math.IsNaN(float64(x)) }) {
						t.Errorf("at %d, a dead row of base %d was written", live, base)
					}
				}
			}
		})
	}
}
