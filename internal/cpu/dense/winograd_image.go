package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// winogradImage has a convolution compute its image by Winograd's method. The workspace holds the changed filters, as a matrix for each
// panel and plane. A task takes a block of squares through all the result's channels, a few at a time.
type winogradImage struct {
	tiling
	source, result     staging
	inputs, products   stack
	filters            stack // of one panel, with a row for each of the source's channels
	outBlock, scratch  int
	ofFilter, ofInputs *change
	toResults          *change
	tiles              *tiler
}

// filterStack is the layout of a panel's changed filters.
func filterStack(channels, width int) stack {
	return stack{width * wordBytes, oddLines(channels * width * wordBytes)}
}

func newWinogradImage(c *convolution, b *builder, changes *changer, rows, cols walk) *winogradImage {
	width, step := c.weights.Width, c.weights.Step
	down, across := c.Slides[0], c.Slides[1]
	rows, cols = rows.interleaved(down.Dilation), cols.interleaved(across.Dilation)
	w := &winogradImage{tiling: newTiling(rows.count, cols.count), outBlock: min(max(32, width), alignUp(c.to, width)), filters: filterStack(c.from, width)}
	w.source, w.result = w.staging(rows, cols, c.from, c.from), w.staging(plainWalk(c.height, down), plainWalk(c.width, across), w.outBlock, c.to)
	w.inputs, w.products = w.stack(c.from), w.stack(w.outBlock)
	taps, grid := squares{[]int{c.Taps() * step}, 3 * step, step}, []int{w.down, w.across}
	if c.Op == ir.ConvTransposed { // which meets the taps in reverse
		taps.down, taps.row = -taps.down, -taps.row
	}
	w.ofFilter = changes.compile(ofFilter, []int{c.from}, width, taps, squares{[]int{w.filters.row}, 4 * w.filters.plane, w.filters.plane})
	w.ofInputs = changes.compile(ofInputs, grid, c.from, w.source.inSquares(), w.inStack(w.inputs))
	w.toResults = changes.compile(toResults, grid, w.outBlock, w.inStack(w.products), w.result.inSquares())
	w.scratch = alignUp(changes.scratch, lineBytes)
	var heights []int
	for patches := range w.together {
		heights = append(heights, (patches+1)*w.squares())
	}
	w.tiles = b.tiler(routine.Tile{
		Rows: tileRows, Cols: width, Padded: true, Out: w.products.layout(),
		A: routine.Operand{DType: ir.Float32, Side: w.inputs.row, Step: wordBytes, Tile: tileRows * w.inputs.row},
		B: routine.Operand{DType: ir.Float32, Side: wordBytes, Step: w.filters.row, Tile: w.filters.bytes()},
	}, heights, []int{width})
	return w
}

// changeFilters fills one panel of the workspace.
func (j *convJob) changeFilters(worker, panel int) {
	w, taps, first := j.winograd, j.Taps(), panel*j.weights.Width
	scratch, count := j.team.Scratch(worker, w.scratch+j.weights.Panel), min(j.weights.Width, j.to-first)
	packed := at(scratch, w.scratch)
	if j.Op == ir.Conv {
		j.weights.pack(packed, at(j.weight, first*j.from*taps*wordBytes), count, j.from*taps)
	} else {
		for row := range j.from {
			j.weights.pack(at(packed, row*taps*j.weights.Step), at(j.weight, (row*j.to+first)*taps*wordBytes), count, taps)
		}
		packed = at(packed, (taps-1)*j.weights.Step)
	}
	w.ofFilter.run(at(j.packed, panel*w.filters.bytes()), packed, scratch)
}

func (j *convJob) runSquares(worker, task int) {
	w, width := j.winograd, j.weights.Width
	s := space(w.scratch)
	stagedAt, inputsAt, productsAt := s.take(max(w.source.bytes(), w.result.bytes())), s.take(w.inputs.bytes()), s.take(w.products.bytes())
	scratch := j.team.Scratch(worker, int(s))
	staged, inputs, products := at(scratch, stagedAt), at(scratch, inputsAt), at(scratch, productsAt)
	firstPatch := task / j.shares * w.together
	patches := min(w.together, j.batch*w.source.patches()-firstPatch)
	for i := range patches {
		w.source.stageWhole(staged, j.source, firstPatch+i, j.from)
		w.ofInputs.run(at(inputs, i*w.squares()*w.inputs.row), staged, scratch)
	}
	first, end := share(j.to, w.outBlock, task%j.shares, j.shares)
	for channel := first; channel < end; channel += w.outBlock {
		channels := min(w.outBlock, end-channel)
		for plane := range planes {
			filters := at(j.packed, channel/width*w.filters.bytes()+plane*w.filters.plane)
			f := routine.Frame{A: at(inputs, plane*w.inputs.plane), B: filters, C: at(products, plane*w.products.plane), Depth: j.from}
			w.tiles.multiply(patches*w.squares(), alignUp(channels, width), &f)
		}
		for i := range patches {
			w.toResults.run(staged, at(products, i*w.squares()*w.products.row), scratch)
			w.result.unstage(at(j.result, channel*wordBytes), staged, w.result.patchAt(firstPatch+i), channels)
		}
	}
}

// unstage copies some channels of a patch back into an image, over which the walks are plain.
func (s *staging) unstage(image, staged uintptr, p patch, channels int) {
	top, left := p.rowLattice+p.row*s.rows.pitch, p.colLattice+p.col*s.cols.pitch
	bytes, step := channels*wordBytes, s.cols.pitch*s.sourcePixel
	pixels := min(p.cols, ceilDiv(s.cols.length-left, s.cols.pitch)) // a later lattice may be shorter
	if bytes == s.pixelBytes && bytes == step {
		bytes, pixels = bytes*pixels, 1
	}
	for row := range min(p.rows, ceilDiv(s.rows.length-top, s.rows.pitch)) {
		to := at(image, ((p.image*s.rows.length+top+row*s.rows.pitch)*s.cols.length+left)*s.sourcePixel)
		for i := range pixels {
			copy(view[byte](at(to, i*step), bytes), view[byte](at(staged, row*s.rowBytes+i*s.pixelBytes), bytes))
		}
	}
}
