package dist

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/place"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/nn"
)

// Shard makes a unit of the parameters of a module, given by its pointer, that are in no unit yet. Each rank then holds
// only its part of their weights, gradients and optimizer state. They are gathered for [nn.Call], and their gradients
// reduced as soon as the backward pass has them all.
//
// Shard the blocks first, and then the whole model. A unit within another must be called through nn.Call.
// Every rank calls Shard, before the first optimizer step. Names of parameters do not change. State variables
// start with the values that they have on rank 0.
func Shard(module any, group *Group, policy Policy) error {
	return distribute("shard", module, group, policy)
}

// Replicate makes a unit whose parameters every rank holds whole. Their gradients are reduced in buckets while the
// backward pass goes on. Parameters and state variables start with the values that they have on rank 0.
func Replicate(module any, group *Group, policy Policy) error {
	return distribute("replicate", module, group, policy)
}

func distribute(op string, module any, group *Group, policy Policy) error {
	d, err := policy.distribution(group, op == "shard")
	if err != nil {
		return fmt.Errorf("%s: %w", op, err)
	}
	return sherd.Try(func() {
		if v := reflect.ValueOf(module); v.Kind() != reflect.Pointer || v.IsNil() {
			fault.Fail(op, "a module is given by a pointer, not by %T", module)
		}
		s := bridge.Session(group.session)
		if s.Context().Recording() {
			fault.Fail(op, "a model cannot be distributed within a compiled call")
		}
		m := boundary.Of(s, module)
		free, inner := claim(op, s, m, module)
		checkSplits(op, free, group, policy.Replicas)
		checkTwins(op, free, group, policy.Replicas)
		checkStages(op, free, group, policy.Replicas)
		spanMeshes(op, free, group, policy.Replicas)
		for _, g := range []*Group{group, policy.Replicas} {
			if g != nil {
				g.agree(op, describe(s, free, d))
			}
		}
		unit := shard.NewUnits(s, free, d)
		m.Unit = unit
		for _, p := range free {
			m.Guard(p)
		}
		shard.Enclose(s, unit, append(inner, unit.Units()[1:]...))
		states := nn.NamedStates(module)
		for _, state := range states {
			unit.AdoptState(state.Name, bridge.Variable(state.Value))
		}
		if !s.IsFake() {
			startAlike(op, s.Context(), d, free, states)
		}
	})
}

// claim returns a module's parameters that are in no unit, and the units of the modules within it.
func claim(op string, s *engine.Session, m *boundary.Module, module any) (free []*engine.Param, inner []*shard.Unit) {
	if m.Unit != nil {
		fault.Fail(op, "%s is %s already", m.Name(), applied(m))
	}
	within := map[*shard.Unit]bool{}
	for _, named := range nn.NamedModules(module) {
		if each := boundary.Find(s, named.Value); each != nil && each.Unit != nil {
			for _, unit := range shard.UnitOfModule(each).Units() {
				inner, within[unit] = append(inner, unit), true
			}
		}
	}
	params := nn.NamedParams(module)
	if len(params) == 0 {
		fault.Fail(op, "%s has no parameters", m.Name())
	}
	for _, named := range params {
		switch p := bridge.Param(named.Value); {
		case p.Session() != s:
			fault.Fail(op, "%s and the group belong to different sessions", p.Name())
		case shard.UnitOf(p) == nil:
			free = append(free, p)
		case !within[shard.UnitOf(p)] && !p.IsElsewhere:
			fault.Fail(op, "%s is in a unit outside %s; distribute inner modules first, and leave a parameter that two "+
				"share to a module that holds both", p.Name(), m.Name())
		}
	}
	return free, inner
}

// describe lists what ranks must agree on, since a difference would go unseen and train another model on each.
func describe(s *engine.Session, params []*engine.Param, d shard.Distribution) string {
	size := func(g *shard.Group) int {
		if g == nil {
			return 1
		}
		return g.Comm.Size()
	}
	var text strings.Builder
	fmt.Fprintf(&text, "seed %d\n%d shards and %d replicas\n", s.Random().State().Seed, size(d.Shard), size(d.Replicate))
	fmt.Fprintf(&text, "Compute %s\nReduce %s\nthe %s of gradients\n", d.Compute, d.Reduce, d.Reduction)
	fmt.Fprintf(&text, "Flat %t\nReshard %d\nBucketBytes %d\n", d.Flat, d.Reshard, d.BucketBytes)
	for _, p := range params {
		fmt.Fprintf(&text, "%s\n", p.Describe(d.Shard != nil))
	}
	return text.String() + "no further parameter"
}

