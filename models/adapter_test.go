package models_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

func loadAdapted(t *testing.T, base, adapter string) (*sherd.Session, *models.Model) {
	t.Helper()
	src, err := models.Open(t.Context(), base, models.OpenOptions{Adapter: adapter})
	testkit.Must(t, err)
	s := testkit.Open(t, sherd.Options{})
	m, err := src.Load(s)
	testkit.Must(t, err)
	return s, m
}

func exportAdapter(t *testing.T, m *models.Model) string {
	dir := t.TempDir()
	testkit.Must(t, m.ExportAdapter(dir, models.ExportOptions{}))
	return dir
}

func stepSGD(t *testing.T, s *sherd.Session, m *models.Model, tokens []int32) {
	nn.SetTraining(m, false)
	sgd := optim.NewSGD(nn.Params(m))
	sgd.LR = 0.1
	testkit.Must(t, s.Scope(func() {
		ids := sherd.From(s, tokens, 1, len(tokens))
		nextTokenLoss(m.Forward(models.Input{IDs: ids}), ids).Backward()
		sgd.Step()
	}))
}

// testdata/make_adapters.py made these with peft.
func TestAdaptersOfPeftComputeAndTrainAsThere(t *testing.T) {
	dirs, _ := filepath.Glob("testdata/adapters/*")
	if len(dirs) == 0 {
		t.Fatal("there are no adapters")
	}
	for _, dir := range dirs {
		t.Run(filepath.Base(dir), func(t *testing.T) {
			want := readTensors(t, dir, "results.safetensors")
			ids := want.ids("ids")
			s, m := loadAdapted(t, "", dir)
			testkit.Close(t, "logits", logitsOf(t, s, m, ids), want["logits"], 2e-5)
			stepSGD(t, s, m, ids)
			testkit.Close(t, "trained logits", logitsOf(t, s, m, ids), want["trained_logits"], 5e-5)
			s, merged := load(t, export(t, m))
			testkit.Close(t, "merged logits", logitsOf(t, s, merged, ids), want["trained_logits"], 5e-5)
			s, again := loadAdapted(t, "", exportAdapter(t, m))
			testkit.Close(t, "logits of the exported adapter", logitsOf(t, s, again, ids), want["trained_logits"], 5e-5)
		})
	}
}

// savedModules trains a step with modules beside the adapters, in tied and untied models.
func savedModules(t *testing.T, each func(base string, m *models.Model, ids []int32, logits []float32)) {
	ids := []int32{3, 1, 4, 1, 5, 9}
	for _, c := range [][]string{{"llama", "embed_tokens", "lm_head"}, {"llama", "lm_head", "norm"}, {"qwen3", "embed_tokens"}, {"gpt2", "lm_head", "ln_f"}} {
		s, m := load(t, fixture(c[0]))
		testkit.Must(t, m.AddLoRA(models.LoRA{Rank: 4, RankStabilized: true, ModulesToSave: c[1:]}))
		stepSGD(t, s, m, ids)
		each(fixture(c[0]), m, ids, logitsOf(t, s, m, ids))
	}
}

func TestSavedModulesAreTrainedAndComeBack(t *testing.T) {
	savedModules(t, func(base string, m *models.Model, ids []int32, logits []float32) {
		dir := exportAdapter(t, m)
		s, again := loadAdapted(t, base, dir)
		testkit.Close(t, "logits", logitsOf(t, s, again, ids), logits, 0)
		if again.Config().Tied != open(t, base).Config.Tied {
			t.Errorf("%s: the tying has changed", base)
		}
		for name, p := range map[string]*models.Model{"new": m, "loaded": again} {
			whole := 0
			for _, each := range nn.NamedParams(p) {
				if !each.Value.Frozen() && (each.Name == "tokens.weight" || each.Name == "head.weight") {
					whole++
				}
			}
			if whole == 0 {
				t.Errorf("%s: the %s adapter trains no table", base, name)
			}
		}
	})
	_, m := load(t, fixture("llama"))
	wantError(t, m.AddLoRA(models.LoRA{Rank: 1, ModulesToSave: []string{"q_proj"}}), `"q_proj"; there are embed_tokens, input_layernorm, lm_head`)
}

// adaptedTables is savedModules for adapters on the embedding, the output layer and routers.
func adaptedTables(t *testing.T, each func(base string, m *models.Model, ids []int32, logits []float32)) {
	ids := []int32{3, 1, 4, 1, 5, 9}
	for _, c := range [][]string{
		{"llama", "all-linear", "embed_tokens", "lm_head"}, {"qwen3", "embed_tokens"}, {"gpt2", "c_attn", "lm_head"},
		{"mixtral", "w2", "gate", "embed_tokens", "lm_head"}, {"gemma4_experts", "proj"}, {"gemma4_text", "per_layer_model_projection"},
	} {
		s, m := load(t, fixture(c[0]))
		testkit.Must(t, m.AddLoRA(models.LoRA{Rank: 2, Targets: c[1:]}))
		before := logitsOf(t, s, m, ids)
		stepSGD(t, s, m, ids)
		logits := logitsOf(t, s, m, ids)
		if slices.Equal(logits, before) {
			t.Errorf("%v: nothing was trained", c)
		}
		each(fixture(c[0]), m, ids, logits)
	}
}

