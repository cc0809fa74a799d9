package optest

import (
	"math"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// distance is that between two vectors, over the length of the second.
func distance(got, want []float32) float64 {
	var apart, length float64
	for i, w := range want {
		apart, length = apart+math.Pow(float64(got[i]-w), 2), length+float64(w)*float64(w)
	}
	return math.Sqrt(apart / length)
}

func TestACompiledImageModelEqualsItsOps(t *testing.T) {
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		conv := func(in, out, size int) *nn.Conv {
			return nn.NewConv(s, in, out, []int{size, size}, sherd.ConvOptions{Same: true})
		}
		m := nn.Sequential{
			conv(3, 8, 3), nn.NewImageBatchNorm(s, 8), conv(8, 16, 3), nn.NewGroupNorm(s, 4, 16), conv(16, 8, 1), nn.NewImageBatchNorm(s, 16), conv(16, 8, 3),
		}
		images, halves := sherd.NewParam(s, sherd.Normal(1), 4, 3, 16, 20), sherd.PoolOptions{Size: []int{2}}
		pass := func() (y *tensor) {
			s.WithSeed(1, func() {
				skip := m[:2].Forward(images.Tensor()).SiLU()
				x := m[2:4].Forward(skip).Tanh().Dropout(0.25).AvgPool(halves)
				x = m[4].Forward(x.Mul(x.AdaptiveAvgPool(1).Sigmoid())).Interpolate(sherd.Linear, 16, 20)
				gates := m[5:].Forward(sherd.Concat(1, skip, x)).Split(1, 4, 4)
				y = gates[0].Mul(gates[1].Sigmoid()).MaxPool(halves)
			})
			y.Sin().Sum().Backward()
			return y
		}
		results := func(y *tensor) (all []float32) {
			for _, p := range append(nn.Params(m), images) {
				all = append(all, p.Grad().Floats()...)
				p.SetGrad(nil)
			}
			return append(all, y.Floats()...)
		}
		want, f := results(pass()), s.Compile(sherd.FullGraph())
		for call := range 4 { // a GPU comes to replay a graph
			y, err := f.Run(pass)
			if err != nil {
				t.Fatal(err)
			}
			if apart := distance(results(y), want); !(apart < 1e-5) {
				t.Errorf("call %d is off by %g", call, apart)
			}
		}
	})
}

func TestAGroupNormOfManyPixelsLosesNoDigits(t *testing.T) {
	onEachDevice(t, func(t *testing.T, s *sherd.Session) {
		for _, pixels := range []int{250, 1100} {
			const groups, width = 6, 2
			x, want := make([]float32, groups*width*pixels), []float32(nil)
			for group := range groups {
				own, mean, variance := x[group*width*pixels:][:width*pixels], 0.0, 0.0
				for i := range own {
					own[i] = float32(100*float64(group) + math.Sin(float64(i*i)) + float64(i/pixels))
					mean += float64(own[i]) / float64(len(own))
				}
				for _, v := range own {
					variance += math.Pow(float64(v)-mean, 2) / float64(len(own))
				}
				for _, v := range own {
					want = append(want, float32((float64(v)-mean)/math.Sqrt(variance+1e-5)))
				}
			}
			got := nn.NewGroupNorm(s, groups/2, groups/2*width).Forward(sherd.From(s, x, 2, groups/2*width, pixels)).Floats()
			if apart := distance(got, want); !(apart < 3e-5) {
				t.Errorf("%d pixels are off by %g", pixels, apart)
			}
		}
	})
}
