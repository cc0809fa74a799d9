//go:build linux && !static

package dist_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/internal/comm/commtest"
	"github.com/sherd-ml/sherd/internal/cuda"
	"github.com/sherd-ml/sherd/internal/nvlib"
	"github.com/sherd-ml/sherd/internal/testenv"
	"github.com/sherd-ml/sherd/internal/testkit"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// TestMain makes this binary a rank when it is started as `BINARY rank DEVICE SCENARIO FOLDER`.
func TestMain(m *testing.M) {
	if len(os.Args) != 5 || os.Args[1] != "rank" {
		os.Exit(m.Run())
	}
	if err := beRank(os.Args[2], scenarios[os.Args[3]], os.Args[4]); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func beRank(device string, scenario func(*sherd.Session, *dist.Group, string), folder string) error {
	s, err := sherd.NewSession(sherd.Options{Device: device, Seed: 1})
	if err != nil {
		return err
	}
	world, err := dist.Join(s, dist.Options{})
	if err != nil {
		return err
	}
	if err = sherd.Try(func() { scenario(s, world, folder) }); err != nil {
		world.Fail(err)
	}
	return cmp.Or(err, world.Close(), s.Close())
}

// processSteps is enough for a GPU to capture a step and then replay it.
const processSteps = 5

// processTrials has each strategy eager and compiled. Four ranks compile only the hybrids, which two do not allow.
func processTrials(ranks int) (list []trial) {
	for i, st := range strategies(ranks) {
		if hybrid := st.replicas > 0; hybrid == (ranks == 4) {
			list = append(list, trial{strategy: st, mode: compiled, accumulation: []string{syncEach, syncLast}[i/2%2], recompute: i%3 == 0, steps: processSteps})
		}
		if st.replicas == 0 && ranks != 4 {
			list = append(list, trial{strategy: st, mode: eager, accumulation: syncLast, recompute: i%3 == 1, steps: processSteps})
		}
	}
	return list
}

type report struct {
	Transport string
	Histories []history
}

var scenarios = map[string]func(s *sherd.Session, world *dist.Group, folder string){
	"train": func(s *sherd.Session, world *dist.Group, folder string) {
		r := report{Transport: world.Transport()}
		for _, tr := range processTrials(world.Size()) {
			start := time.Now()
			if r.Histories = append(r.Histories, tr.train(s, world)); world.Rank() == 0 {
				fmt.Println(tr, time.Since(start).Round(time.Millisecond))
			}
		}
		check(os.WriteFile(filepath.Join(folder, fmt.Sprint(world.Rank())), must(json.Marshal(r)), 0o600))
	},
	// Rank 1 dies while rank 0 waits for the loss of a step that it has issued.
	"death": func(s *sherd.Session, world *dist.Group, _ string) {
		m := testkit.NewMLP(s)
		full.spread(world, append(m.Units(), m)...)
		opt, step := optim.NewSGD(nn.Params(m)), s.Compile()
		for i := range 9 {
			if i == 8 && world.Rank() == 1 {
				time.Sleep(300 * time.Millisecond)
				check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
			}
			must(step.Run(func() *sherd.Tensor {
				loss := m.Loss(s, i, world.Rank(), 1)
				loss.Backward()
				opt.Step()
				return loss
			})).Item()
			fmt.Println("read step", i)
		}
	},
}

func rankCommand(device, scenario, folder string) []string {
	return []string{must(os.Executable()), "rank", device, scenario, folder}
}

// startRanks runs processes as a user would by hand, and returns their outputs.
func startRanks(t *testing.T, n int, command []string) (outputs []string, err error) {
	var ranks sync.WaitGroup
	outputs, failures, folder := make([]string, n), make([]error, n), t.TempDir()
	for rank := range n {
		cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
		cmd.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", n), fmt.Sprint("LOCAL_RANK=", rank),
			fmt.Sprint("LOCAL_WORLD_SIZE=", n), "SHERD_JOB="+t.Name(), "TMPDIR="+folder)
		ranks.Go(func() {
			var out []byte
			out, failures[rank] = cmd.CombinedOutput()
			outputs[rank] = string(out)
		})
	}
	ranks.Wait()
	return outputs, errors.Join(failures...)
}

func compareReports(t *testing.T, folder string, ranks int, transport string, want history) {
	for rank := range ranks {
		var r report
		testkit.Must(t, json.Unmarshal(must(os.ReadFile(filepath.Join(folder, fmt.Sprint(rank)))), &r))
		if r.Transport != transport {
			t.Errorf("rank %d used %s, want %s", rank, r.Transport, transport)
		}
		for i, tr := range processTrials(ranks) {
			r.Histories[i].compare(t, fmt.Sprint("rank ", rank, " of ", tr), want, rounding)
		}
	}
}

// With two ranks on each host, the hybrids shard in shared memory and replicate over MPI.
func TestTwoHostsUnderMPIRunEqualOneRank(t *testing.T) {
	hosts, want := commtest.TwoHosts(t), onOneRank(t, trial{steps: processSteps})
	for perHost, kind := range map[int]commtest.MPI{1: commtest.MPICH, 2: commtest.OpenMPI} {
		t.Run(fmt.Sprint(kind), func(t *testing.T) {
			folder := t.TempDir()
			if out, err := hosts.MPIRun(kind, perHost, rankCommand("cpu", "train", folder)...).CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
			compareReports(t, folder, 2*perHost, "mpi", want)
		})
	}
}

func needNCCL(t *testing.T) {
	_, err := nvlib.Open(nvlib.NCCL)
	if err = cmp.Or(cuda.Probe().Err, err); err != nil {
		testenv.MissingGPU(t, err)
	}
}

// The ranks share the card if there is only one.
func TestGPURanksEqualOneRank(t *testing.T) {
	needNCCL(t)
	var want history
	testkit.Must(t, job(1, sherd.Options{Device: "cuda"}, func(s *sherd.Session, world *dist.Group) {
		want = trial{steps: processSteps}.train(s, world)
	}))
	want.compare(t, "one GPU against the CPU", onOneRank(t, trial{steps: processSteps}), rounding)
	for _, ranks := range []int{2, 4} {
		t.Run(fmt.Sprint(ranks), func(t *testing.T) {
			folder := t.TempDir()
			out, err := startRanks(t, ranks, rankCommand("cuda", "train", folder))
			if t.Log(strings.Join(out, "")); err != nil {
				t.Fatal(err)
			}
			compareReports(t, folder, ranks, "nccl", want)
		})
	}
}

func TestNoResultIsReadAfterARankDies(t *testing.T) { noResultAfterDeath(t, "cpu") }

func TestGPUGivesNoResultAfterARankDies(t *testing.T) {
	needNCCL(t)
	noResultAfterDeath(t, "cuda")
}

func noResultAfterDeath(t *testing.T, device string) {
	out, _ := startRanks(t, 2, rankCommand(device, "death", ""))
	if !strings.Contains(out[0], "read step 7") || strings.Contains(out[0], "read step 8") || !strings.Contains(out[0], "rank 1 died") {
		t.Errorf("rank 0 said:\n%s", out[0])
	}
}
