package dist

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/comm"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/shard"
	"github.com/sherd-ml/sherd/nn"
)

// SplitExperts gives each rank of a group a run of the experts of an [nn.Experts], or of a module around one whose parameters
// all have the experts along their first axis. Each token then travels to its experts, whose weights are never gathered: the
// Tensor of such a parameter has this rank's experts alone. The runs need not be equal.
//
// Every rank calls it, before [Mesh.Place] and [NewPipeline]. The module then needs a unit of its own, from [Shard] or
// [Replicate] over the ranks that have the same experts, even if that is this rank alone.
//
// The group may have ranks that compute together on a mesh. Place then leaves the experts uncut, whatever their marks, and each rank of the
// mesh brings them its part of the tokens.
func SplitExperts(module any, group *Group) error {
	const op = "split experts"
	return sherd.Try(func() {
		named := nn.NamedParams(module)
		if group == nil || group.aside || len(named) == 0 {
			fault.Fail(op, "it needs a module with parameters, and a group that moves tensors")
		}
		for _, each := range nn.NamedModules(module) {
			if _, routes := each.Value.(*nn.Router); routes {
				fault.Fail(op, "the module has a router, which every rank needs whole; split only the experts, as in a Mixture's Experts")
			}
		}
		c := bridge.Session(group.session).Context()
		var params []*engine.Param
		description := ""
		for _, each := range named {
			p, shape := bridge.Param(each.Value), each.Value.Shape()
			switch {
			case p.Session() != c.Session() || c.InCompiledCall():
				fault.Fail(op, "%s and the group must belong to one session, outside any compiled call", p.Name())
			case p.Split != nil || p.Mark() != nil || shard.HoldingOf(p) != nil || shard.UnitOf(p) != nil || c.HasGrad(p):
				fault.Fail(op, "%s is already split, placed, in a pipeline or a unit, or has a gradient; call SplitExperts once, "+
					"before Place, NewPipeline, Shard and Replicate", p.Name())
			case len(shape) < 2 || shape[0] != named[0].Value.Shape()[0]:
				fault.Fail(op, "%s is %v, but every parameter must have the experts along the first of its axes", p.Name(), shape)
			case shape[0] < group.Size():
				fault.Fail(op, "%d ranks cannot share %d experts; 1 to %[2]d can", group.Size(), shape[0])
			}
			params, description = append(params, p), description+p.Describe(false)+"\n"
		}
		if group.Size() == 1 {
			return
		}
		group.agree(op, fmt.Sprintf("seed %d\n%sno further parameter", c.Session().Random().State().Seed, description))
		if !c.Session().IsFake() {
			startAlike(op, c, shard.Distribution{Replicate: group.core}, params, nil)
		}
		if group.relays == nil {
			within, across := group.byHost(op)
			group.relays = []*shard.Group{within, across}
		}
		shard.SplitExperts(c, params, group.core, group.relays[0], group.relays[1])
	})
}

// byHost forms the groups of a [shard.Split] that tokens are relayed in, if the members lie so.
func (g *Group) byHost(op string) (within, across *shard.Group) {
	hosts := make([][]byte, g.Size())
	if assumed := engine.Attached[shard.Hosts](bridge.Session(g.session)).Ranks; assumed > 0 {
		for i, rank := range g.ranks {
			hosts[i] = fmt.Append(nil, rank/assumed)
		}
	} else if g.comm != nil {
		var err error
		hosts, err = g.Exchange(op, comm.HostIdentity())
		fault.Check(op, err)
	}
	onHost := slices.IndexFunc(hosts, func(host []byte) bool { return !bytes.Equal(host, hosts[0]) })
	if onHost < 2 || g.Size()%onHost != 0 {
		return nil, nil
	}
	var near, far []int
	for i, host := range hosts {
		if !bytes.Equal(host, hosts[i-i%onHost]) {
			return nil, nil
		}
		if i/onHost == g.Rank()/onHost {
			near = append(near, i)
		}
		if i%onHost == g.Rank()%onHost {
			far = append(far, i)
		}
	}
	formed := []*Group{g.form(op, near), g.form(op, far)}
	g.formed = append(g.formed, formed...)
	return formed[0].core, formed[1].core
}

// takesTokens reports whether a parameter is of experts that are split over some of the mesh's own ranks, and notes that in the split.
func (m *Mesh) takesTokens(op string, p *engine.Param) bool {
	split := shard.SplitOf(p)
	if split == nil || !slices.ContainsFunc(m.groups, func(g *Group) bool { return sharedRanks(g, split.Group.Owner.(*Group)) > 1 }) {
		return false
	}
	if shard.HoldingOf(p) != nil || shard.UnitOf(p) != nil {
		fault.Fail(op, "%s is in a pipeline or a unit; call Place before NewPipeline, Shard and Replicate", p.Name())
	}
	var names []string
	for _, dim := range m.dims {
		names = append(names, dim.Name)
	}
	split.Mesh, split.Twins = m.core(op), nil
	for _, rank := range m.ranksAlong(names...) {
		split.Twins = append(split.Twins, m.of.ranks[rank])
	}
	return true
}

// checkTwins refuses a unit that would leave out the gradients from some rank of a mesh whose tokens the experts take. Its groups may be nil.
func checkTwins(op string, params []*engine.Param, groups ...*Group) {
	var checked *shard.Split
	for _, p := range params {
		split := shard.SplitOf(p)
		if split == nil || split == checked {
			continue
		}
		checked = split
		own := split.Group.Owner.(*Group)
		reached := own.ranks
		for _, g := range groups {
			if g == nil || split.Twins == nil {
				continue
			}
			var more []int // the groups are lines of one grid
			for _, rank := range g.ranks {
				for _, other := range reached {
					more = append(more, other+rank-g.ranks[g.Rank()])
				}
			}
			reached = more
		}
		if slices.ContainsFunc(split.Twins, func(rank int) bool { return !slices.Contains(reached, rank) }) {
			fault.Fail(op, "the ranks %v compute together, and each brings its tokens to the experts of %s, so the unit's group must have "+
				"those of them with the same experts", split.Twins, p.Name())
		}
	}
}

// checkSplits refuses a unit whose ranks have different experts. Its groups may be nil.
func checkSplits(op string, params []*engine.Param, groups ...*Group) {
	for _, p := range params {
		split := shard.SplitOf(p)
		for _, g := range groups {
			if split != nil && g != nil && sharedRanks(g, split.Group.Owner.(*Group)) > 1 {
				fault.Fail(op, "the experts of %s are split over the ranks %v, so first give their module a unit whose group has only one of those",
					p.Name(), split.Group.Owner.(*Group).ranks)
			}
		}
	}
}
