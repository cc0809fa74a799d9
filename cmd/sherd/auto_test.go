package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
	"github.com/sherd-ml/sherd/train"
)

func (sh shell) plan(format string, args ...any) (p train.Planned) {
	sh.Helper()
	sh.must(json.Unmarshal(sh.run("plan --json "+format, args...).stdout.Bytes(), &p))
	return p
}

func TestAChosenLayoutCanBeTypedAgain(t *testing.T) {
	sh := newShell(t)
	const flags = "--model micro --hardware h200 --ranks 2 --batch 3 --seq 32"
	chosen := sh.plan(flags + " --parallel auto")
	if again := sh.plan("%s %s", flags, chosen.Layout); again.StepMillis != chosen.StepMillis || again.PeakBytes != chosen.PeakBytes || again.DType != "bfloat16" {
		t.Errorf("%s was predicted as %+v, and typed as %+v", chosen.Layout, chosen, again)
	}
	if kept := sh.plan(flags + " --parallel auto --tp 2 --micro-batch 1"); !strings.HasSuffix(kept.Layout, "--tp 2 --micro-batch 1") {
		t.Errorf("the choice %s has not kept the flags that were given", kept.Layout)
	}
	sh.refuse(2, "bench micro --hardware h100", "needs --parallel auto")
	sh.refuse(2, "generate --model micro --parallel auto", "generate does not take it")
	sh.refuse(1, "plan --hardware b200", "use h100, h200, h100-500w, or a file")
}

func TestRanksChooseOneLayout(t *testing.T) {
	testenv.Slow(t, "jobs of several ranks")
	sh := newShell(t)
	sh.write("rows.jsonl", examples(1, 3, 28, 7, 2, 20, 5, 9, 1, 14, 4))
	const flags = "--device cpu --model micro --data rows.jsonl --batch 4"
	sh.near("the loss", sh.evaluate(flags+" --ranks 3 --parallel auto").Loss, sh.evaluate(flags).Loss, toRounding)
	sh.contains(sh.run("bench micro --device cpu --ranks 2 --batch 1 --steps 1 --parallel auto --json").stdout.String(), `"layout":"--parallel `)

	// The run's settings have the choice, so that they repeat it.
	sh.contains(sh.run("train %s --out run --steps 2 --ranks 2 --parallel auto", flags).stderr.String(), "layout: --parallel ")
	sh.run("train --config run/settings.yaml --out again")
	sh.sameRun("again", "run", 0)
}

func TestMeasuredRatesServeAPlan(t *testing.T) {
	testenv.Slow(t, "timing kernels")
	sh := newShell(t)
	p := sh.run("measure --device cpu --ranks 2 --threads 1 --time 1ms")
	sh.contains(p.stderr.String(), "the link between hosts is assumed")
	sh.write("here.json", p.stdout.String())
	if got := sh.plan("--model micro --hardware here.json --ranks 4"); got.Device != "cpu" || got.RanksPerHost != 2 || !(got.StepMillis > 0) {
		t.Errorf("the plan is %+v", got)
	}
}
