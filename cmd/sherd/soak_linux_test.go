package main

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

var (
	kills    = flag.Int("kills", testenv.Effort(2, 12), "how often the soak kills its runs; the long form is 1000")
	soakSeed = flag.Uint64("soak-seed", 5, "chooses the soak's layouts and victims")
)

// TestSoak kills the launcher or one rank, while it starts, resumes, trains or saves, and resumes under another layout each time.
func TestSoak(t *testing.T) {
	const killsOfARun = 10 // rounding adds up over a run's steps
	random := rand.New(rand.NewPCG(*soakSeed, 1))
	for run, left := 0, *kills; left > 0 && !t.Failed(); run++ {
		own := min(left, killsOfARun, testenv.Effort(*kills, (*kills+1)/2))
		left -= own
		t.Run(fmt.Sprint(run), func(t *testing.T) { soak(newSplitShell(t), random, own, (run+int(*soakSeed))%2 == 0) })
	}
}

// anyLayout draws degrees that divide some ranks, and a way to share the data.
func anyLayout(random *rand.Rand, ranks int, hasExperts bool) (flags string) {
	kinds, left := []string{"tp", "cp", "pp"}, ranks
	if hasExperts {
		kinds = append(kinds, "ep", "ep")
	}
	degrees := map[string]int{}
	for _, factor := range []int{3, 2, 2, 2} {
		if kind := kinds[random.IntN(len(kinds))]; left%factor == 0 && random.IntN(5) > 0 && degrees[kind]*factor <= 4 {
			degrees[kind], left = max(degrees[kind], 1)*factor, left/factor
		}
	}
	for _, kind := range slices.Compact(kinds) {
		if degrees[kind] > 0 {
			flags += fmt.Sprintf(" --%s %d", kind, degrees[kind])
		}
	}
	if degrees["pp"] == 2 && random.IntN(2) == 0 {
		flags += " --interleave 2"
	}
	flags += " --recompute " + []string{"auto", "auto", "selective", "full"}[random.IntN(4)]
	parallel := []string{"fsdp", "zero2", "ddp"}[random.IntN(3)]
	if parallel != "ddp" && left%2 == 0 && random.IntN(3) == 0 {
		flags += " --replicas 2"
	}
	return fmt.Sprintf("%s --ranks %d --parallel %s --layout %s", flags, ranks, parallel, []string{"param", "flat"}[random.IntN(2)])
}

var resumedFrom = regexp.MustCompile(`resumed from step (\d+)`)

func soak(sh shell, random *rand.Rand, kills int, hasExperts bool) {
	const mostToEnd = 30 * time.Second
	flags := splitRecipe(hasExperts) + " --steps 100000000"
	counts := []int{1, 2, 2, 2, 2, 2, 2, 3, 3, 4, 4, 4, 4, 4, 6, 8} // of ranks, each of which compiles for itself
	resumed, skips, kinds := 0, 0, map[string]int{}
	for range kills {
		ranks, reached := counts[random.IntN(testenv.Effort(len(counts)-2, len(counts)))], sh.stepsWritten("run")
		layout := anyLayout(random, ranks, hasExperts)
		p := sh.start(onCPU+flags+layout+" --out run --micro-batch %d --save-every %d", []int{1, 8, 8, 8}[random.IntN(4)], 1+random.IntN(2))
		victim, longest := p.Process.Pid, 50*time.Millisecond*time.Duration(ranks)
		if random.IntN(4) > 0 {
			sh.awaitStepOf(p, "run", reached+1+random.IntN(4))
			longest /= 5
			if ranks > 1 && random.IntN(2) == 0 {
				victim = p.ranks()[random.IntN(ranks)]
			}
		}
		time.Sleep(time.Duration(random.Int64N(int64(longest))))
		sh.signal(victim, syscall.SIGKILL)
		// The wait ends once no rank holds the output open.
		hung := time.AfterFunc(mostToEnd, func() { panic(fmt.Sprintf("%v hangs after a kill:\n%s", p.Args, &p.stderr)) })
		err := p.Wait()
		hung.Stop()
		said, status := p.stderr.String(), p.ProcessState.ExitCode()
		if isOwn := victim == p.Process.Pid; isOwn && status != -1 || !isOwn && !strings.Contains(said, " died") && !strings.Contains(said, "killed") ||
			err == nil || strings.Contains(said, "goroutine") {
			sh.Fatalf("%v: %v\n%s", p.Args, err, said)
		}
		if found := resumedFrom.FindStringSubmatch(said); found != nil {
			step, _ := strconv.Atoi(found[1])
			if step < resumed {
				sh.Fatalf("%v resumed from step %d, after an earlier start did so from step %d\n%s", p.Args, step, resumed, said)
			}
			resumed = step
		}
		skips += strings.Count(said, "warning: skipped")
		for _, kind := range []string{"tp", "cp", "pp", "ep"} {
			kinds[kind] += strings.Count(layout, "--"+kind)
		}
	}
	difference := sh.finishAndCompare("run", flags, toRounding)
	sh.Logf("%d kills, under %v; %d unfinished checkpoints skipped, %d steps; the weights differ by at most %.2g",
		kills, kinds, skips, sh.stepsWritten("run"), difference)
	if kept := sh.checkpoints("run"); len(kept) > 3 {
		sh.Errorf("the kills left the checkpoints %v", kept)
	}
}

// awaitStepOf is awaitStep, and says what a process that does not get there has printed.
func (sh shell) awaitStepOf(p *process, out string, step int) {
	defer func() {
		if sh.Failed() {
			sh.Logf("%v: %v\n%s", p.Args, p.Process.Signal(syscall.SIGQUIT), &p.stderr)
		}
	}()
	sh.awaitStep(out, step)
}
