package routine

import (
	"math"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/ir"
)

// A crossed tile uses Winograd's identity for inner products,
//
//	x₀y₀ + x₁y₁ = (x₀+y₁)(x₁+y₀) - x₀x₁ - y₀y₁,
//
// whose last two terms belong to one row and to one column. It trades a multiplication for two additions, which pays where a
// processor has adders beside its multipliers. Of each pair of steps of the depth, one half of the tile's columns takes that form and
// the other the plain one, in turns. Every second crossing negates y, so that the extra terms cancel and do not pile up.
//
// The sums lose what is small beside their other half. So a Balance first scales each row of A and each column of B by a power of
// two, to a weight near one, and counts its large elements. Only those that are Even are crossed. The weight is the sum of the
// squares, and PairWeight times the largest of the extra terms, which stays in the sum for long and has nothing to cancel it.
const (
	CrossRows, CrossCols = 5, 16
	// CrossRound is the depth that is crossed at a time. What is left of the depth is plain.
	CrossRound, CrossHalf = 16, 8
	// PairWeight adds about half to the weight of normal numbers.
	PairWeight = 32
	// Least is the size below which a scaled element counts as a zero.
	Least = 0x1p-60
	// MostScale bounds the exponent of a scale, so that the product of two is a normal number.
	MostScale = 40
)

// RowHead precedes a balanced row of A. The rows of a tile lie interleaved: first their heads, and then each half round of their depth.
type RowHead struct {
	Starts [2]float32 // for each half of a tile's columns: minus the row's own terms
	Factor float32    // undoes the scale
	Large  int32      // pairs of large elements, half a round apart; negative if the row has a zero, is not finite or cannot be scaled
	// Between a Balance's passes: the scale, and the size of a large element.
	Scale, Bound float32
	_            [2]int32
}

// PanelHead precedes a balanced panel of B, and says the same of each column.
type PanelHead struct {
	Starts, Factors [CrossCols]float32
	Large           [CrossCols]int32
	Plain           int // not zero if some column is not even
	_               [LineBytes - 8]byte
}

// The sizes of the heads.
const (
	RowHeadBytes   = int(unsafe.Sizeof(RowHead{}))
	PanelHeadBytes = int(unsafe.Sizeof(PanelHead{}))
	// HalfBytes is the distance from a row's head to its first half round, and from each of those to the next.
	HalfBytes = CrossRows * RowHeadBytes
)

// Even reports whether a row or a column of some depth may be crossed. Any two that are are both large in an eighth of their terms.
func Even(large int32, depth int) bool { return 2*16*int(large) >= 9*(depth&^(CrossRound-1)) }

// RowList names the rows of a crossed tile, counting from the frame's C and addend. Vacant places repeat the last.
type RowList struct {
	Rows  [CrossRows]uint8
	Plain bool
}

// RowListBytes is the size of a RowList.
const RowListBytes = int(unsafe.Sizeof(RowList{}))

// Balance is a routine that scales rows or columns of the frame's depth, and fills in their heads. An element is large if it
// exceeds the root of the weight over the depth, divided by the frame's Leeway. Without a source the routine takes
// the panel at c, in place. With one it takes down rows from a to c, for each of across tiles.
type Balance struct {
	Source    Layout
	TileBytes int
}

// crossing says which half of a tile's columns crosses the pair of steps that starts at k, and with which sign.
func crossing(k int) (half int, sign float32) { return k / 2 % 2, float32(1 - k/4%2*2) }

// element is a place in the depth of a balanced row, or of a column if its step is a panel's.
func element(first uintptr, step, k int) *float32 {
	if step == WordBytes {
		return &view[float32](at(first, k/CrossHalf*HalfBytes), CrossHalf)[k%CrossHalf]
	}
	return &view[float32](at(first, k*step), 1)[0]
}

const panelStep = CrossCols * WordBytes

