package cuda

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

var haloConvs = []plan.Conv{
	squareConv(ir.BFloat16, 20, 64, 64, 1, 56, 3, 1),
	varyingConv(convOf(ir.BFloat16, 14, 104, 40, 1, slide(61, 3, 1, 1, 0), slide(75, 3, 1, 1, 2))),
	convOf(ir.BFloat16, 2, 24, 136, 1, slide(3, 3, 1, 1, 3), ir.Slide{In: 301, Out: 300, Taps: 3, Stride: 1, Dilation: 1}),
	widenedConv(squareConv(ir.BFloat16, 3, 840, 712, 1, 13, 3, 1)), // with more pairs of slabs than a card has multiprocessors
	widenedConv(squareConv(ir.BFloat16, 9, 256, 256, 1, 28, 3, 1)), widenedConv(squareConv(ir.BFloat16, 70, 128, 192, 1, 7, 3, 1)),
}

// haloPlan has our kernels for Hopper run each op of a convolution that they can, whether or not that pays.
func haloPlan(t *testing.T, k plan.Conv) (*plan.Plan, [][]action) {
	p := convPlan(k)
	steps, err := lowerPlan(p, 90, false, nil)
	must(t, err)
	l := lowering{kernels: map[string]*kernel{}}
	for i, step := range p.Steps {
		h := emit.HaloOf(step.Kernel.(*plan.Conv))
		if h == nil {
			continue
		}
		p.ArenaBytes = max(p.ArenaBytes, int64(4*h.Parts*convElements(h.Conv)[2]))
		size := steps[i][0].size
		steps[i] = l.halo(h, [3]address(addressesOf(step.Args)), address{base: plan.ArenaBase})
		for n := range steps[i] {
			steps[i][n].steps, steps[i][n].size = []int{i}, size
		}
	}
	return p, steps
}

func TestHalosAreForHopperAndCompile(t *testing.T) {
	p := convPlan(squareConv(ir.BFloat16, 16, 64, 64, 1, 256, 3, 1))
	for arch, want := range map[emit.Arch]int{80: 0, 90: 3} {
		steps, err := lowerPlan(p, arch, false, nil)
		must(t, err)
		if got := len(slices.DeleteFunc(kernelsOf(steps), func(k *kernel) bool { return k.Maps == nil })); got != want {
			t.Errorf("sm_%d has %d such kernels", arch, got)
		}
	}
	if testenv.Effort(0, 1) > 0 {
		openCompiler(t)
		must(t, CompilePlan(p, "sm_90"))
	}
}

func TestHalosMatchTheirDefinition(t *testing.T) {
	for i, k := range haloConvs {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			d := openGPU(t, false)
			if d.arch() != 90 {
				t.Skip("the card is no Hopper")
			}
			p, steps := haloPlan(t, k)
			must(t, d.Do(func() error { return d.loadKernels(kernelsOf(steps)) }))
			loaded := d.newProgram(p, steps)
			checkConvs(t, d, loaded, k.Batch)
			for _, each := range kernelsOf(steps) { // as on a small card
				each.processors = 38
			}
			checkConvs(t, d, d.newProgram(p, steps), k.Batch)
			if k.Varies != plan.Fixed {
				checkConvs(t, d, loaded, 7)
				checkConvs(t, d, loaded, 1)
			}
		})
	}
}
