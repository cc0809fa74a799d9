package vec

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/loop"
)

// Graph is a kernel as operations on whole vectors. A value is the number of the operation that gives it.
type Graph struct {
	Rows        []int // the kernel's
	Ops         []Operation
	Nodes       []Node   // one for each of Ops
	Cursors     []Cursor // one for each argument, and then one for each loop.Index
	Tables      [][]uint32
	PointStores []int
	RowStores   []int
	Scatter     *Scatter // if the one store is such

	target     *Target
	known      map[Operation]int
	rounded    map[int]bool // floats that are exactly bfloat16
	highHalves map[int]int  // for some of those, the value before its low half was cleared
	err        error
}

// Node is what scheduling needs to know about a value.
type Node struct {
	loop.Fact
	In      []int
	Cost    int // roughly in vector operations
	Reduces bool
}

// Cursor is an address, or an index, that moves with the row. Its strides count elements.
type Cursor struct {
	loop.Strides
	Size  int       // of an element; 1 for an index
	Start int       // of an index
	fact  loop.Fact // of what it gives
}

// LaneBytes is how much of an element a lane holds.
func (c *Cursor) LaneBytes() int { return min(c.Size, 4) }

// IsDense reports whether the lanes lie side by side.
func (c *Cursor) IsDense() bool { return c.Col == 1 && c.Size == c.LaneBytes() }

// ByRow reports whether the cursor moves from row to row.
func (c *Cursor) ByRow() bool { return factOf(c.Strides).ByRow }

func factOf(s loop.Strides) loop.Fact {
	return loop.Fact{ByRow: slices.ContainsFunc(s.Rows, func(n int) bool { return n != 0 }), ByCol: s.Col != 0}
}

// NewGraph returns a graph with the grid and the arguments of a kernel, and no operations.
func NewGraph(k *loop.Kernel, target *Target) *Graph {
	room := 4 * len(k.Instrs)
	g := &Graph{
		Rows: k.Rows, Ops: make([]Operation, 0, room), Nodes: make([]Node, 0, room), target: target,
		known: make(map[Operation]int, room), rounded: map[int]bool{}, highHalves: map[int]int{},
	}
	for _, arg := range k.Args {
		g.Cursors = append(g.Cursors, Cursor{Strides: arg.Strides, Size: arg.DType.Size(), fact: factOf(arg.Strides)})
	}
	return g
}

// fail keeps the first error, and returns a value with which lowering can go on.
func (g *Graph) fail(format string, args ...any) int {
	g.err = cmp.Or(g.err, fmt.Errorf(format, args...))
	return g.Word(0)
}

// Add returns the value of an operation on some operands, which is new unless an equal one exists.
func (g *Graph) Add(op Operation, in ...int) int {
	op.Count = uint8(copy(op.In[:], in))
	if v, ok := g.known[op]; ok {
		return v
	}
	fact := loop.Fact{ByCol: op.Op == Column}
	if op.Op == Load || op.Op == RowIndex {
		fact = g.Cursors[op.Cursor].fact
	}
	for _, operand := range in {
		from := g.Nodes[operand].Fact
		fact = loop.Fact{ByRow: fact.ByRow || from.ByRow, ByCol: fact.ByCol || from.ByCol, Pass: max(fact.Pass, from.Pass)}
	}
	if op.Op == Reduce {
		fact = loop.Fact{ByRow: true, Pass: fact.Pass + 1}
	}
	g.Ops = append(g.Ops, op)
	v := len(g.Ops) - 1
	g.Nodes = append(g.Nodes, Node{Fact: fact, In: g.Ops[v].Operands(), Cost: g.cost(&op), Reduces: op.Op == Reduce})
	g.known[op] = v
	return v
}

// offer returns what the target makes of an operation, if anything.
func (g *Graph) offer(op Operation, in ...int) (v int, ok bool) {
	if g.target.Rewrite == nil {
		return 0, false
	}
	op.Count = uint8(copy(op.In[:], in))
	return g.target.Rewrite(g, op)
}

// Do returns the value of an opcode that takes only operands.
func (g *Graph) Do(op Op, in ...int) int {
	if v, ok := g.offer(Operation{Op: op}, in...); ok {
		return v
	}
	return g.Add(Operation{Op: op}, in...)
}

func (g *Graph) cost(op *Operation) int {
	switch {
	case op.Op == Load && !g.LoadsTogether(op):
		return 16
	case op.Op == DivF32 || op.Op == SqrtF32 || op.Op == DivF64:
		return 12
	default:
		return max(int(op.Cost), 1)
	}
}

// LoadsTogether reports whether a load's lanes come from one place in memory.
func (g *Graph) LoadsTogether(op *Operation) bool {
	c := &g.Cursors[op.Cursor]
	return (c.Col == 0 || c.IsDense()) && (op.Count == 0 || !g.Nodes[op.In[0]].ByCol)
}

// Word is a constant with these bits in every lane.
func (g *Graph) Word(bits uint32) int {
	return g.Add(Operation{Op: Constant, Bits: uint64(bits)<<32 | uint64(bits)})
}

// Float is Word for a float32.
func (g *Graph) Float(x float32) int { return g.Word(math.Float32bits(x)) }

func (g *Graph) double(x float64) int {
	return g.Add(Operation{Op: Constant, Bits: math.Float64bits(x)})
}

// Table is a constant with a word for each lane.
func (g *Graph) Table(words []uint32) int {
	i := slices.IndexFunc(g.Tables, func(table []uint32) bool { return slices.Equal(table, words) })
	if i < 0 {
		i, g.Tables = len(g.Tables), append(g.Tables, words)
	}
	return g.Add(Operation{Op: Table, Imm: i})
}

func (g *Graph) shift(op Op, x, bits int) int { return g.Add(Operation{Op: op, Imm: bits}, x) }

func (g *Graph) fma(x, y, z int) int { return g.Do(FMAF32, x, y, z) }

func (g *Graph) not(x int) int { return g.Do(Xor, x, g.Word(math.MaxUint32)) }

// Choose is the opcode of that name, or something cheaper.
func (g *Graph) Choose(condition, yes, no int) int {
	if test := g.Ops[condition]; test.Op == Xor && test.In[1] == g.Word(math.MaxUint32) {
		return g.Choose(test.In[0], no, yes)
	}
	switch v, ok := g.offer(Operation{Op: Choose}, condition, yes, no); {
	case ok:
		return v
	case no == g.Word(0):
		return g.Do(And, condition, yes)
	case yes == g.Word(0):
		return g.Do(NotAnd, condition, no)
	default:
		return g.Add(Operation{Op: Choose}, condition, yes, no)
	}
}

// inDoubles applies f to each half of some vectors, between two conversions.
func (g *Graph) inDoubles(widen, narrow Op, f func(in []int) int, in ...int) int {
	var halves [2]int
	for half := range halves {
		doubles := make([]int, len(in))
		for i, x := range in {
			doubles[i] = g.Add(Operation{Op: widen, Imm: half}, x)
		}
		halves[half] = f(doubles)
	}
	return g.Do(narrow, halves[0], halves[1])
}
