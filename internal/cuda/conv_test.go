package cuda

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

func slide(in, taps, stride, dilation, padding int) ir.Slide {
	return ir.Slide{In: in, Out: (in+2*padding-(taps-1)*dilation-1)/stride + 1, Taps: taps, Stride: stride, Dilation: dilation, Before: padding}
}

func convOf(dtype ir.DType, batch, inputs, outputs, groups int, h, w ir.Slide) plan.Conv {
	return plan.Conv{Stencil: ir.Stencil{Slides: [2]ir.Slide{h, w}, Groups: groups}, Batch: batch, Inputs: inputs, Outputs: outputs, In: dtype, Out: dtype}
}

func squareConv(dtype ir.DType, batch, inputs, outputs, groups, side, taps, stride int) plan.Conv {
	s := slide(side, taps, stride, 1, (taps-1)/2)
	return convOf(dtype, batch, inputs, outputs, groups, s, s)
}

func varyingConv(k plan.Conv) plan.Conv {
	k.Varies = plan.Batch
	return k
}

func widenedConv(k plan.Conv) plan.Conv {
	k.Out = ir.Float32
	return k
}

// convPlan has a step for each op of a convolution. Step i has the bases from 1+3*i.
func convPlan(k plan.Conv) *plan.Plan {
	var steps []plan.Step
	for i, op := range []ir.Op{ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad} {
		k.Op = op
		step := plan.Step{Kernel: new(k)}
		for n, elements := range convElements(&k) {
			step.Args = append(step.Args, span(1+3*i+n, 0, elements*[]ir.DType{k.In, k.In, k.Out}[n].Size(), n == 2))
		}
		steps = append(steps, step)
	}
	return planOf(10, steps...)
}

// convRun has NaN in the results, the workspace and the images past the live ones.
func convRun(t testing.TB, d *testGPU, p *plan.Plan, live int) *device.Run {
	nan := math.NaN()
	run := &device.Run{Bases: []device.Ptr{noise(t, d, ir.BFloat16, int(p.ArenaBytes/2)+2, nan, nan)}, Counts: []int{live}}
	for _, step := range p.Steps {
		k := step.Kernel.(*plan.Conv)
		for n, elements := range convElements(k) {
			dtype := []ir.DType{k.In, k.In, k.Out}[n]
			run.Bases = append(run.Bases, noise(t, d, dtype, elements, nan, nan))
			if k.Op.ConvRoles()[n] != ir.ConvWeight {
				elements = elements / k.Batch * live
			}
			if n < 2 {
				must(t, d.Copy(run.Bases[len(run.Bases)-1], noise(t, d, dtype, elements, -1, 1), int64(elements*dtype.Size())))
			}
		}
	}
	return run
}

func convTensors(t *testing.T, d *testGPU, k *plan.Conv, bases []device.Ptr) (tensors [3][]float32) {
	for n, role := range k.Op.ConvRoles() {
		if []ir.DType{k.In, k.In, k.Out}[n] == ir.BFloat16 {
			tensors[role] = readBFloat16(t, d, bases[n], convElements(k)[n])
		} else {
			tensors[role] = read[float32](t, d, bases[n], convElements(k)[n])
		}
	}
	return tensors
}

// convAt is one element of an op's result, by the definition.
func convAt(k *plan.Conv, tensors [3][]float32, live, at int) float32 {
	h, w, inputs, outputs := k.Slides[0], k.Slides[1], k.Inputs/k.Groups, k.Outputs/k.Groups
	roles, sum := k.Op.ConvRoles(), 0.0
	term := func(image, row, col, output, input, tap int) {
		i, j := row*h.Stride-h.Before+tap/w.Taps*h.Dilation, col*w.Stride-w.Before+tap%w.Taps*w.Dilation
		places := [3]int{
			ir.ConvInput: ((image*h.In+i)*w.In+j)*k.Inputs + output/outputs*inputs + input, ir.ConvOutput: ((image*h.Out+row)*w.Out+col)*k.Outputs + output,
			ir.ConvWeight: (output*inputs+input)*k.Taps() + tap,
		}
		if min(i, j, row, col) >= 0 && i < h.In && j < w.In && row < h.Out && col < w.Out && places[roles[2]] == at {
			sum += float64(tensors[roles[0]][places[roles[0]]]) * float64(tensors[roles[1]][places[roles[1]]])
		}
	}
	switch k.Op {
	case ir.Conv:
		for n, pixel := 0, at/k.Outputs; n < inputs*k.Taps(); n++ {
			term(pixel/w.Out/h.Out, pixel/w.Out%h.Out, pixel%w.Out, at%k.Outputs, n/k.Taps(), n%k.Taps())
		}
	case ir.ConvTransposed:
		for n, pixel := 0, at/k.Inputs; n < outputs*k.Taps(); n++ {
			tap := n % k.Taps()
			row, col := (pixel/w.In%h.In+h.Before-tap/w.Taps*h.Dilation)/h.Stride, (pixel%w.In+w.Before-tap%w.Taps*w.Dilation)/w.Stride
			term(pixel/w.In/h.In, row, col, at%k.Inputs/inputs*outputs+n/k.Taps(), at%inputs, tap)
		}
	default:
		for pixel := range live * h.Out * w.Out {
			term(pixel/w.Out/h.Out, pixel/w.Out%h.Out, pixel%w.Out, at/k.Taps()/inputs, at/k.Taps()%inputs, at%k.Taps())
		}
	}
	return float32(sum)
}

