package train

import (
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func TestExpertRanksGiveOneRanksResult(t *testing.T) {
	type run struct {
		family string
		splitRun
	}
	plain := map[string]map[string][]float32{}
	for _, r := range testenv.Sample(18, []run{
		{"gpt_oss", splitRun{ranks: 3, Setup: Setup{ExpertRanks: 3}, lora: true, tight: true}},
		{"gpt_oss", splitRun{ranks: 6, Setup: Setup{ExpertRanks: 3}}},
		{"gpt_oss", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 2, Parallel: "ddp", Stance: "force_eager"}, padded: true}},
		{"deepseek_v3", splitRun{ranks: 8, Setup: Setup{ExpertRanks: 2, Replicas: 2, Parallel: "zero2"}}},
		{"mixtral", splitRun{ranks: 6, Setup: Setup{ExpertRanks: 3, TensorRanks: 2}, tight: true}},
		{"mixtral", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 2, ContextRanks: 2, Layout: "flat"}}},
		{"deepseek_v3", splitRun{ranks: 6, Setup: Setup{ExpertRanks: 2, ContextRanks: 3, Stance: "force_eager"}, tight: true}},
		{"gpt_oss", splitRun{ranks: 8, Setup: Setup{ExpertRanks: 2, TensorRanks: 2, ContextRanks: 2}, lora: true}},
		{"deepseek_v3", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 4, TensorRanks: 2, RanksPerHost: 2}, tight: true}},
		{"gpt_oss", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 4, RanksPerHost: 2}, lora: true}},
		{"mixtral", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 4, RanksPerHost: 2, Stance: "force_eager"}, padded: true, tight: true}},
		{"mixtral", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 2, TensorRanks: 4, Parallel: "ddp"}, padded: true}},
		{"gpt_oss", splitRun{ranks: 6, Setup: Setup{ExpertRanks: 3, TensorRanks: 3, PipelineRanks: 2}, lora: true, tight: true}},
		{"deepseek_v3", splitRun{ranks: 8, Setup: Setup{ExpertRanks: 4, TensorRanks: 2, ContextRanks: 2, Replicas: 2, Stance: "force_eager"}}},
		{"mixtral", splitRun{ranks: 8, Setup: Setup{ExpertRanks: 4, ContextRanks: 2, PipelineRanks: 2, RanksPerHost: 2, Parallel: "zero2"}}},
		{"deepseek_v3", splitRun{ranks: 8, Setup: Setup{ExpertRanks: 4, RanksPerHost: 3, Replicas: 2}}}, // on uneven hosts
		{"gpt_oss", splitRun{ranks: 4, Setup: Setup{ExpertRanks: 4, TensorRanks: 2, RanksPerHost: 2, Recompute: "full"}, lora: true, tight: true}},
		{"mixtral", splitRun{ranks: 6, Setup: Setup{ExpertRanks: 3, TensorRanks: 2, Recompute: "full"}}},
	}) {
		t.Run(r.family+"/"+r.String(), func(t *testing.T) { r.check(t, r.family, plain) })
	}
}
