package passes

import (
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/cpu"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/sketch"
)

func TestThinConvolutionsFoldTheirTaps(t *testing.T) {
	target := cpu.Target()
	target.FewestChannels, target.HasKernel = 8, func(ir.Op, *ir.Attrs, []*ir.Type) bool { return true }
	slide := func(in, taps, stride, dilation, before int) ir.Slide {
		return ir.Slide{In: in, Out: (in+2*before-(taps-1)*dilation-1)/stride + 1, Taps: taps, Stride: stride, Dilation: dilation, Before: before}
	}
	for _, slides := range [][2]ir.Slide{
		{slide(9, 7, 2, 1, 3), slide(8, 7, 2, 1, 3)}, {slide(6, 3, 1, 2, 1), slide(7, 2, 3, 1, 2)}, {slide(1, 1, 1, 1, 0), slide(9, 4, 1, 2, 1)},
	} {
		h, w := slides[0], slides[1]
		g := sketch.Of(func(s *sketch.Sketch) []ir.Val {
			a, x := ir.Stencil{Slides: slides, Groups: 1}.Attrs(ir.Float32), s.Input(ir.BFloat16, 2, h.In, w.In, 3)
			return []ir.Val{
				s.With(ir.Conv, a, x, s.Input(ir.BFloat16, 5, 3, h.Taps, w.Taps)), s.With(ir.ConvWeightGrad, a, x, s.Input(ir.BFloat16, 2, h.Out, w.Out, 5)),
			}
		})
		after := decompose(g, &Options{Target: target})
		if ops := sketch.Ops(after.Nodes); strings.Count(ops, "gather") != 1 || !slices.EqualFunc(evaluate(after), evaluate(g), isNear) {
			t.Errorf("folding %v has given other results, or none: %s", slides, ops)
		}
	}
}

func TestConvolutionsThatTileTheirInputAreProducts(t *testing.T) {
	target := cpu.Target()
	target.FewestChannels, target.HasKernel = 1, func(ir.Op, *ir.Attrs, []*ir.Type) bool { return true }
	for rows, convolutions := range map[int]int{6: 0, 7: 3} {
		slides := [2]ir.Slide{{In: rows, Out: 3, Taps: 2, Stride: 2, Dilation: 1}, {In: 12, Out: 4, Taps: 3, Stride: 3, Dilation: 1}}
		g := sketch.Of(func(s *sketch.Sketch) []ir.Val {
			a, x := ir.Stencil{Slides: slides, Groups: 1}.Attrs(ir.Float32), s.Slice(s.Input(ir.BFloat16, 2, rows, 12, 9), 3, 2, 9)
			y, w := s.Input(ir.BFloat16, 2, 3, 4, 5), s.Input(ir.BFloat16, 5, 7, 2, 3)
			return []ir.Val{s.With(ir.Conv, a, x, w), s.With(ir.ConvTransposed, a, y, w), s.With(ir.ConvWeightGrad, a, x, y)}
		})
		after := decompose(g, &Options{Target: target})
		if ops := sketch.Ops(after.Nodes); strings.Count(ops, "conv") != convolutions || !slices.EqualFunc(evaluate(after), evaluate(g), isNear) {
			t.Errorf("an image of %d rows has given other results, or these ops: %s", rows, ops)
		}
	}
}

func TestConvolutionsThatEnlargeIntoAThinImageArePlainOnes(t *testing.T) {
	target := cpu.Target()
	target.FewestChannels, target.HasKernel = 8, func(ir.Op, *ir.Attrs, []*ir.Type) bool { return true }
	slide := func(out, taps, stride, before, extra int) ir.Slide {
		return ir.Slide{In: (out-1)*stride + taps - 2*before + extra, Out: out, Taps: taps, Stride: stride, Dilation: 1, Before: before}
	}
	for _, slides := range [][2]ir.Slide{
		{slide(3, 4, 2, 1, 0), slide(4, 4, 2, 1, 0)}, {slide(3, 6, 3, 0, 2), slide(5, 2, 2, 3, 1)}, {slide(1, 1, 1, 0, 0), slide(4, 8, 4, 2, 0)},
	} {
		h, w := slides[0], slides[1]
		g := sketch.Of(func(s *sketch.Sketch) []ir.Val {
			a := ir.Stencil{Slides: slides, Groups: 1}.Attrs(ir.Float32)
			return just(s.With(ir.ConvTransposed, a, s.Input(ir.BFloat16, 2, h.Out, w.Out, 9), s.Input(ir.BFloat16, 9, 3, h.Taps, w.Taps)))
		})
		after := decompose(g, &Options{Target: target})
		if ops := sketch.Ops(after.Nodes); strings.Contains(ops, "transposed") || !slices.EqualFunc(evaluate(after), evaluate(g), isNear) {
			t.Errorf("%v has given other results, or these ops: %s", slides, ops)
		}
	}
}
