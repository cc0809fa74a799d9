package behaviour

import (
	"fmt"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

// byFormula is a one-layer LSTM or GRU in plain ops.
func byFormula(weights map[string]*sherd.Param, x *sherd.Tensor) *sherd.Tensor {
	width := weights["weight_hh_l0"].Shape()[1]
	gates := func(x *sherd.Tensor, side string) (parts []*sherd.Tensor) {
		all := nn.Project(x, weights["weight_"+side+"_l0"].Tensor()).Add(weights["bias_"+side+"_l0"].Tensor())
		for at := 0; at < all.Dim(1); at += width {
			parts = append(parts, all.Slice(1, at, at+width))
		}
		return parts
	}
	hidden := sherd.Zeros(x.Session(), sherd.Float32, x.Dim(0), width)
	cell, outputs := hidden, []*sherd.Tensor{}
	for position := range x.Dim(1) {
		input, own := gates(x.At(1, position), "ih"), gates(hidden, "hh")
		gate := func(i int) *sherd.Tensor { return input[i].Add(own[i]).Sigmoid() }
		if len(own) == 4 {
			cell = gate(1).Mul(cell).Add(gate(0).Mul(input[2].Add(own[2]).Tanh()))
			hidden = gate(3).Mul(cell.Tanh())
		} else {
			hidden = gate(1).Mul(hidden).Add(gate(1).Neg().AddScalar(1).Mul(input[2].Add(gate(0).Mul(own[2])).Tanh()))
		}
		outputs = append(outputs, hidden)
	}
	return sherd.Stack(1, outputs...)
}

func onEachRecurrence(t *testing.T, test func(r *rig, layer nn.Module, weights map[string]*sherd.Param)) {
	t.Run("lstm", func(t *testing.T) {
		r := newRig(t, sherd.Fused)
		layer := nn.NewLSTM(r.s, 2, 4, nn.RecurrentOptions{})
		test(r, layer, layer.Weights)
	})
	t.Run("gru", func(t *testing.T) {
		r := newRig(t, sherd.Fused)
		layer := nn.NewGRU(r.s, 2, 4, nn.RecurrentOptions{})
		test(r, layer, layer.Weights)
	})
}

func TestRecurrencesHaveSecondDerivatives(t *testing.T) {
	onEachRecurrence(t, func(r *rig, layer nn.Module, weights map[string]*sherd.Param) {
		penalised := func(forward func(*sherd.Tensor) *sherd.Tensor) (grads []float32) {
			r.run(r.compile(), func() *sherd.Tensor {
				x := r.wave(1, 3, 3, 2).RequireGrad()
				penalty := forward(x).Square().Sum().Gradients(x)[0].Square().Sum().MulScalar(100)
				penalty.Backward()
				return penalty
			})
			for _, p := range nn.Params(layer) {
				grads = append(grads, p.Grad().Floats()...)
				p.SetGrad(nil)
			}
			return grads
		}
		want := penalised(func(x *sherd.Tensor) *sherd.Tensor { return byFormula(weights, x) })
		testkit.Close(r, "gradients", penalised(layer.Forward), want, 1e-4)
	})
}

func TestOneRecurrenceServesManyBatchSizes(t *testing.T) {
	onEachRecurrence(t, func(r *rig, layer nn.Module, weights map[string]*sherd.Param) {
		bucketed, varying := r.compile(), r.compile()
		for _, batch := range []int{7, 8} {
			data := waveData(batch, batch*3*2)
			want := byFormula(weights, sherd.From(r.s, data, batch, 3, 2)).Floats()
			y, err := sherd.RunBucketed(bucketed, data, []int{batch, 3, 2}, []int{0}, layer.Forward)
			testkit.Must(r, err)
			testkit.Close(r, "bucketed", y.Floats(), want, 1e-5)
			y = r.run(varying, func() *sherd.Tensor {
				y := layer.Forward(sherd.FromRows(r.s.Rows(batch, 9), data, 3, 2))
				y.Sum().Backward()
				return y
			})
			testkit.Close(r, "varying", y.Floats(), want, 1e-5)
			for _, p := range nn.Params(layer) {
				p.SetGrad(nil)
			}
		}
		r.compiled(2, 0)
	})
}

func TestRecurrencesTakeACutInput(t *testing.T) {
	testkit.Must(t, dist.Local(2, sherd.Options{Device: "cpu", Threads: 1}, func(s *sherd.Session, world *dist.Group) error {
		mesh, err := dist.NewMesh(world, dist.Dim{Name: "all", Size: 2})
		for _, layer := range []nn.Module{nn.NewLSTM(s, 2, 4, nn.RecurrentOptions{}), nn.NewGRU(s, 2, 4, nn.RecurrentOptions{})} {
			var want []float32
			for axis := -1; axis < 3; axis++ {
				x := sherd.From(s, waveData(1, 4*2*2), 4, 2, 2).RequireGrad()
				cut := x
				if axis >= 0 {
					cut = mesh.Lay(x, dist.Sharded(axis))
				}
				layer.Forward(cut).Square().Sum().Backward()
				got := x.Grad().Floats()
				for _, p := range nn.Params(layer) {
					got = append(got, p.Grad().Floats()...)
					p.SetGrad(nil)
				}
				if axis < 0 {
					want = got
				}
				testkit.Close(t, fmt.Sprint("gradients with axis ", axis, " cut"), got, want, 1e-5)
			}
		}
		return err
	}))
}

func TestALongRecurrenceJoinsItsWeightsGradientsRightly(t *testing.T) {
	onEachRecurrence(t, func(r *rig, layer nn.Module, weights map[string]*sherd.Param) {
		gradient := func(forward func(*sherd.Tensor) *sherd.Tensor) []float32 {
			r.run(r.compile(), func() *sherd.Tensor {
				loss := forward(r.wave(1, 2, 9, 2)).Mul(r.wave(2, 2, 9, 4)).Sum()
				loss.Backward()
				return loss
			})
			defer weights["weight_hh_l0"].SetGrad(nil)
			return weights["weight_hh_l0"].Grad().Floats()
		}
		want := gradient(func(x *sherd.Tensor) *sherd.Tensor { return byFormula(weights, x) })
		testkit.Close(r, "the gradient", gradient(layer.Forward), want, 1e-5)
	})
}

// On a CPU the positions of a compiled recurrence share a copy of each weight.
func TestAWideRecurrenceEqualsItsEagerForm(t *testing.T) {
	r := newRig(t, nil)
	layer := nn.NewGRU(r.s, 3, 41, nn.RecurrentOptions{})
	step := func() []*sherd.Tensor {
		x := r.wave(1, 7, 10, 3).RequireGrad()
		y := layer.Forward(x)
		y.Mul(r.wave(2, 7, 10, 41)).Sum().Backward()
		return []*sherd.Tensor{y, x.Grad()}
	}
	got, err := r.s.Compile(sherd.FullGraph()).RunAll(step)
	testkit.Must(t, err)
	for i, want := range step() {
		testkit.Close(t, "a result", got[i].Floats(), want.Floats(), 1e-5)
	}
}
