package models

import "github.com/sherd-ml/sherd"

var activations = map[string]func(*sherd.Tensor) *sherd.Tensor{
	"silu":     (*sherd.Tensor).SiLU,
	"relu":     (*sherd.Tensor).ReLU,
	"gelu":     (*sherd.Tensor).GELU,
	"gelu_new": (*sherd.Tensor).GELUTanh,
	"tanh":     (*sherd.Tensor).Tanh,
	"sigmoid":  (*sherd.Tensor).Sigmoid,
	"mish":     (*sherd.Tensor).Mish,

	"relu2":      func(x *sherd.Tensor) *sherd.Tensor { return x.ReLU().Square() },
	"leaky_relu": func(x *sherd.Tensor) *sherd.Tensor { return x.LeakyReLU(0.01) },
	"quick_gelu": func(x *sherd.Tensor) *sherd.Tensor { return x.Mul(x.MulScalar(1.702).Sigmoid()) },
}

type mlp struct {
	up   *projection `sherd:"up"` // with a gate, the gate and then the value
	down *projection `sherd:"down"`

	gated      bool
	activation func(*sherd.Tensor) *sherd.Tensor
}

// mlp has a gate if up gives twice as much as down takes.
func (b *builder) mlp(up, down *projection) mlp {
	return mlp{up, down, up.Weight.Shape()[0] == 2*down.Weight.Shape()[1], activations[b.config.Activation]}
}

func (m mlp) forward(x *sherd.Tensor, p *pass) *sherd.Tensor {
	h := m.up.call(x, p)
	if !m.gated {
		return m.down.call(m.activation(h), p)
	}
	halves := h.Split(-1, h.Dim(-1)/2, h.Dim(-1)/2)
	return m.down.call(m.activation(halves[0]).Mul(halves[1]), p)
}
