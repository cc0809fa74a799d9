package pipeline

import (
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Enter implements boundary.Follower.
func (s *staging) Enter(m *boundary.Module) {
	if stage, isLayer := s.stages.Of[m]; isLayer || m == s.stages.Root {
		s.at, s.Entered[m] = stage, true
	}
}

// Leave implements boundary.Follower.
func (s *staging) Leave(m *boundary.Module) {
	if m == s.stages.Last {
		s.at = s.stages.Count - 1
	}
}

// Repeat implements draw.Repeater. Only the rehearsal draws.
func (s *staging) Repeat(c *engine.Context, next func() draw.Choice) draw.Choice {
	switch {
	case s.stages.Observe != nil:
		return draw.Choice{}
	case s.own < 0:
		s.draws = append(s.draws, next())
	case s.drawn == len(s.draws):
		s.failUnlike(c)
	}
	s.drawn++
	return s.draws[s.drawn-1]
}

// The methods below implement engine.Stager.

func (s *staging) IsElsewhere() bool { return s.at != s.own }

func (s *staging) Computes(v *engine.Value) bool { return v.Tag == nil || int(v.Tag.Stage) == s.own }

func (s *staging) StandsIn(anyStaged bool) bool {
	return s.IsElsewhere() && (s.stages.Observe != nil || anyStaged)
}

// NodeOf gives all stand-ins one node, except in the rehearsal, which asks where their gradients flow.
func (s *staging) NodeOf(c *engine.Context, in []*engine.Value) *engine.Node {
	if s.own < 0 {
		return c.NewStandInNode(in)
	}
	if s.node == nil {
		s.node = c.NewStandInNode(nil)
	}
	return s.node
}

func (s *staging) Claim(v *engine.Value) {
	if s.IsElsewhere() {
		v.BecomeStandIn()
	}
	v.Tag = s.newTag()
}

func (s *staging) Applied(op ir.Op, a *ir.Attrs, in []*engine.Value, out []ir.Type) {
	if s.stages.Observe != nil {
		types := make([]*ir.Type, len(in))
		for i, v := range in {
			types[i] = v.Type()
		}
		s.stages.Observe(s.at, op, a, types, out)
	}
	for _, v := range in {
		if s.stages.Given != nil && v.Tag == nil {
			s.stages.Given(v)
		}
	}
}

func (s *staging) Read(c *engine.Context, p *engine.Param) (v *engine.Value) {
	s.note(Access{Param: p})
	if !s.IsElsewhere() {
		c.Unstaged(func() { v = c.ReadParam(p) })
		s.Claim(v)
		return v
	}
	extent := p.Var().Extent()
	of := &ir.Type{DType: p.Var().Type().DType, Shape: extent.Full()}
	if p.Split != nil {
		of.Shape = of.With(0, extent.Whole.Dim(0))
	}
	if p.Placement() != nil && ir.IsNarrow(p.Placement().Compute()) && p.Reading != engine.ReadExactly {
		of.DType = p.Placement().Compute()
	}
	return c.NewStandIn(of, c.Taping() && !p.Frozen())
}

func (s *staging) Get(c *engine.Context, v *engine.Variable) (value *engine.Value) {
	s.note(Access{Variable: v})
	if s.IsElsewhere() {
		return c.NewStandIn(v.Type(), false)
	}
	c.Unstaged(func() { value = c.Get(v) })
	s.Claim(value)
	return value
}

func (s *staging) Sets(v *engine.Variable) bool {
	s.note(Access{Variable: v, Writes: true})
	return !s.IsElsewhere()
}

// inletOf returns v's data as a tensor whose gradient, if a backward pass gives it one, goes to a function and no further.
func inletOf(c *engine.Context, v *engine.Value, take func(grad *engine.Value)) *engine.Value {
	inlet, n := v.Hold(), c.NewNode(0, 0)
	n.Site, n.Outputs, n.Types = c.Here(nil), 1, []ir.Type{*v.Type()}
	n.Backward = func(_, grads []*engine.Value) []*engine.Value { take(grads[0]); return nil }
	c.Attach(inlet, n, 0)
	return inlet
}
