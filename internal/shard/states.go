package shard

import (
	"fmt"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// state is what a unit knows of a state variable.
type state struct {
	name string
	// refusal is set while it holds a total over this rank's rows. That may be a counter, which the program adds up over the
	// ranks later, so it must stay the rank's own. But a model that used it would differ from rank to rank.
	refusal *error
}

// AdoptState makes a state variable the unit's, unless it is an inner one's.
func (u *Unit) AdoptState(name string, v *engine.Variable) {
	if v.Unit != nil {
		return
	}
	if u.states == nil {
		u.states = map[*engine.Variable]*state{}
	}
	v.Unit, u.states[v] = u, &state{name: name}
}

// GetState is Get for a user's state.
func GetState(c *engine.Context, v *engine.Variable) *engine.Value {
	value := c.Get(v)
	if u, _ := v.Unit.(*Unit); u != nil && u.states[v].refusal != nil {
		value.NoteTally(u.states[v].refusal)
	}
	return value
}

// noteTotal says whether the state now holds a total over this rank's rows.
func (s *state) noteTotal(c context, isTotal bool) {
	before := s.refusal
	if isTotal == (before != nil) {
		return
	}
	c.OnFailure(func() { s.refusal = before })
	s.refusal = nil
	if isTotal {
		s.refusal = new(fmt.Errorf("the state %s was set from a Sum, Max or Min over this rank's rows alone, so the ranks' models "+
			"would differ; pass that result through Group.AllReduce before Set, or use Mean, which is averaged for you; "+
			"to keep each rank's own, hold the state outside the distributed module", s.name))
	}
}

// SetState is Set for a user's state. A running statistic is told from a carry or a cache by its value, which follows from a
// mean over rows. The ranks average it by their numbers of rows, so a running mean is that of one rank with all of them.
func SetState(in *engine.Context, v *engine.Variable, to *engine.Value) {
	c := context{in}
	u, _ := v.Unit.(*Unit)
	if u == nil || u.team == nil {
		c.Set(v, to)
		return
	}
	if to.MeanOf() == 0 || !to.Type().DType.IsFloat() {
		c.Set(v, to)
		u.states[v].noteTotal(c, to.IsTotal())
		return
	}
	u.states[v].noteTotal(c, false)
	c.untaped(func() {
		n, own := to.Type().Elements(), c.flatten(c.Float(to))
		rows := c.Reshape(c.Scalar(ir.Float32, float64(to.MeanOf())), ir.Dims(1))
		sums := c.Do(ir.Concat, c.Mul(own, c.Spread(rows, own)), rows)
		for _, g := range u.team.groups {
			sums = c.With(ir.AllReduce, ir.Attrs{Ranks: g.Ranks(ir.Activations, "the running statistic "+u.states[v].name)}, sums)
		}
		mean := c.Div(c.Slice(sums, 0, 0, n), c.Spread(c.Slice(sums, 0, n, n+1), own))
		c.Set(v, c.Reshape(c.Cast(mean, to.Type().DType), to.Type().Shape).(*engine.Value))
	})
}
