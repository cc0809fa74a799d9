package nn

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/fault"
)

// Conv is a convolution in one to three dimensions, as PyTorch's Conv1d, Conv2d and Conv3d are.
type Conv struct {
	Weight  *sherd.Param // [out, in/groups, taps...]
	Bias    *sherd.Param // [out], or nil
	Options sherd.ConvOptions
}

// NewConv makes filters that have a size along each axis of the image, such as []int{3, 3}. It draws the weight and the bias
// uniformly within 1/sqrt(in/groups * taps) of zero. Set Bias to nil for none.
func NewConv(s *sherd.Session, in, out int, size []int, opts sherd.ConvOptions) *Conv {
	weight, bias := newFilters(s, "conv", out, in, out, size, opts.Groups)
	return &Conv{weight, bias, opts}
}

// Forward takes [batch, channel, ...], with an axis for each of the filter's.
func (l *Conv) Forward(x *sherd.Tensor) *sherd.Tensor {
	return x.Conv(weightOf(l, l.Weight), optional(l.Bias), l.Options)
}

// ConvTranspose is a transposed convolution, as PyTorch's ConvTranspose1d, 2d and 3d are.
type ConvTranspose struct {
	Weight  *sherd.Param // [in, out/groups, taps...]
	Bias    *sherd.Param // [out], or nil
	Options sherd.ConvOptions
}

// NewConvTranspose is like NewConv, with a bound of 1/sqrt(out/groups * taps).
func NewConvTranspose(s *sherd.Session, in, out int, size []int, opts sherd.ConvOptions) *ConvTranspose {
	weight, bias := newFilters(s, "conv transpose", in, out, out, size, opts.Groups)
	return &ConvTranspose{weight, bias, opts}
}

// Forward takes [batch, channel, ...], with an axis for each of the filter's.
func (l *ConvTranspose) Forward(x *sherd.Tensor) *sherd.Tensor {
	return x.ConvTranspose(weightOf(l, l.Weight), optional(l.Bias), l.Options)
}

func newFilters(s *sherd.Session, op string, rows, cols, biases int, size []int, groups int) (weight, bias *sherd.Param) {
	if len(size) < 1 || len(size) > 3 {
		fault.Fail(op, "the size %v must have a number for each of one to three axes", size)
	}
	if groups < 0 || groups > 0 && (rows%groups != 0 || cols%groups != 0) {
		fault.Fail(op, "%d groups do not divide %d and %d channels", groups, rows, cols)
	}
	cols /= max(groups, 1)
	fan := cols
	for _, taps := range size {
		fan *= taps
	}
	init := sherd.Uniform(-1/math.Sqrt(float64(fan)), 1/math.Sqrt(float64(fan)))
	return sherd.NewParam(s, init, append([]int{rows, cols}, size...)...), sherd.NewParam(s, init, biases)
}

// optional reads a parameter that may be nil.
func optional(p *sherd.Param) *sherd.Tensor {
	if p == nil {
		return nil
	}
	return p.Tensor()
}
