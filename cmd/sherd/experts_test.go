package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// expertsConfig has so many experts that some get no token.
func expertsConfig(more string) string {
	return `{"model_type": "mixtral", "vocab_size": 258, "hidden_size": 8, "intermediate_size": 5, "num_hidden_layers": 2,
		"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 31, "initializer_range": 0.3` + more + `}`
}

// loads reads the metrics that train.Step has no field for.
func (sh shell) loads(out string) (steps []map[string]float64) {
	for line := range strings.Lines(sh.read(out, "metrics.jsonl")) {
		var all map[string]any
		sh.must(json.Unmarshal([]byte(line), &all))
		own := map[string]float64{}
		for _, name := range []string{"expert_load_max", "expert_load_min", "idle_experts", "balance_loss"} {
			if value, ok := all[name].(float64); ok {
				own[name] = value
			}
		}
		steps = append(steps, own)
	}
	return steps
}

func TestTheExpertsLoadAndBalanceAreThoseOfTheWholeUpdate(t *testing.T) {
	sh := shell{T: t, dir: t.TempDir()}
	sh.write("mixed.jsonl", examples(1, 3, 12, 7, 2))
	sh.write("plain.json", expertsConfig(""))
	sh.write("balanced.json", expertsConfig(`, "output_router_logits": true, "router_aux_loss_coef": 0.5`))
	sh.write("noisy.json", expertsConfig(`, "router_jitter_noise": 0.2, "attention_dropout": 0.1`))
	const recipe = "--data mixed.jsonl --batch 4 --steps 3 --lr 0.01 --adam-epsilon 1e-3 "
	same := func(got, want string) {
		sh.sameRun(got, want, toRounding)
		for i, step := range sh.loads(want) {
			for name, value := range step {
				sh.near(fmt.Sprintf("%s: %s of step %d", got, name, i+1), sh.loads(got)[i][name], value, toRounding)
			}
		}
	}
	whole := sh.train("whole", "%s --model balanced.json", recipe)
	sh.train("parts", "%s --model plain.json --balance 0.5 --ranks 3 --ep 3 --micro-batch 1", recipe)
	same("parts", "whole")
	if load := sh.loads("whole")[0]; len(load) != 4 || load["expert_load_max"] <= 1 || load["idle_experts"] < 1 || load["balance_loss"] < 1.5 {
		t.Errorf("the first step has %v", load)
	}

	plain := sh.train("plain", "%s --model balanced.json --balance 0", recipe)
	if *plain[0].Loss != *whole[0].Loss || *plain[0].GradNorm == *whole[0].GradNorm || len(sh.loads("plain")[0]) != 3 {
		t.Errorf("without the term the first step is %+v with %v; with it, %+v", plain[0], sh.loads("plain")[0], whole[0])
	}
	sh.refuse(1, onCPU+recipe+"--model micro --balance 0.1 --out dense", "--balance needs a model with experts")
	sh.refuse(1, onCPU+recipe+"--model micro --ranks 2 --ep 2 --out dense", "--ep needs a model with experts")
	if testenv.Effort(false, true) {
		const noisy = recipe + "--model noisy.json --balance 0.5 "
		sh.train("noisy", "%s %s", noisy, reference)
		sh.train("noisy-parts", "%s --ranks 2 --parallel ddp --micro-batch 1 --val-data mixed.jsonl --eval-every 1", noisy)
		same("noisy-parts", "noisy")

		// A checkpoint moves between layouts.
		const constant = "--data mixed.jsonl --batch 4 --lr 0.01 --adam-epsilon 1e-3 --schedule constant --warmup 0 --model balanced.json"
		sh.train("straight", "%s --steps 3", constant)
		for i, layout := range []string{"--ranks 4 --ep 2", "--ranks 3 --ep 3", "--ranks 2"} {
			sh.train("moved", "%s --steps %d %s", constant, i+1, layout)
		}
		same("moved", "straight")
	}
}

// Equal tokens all choose one expert, whose rank so gets four times its share.
func TestAnAcceptedRunTakesAnyRouting(t *testing.T) {
	testenv.Slow(t, "it searches for the least budget")
	sh := shell{T: t, dir: t.TempDir()}
	sh.write("model.json", `{"model_type": "mixtral", "vocab_size": 258, "hidden_size": 32, "intermediate_size": 1024, "num_hidden_layers": 1,
		"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4, "num_experts_per_tok": 1}`)
	sh.write("same.jsonl", strings.Repeat(`{"input_ids": [`+strings.Repeat("7, ", 500)+"7]}\n", 3)+examples(300))
	const recipe, split = "--model model.json --data same.jsonl --batch 4 --steps 2 --adam-epsilon 1e-3", " --ranks 4 --ep 4"
	_, advice, _ := strings.Cut(sh.refuse(1, onCPU+recipe+split+" --out refused --memory 2MiB"), "fit with --memory ")
	var least int64
	_, err := fmt.Sscanf(advice, "%dMiB", &least)
	sh.must(err)
	steps := sh.train("split", "%s --memory %dMiB", recipe+split, least)
	sh.train("whole", recipe)
	sh.sameRun("split", "whole", toRounding)
	if load := sh.loads("split")[0]["expert_load_max"]; load < 3 || steps[1].PeakBytes > least<<20 {
		t.Errorf("the greatest load is %v, and the peak %d bytes of %d MiB", load, steps[1].PeakBytes, least)
	}
}
