package sherd

import (
	"math"
	"sync"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/rng"
)

// TruncatedNormal draws from the part of a normal distribution around zero that lies between two bounds.
func TruncatedNormal(deviation, low, high float64) Init {
	if !(deviation > 0 && low < high) {
		fault.Fail("initialise", "the deviation %v must be positive, and %v less than %v", deviation, low, high)
	}
	scale := deviation * math.Sqrt2
	from, to := math.Erf(low/scale), math.Erf(high/scale)
	d := rng.ByQuantile(func(u float64) float64 { return min(max(scale*math.Erfinv(from+float64(u*(to-from))), low), high) })
	return pure(func(p *engine.Param) memory.Fill { return p.RandomFill(d) })
}

// Fan is the count of a weight's connections by which a scaled Init divides its variance. A weight is [out, in, taps...].
type Fan uint8

// The fans. The first two are Kaiming's, and the mean of both is Xavier's.
const (
	FanIn Fan = iota
	FanOut
	FanMean
)

// ScaledNormal draws from a normal distribution with a deviation of gain/sqrt(fan). The gain for ReLU is sqrt(2).
func ScaledNormal(gain float64, fan Fan) Init { return fan.scaled(gain, Normal) }

// ScaledUniform draws uniformly around zero, with the deviation of ScaledNormal.
func ScaledUniform(gain float64, fan Fan) Init {
	return fan.scaled(gain*math.Sqrt(3), func(bound float64) Init { return Uniform(-bound, bound) })
}

func (fan Fan) scaled(gain float64, init func(scale float64) Init) Init {
	if fan > FanMean {
		fault.Fail("initialise", "there is no fan %d", fan)
	}
	return Init{func(p *engine.Param) memory.Source {
		out, in := matrixOf(p)
		shape := p.Var().Extent().Full()
		out *= shape.Span(2, shape.Rank())
		return init(gain / math.Sqrt([]float64{float64(in), float64(out), float64(in+out) / 2}[fan])).source(p)
	}}
}

func matrixOf(p *engine.Param) (rows, cols int) {
	shape := p.Var().Extent().Full()
	if shape.Rank() < 2 {
		fault.Fail("initialise", "the shape %s is no weight of two dimensions or more", shape)
	}
	return shape.Dim(0), shape.Span(1, shape.Rank())
}

// Orthogonal draws a matrix whose rows, or columns if they are fewer, are orthogonal and have a length of gain. Later axes count
// among the columns. Each rank computes the whole matrix, in a time that grows as its size times its shorter side.
func Orthogonal(gain float64) Init {
	return pure(func(p *engine.Param) memory.Fill {
		rows, cols := matrixOf(p)
		draw, length := p.RandomFill(rng.Normal(1)), max(rows, cols)
		vectors := sync.OnceValues(func() ([]float32, error) {
			values := make([]float32, rows*cols)
			err := draw(values, 0)
			orthonormalise(values, length)
			return values, err
		})
		return func(dst []float32, offset int) error {
			values, err := vectors()
			for i := range dst {
				at := offset + i
				if rows > cols {
					at = at%cols*rows + at/cols
				}
				dst[i] = float32(gain) * values[at]
			}
			return err
		}
	})
}

// orthonormalise applies Gram and Schmidt's method to vectors of a length. A second pass removes what rounding has left.
func orthonormalise(vectors []float32, length int) {
	v := make([]float64, length)
	for start := 0; start < len(vectors); start += length {
		own := vectors[start:][:length]
		for i, x := range own {
			v[i] = float64(x)
		}
		for pass := 0; pass < 2*start; pass += length {
			earlier, dot := vectors[pass%start:][:length], 0.0
			for i, x := range earlier {
				dot += float64(float64(x) * v[i]) // the conversions forbid fusing, which differs between processors
			}
			for i, x := range earlier {
				v[i] -= float64(dot * float64(x))
			}
		}
		square := 0.0
		for _, x := range v {
			square += float64(x * x)
		}
		for i, x := range v {
			own[i] = float32(x / math.Sqrt(square))
		}
	}
}
