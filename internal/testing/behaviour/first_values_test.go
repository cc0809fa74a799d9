package behaviour

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// Spare cores write first values, and memory that is freed meanwhile has a new owner at once.
func TestAFirstValueDoesNotOutliveItsParameter(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	const count = 1<<19 + 3 // just over a huge page
	for range 8 {
		dropped := sherd.NewParam(s, sherd.Normal(1), count)
		dropped.Local().Free()
		dropped.Reset(sherd.Init{})
		next := sherd.NewParam(s, sherd.Constant(2), count).Local()
		if slices.ContainsFunc(next.Floats(), func(x float32) bool { return x != 2 }) {
			t.Fatal("a parameter has the values of one that was dropped")
		}
		next.Free()
	}
}
