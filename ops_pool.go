package sherd

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// PoolOptions adjust a pooling. Each list has a number for each axis of the image, or one for all, or none for the default.
type PoolOptions struct {
	Size     []int // of a window; it has no default
	Stride   []int // the size, by default
	Padding  []int // on each side, up to half the size
	Dilation []int // 1 by default; only MaxPool takes another
	// Ceil keeps a last window that overhangs the end.
	Ceil bool
	// SkipPadding has AvgPool divide by the number of real elements in a window.
	SkipPadding bool
}

// MaxPool is the greatest element of each window of t [batch, channel, ...]. The first of equal ones gets the gradient.
func (t *Tensor) MaxPool(opts PoolOptions) *Tensor {
	m := t.asImages("max pool")
	return m.greatest(m.windows(&opts))
}

// AvgPool is the mean of each window of t [batch, channel, ...].
func (t *Tensor) AvgPool(opts PoolOptions) *Tensor {
	m := t.asImages("avg pool")
	if slices.Max(m.setting("dilation", opts.Dilation, 1, 1)) > 1 {
		m.fail("it takes no dilation")
	}
	return m.resample(m.windows(&opts))
}

// AdaptiveMaxPool is MaxPool with the windows that give each axis of the image a size. One size stands for all.
func (t *Tensor) AdaptiveMaxPool(sizes ...int) *Tensor {
	m := t.asImages("adaptive max pool")
	return m.greatest(m.resized(sizes, adaptiveWindows{}))
}

// AdaptiveAvgPool is AvgPool with the windows that give each axis of the image a size. One size stands for all.
func (t *Tensor) AdaptiveAvgPool(sizes ...int) *Tensor {
	m := t.asImages("adaptive avg pool")
	return m.resample(m.resized(sizes, adaptiveWindows{}))
}

func (m imageOp) windows(opts *PoolOptions) (axes []*mixture) {
	if len(opts.Size) == 0 {
		m.fail("the options need a Size")
	}
	size, padding := m.setting("size", opts.Size, 0, 1), m.setting("padding", opts.Padding, 0, 0)
	stride, dilation := size, m.setting("dilation", opts.Dilation, 1, 1)
	if len(opts.Stride) > 0 {
		stride = m.setting("stride", opts.Stride, 0, 1)
	}
	for axis := range m.axes {
		length, pad, step := m.image.Dim(2+axis), padding[axis], stride[axis]
		room := length + 2*pad - (size[axis]-1)*dilation[axis] - 1
		if opts.Ceil {
			room += step - 1
		}
		if room < 0 || pad > size[axis]/2 {
			m.fail("a window of %v with padding %v does not suit axis %d; the padding is at most half the size", size, padding, 2+axis)
		}
		type window struct {
			length, size, step, pad, dilation, room int
			skipsPadding                            bool
		}
		axes = append(axes, mixtureFor(window{length, size[axis], step, pad, dilation[axis], room, opts.SkipPadding}, length, func() (windows [][]term) {
			for start := -pad; start+pad <= room && start < length; start += step {
				var terms []term
				for tap := max(-start+dilation[axis]-1, 0) / dilation[axis]; tap < size[axis] && start+tap*dilation[axis] < length; tap++ {
					terms = append(terms, term{place: start + tap*dilation[axis]})
				}
				count := min(size[axis], length+pad-start)
				if opts.SkipPadding {
					count = len(terms)
				}
				if terms == nil {
					m.fail("along axis %d, a window holds only padding", 2+axis)
				}
				for i := range terms {
					terms[i].weight = 1 / float64(count)
				}
				windows = append(windows, terms)
			}
			return windows
		}))
	}
	return axes
}

// resizing gives the terms of each result along an axis, when that goes from one length to another.
type resizing interface {
	terms(i, from, to int) []term
}

func (m imageOp) resized(sizes []int, by resizing) (axes []*mixture) {
	if len(sizes) == 0 {
		m.fail("it needs a size")
	}
	for axis, size := range m.setting("size", sizes, 0, 1) {
		length := m.image.Dim(2 + axis)
		axes = append(axes, mixtureFor([3]any{by, length, size}, length, func() [][]term {
			results := make([][]term, size)
			for i := range results {
				results[i] = by.terms(i, length, size)
			}
			return results
		}))
	}
	return axes
}

type adaptiveWindows struct{}

func (adaptiveWindows) terms(i, from, to int) (terms []term) {
	start, end := i*from/to, ((i+1)*from+to-1)/to
	for place := start; place < end; place++ {
		terms = append(terms, term{place, 1 / float64(end-start)})
	}
	return terms
}

// unrolledTerms is the most terms that get ops of their own, which fuse into one pass. More are reduced along an axis.
const unrolledTerms = 12

