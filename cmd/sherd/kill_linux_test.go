package main

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

// ranks returns the processes that a command has started as ranks, by their rank.
func (p *process) ranks() map[int]int {
	found := map[int]int{}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", p.Process.Pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for _, child := range strings.Fields(string(children)) {
			environment, _ := os.ReadFile("/proc/" + child + "/environ")
			var rank int
			if _, rest, ok := strings.Cut("\x00"+string(environment), "\x00RANK="); ok {
				if _, err := fmt.Sscanf(rest, "%d", &rank); err == nil {
					found[rank], _ = strconv.Atoi(child)
				}
			}
		}
	}
	return found
}

// endless is a run that only a signal ends. Its rate does not depend on its length.
const endless = "--model llama.json --data text.txt --seq 16 --dropout 0.1 --schedule constant --steps 100000000 "

// finishAndCompare ends a run a little later, and compares it with an unbroken one.
func (sh shell) finishAndCompare(out, flags string, tolerance float64) (difference float64) {
	sh.Helper()
	steps := sh.stepsWritten(out) + 3
	sh.train(out, "%s --steps %d", flags, steps)
	sh.train(out+"-whole", "%s --steps %d", flags, steps)
	return sh.sameRun(out, out+"-whole", tolerance)
}

func TestSignalsSaveOneStepOnAllRanks(t *testing.T) {
	sh := newShell(t)
	const flags = endless + "--ranks 2"
	for _, c := range []struct {
		signal  syscall.Signal
		oneRank bool
	}{{syscall.SIGINT, false}, {syscall.SIGUSR1, false}, {syscall.SIGTERM, true}} {
		next := sh.stepsWritten("run") + 2
		p := sh.start(onCPU + flags + " --out run")
		sh.awaitStep("run", next)
		target := p.Process.Pid
		if c.oneRank {
			target = p.ranks()[1]
		}
		sh.signal(target, c.signal)
		sh.wait(p, 128+int(c.signal))
		last := len(sh.metrics("run"))
		sh.contains(p.stderr.String(), fmt.Sprintf("stopped at step %d of", last))
		if !slices.Contains(sh.checkpoints("run"), fmt.Sprint(last)) {
			t.Errorf("step %d is not among %v", last, sh.checkpoints("run"))
		}
	}
	sh.finishAndCompare("run", flags, exactly)
}

// Ctrl-C ends the reader of a pipe too, and a closed terminal takes the output with it.
func TestASignalSavesThoughTheOutputIsGone(t *testing.T) {
	sh := newShell(t)
	// The command would inherit an ignored SIGHUP from a test run under nohup.
	heard := make(chan os.Signal, 1)
	signal.Notify(heard, syscall.SIGHUP)
	defer signal.Stop(heard)
	for _, stop := range []syscall.Signal{syscall.SIGINT, syscall.SIGHUP} {
		read, write, err := os.Pipe()
		sh.must(err)
		next := sh.stepsWritten("run") + 2
		p := &process{Cmd: exec.CommandContext(t.Context(), program, strings.Fields(onCPU+endless+"--ranks 2 --out run")...)}
		p.Dir, p.Stdout, p.Stderr = sh.dir, write, write
		sh.must(cmp.Or(p.Start(), write.Close()))
		sh.awaitStep("run", next)
		sh.must(read.Close())
		sh.signal(p.Process.Pid, stop)
		sh.wait(p, 128+int(stop))
		if !slices.Contains(sh.checkpoints("run"), fmt.Sprint(sh.stepsWritten("run"))) {
			t.Errorf("%v: step %d is not among %v", stop, sh.stepsWritten("run"), sh.checkpoints("run"))
		}
	}
}

func (sh shell) signal(pid int, signal syscall.Signal) {
	sh.Helper()
	if pid <= 0 { // which would mean a whole group
		sh.Fatal("the rank was not found")
	}
	sh.must(syscall.Kill(pid, signal))
}

func TestAFolderTakesOneRunAndADeadRankIsRestarted(t *testing.T) {
	sh := newShell(t)
	const flags = endless + "--ranks 2 --save-every 3"
	p := sh.start(onCPU + flags + " --out run --max-restarts 1")
	sh.awaitStep("run", 8)
	first := p.ranks()
	sh.signal(first[0], syscall.SIGSTOP) // to keep the run short
	sh.refuse(1, onCPU+flags+" --out run", "another run is using run")
	reached := sh.stepsWritten("run")
	sh.signal(first[0], syscall.SIGKILL)
	sh.awaitStep("run", reached+5)
	sh.signal(p.Process.Pid, syscall.SIGTERM)
	sh.wait(p, 143, "rank 0", "restart 1 of 1", "resumed from step")
	sh.finishAndCompare("run", flags, exactly)

	p = sh.start(onCPU + flags + " --out other")
	sh.awaitStep("other", 1)
	sh.signal(p.ranks()[1], syscall.SIGKILL)
	sh.wait(p, 1, "rank 1 died")
}

func TestOnlyALostRankIsRestarted(t *testing.T) {
	testenv.Slow(t, "it waits for a frozen rank's time-out")
	t.Setenv("SHERD_FREEZE_TIMEOUT", "3s")
	sh := newShell(t)
	const flags = onCPU + endless + "--max-restarts 2 --out run"
	for _, ranks := range []int{1, 2} {
		p := sh.start(flags+" --ranks %d --data absent.txt", ranks)
		sh.wait(p, 1, "absent.txt")
		if strings.Contains(p.stderr.String(), "restart") {
			t.Errorf("bad data was tried again:\n%s", &p.stderr)
		}
	}
	p := sh.start(flags + " --ranks 2")
	sh.awaitStep("run", 1)
	sh.signal(p.ranks()[1], syscall.SIGSTOP)
	sh.awaitStep("run", sh.stepsWritten("run")+5)
	sh.signal(p.ranks()[1], syscall.SIGTERM)
	sh.wait(p, 143, "rank 1 froze", "restart 1 of 2")
	if strings.Contains(p.stderr.String(), "restart 2") {
		t.Errorf("a run that was asked to stop went on:\n%s", &p.stderr)
	}
}
