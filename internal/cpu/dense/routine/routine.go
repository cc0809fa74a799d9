// Package routine describes the routines that products and attention are built from, each specialised to its strides
// and types: a Tile multiplies, a Pack or a Balance lays operands out for tiles, and a Softmax turns scores into probabilities. Each
// has a Go form here, which is also the meaning of the code that a Target writes for it by hand.
package routine

import (
	"unsafe"

	"github.com/sherd-ml/sherd/internal/ir"
)

const (
	// WordBytes is the size of a word: a float32, or a pair of bfloat16 that are neighbours in depth.
	WordBytes = 4
	// LineBytes is the size of a cache line.
	LineBytes = 64
	// TileRows is the height of the usual tile.
	TileRows = 6
	// MaxStride is the greatest stride, in bytes, that a Target is asked to write code for if it has a Narrower one.
	MaxStride = 1 << 24
)

// AMX, the matrix unit, has eight registers that each hold a square of 16 by 16 words. A tile takes four for its sums,
// two for A and two for B. For every 32 of the depth a packed panel holds two squares, padded with zeros.
const (
	SquareSide  = 16
	SquareDepth = 2 * SquareSide
	SquareBytes = SquareSide * LineBytes
)

// Spec is a *Tile, a *Pack, a *Softmax or a *Balance.
type Spec interface {
	// Run is the routine in Go.
	Run(f Frame)
}

// Target is an instruction set, as products and attention see it.
type Target struct {
	Lanes     int // of 32 bits: 4, 8 or 16
	Registers int
	// TileCols is the width of a full tile, up to 64: with TileRows, it takes three quarters of the vector registers.
	TileCols int
	// TallTiles says that a tile of 8 by 48 does so too.
	TallTiles bool
	// TilesCopy says that tiles take a Copy, whose loads and stores then hide behind their multiplications.
	TilesCopy bool
	// Crosses says that crossed tiles are faster than plain ones. It needs 8 lanes.
	Crosses bool
	// Pairs says that vectors multiply pairs of bfloat16 faster than they do widened ones.
	Pairs bool
	// AMXStagingBytes is the size of Frame.Staging for tiles on the matrix unit, or zero if there is none.
	AMXStagingBytes int
	// Narrower, if set, has shorter vectors, for products with few columns or vast strides.
	Narrower *Target
	// NewCode starts a kernel's code. If it is nil, the routines run in Go.
	NewCode func() Code
	// Model, if set, gives what is called in place of a routine's code. Tests use it for processors that they lack.
	Model func(Spec) func(Frame)
}

// Portable runs the routines in Go.
var Portable = Target{Lanes: 8, Registers: 16, TileCols: 16}

// Code gathers one kernel's routines.
type Code interface {
	// Add writes a routine, which takes a pointer to a Frame, and returns its offset.
	Add(s Spec) (offset int)
	// Bytes returns the code, or the first mistake in it.
	Bytes() ([]byte, error)
}

// Frame holds a routine's arguments. Each kind of routine says which it uses.
type Frame struct {
	A, B, C, Addend     uintptr
	Depth, Down, Across int
	Fetch               Fetch
	FetchRate           int     // lines for each round of a tile's loop, with FetchShift bits of fraction
	Staging             uintptr // scratch memory through which the matrix unit's sums reach the vector registers
	From, To            uintptr // of a tile's Copy; From is also a crossed tile's lists
	Leeway              float32 // of a Balance
	// A tile routine's variables.
	RowA, RowB, RowC, RowAddend uintptr
	List                        uintptr
	RowsLeft, TilesLeft         int
}

// Fetch is memory that a tile routine brings into the second-level cache while it multiplies, for a later routine to
// read. Its lines are spread evenly over the call, since a burst would hold up the routine's own loads.
type Fetch struct {
	Base    uintptr
	Offsets uintptr // of a list that has an int32 for each line, and FetchLines more
	Lines   int
}

const (
	// FetchLines is the most lines that one round of any tile's loop fetches.
	FetchLines = 8
	// FetchShift is the number of fraction bits in a position in the list.
	FetchShift = 16
)

// Layout is the type and the row stride, in bytes, of a matrix with dense rows.
type Layout struct {
	DType ir.DType
	Row   int
}

// Offset is the distance of an element from the first, in bytes.
func (l Layout) Offset(row, col int) int { return row*l.Row + col*l.DType.Size() }

// Operand says how a tile reads A or B. Strides are in bytes.
type Operand struct {
	DType ir.DType
	Side  int // between rows of A, or columns of B
	Step  int // between words of depth
	Tile  int // between tiles: down for A, across for B
}

// Read returns a Float32 or a BFloat16.
func Read(address uintptr, dtype ir.DType) float32 {
	if dtype == ir.BFloat16 {
		return ir.FromBFloat16(*(*uint16)(unsafe.Pointer(address)))
	}
	return *(*float32)(unsafe.Pointer(address))
}

// Write stores a Float32 or a BFloat16.
func Write(address uintptr, dtype ir.DType, x float32) {
	if dtype == ir.BFloat16 {
		*(*uint16)(unsafe.Pointer(address)) = ir.ToBFloat16(x)
		return
	}
	*(*float32)(unsafe.Pointer(address)) = x
}

func alignUp(n, to int) int { return (n + to - 1) / to * to }

func at(base uintptr, bytes int) uintptr { return base + uintptr(bytes) }

func view[T any](address uintptr, n int) []T { return unsafe.Slice((*T)(unsafe.Pointer(address)), n) }
