package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/comm/commtest"
	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/host/nvlib"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// newSplitShell has models that every kind of parallelism can divide by up to 4, and examples of mixed lengths.
func newSplitShell(t *testing.T) shell {
	const sizes = `"vocab_size": 259, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 3, "num_attention_heads": 4,
		"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": true, "initializer_range": 0.2}`
	sh := shell{T: t, dir: t.TempDir()}
	sh.write("dense.json", `{"model_type": "llama", `+sizes)
	sh.write("experts.json", `{"model_type": "mixtral", "num_local_experts": 5, `+sizes)
	sh.write("wide.json", strings.Replace(fp8Config("llama", ""), `"num_hidden_layers": 1`, `"num_hidden_layers": 2`, 1))
	sh.write("mixed.jsonl", examples(1, 3, 12, 7, 2, 29, 5, 16, 9, 4, 21))
	return sh
}

// splitRecipe has a rate that does not depend on the run's length.
func splitRecipe(hasExperts bool) string {
	return "--data mixed.jsonl --batch 8 --dropout 0.1 --schedule constant --warmup 0 --lr 3e-4 --adam-epsilon 1e-3 --model " +
		map[bool]string{false: "dense.json", true: "experts.json"}[hasExperts]
}

type kindCase struct {
	ranks int
	flags string
}

// eachKind has the kinds alone, and then mixed.
var eachKind = []kindCase{
	{2, "--tp 2"}, {2, "--cp 2"}, {2, "--pp 2 --interleave 2"}, {2, "--ep 2"},
	{4, "--tp 2 --cp 2"}, {4, "--tp 2 --pp 2"}, {4, "--cp 2 --replicas 2"}, {4, "--pp 2 --ep 2"}, {4, "--tp 2"}, {4, "--ep 2"},
	{4, "--tp 2 --ep 4 --ranks-per-host 2"},
}

// onCards are further cases in which a GPU takes paths of its own.
var onCards = []kindCase{
	{3, "--pp 3"}, {2, "--parallel auto"}, {2, "--tp 2 --recompute selective"}, {2, "--ep 2 --recompute full"},
	{2, "--fp8 --tp 2"}, {2, "--fp8 --cp 2"}, {2, "--fp8 --pp 2 --recompute selective"},
}

// tryEachKind has a function run the command's arguments on some ranks, and compares the run with that of one CPU rank.
func tryEachKind(t *testing.T, cases []kindCase, run func(sh shell, ranks int, args string)) {
	all := newSplitShell(t)
	for _, c := range cases {
		name := fmt.Sprint(strings.NewReplacer("--", "", " ", "").Replace(c.flags), "-on-", c.ranks)
		t.Run(name, func(t *testing.T) {
			sh, flags, tolerance := all.in(t), splitRecipe(strings.Contains(c.flags, "--ep"))+" --steps 3 --dtype float32", toRounding
			if strings.Contains(c.flags, "--fp8") { // a last digit may tip a code
				flags, tolerance = flags+" --model wide.json --dtype bfloat16 --fp8", 2e-2
			}
			run(sh, c.ranks, "train --sample-tokens 0 --out "+name+" "+flags+" "+c.flags)
			sh.train(name+"-alone", "%s", flags)
			t.Logf("the weights differ by at most %.2g", sh.sameRun(name, name+"-alone", tolerance))
			if world := sh.metrics(name)[0].World; world != c.ranks {
				t.Errorf("the run had %d ranks", world)
			}
		})
	}
}

func TestEachKindOnTwoHostsUnderMPIRunEqualsOneRank(t *testing.T) {
	hosts := commtest.TwoHosts(t)
	tryEachKind(t, eachKind, func(sh shell, ranks int, args string) {
		cmd := hosts.MPIRun(sh.T, commtest.OpenMPI, ranks/2, strings.Fields(program+" "+args+" --device cpu")...)
		cmd.Dir = sh.dir
		if out, err := cmd.CombinedOutput(); err != nil {
			sh.Fatalf("%v: %s", err, out)
		}
	})
}

// The ranks share the card if there is only one.
func TestEachKindOnGPUsEqualsOneRank(t *testing.T) {
	_, err := nvlib.Open(nvlib.NCCL)
	if err = cmp.Or(cuda.Probe().Err, err); err != nil {
		testenv.MissingGPU(t, err)
	}
	tryEachKind(t, slices.Concat(eachKind, onCards), func(sh shell, ranks int, args string) { sh.run("%s --device cuda --ranks %d", args, ranks) })
}
