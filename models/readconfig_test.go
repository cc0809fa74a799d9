package models_test

import (
	"math"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
)

func TestWhatAFamilyCannotDoIsRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		`"gemma2", "use_bidirectional_attention": true`:                   "use_bidirectional_attention is true",
		`"gemma2", "final_logit_softcapping": -1`:                         "final_logit_softcapping is -1, but must be above zero",
		`"gemma3_text", "rope_parameters": {"rope_theta": 5}`:             "rope_parameters.rope_theta is 5",
		`"gemma4_text", "use_bidirectional_attention": "all"`:             `use_bidirectional_attention is "all"`,
		`"gemma4_text", "per_layer_config": {"5": {"sliding_window": 3}}`: "sets sliding_window",
		`"gemma4_text", "num_kv_shared_layers": 28`:                       "no earlier layer has keys",
		`"granite", "logits_scaling": "high"`:                             "must be a number",
		`"ministral3", "rope_parameters": {"rope_theta": 5}`:              "llama_4_scaling_beta",
		`"olmo2", "clip_qkv": 8`:                                          "clip_qkv is 8",
		`"phi3", "rope_scaling": {"type": "su", "short_factor": [1]}`:     "long_factor is missing",
		`"phi3", "auto_map": {"AutoConfig": "mine.OtherConfig"}`:          "auto_map",
		`"smollm3", "no_rope_layers": [1]`:                                "no_rope_layers needs",
		`"mistral3", "text_config": {"model_type": "bert"}`:               `text_config.model_type is "bert"`,
		`"gemma3", "text_config": {"hidden_activation": "prelu"}`:         `text_config.hidden_activation is "prelu"`,
		`"mixtral", "sliding_window": 0`:                                  "sliding_window must be in use, and above zero",
		`"lfm2", "rope_scaling": {"type": "yarn", "attention_factor": 0}`: "attention_factor is 0",
		`"lfm2", "use_pos_enc": false`:                                    "use_pos_enc is false",
		`"qwen3_5_text", "output_gate_type": "sigmoid"`:                   `output_gate_type is "sigmoid"`,
		`"gemma3", "quantization_config": {"quant_method": "gptq"}`:       `quant_method is "gptq"`,
	} {
		_, err := models.ReadConfig(writeFile(t, t.TempDir(), "config.json", `{"model_type": `+text+"}"))
		wantError(t, err, want)
	}
}

// These have the fields that published files add to those of transformers' classes, or spell in an older way.
func TestTheExtrasOfPublishedConfigsDrawNoWarning(t *testing.T) {
	factors := "[" + strings.Repeat("1.5, ", 47) + "1]"
	for _, text := range []string{
		`"phi3", "num_attention_heads": 24, "partial_rotary_factor": 0.75, "max_position_embeddings": 131072, "sliding_window": 262144,
			"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config", "AutoTokenizer": "Xenova/gpt-4o"}, "attention_bias": false,
			"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": false, "mlp_bias": false, "embd_pdrop": 0.0,
			"rope_scaling": {"type": "longrope", "short_factor": ` + factors + `, "long_factor": ` + factors + `}`,
		`"gemma2", "cache_implementation": "hybrid", "hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096, "eos_token_id": [1, 107]`,
		`"gemma3_text", "cache_implementation": "hybrid", "attn_logit_softcapping": null, "rope_scaling": null, "sliding_window_pattern": 6`,
		`"gemma3", "boi_token_index": 255999, "text_config": {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}`,
		`"gemma4", "text_config": {"expert_intermediate_size": null, "num_experts": null, "num_global_key_value_heads": null,
			"use_bidirectional_attention": null, "num_kv_shared_layers": 20}`,
		`"smollm3", "max_window_layers": 28, "pretraining_tp": 2, "sliding_window": null, "use_sliding_window": false`,
		`"ministral", "architectures": ["MinistralForCausalLM"], "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]`,
		`"qwen2", "use_sliding_window": false, "sliding_window": 0`,
		`"olmo3", "rope_theta": 500000, "rope_scaling": {"rope_type": "yarn", "attention_factor": 1.2, "beta_fast": 32, "factor": 8.0}`,
		`"mistral3", "quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null},
			"text_config": {"model_type": "ministral3", "rope_parameters": {"type": "yarn", "rope_type": "yarn", "factor": 16.0,
			"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384}}`,
	} {
		path := writeFile(t, t.TempDir(), "mine.json", `{"model_type": `+text+"}")
		_, err := models.Open(t.Context(), path, models.OpenOptions{Warn: func(message string) { t.Error(message) }})
		testkit.Must(t, err)
	}
}

func TestRotaryAnglesServeAnyModel(t *testing.T) {
	s := testkit.Open(t, sherd.Options{})
	kind := models.Rotary{
		Base: 10, Kind: "longrope", OriginalPositions: 2, Amplitude: 3, Part: 0.5,
		PairFactors: &models.PairFactors{Short: []float64{1}, Long: []float64{4}},
	}
	// Of three packed examples, only the second is long.
	positions, rates := []int64{0, 1, 0, 1, 2, 0, 1}, []float64{1, 1, 0.25, 0.25, 0.25, 1, 1}
	var want []float32
	for i, position := range positions {
		sin, cos := math.Sincos(float64(position) * rates[i])
		want = append(want, float32(3*(cos-sin)), float32(3*(cos+sin)), 1, 1)
	}
	got := kind.Angles(sherd.From(s, positions), 4).Forward(sherd.Ones(s, sherd.Float32, 1, len(positions), 1, 4))
	testkit.Close(t, "turned", got.Floats(), want, 1e-6)
	wantError(t, sherd.Try(func() { kind.Angles(sherd.From(s, positions), 8) }), "each of the 2 pairs")
}
