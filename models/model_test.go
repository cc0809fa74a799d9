package models_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// gradients replaces each weight with its gradient, so that an export lays them out as transformers does.
func gradients(t *testing.T, m *models.Model) tensors {
	for _, p := range nn.Params(m) {
		if !p.Frozen() {
			p.SetLocal(p.Grad())
		}
	}
	return readTensors(t, export(t, m))
}

func TestLogitsAndGradientsAreThoseOfTransformers(t *testing.T) {
	for i, name := range fixtureNames(t) {
		stances := []sherd.Stance{sherd.DefaultStance, sherd.ForceEager}
		for _, stance := range testenv.Effort(stances[i%2:][:1], stances) {
			t.Run(fmt.Sprint(name, "/", stance), func(t *testing.T) {
				s, m := load(t, fixture(name))
				want := results(t, name)
				s.SetStance(stance)
				logits, err := s.Compile(sherd.FullGraph()).Run(func() *sherd.Tensor {
					ids := sherd.From(s, want.ids("ids"), rows, length)
					logits := m.Forward(models.Input{IDs: ids})
					nextTokenLoss(logits, ids).Backward()
					return logits
				})
				testkit.Must(t, err)
				testkit.Close(t, "logits", logits.Floats(), want["logits"], 2e-5)
				closeTensors(t, gradients(t, m), readTensors(t, fixture(name), "gradients.safetensors"), 1e-5)
			})
		}
	}
}

func TestPackedExamplesDoNotSeeEachOther(t *testing.T) {
	for _, name := range []string{"gpt2", "llama3", "mistral", "qwen2-window", "qwen3-yarn"} {
		t.Run(name, func(t *testing.T) {
			s, m := load(t, fixture(name))
			want := results(t, name)
			var positions, starts []int32
			for i := range int32(rows * length) {
				positions, starts = append(positions, i%length), append(starts, i-i%length)
			}
			logits, err := s.Compile(sherd.FullGraph()).Run(func() *sherd.Tensor {
				row := func(values []int32) *sherd.Tensor { return sherd.From(s, values, 1, rows*length) }
				ids := row(want.ids("ids"))
				logits := m.Forward(models.Input{IDs: ids, Positions: row(positions), Starts: row(starts)})
				nextTokenLoss(logits.Reshape(rows, length, vocab), ids.Reshape(rows, length)).Backward()
				return logits
			})
			testkit.Must(t, err)
			testkit.Close(t, "logits", logits.Floats(), want["logits"], 2e-5)
			closeTensors(t, gradients(t, m), readTensors(t, fixture(name), "gradients.safetensors"), 1e-5)
		})
	}
}

func TestOneRowOfAnyLengthGivesTheLogitsOfItsExamples(t *testing.T) {
	for _, name := range []string{"gpt2", "mistral", "qwen2-window", "qwen3-yarn"} {
		t.Run(name, func(t *testing.T) {
			s, m := load(t, fixture(name))
			want, step := results(t, name), s.Compile(sherd.FullGraph())
			// Attention is causal, so the start of a row has the logits that it has in the whole row.
			for _, lengths := range [][]int{{3, 1}, {length, length}, {7, length - 1}} {
				var ids, positions, scored []int32
				var logits []float32
				for row, n := range lengths {
					for i := range n {
						if at := row*length + i; i%3 != 1 {
							scored, logits = append(scored, int32(len(ids))), append(logits, want["logits"][at*vocab:][:vocab]...)
						}
						ids, positions = append(ids, want.ids("ids")[row*length+i]), append(positions, int32(i))
					}
				}
				got, err := step.Run(func() *sherd.Tensor {
					tokens := s.Rows(len(ids), 50)
					return m.Forward(models.Input{
						IDs: sherd.FromRows(tokens, ids).Unsqueeze(0), Positions: sherd.FromRows(tokens, positions).Unsqueeze(0),
						Lengths: lengths, Scored: sherd.FromRows(s.Rows(len(scored), 30), scored),
					}).Detach()
				})
				testkit.Must(t, err)
				testkit.Close(t, fmt.Sprint(lengths), got.Floats(), logits, 2e-5)
				s.SetStance(sherd.FailOnRecompile)
			}
		})
	}
}

