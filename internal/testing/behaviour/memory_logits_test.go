package behaviour

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/nn"
)

// head is an output layer, and its input as a parameter so that its gradient can be compared too.
type head struct {
	s               *sherd.Session
	x, weight, bias *sherd.Param
	targets         []int32
}

const headRows, headLength, headWidth, headClasses = 3, 7, 8, 37

func (h *head) labels() *sherd.Tensor { return sherd.From(h.s, h.targets, headRows, headLength) }

func (h *head) logits() *sherd.Tensor { return nn.Project(h.x.Tensor().Tanh(), h.weight.Tensor()) }

func (h *head) loss(logits *sherd.Tensor) *sherd.Tensor { return nn.CrossEntropy(logits, h.labels()) }

func backward(loss *sherd.Tensor, others ...*sherd.Tensor) []*sherd.Tensor {
	loss.Backward()
	return append(others, loss)
}

func TestChunkedLogitsEqualWholeOnes(t *testing.T) {
	for _, c := range []struct {
		name      string
		whole     int // products that cannot be chunked
		products  int // for each chunk
		tolerance float64
		step      func(h *head) []*sherd.Tensor
	}{
		{name: "plain", products: 3, step: func(h *head) []*sherd.Tensor { return backward(h.loss(h.logits())) }},
		{name: "forward only", products: 1, step: func(h *head) (losses []*sherd.Tensor) {
			h.s.NoGrad(func() { losses = append(losses, nn.CrossEntropies(h.logits(), h.labels())) })
			return losses
		}},
		{name: "bias", products: 3, step: func(h *head) []*sherd.Tensor { return backward(h.loss(h.logits().Add(h.bias.Tensor()))) }},
		{name: "soft cap", products: 3, step: func(h *head) []*sherd.Tensor {
			return backward(h.loss(h.logits().DivScalar(3).Tanh().MulScalar(3)))
		}},
		{name: "padded classes", products: 3, step: func(h *head) []*sherd.Tensor { return backward(h.loss(h.logits().Slice(2, 0, 33))) }},
		{name: "weight by columns", products: 3, step: func(h *head) []*sherd.Tensor {
			return backward(h.loss(h.x.Tensor().MatMul(h.weight.Tensor().Reshape(headWidth, headClasses))))
		}},
		{name: "frozen weight", products: 2, step: func(h *head) []*sherd.Tensor {
			return backward(h.loss(nn.Project(h.x.Tensor(), h.weight.Tensor().Detach())))
		}},
		{name: "weighted rows", products: 3, step: func(h *head) []*sherd.Tensor {
			losses := nn.CrossEntropies(h.logits(), h.labels())
			return backward(losses.Mul(sherd.Arange(h.s, headLength).Cast(sherd.Float32)).Mean(), losses)
		}},
		{name: "two passes", products: 6, step: func(h *head) []*sherd.Tensor {
			return append(backward(h.loss(h.logits())), backward(h.loss(nn.Project(h.x.Tensor().Sin(), h.weight.Tensor())))...)
		}},
		{name: "two heads in one loss", products: 6, step: func(h *head) []*sherd.Tensor {
			return backward(h.loss(h.logits()).Add(h.loss(nn.Project(h.x.Tensor().Sin(), h.weight.Tensor()))))
		}},
		{name: "two losses of one head", products: 3, step: func(h *head) []*sherd.Tensor {
			logits := h.logits()
			return backward(h.loss(logits).Add(h.loss(logits.MulScalar(0.5))))
		}},
		{name: "the gradient needs the loss", products: 4, step: func(h *head) []*sherd.Tensor {
			return backward(h.loss(h.logits().Add(h.bias.Tensor())).Square())
		}},
		{name: "bfloat16", products: 3, tolerance: 1e-2, step: func(h *head) (results []*sherd.Tensor) {
			h.s.Autocast(sherd.BFloat16, func() { results = backward(h.loss(h.logits())) })
			return results
		}},
		{name: "the logits are returned", whole: 1, products: 3, step: func(h *head) []*sherd.Tensor {
			logits := h.logits()
			return backward(h.loss(logits), logits.Detach())
		}},
		{name: "rows mix", whole: 3, step: func(h *head) []*sherd.Tensor { return backward(h.loss(h.logits().Flip(1))) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			run := func(options ...sherd.CompileOption) (values [][]float32, products int) {
				s := testkit.Open(t, sherd.Options{Seed: 3})
				h := &head{
					s: s, x: sherd.NewParam(s, sherd.Normal(1), headRows, headLength, headWidth),
					weight: sherd.NewParam(s, sherd.Normal(0.5), headClasses, headWidth), bias: sherd.NewParam(s, sherd.Normal(1), headClasses),
				}
				for i := range int32(headRows * headLength) {
					h.targets = append(h.targets, i*5%33)
				}
				h.targets[4] = nn.Ignore
				var dump strings.Builder
				f := s.Compile(append(options, sherd.DumpPasses(&dump))...)
				for range 2 { // the second call adds to gradients that exist
					dump.Reset()
					f.Reset()
					results, err := f.RunAll(func() []*sherd.Tensor { return c.step(h) })
					testkit.Must(t, err)
					for _, result := range append(results, h.x.Grad(), h.weight.Grad(), h.bias.Grad()) {
						if result != nil {
							values = append(values, result.Floats())
						}
					}
				}
				_, chunked, _ := strings.Cut(dump.String(), "== after chunk")
				chunked, _, _ = strings.Cut(chunked, "== after")
				return values, strings.Count(chunked, "= matmul")
			}
			want, _ := run(sherd.WithBackend(sherd.Eager))
			const chunks = 4 // of 6, 6, 6 and 3 rows
			got, products := run(stressMemory(chunks - 2))
			if products != c.whole+chunks*c.products || len(got) != len(want) {
				t.Fatalf("there are %d products and %d results", products, len(got))
			}
			for i := range want {
				testkit.Close(t, fmt.Sprint("result ", i), got[i], want[i], max(c.tolerance, 2e-6))
			}
		})
	}
}

