package shard

import (
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Sharers is the ranks that a variable's unit spreads it over. The zero value is this rank alone.
type Sharers struct {
	Param *engine.Param // one of the unit, if it has any
	unit  *Unit
	state *state // nil for a parameter's
}

// SharersOf gives those of a parameter.
func SharersOf(p *engine.Param) Sharers { return Sharers{Param: p, unit: UnitOf(p)} }

// SharersOfState gives those of a state variable.
func SharersOfState(v *engine.Variable) (s Sharers) {
	if u, ok := v.Unit.(*Unit); ok {
		s.unit, s.state = u, u.states[v]
		if len(u.params) > 0 {
			s.Param = u.params[0].Param
		}
	}
	return s
}

// Count is how many they are.
func (s Sharers) Count() int {
	if s.unit == nil || s.unit.team == nil {
		return 1
	}
	return s.unit.team.size()
}

// Sum adds the tensors of several sharers. All get the same bits. It bears the variable's name, so ranks that run different layers
// of one shape do not seem to agree.
func (s Sharers) Sum(c *engine.Context, x ir.Val) ir.Val {
	var label string
	if s.state != nil {
		label = s.state.name
	} else {
		label = s.unit.label(memberOf(s.Param))
	}
	for _, g := range s.unit.team.groups {
		x = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations, label)}, x)
	}
	return x
}
