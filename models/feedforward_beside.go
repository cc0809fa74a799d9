package models

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// expertsBesideMLP adds the results of an MLP and of experts. It takes the stream itself, since the two and the router each
// have norms of their own.
type expertsBesideMLP struct {
	mlpNorm    nn.Module `sherd:"mlp_norm"`
	mlp        mlp       `sherd:""`
	mlpOutNorm nn.Module `sherd:"mlp_alone_norm"`

	routerNorm  nn.Module    `sherd:"-"`
	routerGain  *sherd.Param `sherd:"router_gain"` // [width]
	router      *router      `sherd:"router"`
	expertGains *sherd.Param `sherd:"expert_gains"` // [expert]

	expertsNorm    nn.Module   `sherd:"experts_norm"`
	experts        *expertMLPs `sherd:"experts"`
	expertsOutNorm nn.Module   `sherd:"experts_alone_norm"`
}

// expertsBesideMLP takes an MLP, and the norm before it.
func (b *builder) expertsBesideMLP(norm nn.Module, m mlp) expertsBesideMLP {
	width := b.config.Width
	ones := func(name string, n int) *sherd.Param {
		return b.named(name, sherd.NewParam(b.session, sherd.Constant(1), n))
	}
	f := expertsBesideMLP{
		mlpNorm: norm, mlp: m, mlpOutNorm: b.norm("post_feedforward_layernorm_1", width),
		routerNorm: b.bareNorm(), routerGain: ones("router.scale", width), router: b.router("router.proj"),
		expertGains: ones("router.per_expert_scale", b.config.Experts().Count),
		expertsNorm: b.norm("pre_feedforward_layernorm_2", width), experts: b.experts(expertFiles{name: "experts"}),
		expertsOutNorm: b.norm("post_feedforward_layernorm_2", width),
	}
	f.router.Normalize = true
	return f
}

func (f expertsBesideMLP) route(x *sherd.Tensor, p *pass) nn.Routing {
	return f.router.route(f.routerNorm.Forward(x).Mul(f.routerGain.Tensor()).DivScalar(math.Sqrt(float64(x.Dim(-1)))), p)
}

func (f expertsBesideMLP) forward(x *sherd.Tensor, p *pass) *sherd.Tensor {
	routing := f.route(x, p)
	routing.Weights = routing.Weights.Mul(f.expertGains.Tensor().Cast(sherd.Float32).Take(0, routing.Experts))
	dense := nn.Call(f.mlpOutNorm, f.mlp.forward(nn.Call(f.mlpNorm, x), p))
	return dense.Add(nn.Call(f.expertsOutNorm, f.experts.call(nn.Call(f.expertsNorm, x), routing, p)))
}
