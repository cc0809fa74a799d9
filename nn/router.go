package nn

import (
	"cmp"
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// Router chooses some experts for each token, and weighs them.
type Router struct {
	Weight *sherd.Param // [expert, width]
	Bias   *sherd.Param // [expert], or nil
	// Correction [expert], if not nil, is added to the scores that choose, but not to those that weigh. See [Router.AddCorrection].
	Correction *sherd.Param

	// Active is how many experts a token gets.
	Active int
	// Sigmoid scores each expert alone. Otherwise the scores are a softmax over all experts.
	Sigmoid bool
	// Normalize has a token's weights add up to one. Scale then multiplies them, unless it is zero.
	Normalize bool
	Scale     float64
	// Groups, if not zero, divides the experts into equal runs. A token's experts then come from the ActiveGroups runs whose
	// two best scores have the greatest sum.
	Groups, ActiveGroups int
	// Adapt, if not nil, gives a term [..., expert] that is added to the logits, as a low-rank adapter does.
	Adapt func(x *sherd.Tensor) *sherd.Tensor
}

// NewRouter draws the weight as [NewLinear] does. It takes a softmax, and normalises the weights.
func NewRouter(s *sherd.Session, width, experts, active int) *Router {
	return &Router{Weight: newMatrices(s, experts, width), Active: active, Normalize: true}
}

func newMatrices(s *sherd.Session, dims ...int) *sherd.Param {
	bound := 1 / math.Sqrt(float64(dims[len(dims)-1]))
	return sherd.NewParam(s, sherd.Uniform(-bound, bound), dims...)
}

// AddCorrection makes a Correction of zeros. It is frozen, and is read as Float32 under any policy. Call it before the model
// is distributed.
func (r *Router) AddCorrection() {
	r.Correction = sherd.NewParam(r.Weight.Session(), sherd.Init{}, r.Weight.Shape()[0])
	r.Correction.SetFrozen(true)
	bridge.Param(r.Correction).Reading = engine.ReadExactly
}

// Routing is what a [Router] has decided.
type Routing struct {
	Experts *sherd.Tensor // Int32 [token, active], the best first; of equals, the one with the lower number
	Weights *sherd.Tensor // Float32 [token, active]
	Scores  *sherd.Tensor // Float32 [token, expert], without the correction
}

// Route takes x [..., width], whose other axes all count as tokens. Its product sums to Float32 in any dtype of compute, so
// rounding makes few ties.
func (r *Router) Route(x *sherd.Tensor) Routing {
	weight := weightOf(r, r.Weight)
	c := engine.For("router", value(x), value(weight))
	r.check(c, x, weight)
	dtype := operand.ProductType(c, "router", value(x), value(weight))
	logits := tensor(c.MatMul(value(x.Cast(dtype).Reshape(-1, x.Dim(-1))), c.Convert(value(weight), dtype), true, ir.Float32))
	if r.Bias != nil {
		logits = logits.Add(r.Bias.Tensor())
	}
	if r.Adapt != nil {
		logits = logits.Add(r.Adapt(x).Reshape(-1, weight.Dim(0)))
	}
	var routing Routing
	if r.Sigmoid {
		routing.Scores = logits.Sigmoid()
	} else {
		routing.Scores = logits.Softmax(1)
	}
	routing.Experts = r.choose(logits.Detach(), routing.Scores.Detach())
	switch weights := routing.Scores.Gather(1, routing.Experts); {
	case !r.Normalize:
		routing.Weights = weights
	case r.Sigmoid:
		routing.Weights = sharesOfRows(weights)
	default: // the same, even where a correction has chosen scores too small for Float32
		routing.Weights = logits.Gather(1, routing.Experts).Softmax(1)
	}
	if scale := cmp.Or(r.Scale, 1); scale != 1 {
		routing.Weights = routing.Weights.MulScalar(scale)
	}
	return routing
}

func sharesOfRows(x *sherd.Tensor) *sherd.Tensor {
	return x.Div(x.Sum(1).Unsqueeze(1).AddScalar(1e-20))
}

func (r *Router) check(c *engine.Context, x, weight *sherd.Tensor) {
	operands := []*engine.Value{value(x), value(weight)}
	if x.Rank() == 0 || weight.Rank() != 2 || x.Dim(-1) != weight.Dim(1) {
		c.FailOn("router", operands, "the input's last dimension must be the weight's second")
	}
	within := weight.Dim(0)
	if r.Groups != 0 {
		if r.ActiveGroups < 1 || r.ActiveGroups > r.Groups || within%r.Groups != 0 {
			c.FailOn("router", operands, "cannot take %d of %d equal groups of %d experts", r.ActiveGroups, r.Groups, within)
		}
		within = within / r.Groups * r.ActiveGroups
	}
	if r.Active < 1 || r.Active > within {
		c.FailOn("router", operands, "Active is %d, but a token can get from 1 to %d experts", r.Active, within)
	}
}

func (r *Router) choose(logits, scores *sherd.Tensor) *sherd.Tensor {
	limited := r.Groups != 0 && r.ActiveGroups < r.Groups
	switch {
	case r.Correction != nil:
		scores = scores.Add(r.Correction.Tensor().Detach())
	case !limited: // they are in the scores' order, and differ where those have saturated
		scores = logits
	}
	if limited {
		s, grouped := scores.Session(), scores.Reshape(scores.Dim(0), r.Groups, -1)
		best, _ := grouped.TopK(2, min(2, grouped.Dim(2)))
		_, groups := best.Sum(2).TopK(1, r.ActiveGroups)
		open := groups.Unsqueeze(1).Equal(sherd.Arange(s, r.Groups).Unsqueeze(1)).Any(2).Unsqueeze(2)
		scores = sherd.Where(open, grouped, sherd.Scalar(s, math.Inf(-1))).Reshape(scores.Shape()...)
	}
	_, experts := scores.TopK(1, r.Active)
	return experts
}

// Load returns two Float32 vectors: how many tokens each expert has got, and the sum of its shares of the tokens' scores. Only
// the second has a gradient. A mask of Bools, one for each token, leaves out those that are false; it may be nil.
func (r Routing) Load(mask *sherd.Tensor) (tokens, shares *sherd.Tensor) {
	c := engine.For("load", value(r.Experts), value(r.Scores))
	experts := r.Scores.Dim(1)
	chosen := timesChosen(c, operand.Index(c, "load", value(r.Scores), value(r.Experts), experts, false), experts)
	tokens, shares = tensor(c.Float(chosen)), sharesOfRows(r.Scores)
	if mask != nil {
		counted, zero := mask.Reshape(-1, 1), sherd.Zeros(mask.Session(), sherd.Float32)
		tokens, shares = sherd.Where(counted, tokens, zero), sherd.Where(counted, shares, zero)
	}
	return tokens.Sum(0), shares.Sum(0)
}

// BalanceLoss is the balancing term of the Switch Transformer, on the results of [Routing.Load], which may be summed over
// layers. With an even load it is active, the number of experts that a token gets.
//
// It is linear in shares. So give it the tokens of the whole update, on all ranks, and the shares of one part of that, and the
// parts' terms add up to the update's.
func BalanceLoss(tokens, shares *sherd.Tensor, active int) *sherd.Tensor {
	tokens = tokens.Detach()
	count := tokens.Sum().DivScalar(float64(active)).Clamp(1, math.Inf(1))
	return tokens.Div(count).Mul(shares.Div(count)).Sum().MulScalar(float64(tokens.Len()))
}
