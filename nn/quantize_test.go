package nn_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

var quantizations = []sherd.Quantization{sherd.NF4, sherd.Int8}

func TestQuantizedLayersComputeWithTheirWidenedWeights(t *testing.T) {
	eagerAndCompiled(t, func(t *testing.T, s *sherd.Session, run func(func() *sherd.Tensor) *sherd.Tensor) {
		for _, q := range quantizations {
			table := nn.NewEmbedding(s, 5, 13)
			m := &struct {
				Table       *nn.Embedding
				Layer, Head *nn.Linear
			}{table, nn.NewLinear(s, 128, 13), &nn.Linear{Weight: table.Weight}}
			before := m.Layer.Weight.Tensor().Floats()
			testkit.Must(t, nn.Quantize(m, q))
			var names []string
			for _, each := range nn.NamedParams(m) {
				names = append(names, each.Name)
			}
			if !slices.Equal(names, []string{"table.weight", "layer.weight.codes", "layer.weight.scales", "layer.bias"}) {
				t.Errorf("the parameters are %q", names)
			}
			widened := m.Layer.Weight.Tensor().Floats()
			testkit.Close(t, "the weights", widened, before, map[sherd.Quantization]float64{sherd.NF4: 0.014, sherd.Int8: 4e-4}[q])
			plain, x := &nn.Linear{Weight: sherd.NewParam(s, sherd.Values(widened), 13, 128), Bias: m.Layer.Bias}, sherd.RandNormal(s, 3, 128)
			gradient := func(l *nn.Linear) []float32 {
				return run(func() *sherd.Tensor {
					leaf := x.RequireGrad()
					l.Forward(leaf).Square().Sum().Backward()
					return leaf.Grad()
				}).Floats()
			}
			testkit.Close(t, "the gradient", gradient(m.Layer), gradient(plain), 1e-6)
		}
	})
}

func TestQuantizeFindsEmbeddedLayers(t *testing.T) {
	type adapted struct {
		nn.Linear
		Low *sherd.Param
	}
	s := open(t)
	m := []*adapted{{*nn.NewLinear(s, 64, 8), sherd.NewParam(s, sherd.Normal(1), 2, 64)}}
	testkit.Must(t, nn.Quantize(m, sherd.NF4))
	if !m[0].Weight.Frozen() || m[0].Low.Frozen() {
		t.Errorf("whether the layer is frozen is %t, and its adapter %t", m[0].Weight.Frozen(), m[0].Low.Frozen())
	}
}

func TestQuantizedWeightsAreNeverSavedWidened(t *testing.T) {
	const layers, width = 16, 1024
	for _, ranks := range []int{1, 2} {
		for _, stance := range []sherd.Stance{sherd.DefaultStance, sherd.ForceEager} {
			s := testkit.Open(t, sherd.Options{Fake: true})
			s.SetStance(stance)
			world, err := dist.Fake(s, 0, ranks)
			testkit.Must(t, err)
			var m []*nn.Linear
			for i := range layers {
				m = append(m, nn.NewLinear(s, width, width))
				testkit.Must(t, nn.Quantize(m[i], sherd.NF4))
				testkit.Must(t, dist.Shard(m[i], world, dist.Policy{Compute: sherd.BFloat16}))
			}
			_, err = s.Compile().Run(func() *sherd.Tensor {
				x := sherd.Ones(s, sherd.BFloat16, 4, width)
				for _, l := range m {
					x = nn.Call(l, x).Tanh()
				}
				x.Sum().Backward()
				return nil
			})
			testkit.Must(t, err)
			// The codes take 4.5 bits for a weight, and a saved weight would take 16 more.
			if bits := 8 * float64(s.Stats().PeakBytes) / (layers * width * width); bits > 10 {
				t.Errorf("on %d ranks, %s: the peak has %.1f bits for each weight", ranks, stance, bits)
			}
		}
	}
}

func TestQuantizingZerosAndExtremesGivesNoNaN(t *testing.T) {
	s := open(t)
	for _, q := range quantizations {
		read := func(special float32) (weights []float32, err error) {
			values := make([]float32, 3*64) // a block of zeros, one with the value among zeros, and one with it among ones
			copy(values[128:], slices.Repeat([]float32{1}, 64))
			values[70], values[130] = special, -special
			l := &nn.Linear{Weight: sherd.NewParam(s, sherd.Values(values), 3, 64)}
			testkit.Must(t, nn.Quantize(l, q))
			return weights, sherd.Try(func() { weights = l.Weight.Tensor().Floats() })
		}
		for _, special := range []float32{math.MaxFloat32, 1e30, 1e-38, 1e-44, 0} {
			got, err := read(special)
			testkit.Must(t, err)
			if slices.ContainsFunc(got, func(x float32) bool { return x-x != 0 }) || slices.Max(got[:70]) != 0 || special >= 1e-38 && got[70] != special {
				t.Errorf("%s of %g: %v", q, special, got)
			}
		}
		for _, special := range []float64{math.NaN(), math.Inf(1)} {
			if _, err := read(float32(special)); err == nil || !strings.Contains(err.Error(), "weight: row 1 has") {
				t.Errorf("%s of %g: got the error %v", q, special, err)
			}
		}
	}
}

func TestQuantizedParametersRefuseChanges(t *testing.T) {
	s := open(t)
	l := nn.NewLinear(s, 64, 8)
	testkit.Must(t, nn.Quantize(l, sherd.NF4))
	for name, misuse := range map[string]func(){
		"again": func() { l.Weight.Quantize(sherd.Int8) }, "vector": func() { l.Bias.Quantize(sherd.NF4) },
		"unknown": func() { nn.NewLinear(s, 8, 8).Weight.Quantize(0) }, "unfreeze": func() { l.Weight.SetFrozen(false) },
		"set": func() { l.Weight.Set(sherd.Ones(s, sherd.Float32, 8, 64)) }, "local": func() { l.Weight.Local() },
	} {
		if err := sherd.Try(misuse); err == nil || !strings.Contains(err.Error(), "quantise") {
			t.Errorf("%s: got the error %v", name, err)
		}
	}
	l.Weight.Reset(sherd.Constant(3))
	testkit.Close(t, "the weights after Reset", l.Weight.Tensor().Floats(), slices.Repeat([]float32{3}, 8*64), 0)
}
