package sherd

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Interpolation is how Interpolate finds values between the elements.
type Interpolation uint8

// The interpolations. The first two are PyTorch's "nearest" and "nearest-exact". Linear is also its "bilinear" and "trilinear".
// Those that are Aligned have align_corners set: they keep the first and last elements in their places. Those that are
// Antialiased have antialias set: as Pillow does, they average all that a result covers, so fine patterns do not show as coarse ones.
const (
	Nearest Interpolation = iota
	NearestExact
	Linear
	LinearAligned
	Cubic
	CubicAligned
	LinearAntialiased
	CubicAntialiased
)

// Interpolate gives each axis of the image t [batch, channel, ...] a size. One size stands for all.
func (t *Tensor) Interpolate(by Interpolation, sizes ...int) *Tensor {
	m := t.asImages("interpolate")
	if by > CubicAntialiased {
		m.fail("there is no interpolation %d", by)
	}
	return m.resample(m.resized(sizes, by))
}

// terms finds places in float32, as PyTorch does: another rounding would at times pick another nearest element.
func (by Interpolation) terms(i, from, to int) (terms []term) {
	scale := float32(from) / float32(to)
	place := float32(scale*(float32(i)+0.5)) - 0.5
	switch {
	case from == to:
		return []term{{i, 1}}
	case by == LinearAntialiased || by == CubicAntialiased:
		return by.smoothTerms(i, from, scale)
	case by == Nearest:
		return []term{{min(int(scale*float32(i)), from-1), 1}}
	case by == NearestExact:
		return []term{{min(int(scale*(float32(i)+0.5)), from-1), 1}}
	case by == LinearAligned || by == CubicAligned:
		place = float32(from-1) / float32(max(to-1, 1)) * float32(i)
	case by == Linear:
		place = max(place, 0)
	}
	below := int(math.Floor(float64(place)))
	for at := below - by.reach() + 1; at <= below+by.reach(); at++ {
		terms = append(terms, term{min(max(at, 0), from-1), by.weight(float64(place)-float64(at), -0.75)})
	}
	return terms
}

// smoothTerms widens the filter as the axis shrinks. What lies past an end is left out, and the rest weighs more.
func (by Interpolation) smoothTerms(i, from int, scale float32) (terms []term) {
	centre, width, total := float64(scale*(float32(i)+0.5)), float64(max(scale, 1)), 0.0
	reach := width * float64(by.reach())
	for at := max(int(centre-reach+0.5), 0); at < min(int(centre+reach+0.5), from); at++ {
		weight := by.weight((float64(at)+0.5-centre)/width, -0.5)
		terms, total = append(terms, term{at, weight}), total+weight
	}
	for i := range terms {
		terms[i].weight /= total
	}
	return terms
}

// reach is the distance at which a filter ends.
func (by Interpolation) reach() int {
	if by == Cubic || by == CubicAligned || by == CubicAntialiased {
		return 2
	}
	return 1
}

// weight is a filter at a distance within its reach. A cubic one has the slope a at 1.
func (by Interpolation) weight(distance, a float64) float64 {
	d := math.Abs(distance)
	switch {
	case by.reach() == 1:
		return 1 - d
	case d <= 1:
		return ((a+2)*d-(a+3))*d*d + 1
	}
	return ((d-5)*d+8)*d*a - 4*a
}

// resample mixes the elements along each axis, in float32.
func (m imageOp) resample(axes []*mixture) *Tensor {
	x := tensor(m.TurnImage(m.image.value(), ir.ChannelsLast)).Cast(Float32)
	if slices.ContainsFunc(axes, func(along *mixture) bool { return !along.isMean() }) {
		x = mixImage(x, axes)
	} else {
		shape := slices.Concat([]int{x.Dim(0)}, slices.Repeat([]int{1}, len(axes)), []int{x.Dim(-1)})
		x = x.Reshape(x.Dim(0), -1, x.Dim(-1)).Mean(1).Reshape(shape...)
	}
	return tensor(m.TurnImage(m.image.like(x).value(), ir.ChannelsFirst))
}

// mixImage applies a mixture to each axis of t [batch, ..., channel]. If few pixels make a result, it takes them all at once, which
// stores nothing in between.
func mixImage(t *Tensor, axes []*mixture) *Tensor {
	forward := func(in []*Tensor) (out, saved []*Tensor) {
		x, shape, terms, isRagged := in[0], in[0].Shape(), 1, false
		for axis, along := range axes {
			shape[1+axis], terms, isRagged = along.results, min(terms*along.most, unrolledTerms+1), isRagged || along.isRagged
		}
		if pixels := x.Len() / x.Dim(0) / x.Dim(-1); terms <= unrolledTerms && len(axes) > 1 && pixels <= math.MaxInt32 {
			places, weights := overPixels(x, axes)
			return []*Tensor{mix(x.Reshape(x.Dim(0), pixels, x.Dim(-1)), 1, places, weights, isRagged).Reshape(shape...)}, nil
		}
		for axis, along := range axes {
			x = along.mix(x, 1+axis)
		}
		return []*Tensor{x}, nil
	}
	return Function{Forward: forward, Backward: func(_, grads []*Tensor) []*Tensor {
		transposed := make([]*mixture, len(axes))
		for axis, along := range axes {
			transposed[axis] = along.transposed()
		}
		return []*Tensor{mixImage(grads[0], transposed)}
	}}.Apply(t)[0]
}

// along applies a mixture to an axis. Its gradient is the transposed mixture, which like itself needs no scatter.
func (x *mixture) along(t *Tensor, axis int) *Tensor {
	return Function{
		Forward:  func(in []*Tensor) (out, saved []*Tensor) { return []*Tensor{x.mix(in[0], axis)}, nil },
		Backward: func(_, grads []*Tensor) []*Tensor { return []*Tensor{x.transposed().along(grads[0], axis)} },
	}.Apply(t)[0]
}

func (x *mixture) mix(t *Tensor, axis int) *Tensor {
	places, weights := x.tables(t.Session())
	return mix(t, axis, places, weights, x.isRagged)
}

// mix takes the tables of a mixture.
func mix(t *Tensor, axis int, places, weights *Tensor, isRagged bool) (sum *Tensor) {
	weighed := func(places, weights *Tensor) *Tensor {
		for range t.Rank() - axis - 1 {
			weights = weights.Unsqueeze(-1)
		}
		terms := t.Take(axis, places).Mul(weights)
		if isRagged { // a weight of zero would keep a NaN
			zero := Zeros(t.Session(), Float32)
			terms = Where(weights.Equal(zero), zero, terms)
		}
		return terms
	}
	if places.Dim(0) > unrolledTerms {
		return weighed(places, weights).Sum(axis)
	}
	for i := range places.Dim(0) {
		term := weighed(places.At(0, i), weights.At(0, i))
		if sum != nil {
			term = sum.Add(term)
		}
		sum = term
	}
	return sum
}
