package models_test

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

func TestConfigsAreRefusedByName(t *testing.T) {
	const llama, gpt2, qwen = `{"model_type": "llama", `, `{"model_type": "gpt2", `, `{"model_type": "qwen3", `
	for text, want := range map[string]string{
		`{"model_type": "bert"}`:   `model_type is "bert", which is not implemented; there are `,
		`{}`:                       "model_type is missing",
		`[1]`:                      "does not hold a JSON object",
		"{\n\"a\": 1,\n}":          "config.json:3:",
		strings.Repeat("[", 1<<20): "depth",
		strings.Repeat(" ", 5<<20): "more than 4 MiB",

		llama + `"hidden_size": "wide"}`:                                `hidden_size is "wide", but must be a whole number`,
		llama + `"num_attention_heads": 0}`:                             "num_attention_heads is 0",
		llama + `"num_key_value_heads": 5}`:                             "32 heads do not divide among 5",
		llama + `"head_dim": 7}`:                                        "even head size",
		llama + `"hidden_act": "prelu"}`:                                `hidden_act is "prelu"`,
		llama + `"attention_dropout": 1}`:                               "dropout rate 1",
		llama + `"eos_token_id": "</s>"}`:                               "eos_token_id",
		llama + `"rope_scaling": {"rope_type": "axial"}}`:               `rope_scaling.rope_type is "axial"`,
		llama + `"rope_scaling": {"type": "llama3", "factor": 8}}`:      "rope_scaling.low_freq_factor is missing",
		llama + `"rope_scaling": {"type": "linear", "factor": 0}}`:      "rotary factor 0",
		llama + `"rope_parameters": {"mrope_section": [1, 2]}}`:         "rope_parameters.mrope_section is [1,2]",
		llama + `"rope_parameters": {"partial_rotary_factor": 0.5}}`:    "partial_rotary_factor is 0.5",
		llama + `"partial_rotary_factor": 0.25}`:                        "partial_rotary_factor is 0.25",
		llama + `"rope_interleaved": true}`:                             "rope_interleaved is true",
		llama + `"sliding_window": 128}`:                                "sliding_window is 128",
		llama + `"quantization_config": {"quant_method": "awq"}}`:       "quantization_config",
		llama + `"auto_map": {"AutoModel": "custom.Model"}}`:            "auto_map",
		llama + `"final_logit_softcapping": 30}`:                        "final_logit_softcapping",
		llama + `"is_causal": false}`:                                   "is_causal",
		llama + `"architectures": ["LlamaForTokenClassification"]}`:     "LlamaForTokenClassification",
		gpt2 + `"add_cross_attention": true}`:                           "add_cross_attention",
		gpt2 + `"pruned_heads": {"0": [1]}}`:                            "pruned_heads",
		gpt2 + `"n_head": 5}`:                                           "fill its width of 768",
		qwen + `"num_hidden_layers": 1000000000000}`:                    "number of layers",
		qwen + `"mlp_bias": true}`:                                      "mlp_bias",
		qwen + `"layer_types": ["full_attention"]}`:                     "1 entries for 32 layers",
		qwen + `"num_hidden_layers": 1, "layer_types": ["linear_att"]}`: `"linear_att"`,
	} {
		path := writeFile(t, t.TempDir(), "config.json", text)
		_, err := models.ReadConfig(path)
		wantError(t, err, path, want)
	}
}

func TestFieldsThatAreOffPassAndUnknownOnesAreNamed(t *testing.T) {
	path := writeFile(t, t.TempDir(), "mine.json", "\ufeff"+`{"model_type": "qwen2", "use_mrope": false, "sliding_window": 4096,
		"quantization_config": null, "pretraining_tp": 2, "_attn_implementation_autoset": true, "trained_by": "me"}`)
	var warnings []string
	src, err := models.Open(t.Context(), path, models.OpenOptions{Warn: func(text string) { warnings = append(warnings, text) }})
	testkit.Must(t, err)
	if src.Pretrained || src.Config.Windows != nil || len(warnings) != 1 || !strings.HasSuffix(warnings[0], `["trained_by"]`) {
		t.Errorf("got %+v and the warnings %q", src, warnings)
	}
}