func TestBFloat16ProductsKeepAFloat32Stream(t *testing.T) {
	for _, name := range []string{"gpt2", "qwen3"} {
		s, m := load(t, fixture(name))
		want, seen := results(t, name), 0
		for _, b := range m.Blocks {
			nn.AfterForward(s, b, func(x, y *sherd.Tensor) *sherd.Tensor {
				seen++
				if x.DType() != sherd.Float32 || y.DType() != sherd.Float32 {
					t.Errorf("%s: a block turns %s into %s", name, x.DType(), y.DType())
				}
				return nil
			})
		}
		s.Autocast(sherd.BFloat16, func() {
			logits := m.Forward(models.Input{IDs: sherd.From(s, want.ids("ids"), rows, length)})
			if logits.DType() != sherd.BFloat16 || seen != len(m.Blocks) {
				t.Errorf("%s: the logits are %s, and %d hooks ran", name, logits.DType(), seen)
			}
			testkit.Close(t, name, logits.Floats(), want["logits"], 0.05)
		})
	}
}

func TestEachDropoutRateTakesEffectOnlyInTraining(t *testing.T) {
	want := results(t, "gpt2")
	ids, plain := want.ids("ids")[:length], want["logits"][:length*vocab]
	for i := range 3 {
		s, src := testkit.Open(t, sherd.Options{}), open(t, fixture("gpt2"))
		c := &src.Config
		c.SetDropout(0)
		*[]*float64{&c.EmbeddingDropout, &c.ResidualDropout, &c.AttentionDropout}[i] = 0.5
		m, err := src.Load(s)
		testkit.Must(t, err)
		nn.SetTraining(m, true)
		if slices.Equal(logitsOf(t, s, m, ids), logitsOf(t, s, m, ids)) {
			t.Errorf("rate %d drops nothing", i)
		}
		nn.SetTraining(m, false)
		testkit.Close(t, "logits", logitsOf(t, s, m, ids), plain, 2e-5)
	}
}

func TestBadInputIsAnError(t *testing.T) {
	s, m := load(t, fixture("gpt2"))
	ids := sherd.Zeros(s, sherd.Int32, 1, 4)
	for want, in := range map[string]models.Input{
		"no IDs":                 {},
		"not float32[1,4]":       {IDs: ids.Cast(sherd.Float32)},
		"not int32[4]":           {IDs: ids, Positions: ids.Reshape(4)},
		"41 tokens, but the mod": {IDs: sherd.Zeros(s, sherd.Int32, 1, 41)},
		"Lengths needs":          {IDs: ids, Lengths: []int{4}},
		"have 3 positions":       {IDs: ids, Positions: ids, Lengths: []int{1, 2}},
		"Scored must be":         {IDs: ids, Scored: ids},
		"99":                     {IDs: sherd.Full(s, sherd.Int32, 99, 1, 4)},
	} {
		wantError(t, s.Scope(func() { m.Forward(in).Floats() }), want)
	}
}

// With SHERD_TEST_DEVICE, this compares a GPU with the CPU's float32.
func TestGradientsInBFloat16AreNearThoseOfTransformers(t *testing.T) {
	for _, name := range testenv.Sample(7, fixtureNames(t)) {
		t.Run(name, func(t *testing.T) {
			s, m := load(t, fixture(name))
			_, err := s.Compile(sherd.FullGraph()).Run(func() *sherd.Tensor {
				ids := sherd.From(s, results(t, name).ids("ids"), rows, length)
				s.Autocast(sherd.BFloat16, func() { nextTokenLoss(m.Forward(models.Input{IDs: ids}), ids).Backward() })
				return nil
			})
			testkit.Must(t, err)
			got, frozen := gradients(t, m), readTensors(t, fixture(name))
			var all, allWanted []float32
			for tensor, want := range readTensors(t, fixture(name), "gradients.safetensors") {
				if !slices.Equal(want, frozen[tensor]) {
					all, allWanted = append(all, got[tensor]...), append(allWanted, want...)
				}
			}
			if share := shareApart(all, allWanted); !(share < 0.05) {
				t.Errorf("the gradients differ by %.2g of their norm", share)
			}
		})
	}
}

func TestCappedOrScaledLogitsAreStillMadeInChunks(t *testing.T) {
	const tokens, vocab = 2048, 1 << 17
	for _, name := range []string{"gemma2", "granite"} {
		s, c := testkit.Open(t, sherd.Options{Fake: true}), open(t, fixture(name)).Config
		c.Vocab = vocab
		m, err := models.New(s, c)
		testkit.Must(t, err)
		plan, err := s.Plan(func() error {
			_, err := s.Compile(sherd.FullGraph()).Run(func() *sherd.Tensor {
				ids := sherd.From(s, make([]int32, tokens), 1, tokens)
				s.Autocast(sherd.BFloat16, func() { nn.CrossEntropy(m.Forward(models.Input{IDs: ids}), ids).Backward() })
				return nil
			})
			return err
		})
		if err != nil || plan.PeakBytes >= 2*tokens*vocab {
			t.Errorf("%s holds all its logits (%v):\n%v", name, err, plan)
		}
	}
}
