package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// winogradGrad has a filterGrad sum by the transpose of Winograd's method. It changes both images, sums their products over the
// squares for each plane, and changes those sums back to a filter's taps.
type winogradGrad struct {
	tiling
	output                      staging
	inputs, outputs, sums       stack
	scratch                     int
	ofInputs, ofOutputs, toTaps *change
	first, next                 *tiler
}

func newWinogradGrad(g *filterGrad, b *builder, changes *changer) *winogradGrad {
	w := &winogradGrad{tiling: newTiling(g.rows.count, g.cols.count)}
	w.output = w.staging(plainWalk(g.Slides[0].Out, g.Slides[0]), plainWalk(g.Slides[1].Out, g.Slides[1]), g.outBlock, g.Outputs)
	row, grid := g.outBlock*wordBytes, []int{w.down, w.across}
	w.inputs, w.outputs, w.sums = w.stack(g.inBlock), w.stack(g.outBlock), stack{row, oddLines(g.inBlock * row)}
	w.ofInputs = changes.compile(ofInputs, grid, g.inBlock, g.inSquares(), w.inStack(w.inputs))
	w.ofOutputs = changes.compile(toResults.transposed(), grid, g.outBlock, w.output.inSquares(), w.inStack(w.outputs))
	w.toTaps = changes.compile(ofFilter.transposed(), []int{g.inBlock}, g.outBlock,
		squares{[]int{row}, 4 * w.sums.plane, w.sums.plane}, squares{[]int{g.Taps() * row}, 3 * row, row})
	w.scratch = changes.scratch
	width := min(b.TileCols, g.outBlock)
	tile := routine.Tile{
		Rows: tileRows, Cols: width, Padded: true, Out: w.sums.layout(),
		A: routine.Operand{DType: ir.Float32, Side: wordBytes, Step: w.inputs.row, Tile: tileRows * wordBytes},
		B: routine.Operand{DType: ir.Float32, Side: wordBytes, Step: w.outputs.row, Tile: width * wordBytes},
	}
	rows, cols := []int{g.inBlock, g.inputs % g.inBlock}, []int{g.outBlock, g.outputs % g.outBlock}
	w.first = b.tiler(tile, rows, cols)
	tile.Addend = tile.Out
	w.next = b.tiler(tile, rows, cols)
	return w
}

// sumSquares is sumPatches by Winograd's method.
func (j *gradJob) sumSquares(worker int, b gradBlock) uintptr {
	w := j.winograd
	var s space
	s.take(w.scratch)
	stagedAt, sumsAt := s.take(max(j.bytes(), w.output.bytes())), s.take(w.sums.bytes())
	inputsAt, outputsAt := s.take(max(w.inputs.bytes(), j.inBlock*j.Taps()*w.sums.row)), s.take(w.outputs.bytes())
	scratch := j.team.Scratch(worker, int(s))
	staged, sums, inputs, outputs := at(scratch, stagedAt), at(scratch, sumsAt), at(scratch, inputsAt), at(scratch, outputsAt)
	if b.first == b.end {
		clear(view[byte](sums, w.sums.bytes()))
	}
	for first, t := b.first, w.first; first < b.end; first, t = first+w.together, w.next {
		patches := min(w.together, b.end-first)
		for i := range patches {
			j.stageWhole(staged, at(j.input, b.input*wordBytes), first+i, b.inputs)
			w.ofInputs.run(at(inputs, i*w.squares()*w.inputs.row), staged, scratch)
			w.output.stageWhole(staged, at(j.output, b.output*wordBytes), first+i, b.outputs)
			w.ofOutputs.run(at(outputs, i*w.squares()*w.outputs.row), staged, scratch)
		}
		for plane := range planes {
			c := at(sums, plane*w.sums.plane)
			f := routine.Frame{A: at(inputs, plane*w.inputs.plane), B: at(outputs, plane*w.outputs.plane), C: c, Addend: c, Depth: patches * w.squares()}
			t.multiply(b.inputs, b.outputs, &f)
		}
	}
	w.toTaps.run(inputs, sums, scratch)
	return inputs
}
