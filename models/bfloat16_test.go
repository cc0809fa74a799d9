package models_test

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// The heads are as large as published ones, and the tokens so many that a GPU takes the kernels that it takes for those.
const sizedFields = `"hidden_size": 256, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
	"vocab_size": 200, "initializer_range": 0.05, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2`

const slidingThenFull = `, "sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"]`

var sizedFamilies = map[string]string{
	"gemma2":      slidingThenFull + `, "head_dim": 256, "attn_logit_softcapping": 2.0`,
	"gemma3_text": slidingThenFull + `, "head_dim": 256`,
	"gemma4_text": slidingThenFull + `, "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 200`,
	// For its sinks. Every token takes all experts, so that rounding changes no choice.
	"gpt_oss":    slidingThenFull + `, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4`,
	"granite":    `, "attention_multiplier": 0.1, "residual_multiplier": 0.5`,
	"lfm2":       `, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": false`,
	"ministral3": `, "head_dim": 128`,
	"mistral":    `, "head_dim": 128, "sliding_window": 150`,
	"olmo2":      ``,
	"olmo3":      slidingThenFull,
	"phi3":       ``,
	"qwen3_5_text": `, "head_dim": 256, "layer_types": ["linear_attention", "full_attention"],
		"linear_num_key_heads": 2, "linear_num_value_heads": 4`,
	"smollm3": `, "no_rope_layers": [1, 0]`,
}

// trainPacked takes three steps, and returns their losses and the first one's gradients.
func trainPacked(t *testing.T, c models.Config, device string, dtype sherd.DType) (losses []float32, grads map[string][]float32) {
	s := testkit.Open(t, sherd.Options{Device: device})
	m, err := models.New(s, c)
	testkit.Must(t, err)
	for _, p := range nn.NamedParams(m) {
		// This family does not scale its scores, so with gains of 1 each softmax would be saturated, and magnify rounding.
		if c.Family == models.Gemma4 && strings.HasSuffix(p.Name, "query_norm.weight") {
			p.Value.SetLocal(p.Value.Tensor().MulScalar(0.05))
		}
		// Here the attention's input has a DeltaNet's rounding, which full gains would magnify in the same way. They are 1 plus the weight.
		if c.Family == models.Qwen35 && strings.HasSuffix(p.Name, "query_norm.weight") {
			p.Value.SetLocal(p.Value.Tensor().AddScalar(-0.75))
		}
		// A fresh DeltaNet forgets all within a few tokens, and so would hardly try its state.
		if strings.HasSuffix(p.Name, "step_bias") {
			p.Value.SetLocal(p.Value.Tensor().MulScalar(-6))
		}
	}
	lengths, rng := []int{330, 1, 45, 264, 130}, rand.New(rand.NewPCG(1, 2))
	if testkit.Device() == "" {
		lengths = []int{160, 1, 45}
	}
	var ids, targets, positions []int32
	for _, n := range lengths {
		for i := range n {
			id := 3 + rng.Int32N(190)
			ids, targets, positions = append(ids, id), append(targets, id%7), append(positions, int32(i))
		}
	}
	step, opt, grads := s.Compile(sherd.FullGraph()), optim.NewAdamW(nn.Params(m)), map[string][]float32{}
	opt.LR = 1e-4
	for i := range 3 {
		loss, err := step.Run(func() (loss *sherd.Tensor) {
			row := func(values []int32) *sherd.Tensor { return sherd.From(s, values, 1, len(values)) }
			s.Autocast(dtype, func() {
				loss = nn.CrossEntropy(m.Forward(models.Input{IDs: row(ids), Positions: row(positions), Lengths: lengths}), row(targets))
			})
			loss.Backward()
			return loss
		})
		testkit.Must(t, err)
		losses = append(losses, loss.Floats()...)
		for _, p := range nn.NamedParams(m) {
			if i == 0 && !p.Value.Frozen() {
				grads[p.Name] = p.Value.Grad().Floats()
			}
		}
		testkit.Must(t, s.Scope(opt.Step))
	}
	return losses, grads
}

// shareApart is the norm of a difference, over that of what is wanted.
func shareApart(got, want []float32) float64 {
	var apart, size float64
	for i, x := range want {
		apart, size = apart+math.Pow(float64(got[i]-x), 2), size+math.Pow(float64(x), 2)
	}
	return math.Sqrt(apart / size)
}

// The fixtures hold the CPU's float32 to transformers. This holds bfloat16 to that, on SHERD_TEST_DEVICE, tensor by tensor.
func TestBFloat16TrainsAsFloat32AtSize(t *testing.T) {
	for _, family := range testenv.Sample(11, slices.Sorted(maps.Keys(sizedFamilies))) {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			c, err := configOf(t, `"model_type": "`+family+`", `+sizedFields+sizedFamilies[family])
			testkit.Must(t, err)
			wantLosses, want := trainPacked(t, c, "cpu", sherd.Float32)
			losses, got := trainPacked(t, c, "", sherd.BFloat16)
			testkit.Close(t, "the losses", losses, wantLosses, 3e-3)
			if !(losses[2] < losses[0]-0.05) {
				t.Errorf("the losses are %v", losses)
			}
			// On a GPU's longer examples, the CPU's own bfloat16 shows how much rounding there is.
			rounded := want
			if testkit.Device() != "" {
				_, rounded = trainPacked(t, c, "cpu", sherd.BFloat16)
			}
			for name := range want {
				most := 0.025
				if len(want[name]) <= 4 { // each is a sum over all tokens, which may happen to cancel
					most = 0.1
				}
				if share := shareApart(got[name], want[name]); !(share < max(most, 1.5*shareApart(rounded[name], want[name]))) {
					t.Errorf("the gradient of %s differs by %.2g of its norm", name, share)
				}
			}
		})
	}
}
