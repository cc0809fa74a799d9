package models_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

func TestExpertsSettingsAreRefusedByName(t *testing.T) {
	for fields, want := range map[string]string{
		`"mixtral", "num_local_experts": 4, "num_experts": 5`:                        "num_experts is 5, but num_local_experts is 4",
		`"mixtral", "num_experts_per_tok": 9`:                                        "experts for a token is 9",
		`"mixtral", "router_jitter_noise": 2`:                                        "router_jitter_noise is 2",
		`"mixtral", "output_router_logits": true, "router_aux_loss_coef": -1`:        "router_aux_loss_coef is -1",
		`"mixtral", "num_local_experts": 1000000`:                                    "number of experts is 1000000",
		`"qwen3_moe", "decoder_sparse_step": 0`:                                      "decoder_sparse_step is 0",
		`"qwen3_moe", "shared_expert_intermediate_size": 8`:                          "shared_expert_intermediate_size is 8",
		`"gpt_oss", "swiglu_limit": 5.0`:                                             "swiglu_limit is 5.0",
		`"deepseek_v3", "scoring_func": "softmax"`:                                   "scoring_func",
		`"deepseek_v3", "n_group": 7`:                                                "n_group is 7",
		`"deepseek_v3", "num_key_value_heads": 8`:                                    "num_key_value_heads is 8",
		`"qwen3_5_moe_text", "shared_expert_intermediate_size": 0, "num_experts": 8`: "shared_expert_intermediate_size is 0",
	} {
		dir := t.TempDir()
		writeFile(t, dir, "config.json", `{"model_type": `+fields+`}`)
		if _, err := models.ReadConfig(dir + "/config.json"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", fields, err, want)
		}
	}
}

// These have the fields of published files that transformers passes over.
func TestPublishedConfigsWithExpertsDrawNoWarning(t *testing.T) {
	for _, fields := range []string{
		`"deepseek_v3", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, "aux_loss_alpha": 0.001, "ep_size": 1,
			"moe_layer_freq": 1, "num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "seq_aux": true, "topk_method": "noaux_tc",
			"rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
			"original_max_position_embeddings": 4096}`,
		`"gpt_oss", "experts_per_token": 4, "initial_context_length": 4096, "swiglu_limit": 7.0, "router_aux_loss_coef": 0.9, "hidden_act": "silu"`,
		`"qwen3_moe", "max_window_layers": 48, "mlp_only_layers": [], "sliding_window": null, "use_sliding_window": false,
			"qkv_bias": false, "use_qk_norm": true, "shared_expert_intermediate_size": 0`,
		`"qwen3_5_moe_text", "attn_output_gate": true, "mlp_only_layers": [], "mtp_num_hidden_layers": 1`,
	} {
		dir := t.TempDir()
		writeFile(t, dir, "config.json", `{"model_type": `+fields+`}`)
		src, err := models.Open(t.Context(), dir+"/config.json", models.OpenOptions{Warn: func(text string) { t.Error(text) }})
		if err != nil || src.Config.Experts().Count == 0 || src.Config.Experts().Balance != 0 {
			t.Errorf("%s: %v", fields, err)
		}
	}
}

func TestPlainRotaryPositionsSurviveAnExportOfAFamilyThatStretchesByDefault(t *testing.T) {
	s, src := testkit.Open(t, sherd.Options{}), open(t, fixture("gpt_oss"))
	src.Config.Rotary = models.Rotary{Base: 30}
	m, err := src.Load(s)
	testkit.Must(t, err)
	if got := open(t, export(t, m)).Config.Rotary; got != src.Config.Rotary {
		t.Errorf("they became %+v", got)
	}
}

func TestTargetsChooseTheExpertsMatrices(t *testing.T) {
	for _, c := range []struct{ family, targets, want string }{
		{"mixtral", "w1 w3", "up_adapter"},
		{"mixtral", "w2 q_proj", "down_adapter"},
		{"mixtral", "w1", "w1 and w3 are one matrix"},
		{"gpt_oss", "gate_up_proj down_proj", "up_adapter down_adapter"},
		{"deepseek_v3", "shared_experts.down_proj", ""},
	} {
		_, m := load(t, fixture(c.family))
		if err := m.AddLoRA(models.LoRA{Rank: 2, Targets: strings.Fields(c.targets)}); err != nil {
			if c.want == "" || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%+v: %v", c, err)
			}
			continue
		}
		var got []string
		for _, p := range nn.NamedParams(m.Blocks[1]) {
			if name, ok := strings.CutPrefix(p.Name, "experts."); ok && strings.HasSuffix(name, ".a") {
				got = append(got, strings.TrimSuffix(name, ".a"))
			}
		}
		if !slices.Equal(got, strings.Fields(c.want)) {
			t.Errorf("%+v: the experts have %v", c, got)
		}
	}
}

func TestAdaptersOnExpertsTrainMergeAndLoadOnAnyRanks(t *testing.T) {
	for _, name := range testenv.Sample(2, []string{"gpt_oss", "deepseek_v3"}) {
		src, lora := open(t, fixture(name)), models.LoRA{Rank: 3, Dropout: 0.2, Targets: []string{"gate_up_proj", "experts.down_proj"}}
		want := readTensors(t, reference.trainAndExport(t, src, lora))
		closeTensors(t, readTensors(t, strategies[1].trainAndExport(t, src, lora)), want, 2e-5)

		s, m := load(t, fixture(name))
		testkit.Must(t, m.AddLoRA(lora))
		testkit.Must(t, train(s, m, 0, 1))
		adapter, merged := t.TempDir(), export(t, m)
		testkit.Must(t, m.ExportAdapter(adapter, models.ExportOptions{}))
		reopen := func() (*models.Source, error) {
			return models.Open(t.Context(), fixture(name), models.OpenOptions{Adapter: adapter})
		}
		src, err := reopen()
		testkit.Must(t, err)
		m, err = src.Load(s)
		testkit.Must(t, err)
		closeTensors(t, readTensors(t, export(t, m)), readTensors(t, merged), 0)

		config, err := os.ReadFile(adapter + "/adapter_config.json")
		testkit.Must(t, err)
		writeFile(t, adapter, "adapter_config.json", strings.Replace(string(config), `"target_parameters": [`, `"target_parameters": ["o_proj.weight",`, 1))
		if _, err := reopen(); err == nil || !strings.Contains(err.Error(), `target_parameters has "o_proj.weight"`) {
			t.Errorf("%s: an adapter on another parameter gives %v", name, err)
		}
	}
}

func TestExpertsInBFloat16AgreeWithFloat32(t *testing.T) {
	for _, name := range testenv.Sample(5, []string{"deepseek_v3", "mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"}) {
		s, m := load(t, fixture(name))
		ids, step := sherd.From(s, results(t, name).ids("ids"), rows, length), s.Compile(sherd.FullGraph())
		var losses []float32
		for _, dtype := range []sherd.DType{sherd.Float32, sherd.BFloat16} {
			loss, err := step.Run(func() (loss *sherd.Tensor) {
				s.Autocast(dtype, func() { loss = nextTokenLoss(m.Forward(models.Input{IDs: ids}), ids) })
				loss.Backward()
				return loss
			})
			testkit.Must(t, err)
			losses = append(losses, loss.Floats()...)
		}
		testkit.Close(t, fmt.Sprint("the loss of ", name), losses[1:], losses[:1], 1e-2)
	}
}