// greatest finds the pixel that wins each window, and then picks it.
func (m imageOp) greatest(axes []*mixture) *Tensor {
	x := tensor(m.TurnImage(m.image.value(), ir.ChannelsLast))
	shape, pixels := x.Shape(), x.Reshape(x.Dim(0), -1, x.Dim(-1))
	if pixels.Dim(1) > math.MaxInt32 {
		m.fail("an image must have fewer than 2^31 pixels")
	}
	for axis, windows := range axes {
		shape[1+axis] = windows.results
	}
	places, _ := overPixels(x, axes)
	var best *Tensor
	if holders := m.fewHolders(axes, pixels); holders != nil && places.Dim(0) <= unrolledTerms {
		best = Function{
			Forward: func(in []*Tensor) (out, saved []*Tensor) {
				best, winner := m.winners(in[0], places)
				return []*Tensor{best}, append([]*Tensor{winner}, holders...)
			},
			Backward: func(saved, grads []*Tensor) []*Tensor {
				return []*Tensor{collect(grads[0], saved[0], saved[1], saved[2])}
			},
		}.Apply(pixels)[0]
	} else {
		var winner *Tensor
		best, winner = m.winners(pixels.Detach(), places)
		if best == nil || pixels.NeedsGrad() && m.Taping() {
			best = pixels.Gather(1, winner)
		}
	}
	return tensor(m.TurnImage(best.Reshape(shape...).value(), ir.ChannelsFirst))
}

// overPixels joins the tables of the axes into those of whole images, [term, result]. A term that is absent has a weight of zero.
func overPixels(image *Tensor, axes []*mixture) (places, weights *Tensor) {
	m := contextOf("pool", image)
	outer := func(a, b *Tensor, op func(_, _ *Tensor) *Tensor) *Tensor {
		return op(a.Reshape(a.Dim(0), 1, -1, 1), b.Reshape(1, b.Dim(0), 1, -1)).Reshape(a.Dim(0)*b.Dim(0), -1)
	}
	pixels := 1
	for _, along := range axes {
		at, by := along.tables(image.Session())
		if places != nil {
			at, by = outer(places.MulScalar(float64(along.length)), at, (*Tensor).Add), outer(weights, by, (*Tensor).Mul)
		}
		places, weights, pixels = at, by, pixels*along.length
	}
	// The barriers keep these small tables from being computed again for each channel.
	return tensor(tensor(m.Do(ir.Barrier, places.value())).value().Bounded(pixels)), tensor(m.Do(ir.Barrier, weights.value()))
}

// fewHolders returns the windows that hold each pixel and which of them are present, if there is a gradient and those are few.
func (m imageOp) fewHolders(axes []*mixture, pixels *Tensor) []*Tensor {
	const most = 4
	if !pixels.NeedsGrad() || !m.Taping() {
		return nil
	}
	holders, count := make([]*mixture, len(axes)), 1
	for axis, windows := range axes {
		holders[axis] = windows.transposed()
		count *= holders[axis].most
		if count > most {
			return nil
		}
	}
	windows, weights := overPixels(pixels, holders)
	return []*Tensor{windows, weights.Greater(Zeros(pixels.Session(), Float32))}
}

// collect gives each pixel the gradients of the windows that it has won. Unlike a scatter, that fuses.
func collect(grad, winner, windows, isPresent *Tensor) (sum *Tensor) {
	own, zero := Arange(grad.Session(), windows.Dim(1)).Unsqueeze(1), Zeros(grad.Session(), Float32)
	for i := range windows.Dim(0) {
		hasWon := winner.Take(1, windows.At(0, i)).Equal(own)
		if i > 0 {
			hasWon = hasWon.And(isPresent.At(0, i).Unsqueeze(1))
		}
		term := Where(hasWon, grad.Take(1, windows.At(0, i)).Cast(Float32), zero)
		if sum != nil {
			term = sum.Add(term)
		}
		sum = term
	}
	return sum.Cast(grad.DType())
}

// winners returns the place of the first greatest of each window's pixels, and its value if that comes at no cost.
func (m imageOp) winners(pixels, places *Tensor) (best, winner *Tensor) {
	windows := places.Dim(1)
	if places.Dim(0) > unrolledTerms {
		tap := pixels.Take(1, places).ArgMax(1)
		return nil, places.Reshape(-1).Take(0, tap.MulScalar(float64(windows)).Add(Arange(pixels.Session(), windows).Unsqueeze(1)))
	}
	for tap := range places.Dim(0) {
		place := places.At(0, tap)
		value := pixels.Take(1, place)
		place = tensor(m.Spread(place.Unsqueeze(1).value(), value.value()))
		if tap > 0 {
			wins := value.Greater(best).Or(value.IsNaN())
			place, value = Where(wins, place, winner), Where(wins, value, best)
		}
		winner, best = place, value
	}
	return best, winner
}
