package nn_test

import (
	"math"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

func TestCrossEntropyOfNoTargetIsZero(t *testing.T) {
	eagerAndCompiled(t, func(t *testing.T, s *sherd.Session, run func(func() *sherd.Tensor) *sherd.Tensor) {
		logits := sherd.NewParam(s, sherd.Normal(1), 1, 2)
		loss := run(func() *sherd.Tensor { return nn.CrossEntropy(logits.Tensor(), sherd.From(s, []int{nn.Ignore})) })
		loss.Backward()
		testkit.Close(t, "the loss and gradient", append(loss.Floats(), logits.Grad().Floats()...), []float32{0, 0, 0}, 0)
	})
}

func TestAttentionDropoutRepeatsItsMaskInBackward(t *testing.T) {
	const n = 16
	eagerAndCompiled(t, func(t *testing.T, s *sherd.Session, run func(func() *sherd.Tensor) *sherd.Tensor) {
		// With equal scores and the identity for values, the output is the dropped probabilities.
		v, q := sherd.Arange(s, n).OneHot(n).Cast(sherd.Float32).Reshape(1, n, 1, n).RequireGrad(), sherd.Zeros(s, sherd.Float32, 1, n, 1, n)
		y := run(func() *sherd.Tensor {
			y := nn.Attention(q, q, v, nn.AttentionOptions{Dropout: 0.5})
			y.Sum().Backward()
			return y
		})
		testkit.Close(t, "the gradient", v.Grad().At(-1, 0).Floats(), y.Sum(1).Floats(), 1e-6)
		if y.Min().Item() != 0 || math.Abs(y.Max().Item()-2.0/n) > 1e-6 || math.Abs(y.Sum().Item()-n) > n/4 {
			t.Errorf("the probabilities are %v", y)
		}
	})
}

func TestCachedAttentionEqualsCausal(t *testing.T) {
	const length, size = 5, 8
	eagerAndCompiled(t, func(t *testing.T, s *sherd.Session, run func(func() *sherd.Tensor) *sherd.Tensor) {
		x, cache := sherd.RandNormal(s, 1, length, 2, size), sherd.NewState(s, sherd.Float32, 1, length, 2, size)
		want := nn.Attention(x, x, x, nn.AttentionOptions{Causal: true})
		for i := range length {
			got := run(func() *sherd.Tensor {
				token := x.Window(1, i, 1)
				cache.Set(cache.Tensor().WithWindow(1, i, token))
				return nn.Attention(token, cache.Tensor(), cache.Tensor(), nn.AttentionOptions{Spans: sherd.From(s, []int{0, i + 1})})
			})
			testkit.Close(t, "the output", got.Floats(), want.At(1, i).Floats(), 1e-5)
		}
		if got := s.Stats().Recompiles; got != 0 {
			t.Errorf("%d recompiles", got)
		}
	})
}

func TestBadArgumentsAreErrors(t *testing.T) {
	s := open(t)
	x, q, ids := sherd.Ones(s, sherd.Float32, 2, 3), sherd.Ones(s, sherd.Float32, 1, 2, 2, 4), sherd.From(s, []int{0, 3})
	attend := func(opts nn.AttentionOptions) func() { return func() { nn.Attention(q, q, q, opts) } }
	for want, call := range map[string]func(){
		"linear of float32[2,3], float32[5,4]": func() { nn.NewLinear(s, 4, 5).Forward(x) },
		"below 1":                              func() { nn.NewLinear(s, 0, 5) },
		"the parameter is nil":                 func() { new(nn.Linear).Forward(x) },
		"last axis's length":                   func() { nn.NewLayerNorm(s, 4).Forward(x) },
		"norm of int64[2]":                     func() { nn.NewRMSNorm(s, 2).Forward(ids) },
		"more than one row":                    func() { nn.NewBatchNorm(s, 3).Forward(x.At(0, 0)) },
		"index 3 is outside 0 to 2":            func() { nn.CrossEntropy(x, ids) },
		"index -1 is outside":                  func() { nn.CrossEntropy(x, sherd.From(s, []int{0, -1})) },
		"needs one target":                     func() { nn.CrossEntropy(x, ids.Unsqueeze(1)) },
		"indices must be integers":             func() { nn.NewEmbedding(s, 2, 2).Forward(x) },
		"unknown pooling":                      func() { nn.NewEmbedding(s, 4, 2).Pool(ids, nil, 9) },
		"the shapes differ":                    func() { nn.MSE(x, x.At(0, 0)) },
		"delta must be positive":               func() { nn.Huber(x, x, 0) },
		"[batch, position, head, size]":        func() { nn.Attention(x, x, x, nn.AttentionOptions{}) },
		"differ only in the size of a head":    func() { nn.Attention(q, q, q.Slice(2, 0, 1), nn.AttentionOptions{}) },
		"cap must be positive":                 attend(nn.AttentionOptions{Cap: -1}),
		"one sink for each query head":         attend(nn.AttentionOptions{Sinks: x}),
		"bools or floats":                      attend(nn.AttentionOptions{Mask: ids}),
		"here [1,2,2,2]":                       attend(nn.AttentionOptions{Mask: x}),
		"spans must be integers":               attend(nn.AttentionOptions{Spans: x}),
		"outside [0, 1)":                       attend(nn.AttentionOptions{Dropout: 1}),
		"size/2":                               func() { nn.NewRotary(ids, nn.RotaryFrequencies(6, 10)).Forward(q) },
		"positions must be integers":           func() { nn.NewRotary(x, nn.RotaryFrequencies(4, 10)) },
		"a tensor is nil":                      func() { nn.Rotary{}.Forward(q) },
		"the module is nil":                    func() { nn.Sequential{nil}.Forward(x) },
		"the hook is nil":                      func() { nn.AfterForward(s, &nn.Dropout{}, nil) },
		"the session is nil":                   func() { nn.Recompute(nil, x.Exp) },
	} {
		refuses(t, call, want, "layers_test.go:")
	}
}
