package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// convolves leaves to the decomposition what is no more than a product: a filter of one tap, and patches that do not
// overlap, of channels too few to be read in place.
func convolves(k *plan.Conv) bool {
	h, w := k.Slides[0], k.Slides[1]
	arePatches := h.Taps <= h.Stride && w.Taps <= w.Stride && k.Inputs%8 != 0
	return emit.Convolves(k.In) && (k.Groups > 1 || !k.IsPointwise() && !arePatches)
}

// prefersOwn reports whether our own kernels are the better choice. Below some work, cuDNN would never repay its start.
func prefersOwn(k *plan.Conv) bool { return emit.IsDepthwise(k) || k.Terms() < 1<<26 }

// convElements has the size of a convolution's operands, and then that of its result.
func convElements(k *plan.Conv) (elements [3]int) {
	h, w := k.Slides[0], k.Slides[1]
	for i, role := range k.Op.ConvRoles() {
		elements[i] = [...]int{
			ir.ConvInput: k.Batch * h.In * w.In * k.Inputs, ir.ConvOutput: k.Batch * h.Out * w.Out * k.Outputs,
			ir.ConvWeight: k.Outputs * k.Taps() * k.Inputs / k.Groups,
		}[role]
	}
	return elements
}

// convScratch is the parts of a step's workspace, in their order.
type convScratch struct {
	filters int // the weight with its channels last
	results int // the terms of the weight's gradient, or an image before it is widened
	library int // for cuDNN, if the device's scratch is not enough
}

func scratchOf(k *plan.Conv) (s convScratch) {
	elements := convElements(k)
	if k.Op == ir.ConvWeightGrad {
		s.results = 4 * elements[2] * emit.ConvParts(k)
	} else if k.Taps() > 1 {
		s.filters = elements[1] * k.In.Size()
	}
	if !prefersOwn(k) {
		if k.Op == ir.ConvWeightGrad {
			s.results = max(s.results, len(portionsOf(k))*partBytes(k))
		} else if k.Out != k.In {
			s.results = elements[2] * k.In.Size()
		}
		s.library = cuDNNConvWorkspace(k)
	}
	if k.Op == ir.ConvWeightGrad {
		if h := haloOf(k); h != nil {
			s.results = max(s.results, 4*elements[2]*h.Parts)
		}
	}
	return convScratch{roundUp(s.filters, plan.Alignment), roundUp(s.results, plan.Alignment), roundUp(s.library, plan.Alignment)}
}

// partBytes is the distance between the gradients of a weight that cuDNN computes for the portions of a batch.
func partBytes(k *plan.Conv) int { return roundUp(convElements(k)[2]*k.In.Size(), plan.Alignment) }

// cuDNNConvWorkspace is zero if the device's scratch will do. Without tensor cores cuDNN moves the channels of both images
// first, and with them it pads channels to a multiple of 8.
func cuDNNConvWorkspace(k *plan.Conv) (bytes int) {
	h, w := k.Slides[0], k.Slides[1]
	for _, image := range [][2]int{{h.In * w.In, k.Inputs}, {h.Out * w.Out, k.Outputs}} {
		if pixels, channels := image[0], image[1]; k.In == ir.Float32 {
			bytes += k.Batch * pixels * channels * k.In.Size()
		} else if channels%8 != 0 {
			bytes += k.Batch * pixels * roundUp(channels, 8) * k.In.Size()
		}
	}
	bytes += 4 * k.Outputs * k.Taps() * k.Inputs / k.Groups
	if bytes <= scratchBytes/2 {
		return 0
	}
	return bytes + scratchBytes
}

func convWorkspace(k *plan.Conv) int64 {
	s := scratchOf(k)
	return int64(s.filters + s.results + s.library)
}

// conv lowers a step to cuDNN's plans, or to our own kernels if there are none. Both take a weight with its channels last,
// and leave its gradient in terms that a last launch adds up and turns back.
func (l *lowering) conv(k *plan.Conv, at [3]address, workspace address, fused []*nv.Fused) (actions []action, err error) {
	if !emit.Convolves(k.In) || !emit.Convolves(k.Out) {
		return nil, fmt.Errorf("on a GPU, no convolution takes %s to %s", k.In, k.Out)
	}
	if h := haloAt(k, at[:], l.arch); h != nil {
		return l.halo(h, at, workspace), nil
	}
	s, result := scratchOf(k), at[2]
	launch := func(launch emit.Launch, at ...address) {
		actions = append(actions, launchesOf(l.share(launch), at...)...)
	}
	if s.filters > 0 {
		launch(l.turnFilters(k, at[1]), at[1], workspace)
		at[1] = workspace
	}
	if k.Op == ir.ConvWeightGrad || fused != nil && k.Out != k.In {
		at[2] = workspace.plus(s.filters)
	}
	if fused == nil {
		launch(emit.Conv(k), at[:]...)
		if k.Op == ir.ConvWeightGrad {
			launch(emit.SumFilters(k, ir.Float32, emit.ConvParts(k), convElements(k)[2], false, result.alignment() == 16), at[2], result)
		}
		return actions, nil
	}
	library := null
	if s.library > 0 {
		library = workspace.plus(s.filters + s.results)
	}
	for i, portion := range portionsOf(k) {
		call := action{fused: fused[i], addresses: slices.Concat([]address{library}, at[:])}
		if k.Op == ir.ConvWeightGrad {
			call.addresses[3] = at[2].plus(i * partBytes(k))
		}
		if k.Varies != plan.Fixed {
			call.size.portion, call.strides = portion.Batch, append([]int{0}, imageBytes(k)...)
		}
		actions = append(actions, call)
	}
	if k.Op == ir.ConvWeightGrad {
		launch(emit.SumFilters(k, k.In, len(fused), partBytes(k)/k.In.Size(), k.Varies != plan.Fixed, result.alignment() == 16), at[2], result)
	} else if k.Out != k.In {
		image := convElements(k)[2] / k.Batch
		arg := loop.Arg{Strides: loop.Strides{Rows: []int{image}, Col: 1}, Aligned: true}
		launch(emit.Convert(k.In, k.Out, loop.Kernel{Rows: []int{k.Batch}, Cols: image, RowsVary: k.Varies != plan.Fixed}, arg, arg, l.arch), at[2], result)
	}
	return actions, nil
}

// imageBytes has, for the tensors that cuDNN sees, the bytes from one element of the batch to the next.
func imageBytes(k *plan.Conv) (strides []int) {
	for i, role := range k.Op.ConvRoles() {
		strides = append(strides, convElements(k)[i]/k.Batch*k.In.Size())
		if role == ir.ConvWeight {
			strides[i] = 0
		}
	}
	return strides
}

func (l *lowering) turnFilters(k *plan.Conv, weight address) emit.Launch {
	if emit.TurnsWidely(k) && weight.alignment() == 16 {
		return emit.TurnFilters(k)
	}
	filters, channels := emit.FilterShape(k)
	taps := k.Taps()
	return emit.Copy(k.In, loop.Kernel{Rows: []int{filters, taps}, Cols: channels},
		loop.Arg{Strides: loop.Strides{Rows: []int{channels * taps, 1}, Col: taps}},
		loop.Arg{Strides: loop.Strides{Rows: []int{channels * taps, channels}, Col: 1}, Aligned: true}, l.arch)
}
