// Package quant turns matrices into the codes and scales that the op ir.Dequantize reads, and back. The numbers are those of
// bitsandbytes. Any part of either can be made from a little more than that part of the matrix, so no rank needs the whole.
package quant

import (
	"fmt"
	"math"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Format is a way to store weights in few bits.
type Format uint8

// The formats.
const (
	None Format = iota
	NF4         // 4-bit codes, and a scale for each block of 64 elements in row-major order
	Int8        // signed bytes, and a scale for each row
)

func (f Format) String() string {
	if f > Int8 {
		return fmt.Sprintf("quantization(%d)", uint8(f))
	}
	return [...]string{"none", "nf4", "int8"}[f]
}

const nf4Block = 64

// Layout is how a matrix, or a stack of them, is stored. Each matrix gets rows of zeros up to a multiple of PerWord.
type Layout struct {
	Format Format
	Shape  ir.Shape
	// Starts has the first row of each section of a matrix, from 0 on. No block spans two, as none would two layers.
	Starts []int
}

// PerWord is the number of rows whose codes share an int32.
func (l *Layout) PerWord() int {
	if l.Format == NF4 {
		return ir.NF4PerWord
	}
	return ir.Int8PerWord
}

// run is the columns that one stored scale serves. Where blocks span rows, their scales are stored several times.
func (l *Layout) run() int {
	columns := l.Shape.Dim(-1)
	if l.Format == Int8 {
		return columns
	}
	return min(columns&-columns, nf4Block)
}

// PaddedRows is the rows of one matrix of the scales.
func (l *Layout) PaddedRows() int {
	return (l.Shape.Dim(-2) + l.PerWord() - 1) / l.PerWord() * l.PerWord()
}

// CodesType is that of the words.
func (l *Layout) CodesType() ir.Type {
	return ir.Type{DType: ir.Int32, Shape: l.Shape.With(-2, l.PaddedRows()/l.PerWord())}
}

// ScalesType is that of the scales.
func (l *Layout) ScalesType() ir.Type {
	rows := l.Shape.With(-2, l.PaddedRows())
	return ir.Type{DType: ir.Float32, Shape: rows.With(-1, l.Shape.Dim(-1)/l.run())}
}

// Grain is the length at whose multiples an axis can be cut.
func (l *Layout) Grain(axis int) int {
	switch rank := l.Shape.Rank(); {
	case axis == rank-1 && l.Format == NF4:
		return l.run()
	case axis == rank-2 && l.PaddedRows() == l.Shape.Dim(axis):
		return l.PerWord()
	case axis == rank-2:
		return l.Shape.Dim(axis)
	}
	return 1
}

// Encoder quantises the elements that Source gives from a row-major offset on. Several goroutines may use it at once.
type Encoder struct {
	*Layout
	Source func(dst []float32, offset int) error
	// found has the scales that Codes has come across, inverted so that zero is none. Scales then need not read those weights again.
	found func() []atomic.Uint32
}

// NewEncoder takes no memory until it is used.
func NewEncoder(l *Layout, source func(dst []float32, offset int) error) Encoder {
	return Encoder{l, source, sync.OnceValue(func() []atomic.Uint32 { return make([]atomic.Uint32, new(l.ScalesType()).Elements()) })}
}

// eachBlock calls f with the part of each block that lies in some columns of a row, its first column, and the block's greatest
// size. isShort marks the last block of a section, if it is not whole. The row counts those of the scales.
func (e Encoder) eachBlock(buffer *[]float32, row, from, to int, f func(values []float32, column int, most float32, isShort bool)) error {
	rows, columns, block := e.Shape.Dim(-2), e.Shape.Dim(-1), nf4Block
	matrix, row := row/e.PaddedRows(), row%e.PaddedRows()
	if row >= rows {
		return nil
	}
	if e.Format == Int8 {
		block = columns
	}
	section, end := sort.SearchInts(e.Starts, row+1)-1, rows
	if section+1 < len(e.Starts) {
		end = e.Starts[section+1]
	}
	// These count elements from the start of the section.
	length, start := (end-e.Starts[section])*columns, (row-e.Starts[section])*columns
	first, last := (start+from)/block*block, min((start+to+block-1)/block*block, length)
	if cap(*buffer) < last-first {
		*buffer = make([]float32, last-first)
	}
	values, offset := (*buffer)[:last-first], (matrix*rows+e.Starts[section])*columns+first
	if err := e.Source(values, offset); err != nil {
		return err
	}
	for at := 0; at < len(values); at += block {
		var most uint32 // sizes are in the order of their bits, with those that are not finite last
		whole := values[at:min(at+block, len(values))]
		for _, x := range whole {
			most = max(most, math.Float32bits(x)&math.MaxInt32)
		}
		if most > math.Float32bits(math.MaxFloat32) {
			return fmt.Errorf("row %d has %v among its weights, which cannot be quantised", (offset+at)/columns, math.Float32frombits(most))
		}
		low, high := max(at, start+from-first), min(at+block, start+to-first)
		f(values[low:high], first+low-start, math.Float32frombits(most), len(whole) < block)
	}
	return nil
}

// leastDivisor stands in for the size of a block of zeros.
const leastDivisor = 1e-38

// Scales writes the scales from a row-major offset on.
func (e Encoder) Scales(dst []float32, offset int) error {
	run, found := e.run(), e.found()
	groups := e.Shape.Dim(-1) / run
	var buffer []float32
	return eachRow(dst, offset, groups, func(dst []float32, row, from int) error {
		known := 0
		for ; known < len(dst) && found[row*groups+from+known].Load() != 0; known++ {
			dst[known] = math.Float32frombits(^found[row*groups+from+known].Load())
		}
		if known == len(dst) {
			return nil
		}
		clear(dst)
		return e.eachBlock(&buffer, row, from*run, (from+len(dst))*run, func(values []float32, column int, most float32, _ bool) {
			for i := range len(values) / run {
				dst[column/run-from+i] = most
			}
		})
	})
}

// Codes writes the words from a row-major offset on.
func (e Encoder) Codes(dst []uint32, offset int) error {
	clear(dst)
	run, found := e.run(), e.found()
	var buffer []float32
	return eachRow(dst, offset, e.Shape.Dim(-1), func(dst []uint32, row, from int) (err error) {
		for place := 0; place < e.PerWord() && err == nil; place++ {
			err = e.eachBlock(&buffer, row*e.PerWord()+place, from, from+len(dst), func(values []float32, column int, most float32, isShort bool) {
				first := (row*e.PerWord()+place)*e.Shape.Dim(-1) + column
				for group := first / run; group*run < first+len(values); group++ {
					found[group].Store(^math.Float32bits(most))
				}
				if e.Format == NF4 {
					encodeNF4(dst[column-from:], 4*place, values, max(most, leastDivisor), isShort)
				} else {
					encodeInt8(dst[column-from:], 8*place, values, most)
				}
			})
		}
		return err
	})
}

// eachRow cuts some elements of a matrix at the ends of its rows.
func eachRow[T any](dst []T, offset, columns int, f func(dst []T, row, from int) error) error {
	for len(dst) > 0 {
		count := min(columns-offset%columns, len(dst))
		if err := f(dst[:count], offset/columns, offset%columns); err != nil {
			return err
		}
		dst, offset = dst[count:], offset+count
	}
	return nil
}

// cells divide -1 to 1 so finely that no cell, with its neighbours' edges, has two of the bounds between levels.
const cells = 64

// nf4Bounds has the middle between each level and the next, and nf4Least the least code of each cell.
var nf4Bounds, nf4Least = func() (bounds [16]float32, least [2 * cells]uint8) {
	bounds[15] = math.MaxFloat32
	for i := range 15 {
		bounds[i] = (ir.NF4Levels[i] + ir.NF4Levels[i+1]) / 2
	}
	for cell := range least {
		for bounds[least[cell]] < (float32(cell)-0.5)*2/cells-1 {
			least[cell]++
		}
	}
	return bounds, least
}()

// encodeNF4 rounds as bitsandbytes does, which multiplies by an inverse, but divides in a short block.
func encodeNF4(dst []uint32, shift int, values []float32, most float32, divides bool) {
	inverse := 1 / most
	for i, x := range values {
		share := float32(x * inverse)
		if divides {
			share = x / most
		}
		code := uint32(nf4Least[int((share+1)*(cells/2))&(2*cells-1)])
		code += math.Float32bits(nf4Bounds[code&15]-share) >> 31 // a branch would be a coin's toss
		dst[i] |= code << shift
	}
}

func encodeInt8(dst []uint32, shift int, values []float32, most float32) {
	boost := float32(1)
	if most < 0x1p-100 { // or the factor might overflow
		boost = 0x1p100
	}
	factor := float32(1/max(most*boost, 0x1p-100)) * 127
	for i, x := range values {
		dst[i] |= uint32(uint8(int32(math.RoundToEven(float64(x*boost*factor))))) << shift
	}
}

// Decode writes a row from its scales and from the words in which it has a place.
func (l *Layout) Decode(dst []float32, words []uint32, place int, scales []float32) {
	run := l.run()
	for group, scale := range scales {
		for i := group * run; i < (group+1)*run; i++ {
			if l.Format == NF4 {
				dst[i] = ir.NF4Levels[words[i]>>(4*place)&15] * scale
			} else {
				dst[i] = float32(float32(int8(words[i]>>(8*place)))*ir.Int8Step) * scale
			}
		}
	}
}
