package main

import (
	"encoding/json"
	"testing"
)

func TestPlanReportsForDevicesAndRanksThatAreNotThere(t *testing.T) {
	sh := newShell(t)
	const common = "plan --model small --device cuda --ranks 2048 --batch 4096 --seq 256 "
	var plan struct {
		Peak        int64 `json:"peak_bytes"`
		Parts       map[string]int64
		Kernels     int
		Collectives map[string]int
	}
	sh.must(json.Unmarshal(sh.run(common+"--json --html plan.html").stdout.Bytes(), &plan))
	var sum int64
	for _, bytes := range plan.Parts {
		sum += bytes
	}
	if plan.Peak == 0 || sum != plan.Peak || plan.Kernels == 0 || plan.Collectives["reduce_scatter"] != 5 {
		t.Errorf("the plan is %+v", plan)
	}
	sh.contains(sh.read("plan.html"), "One rank needs", "2048 ranks with fsdp")
	sh.contains(sh.run(common+"--parallel ddp").stdout.String(), "peak of one rank", "activations", "all_reduce")
}

func TestPlanRefusesBadInput(t *testing.T) {
	sh := newShell(t)
	sh.refuse(2, "plan --ranks 0", "--ranks")
	sh.refuse(2, "plan --batch 0", "--batch")
	sh.refuse(2, "plan --batch 1000000 --seq 2000", "tokens")
	sh.refuse(2, "plan --ranks 4 --replicas 3", "--replicas")
	sh.refuse(1, "plan --device cpu --model micro --html missing/plan.html", "missing/plan.html")
	sh.refuse(1, "plan --device cpu --model micro --memory 200KiB", "it would fit with")
}
