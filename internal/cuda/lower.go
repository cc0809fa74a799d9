package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// address is an offset from one of a run's bases, or null.
type address struct {
	base   int
	offset int64
}

var null = address{base: -1}

func addressOf(arg plan.Arg) address {
	if arg.Low == arg.High {
		return null
	}
	return address{arg.Base, arg.Offset}
}

func (a address) plus(bytes int) address { return address{a.base, a.offset + int64(bytes)} }

// alignment is what every run guarantees, up to the 16 bytes that any base has.
func (a address) alignment() int { return int((a.offset | 16) & -(a.offset | 16)) }

// kernel is a launch of our own code. Equal launches of a plan share one.
type kernel struct {
	emit.Launch
	batched    bool // Function is Batched
	function   nv.Function
	early      bool
	processors int     // of the card, in whole pairs
	scratch    uintptr // the device's
}

// action is one call that enqueues work. At most one of its pointers is set; with none, it is a collective or a wait.
type action struct {
	steps     []int // several for a batch, with one layer of the grid for each
	addresses []address
	size      liveSize
	kernel    *kernel
	product   *product
	fused     *nv.Fused
	linked    *linked // if the kernel does the work of several steps
	strides   []int   // for a portion of cuDNN's batch: at each address, the bytes from one element to the next
	branching
}

// lowering turns steps into actions. It needs no GPU.
type lowering struct {
	arch          emit.Arch
	deterministic bool
	fused         map[int][]*nv.Fused // by step and portion, where cuDNN does the work
	emitted       map[plan.Kernel][]*kernel
	kernels       map[string]*kernel
}

// lowerPlan returns the actions of each step. Kernels are not yet loaded, nor products chosen.
func lowerPlan(p *plan.Plan, arch emit.Arch, deterministic bool, fused map[int][]*nv.Fused) ([][]action, error) {
	l := lowering{arch, deterministic, fused, map[plan.Kernel][]*kernel{}, map[string]*kernel{}}
	steps := make([][]action, len(p.Steps))
	for i := range p.Steps {
		err := checkStep(p, i)
		if err == nil && usesFP8(p.Steps[i].Kernel) {
			err = checkFP8("the card", arch)
		}
		if err == nil {
			steps[i], err = l.step(i, &p.Steps[i])
		}
		if err != nil {
			return nil, fmt.Errorf("step %d of the plan: %w", i, err)
		}
		size := liveSizeOf(&p.Steps[i])
		for n := range steps[i] {
			a := &steps[i][n]
			a.steps, a.size.count, a.size.bound = []int{i}, size.count, size.bound
		}
	}
	if arch == 90 && !deterministic { // a chain rounds less often, and offloading may break one up
		l.useChains(p, steps)
		l.useBothWays(p, steps)
		l.useCells(p, steps)
		l.useShallows(p, steps)
		useBiases(p, steps)
	}
	l.useTotals(p, steps)
	chooseBatched(p, steps)
	return steps, nil
}

func checkStep(p *plan.Plan, i int) error {
	step, want := &p.Steps[i], 0
	switch k := step.Kernel.(type) {
	case *plan.Loop:
		want = len(k.Args)
	case *plan.MatMul, *plan.Scatter, *plan.Conv:
		want = 3
	case *plan.Scan, *plan.Sort:
		want = 2
	case *plan.Grouped:
		want = 4
	case *plan.DeltaRule:
		want = plan.DeltaArgs
	case *plan.Attention:
		want = plan.AttnStats + 1
		if k.Backward {
			want = plan.AttnDV + 1
		}
		if k.BiasGrad {
			want = plan.AttnDBias + 1
		}
	case *plan.Collective:
		if err := k.Check(); err != nil {
			return err
		}
		want = k.Args()
	case *plan.Wait:
		if k.Start < 0 || k.Start >= i || !isCollective(p.Steps[k.Start]) {
			return fmt.Errorf("it waits for step %d, which is not an earlier collective", k.Start)
		}
	case *plan.Host:
	default:
		return fmt.Errorf("a GPU cannot run a kernel of type %T", k)
	}
	if err := checkDTypes(step.Kernel); err != nil {
		return err
	}
	if extent, bound := plan.Varying(step.Kernel); extent != plan.Fixed && (bound < 1 || step.Count < 0) {
		return fmt.Errorf("%s has a size that cannot vary, or no count for it", step.Kernel.Name())
	}
	if len(step.Args) < want {
		return fmt.Errorf("%s has %d arguments, and needs %d", step.Kernel.Name(), len(step.Args), want)
	}
	if slices.ContainsFunc(step.Args, func(a plan.Arg) bool { return a.Low != a.High && (a.Base < 0 || a.Base >= p.Bases) }) {
		return fmt.Errorf("%s has an argument outside the plan's %d bases", step.Kernel.Name(), p.Bases)
	}
	if has, needs := step.Workspace.High-step.Workspace.Low, workspace(step.Kernel); has < needs {
		return fmt.Errorf("%s has %d bytes of workspace, and needs %d", step.Kernel.Name(), has, needs)
	}
	return nil
}

