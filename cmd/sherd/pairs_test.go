package main

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/train"
)

var (
	eachPair = flag.Bool("each-pair", false, "give each pair of features a run of its own, to find the one at fault")
	onlySets = flag.String("features", "", "try only these sets of features, such as tp+lora,pp+dpo")
)

// feature is something that the command can be asked for. A new one adds a row to features.
type feature struct {
	name string
	// flags say how the run is carried out, and must not change its result. recipe changes the result, so the plain run
	// has it too. Of two flags of one name, that of the later row wins.
	flags, recipe string
	group         string  // features of one group are alternatives
	rows          string  // the form of its data, unless that is text
	apart         string  // other features that need another model
	tolerance     float64 // if it rounds more than float32 does; no pair rides along with such a feature
	// refuses has, for each earlier feature that it cannot go with, a text of the message.
	refuses map[string]string
	late    bool // it refuses once it has opened the model, and not by the flags alone
}

var features = []feature{
	{name: "fsdp", flags: "--ranks 2", group: "strategy"},
	{name: "zero2", flags: "--ranks 2 --parallel zero2", group: "strategy"},
	{name: "ddp", flags: "--ranks 2 --parallel ddp", group: "strategy"},
	{name: "auto", flags: "--ranks 2 --parallel auto", group: "strategy"},
	{name: "flat", flags: "--ranks 2 --layout flat"},
	{name: "replicas", flags: "--ranks 4 --replicas 2", refuses: map[string]string{"ddp": "--replicas needs --parallel fsdp or zero2"}},
	{name: "tp", flags: "--ranks 4 --tp 2", group: "split"},
	{name: "cp", flags: "--ranks 4 --cp 2", group: "split"},
	{name: "pp", flags: "--ranks 4 --pp 2", group: "split"},
	{name: "micro-batches", flags: "--micro-batch 1"},
	{name: "budget", flags: "--memory 1GiB"},
	{name: "selective", flags: "--recompute selective", group: "recompute"},
	{name: "full", flags: "--recompute full", group: "recompute"},
	{name: "eager", flags: "--backend eager", refuses: map[string]string{"budget": "--memory needs a compiled step"}},
	{name: "offload", flags: "--offload --memory 1GiB", refuses: map[string]string{"eager": "needs a compiled step"}},
	{name: "resume"},
	{name: "validation", flags: "--val-data held.jsonl --eval-every 1"},
	{name: "best", recipe: "--val-data held.jsonl --eval-every 1 --patience 4"},
	{name: "packing", recipe: "--data mixed.jsonl", flags: "--stance fail_on_recompile"},
	{name: "mix", recipe: "--data mixed.jsonl,weight=2"},
	{name: "new-tokens", recipe: "--special-token <a> --special-token <b> --special-token <c> --eos-token <d>", group: "adapters"},
	{name: "lora", recipe: "--lora 2", group: "adapters"},
	{name: "adapter", recipe: "--adapter tuned", group: "adapters"},
	{name: "saved-modules", recipe: "--lora 2 --rslora --lora-modules-to-save embed_tokens", group: "adapters"},
	{name: "adapted-tables", recipe: "--lora 2 --lora-targets q_proj,embed_tokens,lm_head --lora-dropout 0.2", group: "adapters"},
	{name: "ep", recipe: "--model experts.json --balance 0.1", flags: "--ranks 4 --ep 2", group: "split", apart: "adapter"},
	{name: "gguf"},
	{name: "dropout", recipe: "--dropout 0.2"},
	{name: "dpo", recipe: "--objective dpo --beta 0.3", group: "objective", rows: "pairs"},
	{name: "reward", recipe: "--objective reward", group: "objective", rows: "pairs", apart: "gguf", late: true,
		refuses: map[string]string{"adapter": "--adapter has no place"}},
	{name: "classify", recipe: "--objective classify", group: "objective", rows: "labels", apart: "gguf", late: true,
		refuses: map[string]string{"adapter": "--adapter has no place"}},
	{name: "distill", recipe: "--objective distill --teacher teacher", group: "objective", late: true, refuses: map[string]string{"new-tokens": "another tokenizer"}},
	{name: "muon", recipe: "--optimizer muon --muon-momentum 0.9", tolerance: 2e-3}, // which iterates in bfloat16
	{name: "nf4", recipe: "--lora 2 --quantize nf4", group: "adapters"},
	{name: "int8", recipe: "--adapter tuned --quantize int8", group: "adapters", apart: "ep", late: true,
		refuses: map[string]string{"reward": "--adapter has no place", "classify": "--adapter has no place"}},
	{name: "adamw8", recipe: "--optimizer adamw8", apart: "muon", tolerance: 5e-4}, // a last digit may tip a code
	{
		name: "narrow-weights", recipe: "--dtype bfloat16 --weight-dtype bfloat16", tolerance: 4e-3,
		refuses: map[string]string{"muon": "--weight-dtype bfloat16 needs --optimizer adamw or adamw8"},
	},
	{name: "fp8", recipe: "--model wide.json --fp8 --lr 0.0001", apart: "ep adapter int8 distill", tolerance: 2e-2}, // a last digit may tip a code
	{name: "bfloat16", recipe: "--dtype bfloat16", tolerance: 2e-3},
}

