package dense

import (
	"errors"
	"fmt"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A convolution stores no patches. A task copies a part of an image into scratch memory with its padding, and tiles read each
// tap of a filter from there at a fixed offset.

// Convolves reports whether a convolution is best run by NewConv. The others are better as their decompositions: a pointwise one
// is a plain product, and a vast filter would outgrow the caches.
func Convolves(k *plan.Conv) bool {
	const mostTaps, mostSpan, mostStrides = 128, 1024, 16
	h, w := k.Slides[0], k.Slides[1]
	span := func(a ir.Slide) int { return (a.Taps-1)*a.Dilation + 1 }
	return !k.IsPointwise() && k.Taps() <= mostTaps && (span(h)*span(w) <= mostSpan || suitsWinograd(k)) && h.Stride*w.Stride <= mostStrides
}

// NewConv prepares one of a convolution's ops.
func NewConv(k *plan.Conv, target *routine.Target, loops *vec.Target) (Kernel, error) {
	if k.In != ir.Float32 || k.Out != ir.Float32 || !k.Op.IsConvolution() || !Convolves(k) {
		return nil, fmt.Errorf("%s: no kernel takes %v to %v with %s", k.Op, k.In, k.Out, k.Stencil)
	}
	b := newBuilder(hostMachine(target), max(k.Inputs, k.Outputs)*max(k.Taps(), k.Slides[1].Stride)*wordBytes)
	name, changes := fmt.Sprintf("%s_%dx%dx%d", k.Op, k.Inputs, k.Outputs, k.Taps()), &changer{loops: loops}
	if k.Op == ir.ConvWeightGrad {
		g := newFilterGrad(k, b, changes)
		return g, errors.Join(changes.err, b.load(&g.code, name))
	}
	c := newConvolution(k, b, changes)
	return c, errors.Join(changes.err, b.load(&c.code, name))
}

func convWorkspace(k *plan.Conv) int {
	if k.Op == ir.ConvWeightGrad {
		return (newGradShape(k).parts - 1) * weightBytes(k)
	}
	groups, from, to := channelsOf(k)
	width := alignUp(to, maxTileCols) // at most, of the panels of any processor
	if to < maxTileCols {
		width = alignUp(to, 16)
	}
	gaps := ceilDiv(to, tallTileRows) * 2 * lineBytes
	if suitsWinograd(k) {
		return planes * (width*from*wordBytes + gaps)
	}
	return groups * k.Taps() * (width*from*wordBytes + gaps)
}

func weightBytes(k *plan.Conv) int { return k.Outputs * k.Inputs / k.Groups * k.Taps() * wordBytes }

// isDepthwise reports whether each channel has a filter of its own, and no other.
func isDepthwise(k *plan.Conv) bool {
	return k.Groups > 1 && k.Inputs == k.Groups && k.Outputs == k.Groups
}

// channelsOf counts the groups, and a group's channels in the image that an op reads first and in the other. A depthwise
// convolution is one group that reads one channel, which its lanewise tiles take to be each result's own.
func channelsOf(k *plan.Conv) (groups, from, to int) {
	switch {
	case isDepthwise(k):
		return 1, 1, k.Groups
	case k.Op == ir.ConvTransposed:
		return k.Groups, k.Outputs / k.Groups, k.Inputs / k.Groups
	}
	return k.Groups, k.Inputs / k.Groups, k.Outputs / k.Groups
}

func liveBatch(k *plan.Conv, live int) int {
	if k.Varies == plan.Batch {
		return live
	}
	return k.Batch
}

// walk is a pass along one axis of an image. Its result i lies at first + i*step, and each of its taps reads the staged
// position i*stride + offset. Staged position j is the source's origin + j*pitch, or zero outside 0..length-1.
type walk struct {
	count, first, step    int
	stride, span          int
	origin, pitch, length int
	taps                  []walkTap
	band                  int // the most results that are staged at a time
	// lattices, if not zero, is how many times the walk is taken, each from the source's next position.
	lattices int
}

type walkTap struct{ number, offset int }

func forwardWalk(a ir.Slide) walk {
	w := walk{count: a.Out, step: 1, stride: a.Stride, span: (a.Taps-1)*a.Dilation + 1, origin: -a.Before, pitch: 1, length: a.In}
	for t := range a.Taps {
		w.taps = append(w.taps, walkTap{t, t * a.Dilation})
	}
	if a.Taps == 1 { // what lies between is not worth staging
		w.stride, w.pitch = 1, a.Stride
	}
	return w
}

// backwardWalks has a walk for each remainder of an input's position by the stride. Each meets only some taps, or none.
func backwardWalks(a ir.Slide) (walks []walk) {
	for first := range min(a.Stride, a.In) {
		w := walk{count: ceilDiv(a.In-first, a.Stride), first: first, step: a.Stride, stride: 1, pitch: 1, length: a.Out}
		for t := a.Taps - 1; t >= 0; t-- {
			if reach := first + a.Before - t*a.Dilation; reach%a.Stride == 0 {
				if w.taps == nil {
					w.origin = reach / a.Stride
				}
				w.taps, w.span = append(w.taps, walkTap{t, reach/a.Stride - w.origin}), reach/a.Stride-w.origin+1
			}
		}
		walks = append(walks, w)
	}
	return walks
}

// interleaved cuts a walk with a stride of 1 into those over every nth position, on which a dilation of n leaves no gaps.
func (w walk) interleaved(n int) walk {
	w.count, w.span, w.pitch, w.lattices = ceilDiv(w.count, n), (w.span-1)/n+1, n, n
	return w
}

func (w *walk) bands() int             { return ceilDiv(w.count, w.band) * max(w.lattices, 1) }
func (w *walk) staged(results int) int { return (results-1)*w.stride + w.span }

// bandAt returns a band's lattice, its first result, and how many it has.
func (w *walk) bandAt(i int) (lattice, from, n int) {
	if w.lattices > 1 {
		i, lattice = i/w.lattices, i%w.lattices
	}
	return lattice, i * w.band, min(w.band, w.count-i*w.band)
}

// evenly is the size of the fewest nearly equal pieces of n that are no larger than most.
func evenly(n, most int) int { return ceilDiv(n, ceilDiv(n, max(most, 1))) }

// staging is two walks over an image, and the layout of its parts in scratch memory.
type staging struct {
	rows, cols           walk
	pixelBytes, rowBytes int
	sourcePixel          int // the bytes between the source's pixels
}

// newStaging cuts the results into patches of about so many pixels, and no more rows than given.
func newStaging(rows, cols walk, pixels, mostRows, pixelBytes, sourcePixel int) staging {
	const mostCols = 16 * tileRows
	pixels = max(pixels/(rows.stride*cols.stride), 64)
	cols.band = min(alignUp(evenly(cols.count, min(pixels, mostCols)), tileRows), cols.count)
	rows.band = evenly(rows.count, min(pixels/cols.band, mostRows))
	return staging{rows, cols, pixelBytes, oddLines(cols.staged(cols.band) * pixelBytes), sourcePixel}
}

func (s *staging) bytes() int   { return s.rows.staged(s.rows.band) * s.rowBytes }
func (s *staging) patches() int { return s.rows.bands() * s.cols.bands() }

// patch is a rectangle of the results of one image.
type patch struct{ image, rowLattice, row, rows, colLattice, col, cols int }

// patchAt numbers the patches of all images.
func (s *staging) patchAt(i int) (p patch) {
	p.image = i / s.patches()
	p.rowLattice, p.row, p.rows = s.rows.bandAt(i % s.patches() / s.cols.bands())
	p.colLattice, p.col, p.cols = s.cols.bandAt(i % s.cols.bands())
	return p
}

// stage copies what a patch reads of some channels, which start at source in the first pixel of the first image.
func (s *staging) stage(dst, source uintptr, p patch, channels int) {
	rows, cols, bytes := &s.rows, &s.cols, channels*wordBytes
	top, left, width := rows.origin+p.rowLattice+p.row*rows.stride*rows.pitch, cols.origin+p.colLattice+p.col*cols.stride*cols.pitch, cols.staged(p.cols)
	from := min(ceilDiv(max(-left, 0), cols.pitch), width)
	to := max(min(ceilDiv(max(cols.length-left, 0), cols.pitch), width), from)
	for i := range rows.staged(p.rows) {
		row, line := top+i*rows.pitch, view[byte](at(dst, i*s.rowBytes), width*s.pixelBytes)
		if row < 0 || row >= rows.length || from == to {
			clear(line)
			continue
		}
		clear(line[:from*s.pixelBytes])
		clear(line[to*s.pixelBytes:])
		next, step := at(source, ((p.image*rows.length+row)*cols.length+left+from*cols.pitch)*s.sourcePixel), cols.pitch*s.sourcePixel
		if step == bytes && s.pixelBytes == bytes {
			copy(line[from*bytes:], view[byte](next, (to-from)*bytes))
			continue
		}
		for j := from; j < to; j, next = j+1, at(next, step) {
			copy(line[j*s.pixelBytes:], view[byte](next, bytes))
		}
	}
}
