package main

import (
	"math"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// fp8Config is about the least model that has a layer for FP8.
func fp8Config(family, more string) string {
	return `{"model_type": "` + family + `", "vocab_size": 258, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1,
		"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8` + more + `}`
}

func TestFP8TrainsNearlyAsBFloat16AndResumesExactly(t *testing.T) {
	sh := releaseShell(t)
	sh.write("wide.json", fp8Config("llama", ""))
	const recipe = "--model wide.json --data text.txt --seq 16 --batch 2 --lr 0.0001 --schedule constant --dtype bfloat16"
	sh.train("plain", recipe+" --steps 3")
	sh.train("whole", recipe+" --steps 3 --fp8")
	if sh.sameRun("whole", "plain", 0.05) == 0 {
		t.Error("FP8 changes nothing")
	}
	sh.train("resumed", recipe+" --steps 2 --fp8")
	sh.train("resumed", "--data text.txt --steps 3")
	sh.sameRun("resumed", "whole", exactly)

	sh.contains(sh.run(onCPU+"--model base --data text.txt --seq 8 --steps 1 --fp8 --out narrow").stderr.String(), "--fp8 changes nothing")
	sh.contains(sh.run("plan --model wide.json --device cuda --seq 16 --fp8").stdout.String(), "in bfloat16 with FP8")
	sh.refuse(2, "eval --model base --data text.txt --fp8", "--fp8 is for training")
}

func TestDPOInFP8StartsLevelWithItsReference(t *testing.T) {
	sh := releaseShell(t)
	sh.write("wide.json", fp8Config("llama", ""))
	sh.write("pairs.jsonl", strings.Repeat(`{"prompt": "Is it", "chosen": " so", "rejected": " not so"}`+"\n", 2))
	for _, each := range [][2]string{{"own", "wide.json"}, {"second", "own/model --reference own/model"}} {
		out := each[0]
		steps := sh.train(out, "--model %s --data pairs.jsonl --objective dpo --beta 10 --batch 2 --steps 1 --lr 1e-6 --fp8", each[1])
		if loss := *steps[0].Loss; math.Abs(loss-math.Ln2) > 1e-4 {
			t.Errorf("with its %s reference the first loss is %v, and not that of a margin of zero", out, loss)
		}
	}
}

func TestARefusalNamesAdaptersWhenNoFullRunFits(t *testing.T) {
	sh := releaseShell(t)
	sh.write("wide.json", fp8Config("llama", ""))
	sh.train("wide", "--model wide.json --data text.txt --seq 8 --batch 1 --steps 1")
	sh.refuse(1, "plan --device cuda --model wide/model --batch 1 --seq 8 --memory 15MiB", "or with --offload and ", "of the host's memory")
	sh.refuse(1, "plan --device cpu --model wide/model --batch 1 --seq 8 --memory 9MiB", "or with --lora 16")
}

// The table of pairs has the other features.
func TestFP8WorksWithExpertsAndInvariantScales(t *testing.T) {
	testenv.Slow(t, "wide models on several ranks")
	sh := releaseShell(t)
	sh.write("mixed.jsonl", examples(1, 3, 28, 7, 2, 20, 5, 9))
	sh.write("llama.json", fp8Config("llama", ""))
	sh.write("experts.json", strings.Replace(fp8Config("mixtral", `, "num_local_experts": 2`), `"head_dim": 8`, `"head_dim": 128`, 1))
	layouts := []string{"llama.json --fp8-invariant --ranks 4 --tp 2", "experts.json --fp8 --ranks 2 --ep 2", "llama.json --fp8-invariant --ranks 2 --cp 2",
		"experts.json --fp8-invariant --ranks 2 --tp 2", "experts.json --fp8 --lora 4 --quantize nf4 --ranks 2 --layout flat"}
	for _, layout := range layouts {
		recipe, _, _ := strings.Cut(layout, " --ranks")
		out := strings.ReplaceAll(layout, " ", "")
		const rest = " --data mixed.jsonl --batch 4 --steps 2 --lr 0.0001 --dtype bfloat16"
		sh.train(out+"-plain", "--model %s"+rest, recipe)
		sh.train(out, "--model %s"+rest, layout)
		sh.sameRun(out, out+"-plain", 0.02)
	}
}
