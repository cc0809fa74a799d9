package sherd

import (
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Interpolation is how Interpolate finds values between the elements.
type Interpolation uint8

// The interpolations. The first two are PyTorch's "nearest" and "nearest-exact". Linear is also its "bilinear" and "trilinear".
// Those that are Aligned have align_corners set: they keep the first and last elements in their places.
const (
	Nearest Interpolation = iota
	NearestExact
	Linear
	LinearAligned
	Cubic
	CubicAligned
)

// Interpolate gives each axis of the image t [batch, channel, ...] a size. One size stands for all.
func (t *Tensor) Interpolate(by Interpolation, sizes ...int) *Tensor {
	m := t.asImages("interpolate")
	if by > CubicAligned {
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
	case by == Nearest:
		return []term{{min(int(scale*float32(i)), from-1), 1}}
	case by == NearestExact:
		return []term{{min(int(scale*(float32(i)+0.5)), from-1), 1}}
	case by == LinearAligned || by == CubicAligned:
		place = float32(from-1) / float32(max(to-1, 1)) * float32(i)
	case by == Linear:
		place = max(place, 0)
	}
	below, reach := int(math.Floor(float64(place))), 1
	if by == Cubic || by == CubicAligned {
		reach = 2
	}
	for at := below - reach + 1; at <= below+reach; at++ {
		const a = -0.75
		d := math.Abs(float64(place) - float64(at))
		weight := 1 - d
		if reach == 2 && d <= 1 {
			weight = ((a+2)*d-(a+3))*d*d + 1
		} else if reach == 2 {
			weight = ((d-5)*d+8)*d*a - 4*a
		}
		terms = append(terms, term{min(max(at, 0), from-1), weight})
	}
	return terms
}

// resample mixes the elements along each axis in turn, in float32.
func (m imageOp) resample(axes []*mixture) *Tensor {
	x := tensor(m.TurnImage(m.image.value(), ir.ChannelsLast)).Cast(Float32)
	for axis, results := range axes {
		x = results.along(x, 1+axis)
	}
	return tensor(m.TurnImage(m.image.like(x).value(), ir.ChannelsFirst))
}

// along applies a mixture to an axis. Its gradient is the transposed mixture, which like itself needs no scatter.
func (x *mixture) along(t *Tensor, axis int) *Tensor {
	return Function{
		Forward:  func(in []*Tensor) (out, saved []*Tensor) { return []*Tensor{x.mix(in[0], axis)}, nil },
		Backward: func(_, grads []*Tensor) []*Tensor { return []*Tensor{x.transposed().along(grads[0], axis)} },
	}.Apply(t)[0]
}

func (x *mixture) mix(t *Tensor, axis int) (sum *Tensor) {
	places, weights := x.tables(t.Session())
	weighed := func(places, weights *Tensor) *Tensor {
		for range t.Rank() - axis - 1 {
			weights = weights.Unsqueeze(-1)
		}
		terms := t.Take(axis, places).Mul(weights)
		if x.isRagged { // a weight of zero would keep a NaN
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
