package dense

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// The tests of ops hold this processor's results to PyTorch's. Here the blocks are those of wider vectors, and of more threads.
func TestConvolutionsInOtherBlocks(t *testing.T) {
	same, strided := ir.Slide{In: 11, Out: 11, Taps: 3, Stride: 1, Dilation: 1, Before: 1}, ir.Slide{In: 9, Out: 5, Taps: 3, Stride: 2, Dilation: 1, Before: 1}
	dilated := ir.Slide{In: 11, Out: 11, Taps: 3, Stride: 1, Dilation: 3, Before: 3}
	one, five, random := newTeam(t, 1), newTeam(t, 5), rand.New(rand.NewPCG(1, 2))
	for _, k := range []plan.Conv{
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{same, same}, Groups: 1}, Batch: 1, Inputs: 17, Outputs: 70},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{strided, same}, Groups: 1}, Batch: 1, Inputs: 70, Outputs: 19},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{same, strided}, Groups: 83}, Batch: 2, Inputs: 83, Outputs: 83},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{dilated, same}, Groups: 1}, Batch: 1, Inputs: 16, Outputs: 19},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{strided, strided}, Groups: 150}, Batch: 1, Inputs: 150, Outputs: 150},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{strided, strided}, Groups: 1}, Batch: 7, Inputs: 5, Outputs: 32},
		{Stencil: ir.Stencil{Slides: [2]ir.Slide{same, strided}, Groups: 2}, Batch: 40, Inputs: 4, Outputs: 6},
	} {
		h, w := k.Slides[0], k.Slides[1]
		sizes := [...]int{ir.ConvInput: k.Batch * h.In * w.In * k.Inputs, ir.ConvOutput: k.Batch * h.Out * w.Out * k.Outputs, ir.ConvWeight: weightBytes(&k) / wordBytes}
		for _, k.Op = range []ir.Op{ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad} {
			k.In, k.Out = ir.Float32, ir.Float32
			roles, workspace := k.Op.ConvRoles(), convWorkspace(&k)/wordBytes
			operands := make([]float32, sizes[roles[0]]+sizes[roles[1]])
			for i := range operands {
				operands[i] = float32(random.IntN(9) - 4) // every sum is exact
			}
			var want []float32
			for i, target := range []*routine.Target{isa.Best().Dense(), {Lanes: 16, Registers: 32, TileCols: 64}} {
				kernel, err := NewConv(&k, target, isa.Best().Loops())
				if err != nil {
					t.Fatal(err)
				}
				const guard = 64
				memory := slices.Concat(operands, slices.Repeat([]float32{float32(math.NaN())}, sizes[roles[2]]+workspace), make([]float32, guard))
				place := func(i int) device.Ptr { return device.Ptr(unsafe.Pointer(&memory[i])) }
				end, team := len(operands)+sizes[roles[2]], one
				if i > 0 {
					team = five
				}
				kernel.Run(team, []device.Ptr{place(0), place(sizes[roles[0]]), place(len(operands))}, place(end), 0)
				runtime.KeepAlive(memory)
				got := slices.Concat(memory[len(operands):end], memory[end+workspace:])
				if i == 0 {
					want = slices.Concat(got[:len(got)-guard], make([]float32, guard))
				}
				if err := kernel.Close(); err != nil || !slices.Equal(got, want) {
					t.Errorf("%+v with %d lanes: the results differ, or the workspace is too small; %v", k, target.Lanes, err)
				}
			}
			for _, set := range isa.All { // even one that cannot run here must assemble
				if kernel, err := NewConv(&k, set.Dense(), set.Loops()); !isa.Refused() && (err != nil || kernel.Close() != nil) {
					t.Errorf("%+v on %s: %v", k, set, err)
				}
			}
		}
	}
}
