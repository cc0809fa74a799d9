package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// member is a node that does work, as the fuser sees it.
type member struct {
	*ir.Node
	group         *group
	reads         []source
	makers, users []*member // those whose results it reads, and those that read its own
	phase         int       // the ID of the last node before it that ends one; see EndsPhase
	output        bool      // the result leaves the graph

	// The rest is for fusible nodes.
	layout ir.Layout // of its result in memory
	points int       // how many elements it visits
	// length, if its points vary, is that of the first dimension of any grid that it is on.
	length ir.Length
	// cuts are the lengths of the runs of points within which all its reads and its store have even strides.
	cuts     []int
	cols     int // the number of columns that it needs, or zero
	rows     int // for a reduction down the columns, how many rows make one result; otherwise zero
	operands []operand
}

// operand is what a merge asks about one of a fusible member's reads.
type operand struct {
	maker     *member // nil for a source
	load      int     // equal for equal reads; -1 if it needs no memory
	samePoint bool    // at each point it is what the maker computes there
	runs      readKey // equal for reads of the same elements in the same order; zero if it needs no memory, or is stretched
}

// group is a kernel in the making. Its members visit all its points, or one for each row.
type group struct {
	members []*member // in the graph's order
	region  int
	points  int
	cols    int // zero while any number would do
	level   int // at least that of any group that it reads
	visited int // the last search that reached it
}

const largestGroup = 256

// cutsOf appends the lengths of the runs within which a layout has even strides.
func cutsOf(l *ir.Layout, cuts []int) []int {
	runs := l.Collapsed()
	for axis := 1; axis < runs.Rank(); axis++ {
		cuts = append(cuts, runs.Span(axis, runs.Rank()))
	}
	return cuts
}

// tableLayout is where a gather reads for each of its points when the index is zero.
func tableLayout(gather *member) ir.Layout {
	l := gather.reads[0].Layout
	l.Shape, l.Strides[gather.Attrs.Axis] = gather.Out[0].Of.Shape.Fixed(), 0
	return l
}

// measure fills in a fusible member, whose result is stored with the given layout if at all.
func (m *member) measure(stored ir.Layout) {
	m.points, m.layout = m.Out[0].Of.Elements(), stored
	m.length = m.Out[0].Of.Length().Coarsest()
	if IsReduction(m.Node) {
		m.points, m.cols = m.In[0].Of.Elements(), columnsOf(m.Node)
		m.length = m.In[0].Of.Length().Coarsest()
		if goesDownColumns(m.Node) {
			_, m.rows, _ = ReducedSpans(&m.Attrs, &m.In[0].Of)
		}
	}
	m.cuts = cutsOf(&stored, nil)
	for i, read := range m.reads {
		if m.Op == ir.Gather && i == 0 {
			read.Layout = tableLayout(m)
		}
		if !read.base.Is(ir.Const) {
			m.cuts = cutsOf(&read.Layout, m.cuts)
		}
	}
}

// describeOperands follows measure. loads numbers the distinct reads so far.
func (f *fuser) describeOperands(m *member, loads map[readKey]int) {
	m.operands = make([]operand, len(m.reads))
	for i := range m.reads {
		read := &m.reads[i]
		o, runs := operand{maker: f.members[read.base.Node.ID], load: -1}, read.Collapsed()
		o.samePoint = o.maker != nil && runs == o.maker.layout.Collapsed()
		if !IsVirtual(read.base) {
			key, known := f.keyOf(read, &read.Layout), false
			o.load, known = loads[key]
			if !known {
				o.load, loads[key] = len(loads), len(loads)
			}
			isRevisited := m.Op == ir.Gather && i == 0 && read.Elements() < m.points
			if !slices.Contains(runs.Strides[:runs.Rank()], 0) && !isRevisited {
				o.runs = f.keyOf(read, &runs)
			}
		}
		m.operands[i] = o
	}
}

// usesInt64 reports whether a fusible member computes in 64 bits.
func (m *member) usesInt64() bool {
	return m.Out[0].Of.DType == ir.Int64 || m.In[0].Of.DType == ir.Int64
}

