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
	if _, ok := g.cuts(nil); !ok || p.target.ScattersRows && !movesRows(scatter, g.dims()) {
		last.cuts = own
		return nil
	}
	return scatter
}

// movesRows reports whether each row of a grid goes to one dense row of a scatter's array, by an index that is stored.
func movesRows(scatter *member, dims []int) bool {
	const shortest = 4
	along := func(l ir.Layout) int {
		strides := make([]int, len(dims))
		l.StridesFor(dims, strides)
		return strides[len(dims)-1]
	}
	index := scatter.reads[1]
	return dims[len(dims)-1] >= shortest && !IsVirtual(index.base) && along(index.Layout) == 0 && along(arrayLayout(scatter)) == 1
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
	if isRevisited := b.NumRows()*b.Cols >= 2*result.Elements(); isRevisited && p.target.CacheBytes > 0 && b.length == (ir.Length{}) {
		b.cutColumns(store.Step, result.Bytes(), p.target.CacheBytes)
	}
	p.addLoop(b, append(nodes, scatter.Node))
}

// cutColumns has the kernel go down all its rows for some columns at a time, if its part of a large array then stays in the cache.
// The array's rows have some width. That is the kernel's columns, or those and its last dimension of rows, as heads are.
func (b *loopBuilder) cutColumns(width int, arrayBytes, cacheBytes int64) {
	const fewest = 32 // fill a line of the cache
	piece, last := b.Cols, len(b.Rows)-1
	hasHeads := width > b.Cols && last > 0 && width == b.Rows[last]*b.Cols && b.Cols >= fewest
	if arrayBytes <= cacheBytes || width != b.Cols && !hasHeads {
		return
	}
	arrayBytes /= int64(width / b.Cols)
	for ; arrayBytes > cacheBytes && piece%(2*fewest) == 0; piece /= 2 {
		arrayBytes /= 2
	}
	if piece == width || arrayBytes > 2*cacheBytes {
		return
	}
	ahead := func(rows []int, pieces int) []int {
		if hasHeads {
			return slices.Concat(rows[last:], []int{pieces}, rows[:last])
		}
		return append([]int{pieces}, rows...)
	}
	cut := func(s *loop.Strides) { s.Rows = ahead(s.Rows, s.Col*piece) }
	b.Rows, b.Cols = ahead(b.Rows, b.Cols/piece), piece
	for i := range b.Args {
		cut(&b.Args[i].Strides)
	}
	for i, in := range b.Instrs {
		if in.Kind == loop.Index {
			cut(&b.Instrs[i].Strides)
		}
	}
}
