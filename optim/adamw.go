package optim

import (
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/optstate"
)

// AdamW is Adam with decoupled weight decay, as in PyTorch. Its moments are sharded like their parameters. They are
// float32, or bytes with [NewAdamW8].
type AdamW struct {
	LR, Beta1, Beta2, Epsilon, WeightDecay float64
	// Coupled adds the decay to the gradient instead, as PyTorch's Adam does.
	Coupled bool
	// RoundRandomly has each update of a BFloat16 parameter go up or down at random, so that steps too small for the dtype still
	// add up. Such a parameter then needs no float32 copy. The draws do not depend on the layout of ranks.
	RoundRandomly bool

	kind    optstate.OptimizerKind
	members members
	starts  map[runsOf]*engine.Variable // for parameters that a mesh has cut; see positions
}

var adamWKind = optstate.OptimizerKind{Name: "adamw", States: []string{"first_moment", "second_moment"}}

// NewAdamW starts with PyTorch's settings: LR 1e-3, betas 0.9 and 0.999, Epsilon 1e-8 and WeightDecay 0.01.
func NewAdamW(params []*sherd.Param) *AdamW { return newAdamW(adamWKind, params) }

func newAdamW(kind optstate.OptimizerKind, params []*sherd.Param) *AdamW {
	o := &AdamW{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, WeightDecay: 0.01, kind: kind, starts: map[runsOf]*engine.Variable{}}
	o.members.add(kind, params, nil)
	return o
}

// AddGroup gives parameters settings of their own, which start as the optimizer's. It adds those that are new.
func (o *AdamW) AddGroup(params []*sherd.Param) *Group {
	group := &Group{LRScale: 1, WeightDecay: o.WeightDecay}
	if o.starts == nil { // the optimizer is a literal
		o.kind, o.starts = adamWKind, map[runsOf]*engine.Variable{}
	}
	o.members.add(o.kind, params, group)
	return group
}

// ZeroGrad makes the gradients absent, without an update.
func (o *AdamW) ZeroGrad() { o.members.zeroGrad() }

// Step updates each parameter that has a gradient, and consumes the gradient. Others are left untouched.
func (o *AdamW) Step() { o.StepIf(nil) }

// StepIf is Step, except that where a Bool scalar is false it only consumes the gradients. It breaks no graph, so it
// can skip an update whose gradients are not finite. Ranks decide together: all skip it if the condition is false on any.
func (o *AdamW) StepIf(condition *sherd.Tensor) {
	if !(o.Beta1 >= 0 && o.Beta1 < 1 && o.Beta2 >= 0 && o.Beta2 < 1) {
		fault.Fail("adamw", "the betas %v and %v must be in [0, 1)", o.Beta1, o.Beta2)
	}
	checkSetting("epsilon", o.Epsilon)
	o.members.checkSettings(o.LR, o.WeightDecay)
	common := []float64{o.LR, o.WeightDecay, o.Beta1, o.Beta2, o.Epsilon}
	if o.Coupled {
		common = append(common, 1)
	}
	o.members.step(condition, common, func(c *engine.Context, due []*member, condition ir.Val) {
		type cohort struct {
			steps *engine.Variable
			group *Group
		}
		o.members.countSteps(c, due, condition)
		var masks [ir.AdamSettings]ir.Val
		shared := map[cohort]ir.Val{}
		for _, m := range due {
			settings := shared[cohort{m.Steps, m.group}]
			if settings == nil {
				settings = o.settings(c, m, condition, &masks)
				shared[cohort{m.Steps, m.group}] = settings
			}
			tidily(c, func() { o.update(c, m, settings) })
		}
	})
}

