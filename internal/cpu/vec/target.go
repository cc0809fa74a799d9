package vec

// Target is an instruction set, as fused loops see it. Package fused orders the operations, unrolls the loops and
// allocates the vector registers; the target picks the instructions, and has the general registers to itself.
type Target struct {
	Lanes     int // of 32 bits: 4, 8 or 16
	Registers int // 16 to 32
	// Rewrite, if set, is offered each operation of Graph.Do and Graph.Choose, and those that a target need not know.
	// It may build the value from other operations, among them its own.
	Rewrite func(g *Graph, op Operation) (v int, ok bool)
	// NewEmitter starts the code of a graph.
	NewEmitter func(g *Graph) Emitter
}

// The code takes scratch memory, aligned to 64 bytes. That starts with these 64-bit words, then has the rows left in
// each dimension, then the cursors, and then the vectors that the code keeps.
const (
	WordRowsLeft = iota
	WordFirstCol
	WordEndCol
	WordFirstLot // of a Scatter
	WordEndLot
	HeaderWords
)

// CursorWord is the word of scratch memory that holds a cursor at the start.
func (g *Graph) CursorWord(c int) int { return HeaderWords + len(g.Rows) + c }

// Reg is the number of a vector register.
type Reg uint8

// Place is where a vector is.
type Place struct {
	Area Area
	At   int // a register's number, or an offset in bytes
}

// Area is a kind of place.
type Area uint8

// The areas.
const (
	Register  Area = iota
	Constants      // of the code
	Scratch
	ScratchRow // scratch memory, moved by 4 bytes for each column before the current one
)

// Place returns the register as a place.
func (r Reg) Place() Place { return Place{Register, int(r)} }

// Emitter writes the code of one graph. The code has a current row and column. Registers named tmp are overwritten.
type Emitter interface {
	// EachRow repeats body for the rows of a tile, moves the cursors between them, and then returns to the caller.
	EachRow(body func())
	// StartRow goes to the tile's first column, and Advance moves on from the current one.
	StartRow()
	Advance(cols int)
	// WhileLeft repeats body while the tile has this many columns from the current one.
	WhileLeft(cols int, body func())
	// IfAnyLeft runs body unless the current column is past the tile.
	IfAnyLeft(body func())
	// IfMultiple runs body if the current column is a multiple of a power of two.
	IfMultiple(of int, body func())
	// IfOwn runs body if the int32 in the first lane of a vector in scratch memory lies from WordFirstLot up to WordEndLot.
	IfOwn(lot Place, body func())
	// MoveCursor moves a cursor by so many bytes for each unit of such an int32.
	MoveCursor(cursor int, index Place, bytes int)
	// Prefetch asks for the line this many bytes past the current column of a dense cursor. A far one is wanted in the
	// second-level cache only.
	Prefetch(cursor, bytes int, far bool)

	// Constant places a vector among the code's constants.
	Constant(words []uint32) Place
	// Move copies a vector to or from a register.
	Move(to, from Place)
	Clear(r Reg)
	// Compute writes the operation of a value that is neither a constant nor a reduction. It may take up to eight
	// registers from the block, its operands' included.
	Compute(v int, b Block)

	// Pad sets dst to the first lanes of x, followed by bits.
	Pad(dst Reg, x Place, lanes int, bits uint32, tmp Reg)
	// Combine adds x to a running total, by AddF32, MaxF32, AddI32, MaxI32 or Or. A maximum of zeros may have either sign.
	Combine(op Op, total Reg, x Place, tmp Reg)
	// CombineLanes leaves the combination of all of a total's lanes in each.
	CombineLanes(op Op, total, tmp0, tmp1 Reg)
	// AddWidened sets dst to a total in float64 plus both halves of x, which it overwrites.
	AddWidened(dst, x Reg, total Place)
	// AddDoubles sets each lane of dst to the sum of the float64 of x, as a float32. It overwrites x.
	AddDoubles(dst, x Reg)

	// Bytes returns the code, or the first mistake in it. An unknown opcode is one.
	Bytes() ([]byte, error)
}

// Block is the register allocator, as one operation sees it. Its methods may emit moves. A register that they return
// is the operation's until it ends.
type Block interface {
	// Copy says how many vectors past the current column the operation works.
	Copy() int
	// Columns is how many lanes of that vector lie in the row. Loads and stores must not touch the others.
	Columns() int

	// InReg reports whether an operand is in a register, and Dies whether this is also that register's last use.
	InReg(v int) bool
	Dies(v int) bool
	// Operand returns an operand where it is. Fetch first brings it to a register, and Spill to memory.
	Operand(v int) Place
	Fetch(v int) Reg
	Spill(v int) Place

	// Result returns a register for the result that differs from the operands'.
	Result() Reg
	// ResultOver gives the result the register of an operand that dies. All operands must have been fetched.
	ResultOver(operand int) Reg
	// FirstResult returns the result of copy zero, if that is still in a register.
	FirstResult() (Reg, bool)
	Temporary() Reg
}
