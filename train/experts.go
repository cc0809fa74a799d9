package train

import (
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// balancer measures the load on a model's experts, and adds the balancing term to any objective. A nil one, for a model
// without experts, does nothing.
//
// The term multiplies each expert's share of the update's tokens by its share of their scores. Only the second has a gradient,
// and is a sum over tokens, but each micro-batch needs all of the first. So where one pass does not see the whole update, or
// sees it with noise, a forward pass without either counts the tokens beforehand.
type balancer struct {
	trainer *Trainer
	weight  float64 // of the term; zero for none
	active  int

	counted *sherd.State // [expert]: the tokens of the whole update, in all layers
	// earlier has this rank's tokens [layer*expert] and then its part of the term, over the update's earlier micro-batches.
	earlier *sherd.State

	// Within a call: whether the model's next forward pass is the one to measure, and what that has given.
	wanted, underNoGrad bool
	load                *models.Load
	part                *sherd.Tensor
	shape               []int // of the load
}

// balanceOf is the weight of the balancing term: the one that was chosen, or else the config's.
func balanceOf(chosen *float64, c models.Config) float64 {
	if chosen != nil {
		return *chosen
	}
	return c.Experts().Balance
}

func newBalancer(t *Trainer) (*balancer, error) {
	c := t.recipe.Source.Config
	experts, weight := c.Experts(), balanceOf(t.recipe.Balance, c)
	if experts.Count == 0 {
		if weight != 0 {
			return nil, errors.New("--balance needs a model with experts")
		}
		return nil, nil
	}
	for _, p := range nn.Params(t.Model) {
		if len(p.Shape()) == 3 && p.Shape()[0] == experts.Count && !p.Frozen() {
			// Experts are most of the model, and their narrow copies would lie idle beside their gradients, at the step's peak.
			bridge.Param(p).Reading = engine.ReadCast
		}
	}
	return &balancer{trainer: t, weight: weight, active: experts.Active, counted: sherd.NewState(t.session, sherd.Float32, experts.Count)}, notNegative("balance", weight)
}

// metrics names what report adds.
func (b *balancer) metrics() []string {
	switch {
	case b == nil:
		return nil
	case b.weight == 0:
		return []string{"expert_load_max", "expert_load_min", "idle_experts"}
	}
	return []string{"expert_load_max", "expert_load_min", "idle_experts", "balance_loss"}
}

// loadFor returns where a forward pass of a model puts its load, or nil. Of an objective's passes, the first that trains counts.
func (b *balancer) loadFor(m *models.Model, batch microBatch) *models.Load {
	if b == nil || !b.wanted || m != b.trainer.Model || !b.underNoGrad && !bridge.Session(b.trainer.session).Context().Taping() {
		return nil
	}
	b.wanted, b.load = false, &models.Load{Mask: batch.isCounted()}
	return b.load
}

// measure calls a forward pass, and keeps its load.
func (b *balancer) measure(underNoGrad bool, forward func()) {
	if b != nil {
		b.wanted, b.underNoGrad = true, underNoGrad
		defer func() { b.wanted = false }()
	}
	forward()
}

func (b *balancer) countsFirst(alone bool) bool {
	return b != nil && b.weight != 0 && (!alone || b.trainer.drops)
}

// count runs before an update's passes, if countsFirst.
func (b *balancer) count(update data.Update) error {
	t := b.trainer
	if t.drops {
		nn.SetTraining(t.Model, false)
		defer nn.SetTraining(t.Model, true)
	}
	for i, batches := range t.calls(update.MicroBatches) {
		_, err := t.cacheFor(call{purpose: "counting", batches: len(batches)}).Run(func() *sherd.Tensor {
			tokens := t.sumWithoutGrad(batches, func(batch data.MicroBatch) *sherd.Tensor {
				b.measure(true, func() { t.microBatch(batch).logits(t.Model) })
				return b.load.Tokens.Sum(0)
			})
			b.counted.Set(b.counted.Tensor().MulScalar(float64(min(i, 1))).Add(t.ranks.data.AllReduce(tokens, dist.Sum)))
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// addTerm adds a micro-batch's part of the term to its loss.
func (b *balancer) addTerm(loss *sherd.Tensor, alone bool) *sherd.Tensor {
	if b == nil || b.weight == 0 {
		return loss
	}
	var tokens *sherd.Tensor
	if b.countsFirst(alone) {
		tokens = b.counted.Tensor()
	} else {
		tokens = b.trainer.ranks.data.AllReduce(b.load.Tokens.Sum(0), dist.Sum)
	}
	b.part = nn.BalanceLoss(tokens, b.load.Shares.Sum(0), b.active)
	return loss.Add(b.part.MulScalar(b.weight))
}

// sums ends a micro-batch, and returns what it adds to earlier.
func (b *balancer) sums() *sherd.Tensor {
	if b == nil {
		return nil
	}
	sums := b.load.Tokens.Reshape(-1)
	if b.weight != 0 {
		sums = sherd.Concat(0, sums, b.part.Detach().Reshape(1))
	}
	b.shape, b.load, b.part = b.load.Tokens.Shape(), nil, nil
	return sums
}

// report ends a call, which has given some sums. After the last, it adds the metrics to the update's result.
func (b *balancer) report(result, sums *sherd.Tensor, at place) *sherd.Tensor {
	if b == nil {
		return result
	}
	s, shape, count := b.trainer.session, b.shape, b.shape[0]*b.shape[1]
	if b.earlier == nil {
		b.earlier = sherd.NewState(s, sherd.Float32, sums.Len())
	}
	if !at.first {
		sums = sums.Add(b.earlier.Tensor())
	}
	if !at.last {
		b.earlier.Set(sums)
		return result
	}
	sums = b.trainer.ranks.data.AllReduce(sums, dist.Sum)
	tokens := sums.Slice(0, 0, count).Reshape(shape...)
	relative := tokens.Div(tokens.Sum(1).Unsqueeze(1)).MulScalar(float64(shape[1]))
	idle := tokens.Equal(sherd.Zeros(s, sherd.Float32)).Cast(sherd.Float32).Sum()
	result = sherd.Concat(0, result, sherd.Stack(0, relative.Max(), relative.Min(), idle))
	if b.weight != 0 {
		result = sherd.Concat(0, result, sums.Slice(0, count, count+1))
	}
	return result
}

// splitExperts divides a model's experts among the ranks of --ep, and returns the modules that hold them.
func (t *Trainer) splitExperts(module any) (modules []any, err error) {
	m, isModel := module.(*models.Model)
	if !isModel || t.ranks.experts == nil {
		return nil, nil
	}
	count, ranks := m.Config().Experts().Count, t.ranks.experts.Size()
	switch {
	case m != t.Model && count < ranks: // another model is only sharded
		return nil, nil
	case count == 0:
		return nil, errors.New("--ep needs a model with experts")
	case count < ranks:
		return nil, fmt.Errorf("--ep is %d, but the model has %d experts; use at most that", ranks, count)
	}
	engine.Attached[shard.Hosts](bridge.Session(t.session)).Ranks = t.recipe.RanksPerHost
	if h := t.recipe.hardware; h != nil && t.session.IsFake() {
		engine.Attached[shard.Hosts](bridge.Session(t.session)).Ranks = h.RanksPerHost
	}
	modules = m.ExpertModules()
	if t.recipe.blocks > 0 { // of a sample's blocks alone
		kept := nn.Params(m)
		modules = slices.DeleteFunc(modules, func(each any) bool { return !slices.Contains(kept, nn.Params(each)[0]) })
	}
	for _, each := range modules {
		if err := dist.SplitExperts(each, t.ranks.experts); err != nil {
			return nil, err
		}
		t.room.add(t.session, each)
	}
	return modules, nil
}

// forExperts has a module sharded flat if its experts are too few to share out whole. Padding would otherwise take much of the
// memory and the traffic, as with 8 experts on 64 ranks.
func (t *Trainer) forExperts(policy dist.Policy, module any, shards *dist.Group) dist.Policy {
	if t.balancer == nil {
		return policy
	}
	for _, p := range nn.Params(module) {
		if own := bridge.Param(p).Var().Type(); own.Rank() == 3 && shard.UnitOf(bridge.Param(p)) == nil {
			policy.Flat = policy.Flat || 4*ceilDiv(own.Dim(0), shards.Size())*shards.Size() > 5*own.Dim(0)
		}
	}
	return policy
}