func checkConvs(t *testing.T, d *testGPU, p *program, live int) {
	run := convRun(t, d, p.plan, live)
	p.runAll(t, run)
	for i, step := range p.plan.Steps {
		k := step.Kernel.(*plan.Conv)
		tensors := convTensors(t, d, k, run.Bases[1+3*i:])
		result := tensors[k.Op.ConvRoles()[2]]
		written := len(result)
		if k.Op != ir.ConvWeightGrad {
			written = written / k.Batch * live
		}
		isNaN := func(x float32) bool { return x != x }
		if slices.ContainsFunc(result[:written], isNaN) || slices.ContainsFunc(result[written:], func(x float32) bool { return !isNaN(x) }) {
			t.Errorf("%s at %d has written other elements than its live ones", k.Op, live)
		}
		var got, want []float32
		for n := range 300 {
			at := ((written - 1) + n*n*7919) % written
			got, want = append(got, result[at]), append(want, convAt(k, tensors, live, at))
		}
		limit := 2e-6 // TF32 would be 100 times further off
		if slices.ContainsFunc(p.steps[i], func(a action) bool { return a.kernel != nil && a.kernel.Maps != nil }) {
			limit = 2e-5 // tensor cores truncate their sums
		}
		if k.Out == ir.BFloat16 || k.In == ir.BFloat16 && slices.ContainsFunc(p.steps[i], func(a action) bool { return a.fused != nil }) {
			limit = 3e-3
		}
		if e := relativeError(got, want); !(e < limit) {
			t.Errorf("%s at %d differs by %g", k.Op, live, e)
		}
	}
}

var (
	libraryConvs = []plan.Conv{
		squareConv(ir.BFloat16, 8, 64, 96, 1, 28, 3, 1), squareConv(ir.Float32, 8, 64, 96, 1, 28, 3, 2),
		widenedConv(squareConv(ir.BFloat16, 16, 3, 64, 1, 64, 7, 2)), squareConv(ir.BFloat16, 32, 128, 256, 32, 28, 3, 1),
		convOf(ir.BFloat16, 9, 70, 50, 2, slide(41, 3, 2, 2, 3), slide(50, 5, 1, 3, 0)),
		convOf(ir.Float32, 7, 96, 128, 1, slide(1, 1, 1, 1, 0), ir.Slide{In: 500, Out: 500, Taps: 4, Stride: 1, Dilation: 1, Before: 1}),
		varyingConv(widenedConv(squareConv(ir.BFloat16, 12, 64, 64, 1, 32, 4, 2))),
	}
	ownConvs = []plan.Conv{
		squareConv(ir.BFloat16, 5, 96, 96, 96, 28, 7, 1), varyingConv(squareConv(ir.Float32, 12, 37, 37, 37, 23, 3, 2)),
		convOf(ir.Float32, 3, 6, 6, 6, slide(19, 2, 3, 2, 2), slide(70, 5, 1, 3, 9)), varyingConv(squareConv(ir.Float32, 9, 6, 9, 3, 11, 3, 3)),
	}
)

func TestConvsMatchTheirDefinition(t *testing.T) {
	for i, k := range slices.Concat(libraryConvs, ownConvs) {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			lives := []int{k.Batch}
			if k.Varies != plan.Fixed {
				lives = append(lives, 7, 1)
			}
			// The third device restores the plans that the second one has kept.
			for round, deterministic := range []bool{true, false, false} {
				d := openGPU(t, deterministic)
				p := d.load(t, convPlan(k))
				d.expectSilence(t)
				if usesLibrary := slices.ContainsFunc(p.steps[0], func(a action) bool { return a.fused != nil }); usesLibrary != (i < len(libraryConvs)) {
					t.Errorf("cuDNN is used: %t", usesLibrary)
				}
				for _, live := range lives {
					checkConvs(t, d, p, live)
					if round == 0 {
						checkConvs(t, d, d.loadWithoutCuDNN(t, convPlan(k)), live)
					}
				}
			}
		})
	}
}

func TestDeterministicConvsRepeat(t *testing.T) {
	d := openGPU(t, true)
	p := d.load(t, convPlan(squareConv(ir.Float32, 32, 32, 48, 1, 56, 3, 2)))
	var first [3][3][]float32
	for round := range 3 {
		run := convRun(t, d, p.plan, 32)
		p.runAll(t, run)
		for i, step := range p.plan.Steps {
			k := step.Kernel.(*plan.Conv)
			if got, role := convTensors(t, d, k, run.Bases[1+3*i:]), k.Op.ConvRoles()[2]; round == 0 {
				first[i] = got
			} else if !slices.Equal(got[role], first[i][role]) {
				t.Errorf("two runs of %s differ", k.Op)
			}
		}
	}
}
