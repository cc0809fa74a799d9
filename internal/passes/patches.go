package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A convolution whose filters tile its input, as one that doubles an image's size does, is a product on that input's patches. The
// product is quicker than a GPU's kernels for convolutions, but the patches lie in another order than the pixels.

// multipliesPatches reports whether a convolution is of that kind, and the order costs no pass of its own: the loop that reads a
// result can follow it, and so can the copy that a part of an image needs anyway.
func multipliesPatches(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	if op != ir.ConvTransposed && (op != ir.Conv && op != ir.ConvWeightGrad || !in[0].Is(ir.Slice)) ||
		target.FewestChannels == 0 || !ir.IsNarrow(in[0].Of.DType) {
		return false
	}
	s := a.Stencil.Value()
	return tilesInput(&s) && target.HasKernel(op, a, ir.TypesOf(in))
}

// tilesInput reports whether a convolution's filters cover each input once.
func tilesInput(s *ir.Stencil) bool {
	tiles := func(s ir.Slide) bool {
		return s.Taps == s.Stride && s.Dilation == 1 && s.Before == 0 && s.In == s.Out*s.Taps
	}
	return s.Groups == 1 && tiles(s.Slides[0]) && tiles(s.Slides[1])
}

// patchRewriter lets the two gradients of a layer share their patches.
type patchRewriter struct {
	*rewriter
	patches map[patchKey]ir.Val
}

type patchKey struct {
	image   *ir.Value
	stencil ir.Stencil
	isLate  bool
}

// multiply is a convolution for which multipliesPatches holds.
func (r patchRewriter) multiply(op ir.Op, a *ir.Attrs, in []*ir.Value) ir.Val {
	s, batch := a.Stencil.Value(), in[0].Of.Dim(0)
	h, w := s.Slides[0], s.Slides[1]
	byPixel := func(image ir.Val) ir.Val {
		return r.Reshape(image, ir.Dims(batch*h.Out*w.Out, image.Type().Elements()/(batch*h.Out*w.Out)))
	}
	filters := func() ir.Val {
		return r.Reshape(r.Permute(in[1], 0, 2, 3, 1), ir.Dims(in[1].Of.Dim(0), in[1].Of.Span(1, 4)))
	}
	if op == ir.ConvTransposed {
		channels := in[1].Of.Dim(1)
		patches := r.Reshape(r.MatMul(byPixel(in[0]), filters(), false, a.DType), ir.Dims(batch, h.Out, w.Out, h.Taps, w.Taps, channels))
		return r.Reshape(r.Swap(patches, 2, 3), ir.Dims(batch, h.In, w.In, channels))
	}
	key, channels := patchKey{image: in[0], stencil: s}, in[0].Of.Dim(3)
	if r.patches[key] == nil {
		r.patches[key] = byPixel(r.Swap(r.Reshape(in[0], ir.Dims(batch, h.Out, h.Taps, w.Out, w.Taps, channels)), 2, 3))
	}
	if op == ir.Conv {
		return r.Reshape(r.MatMul(r.patches[key], filters(), true, a.DType), ir.Dims(batch, h.Out, w.Out, in[1].Of.Dim(0)))
	}
	grad := r.MatMul(r.Transpose(byPixel(in[1])), r.patches[key], false, a.DType)
	return r.weightOf(grad, &s, channels)
}

// weightOf turns filters that have their channels last. With four axes the permutation would pass for an image's, and the
// optimizer's ops would move before it.
func (r *rewriter) weightOf(filters ir.Val, s *ir.Stencil, channels int) ir.Val {
	count := filters.Type().Dim(0)
	return r.Reshape(r.Swap(r.Reshape(filters, ir.Dims(count, s.Taps(), channels)), 1, 2), ir.Dims(count, channels, s.Slides[0].Taps, s.Slides[1].Taps))
}