func (f feature) refusal(other feature) string { return f.refuses[other.name] + other.refuses[f.name] }

func (f feature) isApart(other feature) bool {
	return slices.Contains(strings.Fields(f.apart), other.name)
}

func (f feature) isAlternative(other feature) bool {
	return f.name == other.name || f.isApart(other) || other.isApart(f) || f.group != "" && f.group == other.group
}

// coverPairs returns few sets of features, as their rows, in which each pair occurs. A refused pair is a set of its own.
func coverPairs() (sets [][]int) {
	covered := map[[2]int]bool{}
	isNew := func(i, j int) bool { return !covered[[2]int{min(i, j), max(i, j)}] }
	for i, a := range features {
		for j, b := range features[:i] {
			if a.isAlternative(b) || !isNew(i, j) {
				continue
			}
			set := []int{j, i}
			for k, c := range features {
				clashes := slices.ContainsFunc(set, func(m int) bool { return c.isAlternative(features[m]) || c.refusal(features[m]) != "" })
				if !*eachPair && a.refusal(b) == "" && c.tolerance == 0 && !clashes && slices.ContainsFunc(set, func(m int) bool { return isNew(k, m) }) {
					set = append(set, k)
				}
			}
			slices.Sort(set)
			for n, k := range set {
				for _, m := range set[:n] {
					covered[[2]int{m, k}] = covered[[2]int{m, k}] || features[k].tolerance+features[m].tolerance >= a.tolerance+b.tolerance
				}
			}
			sets = append(sets, set)
		}
	}
	return sets
}

func namedSets(list string) (sets [][]int) {
	for names := range strings.SplitSeq(list, ",") {
		var set []int
		for i, f := range features {
			if slices.Contains(strings.Split(names, "+"), f.name) {
				set = append(set, i)
			}
		}
		sets = append(sets, set)
	}
	return sets
}

