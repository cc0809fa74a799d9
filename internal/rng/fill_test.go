package rng

import (
	"math"
	"slices"
	"testing"
)

// A run that resumes may draw its frozen weights again, so no bit may change.
func TestNormalInterpolatesItsQuantiles(t *testing.T) {
	table := normalQuantiles()
	plain := ByQuantile(func(u float64) float64 {
		i := int(u * quantileSteps)
		if i < 32 || i >= quantileSteps-32 {
			return 0.02 * math.Sqrt2 * math.Erfinv(2*u-1)
		}
		return 0.02 * (table[i] + float64((u*quantileSteps-float64(i))*(table[i+1]-table[i])))
	})
	got, want := make([]float32, 1<<16), make([]float32, 1<<16)
	Normal(0.02)(got, 7)
	plain(want, 7)
	if !slices.Equal(got, want) {
		t.Error("the draws differ from the table's")
	}
}
