package lower

import (
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// loopBuilder writes one loop kernel. It adds only instructions that a store needs, and each of them once.
type loopBuilder struct {
	loop.Kernel
	program  *program
	group    *group
	dims     []int
	length   ir.Length // of Rows[0], if that varies
	accesses []access
	inside   map[*ir.Value]*member
	computed map[*member]int
	numbered map[instrKey]int
}

type instrKey struct {
	kind      loop.Kind
	op        ir.Op
	dtype     ir.DType
	precision ir.DType
	in        [3]int
	arg, step int
	value     uint64
	strides   string
}

// newLoopBuilder starts a kernel on a grid. The one before takes no more instructions, since they share a table.
func (p *program) newLoopBuilder(dims []int) *loopBuilder {
	last := len(dims) - 1
	clear(p.numbered)
	return &loopBuilder{Kernel: loop.Kernel{Rows: dims[:last], Cols: dims[last]}, dims: dims, numbered: p.numbered}
}

func (p *program) addLoop(b *loopBuilder, nodes []*ir.Node) {
	b.RowsVary = b.length != ir.Length{}
	p.steps = append(p.steps, &step{kernel: &plan.Loop{Kernel: b.Kernel}, length: b.length, args: b.accesses, nodes: nodes})
}

func (p *program) newGroupBuilder(g *group) *loopBuilder {
	b := p.newLoopBuilder(g.dims())
	b.program, b.group, b.Instrs = p, g, make([]loop.Instr, 0, 2*len(g.members))
	b.inside, b.computed = make(map[*ir.Value]*member, len(g.members)), make(map[*member]int, len(g.members))
	b.length = g.members[0].length
	return b
}

// lowerLoop adds the kernel of a group of fusible members, and a second if it sums long columns.
func (p *program) lowerLoop(g *group) {
	b := p.newGroupBuilder(g)
	var nodes []*ir.Node
	var columns []*member
	for _, m := range g.members {
		b.inside[m.Out[0]], nodes = m, append(nodes, m.Node)
		switch {
		case m.rows != 0:
			columns = append(columns, m)
		case m.output || slices.ContainsFunc(m.users, func(user *member) bool { return user.group != g }):
			b.store(p.write(m.Out[0]), b.unrounded(m))
		}
	}
	if columns == nil {
		p.addLoop(b, nodes)
		return
	}
	values := make([]int, len(columns))
	for i, m := range columns {
		values[i] = b.operand(m, 0)
	}
	// A long sum runs in groups of rows, and a second kernel adds up the groups.
	b.Group = columns[0].rows
	if b.Group == b.NumRows() {
		b.Group = p.target.GroupRows(b.Group, b.Cols)
		if spare := p.target.SpareGroups; spare > 0 && b.length != (ir.Length{}) && b.Group < b.NumRows() {
			const shortestGroup = 16
			b.Group = max(b.Group/spare, min(b.Group, shortestGroup))
		}
	}
	twoStages := b.Group < columns[0].rows
	if twoStages {
		second := p.newLoopBuilder([]int{b.NumGroups(), b.Cols})
		second.Group, b.Pooled = b.NumGroups(), true
		if b.length != (ir.Length{}) {
			second.length = b.length.Times(b.NumRows() / b.Rows[0])
			second.length.Group = b.Group
		}
		var reductions []*ir.Node
		for i, m := range columns {
			partial := ir.Type{DType: m.Out[0].Of.DType, Shape: ir.Dims(second.dims...)}
			scratch := access{buffer: &buffer{bytes: partial.Bytes()}, Layout: ir.Dense(partial.Shape), dtype: partial.DType}
			b.storeColumns(scratch, m, values[i])
			values[i], reductions = second.load(scratch), append(reductions, m.Node)
		}
		p.addLoop(b, nodes)
		b, nodes = second, reductions
	}
	for i, m := range columns {
		b.storeColumns(p.write(m.Out[0]), m, values[i])
	}
	p.addLoop(b, nodes)
	p.steps[len(p.steps)-1].finishesSums = twoStages
}

// addCopy adds a step that copies one dense buffer into another.
func (p *program) addCopy(to, from *buffer, v *ir.Value) {
	b := p.newLoopBuilder([]int{v.Of.Elements()})
	whole := ir.Dense(v.Of.Shape)
	b.store(access{to, whole, v.Of.DType, true}, b.load(access{from, whole, v.Of.DType, false}))
	p.addLoop(b, []*ir.Node{v.Node})
}

// visitsAll reports whether a layout has an element for each point, and not just one for each row.
func (b *loopBuilder) visitsAll(l *ir.Layout) bool { return l.Elements() == b.NumRows()*b.Cols }

// strides lays a layout on the grid, which the group has made fine enough for it.
func (b *loopBuilder) strides(l *ir.Layout) loop.Strides {
	strides, dims := make([]int, len(b.dims)), b.dims
	if !b.visitsAll(l) {
		dims = b.Rows
	}
	if !l.StridesFor(dims, strides) {
		panic(fmt.Sprintf("compiler fault: layout %v has no strides on the grid %v", *l, b.dims))
	}
	return loop.Strides{Rows: strides[:len(b.Rows)], Col: strides[len(b.Rows)]}
}

func (b *loopBuilder) newArg(a access, strides loop.Strides) int {
	b.Args, b.accesses = append(b.Args, a.loopArg(strides)), append(b.accesses, a)
	return len(b.Args) - 1
}

// load returns the instruction that reads an access. Equal reads share one argument.
func (b *loopBuilder) load(from access) int {
	strides := b.strides(&from.Layout)
	arg := len(b.Args) - 1
	for ; arg >= 0; arg-- {
		a := &b.accesses[arg]
		if a.buffer == from.buffer && a.Offset == from.Offset && a.dtype == from.dtype && !a.written &&
			sameStrides(b.Args[arg].Strides, strides) {
			break
		}
	}
	if arg < 0 {
		arg = b.newArg(from, strides)
	}
	return b.instr(loop.Instr{Kind: loop.Load, DType: ir.Widened(from.dtype), Arg: arg})
}

func sameStrides(a, b loop.Strides) bool { return a.Col == b.Col && slices.Equal(a.Rows, b.Rows) }

func (b *loopBuilder) store(to access, value int) {
	kind := loop.Element
	if !b.visitsAll(&to.Layout) {
		kind = loop.Row
	}
	b.Stores = append(b.Stores, loop.Store{Kind: kind, Arg: b.newArg(to, b.strides(&to.Layout)), Value: value})
}

func (b *loopBuilder) storeColumns(to access, reduction *member, value int) {
	to.written = true
	arg := b.newArg(to, loop.Strides{Rows: make([]int, len(b.Rows))})
	b.Stores = append(b.Stores, loop.Store{Kind: loop.Column, Op: combiner(reduction.Op), Arg: arg, Value: value})
}

func combiner(reduction ir.Op) ir.Op {
	if reduction == ir.Sum {
		return ir.Add
	}
	return ir.Max
}

// instr returns the number of an instruction, and adds it unless the kernel has an equal one.
func (b *loopBuilder) instr(in loop.Instr) int {
	key := instrKey{kind: in.Kind, op: in.Op, dtype: in.DType, precision: in.Precision, arg: in.Arg, step: in.Step, value: math.Float64bits(in.Value)}
	copy(key.in[:], in.In)
	if in.Kind == loop.Index {
		key.strides = fmt.Sprint(in.Strides)
	}
	number, ok := b.numbered[key]
	if !ok {
		number, b.Instrs = len(b.Instrs), append(b.Instrs, in)
		b.numbered[key] = number
	}
	return number
}

// operand returns the instruction for one of a member's operands, with the bits that it would have in memory.
func (b *loopBuilder) operand(m *member, i int) int {
	read := m.reads[i]
	dtype := read.base.Of.DType
	switch from := b.inside[read.base]; {
	case read.base.Is(ir.Const):
		value := read.base.Node.Attrs.Float
		if ir.IsNarrow(dtype) {
			value = ir.Nearest(dtype, value)
		}
		return b.instr(loop.Instr{Kind: loop.Const, DType: ir.Widened(dtype), Value: value})
	case read.base.Is(ir.Iota):
		return b.instr(loop.Instr{Kind: loop.Index, DType: dtype, Value: float64(read.Offset), Strides: b.strides(&read.Layout)})
	case from == nil:
		return b.load(b.program.read(read))
	case ir.IsNarrow(dtype) && !isExact(from.Node):
		// Rounding in registers keeps a result the same whether or not its value is stored on the way.
		return b.instr(loop.Instr{Kind: loop.Round, DType: ir.Float32, Precision: dtype, In: []int{b.unrounded(from)}})
	default:
		return b.unrounded(from)
	}
}

// isExact reports whether a node only picks among its operands, or changes a sign or an exponent.
func isExact(n *ir.Node) bool {
	return isCopy(n) || endsScaling(n) || slices.Contains([]ir.Op{ir.Neg, ir.Abs, ir.Max, ir.Min, ir.Select, ir.Gather}, n.Op)
}

// unrounded returns the instruction for a member's result, before any rounding to its dtype.
func (b *loopBuilder) unrounded(m *member) int {
	if number, ok := b.computed[m]; ok {
		return number
	}
	in := loop.Instr{Kind: loop.Compute, Op: m.Op, DType: ir.Widened(m.Out[0].Of.DType)}
	switch {
	case m.Op == ir.Gather:
		table, index := m.reads[0], b.operand(m, 1)
		layout := tableLayout(m)
		in.Kind, in.Op, in.In, in.Step = loop.Gather, ir.NoOp, []int{index}, table.Strides[m.Attrs.Axis]
		in.Arg = b.newArg(b.program.read(table), b.strides(&layout))
	case IsReduction(m.Node):
		in.Kind, in.Op, in.In = loop.Reduce, combiner(m.Op), []int{b.operand(m, 0)}
	default:
		for i := range m.reads {
			in.In = append(in.In, b.operand(m, i))
		}
	}
	if m.Op == ir.Cast && b.Instrs[in.In[0]].DType == in.DType {
		b.computed[m] = in.In[0]
	} else {
		b.computed[m] = b.instr(in)
	}
	return b.computed[m]
}
