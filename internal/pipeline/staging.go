package pipeline

import (
	"cmp"
	"maps"
	"slices"

	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/draw"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// In a pipeline every rank calls the whole forward function, but computes only one stage of it. Each value that follows from a
// parameter or a state belongs to the stage in which it was made. Those of other stages are stand-ins, which have a type and a
// tape but no data. What follows from data alone is computed by every stage that needs it.
//
// A rehearsal, in which all stages are stand-ins, finds the values that cross from one stage to a later one. A run
// moves those between the ranks, and has each stage performed with them.

// Stages says how a model is divided. An op belongs to the stage of the layer that was entered last.
type Stages struct {
	Root  *boundary.Module // entering it begins the first stage again
	Of    map[*boundary.Module]int
	Last  *boundary.Module // leaving it begins the last stage
	Count int
	// Observe, if not nil, makes a rehearsal a mere sample: it sees every op, none of which is computed, and nothing is drawn.
	Observe func(stage int, op ir.Op, a *ir.Attrs, in []*ir.Type, out []ir.Type)
	// Given, if not nil, sees each operand that follows from data alone and meets a stand-in.
	Given func(v *engine.Value)
}

// Crossing is a value that a later stage uses. The function's result crosses into a stage past the last.
type Crossing struct {
	From, Until int // the stage that makes it, and the last that uses it
	Of          *ir.Type
	Returns     bool // a gradient flows back through it

	ordinal int32
	value   *engine.Value
}

// Access is a stage's use of a parameter or a state.
type Access struct {
	Param    *engine.Param
	Variable *engine.Variable
	Stage    int
	Writes   bool
}

// Rehearsal is what one call of a forward function does.
type Rehearsal struct {
	Crossings []*Crossing // by their stages, and then in the order of their making, so the result is the last
	Accesses  []Access    // each once, in order
	Entered   map[*boundary.Module]bool

	stages *Stages
	draws  []draw.Choice
}

// staging is one call of a forward function, and its engine.Stager.
type staging struct {
	*Rehearsal
	own, at  int     // the stage that is computed, or -1 in the rehearsal; and that which the function has reached
	made     []int32 // by stage, how many values it has made
	drawn    int
	crossing map[engine.StageTag]*Crossing // in the rehearsal all, and otherwise those that leave the own stage
	accessed map[Access]bool
	receive  func(crossing int, of *ir.Type) *engine.Value
	received map[engine.StageTag]*engine.Value
	bound    []*engine.Value // stand-ins that have been given the data of those
	tags     []engine.StageTag
	node     *engine.Node // see NodeOf
}

func (s *staging) newTag() *engine.StageTag {
	if len(s.tags) == cap(s.tags) {
		s.tags = make([]engine.StageTag, 0, 256)
	}
	s.made[s.at]++
	s.tags = append(s.tags, engine.StageTag{Call: s, Stage: int32(s.at), Ordinal: s.made[s.at]})
	return &s.tags[len(s.tags)-1]
}

// run calls the function, and returns the crossings that it has found.
func (s *staging) run(c *engine.Context, f func() *engine.Value) []*Crossing {
	if c.Stager != nil || c.InBackward() {
		c.FailOn("pipeline", nil, "a pipeline cannot run within another, or within a backward pass")
	}
	s.made, s.crossing = make([]int32, s.stages.Count+1), map[engine.StageTag]*Crossing{}
	c.Within(func() {
		c.Stager = s
		result := f()
		if result == nil {
			c.FailOn("pipeline", nil, "the function returned no tensor")
		}
		s.at = s.stages.Count - 1
		result = c.With(ir.Reshape, ir.Attrs{Shape: result.Type().Shape}, result).(*engine.Value)
		s.Claim(result)
		s.at++
		c.Use("pipeline", result)
	})
	return slices.SortedFunc(maps.Values(s.crossing), func(a, b *Crossing) int { return cmp.Or(a.From-b.From, int(a.ordinal-b.ordinal)) })
}

// Rehearse calls a forward function with stand-ins for all stages. It takes the random draws that Perform then repeats.
func Rehearse(c *engine.Context, stages *Stages, f func() *engine.Value) *Rehearsal {
	r := &Rehearsal{stages: stages, Entered: map[*boundary.Module]bool{}}
	c.Scope(func() {
		r.Crossings = (&staging{Rehearsal: r, own: -1, accessed: map[Access]bool{}}).run(c, f)
		_, walk := c.Session().Reachable([]*engine.Value{r.Crossings[len(r.Crossings)-1].value}, 0, 0)
		for _, x := range r.Crossings {
			x.Returns, x.value = x.value.Node() != nil && x.value.Node().Walk == walk, nil
		}
	})
	return r
}

// Perform calls the rehearsed function again, and computes one stage. receive gives a crossing of an earlier stage, by its
// index, in the type that it has in this call. Perform returns the stage's own crossings by their indices, with their tapes,
// for the caller to drop.
func Perform(c *engine.Context, r *Rehearsal, stage int, receive func(crossing int, of *ir.Type) *engine.Value, f func() *engine.Value) map[int]*engine.Value {
	s, made := &staging{Rehearsal: r, own: stage, receive: receive, received: map[engine.StageTag]*engine.Value{}}, map[int]*engine.Value{}
	defer func() {
		for _, v := range s.bound {
			v.Drop()
		}
	}()
	c.Scoped(func() (results []*engine.Value) {
		found := s.run(c, f)
		for i, x := range r.Crossings {
			if x.From != stage {
				continue
			}
			if len(found) == 0 || found[0].Of.Fixed() != x.Of.Fixed() || x.Returns && found[0].value.Node() == nil {
				s.failUnlike(c)
			}
			made[i], results, found = found[0].value, append(results, found[0].value), found[1:]
		}
		if len(found) > 0 {
			s.failUnlike(c)
		}
		return results
	})
	return made
}

func (s *staging) failUnlike(c *engine.Context) {
	c.FailOn("pipeline", nil, "the function is called several times for each micro-batch, and must do the same each time")
}

// Use notes that the present stage uses a value of some stage. If it is the own, a stand-in gets its data.
func (s *staging) Use(c *engine.Context, op string, v *engine.Value) {
	tag, from := *v.Tag, int(v.Tag.Stage)
	switch {
	case tag.Call != s:
		c.FailOn(op, []*engine.Value{v}, "the tensor is from another call of a pipeline's function, and only one stage had its values")
	case from > s.at:
		c.FailOn(op, []*engine.Value{v}, "stage %d of the pipeline uses a tensor of stage %d, but values only flow forward", s.at, from)
	case from == s.at:
	case s.own < 0 || from == s.own:
		if s.crossing[tag] == nil {
			held := v.Hold()
			held.FlowTo(v.Edge())
			held.Tag = nil
			s.crossing[tag] = &Crossing{From: from, Of: v.Type(), ordinal: tag.Ordinal, value: held}
		}
		s.crossing[tag].Until = max(s.crossing[tag].Until, s.at)
	case s.at == s.own && v.IsStandIn():
		s.bind(c, v)
	}
}

// bind gives a stand-in the data and the tape of the value that was received for it.
func (s *staging) bind(c *engine.Context, v *engine.Value) {
	tag := *v.Tag
	if s.received[tag] == nil {
		i := slices.IndexFunc(s.Crossings, func(x *Crossing) bool { return x.From == int(tag.Stage) && x.ordinal == tag.Ordinal })
		if i < 0 || s.Crossings[i].Until < s.own || s.Crossings[i].Of.Fixed() != v.Type().Fixed() {
			s.failUnlike(c)
		}
		c.Apart(func() { s.received[tag] = s.receive(i, v.Type()) })
	}
	v.TakeData(s.received[tag])
	s.bound = append(s.bound, v)
}

// note tells the rehearsal of an access in the present stage.
func (s *staging) note(a Access) {
	a.Stage = s.at
	if s.own < 0 && !s.accessed[a] {
		s.accessed[a], s.Accesses = true, append(s.Accesses, a)
	}
}
