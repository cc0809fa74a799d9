package sherd

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// ConvOptions adjust a convolution. Each list has a number for each axis of the image, or one for all, or none for the default.
type ConvOptions struct {
	Stride   []int // 1 by default
	Padding  []int // the elements that are added on each side
	Dilation []int // the distance between a filter's taps, 1 by default
	// Same pads so that the result is as large as the input, with any odd element at the end. It needs a stride of 1.
	Same bool
	// PadMode says what the padding holds. A transposed convolution takes only zeros, the default.
	PadMode PadMode
	// OutputPadding lengthens the result of a transposed convolution at its end. It is less than the stride or the dilation.
	OutputPadding []int
	// Groups cuts the channels of the input and the result into so many groups, which do not meet. Zero means 1.
	Groups int
}

// Conv slides filters over t [batch, channel, ...], which has one to three more axes, as PyTorch's conv1d, conv2d and conv3d do.
// The weight is [output channel, input channel of its group, taps...], and the bias is [output channel] or nil. The dtypes are
// those of [Tensor.MatMul].
func (t *Tensor) Conv(weight, bias *Tensor, opts ConvOptions) *Tensor {
	return t.convolve("conv", ir.Conv, weight, bias, &opts)
}

// ConvTranspose is the transpose of Conv, which with a stride enlarges an image. The weight is [input channel, output channel of
// its group, taps...].
func (t *Tensor) ConvTranspose(weight, bias *Tensor, opts ConvOptions) *Tensor {
	return t.convolve("conv transpose", ir.ConvTransposed, weight, bias, &opts)
}

// imageOp is an op on a batch of images, in any number of dimensions.
type imageOp struct {
	*engine.Context
	name   string
	image  *Tensor
	others []*Tensor
	axes   int
}

func (t *Tensor) asImages(op string, others ...*Tensor) imageOp {
	m := imageOp{contextOf(op, t, others...), op, t, others, t.Rank() - 2}
	if m.axes < 1 || !t.DType().IsFloat() {
		m.fail("the input must be floats [batch, channel, ...], with an axis or more after those")
	}
	return m
}

func (m imageOp) fail(format string, args ...any) { m.image.fail(m.name, m.others, format, args...) }

// setting gives a list of settings a number for each axis.
func (m imageOp) setting(name string, list []int, otherwise, least int) []int {
	switch {
	case len(list) == 0:
		return slices.Repeat([]int{otherwise}, m.axes)
	case len(list) != 1 && len(list) != m.axes:
		m.fail("the %s %v must have one number, or one for each of the %d axes", name, list, m.axes)
	case slices.Min(list) < least || slices.Max(list) > ir.MaxReach:
		m.fail("the %s %v must be from %d to 2^28", name, list, least)
	}
	return slices.Repeat(list, m.axes/len(list))
}

func (t *Tensor) convolve(name string, op ir.Op, weight, bias *Tensor, opts *ConvOptions) *Tensor {
	m := t.asImages(name, weight)
	dtype, groups := operand.ProductType(m.Context, name, t.value(), weight.value()), max(opts.Groups, 1)
	if m.axes > 3 || weight.Rank() != t.Rank() {
		m.fail("the input must be [batch, channel, ...], with an axis for each of the filter's, which are one to three")
	}
	inputs, outputs := weight.Dim(1)*groups, weight.Dim(0)
	if op == ir.ConvTransposed {
		inputs, outputs = outputs, inputs
	}
	switch {
	case opts.Groups < 0 || weight.Dim(0)%groups != 0:
		m.fail("%d groups do not divide the weight's %d rows", opts.Groups, weight.Dim(0))
	case t.Dim(1) != inputs:
		m.fail("the input has %d channels in axis 1, but the weight takes %d", t.Dim(1), inputs)
	case bias != nil && (!bias.DType().IsFloat() || bias.Rank() != 1 || bias.Len() != outputs):
		m.fail("the bias is %s, but must be a float for each of the %d output channels", bias.Type(), outputs)
	}
	slides, x := m.slides(op, weight, opts), tensor(m.Convert(t.value(), dtype))
	for axis := 0; axis < m.axes && opts.PadMode != PadZeros; axis++ {
		s := &slides[axis]
		after := max((s.Out-1)*s.Stride+(s.Taps-1)*s.Dilation+1-s.Before-s.In, 0)
		x = x.PadWith(opts.PadMode, 2+axis, s.Before, after)
		s.In, s.Before = x.Dim(2+axis), 0
	}
	y := m.slide(op, tensor(m.TurnImage(x.value(), ir.ChannelsLast)), tensor(m.Convert(weight.value(), dtype)), groups, slides)
	if bias != nil {
		y = y.Add(tensor(m.Convert(bias.value(), dtype)))
	}
	return tensor(m.TurnImage(y.value(), ir.ChannelsFirst))
}

