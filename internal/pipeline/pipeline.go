// Package pipeline divides a model's layers among ranks, and takes micro-batches through them. The engine computes one stage
// of a forward function at a time; see its staging.go. This package chooses the stages, orders each rank's passes, and moves
// values and gradients between them as ordinary ops, so eager and compiled code share it. Functions fail as package fault says.
package pipeline

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
)

const op = "pipeline"

// Layer is a module before which a stage may begin.
type Layer struct {
	Module *boundary.Module
	Params []*engine.Param
}

// Model is what a pipeline divides.
type Model struct {
	Root   *boundary.Module
	Layers []Layer
	Params []*engine.Param
	// Sample is a forward pass, which is only watched.
	Sample func() *engine.Value
}

// Division says where a model's layers and parameters lie. It is the same on all ranks.
type Division struct {
	stages  Stages
	ranks   int
	StageOf []int   // by layer
	Holders [][]int // by parameter, in the model's order
}

// Divide cuts a model into stages of about equal cost, which lie on the ranks in turn. What comes before the first layer
// belongs to the first stage, and what follows the last layer, to the last. A rank holds the parameters that its stages read.
func Divide(c *engine.Context, m Model, ranks, stages int) *Division {
	last := m.Layers[len(m.Layers)-1].Module
	costs, tapes := make([]Part, len(m.Layers)+1), c.Taping()
	apart := &Stages{Root: m.Root, Of: map[*boundary.Module]int{}, Last: last, Count: len(costs)}
	apart.Observe = func(part int, op ir.Op, a *ir.Attrs, in []*ir.Type, out []ir.Type) {
		if c.Taping() == tapes {
			costs[part].Cost += costOf(op, a, in, out)
			costs[part].Saved += bytesOf(op, a, in, out)
		} else { // it has no backward pass, which costs twice as much again
			costs[part].Cost += costOf(op, a, in, out) / 3
		}
	}
	for i, l := range m.Layers {
		if _, listed := apart.Of[l.Module]; listed || l.Module == m.Root {
			fault.Fail(op, "layer %d, %s, is the whole model or is listed twice", i, l.Module.Name())
		}
		apart.Of[l.Module] = i
	}
	sample := Rehearse(c, apart, m.Sample)
	for _, l := range m.Layers {
		if !sample.Entered[l.Module] {
			fault.Fail(op, "the sample does not call %s through nn.Call", l.Module.Name())
		}
	}
	if !slices.ContainsFunc(sample.Accesses, func(a Access) bool { return a.Param != nil && a.Stage == len(m.Layers) }) {
		costs[len(m.Layers)-1].Cost += costs[len(m.Layers)].Cost // a loss alone is no stage
		costs = costs[:len(m.Layers)]
	}
	if stages > len(costs) {
		fault.Fail(op, "%s can be cut into at most %d stages, not %d", m.Root.Name(), len(costs), stages)
	}
	for _, a := range sample.Accesses {
		if a.Param != nil && a.Stage < len(costs) {
			whole, copies := a.Param.Var().Extent().Full(), map[bool]float64{true: 1, false: 4}[a.Param.Frozen()] // with a gradient and two moments
			costs[a.Stage].Held += copies * float64(whole.Elements()*a.Param.Var().Type().DType.Size())
		}
	}
	stageOf := append(Balance(costs, stages, ranks), stages-1)
	d := &Division{Stages{Root: m.Root, Of: map[*boundary.Module]int{}, Last: last, Count: stages}, ranks, stageOf[:len(m.Layers)], nil}
	holders := map[*engine.Param][]int{}
	for i, l := range m.Layers {
		d.stages.Of[l.Module] = stageOf[i]
		for _, p := range l.Params {
			holders[p] = append(holders[p], stageOf[i]%ranks)
		}
	}
	for _, a := range sample.Accesses {
		holders[a.Param] = append(holders[a.Param], stageOf[a.Stage]%ranks)
	}
	for _, p := range m.Params {
		if holders[p] == nil { // any stage may yet read it
			holders[p] = everyRank(ranks)
		}
		d.Holders = append(d.Holders, slices.Compact(slices.Sorted(slices.Values(holders[p]))))
	}
	return d
}

func everyRank(ranks int) (all []int) {
	for rank := range ranks {
		all = append(all, rank)
	}
	return all
}

// Pipeline is one rank's end of a divided model.
type Pipeline struct {
	*Division
	// Lay, if not nil, cuts a value over a mesh for its way between stages, as its type alone decides.
	Lay func(*engine.Value) *engine.Value

	group      *shard.Group
	rank       int
	params     []*engine.Param
	neighbours map[int]*shard.Group            // by the other rank
	sharers    map[*shard.Holding]*shard.Group // of the parameters that this rank holds with others
	outside    *shard.Holding                  // stands for that of a parameter which is no part of the model
	exchange   func(c *engine.Context, label string, own []int) [][]int
	schedules  map[shape][]step
	watch      *place.Watch
	compared   map[bool]bool // whether the ranks' data has been, by whether the run trains
}

// New has this rank give up the parameters of the others. subgroup forms a group of some of the pipeline's ranks, and its
// members call it in one order.
func New(c *engine.Context, d *Division, params []*engine.Param, group *shard.Group, subgroup func(ranks []int) *shard.Group) *Pipeline {
	p := &Pipeline{
		Division: d, group: group, rank: group.Comm.Rank(), params: params, neighbours: map[int]*shard.Group{},
		outside: &shard.Holding{Pipeline: group, Ranks: everyRank(d.ranks)}, exchange: shard.Exchanger(group), schedules: map[shape][]step{},
	}
	p.sharers, p.compared = map[*shard.Holding]*shard.Group{p.outside: group}, map[bool]bool{}
	if d.ranks == 1 {
		return p
	}
	p.watch = place.NewWatch(c.Session(), group)
	for stage := range min(d.stages.Count-1, d.ranks) {
		if pair := []int{stage, (stage + 1) % d.ranks}; slices.Contains(pair, p.rank) {
			p.neighbours[pair[0]+pair[1]-p.rank] = subgroup(slices.Sorted(slices.Values(pair)))
		}
	}
	holdings := map[string]*shard.Holding{}
	for i, param := range params {
		key := fmt.Sprint(d.Holders[i])
		if holdings[key] == nil {
			h := &shard.Holding{Pipeline: group, Ranks: d.Holders[i], Owner: p}
			if h.IsOwn() && len(h.Ranks) > 1 {
				p.sharers[h] = subgroup(h.Ranks)
			}
			holdings[key] = h
		}
		shard.Hold(c, param, holdings[key])
	}
	return p
}

// Of is the pipeline of several ranks that a parameter lies in, or nil.
func Of(param *engine.Param) *Pipeline {
	if h := shard.HoldingOf(param); h != nil {
		return h.Owner.(*Pipeline)
	}
	return nil
}

// SharersOf is the group of the ranks that hold a parameter, or nil unless they are this one and others.
func (p *Pipeline) SharersOf(param *engine.Param) *shard.Group { return p.sharers[p.holdingOf(param)] }

func (p *Pipeline) holdingOf(param *engine.Param) *shard.Holding {
	if h := shard.HoldingOf(param); h != nil {
		return h
	}
	return p.outside
}

// units lists those of the parameters that this rank holds.
func (p *Pipeline) units() (units []*shard.Unit) {
	for _, param := range p.params {
		if u := shard.UnitOf(param); u != nil && !param.IsElsewhere && !slices.Contains(units, u) {
			units = append(units, u)
		}
	}
	return units
}