// update changes a member's weight and moments, and consumes its gradient.
func (o *AdamW) update(c *engine.Context, m *member, settings ir.Val) {
	weight, grad := ir.Val(c.Get(m.Param.Var())), wholeGrad(c, m)
	if _, decay := m.settings(o.LR, o.WeightDecay); o.Coupled {
		grad = c.Add(grad, times(c, c.Float(weight), decay))
	}
	rounds := o.RoundRandomly && weight.Type().DType == ir.BFloat16
	if rounds {
		weight = c.Float(weight)
	}
	if block := o.members.core.Block(&m.Member); block > 0 {
		weight = o.updateInBlocks(c, m, weight, grad, settings, block)
	} else {
		moments := o.members.states(m)
		updated := [3]ir.Val(c.Multi(ir.AdamW, ir.Attrs{}, weight, grad, c.Get(moments[0]), c.Get(moments[1]), settings))
		weight = updated[0]
		c.Set(moments[0], updated[1].(*engine.Value))
		c.Set(moments[1], updated[2].(*engine.Value))
	}
	if rounds {
		weight = o.roundRandomly(c, m, weight)
	}
	c.SetParam(m.Param, weight.(*engine.Value))
	c.SetGrad(m.Param, nil)
}

// countSteps advances the counters of the members that are due. A counter that others share too is split first.
func (m *members) countSteps(c *engine.Context, due []*member, condition ir.Val) {
	idle := map[*engine.Variable]int{}
	if len(due) < len(m.list) {
		for _, each := range m.list {
			idle[each.Steps]++
		}
		for _, each := range due {
			idle[each.Steps]--
		}
	}
	advanced := map[*engine.Variable]*engine.Variable{}
	for _, each := range due {
		steps := advanced[each.Steps]
		if steps == nil {
			steps = each.Steps
			if idle[steps] > 0 {
				steps = c.Clone(steps)
			}
			increase := c.Full(ir.Int32, ir.Shape{}, 1)
			if condition != nil {
				increase = c.Cast(condition, ir.Int32)
			}
			c.Set(steps, c.Add(c.Get(steps), increase).(*engine.Value))
			advanced[each.Steps] = steps
		}
		each.Steps = steps
	}
}

// settings computes the AdamW op's settings as one vector, so that they take one small kernel. masks keeps those
// that pick one setting, for the next call.
func (o *AdamW) settings(c *engine.Context, m *member, condition ir.Val, masks *[ir.AdamSettings]ir.Val) ir.Val {
	lr, decay := m.settings(o.LR, o.WeightDecay)
	if o.Coupled {
		decay = 0
	}
	vector := func(values [ir.AdamSettings]float32) ir.Val {
		return c.From(ir.Type{DType: ir.Float32, Shape: ir.Dims(ir.AdamSettings)}, engine.Bytes(values[:]))
	}
	plain := vector([...]float32{
		ir.AdamDecay: float32(1 - lr*decay), ir.AdamStepSize: float32(lr), ir.AdamFirstWeight: float32(1 - o.Beta1),
		ir.AdamSecondWeight: float32(1 - o.Beta2), ir.AdamSecondScale: 1, ir.AdamEpsilon: float32(o.Epsilon), ir.AdamApply: 1,
	})
	halfLog := func(beta float64) float32 { return float32(min(-math.Log(beta)/2, 100)) }
	rates := vector([ir.AdamSettings]float32{ir.AdamStepSize: halfLog(o.Beta1), ir.AdamSecondScale: halfLog(o.Beta2)})
	// 1 - beta^steps is 2h/(1+h) for this h, which keeps its precision when beta is near 1.
	h := c.Do(ir.Tanh, c.Mul(rates, c.Spread(c.Float(c.Get(m.Steps)), rates)))
	inverse := c.Div(c.Shift(h, 1), c.Scale(h, 2))
	at := func(i int, v, elsewhere ir.Val) ir.Val {
		if masks[i] == nil {
			index := c.With(ir.Iota, ir.Attrs{Shape: ir.Dims(ir.AdamSettings)})
			masks[i] = c.Do(ir.Equal, index, c.Like(index, float64(i)))
		}
		return c.Do(ir.Select, masks[i], v, elsewhere)
	}
	settings := at(ir.AdamStepSize, c.Mul(plain, inverse), at(ir.AdamSecondScale, c.Do(ir.Sqrt, inverse), plain))
	if condition != nil {
		settings = at(ir.AdamApply, c.Spread(c.Float(condition), settings), settings)
	}
	return settings
}