// dims returns the coarsest grid on which every member has even strides. The last dimension is the columns.
// If the points vary, the first dimension does, and no other.
func (g *group) dims() (dims []int) {
	rows := g.members[0].length.Most
	if rows > 0 {
		dims = append(dims, rows)
	}
	cuts, _ := g.cuts(nil)
	if len(cuts) == 1 {
		dims = append(dims, cuts[0])
	}
	for i := len(cuts) - 1; i > 0; i-- {
		dims = append(dims, cuts[i]/cuts[i-1])
	}
	if rows > 0 && g.cols == 1 && g.points > rows {
		dims = append(dims, 1)
	}
	return dims
}

// cuts lists in order the lengths of the runs that the grid must keep apart, within one step of a dimension that varies. It
// uses the memory of a slice, and fails if no grid has them all.
func (g *group) cuts(cuts []int) (_ []int, ok bool) {
	cuts = append(cuts[:0], 1, g.points/max(g.members[0].length.Most, 1), max(g.cols, 1))
	for _, m := range g.members {
		for _, cut := range m.cuts {
			cuts = append(cuts, cut*(g.points/m.points))
		}
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	for i := 1; i < len(cuts); i++ {
		if cuts[i]%cuts[i-1] != 0 {
			return cuts, false
		}
	}
	return cuts, g.cols <= 1 || cuts[1] == g.cols
}

// union is the group with the members of both, whose list lasts until the next call. It fails if one kernel cannot compute them.
func (f *fuser) union(a, b *group) (g group, ok bool) {
	if a.points < b.points {
		a, b = b, a
	}
	switch {
	case len(a.members)+len(b.members) > largestGroup,
		a.members[0].length != b.members[0].length,
		a.members[0].usesInt64() != b.members[0].usesInt64(), // such kernels are not vectorised
		a.points == b.points && a.cols != b.cols && a.cols != 0 && b.cols != 0,
		a.points != b.points && (b.cols != 0 || a.points != a.cols*b.points):
		return g, false
	}
	f.both = appendInOrder(f.both[:0], a.members, b.members)
	g = group{members: f.both, region: a.region, points: a.points, cols: max(a.cols, b.cols)}
	inside := func(m *member) bool { return m != nil && (m.group == a || m.group == b) }
	rows, arguments := 0, 0
	f.searches++
	for _, m := range g.members {
		if m.rows != 0 && rows != 0 && m.rows != rows {
			return g, false
		}
		rows = max(rows, m.rows)
		for i := range m.operands {
			if o := &m.operands[i]; inside(o.maker) {
				if !g.readsInPlace(m, i) {
					return g, false
				}
			} else if m.Op == ir.Gather && i == 0 {
				arguments++
			} else if o.load >= 0 && f.loaded[o.load] != f.searches {
				f.loaded[o.load] = f.searches
				arguments++
			}
		}
		if m.output || slices.ContainsFunc(m.users, func(user *member) bool { return !inside(user) }) {
			arguments++
		}
	}
	if rows != 0 && f.widest > 0 && g.cols > f.widest && slices.ContainsFunc(g.members, func(m *member) bool { return m.cols != 0 && m.rows == 0 }) {
		return g, false
	}
	f.cuts, ok = g.cuts(f.cuts)
	return g, ok && arguments <= loop.MaxArgs
}

// appendInOrder merges two lists that are in the graph's order.
func appendInOrder(list, a, b []*member) []*member {
	for len(a) > 0 && len(b) > 0 {
		if b[0].ID < a[0].ID {
			a, b = b, a
		}
		list, a = append(list, a[0]), a[1:]
	}
	return append(append(list, a...), b...)
}

// readsInPlace reports whether a member's operand is what another member computes at the same point, or for that row.
func (g *group) readsInPlace(m *member, operand int) bool {
	read, from := &m.reads[operand], m.operands[operand].maker
	if read.fenced || from.rows != 0 || m.Op == ir.Gather && operand == 0 {
		return false
	}
	results := read.base.Of.Elements()
	if results == m.points {
		return m.operands[operand].samePoint
	}
	byRow := ir.Layout{Shape: ir.Dims(results, g.cols), Strides: [ir.MaxRank]int{1}}
	return from.layout.IsDense() && m.points == g.points && results*g.cols == g.points && read.Collapsed() == byRow.Collapsed()
}
