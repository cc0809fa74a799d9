package passes

import (
	"math/bits"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// mostFolded bounds the channels that a thin image is folded into.
const mostFolded = 64

// isThinConv reports whether a convolution reads an image of fewer channels than the target's kernels are fast on, as a network's
// first layer does.
func isThinConv(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	if op != ir.Conv && op != ir.ConvWeightGrad || !ir.IsNarrow(in[0].Of.DType) || in[0].Of.Dim(3) >= target.FewestChannels {
		return false
	}
	s := a.Stencil.Value()
	return s.Groups == 1 && s.Slides[1].Taps > 1 && s.Slides[1].Taps*in[0].Of.Dim(3) <= mostFolded &&
		in[0].Of.Span(1, 4) < 1<<31 && s.Slides[0].Out*s.Slides[1].Out < 1<<31/mostFolded && target.HasKernel(op, a, ir.TypesOf(in))
}

// foldTaps lays the taps along a row of a filter side by side as channels, or all its taps if they are few, and convolves those.
func (r patchRewriter) foldTaps(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) ir.Val {
	x, s := in[0], a.Stencil.Value()
	inPlace := func(length int) ir.Slide { return ir.Slide{In: length, Out: length, Taps: 1, Stride: 1, Dilation: 1} }
	channels, folded, rest := x.Of.Dim(3), s, ir.Stencil{Slides: [2]ir.Slide{s.Slides[0], inPlace(s.Slides[1].Out)}, Groups: 1}
	if s.Taps()*channels <= mostFolded {
		rest.Slides[0] = inPlace(s.Slides[0].Out)
	} else {
		folded.Slides[0] = inPlace(1)
	}
	used := folded.Taps() * channels
	width := max(1<<bits.Len(uint(used-1)), target.FewestChannels)

	// The forward pass does not keep its copy, but the two gradients of a transposed convolution share one.
	key := patchKey{x, s, isLate(r.current)}
	wide := r.patches[key]
	if wide == nil {
		strips := r.Reshape(x, ir.Dims(x.Of.Dim(0), x.Of.Dim(1)/folded.Slides[0].In, folded.Slides[0].In*x.Of.Span(2, 4)))
		places := r.foldedPlaces(&folded, channels, width)
		places = r.Broadcast(places, strips.Type().With(2, places.Type().Elements()))
		zero := r.Like(places, 0)
		wide = r.Mask(r.Do(ir.LessEqual, zero, places), r.With(ir.Gather, ir.Attrs{Axis: 2}, strips, r.Do(ir.Max, places, zero)))
		wide = r.Reshape(wide, ir.Dims(x.Of.Dim(0), rest.Slides[0].In, rest.Slides[1].In, width))
		r.patches[key] = wide
	}
	if op == ir.ConvWeightGrad {
		w := r.Slice(r.Permute(r.With(op, rest.Attrs(a.DType), wide, in[1]), 0, 2, 3, 1), 3, 0, used)
		return r.weightOf(w, &s, channels)
	}
	w := r.Reshape(r.Permute(in[1], 0, 2, 3, 1), ir.Dims(in[1].Of.Dim(0), rest.Slides[0].Taps, 1, used))
	return r.With(op, rest.Attrs(a.DType), wide, r.Permute(r.Pad(w, 3, 0, width-used), 0, 3, 1, 2))
}

// foldedPlaces has, for each folded channel of each output of a stencil, the element of the input that it reads, or -1.
func (r *rewriter) foldedPlaces(s *ir.Stencil, channels, width int) ir.Val {
	shape := ir.Dims(s.Slides[0].Out, s.Slides[1].Out, width)
	divide := func(x ir.Val, by int) (quotient, remainder ir.Val) {
		quotient = r.Div(x, r.Like(x, float64(by)))
		return quotient, r.Sub(x, r.Scale(quotient, float64(by)))
	}
	tap, channel := divide(r.Indices(shape, 2), channels)
	down, along := divide(tap, s.Slides[1].Taps)
	exists, pixel := r.Do(ir.Less, tap, r.Like(tap, float64(s.Taps()))), r.Like(tap, 0)
	for axis, tap := range []ir.Val{down, along} {
		slide := s.Slides[axis]
		at := r.Shift(r.Add(r.Scale(r.Indices(shape, axis), float64(slide.Stride)), r.Scale(tap, float64(slide.Dilation))), float64(-slide.Before))
		exists = r.Do(ir.And, exists, r.Do(ir.And, r.Do(ir.LessEqual, r.Like(at, 0), at), r.Do(ir.Less, at, r.Like(at, float64(slide.In)))))
		pixel = r.Add(r.Scale(pixel, float64(slide.In)), at)
	}
	places := r.Do(ir.Select, exists, r.Add(r.Scale(pixel, float64(channels)), channel), r.Like(pixel, -1))
	return r.Do(ir.Barrier, r.Reshape(places, ir.Dims(shape.Elements())))
}

// widensThinImage reports whether a transposed convolution enlarges into fewer channels than the target's kernels are fast on, as a
// decoder's last layer does, and its taps divide evenly among the pixels of a stride.
func widensThinImage(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	if op != ir.ConvTransposed || !ir.IsNarrow(in[0].Of.DType) || in[1].Of.Dim(1) >= target.FewestChannels {
		return false
	}
	s := a.Stencil.Value()
	h, w := s.Slides[0], s.Slides[1]
	return s.Groups == 1 && h.Stride*w.Stride > 1 && h.Dilation*w.Dilation == 1 && h.Taps%h.Stride == 0 && w.Taps%w.Stride == 0 &&
		target.HasKernel(op, a, ir.TypesOf(in))
}

// convolvePhases computes the pixels of each stride side by side as channels, with a plain convolution.
func (r *rewriter) convolvePhases(a *ir.Attrs, in []*ir.Value, target *plan.Target) ir.Val {
	s, plain := a.Stencil.Value(), ir.Stencil{Groups: 1}
	for axis, slide := range s.Slides {
		taps := slide.Taps / slide.Stride
		plain.Slides[axis] = ir.Slide{In: slide.Out, Out: (slide.In+slide.Before-1)/slide.Stride + 1, Taps: taps, Stride: 1, Dilation: 1, Before: taps - 1}
	}
	h, w, down, along := s.Slides[0], s.Slides[1], plain.Slides[0], plain.Slides[1]
	batch, inputs, channels := in[0].Of.Dim(0), in[1].Of.Dim(0), in[1].Of.Dim(1)
	used := h.Stride * w.Stride * channels
	filters := r.Permute(r.Reshape(in[1], ir.Dims(inputs, channels, down.Taps, h.Stride, along.Taps, w.Stride)), 3, 5, 1, 0, 2, 4)
	filters = r.With(ir.Flip, ir.Attrs{Axis: 4}, r.With(ir.Flip, ir.Attrs{Axis: 5}, filters))
	filters = r.Pad(r.Reshape(filters, ir.Dims(used, inputs, down.Taps, along.Taps)), 0, 0, (target.FewestChannels-used%target.FewestChannels)%target.FewestChannels)
	x := r.Slice(r.With(ir.Conv, plain.Attrs(a.DType), in[0], filters), 3, 0, used)
	x = r.Swap(r.Reshape(x, ir.Dims(batch, down.Out, along.Out, h.Stride, w.Stride, channels)), 2, 3)
	x = r.Reshape(x, ir.Dims(batch, down.Out*h.Stride, along.Out*w.Stride, channels))
	return r.Slice(r.Slice(x, 1, h.Before, h.Before+h.In), 2, w.Before, w.Before+w.In)
}
