package models

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/nn"
)

// mixture passes each token through a few experts, and perhaps a shared one.
type mixture struct {
	router     *router     `sherd:"router"`
	experts    *expertMLPs `sherd:"experts"`
	shared     feedForward `sherd:"shared"`      // or nil
	sharedGate *projection `sherd:"shared_gate"` // likewise
	jitter     *nn.Dropout `sherd:"jitter"`      // only its rate and mode are used
}

// router may have an adapter.
type router struct {
	nn.Router
	adapter *adapter `sherd:"adapter"`
}

// route notes the routing in the pass.
func (r *router) route(x *sherd.Tensor, p *pass) nn.Routing {
	adapted := r.Router
	if r.adapter != nil {
		adapted.Adapt = func(x *sherd.Tensor) *sherd.Tensor { return r.adapter.change(x, p) }
	}
	routing := adapted.Route(x)
	p.noteRouting(routing)
	return routing
}

// expertMLPs are a block's experts, which may have adapters.
type expertMLPs struct {
	nn.Experts
	upAdapter   *adapter `sherd:"up_adapter"` // either may be nil
	downAdapter *adapter `sherd:"down_adapter"`
	interleaved bool     // gates and values alternate in Up
}

// expertFiles is how a family stores a block's experts.
type expertFiles struct {
	name string // of the module in transformers, whose tensors gate_up_proj and down_proj each hold all experts
	// If apart is not empty, published files have a module for each expert under that name, with these linear layers.
	apart, gate, up, down string
	transposed            bool // the matrices are [in, out]
}

var standardExpertFiles = expertFiles{name: "mlp.experts", apart: "mlp.experts", gate: "gate_proj", up: "up_proj", down: "down_proj"}

// experts makes gated MLPs without biases, in the sizes and with the activation of the config.
func (b *builder) experts(files expertFiles) *expertMLPs {
	c, sizes, e := b.config, b.config.Experts(), &expertMLPs{}
	matrices := func(name string, rows, width int, parts ...string) *sherd.Param {
		p := sherd.NewParam(b.session, sherd.Normal(c.InitDeviation), sizes.Count, rows, width)
		name = files.name + "." + name
		if files.apart == "" {
			b.storedAs(b.stacked(name, p, files.transposed))
			parts = nil
		} else {
			var names []string
			for _, part := range parts {
				names = append(names, files.apart+".%d."+part+".weight")
			}
			b.storedAs(b.apart(p, names...), b.stacked(name, p, files.transposed))
		}
		b.names.experts = append(b.names.experts, expertLayer{b.prefix + name, parts, e, p, files.transposed})
		return p
	}
	e.Up = matrices("gate_up_proj", 2*sizes.Hidden, c.Width, files.gate, files.up)
	e.Down = matrices("down_proj", c.Width, sizes.Hidden, files.down)
	activation := activations[c.Activation]
	e.Activation = func(h *sherd.Tensor) *sherd.Tensor {
		halves := h.Split(1, sizes.Hidden, sizes.Hidden)
		return activation(halves[0]).Mul(halves[1])
	}
	return e
}

func (e *expertMLPs) call(x *sherd.Tensor, routing nn.Routing, p *pass) *sherd.Tensor {
	adapted := e.Experts
	adapted.AdaptUp, adapted.AdaptDown = e.upAdapter.ofExperts(x, routing, p), e.downAdapter.ofExperts(x, routing, p)
	return nn.CallFunc(e, x, func(x *sherd.Tensor) *sherd.Tensor { return adapted.Forward(x, routing) })
}

// router takes a softmax, and does not normalise. Files may hold its weight under any of the names, of which the last is
// that of its module in transformers.
func (b *builder) router(names ...string) *router {
	sizes := b.config.Experts()
	r := &router{}
	r.Weight, r.Active = sherd.NewParam(b.session, sherd.Normal(b.config.InitDeviation), sizes.Count, b.config.Width), sizes.Active
	var forms []form
	for _, name := range names {
		forms = append(forms, b.reshaped(name+".weight", r.Weight, r.Weight.Shape()...))
	}
	b.storedAs(forms...)
	name := forms[len(forms)-1][0].name // of which a "proj" is a linear layer
	b.names.tables = append(b.names.tables, table{name, r.Weight, &r.adapter, lastPart(moduleOf(name)) != "proj"})
	return r
}

func (b *builder) mixture(router *router, files expertFiles) mixture {
	return mixture{router: router, experts: b.experts(files), jitter: &nn.Dropout{Rate: b.config.Experts().Jitter}}
}

func (m mixture) route(x *sherd.Tensor, p *pass) nn.Routing { return m.router.route(x, p) }

func (m mixture) forward(x *sherd.Tensor, p *pass) *sherd.Tensor {
	if share := p.rate(m.jitter); share > 0 {
		x = x.Mul(uniformLike(x).MulScalar(2 * share).AddScalar(1 - share))
	}
	y := m.experts.call(x, m.route(x, p), p)
	if m.shared == nil {
		return y
	}
	shared := m.shared.forward(x, p)
	if m.sharedGate != nil {
		shared = shared.Mul(m.sharedGate.call(x, p).Sigmoid())
	}
	return y.Add(shared)
}

// uniformLike is sherd.Rand for a shape that may vary.
func uniformLike(x *sherd.Tensor) *sherd.Tensor {
	c, shape := engine.For("jitter", bridge.Value(x)), bridge.Value(x).Type().Shape
	ids, seed0, seed1 := draw.Next(c, shape)
	return bridge.Tensor(c.With(ir.Uniform, ir.Attrs{Shape: shape}, ids, seed0, seed1).(*engine.Value))
}
