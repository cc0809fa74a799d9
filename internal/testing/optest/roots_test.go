package optest

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
)

// A GPU has a shorter way to the root of a number that constants bound, which must change no bit.
func TestRootsOfBoundedNumbersAreExact(t *testing.T) {
	const least, greatest = 0x1p-100, 0x1p100
	s, random := testkit.Open(t, sherd.Options{}), rand.New(rand.NewPCG(4, 5))
	values := make([]float32, 1<<14)
	for i := range values {
		values[i] = math.Float32frombits(random.Uint32())
	}
	got, err := s.Compile().Run(func() *tensor {
		c, x := contextOf(s), bridge.Value(sherd.From(s, values))
		bounded := c.Do(ir.Min, c.Do(ir.Max, x, c.Like(x, least)), c.Like(x, greatest))
		return bridge.Tensor(c.Do(ir.Sqrt, c.Do(ir.Sqrt, bounded)).(*engine.Value))
	})
	testkit.Must(t, err)
	root := func(x float32) float32 { return float32(math.Sqrt(float64(x))) }
	for i, y := range got.Floats() {
		if want := root(root(min(max(values[i], least), greatest))); cmp.Compare(y, want) != 0 {
			t.Fatalf("the fourth root of %g is %g, want %g", values[i], y, want)
		}
	}
}
