package nn

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/internal/shard"
)

// Experts is many MLPs of one size, of which each token passes through a few. An expert that gets no token has a gradient of
// zeros, so weight decay and momentum still move it.
type Experts struct {
	Up   *sherd.Param // [expert, 2*hidden, width]: the gate, and then the value
	Down *sherd.Param // [expert, width, hidden]
	// The biases are [expert, 2*hidden] and [expert, width], or nil.
	UpBias, DownBias *sherd.Param
	// Activation, if not nil, maps the rows that Up gives to those that Down takes, which may then have any width. The default
	// is the SiLU of the gate, times the value.
	Activation func(h *sherd.Tensor) *sherd.Tensor
	// AdaptUp and AdaptDown, if not nil, give a term that is added to that product, as a low-rank adapter does. It must be linear
	// in the rows.
	AdaptUp, AdaptDown func(d *Dispatch, rows *sherd.Tensor) *sherd.Tensor
}

// NewExperts draws each expert's weights as [NewLinear] does. It has no biases.
func NewExperts(s *sherd.Session, width, hidden, experts int) *Experts {
	return &Experts{Up: newMatrices(s, experts, 2*hidden, width), Down: newMatrices(s, experts, width, hidden)}
}

// Forward maps x [..., width] to the weighted sum of each token's experts.
func (e *Experts) Forward(x *sherd.Tensor, routing Routing) *sherd.Tensor {
	return briefly(e.Up, func() *sherd.Tensor { return e.forward(x, routing) })
}

func (e *Experts) forward(x *sherd.Tensor, routing Routing) *sherd.Tensor {
	up, count := weightOf(e, e.Up), e.Up.Shape()[0]
	c := engine.For("experts", value(x), value(routing.Experts), value(routing.Weights))
	if routing.Scores != nil && routing.Scores.Dim(-1) != count {
		c.FailOn("experts", nil, "the tokens were routed among %d experts, but there are %d", routing.Scores.Dim(-1), count)
	}
	tokens := x.Cast(operand.ProductType(c, "experts", value(x), value(up))).Reshape(-1, x.Dim(-1))
	if routing.Experts.Rank() != 2 || routing.Experts.Dim(0) != tokens.Dim(0) || !slices.Equal(routing.Experts.Shape(), routing.Weights.Shape()) {
		c.FailOn("experts", []*engine.Value{value(x), value(routing.Experts), value(routing.Weights)}, "the choices and their weights must be [token, choice]")
	}
	local := func(tokens *sherd.Tensor, d *Dispatch) *sherd.Tensor { return e.apply(up, tokens, routing.Weights, d) }
	var y *sherd.Tensor
	if weight := bridge.Param(e.Up); shard.SplitOf(weight) != nil {
		y = acrossRanks(weight, tokens, routing, local)
	} else {
		y = local(tokens, NewDispatch(routing.Experts, count))
	}
	return y.Reshape(append(x.Shape()[:x.Rank()-1], -1)...)
}

// apply runs the experts that this rank has.
func (e *Experts) apply(up, tokens, weights *sherd.Tensor, d *Dispatch) *sherd.Tensor {
	project := func(rows, weight *sherd.Tensor, of *sherd.Param, adapt func(*Dispatch, *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
		y := d.project(rows, weight, inFP8(of))
		if adapt == nil {
			return y
		}
		return y.Add(adapt(d, rows)).Cast(y.DType())
	}
	var h *sherd.Tensor
	raised := func() *sherd.Tensor { return project(d.Spread(tokens), up, e.Up, e.AdaptUp) }
	if inFP8(e.Up) == ir.TransposeRight && e.AdaptUp == nil { // the backward pass reads only the rows' codes
		h = raised()
	} else { // the rows are only copies of the tokens, so it makes them again
		h = Recompute(tokens.Session(), raised)
	}
	if e.UpBias != nil {
		h = d.AddBias(h, e.UpBias.Tensor())
	}
	if e.Activation != nil {
		h = e.Activation(h)
	} else {
		halves := h.Split(1, h.Dim(1)/2, h.Dim(1)/2)
		h = halves[0].SiLU().Mul(halves[1])
	}
	weighted := func(rows *sherd.Tensor) *sherd.Tensor { return rows.Mul(d.Sorted(weights)).Cast(tokens.DType()) }
	if e.DownBias == nil { // the weights' gradient then needs none of the results
		return d.Collect(project(weighted(h), e.Down.Tensor(), e.Down, e.AdaptDown))
	}
	y, bias := project(h, e.Down.Tensor(), e.Down, e.AdaptDown), e.DownBias.Tensor()
	return d.Collect(Recompute(y.Session(), func() *sherd.Tensor { return weighted(d.AddBias(y, bias)) }))
}

// Mixture is a mixture of experts, in the place of a transformer's MLP.
type Mixture struct {
	Router  *Router
	Experts *Experts
	// Shared, if not nil, takes every token, and its result is added. SharedGate, if not nil, gives one number for a token,
	// whose sigmoid multiplies that result.
	Shared, SharedGate Module
}

// NewMixture has a [NewRouter] and [NewExperts], and no shared expert.
func NewMixture(s *sherd.Session, width, hidden, experts, active int) *Mixture {
	return &Mixture{Router: NewRouter(s, width, experts, active), Experts: NewExperts(s, width, hidden, experts)}
}

// Forward implements Module.
func (m *Mixture) Forward(x *sherd.Tensor) *sherd.Tensor {
	y, _ := m.Routed(x)
	return y
}

// Routed is Forward, and also returns the routing, for [Routing.Load].
func (m *Mixture) Routed(x *sherd.Tensor) (y *sherd.Tensor, routing Routing) {
	routing = m.Router.Route(x)
	y = CallFunc(m.Experts, x, func(x *sherd.Tensor) *sherd.Tensor { return m.Experts.Forward(x, routing) })
	if m.Shared == nil {
		return y, routing
	}
	shared := Call(m.Shared, x)
	if m.SharedGate != nil {
		shared = shared.Mul(Call(m.SharedGate, x).Sigmoid())
	}
	return y.Add(shared), routing
}
