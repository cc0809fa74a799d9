package dense

import (
	"math/bits"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// gradShape cuts a ConvWeightGrad into tasks, on any processor and team alike. A task sums a block of the weight over a part of
// the patches. Only a weight of few blocks has several parts, whose sums are added at the end.
type gradShape struct {
	staging
	inputs, outputs       int // a group's channels
	inBlock, outBlock     int
	groups, blocks, parts int
	together              int // patches that tiles sum over at once, which are several if images are small
}

func newGradShape(k *plan.Conv) gradShape {
	const pixels, mostRows = 160, 16
	s := gradShape{together: 1}
	s.groups, s.inputs, s.outputs = channelsOf(k)
	s.inBlock = min(alignUp(evenly(s.inputs, min(max(convDepth/k.Taps(), tileRows), 192)), tileRows), s.inputs)
	s.outBlock = min(maxTileCols, alignUp(s.outputs, 16))
	pixelBytes := s.inBlock * wordBytes
	if isDepthwise(k) {
		pixelBytes = s.outBlock * wordBytes
	}
	if pixelBytes > lineBytes { // a tile reads a few channels of many pixels
		pixelBytes = oddLines(pixelBytes)
	}
	s.staging = newStaging(forwardWalk(k.Slides[0]), forwardWalk(k.Slides[1]), pixels, mostRows, pixelBytes, k.Inputs*wordBytes)
	if suitsWinograd(k) {
		s.inBlock = min(alignUp(evenly(s.inputs, 64), 16), s.inputs)
		rows, cols := s.rows.interleaved(k.Slides[0].Dilation), s.cols.interleaved(k.Slides[1].Dilation)
		s.staging = newTiling(rows.count, cols.count).staging(rows, cols, s.inBlock, k.Inputs)
	} else if s.patches() == 1 && !isDepthwise(k) {
		s.together = evenly(k.Batch, min(pixels/(s.rows.band*s.cols.band), 2*mostRows/s.rows.band))
	}
	s.divide(k)
	return s
}

// divide makes enough tasks, in a number that threads can share evenly: by parts that repay adding them up, or else by narrower blocks.
func (s *gradShape) divide(k *plan.Conv) {
	const enoughTasks, fewTasks, fewestPixels = 64, 8, 1024
	count := func() int { return s.groups * ceilDiv(s.inputs, s.inBlock) * ceilDiv(s.outputs, s.outBlock) }
	most := min(enoughTasks/count(), k.Batch*k.Slides[0].Out*k.Slides[1].Out/fewestPixels, k.Batch*s.patches()/s.together)
	s.parts = 1 << bits.Len(uint(most/2))
	if tasks := s.parts * count(); tasks < fewTasks && tasks%2 == 1 && s.outBlock%32 == 0 {
		s.outBlock /= 2
	}
	s.blocks = count()
}

// filterGrad is a prepared ConvWeightGrad. A tile is some input channels by a panel of output channels, for one tap. Its depth
// runs along a patch's columns, and takes a term from each of its rows. Where a row of the filter has more taps than
// a group has inputs, a tile is those taps of one input instead.
type filterGrad struct {
	plan.Conv
	gradShape
	code            jit.Arena
	jobs            sync.Pool
	panels          *packer
	winograd        *winogradGrad // if not nil, it stands in for the panels and the tiles
	tall, short     *tiler        // for patches of all rows, and for an image's last
	turn, turnFewer *packer       // transpose a block's sums into the weight, for all its outputs and for the last block's
}

// turnWidth is how many of the weight's columns are transposed at a time.
const turnWidth = 16

func newFilterGrad(k *plan.Conv, b *builder, changes *changer) *filterGrad {
	g := &filterGrad{Conv: *k, gradShape: newGradShape(k)}
	g.jobs.New = func() any {
		j := &gradJob{filterGrad: g}
		j.compute, j.add = j.runTask, j.addParts
		return j
	}
	turn := func(outputs int) *packer {
		return b.packer(routine.Pack{
			Source: routine.Operand{DType: ir.Float32, Side: g.outBlock * wordBytes, Step: wordBytes}, Transposed: true,
			Width: turnWidth, Step: g.inputs * k.Taps() * wordBytes, Panel: turnWidth * wordBytes,
		}, exactly(turnWidth), exactly(outputs))
	}
	g.turn = turn(g.outBlock)
	if rest := g.outputs % g.outBlock; rest > 0 {
		g.turnFewer = turn(rest)
	}
	if suitsWinograd(k) {
		changes.code = &g.code
		g.winograd = newWinogradGrad(g, b, changes)
		return g
	}
	g.panels = b.panels(routine.Operand{DType: ir.Float32, Side: wordBytes, Step: k.Outputs * wordBytes}, false,
		min(b.TileCols, g.outBlock, alignUp(g.outputs, b.Lanes)), exactly(g.outputs), g.together*g.rows.band*g.cols.band, extent{})
	g.tall = g.tiles(b, g.rows.band)
	if rest := g.rows.count % g.rows.band; rest > 0 {
		g.short = g.tiles(b, rest)
	}
	return g
}

// tiles are for patches of so many rows.
func (g *filterGrad) tiles(b *builder, rows int) *tiler {
	tile := routine.Tile{Rows: tileRows, Cols: g.panels.Width, B: g.panels.Packed(), Padded: true, Lanewise: isDepthwise(&g.Conv)}
	side, sums, heights := wordBytes, g.Taps()*g.outBlock*wordBytes, []int{g.inBlock, g.inputs % g.inBlock}
	if w := g.Slides[1]; g.goesByTaps() {
		side, sums, heights, tile.Rows = w.Dilation*g.pixelBytes, g.outBlock*wordBytes, []int{w.Taps}, evenly(w.Taps, tileRows)
	}
	tile.A = routine.Operand{DType: ir.Float32, Side: side, Step: g.cols.stride * g.pixelBytes, Tile: tile.Rows * side}
	tile.Out = routine.Layout{DType: ir.Float32, Row: sums}
	tile.Addend = tile.Out
	for i := range g.together * rows {
		tile.Taps = append(tile.Taps, routine.Tap{A: i/rows*g.bytes() + i%rows*g.rows.stride*g.rowBytes, B: i * g.cols.band * tile.B.Step})
	}
	return b.tiler(tile, heights, []int{g.outputs})
}

func (g *filterGrad) goesByTaps() bool {
	return isDepthwise(&g.Conv) || g.inputs < min(g.Slides[1].Taps, tileRows)
}

// Close implements Kernel.
func (g *filterGrad) Close() error { return g.code.Close() }

// gradJob is one run.
type gradJob struct {
	*filterGrad
	team                         *pool.Team
	input, output, weight, spare uintptr
	batch                        int
	compute, add                 func(worker, task int)
}

// addedBytes is how much of the weight one task sums the parts of.
const addedBytes = 16 << 10

// Run implements Kernel.
func (g *filterGrad) Run(team *pool.Team, args []device.Ptr, workspace device.Ptr, live int) {
	j := g.jobs.Get().(*gradJob)
	j.input, j.output, j.weight, j.spare = uintptr(args[0]), uintptr(args[1]), uintptr(args[2]), uintptr(workspace)
	j.team, j.batch = team, liveBatch(&g.Conv, live)
	team.For(g.parts*g.blocks, j.compute)
	if g.parts > 1 {
		team.For(ceilDiv(weightBytes(&g.Conv), addedBytes), j.add)
	}
	j.team = nil
	g.jobs.Put(j)
}

// sumsOf is where a part leaves its sums, laid out as the weight.
func (j *gradJob) sumsOf(part int) uintptr {
	if part == 0 {
		return j.weight
	}
	return at(j.spare, (part-1)*weightBytes(&j.Conv))
}

func (j *gradJob) addParts(_, task int) {
	start := task * addedBytes
	total := view[float32](at(j.weight, start), min(addedBytes, weightBytes(&j.Conv)-start)/wordBytes)
	for part := 1; part < j.parts; part++ {
		addTo(total, view[float32](at(j.sumsOf(part), start), len(total)))
	}
}

// gradBlock is some channels of each image, counted through all groups, and a range of patches.
type gradBlock struct{ input, inputs, output, outputs, first, end int }

func (j *gradJob) runTask(worker, task int) {
	across, down, taps := ceilDiv(j.outputs, j.outBlock), ceilDiv(j.inputs, j.inBlock), j.Taps()
	part, group := task/j.blocks, task%j.blocks/(across*down)
	input, output := task/across%down*j.inBlock, task%across*j.outBlock
	b := gradBlock{input: group*j.inputs + input, inputs: min(j.inBlock, j.inputs-input)}
	b.output, b.outputs = group*j.outputs+output, min(j.outBlock, j.outputs-output)
	b.first, b.end = share(j.batch*j.patches(), j.together, part, j.parts)
	sum := (*gradJob).sumPatches
	if j.winograd != nil {
		sum = (*gradJob).sumSquares
	}
	j.turnSums(at(j.sumsOf(part), (b.output*j.inputs+input)*taps*wordBytes), sum(j, worker, b), b.inputs*taps, b.outputs)
}

// sumPatches returns a block's sums in scratch memory: a row of outputs for each input and tap.
func (j *gradJob) sumPatches(worker int, b gradBlock) uintptr {
	var s space
	s.take(b.inputs * j.Taps() * j.outBlock * wordBytes)
	stagedAt, packedAt := s.take(j.together*j.bytes()), s.take(j.panels.bytes(b.outputs))
	sums := j.team.Scratch(worker, int(s))
	staged, packed, width := at(sums, stagedAt), at(sums, packedAt), j.panels.Width
	clear(view[float32](sums, b.inputs*j.Taps()*j.outBlock))
	input, inputs := b.input, b.inputs
	if j.tall.Lanewise {
		input, inputs = b.output, b.outputs
	}
	height, calls, callStep, sumsStep := b.inputs, len(j.cols.taps), j.Slides[1].Dilation*j.pixelBytes, 1
	if j.goesByTaps() {
		height, calls, callStep, sumsStep = calls, height, wordBytes, j.Taps()
	}
	for i := b.first; i < b.end; i += j.together {
		p, t := j.patchAt(i), j.tall
		if p.rows < j.rows.band {
			t = j.short
		}
		for n := range j.together {
			image, rows := at(staged, n*j.bytes()), at(packed, n*p.rows*j.cols.band*j.panels.Step)
			if i+n >= b.end { // tiles take all of them
				j.clearPatch(image, rows, b.outputs)
				continue
			}
			p := j.patchAt(i + n)
			j.stage(image, at(j.input, input*wordBytes), p, inputs)
			j.packOutputs(rows, p, &b)
		}
		for col := 0; col < b.outputs; col += width {
			lanes := staged
			if t.Lanewise {
				lanes = at(staged, col*wordBytes)
			}
			for _, down := range j.rows.taps {
				for call := range calls {
					a, c := at(lanes, down.offset*j.rowBytes+call*callStep), at(sums, ((down.number*len(j.cols.taps)+call*sumsStep)*j.outBlock+col)*wordBytes)
					f := routine.Frame{A: a, B: at(packed, col/width*j.panels.Panel), C: c, Addend: c, Depth: p.cols}
					t.multiply(height, min(width, b.outputs-col), &f)
				}
			}
		}
	}
	return sums
}

// packOutputs copies a patch of the output into panels.
func (j *gradJob) packOutputs(packed uintptr, p patch, b *gradBlock) {
	rows, pixels := p.rows, p.cols
	if pixels == j.cols.count {
		rows, pixels = 1, rows*pixels
	}
	for row := range rows {
		pixel := (p.image*j.rows.count+p.row+row)*j.cols.count + p.col
		j.panels.pack(at(packed, row*j.cols.band*j.panels.Step), at(j.output, (pixel*j.Outputs+b.output)*wordBytes), b.outputs, pixels)
	}
}

// clearPatch puts zeros in the place of a patch of both images.
func (j *gradJob) clearPatch(staged, packed uintptr, outputs int) {
	clear(view[byte](staged, j.bytes()))
	for panel := range ceilDiv(outputs, j.panels.Width) {
		clear(view[byte](at(packed, panel*j.panels.Panel), j.rows.band*j.cols.band*j.panels.Step))
	}
}

// turnSums writes a block's sums [column, output] into the weight, whose rows are the outputs.
func (j *gradJob) turnSums(weight, sums uintptr, columns, outputs int) {
	turn, whole := j.turn, columns/turnWidth*turnWidth
	if outputs < j.outBlock {
		turn = j.turnFewer
	}
	turn.pack(weight, sums, whole, outputs)
	block := view[float32](sums, columns*j.outBlock)
	for output := range outputs {
		row := view[float32](at(weight, output*turn.Step), columns)
		for column := whole; column < columns; column++ {
			row[column] = block[column*j.outBlock+output]
		}
	}
}
