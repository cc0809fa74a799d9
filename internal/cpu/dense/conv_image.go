package dense

import (
	"math"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// convolution is a prepared Conv or ConvTransposed, which computes one image from the other. It first packs the weight into the
// workspace, in panels of the result's channels. A tile is then some pixels of a row by one panel.
type convolution struct {
	plan.Conv
	code     jit.Arena
	jobs     sync.Pool
	groups   int
	winograd *winogradImage // if not nil, it stands in for the passes
	from, to int            // a group's channels in the source, and in the result
	slice    int            // how many of the former are staged at a time
	weights  *packer
	// A panel has a row for each of the source's channels and each tap, so many bytes apart.
	channelBytes, tapBytes int
	passes                 []convPass
	height                 int // of the result
	width                  int
}

// convPass computes the results that meet the same taps: all of them, unless the convolution is transposed and has a stride.
type convPass struct {
	staging
	together    int    // patches that a task takes through each panel, which are several if images are small
	first, next *tiler // for the slices of the channels; nil if there are no taps
}

const (
	convDepth  = 576 // the most terms that a tile sums at a time, unless one channel has more
	convPixels = 256
	// depthwiseChannels are staged at a time. Fewer would read memory in short pieces.
	depthwiseChannels = 128
)

func newConvolution(k *plan.Conv, b *builder, changes *changer) *convolution {
	h, w, taps := k.Slides[0], k.Slides[1], k.Taps()
	c := &convolution{Conv: *k, height: h.Out, width: w.Out}
	c.groups, c.from, c.to = channelsOf(k)
	c.jobs.New = func() any {
		j := &convJob{convolution: c}
		j.pack, j.compute = j.packWeights, j.runTask
		if c.winograd != nil {
			j.pack, j.compute = j.changeFilters, j.runSquares
		}
		return j
	}
	rows, cols, together := []walk{forwardWalk(h)}, []walk{forwardWalk(w)}, c.from*taps
	if k.Op == ir.ConvTransposed { // the weight is then packed for one of the source's channels at a time
		rows, cols, together, c.height, c.width = backwardWalks(h), backwardWalks(w), taps, h.In, w.In
	}
	source, width := routine.Operand{DType: ir.Float32, Side: together * wordBytes, Step: wordBytes}, min(b.TileCols, alignUp(c.to, b.Lanes))
	c.tapBytes = alignUp(width, tallTileRows) * wordBytes
	c.channelBytes = taps * c.tapBytes
	if len(rows)*len(cols) > 1 && !isDepthwise(k) { // a pass meets only some taps, so each tap's rows lie together
		c.channelBytes, c.tapBytes = c.tapBytes, oddLines(c.from*c.tapBytes)
		pack := routine.Pack{Source: source, Width: width, Step: c.tapBytes, Panel: taps * c.tapBytes, Transposed: taps > 1}
		c.weights = b.packer(pack, exactly(c.to), exactly(taps))
	} else {
		c.weights = b.panels(source, false, width, exactly(c.to), c.from*taps, exactly(together))
	}
	c.slice = evenly(c.from, min(max(convDepth/ceilDiv(taps, len(rows)*len(cols))/16*16, 16), 256))
	switch {
	case isDepthwise(k):
		c.slice = min(alignUp(evenly(c.to, depthwiseChannels), width), alignUp(c.to, b.Lanes))
	case suitsWinograd(k):
		changes.code = &c.code
		c.winograd = newWinogradImage(c, b, changes, rows[0], cols[0])
		return c
	}
	for _, down := range rows {
		for _, across := range cols {
			c.passes = append(c.passes, c.newPass(b, down, across))
		}
	}
	return c
}

func (c *convolution) newPass(b *builder, rows, cols walk) convPass {
	p := convPass{staging: newStaging(rows, cols, convPixels, anyRows, c.slice*wordBytes, c.from*c.Groups*wordBytes)}
	p.together = evenly(c.Batch*p.patches(), max(convPixels/(rows.stride*cols.stride), convPixels/2)/(p.rows.band*p.cols.band))
	if isDepthwise(&c.Conv) { // its panels are small
		p.together = 1
	}
	tile := routine.Tile{Rows: evenly(p.cols.band, tileRows), Cols: c.weights.Width, B: c.weights.Packed(), Padded: true, Lanewise: isDepthwise(&c.Conv)}
	for _, down := range rows.taps {
		for _, across := range cols.taps {
			tile.Taps = append(tile.Taps, routine.Tap{
				A: down.offset*p.rowBytes + across.offset*p.pixelBytes, B: (down.number*c.Slides[1].Taps + across.number) * c.tapBytes,
			})
		}
	}
	if tile.Taps == nil {
		return p
	}
	side := cols.stride * p.pixelBytes
	tile.A, tile.B.Step = routine.Operand{DType: ir.Float32, Side: side, Step: wordBytes, Tile: tile.Rows * side}, c.channelBytes
	tile.Out = routine.Layout{DType: ir.Float32, Row: cols.step * c.to * c.groups * wordBytes}
	lengths := []int{p.cols.band, cols.count % p.cols.band}
	p.first = b.tiler(tile, lengths, []int{c.to})
	if c.from > c.slice {
		tile.Addend = tile.Out
		p.next = b.tiler(tile, lengths, []int{c.to})
	}
	return p
}

// Close implements Kernel.
func (c *convolution) Close() error { return c.code.Close() }

// convJob is one run. Jobs are reused, so that a run allocates nothing.
type convJob struct {
	*convolution
	team                           *pool.Team
	source, weight, result, packed uintptr
	pass                           *convPass
	batch                          int
	shares                         int // into which a group's panels are cut
	pack, compute                  func(worker, task int)
}

// Run implements Kernel.
func (c *convolution) Run(team *pool.Team, args []device.Ptr, workspace device.Ptr, live int) {
	j := c.jobs.Get().(*convJob)
	j.team, j.source, j.weight, j.result, j.packed = team, uintptr(args[0]), uintptr(args[1]), uintptr(args[2]), uintptr(workspace)
	j.batch = liveBatch(&c.Conv, live)
	compute := func(tasks, unit int) {
		j.shares = sharesOf(tasks, ceilDiv(c.to, unit), team.Size())
		team.For(tasks*j.shares, j.compute)
	}
	team.For(c.groups*c.packTasks(), j.pack)
	if w := c.winograd; w != nil {
		compute(ceilDiv(j.batch*w.source.patches(), w.together), w.outBlock)
	}
	for i := range c.passes {
		j.pass = &c.passes[i]
		compute(ceilDiv(j.batch*j.pass.patches(), j.pass.together)*c.groups, c.shareUnit())
	}
	j.team = nil
	c.jobs.Put(j)
}

// sharesOf says into how many shares each task's channels are cut, so that the threads end together. Each stages the source again.
func sharesOf(tasks, units, threads int) int {
	const stagingUnits = 0.25 // what that costs
	best, least := 1, math.Inf(1)
	for shares := 1; shares <= min(units, threads); shares++ {
		if time := float64(ceilDiv(tasks*shares, threads)) * (float64(ceilDiv(units, shares)) + stagingUnits); time < least {
			best, least = shares, time
		}
	}
	return best
}

// shareUnit is the fewest of the result's channels that a task takes.
func (c *convolution) shareUnit() int {
	if isDepthwise(&c.Conv) {
		return c.slice
	}
	return c.weights.Width
}

// packTasks is the number of tasks that pack a group's weight, each from as many of its rows as a panel is wide.
func (c *convolution) packTasks() int {
	if c.winograd != nil { // or each fills a panel
		return ceilDiv(c.to, c.weights.Width)
	}
	return ceilDiv(c.Outputs/c.groups, c.weights.Width)
}

func (j *convJob) packWeights(_, task int) {
	group, rows, rowBytes := task/j.packTasks(), j.Outputs/j.groups, j.Inputs/j.Groups*j.Taps()*wordBytes
	first := task % j.packTasks() * j.weights.Width
	count := min(j.weights.Width, rows-first)
	dst, src := j.panels(group), at(j.weight, (group*rows+first)*rowBytes)
	if j.Op == ir.Conv || isDepthwise(&j.Conv) {
		j.weights.pack(at(dst, first/j.weights.Width*j.weights.Panel), src, count, j.from*j.Taps())
		return
	}
	for row := range count {
		j.weights.pack(at(dst, (first+row)*j.channelBytes), at(src, row*rowBytes), j.to, j.Taps())
	}
}

func (j *convJob) panels(group int) uintptr { return at(j.packed, group*j.weights.bytes(j.to)) }

// rowsOf returns where a patch's first row of results starts for a group, and the distance to the next.
func (j *convJob) rowsOf(p patch, group int) (result uintptr, down int) {
	pass, pixel := j.pass, j.to*j.groups*wordBytes
	row, col := pass.rows.first+p.row*pass.rows.step, pass.cols.first+p.col*pass.cols.step
	return at(j.result, ((p.image*j.height+row)*j.width+col)*pixel+group*j.to*wordBytes), pass.rows.step * j.width * pixel
}

// convTask is some patches of a group, and a range of the result's channels.
type convTask struct {
	group, patch, patches, first, end int
	staged                            uintptr
}

func (j *convJob) runTask(worker, number int) {
	pass := j.pass
	t := convTask{group: number / j.shares % j.groups, patch: number / j.shares / j.groups * pass.together}
	t.patches = min(pass.together, j.batch*pass.patches()-t.patch)
	t.first, t.end = share(j.to, j.shareUnit(), number%j.shares, j.shares)
	if pass.first == nil {
		j.clearResults(&t)
		return
	}
	t.staged = j.team.Scratch(worker, t.patches*pass.bytes())
	stage := func(channel, channels int) {
		for i := range t.patches {
			pass.stage(at(t.staged, i*pass.bytes()), at(j.source, channel*wordBytes), pass.patchAt(t.patch+i), channels)
		}
	}
	if pass.first.Lanewise {
		for first, end := t.first, t.end; first < end; first += j.slice {
			t.first, t.end = first, min(first+j.slice, end)
			stage(first, t.end-first)
			j.multiply(&t, pass.first, 0, 1)
		}
		return
	}
	for channel, tiles := 0, pass.first; channel < j.from; channel, tiles = channel+j.slice, pass.next {
		depth := min(j.slice, j.from-channel)
		stage(t.group*j.from+channel, depth)
		j.multiply(&t, tiles, channel, depth)
	}
}

// multiply passes a task's staged patches over each of its panels, for some of the source's channels.
func (j *convJob) multiply(t *convTask, tiles *tiler, channel, depth int) {
	pass, width := j.pass, j.weights.Width
	for col := t.first; col < t.end; col += width {
		panel, staged := at(j.panels(t.group), col/width*j.weights.Panel+channel*j.channelBytes), t.staged
		if tiles.Lanewise {
			staged = at(staged, (col-t.first)*wordBytes)
		}
		for i := range t.patches {
			p := pass.patchAt(t.patch + i)
			result, down := j.rowsOf(p, t.group)
			for row := range p.rows {
				c := at(result, row*down+col*wordBytes)
				f := routine.Frame{A: at(staged, i*pass.bytes()+row*pass.rows.stride*pass.rowBytes), B: panel, C: c, Addend: c, Depth: depth}
				tiles.multiply(p.cols, min(width, t.end-col), &f)
			}
		}
	}
}

// clearResults serves a pass that meets no taps.
func (j *convJob) clearResults(t *convTask) {
	step := j.pass.cols.step * j.to * j.groups * wordBytes
	for n := range t.patches {
		p := j.pass.patchAt(t.patch + n)
		result, down := j.rowsOf(p, t.group)
		for i := range p.rows * p.cols {
			clear(view[float32](at(result, i/p.cols*down+i%p.cols*step), t.end)[t.first:])
		}
	}
}