func (g *Group) agree(op, description string) {
	if g.Size() == 1 || g.comm == nil {
		return
	}
	all, err := g.Exchange(op, []byte(description))
	if err != nil {
		fault.Fail(op, "%w", err)
	}
	first := strings.Split(string(all[0]), "\n")
	for rank, other := range all {
		for i, line := range strings.Split(string(other), "\n") {
			if line != first[i] {
				fault.Fail(op, "rank %d has %s where rank %d has %s", g.ranks[rank], line, g.ranks[0], first[i])
			}
		}
	}
}

// Applied says what has been applied to a module itself.
type Applied struct{ Sharded, Replicated, Checkpointed bool }

// AppliedTo tells what has been applied to a module. A hybrid unit is both sharded and replicated.
func AppliedTo(s *sherd.Session, module any) Applied {
	return applied(boundary.Find(bridge.Session(s), module))
}

func applied(m *boundary.Module) (a Applied) {
	if m == nil {
		return a
	}
	a.Checkpointed = m.Checkpoint
	if u := shard.UnitOfModule(m); u != nil {
		a.Sharded, a.Replicated = u.Sharded, !u.Sharded || u.Replicate != nil
	}
	return a
}

func (a Applied) String() string {
	var names []string
	for i, set := range []bool{a.Sharded, a.Replicated, a.Checkpointed} {
		if set {
			names = append(names, []string{"sharded", "replicated", "checkpointed"}[i])
		}
	}
	if names == nil {
		return "plain"
	}
	return strings.Join(names, " and ")
}

// NoSync calls f, whose backward passes add up whole gradients on each rank without communication. The next backward
// pass outside it, or the first use of a gradient, reduces them and runs their parameters' hooks.
func NoSync(s *sherd.Session, f func()) { bridge.Session(s).Context().NoSync(f) }

// Whole gathers a tensor that is sharded like a parameter: its Local, its Grad, or a state made for it. Every rank that
// shares the parameter calls it. For nil it returns nil.
func Whole(p *sherd.Param, local *sherd.Tensor) *sherd.Tensor {
	if local == nil {
		return nil
	}
	v := bridge.Value(local)
	c := engine.For("gather", v)
	v = shard.Whole(c, coreOf("gather", p), v)
	if mark := place.MarkOf(bridge.Param(p)); mark != nil {
		v = mark.Whole(c, v)
	}
	if split := shard.SplitOf(bridge.Param(p)); split != nil {
		v = split.Whole(c, v)
	}
	return bridge.Tensor(v)
}

func coreOf(op string, p *sherd.Param) *engine.Param {
	if p == nil {
		fault.Fail(op, "the parameter is nil")
	}
	return bridge.Param(p)
}

// ParamPlacement says where a parameter lies. Its gradient and its states lie the same way.
type ParamPlacement struct {
	// Shards is the ranks that each hold a part, and Replicas those that hold the same part and reduce its gradient.
	// Each is nil if that is this rank alone.
	Shards, Replicas *Group
	// Flat says that Local is a vector cut from a flat buffer. Otherwise a sharded parameter is [Sharded] along axis 0.
	Flat bool
	// Local holds Count elements of the whole parameter, from Start in row-major order, and then zeros.
	Start, Count int
	// Piece is nil unless [Mesh.Place] or [SplitExperts] has cut the parameter. It then has, for each axis, the ranges of indices that this rank
	// holds, each from its first number up to its second. The other fields take those elements for the whole parameter.
	Piece [][][2]int
}

// PlacementOf tells where a parameter lies.
func PlacementOf(param *sherd.Param) ParamPlacement {
	p := coreOf("placement", param)
	placement := ParamPlacement{Start: p.Var().Extent().Start, Count: p.Var().Extent().Count}
	if piece := p.Var().Extent().Box; piece != nil {
		placement.Piece = make([][][2]int, len(piece.Axes))
		for axis, ranges := range piece.Axes {
			for _, r := range ranges {
				placement.Piece[axis] = append(placement.Piece[axis], r)
			}
		}
	}
	if u := shard.UnitOf(p); u != nil {
		if u.Shard != nil {
			placement.Shards, placement.Flat = u.Shard.Owner.(*Group), u.Flat
		}
		if u.Replicate != nil {
			placement.Replicas = u.Replicate.Owner.(*Group)
		}
	}
	return placement
}