// checkDTypes leaves attention and collectives to those who run them.
func checkDTypes(kernel plan.Kernel) error {
	switch k := kernel.(type) {
	case *plan.Loop:
		return emit.Check(k.DTypes()...)
	case *plan.Scatter:
		return emit.Check(k.DType)
	case *plan.Scan:
		return emit.Check(k.DType)
	case *plan.DeltaRule:
		return emit.Check(k.DType)
	case *plan.Sort:
		if !emit.Sorts(k.DType, k.Size) {
			return fmt.Errorf("on a GPU, no kernel sorts rows of %d %s", k.Size, k.DType)
		}
	case *plan.Grouped:
		if !emit.Groups(k.In) && !ir.IsFP8(k.In) || !emit.Groups(k.Out) {
			return fmt.Errorf("on a GPU, no grouped product takes %s to %s", k.In, k.Out)
		}
	case *plan.MatMul:
		if !nv.Multiplies(k.In) || !nv.Multiplies(k.Out) {
			return fmt.Errorf("on a GPU, no product takes %s to %s", k.In, k.Out)
		}
	}
	return nil
}

func isCollective(step plan.Step) bool {
	_, is := step.Kernel.(*plan.Collective)
	return is
}

func addressesOf(args []plan.Arg) []address {
	addresses := make([]address, len(args))
	for i, arg := range args {
		addresses[i] = addressOf(arg)
	}
	return addresses
}

func (l *lowering) step(i int, step *plan.Step) ([]action, error) {
	addresses := addressesOf(step.Args)
	switch k := step.Kernel.(type) {
	case *plan.MatMul:
		if usesFP8(k) {
			return l.fp8MatMul(k, addresses, addressOf(step.Workspace)), nil
		}
		return l.matMul(k, [3]address(addresses), addressOf(step.Workspace)), nil
	case *plan.Grouped:
		return l.grouped(k, addresses, addressOf(step.Workspace)), nil
	case *plan.Attention:
		return l.attention(k, addresses, addressOf(step.Workspace), l.fused[i])
	case *plan.Conv:
		return l.conv(k, [3]address(addresses), addressOf(step.Workspace), l.fused[i])
	case *plan.DeltaRule:
		return l.deltaRule(k, addresses, addressOf(step.Workspace)), nil
	case *plan.Collective, *plan.Wait, *plan.Host:
		return []action{{addresses: addresses}}, nil
	}
	if l.emitted[step.Kernel] == nil {
		var launches []emit.Launch
		switch k := step.Kernel.(type) {
		case *plan.Loop:
			if err := k.Verify(); err != nil {
				return nil, err
			}
			launches = emit.Loop(&k.Kernel, l.arch)
		case *plan.Scatter:
			launches = append(launches, emit.Scatter(k, l.deterministic))
		case *plan.Scan:
			launches = append(launches, emit.Scan(k))
		case *plan.Sort:
			launches = append(launches, emit.Sort(k))
		}
		l.emitted[step.Kernel] = l.share(launches...)
	}
	return launchesOf(l.emitted[step.Kernel], addresses...), nil
}

func (l *lowering) share(launches ...emit.Launch) (kernels []*kernel) {
	for _, launch := range launches {
		key := fmt.Sprint(launch.Name, launch.Blocks, launch.Extra, launch.Maps, launch.At != nil)
		if l.kernels[key] == nil {
			l.kernels[key] = &kernel{Launch: launch}
		}
		kernels = append(kernels, l.kernels[key])
	}
	return kernels
}

func launchesOf(kernels []*kernel, addresses ...address) (actions []action) {
	for _, k := range kernels {
		actions = append(actions, action{kernel: k, addresses: addresses})
	}
	return actions
}

func kernelsOf(steps [][]action) (kernels []*kernel) {
	for _, actions := range steps {
		for _, a := range actions {
			if a.kernel != nil {
				kernels = append(kernels, a.kernel)
			}
		}
	}
	return kernels
}
