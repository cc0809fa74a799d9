package models

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// deltaNet is gated DeltaNet: a short convolution, the delta rule, and a gated norm of each head.
type deltaNet struct {
	in   *projection    `sherd:"delta_in"` // queries, keys, values, the output's gate, beta and the time step, in one product
	conv *nn.CausalConv `sherd:"conv"`
	// A head's decay is minus the exponential of its logRate, times the softplus of a token's time step plus its stepBias.
	logRate  *sherd.Param `sherd:"log_rate"`
	stepBias *sherd.Param `sherd:"step_bias"`
	norm     nn.Module    `sherd:"delta_norm"`
	out      *projection  `sherd:"delta_out"`

	sizes      deltaSizes
	activation func(*sherd.Tensor) *sherd.Tensor // after the convolution
}

// deltaSizes are among the own settings of a family with such layers.
type deltaSizes struct {
	Taps       int `json:"linear_conv_kernel_dim"`
	KeyHeads   int `json:"linear_num_key_heads"`
	ValueHeads int `json:"linear_num_value_heads"`
	KeySize    int `json:"linear_key_head_dim"`
	ValueSize  int `json:"linear_value_head_dim"`
}

func (b *builder) deltaNet(name string, s deltaSizes) deltaNet {
	c, w := b.config, weights{deviation: b.config.InitDeviation}
	keys, values := s.KeyHeads*s.KeySize, s.ValueHeads*s.ValueSize
	return deltaNet{
		in: b.projection(c.Width, w, segment{name + ".in_proj_qkv", 2*keys + values}, segment{name + ".in_proj_z", values},
			segment{name + ".in_proj_b", s.ValueHeads}, segment{name + ".in_proj_a", s.ValueHeads}),
		conv:     b.causalConv(name+".conv1d", 2*keys+values, s.Taps, false),
		logRate:  b.named(name+".A_log", sherd.NewParam(b.session, sherd.Uniform(0, math.Log(16)), s.ValueHeads)),
		stepBias: b.named(name+".dt_bias", sherd.NewParam(b.session, sherd.Constant(1), s.ValueHeads)),
		norm:     rmsNorm(b, name+".norm", s.ValueSize),
		out:      b.projection(values, w, segment{name + ".out_proj", c.Width}),
		sizes:    s, activation: activations[c.Activation],
	}
}

func (deltaNet) prepare(p *pass) { p.boundaries() }

func (d deltaNet) mix(x *sherd.Tensor, p *pass, past memory) *sherd.Tensor {
	s, rows, length := d.sizes, x.Dim(0), x.Dim(1)
	keys, values := s.KeyHeads*s.KeySize, s.ValueHeads*s.ValueSize
	heads := func(x *sherd.Tensor, size int) *sherd.Tensor { return x.Reshape(rows, length, -1, size) }
	parts := d.in.call(x, p).Split(-1, 2*keys+values, values, s.ValueHeads, s.ValueHeads)
	// Each part has an activation of its own, which then shares a kernel with that part's norm in both directions.
	qkv := convolve(d.conv, parts[0], p, past).Split(-1, keys, keys, values)
	for i, part := range qkv {
		qkv[i] = d.activation(part)
	}
	beta := parts[2].Cast(sherd.Float32).Sigmoid()
	step := parts[3].Cast(sherd.Float32).Add(d.stepBias.Tensor()).Softplus()
	decay := step.Mul(d.logRate.Tensor().Cast(sherd.Float32).Exp().Neg())

	opts := nn.DeltaOptions{Boundaries: p.boundaries(), Normalize: true}
	m, generates := past.(*recurrence)
	if generates {
		if m.state == nil {
			m.state = sherd.NewState(x.Session(), sherd.Float32, 1, s.ValueHeads, s.KeySize, s.ValueSize)
		}
		// Padding must leave the state as it is.
		isText := sherd.Arange(x.Session(), length).Less(sherd.Scalar(x.Session(), int32(p.cache.reading))).Unsqueeze(-1)
		beta, decay, opts.State = beta.Mul(isText), decay.Mul(isText), m.state.Tensor()
	}
	whole := p.folding.unfold
	y, last := nn.DeltaRule(whole(heads(qkv[0], s.KeySize)), whole(heads(qkv[1], s.KeySize)), whole(heads(qkv[2], s.ValueSize)), whole(decay), whole(beta), opts)
	if generates {
		m.state.Set(last)
	}
	gated := nn.Call(d.norm, p.folding.fold(y)).Mul(heads(parts[1], s.ValueSize).SiLU())
	return d.out.call(gated.Reshape(rows, length, -1), p)
}

func (deltaNet) newMemory() memory { return &recurrence{} }

// addWork counts the state's three products with a token, whatever the length.
func (d deltaNet) addWork(w *Work) {
	w.Token += 3 * float64(d.sizes.ValueHeads) * float64(d.sizes.KeySize) * float64(d.sizes.ValueSize)
}
