package optim

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/optstate"
)

// RMSprop divides each gradient by the root of a moving average of its squares, as in PyTorch, and is not centred.
// WeightDecay adds to the gradient.
type RMSprop struct {
	// Alpha is how much of the average a step keeps.
	LR, Alpha, Epsilon, WeightDecay, Momentum float64

	members members
}

var rmspropKind = optstate.OptimizerKind{Name: "rmsprop", States: []string{"squares", "velocity"}}

// NewRMSprop starts with PyTorch's settings: LR 0.01, Alpha 0.99, Epsilon 1e-8 and zeros otherwise.
func NewRMSprop(params []*sherd.Param) *RMSprop {
	o := &RMSprop{LR: 0.01, Alpha: 0.99, Epsilon: 1e-8}
	o.members.add(rmspropKind, params, nil)
	return o
}

// AddGroup gives parameters settings of their own, which start as the optimizer's. It adds those that are new.
func (o *RMSprop) AddGroup(params []*sherd.Param) *Group {
	group := &Group{LRScale: 1, WeightDecay: o.WeightDecay}
	o.members.add(rmspropKind, params, group)
	return group
}

// ZeroGrad makes the gradients absent, without an update.
func (o *RMSprop) ZeroGrad() { o.members.zeroGrad() }

// Step updates each parameter that has a gradient, and consumes the gradient. Others are left untouched.
func (o *RMSprop) Step() { o.StepIf(nil) }

// StepIf is Step, except that where a Bool scalar is false on any rank it only consumes the gradients.
func (o *RMSprop) StepIf(condition *sherd.Tensor) {
	if !(o.Alpha >= 0 && o.Alpha < 1) {
		fault.Fail("rmsprop", "alpha must be in [0, 1), not %v", o.Alpha)
	}
	checkSetting("epsilon", o.Epsilon)
	checkSetting("momentum", o.Momentum)
	o.members.checkSettings(o.LR, o.WeightDecay)
	o.members.step(condition, []float64{o.LR, o.WeightDecay, o.Alpha, o.Epsilon, o.Momentum}, func(c *engine.Context, due []*member, condition ir.Val) {
		for _, m := range due {
			tidily(c, func() { o.update(c, m, condition) })
		}
	})
}

func (o *RMSprop) update(c *engine.Context, m *member, condition ir.Val) {
	lr, decay := m.settings(o.LR, o.WeightDecay)
	m.apply(c, o.members.states(m), false, condition, func(grad ir.Val, old []ir.Val) []ir.Val {
		grad = c.Add(grad, times(c, old[0], decay))
		squares := c.Add(times(c, old[1], o.Alpha), times(c, c.Mul(grad, grad), 1-o.Alpha))
		velocity := c.Add(times(c, old[2], o.Momentum), c.Div(grad, plus(c, c.Do(ir.Sqrt, squares), o.Epsilon)))
		return []ir.Val{c.Sub(old[0], times(c, velocity, lr)), squares, velocity}
	})
}
