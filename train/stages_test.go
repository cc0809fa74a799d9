package train

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
)

func TestPipelineRanksEqualOneRank(t *testing.T) {
	type trial struct {
		family string
		splitRun
	}
	trials := []trial{
		{"qwen2", splitRun{ranks: 3, Setup: Setup{PipelineRanks: 3}}},
		{"gpt2", splitRun{ranks: 6, Setup: Setup{PipelineRanks: 3, Layout: "flat"}, padded: true}},
		{"mistral", splitRun{ranks: 4, Setup: Setup{PipelineRanks: 2, Parallel: "ddp", Stance: "force_eager"}, lora: true}},
		{"gpt2", splitRun{ranks: 4, Setup: Setup{PipelineRanks: 2, Parallel: "zero2"}}},
		{"qwen2", splitRun{ranks: 8, Setup: Setup{PipelineRanks: 2, Replicas: 2, Parallel: "zero2"}, lora: true}},
		{"gpt2", splitRun{ranks: 8, Setup: Setup{PipelineRanks: 2, TensorRanks: 2, ContextRanks: 2}}},
		{"qwen2", splitRun{ranks: 6, Setup: Setup{PipelineRanks: 2, TensorRanks: 3, Stance: "force_eager"}, padded: true}},
		{"qwen2", splitRun{ranks: 6, Setup: Setup{PipelineRanks: 3, ContextRanks: 2, Layout: "flat"}, lora: true}},
		{"mixtral", splitRun{ranks: 8, Setup: Setup{PipelineRanks: 2, TensorRanks: 2}}},
		{"gpt_oss", splitRun{ranks: 8, Setup: Setup{PipelineRanks: 2, ExpertRanks: 2}, lora: true, tight: true}},
		{"mixtral", splitRun{ranks: 6, Setup: Setup{PipelineRanks: 2, ExpertRanks: 3, Parallel: "ddp", Stance: "force_eager"}, padded: true}},
		{"mixtral", splitRun{ranks: 4, Setup: Setup{PipelineRanks: 2, ExpertRanks: 2, Recompute: "selective"}, tight: true}},
		// Its later blocks read what earlier ones have made.
		{"gemma4_text", splitRun{ranks: 4, Setup: Setup{PipelineRanks: 2, Interleave: 2}}},
	}
	entries, err := os.ReadDir(fixtures)
	testkit.Must(t, err)
	for _, entry := range entries {
		if *everySplit {
			trials = append(trials, trial{entry.Name(), splitRun{ranks: 2, Setup: Setup{PipelineRanks: 2}}})
		}
	}
	if !*everySplit {
		trials = testenv.Sample(6, trials)
	}
	plain := map[string]map[string][]float32{}
	for _, r := range trials {
		t.Run(fmt.Sprint(r.family, ",", r.splitRun), func(t *testing.T) { r.check(t, r.family, plain) })
	}
}

func TestPipelineRanksHoldTheirShareOfMemory(t *testing.T) {
	plan := func(ranks int) *Planned {
		p, err := Plan(t.Context(), PlanOptions{
			Setup: Setup{Device: "cpu", PipelineRanks: ranks}, Model: testenv.Effort("small", "llama1b"), Ranks: ranks, Batch: 4, Seq: 256,
		})
		testkit.Must(t, err)
		return p
	}
	if one, four := plan(1), plan(4); four.PeakBytes > one.PeakBytes/2 || len(four.Pipeline) != 4 {
		t.Errorf("4 pipeline ranks take %+v, and one rank alone %d bytes", four.Pipeline, one.PeakBytes)
	}
}

// A teacher as large as the student costs a third of it, since it has no backward pass.
func TestStagesAreBalancedWithTheTeacher(t *testing.T) {
	config, err := models.Preset("small")
	testkit.Must(t, err)
	config.Layers, config.Vocab = 12, 16
	dir := t.TempDir()
	teacher := `{"model_type": "llama", "vocab_size": 16, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 12, "num_attention_heads": 4}`
	testkit.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(teacher), 0o666))
	for want, method := range map[int]Method{6: {}, 8: {Objective: "distill", Settings: map[string]string{"teacher": filepath.Join(dir, "config.json")}}} {
		recipe := Recipe{Setup: Setup{Device: "cpu", PipelineRanks: 2}, Source: &models.Source{Config: config}, Method: method}
		testkit.Must(t, withFakeTrainer(recipe, 0, 2, io.Discard, func(tr *Trainer) error {
			if stages := tr.pipeline.Stages(); slices.Index(stages, 1) != want {
				t.Errorf("the stages are %v, but the first should have %d blocks", stages, want)
			}
			return nil
		}))
	}
}