func TestAdaptersOnTablesAreMergedAndComeBack(t *testing.T) {
	adaptedTables(t, func(base string, m *models.Model, ids []int32, logits []float32) {
		s, merged := load(t, export(t, m))
		testkit.Close(t, base+": merged logits", logitsOf(t, s, merged, ids), logits, 5e-5)
		s, again := loadAdapted(t, base, exportAdapter(t, m))
		testkit.Close(t, base+": logits", logitsOf(t, s, again, ids), logits, 1e-6)
	})
}

func TestPeftLoadsSavedModulesAndAdaptedTables(t *testing.T) {
	peft := startOracle(t)
	check := func(base string, m *models.Model, ids []int32, logits []float32) {
		peft.check(t, base, exportAdapter(t, m), ids, logits)
	}
	savedModules(t, check)
	adaptedTables(t, check)
}

// The base has no weights, so each refusal comes before any would be read.
func TestBadAdaptersAreRefusedByName(t *testing.T) {
	base := t.TempDir()
	shape, err := os.ReadFile(filepath.Join(fixture("llama"), "config.json"))
	testkit.Must(t, err)
	writeFile(t, base, "config.json", string(shape))
	const good = "testdata/adapters/patterns"
	config, err := os.ReadFile(filepath.Join(good, "adapter_config.json"))
	testkit.Must(t, err)
	dir := t.TempDir()
	testkit.Must(t, os.CopyFS(dir, os.DirFS(good)))
	for fields, want := range map[string]string{
		`"use_dora": true`:                        "adapter_config.json: use_dora is true, which is not implemented; peft's merge_and_unload",
		`"bias": "all"`:                           `bias is "all"`,
		`"lora_bias": true`:                       "lora_bias",
		`"peft_type": "IA3"`:                      "peft_type",
		`"task_type": "TOKEN_CLS"`:                "task_type",
		`"init_lora_weights": "pissa_niter_4"`:    "init_lora_weights",
		`"trainable_token_indices": [1]`:          "trainable_token_indices",
		`"layer_replication": [[0, 1]]`:           "layer_replication",
		`"use_next_year": {"a": 1}`:               "use_next_year",
		`"r": "2"`:                                `r is "2", but must be a whole number`,
		`"r": 4`:                                  "has the shape [2 ",
		`"rank_pattern": {"v_proj": 0}`:           "the rank is 0",
		`"lora_dropout": 1`:                       "dropout rate 1",
		`"target_modules": "("`:                   "target_modules has a pattern that cannot be read",
		`"target_modules": ["c_attn"]`:            "names no linear layer",
		`"target_modules": ["q_proj"]`:            "for which target_modules has no place",
		`"target_modules": "all-linear"`:          "it lacks base_model.model.model.layers.0.self_attn.o_proj.lora_A.weight",
		`"target_modules": ["q_proj", "lm_head"]`: "it lacks base_model.model.lm_head.lora_A.weight",
		`"modules_to_save": ["lm_head"]`:          "it lacks base_model.model.lm_head.weight",
		`"inference_mode": false`:                 "has no model.safetensors",
	} {
		writeFile(t, dir, "adapter_config.json", strings.TrimSuffix(string(config), "}\n")+", "+fields+"}")
		_, err := models.Open(t.Context(), base, models.OpenOptions{Adapter: dir})
		wantError(t, err, want)
	}
	_, err = models.Open(t.Context(), "micro", models.OpenOptions{Adapter: good})
	wantError(t, err, "fresh weights")
	_, err = models.Open(t.Context(), "", models.OpenOptions{Adapter: base})
	wantError(t, err, "not an adapter's folder")
}

func TestAnAdapterOfAMultimodalModelComesBack(t *testing.T) {
	base, ids := wrap(t, "mistral", `"model_type": "mistral3"`), []int32{3, 1, 4, 1, 5, 9}
	s, m := load(t, base)
	testkit.Must(t, m.AddLoRA(models.LoRA{Rank: 2, ModulesToSave: []string{"embed_tokens", "lm_head"}}))
	stepSGD(t, s, m, ids)
	dir := exportAdapter(t, m)
	loaded, again := loadAdapted(t, "", dir)
	testkit.Close(t, "logits", logitsOf(t, loaded, again, ids), logitsOf(t, s, m, ids), 0)
	closeTensors(t, readTensors(t, exportAdapter(t, again), "adapter_model.safetensors"), readTensors(t, dir, "adapter_model.safetensors"), 0)
}
