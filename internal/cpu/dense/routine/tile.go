package routine

import (
	"math/bits"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Tile is a routine that computes c = a b + addend on a grid of down by across tiles, each held in registers.
// An element's terms are summed in an order that depends only on the depth and the size of its tile.
type Tile struct {
	Rows, Cols int
	A, B       Operand
	// Paired operands are bfloat16, with two elements of depth in each word. Otherwise A is float32.
	Paired bool
	// AMX has the matrix unit multiply paired operands that are packed in squares.
	AMX bool
	// DotDepth, if set, is the depth of operands that are both dense in depth, of either type. Vectors then run along
	// the depth; otherwise they run along the columns, in which B is dense.
	DotDepth int
	DotsDown bool // A is the long operand of the dot products, and not B
	Padded   bool // B may be read up to a whole vector past its columns
	BDown    int  // how far B moves with each row of tiles
	// PanelBytes, if set, is the distance between the panels of a float32 B, of which a wide tile reads several.
	PanelBytes int
	Fetches    bool // the routine serves the frame's fetch
	// ColdDepth, if set, makes each tile fetch its part of the result early. It is the greatest depth.
	ColdDepth int
	Addend    Layout
	Out       Layout
	// AddsToOut has the routine add its result, the addend included, to what c holds.
	AddsToOut bool
	// Taps, if set, has each step of the depth take a term at each of these places, as a convolution's does for each tap of its
	// filter. The operands are float32, and nothing is fetched.
	Taps []Tap
	// Lanewise gives each column its own elements of A, which lie side by side and may be read up to a whole vector past the
	// columns. The grid is then one tile across.
	Lanewise bool
	// Copies, if set, is packing that the routine does on the side, in place of fetching. The grid is then one tile across, and
	// its depth is whole rounds.
	Copies *Copy
	// InOrder has even a small tile add its terms one after another. Only targets that cross are asked for that.
	InOrder bool
	// Crossed tiles take balanced rows and panels; see CrossRows. The frame's From has a RowList for each row of the grid.
	Crossed bool
}

// Copy is some runs of elements that each round of a tile's loop widens to float32, from the frame's From to its To.
type Copy struct {
	DType ir.DType
	Runs  []Run
	// Round and Tile say how far both addresses move after each.
	Round, Tile Move
}

// Run is up to a vector of elements. It is written as a whole one.
type Run struct {
	Move
	Count int
}

// Move is an offset in a source and one in a target, in bytes.
type Move struct{ From, To int }

// Tap is the offsets of a term's factors from those of its step, in bytes.
type Tap struct{ A, B int }

// Column is the offset of one of a tile's columns in B.
func (s *Tile) Column(j int) int {
	if s.PanelBytes > 0 {
		return j/plan.PanelCols*s.PanelBytes + j%plan.PanelCols*WordBytes
	}
	return j * s.B.Side
}

// Terms lists the places of a step's terms.
func (s *Tile) Terms() []Tap {
	if s.Taps == nil {
		return oneTerm
	}
	return s.Taps
}

var oneTerm = []Tap{{}}

// RoundShift is the logarithm of the depth that one round of a tile's loop covers: about fifty cycles of work.
func (s *Tile) RoundShift(lanes int) int {
	switch {
	case len(s.Taps) > 1:
		return max(3-bits.Len(uint(len(s.Taps))-1), 0)
	case s.AMX:
		return 5
	case s.Paired || lanes < 16:
		return 3
	}
	return 2
}

// LinesPerRound is the most lines of a Fetch that one round asks for.
func (s *Tile) LinesPerRound() int {
	if s.AMX {
		return FetchLines
	}
	if s.Crossed {
		return 1
	}
	return 2
}

// Run implements Spec. It takes no paired operands, and copies nothing.
func (s *Tile) Run(f Frame) {
	if s.Crossed {
		s.runCrossed(f)
		return
	}
	depth := f.Depth
	if s.DotDepth != 0 {
		depth = s.DotDepth
	}
	for down := range f.Down {
		for across := range f.Across {
			a, b := at(f.A, down*s.A.Tile), at(f.B, down*s.BDown+across*s.B.Tile)
			row, col := down*s.Rows, across*s.Cols
			s.runTile(a, b, at(f.Addend, s.Addend.Offset(row, col)), at(f.C, s.Out.Offset(row, col)), depth)
		}
	}
}

// runTile goes by blocks of two rows and four columns, which fit the registers of any 64-bit processor.
func (s *Tile) runTile(a, b, addend, c uintptr, depth int) {
	floats := s.A.DType == ir.Float32 && s.B.DType == ir.Float32 && s.B.Side == WordBytes
	for j := 0; j < s.Cols; j += 4 {
		cols, y := min(4, s.Cols-j), at(b, s.Column(j))
		for i := 0; i < s.Rows; {
			var sums [2][4]float32
			rows := 1
			if floats && (cols == 4 || s.Padded) && i+1 < s.Rows && !s.Lanewise {
				rows = 2
			}
			for _, tap := range s.Terms() {
				switch x := at(a, i*s.A.Side+tap.A); {
				case s.Lanewise:
					s.sumLanes(sums[0][:cols], at(x, j*WordBytes), at(y, tap.B), depth)
				case rows == 2:
					s.sumTwoRows(&sums, x, at(y, tap.B), depth)
				default:
					s.sumRow(&sums[0], x, at(y, tap.B), cols, depth)
				}
			}
			for r := range rows {
				s.finishRow(sums[r][:cols], at(addend, s.Addend.Offset(i, j)), at(c, s.Out.Offset(i, j)))
				i++
			}
		}
	}
}

func (s *Tile) finishRow(sums []float32, addend, c uintptr) {
	if dtype := s.Addend.DType; dtype != ir.Invalid {
		for j, size := 0, dtype.Size(); j < len(sums); j++ {
			sums[j] += Read(at(addend, j*size), dtype)
		}
	}
	for j, size := 0, s.Out.DType.Size(); j < len(sums); j++ {
		if s.AddsToOut {
			sums[j] += Read(at(c, j*size), s.Out.DType)
		}
		Write(at(c, j*size), s.Out.DType, sums[j])
	}
}

// sumRow takes any types and strides. With fewer than four columns it repeats the last.
func (s *Tile) sumRow(sums *[4]float32, a, b uintptr, cols, depth int) {
	s0, s1, s2, s3 := sums[0], sums[1], sums[2], sums[3]
	b1, b2, b3 := min(1, cols-1)*s.B.Side, min(2, cols-1)*s.B.Side, (cols-1)*s.B.Side
	aType, bType, aStep, bStep := s.A.DType, s.B.DType, s.A.Step, s.B.Step
	for range depth {
		if x := Read(a, aType); bType == ir.BFloat16 {
			s0, s1 = s0+x*Read(b, ir.BFloat16), s1+x*Read(at(b, b1), ir.BFloat16)
			s2, s3 = s2+x*Read(at(b, b2), ir.BFloat16), s3+x*Read(at(b, b3), ir.BFloat16)
		} else {
			s0, s1 = s0+x*Read(b, ir.Float32), s1+x*Read(at(b, b1), ir.Float32)
			s2, s3 = s2+x*Read(at(b, b2), ir.Float32), s3+x*Read(at(b, b3), ir.Float32)
		}
		a, b = at(a, aStep), at(b, bStep)
	}
	*sums = [4]float32{s0, s1, s2, s3}
}

func (s *Tile) sumLanes(sums []float32, a, b uintptr, depth int) {
	for k := range depth {
		y := view[float32](at(b, k*s.B.Step), len(sums))
		for j, x := range view[float32](at(a, k*s.A.Step), len(sums)) {
			sums[j] += x * y[j]
		}
	}
}

func (s *Tile) sumTwoRows(sums *[2][4]float32, a, b uintptr, depth int) {
	u0, u1, u2, u3 := sums[0][0], sums[0][1], sums[0][2], sums[0][3]
	l0, l1, l2, l3 := sums[1][0], sums[1][1], sums[1][2], sums[1][3]
	side, aStep, bStep := s.A.Side, s.A.Step, s.B.Step
	for range depth {
		u, l := Read(a, ir.Float32), Read(at(a, side), ir.Float32)
		y := view[float32](b, 4)
		u0, l0 = u0+u*y[0], l0+l*y[0]
		u1, l1 = u1+u*y[1], l1+l*y[1]
		u2, l2 = u2+u*y[2], l2+l*y[2]
		u3, l3 = u3+u*y[3], l3+l*y[3]
		a, b = at(a, aStep), at(b, bStep)
	}
	*sums = [2][4]float32{{u0, u1, u2, u3}, {l0, l1, l2, l3}}
}