func TestABareConfigGivesFreshWeights(t *testing.T) {
	s, m := load(t, filepath.Join(fixture("llama"), "config.json"))
	if logits := logitsOf(t, s, m, []int32{1, 2, 3}); slices.Max(logits) > 0.5 || slices.Max(logits) == 0 {
		t.Errorf("the logits %v are not those of small random weights", logits)
	}
}

func TestAConfigCannotSayWhatItsFamilyLacks(t *testing.T) {
	c := open(t, "micro").Config
	c.Windows = []int{4, 4}
	_, err := models.New(testkit.Open(t, sherd.Options{}), c)
	wantError(t, err, "gpt2 has no setting Windows")
}

func TestSetDropoutSetsTheRatesThatAModelHas(t *testing.T) {
	for name, want := range map[string][3]float64{
		"micro": {0.5, 0.5, 0}, "small": {0.5, 0.5, 0}, fixture("gpt2"): {0.5, 0.5, 0.5}, fixture("llama"): {0, 0, 0.5},
	} {
		c := open(t, name).Config
		c.SetDropout(0.5)
		if got := [3]float64{c.EmbeddingDropout, c.ResidualDropout, c.AttentionDropout}; got != want {
			t.Errorf("%s has the rates %v, want %v", name, got, want)
		}
	}
}

func TestWeightsMustFitTheConfig(t *testing.T) {
	for _, c := range []struct {
		fixture, want string
		change        func(*models.Config)
	}{
		{"llama", "lack model.layers.2.", func(c *models.Config) { c.Layers++ }},
		{"llama", `have "model.layers.1.`, func(c *models.Config) { c.Layers-- }},
		{"llama3", "lack lm_head.weight", func(c *models.Config) { c.Tied = false }},
		{"gpt2", "c_fc.weight has the shape [12 48], but the config needs [12 49]", func(c *models.Config) { c.Hidden++ }},
		{"llama", "lm_head.weight differs", func(c *models.Config) { c.Tied = true }},
	} {
		s, src := testkit.Open(t, sherd.Options{}), open(t, fixture(c.fixture))
		c.change(&src.Config)
		m, err := src.Load(s)
		if err == nil {
			_, err = generate(t, m, []int32{1}, models.GenerateOptions{MaxTokens: 1})
		}
		wantError(t, err, fixture(c.fixture), c.want)
	}
}

func TestAHeadOfItsOwnIsNotTied(t *testing.T) {
	dir := copyFixture(t, "llama")
	writeFile(t, dir, "config.json", strings.Replace(string(readBytes(t, filepath.Join(dir, "config.json"))),
		`"tie_word_embeddings": false`, `"tie_word_embeddings": true`, 1))
	var warning string
	src, err := models.Open(t.Context(), dir, models.OpenOptions{Warn: func(message string) { warning += message }})
	testkit.Must(t, err)
	if src.Config.Tied || !strings.Contains(warning, "lm_head.weight differs") {
		t.Errorf("Tied is %v, with the warning %q", src.Config.Tied, warning)
	}
}

func TestWhatIsNoModelGetsAHint(t *testing.T) {
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	bare := t.TempDir()
	writeFile(t, bare, "config.json", `{"model_type": "gpt2"}`)
	for name, want := range map[string]string{
		"smal": "the presets are micro, small", "absent.json": "absent.json", t.TempDir(): "has no config.json",
		bare: "for fresh weights, give",
		filepath.Join(fixture("gpt2"), "model.safetensors"): "give its folder",
	} {
		_, err := models.Open(t.Context(), name, models.OpenOptions{})
		wantError(t, err, want)
	}
}

func TestAHubIDLoadsFromTheCache(t *testing.T) {
	cache, commit := t.TempDir(), strings.Repeat("a", 40)
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_CACHE", cache)
	repo := filepath.Join(cache, "models--us--tiny")
	testkit.Must(t, os.CopyFS(filepath.Join(repo, "snapshots", commit), os.DirFS(fixture("llama"))))
	testkit.Must(t, os.Mkdir(filepath.Join(repo, "refs"), 0o777))
	writeFile(t, repo, "refs/main", commit)
	s, m := load(t, "us/tiny")
	want := results(t, "llama")
	testkit.Close(t, "logits", logitsOf(t, s, m, want.ids("ids")[:length]), want["logits"][:length*vocab], 2e-5)
}

