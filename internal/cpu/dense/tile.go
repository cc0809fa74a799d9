package dense

import "github.com/sherd-ml/sherd/internal/cpu/dense/routine"

const (
	tileRows, maxTileCols = routine.TileRows, 64
	// The other shape that fills AVX-512's registers leaves fuller tiles along the edges of some products.
	tallTileRows, tallTileCols = 8, 48
	// maxDotRows is the most rows for which dot products beat transposing B.
	maxDotRows = 4
)

// dotCols is the width of a tile of dot products that fits sixteen registers.
func dotCols(rows int) int {
	if rows > 2 {
		return 3
	}
	return 4
}

// tiler covers a block with full tiles, and smaller ones along its last rows and columns.
type tiler struct {
	routine.Tile
	roundShift int                          // the logarithm of the depth of one round of a tile's loop
	routines   [amxTileSide + 1][]*callable // by rows, then by columns
	copying    *callable                    // for full tiles, if a product has them pack
}

// tiler prepares for blocks with any of these numbers of rows and columns, give or take full tiles.
func (b *builder) tiler(full routine.Tile, rows, cols []int) *tiler {
	t := &tiler{Tile: full, roundShift: full.RoundShift(b.Lanes)}
	for _, m := range tileSizes(rows, full.Rows) {
		if t.routines[m] == nil {
			t.routines[m] = make([]*callable, full.Cols+1)
		}
		for _, n := range tileSizes(cols, full.Cols) {
			if t.routines[m][n] == nil {
				s := full
				s.Rows, s.Cols = m, n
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

// multiply computes a block of rows by cols. The frame gives the addresses and the depth, and is spent.
func (t *tiler) multiply(rows, cols int, f *routine.Frame) {
	down, across := quotient(rows, t.Rows), quotient(cols, t.Cols)
	if down > 0 {
		f.Down = down
		t.band(t.routines[t.Rows], across, cols, f)
	}
	if done := down * t.Rows; done < rows {
		f.A, f.B, f.Down = at(f.A, down*t.A.Tile), at(f.B, down*t.BDown), 1
		f.C, f.Addend = at(f.C, done*t.Out.Row), at(f.Addend, done*t.Addend.Row)
		t.band(t.routines[rows-done], across, cols, f)
	}
}

// quotient divides in 32 bits, which is several times as fast on older processors.
func quotient(n, by int) int { return int(uint32(n) / uint32(by)) }

func (t *tiler) band(routines []*callable, across, cols int, f *routine.Frame) {
	if across > 0 {
		t.call(routines[t.Cols], across, f)
	}
	if done := across * t.Cols; done < cols {
		b, c, addend := f.B, f.C, f.Addend
		f.B, f.C, f.Addend = at(b, across*t.B.Tile), at(c, t.Out.Offset(0, done)), at(addend, t.Addend.Offset(0, done))
		t.call(routines[cols-done], 1, f)
		f.B, f.C, f.Addend = b, c, addend
	}
}

func (t *tiler) call(r *callable, across int, f *routine.Frame) {
	f.Across = across
	if t.Fetches && !t.Crossed {
		pace(f, f.Down*across*(f.Depth>>t.roundShift), t.LinesPerRound())
	}
	r.call(f)
	f.Fetch.Lines = 0
}
