package cuda

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func openCompiler(t *testing.T) *nv.NVRTC {
	compiler, err := nv.OpenNVRTC()
	if errors.Is(err, ErrMissing) {
		testenv.Missing(t, "%v", err)
	}
	must(t, err)
	return compiler
}

func TestEveryKindOfKernelCompiles(t *testing.T) {
	openCompiler(t)
	steps := append(packedAttention(2, 2, 20, 64, 2, 1, 16).plan().Steps,
		productStep([3]int{1, 2, 3}, 1025, 1025, 1025, ir.BFloat16, ir.Float32, 0, 1),
		gramStep(8, 2048, 1024, ir.BFloat16, 0, 1),
		plan.Step{Kernel: &plan.Scan{Outer: 2, Size: 5000, Inner: 1, DType: ir.Int64}, Args: make([]plan.Arg, 2)})
	steps = append(steps, expertSteps(3, 300, 64, 64, false)[2], plan.Step{Kernel: &plan.Sort{Rows: 2, Size: 9, Keep: 2, DType: ir.Int64}, Args: make([]plan.Arg, 2)})
	steps = append(steps, modelDelta{packedAttention(2, 2, 20, 64, 2, 1, 16)}.plan().Steps[testenv.Effort(2, 0):]...)
	all := planOf(1+plan.DeltaArgs, steps...)
	must(t, CompilePlan(all, "sm_90"))
	must(t, CompilePlan(withWorkloads(t, all), "sm_80"))
}

func TestCompilePlanRefusesBadInput(t *testing.T) {
	openCompiler(t)
	good := planOf(1, addStep([2]int{0, 0}, [2]int{0, 0}, 1))
	for want, err := range map[string]error{
		"sm_80 or a later":       CompilePlan(good, "sm_75"),
		`"hopper"`:               CompilePlan(good, "hopper"),
		"does not know sm_999":   CompilePlan(good, "sm_999"),
		"outside the plan's 1":   CompilePlan(planOf(1, addStep([2]int{1, 0}, [2]int{0, 0}, 1)), "sm_80"),
		"not an earlier collect": CompilePlan(planOf(1, plan.Step{Kernel: &plan.Wait{}}), "sm_80"),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestCacheSurvivesRacesAndDamage(t *testing.T) {
	compiler := openCompiler(t)
	isChild := os.Getenv("SHERD_TEST_COLD_CHILD") != ""
	if !isChild {
		t.Setenv("SHERD_CACHE", t.TempDir())
	}
	open := func() *diskCache { return openDiskCache(func(_, message string) { t.Error(message) }) }
	compile := func() (written int) {
		var functions []emit.Function
		for size := range 3 {
			functions = append(functions, emit.Scan(&plan.Scan{Outer: 1, Size: 1 + size, Inner: 1, DType: ir.Int32}).Function)
		}
		cache := open()
		before := filesOf(cache)
		modules, err := cachedModules(compiler, 80, cache, functions)
		found := 0
		for _, m := range modules {
			for _, f := range m.functions {
				if bytes.HasPrefix(m.image, []byte("\x7fELF")) && bytes.Contains(m.image, []byte(f.Name)) {
					found++
				}
			}
		}
		if err != nil || found != len(functions) {
			t.Errorf("found %d of the functions, and %v", found, err)
		}
		for path, info := range filesOf(cache) {
			if !os.SameFile(info, before[path]) {
				written++
			}
		}
		return written
	}
	if isChild {
		compile()
		return
	}
	var cold sync.WaitGroup
	for range 4 {
		process := exec.Command(os.Args[0], "-test.run", "^"+t.Name()+"$")
		process.Env = append(os.Environ(), "SHERD_TEST_COLD_CHILD=1")
		cold.Go(func() {
			if output, err := process.CombinedOutput(); err != nil {
				t.Errorf("a cold process: %v\n%s", err, output)
			}
		})
	}
	cold.Wait()
	if written := compile(); written != 0 {
		t.Errorf("a warm cache got %d new files", written)
	}
	// Races and repairs may leave modules that nothing names, so each file is cut in a copy of a plain cache.
	plain := t.TempDir()
	t.Setenv("SHERD_CACHE", plain)
	compile()
	for path, info := range filesOf(open()) {
		t.Setenv("SHERD_CACHE", t.TempDir())
		must(t, os.CopyFS(os.Getenv("SHERD_CACHE"), os.DirFS(plain)))
		must(t, os.Truncate(filepath.Join(open().folder, filepath.Base(path)), info.Size()-1))
		if compile() == 0 {
			t.Errorf("a cut file of %d bytes was not replaced", info.Size())
		}
	}
}

func filesOf(cache *diskCache) map[string]os.FileInfo {
	files := map[string]os.FileInfo{}
	paths, _ := filepath.Glob(filepath.Join(cache.folder, "*"))
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			files[path] = info
		}
	}
	return files
}

func TestAnUnknownOpIsRefused(t *testing.T) {
	step := addStep([2]int{0, 0}, [2]int{0, 0}, 1)
	instrs := step.Kernel.(*plan.Loop).Instrs
	instrs[len(instrs)-1].Op = 255
	if _, err := lowerPlan(planOf(1, step), 80, false, nil); err == nil || !strings.Contains(err.Error(), "op(255)") {
		t.Errorf("got the error %v", err)
	}
}

func TestCacheKeepsToItsLimit(t *testing.T) {
	t.Setenv("SHERD_CACHE", t.TempDir())
	cache := openDiskCache(func(_, message string) { t.Error(message) })
	cache.limit = 128 * 4096
	cache.untilTrim.Store(0)
	foreign := filepath.Join(cache.folder, "notes.txt")
	must(t, os.WriteFile(foreign, nil, 0o600))
	for i := range 300 {
		cache.put(keyOf(i), []byte("x"))
		must(t, os.Chtimes(cache.path(keyOf(i)), time.Time{}, time.Unix(int64(1e9+i), 0)))
		if cache.get(keyOf(0)) == nil {
			t.Fatalf("an entry in use went after %d others", i)
		}
	}
	files := filesOf(cache)
	if len(files) < 100 || len(files) > 128+1 || files[foreign] == nil || cache.get(keyOf(1)) != nil || cache.get(keyOf(299)) == nil {
		t.Errorf("%d files are left, and they should be the newest", len(files))
	}
}

func TestUnwritableCacheIsOnlyANotice(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, nil, 0o600))
	t.Setenv("SHERD_CACHE", file)
	var notice string
	cache := openDiskCache(func(_, message string) { notice = message })
	cache.put(keyOf(1), []byte("x"))
	if cache.get(keyOf(1)) != nil || !strings.Contains(notice, "SHERD_CACHE") {
		t.Errorf("the notice is %q", notice)
	}
}

func TestProbeAgreesWithOpen(t *testing.T) {
	report := Probe()
	d, err := Open(Options{})
	if err == nil {
		t.Log(d.Describe())
		must(t, d.Close())
	}
	if (err == nil) != (report.Err == nil) || err != nil && (!errors.Is(err, ErrMissing) || err.Error() != report.Err.Error()) {
		t.Errorf("Open gave %v, and Probe %v", err, report.Err)
	}
	for _, library := range report.Libraries {
		t.Logf("%+v", library)
		if (library.Err == nil) == (library.Version == "") {
			t.Errorf("%s has either both or neither of a version and an error", library.Name)
		}
	}
}