func TestLargeLogitsAreChunkedWithNoBudget(t *testing.T) {
	const rows, width, classes = 1 << 14, 64, 1 << 15
	for name, lossOf := range map[string]func(logits, targets *sherd.Tensor) *sherd.Tensor{
		"cross-entropy": nn.CrossEntropy,
		"scoring":       nn.CrossEntropy,
		"no softmax":    func(y, _ *sherd.Tensor) *sherd.Tensor { return y.Abs().Mean() },
		"sums over sequences": func(y, targets *sherd.Tensor) *sherd.Tensor {
			return nn.CrossEntropies(y, targets).Reshape(4, -1).Sum(1).Softplus().Sum()
		},
	} {
		s := testkit.Open(t, sherd.Options{Device: "cpu", Fake: true})
		layer := nn.NewLinear(s, width, classes)
		plan, err := s.Plan(func() error {
			_, err := s.Compile().Run(func() *sherd.Tensor {
				x := sherd.From(s, make([]float32, rows*width), rows, width)
				loss := lossOf(layer.Forward(x), sherd.From(s, make([]int32, rows)))
				if name != "scoring" {
					loss.Backward()
				}
				return loss.Detach()
			})
			return err
		})
		testkit.Must(t, err)
		if plan.PeakBytes > rows*classes*4/8 || plan.RecomputedBytes > 0 {
			t.Errorf("%s:\n%s", name, plan)
		}
	}
}

func TestLargeLogitsOfFewRowsAreChunkedToo(t *testing.T) {
	const rows, width, classes = 256, 64, 150_000
	for _, device := range []string{"cpu", "cuda"} {
		s := testkit.Open(t, sherd.Options{Device: device, Fake: true})
		layer := nn.NewLinear(s, width, classes)
		plan, err := s.Plan(func() error {
			_, err := s.Compile().Run(func() *sherd.Tensor {
				nn.CrossEntropy(layer.Forward(sherd.From(s, make([]float32, rows*width), rows, width)), sherd.From(s, make([]int32, rows))).Backward()
				return nil
			})
			return err
		})
		testkit.Must(t, err)
		if plan.Parts.Activations >= rows*classes*4*3/4 {
			t.Errorf("%s:\n%s", device, plan)
		}
	}
}
