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
func (m *member) describeOperands(members []*member, loads map[source]int) {
	m.operands = make([]operand, len(m.reads))
	for i, read := range m.reads {
		o := operand{maker: members[read.base.Node.ID], load: -1}
		o.samePoint = o.maker != nil && read.Collapsed() == o.maker.layout.Collapsed()
		if !IsVirtual(read.base) {
			var known bool
			o.load, known = loads[read]
			if !known {
				o.load, loads[read] = len(loads), len(loads)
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
func (g *group) dims() ([]int, bool) {
	rows := g.members[0].length.Most
	if rows == 0 {
		return g.dimsOf(g.points)
	}
	dims, ok := g.dimsOf(g.points / rows)
	if g.cols == 1 && g.points > rows {
		dims = append(dims, 1)
	}
	return slices.Insert(dims, 0, rows), ok
}

// dimsOf is dims for the first so many points.
func (g *group) dimsOf(points int) ([]int, bool) {
	cuts := []int{1, points, max(g.cols, 1)}
	for _, m := range g.members {
		for _, cut := range m.cuts {
			cuts = append(cuts, cut*(g.points/m.points))
		}
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	if len(cuts) == 1 {
		return cuts, true
	}
	var dims []int
	for i := len(cuts) - 1; i > 0; i-- {
		if cuts[i]%cuts[i-1] != 0 {
			return nil, false
		}
		dims = append(dims, cuts[i]/cuts[i-1])
	}
	return dims, g.cols <= 1 || cuts[1] == g.cols
}

// union is the group with the members of both, or nil if one kernel cannot compute them.
func (f *fuser) union(a, b *group) *group {
	if a.points < b.points {
		a, b = b, a
	}
	switch {
	case len(a.members)+len(b.members) > largestGroup,
		a.members[0].length != b.members[0].length,
		a.members[0].usesInt64() != b.members[0].usesInt64(), // such kernels are not vectorised
		a.points == b.points && a.cols != b.cols && a.cols != 0 && b.cols != 0,
		a.points != b.points && (b.cols != 0 || a.points != a.cols*b.points):
		return nil
	}
	g := &group{members: slices.Concat(a.members, b.members), region: a.region, points: a.points, cols: max(a.cols, b.cols)}
	slices.SortFunc(g.members, func(x, y *member) int { return x.ID - y.ID })
	inside := func(m *member) bool { return m != nil && (m.group == a || m.group == b) }
	rows, arguments := 0, 0
	f.searches++
	for _, m := range g.members {
		if m.rows != 0 && rows != 0 && m.rows != rows {
			return nil
		}
		rows = max(rows, m.rows)
		for i, o := range m.operands {
			if inside(o.maker) {
				if !g.readsInPlace(m, i) {
					return nil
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
	if _, ok := g.dims(); !ok || arguments > loop.MaxArgs {
		return nil
	}
	return g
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
