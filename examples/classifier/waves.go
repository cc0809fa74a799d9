package main

import (
	"math"
	"math/rand/v2"
)

// samples is the length of a signal.
const samples = 32

// shapes are the classes, each a function of the place in a period, from 0 to 1.
var shapes = []struct {
	name string
	at   func(place float64) float64
}{
	{"sine", func(place float64) float64 { return math.Sin(2 * math.Pi * place) }},
	{"square", func(place float64) float64 { return math.Copysign(1, 0.5-place) }},
	{"sawtooth", func(place float64) float64 { return 2*place - 1 }},
}

// waves draws noisy signals of any shape, frequency, phase and height, one after another, and the class of each.
func waves(random *rand.Rand, count int) (signals []float32, classes []int) {
	for range count {
		class := random.IntN(len(shapes))
		periods, phase, height := 1+3*random.Float64(), random.Float64(), 0.5+random.Float64()
		for i := range samples {
			_, place := math.Modf(phase + periods*float64(i)/samples)
			signals = append(signals, float32(height*shapes[class].at(place)+0.1*random.NormFloat64()))
		}
		classes = append(classes, class)
	}
	return signals, classes
}