// Run implements Spec.
func (s *Balance) Run(f Frame) {
	var starts [2]float32
	if s.Source.DType == ir.Invalid {
		head := &view[PanelHead](f.C, 1)[0]
		for col := range CrossCols {
			starts, head.Factors[col], head.Large[col] = balance(at(f.C, PanelHeadBytes+col*WordBytes), panelStep, f.Depth, f.Leeway)
			head.Starts[col] = starts[2*col/CrossCols]
		}
		return
	}
	for row := range f.Across * f.Down {
		start := at(f.C, row/f.Down*s.TileBytes+row%f.Down*RowHeadBytes)
		head, first := &view[RowHead](start, 1)[0], at(start, HalfBytes)
		for k := range f.Depth {
			*element(first, WordBytes, k) = Read(at(f.A, s.Source.Offset(row, k)), s.Source.DType)
		}
		head.Starts, head.Factor, head.Large = balance(first, WordBytes, f.Depth, f.Leeway)
	}
}

func balance(first uintptr, step, depth int, leeway float32) (starts [2]float32, factor float32, large int32) {
	x := func(k int) *float32 { return element(first, step, k) }
	size := func(k int) float64 { return math.Abs(float64(*x(k))) }
	const bias = 127
	var weight, largest float32
	whole := depth &^ (CrossRound - 1)
	for k := range depth {
		weight += *x(k) * *x(k)
		if half, sign := crossing(k); k < whole && k%2 == 1 {
			pair := *x(k) * *x(k - 1)
			starts[half], largest = starts[half]-sign*pair, max(largest, pair, -pair)
		}
	}
	weight += PairWeight * largest
	wanted := (math.Float32bits(weight)>>23 + bias + 1) / 2
	exponent := min(max(wanted, bias-MostScale), bias+MostScale)
	factor = math.Float32frombits(exponent << 23)
	starts[0], starts[1] = starts[0]/(factor*factor), starts[1]/(factor*factor)
	usable, bound := exponent == wanted, math.Sqrt(float64(weight)/float64(depth))/float64(leeway*factor)
	for k := range depth {
		*x(k) /= factor
		usable = usable && size(k) >= Least
		if k < whole && k%CrossRound >= CrossHalf && min(size(k), size(k-CrossHalf)) > bound {
			large++
		}
	}
	if !usable {
		large = -1
	}
	return starts, factor, large
}

// runCrossed is Run for a crossed tile.
func (s *Tile) runCrossed(f Frame) {
	for down, list := range view[RowList](f.From, f.Down) {
		for across := range f.Across {
			b := at(f.B, across*s.B.Tile)
			panel := &view[PanelHead](b, 1)[0]
			crossed := f.Depth &^ (CrossRound - 1)
			if list.Plain || panel.Plain != 0 || s.Cols < CrossCols {
				crossed = 0
			}
			for i, row := range list.Rows {
				if i > 0 && row == list.Rows[i-1] {
					break
				}
				a := at(f.A, down*s.A.Tile+i*RowHeadBytes)
				head := &view[RowHead](a, 1)[0]
				var sums [CrossCols]float32
				for col := range s.Cols {
					half := 2 * col / CrossCols
					if crossed > 0 {
						sums[col] = head.Starts[half] + panel.Starts[col]
					}
					sums[col] = crossedSum(sums[col], at(a, HalfBytes), at(b, PanelHeadBytes+col*WordBytes), f.Depth, crossed, half)
					sums[col] *= head.Factor * panel.Factors[col]
				}
				col := across * CrossCols
				s.finishRow(sums[:s.Cols], at(f.Addend, s.Addend.Offset(int(row), col)), at(f.C, s.Out.Offset(int(row), col)))
			}
		}
	}
}

func crossedSum(sum float32, row, col uintptr, depth, crossed, half int) float32 {
	x := func(k int) float32 { return *element(row, WordBytes, k) }
	y := func(k int) float32 { return *element(col, panelStep, k) }
	for k := range depth {
		switch turn, sign := crossing(k); {
		case k >= crossed || turn != half:
			sum += x(k) * y(k)
		case k%2 == 0:
			sum += sign * (x(k) + sign*y(k+1)) * (x(k+1) + sign*y(k))
		}
	}
	return sum
}
