package train_test

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/train"
)

func TestPlannedAndMeasuredPeaksAgree(t *testing.T) {
	for _, setup := range []train.Setup{{}, {DType: "bfloat16"}, {Memory: 76 << 20}} {
		setup.Device = "cpu"
		p, err := train.Plan(t.Context(), train.PlanOptions{Setup: setup, Model: "small", Batch: 4, Seq: 128})
		testkit.Must(t, err)
		b, err := train.Bench(train.BenchOptions{Setup: setup, Workload: "small", Steps: 1, Batch: 4, Seq: 128})
		testkit.Must(t, err)
		if math.Abs(float64(p.PeakBytes)/float64(b.PeakBytes)-1) > 0.001 || p.MicroBatch != b.MicroBatch {
			t.Errorf("%+v: measured %d bytes with a micro-batch of %d, but planned %s\n%s", setup, b.PeakBytes, b.MicroBatch, p.Title(), p.Plan)
		}
	}
}

func TestPlanChoosesAMicroBatchOrRefuses(t *testing.T) {
	opts := train.PlanOptions{Setup: train.Setup{Device: "cuda", Memory: 100 << 20}, Model: "small", Batch: 64, Seq: 256}
	p, err := train.Plan(t.Context(), opts)
	testkit.Must(t, err)
	if p.MicroBatch >= opts.Batch || p.PeakBytes > opts.Memory {
		t.Errorf("%s\n%s", p.Title(), p.Plan)
	}
	opts.MicroBatch = opts.Batch
	if _, err := train.Plan(t.Context(), opts); err == nil || !strings.Contains(err.Error(), "it would fit with --micro-batch") {
		t.Errorf("the error is %v", err)
	}
}

func TestARefusalSuggestsSplittingTheExperts(t *testing.T) {
	config := filepath.Join(t.TempDir(), "experts.json")
	testkit.Must(t, os.WriteFile(config, []byte(`{"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 64}`), 0o666))
	opts := train.PlanOptions{Setup: train.Setup{Device: "cuda", Memory: 16 << 30}, Model: config, Ranks: 32, Batch: 32, Seq: 128}
	if _, err := train.Plan(t.Context(), opts); err == nil || !strings.Contains(err.Error(), "or with --ep 32") {
		t.Errorf("the error is %v", err)
	}
	opts.ExpertRanks = 32
	_, err := train.Plan(t.Context(), opts)
	testkit.Must(t, err)
}

func llama70B(memory int64) train.PlanOptions {
	return train.PlanOptions{
		Setup: train.Setup{Device: "cuda", Memory: memory}, Model: "testdata/llama-70b.json", Ranks: 512, Batch: 512, Seq: 8192,
	}
}

func TestPlanOfALargeModelOnManyRanks(t *testing.T) {
	p, err := train.Plan(t.Context(), llama70B(0))
	testkit.Must(t, err)
	const params, layers, ranks = 70_553_706_496, 80, 512
	if p.Params != params || p.Collectives["all_gather"] != 2*layers+1 || p.Collectives["reduce_scatter"] != layers+1 {
		t.Errorf("%s\n%s", p.Title(), p.Plan)
	}
	// Nearly every weight travels twice in bfloat16, and its gradient once in float32.
	for name, ratio := range map[string]float64{
		"moments": float64(p.Parts.Moments) / (8 * params / ranks), "weights": float64(p.Parts.Weights) / (6 * params / ranks),
		"bytes sent": float64(p.BytesSent) / (8 * params),
	} {
		if math.Abs(ratio-1) > 0.02 {
			t.Errorf("%s are %.3f times what was expected", name, ratio)
		}
	}
}

func BenchmarkPlanOf70BillionParameters(b *testing.B) {
	for name, memory := range map[string]int64{"no_budget": 0, "75GiB": 75 << 30} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, err := train.Plan(b.Context(), llama70B(memory))
				testkit.Must(b, err)
			}
		})
	}
}

func TestOffloadingFitsLargeModelsOnSmallCards(t *testing.T) {
	whole := train.PlanOptions{Setup: train.Setup{Device: "cuda", Memory: 12 << 30}, Model: "llama1b", Batch: 4, Seq: 2048}
	cases := []train.PlanOptions{whole}
	if testenv.Effort(false, true) {
		if _, err := train.Plan(t.Context(), whole); err == nil || !strings.Contains(err.Error(), "or with --offload") {
			t.Errorf("got the error %v", err)
		}
		config := filepath.Join(t.TempDir(), "config.json")
		testkit.Must(t, os.WriteFile(config, []byte(`{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
			"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}`), 0o666))
		setup := train.Setup{Device: "cuda", Memory: 7 << 30, Quantize: "nf4"}
		cases = append(cases, train.PlanOptions{Setup: setup, Model: config, LoRA: models.LoRA{Rank: 16}, Batch: 2, Seq: 2048})
	}
	for _, opts := range cases {
		opts.Offload = true
		p, err := train.Plan(t.Context(), opts)
		testkit.Must(t, err)
		if p.PeakBytes > opts.Memory || p.MicroBatch != opts.Batch || p.HostBytes == 0 || !strings.Contains(p.String(), "its host memory") {
			t.Errorf("%s\n%s", p.Title(), p)
		}
	}
}

// The gradients of norms once waited for the reduction at the end of the call, and held every micro-batch's activations for it.
func TestAPipelineOfExpertsHoldsNoMoreForMoreMicroBatches(t *testing.T) {
	config := filepath.Join(t.TempDir(), "experts.json")
	testkit.Must(t, os.WriteFile(config, []byte(`{"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 8, "hidden_size": 512,
		"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 512}`), 0o666))
	peak := func(passes int) float64 {
		setup := train.Setup{Device: "cuda", Parallel: "zero2", PipelineRanks: 2, ExpertRanks: 4}
		p, err := train.Plan(t.Context(), train.PlanOptions{Setup: setup, Model: config, Ranks: 8, Batch: 4 * passes, MicroBatch: 1, Seq: 4096})
		testkit.Must(t, err)
		return float64(p.Pipeline[0].PeakBytes + p.Pipeline[1].PeakBytes)
	}
	if few, many := peak(4), peak(8); many > 1.05*few {
		t.Errorf("the ranks take %.0f bytes for 4 micro-batches, and %.0f for 8", few, many)
	}
}

func TestAPlanForHardwareNamesPlainMistakes(t *testing.T) {
	card := filepath.Join(t.TempDir(), "card.json")
	testkit.Must(t, os.WriteFile(card, []byte(`{"like": "h100", "memory_mib": 1}`), 0o666))
	var warnings []string
	_, err := train.Plan(t.Context(), train.PlanOptions{
		Setup: train.Setup{Hardware: card}, Model: "small", Ranks: 4, Batch: 2, Seq: 128,
		Monitor: train.Monitor{Warn: func(text string) { warnings = append(warnings, text) }},
	})
	if err == nil || !strings.Contains(err.Error(), "is free for each") || strings.Contains(err.Error(), "--memory") {
		t.Errorf("the error is %v", err)
	}
	if len(warnings) != 1 || !strings.Contains(warnings[0], "2 of the 4") {
		t.Errorf("the warnings are %q", warnings)
	}
}
