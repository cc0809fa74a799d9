package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/x86"
	"github.com/sherd-ml/sherd/internal/ir"
)

const (
	tileRows    = 6
	maxTileCols = 64
	// maxDotRows is the most rows for which dot products beat transposing B.
	maxDotRows = 4
)

// layout is the type and the row stride, in bytes, of a matrix with dense rows.
type layout struct {
	dtype ir.DType
	row   int
}

func (l layout) offset(row, col int) int { return row*l.row + col*l.dtype.Size() }

// operand says how a tile reads A or B. Strides are in bytes.
type operand struct {
	dtype ir.DType
	side  int // between rows of A, or columns of B
	step  int // between words of depth
	tile  int // between tiles: down for A, across for B
}

// tileSpec is a routine that computes c = a b + addend on a grid of down by across tiles, each held in registers.
// An element's terms are summed in an order that depends only on the depth.
type tileSpec struct {
	rows, cols int
	a, b       operand
	// paired operands are bfloat16, with two elements of depth in each word. Otherwise A is float32.
	paired   bool
	dotPairs func(v x86.Vector, sum, x, y x86.Vec) // the machine's
	// dotDepth, if set, is the depth of operands that are both dense in depth, of either type. Vectors then run along
	// the depth; otherwise they run along the columns, in which B is dense.
	dotDepth int
	padded   bool // B may be read up to a whole vector past its columns
	bDown    int  // how far B moves with each row of tiles
	addend   layout
	out      layout
}

// tiler covers a block with full tiles, and smaller ones along its last rows and columns.
type tiler struct {
	tileSpec
	routines [tileRows + 1][]*routine // by rows, then by columns
}

// tiler prepares for blocks with any of these numbers of rows and columns, give or take full tiles.
func (b *builder) tiler(full tileSpec, rows, cols []int) *tiler {
	full.dotPairs = b.dotPairs
	t := &tiler{tileSpec: full}
	for _, m := range tileSizes(rows, full.rows) {
		if t.routines[m] == nil {
			t.routines[m] = make([]*routine, full.cols+1)
		}
		for _, n := range tileSizes(cols, full.cols) {
			if t.routines[m][n] == nil {
				s := full
				s.rows, s.cols = m, n
				t.routines[m][n] = b.add(&s)
			}
		}
	}
	return t
}

func tileSizes(sizes []int, full int) (tiles []int) {
	for _, n := range sizes {
		if n >= full {
			tiles = append(tiles, full)
		}
		if n%full != 0 {
			tiles = append(tiles, n%full)
		}
	}
	return tiles
}

// multiply computes a block of rows by cols. The frame gives the addresses and the depth.
func (t *tiler) multiply(rows, cols int, f frame) {
	down := rows / t.rows
	if down > 0 {
		f.down = down
		t.band(t.routines[t.rows], cols, f)
	}
	if done := down * t.rows; done < rows {
		f.a, f.b, f.down = at(f.a, down*t.a.tile), at(f.b, down*t.bDown), 1
		f.c, f.addend = at(f.c, t.out.offset(done, 0)), at(f.addend, t.addend.offset(done, 0))
		t.band(t.routines[rows-done], cols, f)
	}
}

func (t *tiler) band(routines []*routine, cols int, f frame) {
	across := cols / t.cols
	if across > 0 {
		f.across = across
		routines[t.cols].call(f)
	}
	if done := across * t.cols; done < cols {
		f.b, f.across = at(f.b, across*t.b.tile), 1
		f.c, f.addend = at(f.c, t.out.offset(0, done)), at(f.addend, t.addend.offset(0, done))
		routines[cols-done].call(f)
	}
}

func (s *tileSpec) run(f frame) {
	depth := f.depth
	if s.dotDepth != 0 {
		depth = s.dotDepth
	}
	var sums [tileRows][maxTileCols]float32
	for down := range f.down {
		for across := range f.across {
			s.sum(&sums, at(f.a, down*s.a.tile), at(f.b, down*s.bDown+across*s.b.tile), depth)
			for i := range s.rows {
				for j, sum := range sums[i][:s.cols] {
					row, col := down*s.rows+i, across*s.cols+j
					if s.addend.dtype != ir.Invalid {
						sum += read(at(f.addend, s.addend.offset(row, col)), s.addend.dtype)
					}
					write(at(f.c, s.out.offset(row, col)), s.out.dtype, sum)
				}
			}
		}
	}
}

// sum computes one tile: in blocks of two by four where it can, and by single elements elsewhere.
func (s *tileSpec) sum(sums *[tileRows][maxTileCols]float32, a, b uintptr, depth int) {
	rows, cols := 0, 0
	if s.a.dtype == ir.Float32 && s.b.dtype == ir.Float32 && s.b.side == wordBytes {
		rows, cols = s.rows&^1, s.cols&^3
	}
	for i := 0; i < rows; i += 2 {
		for j := 0; j < cols; j += 4 {
			s.sumBlock(sums[i][j:], sums[i+1][j:], at(a, i*s.a.side), at(b, j*wordBytes), depth)
		}
	}
	for i := range s.rows {
		for j := range s.cols {
			if i < rows && j < cols {
				continue
			}
			x, y, sum := at(a, i*s.a.side), at(b, j*s.b.side), float32(0)
			for range depth {
				sum += read(x, s.a.dtype) * read(y, s.b.dtype)
				x, y = at(x, s.a.step), at(y, s.b.step)
			}
			sums[i][j] = sum
		}
	}
}

func (s *tileSpec) sumBlock(upper, lower []float32, a, b uintptr, depth int) {
	var u0, u1, u2, u3, l0, l1, l2, l3 float32
	side, aStep, bStep := s.a.side, s.a.step, s.b.step
	for range depth {
		u, l := read(a, ir.Float32), read(at(a, side), ir.Float32)
		y := view[float32](b, 4)
		u0, l0 = u0+u*y[0], l0+l*y[0]
		u1, l1 = u1+u*y[1], l1+l*y[1]
		u2, l2 = u2+u*y[2], l2+l*y[2]
		u3, l3 = u3+u*y[3], l3+l*y[3]
		a, b = at(a, aStep), at(b, bStep)
	}
	upper[0], upper[1], upper[2], upper[3] = u0, u1, u2, u3
	lower[0], lower[1], lower[2], lower[3] = l0, l1, l2, l3
}
