package models_test

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// The heads are grouped, and the second layer has a window. On sm_90, heads of 96 take cuDNN's ragged form and those of 64 our own
// kernels, and the feed-forward is large enough for its activation and its adapters to run within its products.
func TestPackedGradientsOnAGPUAreThoseOfEachExample(t *testing.T) {
	const classes, bound = 1000, 6000
	testkit.Open(t, sherd.Options{Device: "cuda"})
	rng, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	var examples [][]int32
	for _, n := range []int{700, 2, 129, 1500, 64, 333, 17, 900, 256, 1111} {
		example := make([]int32, n)
		for i := range example {
			example[i] = rng.Int32N(classes)
		}
		examples = append(examples, example)
	}
	cases := map[string]struct{ size, rank int }{"cuDNN": {96, 0}, "own": {64, 0}, "adapters": {64, 16}}
	for name, c := range cases {
		given, err := json.Marshal(map[string]any{"examples": examples, "rank": c.rank, "config": map[string]any{
			"model_type": "qwen3", "vocab_size": classes, "hidden_size": 1024, "intermediate_size": 2560, "num_hidden_layers": 2,
			"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": c.size,
			"use_sliding_window": true, "sliding_window": 200, "max_window_layers": 1,
		}})
		testkit.Must(t, err)
		testkit.Must(t, os.Mkdir(filepath.Join(dir, name), 0o777))
		writeFile(t, filepath.Join(dir, name), "given.json", string(given))
	}
	python(t, "packed_gradients.py", dir)
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var warnings strings.Builder
			s, p := testkit.OpenWithNaN(t, sherd.Options{Device: "cuda", Warnings: &warnings}), pack(examples)
			var opts models.OpenOptions
			if c.rank > 0 {
				opts.Adapter = filepath.Join(dir, name, "adapter")
			}
			source, err := models.Open(t.Context(), filepath.Join(dir, name, "model"), opts)
			testkit.Must(t, err)
			m, err := source.Load(s)
			testkit.Must(t, err)
			_, err = s.Compile(sherd.FullGraph()).Run(func() (loss *sherd.Tensor) {
				tokens, scored := s.Rows(len(p.ids), bound), s.Rows(len(p.scored), bound)
				row := func(values []int32) *sherd.Tensor { return sherd.FromRows(tokens, values).Unsqueeze(0) }
				s.Autocast(sherd.BFloat16, func() {
					logits := m.Forward(models.Input{IDs: row(p.ids), Positions: row(p.positions), Lengths: p.lengths, Scored: sherd.FromRows(scored, p.scored)})
					loss = nn.CrossEntropies(logits, sherd.FromRows(scored, p.targets)).Sum()
				})
				loss.Backward()
				return loss
			})
			testkit.Must(t, err)
			if said := warnings.String(); said != "" && !strings.Contains(said, "packed examples on sm_") {
				t.Errorf("a slower path ran: %s", said)
			}
			got := gradients(t, m)
			if adapter := t.TempDir(); c.rank > 0 {
				testkit.Must(t, m.ExportAdapter(adapter, models.ExportOptions{}))
				got = readTensors(t, adapter, "adapter_model.safetensors")
			}
			closeToRounding(t, got, filepath.Join(dir, name))
		})
	}
}

// closeToRounding lets each gradient stray from float32's half as far again as PyTorch's own does in bfloat16.
func closeToRounding(t *testing.T, got tensors, dir string) {
	var rounding map[string]float64
	text, err := os.ReadFile(filepath.Join(dir, "rounding.json"))
	testkit.Must(t, err)
	testkit.Must(t, json.Unmarshal(text, &rounding))
	want := readTensors(t, dir, "gradients.safetensors")
	if len(got) != len(want) {
		t.Fatalf("there are %d gradients, want %d", len(got), len(want))
	}
	for name, exact := range want {
		var difference, size float64
		for i, x := range exact {
			difference, size = difference+math.Pow(float64(got[name][i]-x), 2), size+math.Pow(float64(x), 2)
		}
		strays := math.Sqrt(difference / size)
		t.Logf("%s strays by %.4f, and in PyTorch by %.4f", name, strays, rounding[name])
		if !(strays < min(1.5*rounding[name], 0.05)) {
			t.Errorf("%s is wrong", name)
		}
	}
}
