package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
)

// TransformerOptions shape a TransformerLayer. The zero value gives the encoder's layer of the first transformer, without dropout.
type TransformerOptions struct {
	// Decoder adds attention to a memory, such as an encoder's result.
	Decoder bool
	// NormFirst normalises each branch's input, instead of its sum with the stream.
	NormFirst bool
	Dropout   float64
	// Activation is ReLU if it is nil.
	Activation func(*sherd.Tensor) *sherd.Tensor
}

// TransformerLayer is PyTorch's TransformerEncoderLayer or TransformerDecoderLayer, with batch_first and the same parameters.
type TransformerLayer struct {
	SelfAttn, MultiheadAttn *MultiheadAttention // only a decoder has the second
	Linear1, Linear2        *Linear
	Norm1, Norm2, Norm3     *LayerNorm // only a decoder has the third
	Dropout                 Dropout

	normFirst  bool
	activation func(*sherd.Tensor) *sherd.Tensor
}

// NewTransformerLayer takes the width of the stream, and that of the feed-forward branch.
func NewTransformerLayer(s *sherd.Session, width, heads, hidden int, opts TransformerOptions) *TransformerLayer {
	l := &TransformerLayer{
		SelfAttn: NewMultiheadAttention(s, width, heads), Linear1: NewLinear(s, width, hidden), Linear2: NewLinear(s, hidden, width),
		Norm1: NewLayerNorm(s, width), Norm2: NewLayerNorm(s, width), Dropout: Dropout{Rate: opts.Dropout},
		normFirst: opts.NormFirst, activation: opts.Activation,
	}
	l.SelfAttn.Dropout = l.Dropout
	if opts.Decoder {
		l.MultiheadAttn, l.Norm3 = NewMultiheadAttention(s, width, heads), NewLayerNorm(s, width)
		l.MultiheadAttn.Dropout = l.Dropout
	}
	return l
}

// Forward is Encode with no mask.
func (l *TransformerLayer) Forward(x *sherd.Tensor) *sherd.Tensor {
	return l.Encode(x, AttentionOptions{})
}

// Encode runs an encoder's layer on x [batch, position, width]. The options are as for [MultiheadAttention.Attend].
func (l *TransformerLayer) Encode(x *sherd.Tensor, opts AttentionOptions) *sherd.Tensor {
	return l.Decode(x, nil, opts, AttentionOptions{})
}

// Decode runs a decoder's layer, in which x attends to itself within the first options, and to the memory within the second.
// As in PyTorch, nothing is Causal unless they say so.
func (l *TransformerLayer) Decode(x, memory *sherd.Tensor, own, toMemory AttentionOptions) *sherd.Tensor {
	const op = "transformer layer"
	if c := engine.For(op, value(x)); (memory == nil) != (l.MultiheadAttn == nil) {
		c.FailOn(op, []*engine.Value{value(x), value(l.Linear1.Weight.Tensor())}, "a layer that was made as a Decoder needs a memory, and no other takes one")
	}
	x = l.add(x, l.Norm1, l.SelfAttn, func(x *sherd.Tensor) *sherd.Tensor { return l.SelfAttn.Attend(x, x, x, own) })
	last := l.Norm2
	if memory != nil {
		x = l.add(x, l.Norm2, l.MultiheadAttn, func(x *sherd.Tensor) *sherd.Tensor { return l.MultiheadAttn.Attend(x, memory, memory, toMemory) })
		last = l.Norm3
	}
	activate := l.activation
	if activate == nil {
		activate = (*sherd.Tensor).ReLU
	}
	feed := Sequential{l.Linear1, Func(activate), &l.Dropout, l.Linear2}
	return l.add(x, last, Func(feed.Forward), feed.Forward)
}

// add adds a branch, which is the forward pass of a module, to the stream.
func (l *TransformerLayer) add(x *sherd.Tensor, norm *LayerNorm, module any, branch func(*sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
	if l.normFirst {
		return x.Add(Call(&l.Dropout, CallFunc(module, Call(norm, x), branch)))
	}
	return Call(norm, x.Add(Call(&l.Dropout, CallFunc(module, x, branch))))
}
