package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// fewestScatteredPoints is the size from which storing a scatter's source costs more than a launch.
const fewestScatteredPoints = 1 << 16

// scatterFedBy returns the scatter that can take a group's one result point by point, so that it is never stored, or nil.
// The group then has a grid that suits the scatter too.
func (p *program) scatterFedBy(g *group) *member {
	last := g.members[len(g.members)-1]
	isStored := func(m *member) bool {
		return m.output || slices.ContainsFunc(m.users, func(user *member) bool { return user.group != g })
	}
	if !p.target.LoopsScatter || g.cols != 0 || g.points < fewestScatteredPoints || last.output || len(last.users) != 1 || len(g.members) > loop.MaxArgs/3-1 ||
		slices.ContainsFunc(g.members[:len(g.members)-1], isStored) {
		return nil
	}
	scatter := last.users[0]
	if scatter.Op != ir.ScatterAdd || last.Out[0].Of.DType != ir.Float32 || scatter.group.region != g.region+1 ||
		scatter.reads[2].base != last.Out[0] || !last.layout.IsDense() || scatter.reads[2].Collapsed() != last.layout.Collapsed() ||
		scatter.In[2].Of.Length().Coarsest() != last.length {
		return nil
	}
	own, array := last.cuts, arrayLayout(scatter)
	last.cuts = cutsOf(&array, cutsOf(&scatter.reads[1].Layout, slices.Clone(own)))
	if _, ok := g.dims(); !ok {
		last.cuts = own
		return nil
	}
	return scatter
}

// arrayLayout is where a scatter adds each of its points when the index is zero.
func arrayLayout(scatter *member) ir.Layout {
	l := ir.Dense(scatter.Out[0].Of.Shape)
	l.Shape, l.Strides[scatter.Attrs.Axis] = scatter.In[2].Of.Shape.Fixed(), 0
	return l
}

// lowerScatterLoop adds the kernel of a group and of the scatter that it feeds.
func (p *program) lowerScatterLoop(g *group, scatter *member) {
	b := p.newGroupBuilder(g)
	var nodes []*ir.Node
	for _, m := range g.members {
		b.inside[m.Out[0]], nodes = m, append(nodes, m.Node)
	}
	array, result := arrayLayout(scatter), &scatter.Out[0].Of
	store := loop.Store{Kind: loop.Scatter, Value: b.unrounded(g.members[len(g.members)-1]), Index: b.load(p.read(scatter.reads[1]))}
	store.Arg, store.Step = b.newArg(p.write(scatter.Out[0]), b.strides(&array)), result.Span(scatter.Attrs.Axis+1, result.Rank())
	b.Stores = append(b.Stores, store)
	p.addLoop(b, append(nodes, scatter.Node))
}
