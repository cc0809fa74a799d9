package cuda

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// CompilePlan compiles every kernel that a plan may need, for an architecture such as "sm_80", and keeps nothing.
// It needs NVRTC, but no GPU.
func CompilePlan(p *plan.Plan, arch string) error {
	number, err := strconv.Atoi(strings.TrimPrefix(arch, "sm_"))
	if err != nil || !strings.HasPrefix(arch, "sm_") || number < oldestArch {
		return fmt.Errorf("cannot compile for %q: name sm_%d or a later architecture", arch, oldestArch)
	}
	compiler, err := nv.OpenNVRTC()
	if err != nil {
		return err
	}
	if !compiler.Knows(number) {
		return fmt.Errorf("NVRTC %s does not know %s", compiler.Version(), arch)
	}
	var functions []emit.Function
	for _, deterministic := range []bool{false, true} {
		steps, err := lowerPlan(p, emit.Arch(number), deterministic, nil)
		if err != nil {
			return err
		}
		for _, k := range kernelsOf(steps) {
			functions = append(functions, k.Function)
		}
	}
	_, err = compileModules(compiler, number, distinct(functions))
	return err
}

// module is the compiled form of some functions.
type module struct {
	functions []emit.Function
	image     []byte
}

func distinct(functions []emit.Function) []emit.Function {
	slices.SortFunc(functions, func(a, b emit.Function) int { return cmp.Compare(a.Name, b.Name) })
	return slices.CompactFunc(functions, func(a, b emit.Function) bool { return a.Name == b.Name })
}

// mostModules is about where NVRTC stops gaining from more threads.
const mostModules = 8

// compileModules deals the functions into modules of equal effort, and compiles them at once.
func compileModules(compiler *nv.NVRTC, arch int, functions []emit.Function) ([]module, error) {
	modules := make([]module, min(len(functions), runtime.GOMAXPROCS(0), mostModules))
	efforts := make([]int, len(modules))
	slices.SortStableFunc(functions, func(a, b emit.Function) int { return b.Effort - a.Effort })
	for _, f := range functions {
		lightest := slices.Index(efforts, slices.Min(efforts))
		modules[lightest].functions = append(modules[lightest].functions, f)
		efforts[lightest] += f.Effort
	}
	errs := make([]error, len(modules))
	var compiled sync.WaitGroup
	for i := range modules {
		compiled.Go(func() {
			var source strings.Builder
			source.WriteString(emit.Prelude())
			for _, f := range modules[i].functions {
				source.WriteString(f.Source)
			}
			modules[i].image, errs[i] = compiler.Compile(source.String(), arch)
		})
	}
	compiled.Wait()
	if err := cmp.Or(errs...); err != nil {
		return nil, fmt.Errorf("cannot compile a GPU kernel for sm_%d: %w", arch, err)
	}
	return modules, nil
}

// cachedModules is compileModules for what the cache lacks. The entry of a function names a module that holds it.
func cachedModules(compiler *nv.NVRTC, arch int, cache *diskCache, functions []emit.Function) ([]module, error) {
	setting := keyOf(compiler.Version(), arch, emit.Prelude())
	var modules []module
	var missing []emit.Function
	places := map[cacheKey]int{}
	for _, f := range functions {
		var key cacheKey
		copy(key[:], cache.get(keyOf(setting, f.Name)))
		if _, known := places[key]; !known {
			image := cache.get(key)
			if image == nil {
				missing = append(missing, f)
				continue
			}
			places[key], modules = len(modules), append(modules, module{image: image})
		}
		m := &modules[places[key]]
		m.functions = append(m.functions, f)
	}
	fresh, err := compileModules(compiler, arch, missing)
	for _, m := range fresh {
		key := sha256.Sum256(m.image)
		cache.put(key, m.image)
		for _, f := range m.functions {
			cache.put(keyOf(setting, f.Name), key[:])
		}
	}
	return append(modules, fresh...), err
}

// kernelSet holds a device's compiled functions, by name.
type kernelSet struct {
	compiler *nv.NVRTC
	modules  map[nv.Module][]string // with the names of their functions
	loaded   map[string]nv.Function
}

// loadKernels gives the kernels their functions.
func (d *gpu) loadKernels(kernels []*kernel) error {
	set := &d.kernels
	if set.loaded == nil {
		set.modules, set.loaded = map[nv.Module][]string{}, map[string]nv.Function{}
	}
	var missing []emit.Function
	for _, k := range kernels {
		if set.loaded[k.Name] == 0 {
			missing = append(missing, k.Function)
		}
	}
	modules, err := cachedModules(set.compiler, d.card.Arch, d.cache, distinct(missing))
	if err != nil {
		return err
	}
	for _, m := range modules {
		handle, err := d.driver.LoadModule(m.image)
		if err != nil {
			return fmt.Errorf("cannot load GPU kernels: %w", err)
		}
		set.modules[handle] = nil
		for _, f := range m.functions {
			function, err := d.driver.Function(handle, f.Name, f.Shared)
			if err != nil {
				return fmt.Errorf("cannot load the GPU kernel %s: %w", f.Name, err)
			}
			set.loaded[f.Name], set.modules[handle] = function, append(set.modules[handle], f.Name)
		}
	}
	// PTX for an older architecture would lack the wait.
	early := d.driver.StartsEarly(d.card) && set.compiler.Knows(d.card.Arch)
	for _, k := range kernels {
		k.function, k.early = set.loaded[k.Name], early && k.TakesTurn
		k.processors, k.scratch = d.card.Processors&^1, d.scratch
	}
	return nil
}

func (set *kernelSet) close(driver *nv.Driver) {
	for m := range set.modules {
		driver.UnloadModule(m)
	}
}