// With the file's last bytes gone, only the rank whose shard they are can fail.
func TestARankReadsOnlyItsShard(t *testing.T) {
	_, m := load(t, fixture("llama"))
	for rank := range 2 {
		dir := export(t, m)
		src := open(t, dir)
		onRanks(t, 2, func(s *sherd.Session, world *dist.Group) error {
			m, err := src.Load(s)
			if err == nil {
				err = shard(m, world, dist.Policy{})
			}
			if err != nil || world.Rank() != rank {
				return err
			}
			path := filepath.Join(dir, "model.safetensors")
			stat, err := os.Stat(path)
			if err == nil {
				err = os.Truncate(path, stat.Size()-4)
			}
			readErr := s.Scope(func() {
				for _, p := range nn.Params(m) {
					p.Local()
				}
			})
			if (readErr != nil) != (rank == 1) {
				t.Errorf("rank %d got the error %v", rank, readErr)
			}
			return err
		})
	}
}

func TestANameWithTwoMeaningsIsNeverSettledInSilence(t *testing.T) {
	dir := t.TempDir()
	for _, folder := range []string{"micro", "small/model", "both"} {
		testkit.Must(t, os.CopyFS(filepath.Join(dir, folder), os.DirFS(fixture("llama"))))
	}
	writeFile(t, dir, "both/adapter_config.json", "{}")
	t.Chdir(dir)
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	for name, want := range map[string]string{
		"micro": "write preset:micro or ./micro", "preset:micro": "fresh", "./micro": "trained", "smol": "fresh", "gpt2": "for the published model",
		"small": "for the trained model", "micro/config.json": "for those beside it", "both": "a model and an adapter",
		"micro/model": "write hf://micro/model", "hf://micro/model": "not in the cache",
	} {
		got := ""
		src, err := models.Open(t.Context(), name, models.OpenOptions{Warn: func(text string) { got = text }})
		switch {
		case err != nil:
			got = err.Error()
		case got == "" && src.Pretrained:
			got = "trained"
		case got == "":
			got = "fresh"
		}
		if !strings.Contains(got, want) || len(want) < 8 && got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestAnotherLoadersRotaryFieldIsPassedOverAsInTransformers(t *testing.T) {
	path := writeFile(t, t.TempDir(), "mine.json", `{"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9}}`)
	warning := ""
	src, err := models.Open(t.Context(), path, models.OpenOptions{Warn: func(text string) { warning = text }})
	testkit.Must(t, err)
	if got := src.Config.Rotary.Amplitude; math.Abs(got-1.1386294) > 1e-6 || !strings.Contains(warning, "rope_scaling.attn_factor") {
		t.Errorf("the amplitude is %v, and the warning %q", got, warning)
	}
}

func TestScoringHasNoDropoutUnlessItIsAskedFor(t *testing.T) {
	s, src := testkit.Open(t, sherd.Options{}), open(t, fixture("gpt2"))
	src.Config.SetDropout(0.5)
	m, err := src.Load(s)
	testkit.Must(t, err)
	forward := func() []float32 { return m.Forward(models.Input{IDs: sherd.From(s, []int32{1, 2, 3}, 1, 3)}).Floats() }
	score := func() (logits []float32) {
		s.NoGrad(func() { logits = forward() })
		return logits
	}
	scored, trained := score(), forward()
	nn.SetTraining(m, true)
	sampled := score()
	nn.SetTraining(m, false)
	if plain := score(); !slices.Equal(scored, plain) || slices.Equal(trained, plain) || slices.Equal(sampled, plain) {
		t.Errorf("without dropout %v; scored %v, trained %v, sampled %v", plain[0], scored[0], trained[0], sampled[0])
	}
}

func TestMistralsWindowIsOnUnlessItIsNull(t *testing.T) {
	for field, want := range map[string][]int{``: {4096, 4096}, `, "sliding_window": null`: nil} {
		c, err := models.ReadConfig(writeFile(t, t.TempDir(), "config.json", `{"model_type": "mistral", "num_hidden_layers": 2`+field+"}"))
		testkit.Must(t, err)
		c.Vocab, c.Width, c.Hidden, c.HeadSize = vocab, 8, 8, 2
		m, err := models.New(testkit.Open(t, sherd.Options{}), c)
		testkit.Must(t, err)
		if again := open(t, export(t, m)).Config; !slices.Equal(c.Windows, want) || !slices.Equal(again.Windows, want) {
			t.Errorf("%q: the windows are %v, and after an export %v", field, c.Windows, again.Windows)
		}
	}
}
