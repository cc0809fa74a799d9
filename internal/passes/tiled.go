package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// isPatchEmbedding reports whether a convolution that has no kernel cuts an image with its channels first into large patches, as a
// vision transformer's first layer does. Those are a view of the image, in the order in which the weight has its taps.
func isPatchEmbedding(op ir.Op, a *ir.Attrs, in []*ir.Value, target *plan.Target) bool {
	const shortestRun = 8
	if op != ir.Conv && op != ir.ConvWeightGrad || !in[0].Is(ir.Permute) || !in[0].Node.Attrs.Has(ir.ChannelsLast) {
		return false
	}
	s := a.Stencil.Value()
	return tilesInput(&s) && s.Slides[1].Taps >= shortestRun && decomposes(op, a, in, target)
}

// embedPatches is such a convolution.
func (r *rewriter) embedPatches(op ir.Op, a *ir.Attrs, in []*ir.Value) ir.Val {
	s, batch, channels := a.Stencil.Value(), in[0].Of.Dim(0), in[0].Of.Dim(3)
	h, w := s.Slides[0], s.Slides[1]
	rows, depth := batch*h.Out*w.Out, channels*s.Taps()
	patches := r.Permute(r.Reshape(in[0].Node.In[0], ir.Dims(batch, channels, h.Out, h.Taps, w.Out, w.Taps)), 0, 2, 4, 1, 3, 5)
	patches = r.Reshape(patches, ir.Dims(rows, depth))
	if op == ir.Conv {
		outputs := in[1].Of.Dim(0)
		return r.Reshape(r.MatMul(patches, r.Reshape(in[1], ir.Dims(outputs, depth)), true, a.DType), ir.Dims(batch, h.Out, w.Out, outputs))
	}
	outputs := in[1].Of.Dim(3)
	grad := r.MatMul(r.Transpose(r.Reshape(in[1], ir.Dims(rows, outputs))), patches, false, a.DType)
	return r.Reshape(grad, ir.Dims(outputs, channels, h.Taps, w.Taps))
}
