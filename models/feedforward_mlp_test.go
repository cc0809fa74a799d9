package models

import (
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// The values are those of ACT2FN in transformers. The fixtures cover the other activations.
func TestRareActivationsAreThoseOfTransformers(t *testing.T) {
	x := sherd.From(testkit.Open(t, sherd.Options{}), []float32{-1.5, 0.75})
	for name, want := range map[string][]float32{
		"relu2": {0, 0.5625}, "quick_gelu": {-0.108338, 0.58639}, "mish": {-0.2981, 0.610018},
		"tanh": {-0.905148, 0.635149}, "sigmoid": {0.182426, 0.679179}, "leaky_relu": {-0.015, 0.75},
	} {
		testkit.Close(t, name, activations[name](x).Floats(), want, 2e-6)
	}
}
