package fused

import (
	"math"

	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// graph is a kernel as operations on whole vectors, each about one machine instruction. A value is the number of the
// operation that gives it. A bool is all ones or zero in its lane.
type graph struct {
	wide        bool // AVX-512
	ops         []operation
	nodes       []node // one for each of ops
	known       map[operation]int
	cursors     []cursor // one for each argument, and then one for each loop.Index
	pointStores []int
	rowStores   []int
	rounded     map[int]bool // floats that are exactly bfloat16
	highHalves  map[int]int  // for some of those, the value before its low half was cleared
}

// cursor is an address, or an index, that moves with the row. Its strides count elements.
type cursor struct {
	loop.Strides
	size  int // of an element; 1 for an index
	start int // of an index
}

// laneBytes is how much of an element a lane holds.
func (c *cursor) laneBytes() int { return min(c.size, 4) }

func (c *cursor) isDense() bool { return c.Col == 1 && c.size == c.laneBytes() }

type opKind uint8

const (
	opConstant  opKind = iota // bits in every pair of lanes
	opHalfOrder               // the indices for VPERMW that widen 16 bfloat16, or that narrow them if imm is 1
	opMachine                 // code on one or two operands, and on imm if hasImm
	opFMA                     // in[0]*in[1] + in[2], rounded once
	opCompare                 // code on two operands, and on imm if hasImm, as a bool
	opChoose                  // in[1] where the bool in[0] holds, otherwise in[2]
	opChooseIf                // in[2] where the comparison of in[0] and in[1] holds, otherwise in[3]
	opScaleIf                 // in[2] times 2 to the in[3] where the comparison of in[0] and in[1] holds, otherwise zero
	opRoundHigh               // as graph.roundHigh
	opWiden                   // half number imm of in[0], converted by code to float64
	opNarrow                  // two vectors of float64, converted by code and joined
	opLoad                    // unsigned integers at cursor, moved by in[0]*imm elements if there is an operand
	opStore                   // in[0] as unsigned integers at cursor
	opRowIndex                // the value of cursor
	opColumn                  // the number of each lane's column
	opReduce                  // in[0] combined along the row by code, starting from bits
)

type operation struct {
	kind   opKind
	hasImm bool
	packed bool // a load or store moves 16-bit elements as they lie, in the low half of the vector
	code   x86.Op
	count  uint8
	in     [4]int
	imm    int
	cursor int
	offset int // of the half of an int64 that is loaded or stored
	bits   uint64
}

func (op *operation) isConstant() bool { return op.kind == opConstant || op.kind == opHalfOrder }

// add returns the value of an operation, which is new unless an equal one exists. The fact is the operation's own.
func (g *graph) add(op operation, fact loop.Fact, in ...int) int {
	op.count = uint8(copy(op.in[:], in))
	if v, ok := g.known[op]; ok {
		return v
	}
	for _, operand := range in {
		from := g.nodes[operand].Fact
		fact = loop.Fact{ByRow: fact.ByRow || from.ByRow, ByCol: fact.ByCol || from.ByCol, Pass: max(fact.Pass, from.Pass)}
	}
	if op.kind == opReduce {
		fact = loop.Fact{ByRow: true, Pass: fact.Pass + 1}
	}
	g.ops = append(g.ops, op)
	v := len(g.ops) - 1
	g.nodes = append(g.nodes, node{Fact: fact, in: g.ops[v].in[:op.count], cost: g.cost(&op), reduces: op.kind == opReduce})
	g.known[op] = v
	return v
}

func (g *graph) cost(op *operation) int {
	switch {
	case op.kind == opLoad && !g.loadsTogether(op):
		return 16
	case op.code == x86.VDIVPS || op.code == x86.VSQRTPS || op.code == x86.VDIVPD:
		return 12
	case op.kind == opRoundHigh:
		return 4
	default:
		return 1
	}
}

// loadsTogether reports whether a load's lanes come from one place in memory.
func (g *graph) loadsTogether(op *operation) bool {
	c := &g.cursors[op.cursor]
	return (c.Col == 0 || c.isDense()) && (op.count == 0 || !g.nodes[op.in[0]].ByCol)
}

func (g *graph) word(bits uint32) int {
	return g.add(operation{kind: opConstant, bits: uint64(bits)<<32 | uint64(bits)}, loop.Fact{})
}

func (g *graph) float(x float32) int { return g.word(math.Float32bits(x)) }

func (g *graph) double(x float64) int {
	return g.add(operation{kind: opConstant, bits: math.Float64bits(x)}, loop.Fact{})
}

func (g *graph) do(code x86.Op, in ...int) int {
	return g.add(operation{kind: opMachine, code: code}, loop.Fact{}, in...)
}

func (g *graph) doWith(code x86.Op, x int, imm x86.Imm) int {
	return g.add(operation{kind: opMachine, code: code, hasImm: true, imm: int(imm)}, loop.Fact{}, x)
}

func (g *graph) fma(x, y, z int) int { return g.add(operation{kind: opFMA}, loop.Fact{}, x, y, z) }

func (g *graph) compare(x int, predicate x86.Imm, y int) int {
	return g.add(operation{kind: opCompare, code: x86.VCMPPS, hasImm: true, imm: int(predicate)}, loop.Fact{}, x, y)
}

func (g *graph) compareIntegers(code x86.Op, x, y int) int {
	return g.add(operation{kind: opCompare, code: code}, loop.Fact{}, x, y)
}

func (g *graph) not(x int) int { return g.do(x86.VPXOR, x, g.word(math.MaxUint32)) }

func (g *graph) choose(condition, yes, no int) int {
	test := g.ops[condition]
	switch {
	case test.kind == opMachine && test.code == x86.VPXOR && test.in[1] == g.word(math.MaxUint32):
		return g.choose(test.in[0], no, yes)
	case test.kind == opCompare && g.wide:
		// The comparison's result stays in a mask register.
		test.kind = opChooseIf
		return g.add(test, loop.Fact{}, test.in[0], test.in[1], yes, no)
	case no == g.word(0):
		return g.do(x86.VPAND, condition, yes)
	case yes == g.word(0):
		return g.do(x86.VPANDN, condition, no)
	default:
		return g.add(operation{kind: opChoose}, loop.Fact{}, condition, yes, no)
	}
}

// inDoubles applies f to each half of some vectors, between two conversions.
func (g *graph) inDoubles(widen, narrow x86.Op, f func(in []int) int, in ...int) int {
	var halves [2]int
	for half := range halves {
		wide := make([]int, len(in))
		for i, x := range in {
			wide[i] = g.add(operation{kind: opWiden, code: widen, imm: half}, loop.Fact{}, x)
		}
		halves[half] = f(wide)
	}
	return g.add(operation{kind: opNarrow, code: narrow}, loop.Fact{}, halves[0], halves[1])
}

// combiner gives the instruction and the starting bits of a reduction.
func combiner(op ir.Op, dtype ir.DType) (x86.Op, uint32) {
	switch {
	case dtype == ir.Bool:
		return x86.VPOR, 0
	case dtype == ir.Int32 && op == ir.Max:
		return x86.VPMAXSD, signBit
	case dtype == ir.Int32:
		return x86.VPADDD, 0
	case op == ir.Max:
		return x86.VMAXPS, math.Float32bits(-infinity)
	default:
		return x86.VADDPS, 0
	}
}
