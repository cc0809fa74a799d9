package models

import (
	"cmp"
	"fmt"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// Experts describes the experts of the blocks that have them, as config.json gives them.
type Experts struct {
	// A token passes through Active of the Count experts, whose MLPs have the width Hidden.
	Count, Active, Hidden int
	// Unless Groups is zero, the experts lie in so many equal runs, and a token's are all in ActiveGroups of those.
	Groups, ActiveGroups int
	// Balance is the weight of the balancing term in the loss. It is zero unless the config has output_router_logits.
	Balance float64
	// Jitter, if not zero, is the share by which noise changes the experts' input while the model trains.
	Jitter float64
}

// withExperts is the own settings of a family that may have experts.
type withExperts interface{ experts(Config) Experts }

// Experts is the zero value for a model that has none.
func (c Config) Experts() Experts {
	if settings, ok := c.own.(withExperts); ok {
		return settings.experts(c)
	}
	return Experts{}
}

// routedSettings are those that most such families share. transformers takes the count under either name.
type routedSettings struct {
	Count         *int    `json:"num_local_experts"`
	SameCount     *int    `json:"num_experts"`
	Active        int     `json:"num_experts_per_tok"`
	Balances      bool    `json:"output_router_logits"`
	BalanceWeight float64 `json:"router_aux_loss_coef"`
}

// settleCount leaves the count in Count alone, so that both spellings are one setting.
func (s *routedSettings) settleCount(f *fields, fallback int) {
	if s.Count != nil && s.SameCount != nil && *s.Count != *s.SameCount {
		f.fail("num_experts", "is %d, but num_local_experts is %d", *s.SameCount, *s.Count)
	}
	s.Count, s.SameCount = cmp.Or(s.Count, s.SameCount, &fallback), nil
}

func (s routedSettings) withHidden(hidden int) Experts {
	e := Experts{Count: *s.Count, Active: s.Active, Hidden: hidden}
	if s.Balances {
		e.Balance = s.BalanceWeight
	}
	return e
}

func (c Config) checkExperts() error {
	const mostExperts, mostActive = 1 << 14, 256
	switch e := c.Experts(); {
	case e.Count < 1 || e.Count > mostExperts:
		return fmt.Errorf("the number of experts is %d, but must be from 1 to %d", e.Count, mostExperts)
	case e.Active < 1 || e.Active > min(e.Count, mostActive):
		return fmt.Errorf("the number of experts for a token is %d, but must be from 1 to %d", e.Active, min(e.Count, mostActive))
	case e.Balance < 0:
		return fmt.Errorf("router_aux_loss_coef is %v, but must be zero or more", e.Balance)
	case e.Jitter < 0 || e.Jitter > 1:
		return fmt.Errorf("router_jitter_noise is %v, but must be from 0 to 1", e.Jitter)
	default:
		return checkSize("an expert's width", e.Hidden, mostWidth)
	}
}

// ExpertModules lists the modules that hold each block's experts and their adapters, for [dist.SplitExperts].
func (m *Model) ExpertModules() (modules []any) {
	for _, l := range m.names.experts {
		if l.weight == l.of.Up {
			modules = append(modules, l.of)
		}
	}
	return modules
}

// Load receives what the routers have done in a forward pass; see [nn.Routing.Load] and [nn.BalanceLoss]. Its tensors stay nil
// if no block has experts.
type Load struct {
	// Mask, if not nil, is Bools in the shape of the IDs, which leave out padding. Tokens count whether or not they are scored.
	Mask *sherd.Tensor
	// Tokens is how many tokens each expert has got, and Shares its summed shares of their scores. Both are Float32 [layer, expert],
	// with a row for each block that has experts.
	Tokens, Shares *sherd.Tensor
}

// loadSoFar gathers a Load, block by block.
type loadSoFar struct {
	*Load
	tokens, shares []*sherd.Tensor
	complete       bool // later routings add nothing
}

// noteRouting adds a block's routing of all tokens to the load, if that is wanted.
func (p *pass) noteRouting(routing nn.Routing) {
	if l := &p.load; l.Load != nil && !l.complete {
		tokens, shares := routing.Load(l.Mask)
		l.tokens, l.shares = append(l.tokens, tokens.Keep()), append(l.shares, shares.Keep()) // a checkpointed block is a scope
	}
}

// finishLoad hands the load over.
func (p *pass) finishLoad() {
	l := p.load
	if len(l.tokens) == 0 {
		return
	}
	l.Tokens, l.Shares = sherd.Stack(0, l.tokens...), sherd.Stack(0, l.shares...)
	for i := range l.tokens {
		l.tokens[i].Free()
		l.shares[i].Free()
	}
}

// routes is a feedForward with experts. route gets what forward gets, and notes the routing in the pass.
type routes interface {
	route(x *sherd.Tensor, p *pass) nn.Routing
}

// keepScored is that of the pass, between the last block's two parts. The other tokens need no expert, but count in the load.
func (b *Block) keepScored(x *sherd.Tensor, p *pass) *sherd.Tensor {
	if f, ok := b.feedForward.(routes); ok && p.scored != nil && p.load.Load != nil {
		f.route(callNorm(b.feedForwardNorm, x), p)
		p.load.complete = true
	}
	return p.keepScored(x)
}
