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
	widest   int      // see plan.Target.WidestSums
	reached  []*group // by the last search
	refused  map[[2]*group]bool
	loaded   []int // by a load's number, the last search that counted it
	effort   *int
	layouts  map[ir.Layout]int32 // numbers them for keys
	// Scratch for union.
	both []*member
	cuts []int
}

// readKey is equal for equal sources. A graph has few layouts, and a source is too large to be a quick key.
type readKey struct {
	base   *ir.Value
	layout int32
	fenced bool
}

func (f *fuser) keyOf(read *source, layout *ir.Layout) readKey {
	number, known := f.layouts[*layout]
	if !known {
		number = int32(len(f.layouts))
		f.layouts[*layout] = number
	}
	return readKey{read.base, number, read.fenced}
}

// fuse returns the groups in an order in which they can run. storedAs says how a value lies in memory.
func fuse(g *ir.Graph, views *Views, opts *Options, storedAs func(*ir.Value) ir.Layout) []*group {
	f := &fuser{members: findMembers(g, views), refused: map[[2]*group]bool{}, effort: opts.Effort, widest: opts.Target.WidestSums, layouts: map[ir.Layout]int32{}}
	loads := make(map[readKey]int, len(g.Nodes))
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
			f.describeOperands(m, loads)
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
	lastReader := make(map[readKey]*member, len(f.loaded))
	for _, m := range f.members {
		if m == nil || !IsFusible(m.Node) {
			continue
		}
		pairWith := func(other *member) {
			if other != nil && IsFusible(other.Node) && other.group.region == m.group.region && !f.arePhasesApart(m, other) {
				pairs = append(pairs, [2]*member{m, other})
			}
		}
		for _, o := range m.operands {
			pairWith(o.maker)
		}
		if isCopy(m.Node) || m.points == 1 { // alone, a copy may turn out to need no work
			continue
		}
		for _, o := range m.operands {
			if o.runs.base != nil {
				pairWith(lastReader[o.runs])
				lastReader[o.runs] = m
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
		m.reads, m.makers = make([]source, len(n.In)), make([]*member, 0, len(n.In))
		for i, v := range n.In {
			read := &m.reads[i]
			*read = resolve(v)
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
	merged, ok := f.union(a, b)
	if !ok || !f.levelTogether(a, b) {
		f.refused[[2]*group{a, b}] = true
		return false
	}
	// The group is a new one, so that nothing has been refused to it, but it takes over a list.
	merged.level, merged.members = a.level, append(slices.MaxFunc([]*group{a, b}, byCapacity).members[:0], merged.members...)
	kept := new(merged)
	for _, each := range kept.members {
		each.group = kept
	}
	a.members, b.members = nil, nil
	return true
}

func byCapacity(a, b *group) int { return cap(a.members) - cap(b.members) }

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