// slide convolves x [batch, ..., channel]. The op itself takes two axes.
func (m imageOp) slide(op ir.Op, x, weight *Tensor, groups int, slides []ir.Slide) *Tensor {
	switch len(slides) {
	case 1:
		row := ir.Slide{In: 1, Out: 1, Taps: 1, Stride: 1, Dilation: 1}
		return m.slide(op, x.Unsqueeze(1), weight.Unsqueeze(2), groups, []ir.Slide{row, slides[0]}).Squeeze(1)
	case 2:
		stencil := ir.Stencil{Groups: groups, Slides: [2]ir.Slide(slides)}
		return tensor(m.With(op, stencil.Attrs(x.DType()), x.value(), weight.value()))
	}
	// The planes of a volume count as images, and the taps across them as channels.
	across, batch, dtype := slides[0], x.Dim(0), x.DType()
	planes := mixtureFor(across, across.In, func() [][]term {
		read := make([][]term, across.Out*across.Taps)
		for i := range read {
			if place := i/across.Taps*across.Stride + i%across.Taps*across.Dilation - across.Before; place >= 0 && place < across.In {
				read[i] = []term{{place, 1}}
			}
		}
		return read
	})
	images, weight := batch*across.Out, weight.Transpose(1, 2).Reshape(weight.Dim(0), -1, weight.Dim(3), weight.Dim(4))
	if op == ir.Conv {
		height, width := x.Dim(2), x.Dim(3)
		x = planes.along(x.Cast(Float32), 1).Cast(dtype).Reshape(images, across.Taps, height*width*groups, -1).Transpose(1, 2)
		y := m.slide(op, x.Reshape(images, height, width, -1), weight, groups, slides[1:])
		return y.Reshape(batch, across.Out, y.Dim(1), y.Dim(2), -1)
	}
	y := m.slide(op, x.Reshape(images, x.Dim(2), x.Dim(3), -1), weight, groups, slides[1:])
	height, width := y.Dim(1), y.Dim(2)
	y = y.Reshape(images, height*width*groups, across.Taps, -1).Transpose(1, 2).Reshape(batch, across.Out*across.Taps, height, width, -1)
	return planes.transposed().along(y.Cast(Float32), 1).Cast(dtype)
}

func (m imageOp) slides(op ir.Op, weight *Tensor, opts *ConvOptions) (slides []ir.Slide) {
	stride, dilation := m.setting("stride", opts.Stride, 1, 1), m.setting("dilation", opts.Dilation, 1, 1)
	padding, extra := m.setting("padding", opts.Padding, 0, 0), m.setting("output padding", opts.OutputPadding, 0, 0)
	switch {
	case opts.Same && (op != ir.Conv || slices.Max(stride) > 1 || slices.Max(padding) > 0):
		m.fail("Same is for a plain convolution with a stride of 1, and no other padding")
	case op == ir.Conv && slices.Max(extra) > 0:
		m.fail("only a transposed convolution takes output padding")
	case op != ir.Conv && opts.PadMode != PadZeros:
		m.fail("a transposed convolution pads only with zeros")
	}
	for axis := range m.axes {
		length := m.image.Dim(2 + axis)
		s := ir.Slide{In: length, Out: length, Taps: weight.Dim(2 + axis), Stride: stride[axis], Dilation: dilation[axis], Before: padding[axis]}
		span := (s.Taps-1)*s.Dilation + 1
		switch {
		case max(length, s.Taps) > ir.MaxReach:
			m.fail("axis %d is longer than 2^28", 2+axis)
		case opts.Same:
			s.Before = (span - 1) / 2
		case op == ir.Conv && length+2*s.Before < span:
			m.fail("the filter spans %d, but axis %d has only %d with its padding", span, 2+axis, length+2*s.Before)
		case op == ir.Conv:
			s.Out = (length+2*s.Before-span)/s.Stride + 1
		case extra[axis] >= max(s.Stride, s.Dilation):
			m.fail("the output padding %v must be less than the stride or the dilation", extra)
		default:
			s.In = (length-1)*s.Stride + span - 2*s.Before + extra[axis]
		}
		if s.In < 1 {
			m.fail("the padding %v leaves nothing of axis %d", padding, 2+axis)
		}
		slides = append(slides, s)
	}
	return slides
}
