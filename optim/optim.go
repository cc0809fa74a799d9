// Package optim has optimizers, clipping and learning-rate schedules. An optimizer's settings are plain fields: a change
// takes effect at the next step, and compiles nothing.
package optim

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Group is parameters with settings of their own.
type Group struct {
	LRScale     float64 // multiplies the optimizer's LR
	WeightDecay float64 // replaces the optimizer's
}

// member is a parameter in an optimizer.
type member struct {
	param  *engine.Param
	group  *Group // nil for the optimizer's own settings
	states []*engine.Variable
	// steps counts the parameter's updates. Parameters that have always been updated together share it.
	steps *engine.Variable
}

// members is what all optimizers share.
type members struct {
	session *engine.Session
	list    []*member
	byParam map[*engine.Param]*member
}

func (m *members) add(params []*sherd.Param, group *Group) {
	var steps *engine.Variable
	for _, each := range params {
		p := (*engine.Param)(each)
		switch {
		case p == nil:
			engine.Fail("optimizer", "a parameter is nil")
		case m.session == nil:
			m.session, m.byParam = p.Session(), map[*engine.Param]*member{}
		case m.session != p.Session():
			engine.Fail("optimizer", "%s belongs to another session", p.Name())
		}
		if m.byParam[p] == nil {
			if steps == nil {
				steps = m.session.NewVariable(ir.Type{DType: ir.Int32})
			}
			m.byParam[p] = &member{param: p, steps: steps}
			m.list = append(m.list, m.byParam[p])
		}
		m.byParam[p].group = group
	}
}

func (m *members) zeroGrad() {
	if m.session == nil {
		return
	}
	c := m.session.Context()
	for _, each := range m.list {
		c.SetGrad(each.param, nil)
	}
}

// step calls update with the members that have a gradient, and with the condition as a scalar, or nil.
func (m *members) step(condition *sherd.Tensor, update func(c *engine.Context, due []*member, condition ir.Val)) {
	if m.session == nil {
		engine.Fail("optimizer", "it has no parameters")
	}
	c := m.session.Context()
	c.Update(func() {
		c.Scope(func() {
			var scalar ir.Val
			if condition != nil {
				if condition.DType() != sherd.Bool || condition.Len() != 1 {
					engine.Fail("optimizer", "the condition must be one bool, not %s", condition.Type())
				}
				scalar = (*engine.Value)(condition.Reshape())
			}
			due := slices.DeleteFunc(slices.Clone(m.list), func(each *member) bool { return !c.HasGrad(each.param) })
			update(c, due, scalar)
		})
	})
	c.EndUpdate()
}

// state returns one of the member's state variables. They are made on first use, by when the parameter is sharded.
func (m *member) state(i int) *engine.Variable {
	for len(m.states) <= i {
		m.states = append(m.states, m.param.NewLike(ir.Float32))
	}
	return m.states[i]
}

func (m *member) settings(lr, weightDecay float64) (_, _ float64) {
	if m.group == nil {
		return lr, weightDecay
	}
	return lr * m.group.LRScale, m.group.WeightDecay
}
