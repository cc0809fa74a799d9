package reduce

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/comm/transport"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Random bits give subnormals, infinities and NaNs, which ordinary data would miss.
func TestVectorAndPortablePathsAgreeOnAnyBits(t *testing.T) {
	random := rand.NewChaCha8([32]byte{1})
	for _, dtype := range []ir.DType{ir.Float32, ir.BFloat16} {
		for _, how := range []ir.Reduction{ir.RankSum, ir.RankMean} {
			for n, count := range []int{31, 64, 600_001, 20_000, 33} {
				inputs := make([][]byte, n+1)
				var sources []device.Ptr
				for i := range inputs {
					inputs[i] = make([]byte, count*dtype.Size())
					_, _ = random.Read(inputs[i])
					sources = append(sources, transport.Address(inputs[i]))
				}
				want := make([]byte, len(inputs[0]))
				portable(transport.Address(want), sources, 0, count, dtype, how)
				Into(sources[n], sources, count, dtype, how)
				for i := range count {
					got, want := element(inputs[n], i, dtype), element(want, i, dtype)
					if math.Float32bits(got) != math.Float32bits(want) && !bothNaN(got, want) {
						t.Fatalf("%v of %d times %v[%d]: element %d is %g, want %g", how, n+1, dtype, count, i, got, want)
					}
				}
			}
		}
	}
}

func element(data []byte, i int, dtype ir.DType) float32 {
	if dtype == ir.Float32 {
		return view[float32](transport.Address(data), i, 1)[0]
	}
	return ir.FromBFloat16(view[uint16](transport.Address(data), i, 1)[0])
}

// kept holds a test's arrays on the heap, where their addresses do not change.
var kept [][]float32

func TestEveryReductionKeepsANaN(t *testing.T) {
	nan := float32(math.NaN())
	for _, how := range []ir.Reduction{ir.RankSum, ir.RankMean, ir.RankMax, ir.RankMin} {
		kept = [][]float32{slices.Repeat([]float32{nan, 1}, 20), slices.Repeat([]float32{1, nan}, 20)}
		Into(transport.Address(kept[0]), []device.Ptr{transport.Address(kept[0]), transport.Address(kept[1])}, 40, ir.Float32, how)
		if at := slices.IndexFunc(kept[0], func(x float32) bool { return !math.IsNaN(float64(x)) }); at >= 0 {
			t.Errorf("%v lost the NaN at %d", how, at)
		}
	}
}

func bothNaN(a, b float32) bool { return math.IsNaN(float64(a)) && math.IsNaN(float64(b)) }
