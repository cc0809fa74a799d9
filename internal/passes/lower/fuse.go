package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// fuser gathers fusible nodes into groups. In the graph's order, each joins the groups that compute its operands, and
// then those that read what it reads, as far as one kernel can do the work and no other must run in between.
type fuser struct {
	members  []*member // by node ID; nil for a node that does no work
	searches int
	reached  []*group // by the last search
	refused  map[[2]*group]bool
	loaded   []int // by a load's number, the last search that counted it
	effort   *int
}

// fuse returns the groups in an order in which they can run. storedAs says how a value lies in memory.
func fuse(g *ir.Graph, views *Views, opts *Options, storedAs func(*ir.Value) ir.Layout) []*group {
	f := &fuser{members: findMembers(g, views), refused: map[[2]*group]bool{}, effort: opts.Effort}
	loads := map[source]int{}
	region, origin, most, apart := 0, 0, 0, false
	ends, phase := EndsPhase(g), 0
	for id, m := range f.members {
		if id > 0 && ends[id-1] {
			phase = id - 1
		}
		if m == nil {
			continue
		}
		if IsOwnStep(m.Node) || opts.Fusion == Never || opts.Fusion == WithinOps && m.Origin != origin || opts.Apart[m.Site] != apart {
			region, origin, apart = region+1, m.Origin, opts.Apart[m.Site]
		}
		m.phase = phase
		m.group = (&group{members: []*member{m}, region: region, level: m.ID})
		if IsFusible(m.Node) {
			m.measure(storedAs(m.Out[0]))
			m.describeOperands(f.members, loads)
			m.group.points, m.group.cols, most = m.points, m.cols, max(most, m.points)
		}
	}
	f.loaded = make([]int, len(loads))
	// Large groups form first: merging two small ones can put a step in between two large ones, and keep them apart.
	const sizeClass = 16
	pairs := ownPartsFirst(f.candidates())
	for least := most; len(pairs) > 0 && least > 0; {
		least /= sizeClass
		pairs = slices.DeleteFunc(pairs, func(pair [2]*member) bool {
			a, b := pair[0].group, pair[1].group
			return a == b || max(a.points, b.points) > least && f.merge(a, b)
		})
	}
	return f.ordered()
}

// candidates lists the pairs of members that would save memory traffic in one kernel.
func (f *fuser) candidates() (pairs [][2]*member) {
	lastReader := map[source]*member{}
	for _, m := range f.members {
		if m == nil || !IsFusible(m.Node) {
			continue
		}
		pairWith := func(other *member) {
			if other != nil && IsFusible(other.Node) && other.group.region == m.group.region && !f.arePhasesApart(m, other) {
				pairs = append(pairs, [2]*member{m, other})
			}
		}
		for _, read := range m.reads {
			pairWith(f.members[read.base.Node.ID])
		}
		if isCopy(m.Node) || m.points == 1 { // alone, a copy may turn out to need no work
			continue
		}
		for _, read := range m.reads {
			read.Layout = read.Collapsed()
			if !IsVirtual(read.base) && !slices.Contains(read.Strides[:read.Rank()], 0) {
				pairWith(lastReader[read])
				lastReader[read] = m
			}
		}
	}
	return pairs
}

// arePhasesApart reports whether a phase ends between two members, and the later works on all its points. The small ops
// on its sums share kernels wherever they stand.
func (f *fuser) arePhasesApart(late, early *member) bool {
	return late.phase != early.phase && (f.members[late.phase] == nil || late.points >= f.members[late.phase].points)
}

// ownPartsFirst moves ahead the pairs within an op that reduces. Otherwise the op's first parts may join a kernel whose
// grid does not suit the reduction, and must then all be stored for it, where the op's operands would have done.
func ownPartsFirst(pairs [][2]*member) [][2]*member {
	reduces := map[int]bool{}
	for _, pair := range pairs {
		if pair[0].cols != 0 {
			reduces[pair[0].Origin] = true
		}
	}
	var own, others [][2]*member
	for _, pair := range pairs {
		if origin := pair[0].Origin; origin == pair[1].Origin && reduces[origin] {
			own = append(own, pair)
		} else {
			others = append(others, pair)
		}
	}
	return append(own, others...)
}

// findMembers lists, by node ID, the nodes that an output or an effect needs once views are looked through.
func findMembers(g *ir.Graph, views *Views) []*member {
	members := make([]*member, len(g.Nodes))
	need := func(n *ir.Node) *member {
		if members[n.ID] == nil {
			members[n.ID] = &member{Node: n}
		}
		return members[n.ID]
	}
	for _, out := range g.Outputs {
		need(views.of(out.Value).base.Node).output = true
	}
	for _, n := range slices.Backward(g.Nodes) {
		if members[n.ID] == nil && !n.HasEffect() {
			continue
		}
		m, resolve := need(n), views.of
		if IsFusible(n) {
			resolve = views.forLoop
		}
		for _, v := range n.In {
			read := resolve(v)
			m.reads = append(m.reads, read)
			if !read.base.Node.Op.IsSource() {
				from := need(read.base.Node)
				from.users, m.makers = append(from.users, m), append(m.makers, from)
			}
		}
	}
	return members
}

// merge puts two groups' members in one, if a kernel can compute them all.
func (f *fuser) merge(a, b *group) bool {
	if f.refused[[2]*group{a, b}] {
		return false
	}
	merged := f.union(a, b)
	if merged == nil || !f.levelTogether(a, b) {
		f.refused[[2]*group{a, b}] = true
		return false
	}
	merged.level = a.level
	for _, each := range merged.members {
		each.group = merged
	}
	a.members, b.members = nil, nil
	return true
}

// ordered runs each group at its last member, or earlier if a group before that needs it.
func (f *fuser) ordered() (order []*group) {
	f.searches++
	var visit func(*group)
	visit = func(g *group) {
		if g.visited == f.searches {
			return
		}
		g.visited = f.searches
		for _, m := range g.members {
			for _, from := range m.makers {
				visit(from.group)
			}
		}
		order = append(order, g)
	}
	for _, m := range f.members {
		if m != nil && m == m.group.members[len(m.group.members)-1] {
			visit(m.group)
		}
	}
	return order
}