// The plain run is one rank, op by op, with the whole batch at once.
func TestEachPairOfFeaturesWorksOrIsRefusedByName(t *testing.T) {
	sh := releaseShell(t) // for its model of one layer
	sh.write("mixed.jsonl", examples(1, 3, 28, 7, 2, 20, 5, 9, 1, 14, 4))
	sh.write("experts.json", expertsConfig(""))
	sh.write("wide.json", fp8Config("llama", ""))
	sh.write("two-heads.json", strings.Replace(sh.read("llama.json"), `"num_key_value_heads": 1`, `"num_key_value_heads": 2`, 1))
	sh.write("held.jsonl", examples(2, 9, 12))
	sh.run("export lora --format adapter --out tuned")
	sh.run("export chats --out teacher")
	for _, form := range []string{"pairs", "labels"} {
		sh.write(form+"-text.jsonl", rowsOf(form, 9, 12, 20, 4, 16, 8, 27, 6, 10))
		sh.write(form+"-mixed.jsonl", rowsOf(form, 1, 3, 28, 7, 2, 20, 5, 9, 1, 14, 4))
		sh.write(form+"-held.jsonl", rowsOf(form, 2, 9, 12))
	}
	plainRuns := map[string]string{}
	sets := coverPairs()
	if !*eachPair {
		sets = testenv.Sample(24, sets)
	}
	if *onlySets != "" {
		sets = namedSets(*onlySets)
	}
	for n, set := range sets {
		var names []string
		flags, recipe, tolerance := "", "--model base --data text.txt --seq 32 --lr 0.003 --schedule constant", toRounding
		for _, i := range set {
			f := features[i]
			names, flags, recipe, tolerance = append(names, f.name), flags+" "+f.flags, recipe+" "+f.recipe, max(tolerance, f.tolerance)
		}
		if slices.Contains(names, "best") { // a second --val-data would be other data than the resume's
			flags = strings.Replace(flags, "--val-data held.jsonl", "", 1)
		}
		scoring := "--data held.jsonl"
		if i := slices.IndexFunc(set, func(i int) bool { return features[i].group == "objective" }); i >= 0 {
			objective := features[set[i]]
			scoring += " " + objective.recipe
			if slices.Contains(names, "ep") { // whose tokenizer is another
				recipe, scoring = strings.Replace(recipe, "teacher teacher", "teacher experts.json", 1), strings.Replace(scoring, "teacher teacher", "teacher experts.json", 1)
			}
			if objective.apart == "gguf" { // a classifier, which has another head
				recipe = strings.Replace(recipe, ",lm_head", "", 1)
			}
			// Ranks that share a head of keys each round their part of its gradient. A head on few tokens leaves many gradients
			// near zero, of which AdamW makes whole steps. With a head of keys for each rank, they round as one rank does.
			if objective.apart == "gguf" && strings.Contains(recipe, "--dtype bfloat16") && (slices.Contains(names, "tp") || slices.Contains(names, "cp")) {
				recipe += " --model two-heads.json"
			}
			if form := objective.rows; form != "" {
				files := strings.NewReplacer("text.txt", form+"-text.jsonl", "mixed.jsonl", form+"-mixed.jsonl", "held.jsonl", form+"-held.jsonl")
				flags, recipe, scoring = files.Replace(flags), files.Replace(recipe), files.Replace(scoring)
			}
		}
		t.Run(strings.Join(names, "+"), func(t *testing.T) {
			sh, out := sh.in(t), fmt.Sprint("run", n)
			if message := features[set[0]].refusal(features[set[1]]); message != "" {
				sh.refuse(map[bool]int{true: 1, false: 2}[features[set[1]].late], onCPU+recipe+flags+" --out "+out, message)
				return
			}
			var budget int64
			if slices.Contains(names, "budget") && (testenv.Effort(false, n == 0) || *eachPair) { // one that binds takes seconds to plan
				sh.train(out+"-free", "%s %s --steps 4", recipe, flags)
				budget = sh.peak(out+"-free") * 95 / 100
				flags += fmt.Sprint(" --memory ", budget)
			}
			if slices.Contains(names, "resume") {
				sh.train(out, "%s %s --steps 2", recipe, flags)
				sh.contains(sh.run(onCPU+"%s --out %s --steps 4", flags, out).stderr.String(), "resumed from step 2")
			} else {
				sh.train(out, "%s %s --steps 4", recipe, flags)
			}
			key := strings.Join(strings.Fields(recipe), " ")
			if plainRuns[key] == "" {
				plainRuns[key] = fmt.Sprint("plain", n)
				sh.train(plainRuns[key], "%s --steps 4 %s", recipe, reference)
			}
			t.Logf("the weights differ by %.2g", sh.sameRun(out, plainRuns[key], tolerance))
			if slices.Contains(names, "validation") {
				if slices.Contains(names, "dpo") { // the starting weights, in whatever form
					sh.train(out+"-start", "%s --steps 1 --lr 0", recipe)
					scoring += " --reference " + out + "-start/model"
				}
				want := sh.evaluate("--model %s/model %s", plainRuns[key], scoring)
				steps := sh.metrics(out)
				exported := steps[3]
				if slices.Contains(names, "best") {
					exported = slices.MinFunc(steps, func(a, b train.Step) int { return cmp.Compare(*a.ValLoss, *b.ValLoss) })
				}
				sh.near("the validation of the exported step", *exported.ValLoss, want.Loss, tolerance)
			}
			if slices.Contains(names, "gguf") {
				sh.sameGGUF(out, slices.Contains(names, "best"))
			}
			if budget > 0 && sh.peak(out) > budget {
				t.Errorf("the peak is %d of %d", sh.peak(out), budget)
			}
		})
	}
}
