package passes_test

import (
	"math"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func TestLogitsAreNeverWholeUnderAnyLossOnRows(t *testing.T) {
	const batch, length, width, classes = 2, 21, 4, 37
	s := testkit.Open(t, sherd.Options{})
	numbers, labels := make([]float32, 97), make([]int32, batch*length)
	for i := range numbers {
		numbers[i] = float32(math.Sin(float64(i * i)))
	}
	for i := range labels {
		labels[i] = int32(i * i % (classes - 2))
	}
	x, head, teacher := held(s, numbers, batch, length, width), nn.NewLinear(s, width, classes), held(s, numbers[5:], classes, width)
	below, targets := nn.NewLinear(s, width, width), sherd.From(s, labels, batch, length)
	picked := func(y *sherd.Tensor) *sherd.Tensor { return y.Gather(-1, targets.Unsqueeze(-1)) }
	for name, test := range map[string]struct {
		whole bool
		loss  func(logits *sherd.Tensor) *sherd.Tensor
	}{
		"cross-entropy":  {false, func(y *sherd.Tensor) *sherd.Tensor { return nn.CrossEntropy(y, targets) }},
		"capped and cut": {false, func(y *sherd.Tensor) *sherd.Tensor { return nn.CrossEntropy(y.Slice(2, 0, classes-2).Tanh(), targets) }},
		"log-softmax":    {false, func(y *sherd.Tensor) *sherd.Tensor { return picked(y.LogSoftmax(-1)).Mean() }},
		"softmax":        {false, func(y *sherd.Tensor) *sherd.Tensor { return picked(y.Softmax(-1)).Log().Mean() }},
		"by hand":        {false, func(y *sherd.Tensor) *sherd.Tensor { return y.Exp().Sum(-1).Log().Sub(picked(y).Squeeze(-1)).Mean() }},
		"preference":     {false, func(y *sherd.Tensor) *sherd.Tensor { return picked(y.LogSoftmax(-1)).Mean(1).Sigmoid().Sum() }},
		"distillation": {false, func(y *sherd.Tensor) *sherd.Tensor {
			return nn.Project(x, teacher).Softmax(-1).Mul(y.LogSoftmax(-1)).Mean()
		}},
		"squares":  {false, func(y *sherd.Tensor) *sherd.Tensor { return nn.MSE(nn.Project(x, teacher), y) }},
		"hinge":    {false, func(y *sherd.Tensor) *sherd.Tensor { return y.Sub(picked(y)).AddScalar(1).ReLU().Sum(-1).Mean() }},
		"greatest": {false, func(y *sherd.Tensor) *sherd.Tensor { return y.Max(-1).Sub(picked(y).Squeeze(-1)).Square().Mean() }},
		"cosine": {false, func(y *sherd.Tensor) *sherd.Tensor {
			return y.Normalize(-1).Mul(nn.Project(x, teacher).Normalize(-1)).Sum(-1).Mean()
		}},
		"shifted": {false, func(y *sherd.Tensor) *sherd.Tensor {
			return nn.CrossEntropy(y.Tanh().Slice(1, 0, length-1), targets.Slice(1, 1, length))
		}},
		"shifted and taught": {false, func(y *sherd.Tensor) *sherd.Tensor {
			return nn.Project(x, teacher).Slice(1, 1, length).Softmax(-1).Mul(y.Slice(1, 0, length-1).LogSoftmax(-1)).Mean()
		}},
		"chosen and rejected": {false, func(y *sherd.Tensor) *sherd.Tensor {
			of := func(i int) *sherd.Tensor { return nn.CrossEntropy(y.At(0, i), targets.At(0, i)) }
			return of(0).Sub(of(1)).Softplus()
		}},
		"mixed rows": {true, func(y *sherd.Tensor) *sherd.Tensor {
			return picked(y.CumSum(1).LogSoftmax(-1)).Add(picked(y.Exp())).Mean()
		}},
	} {
		step := func() []*sherd.Tensor {
			params := slices.Concat(nn.Params(head), nn.Params(below))
			results := backward(test.loss(head.Forward(below.Forward(x))))
			for _, p := range params {
				results = append(results, p.Grad())
				p.SetGrad(nil)
			}
			return results
		}
		f := s.Compile(bridge.Option(func(o *engine.CompileOptions) { o.Passes = passes.Options{Stress: 3} }))
		got, err := f.RunAll(step)
		testkit.Must(t, err)
		for i, want := range step() {
			testkit.Close(t, name, got[i].Floats(), want.Floats(), 1e-5)
		}
		whole := slices.ContainsFunc(slices.Concat(bridge.Compiled(f).LastCall()[0].Plan.Nodes...), func(n *ir.Node) bool {
			return len(n.Out) > 0 && n.Out[0].Of.Elements() >= batch*length*classes/2
		})
		if whole != test.whole {
			t.Errorf("%s: some step makes a value of the logits' size: %t", name, whole)
		}
	}
}
