package rng

import (
	"math"
	"sync"
)

// Distribution writes the numbers that follow from a counter and its successors.
type Distribution func(dst []float32, counter uint64)

// Fill returns a function that writes a parameter's elements from an offset on.
// Each depends only on the seed, the parameter's ordinal and its own place, so any rank can make any part.
func (g *Generator) Fill(ordinal uint32, d Distribution) func(dst []float32, offset int) error {
	key := Key(g.State().Seed, math.MaxUint64, uint64(ordinal))
	return func(dst []float32, offset int) error {
		d(dst, key+uint64(offset)*golden)
		return nil
	}
}

const drawBits = 52

func draw(counter uint64) uint64 { return mix(counter) >> (64 - drawBits) }

// uniform turns a draw into a number in (0, 1).
func uniform(bits uint64) float64 { return (float64(int64(bits)) + 0.5) / (1 << drawBits) }

// ByQuantile is the distribution that has this quantile function.
func ByQuantile(quantile func(u float64) float64) Distribution {
	return func(dst []float32, counter uint64) {
		for i := range dst {
			dst[i] = float32(quantile(uniform(draw(counter))))
			counter += golden
		}
	}
}

const (
	quantileBits  = 12
	quantileSteps = 1 << quantileBits
)

var normalQuantiles = sync.OnceValue(func() *[quantileSteps + 1]float64 {
	var table [quantileSteps + 1]float64
	for i := range table {
		table[i] = math.Sqrt2 * math.Erfinv(2*float64(i)/quantileSteps-1)
	}
	return &table
})

// Normal is a normal distribution around zero. Away from the tails it interpolates in a table of quantiles, which is
// within 1e-4 deviations and several times as fast.
func Normal(deviation float64) Distribution {
	const tail, stepAt, fractionAt = 32, 64 - quantileBits, 64 - drawBits
	table := normalQuantiles()
	return func(dst []float32, counter uint64) {
		for i := 0; i < len(dst); i, counter = i+1, counter+golden {
			// A call within this loop would keep its variables out of registers.
			for ; uint(i) < uint(len(dst)); i, counter = i+1, counter+golden {
				bits := mix(counter) // with the draw in its high bits
				step := bits >> stepAt
				if step-tail >= quantileSteps-2*tail {
					break
				}
				// The fraction and half of its last place are the mantissa of a number in (1, 2). They lie just where that does.
				fraction := math.Float64frombits(0x3ff<<52|1<<(fractionAt-1)|bits&(1<<stepAt-1<<fractionAt)) - 1
				dst[i] = float32(deviation * (table[step] + float64(fraction*(table[step+1]-table[step]))))
			}
			if i < len(dst) {
				dst[i] = float32(deviation * math.Sqrt2 * math.Erfinv(2*uniform(draw(counter))-1))
			}
		}
	}
}
