package cpu

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense"
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/fused"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/host/pages"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

var selfTests sync.Map // a func() error for each isa.Set

// selfTest compares a few small kernels of generated code with their portable forms, once in a process. It finds a
// processor or an emulator that computes wrongly, and a system that runs stale code or gives too little memory for it.
func selfTest(set isa.Set) error {
	if set == isa.Portable {
		return nil
	}
	test, _ := selfTests.LoadOrStore(set, sync.OnceValue(func() error {
		err := compareWithPortable(set)
		if err != nil {
			err = fmt.Errorf("the self-test of the %v kernels failed: %w", set, err)
			slog.Warn("sherd takes its portable kernels, which are much slower", "cause", err)
		}
		return err
	}))
	return test.(func() error)()
}

// Every operand and result of a trial is a square, whose side leaves partial vectors and tiles.
const (
	trialSide    = 19
	trialCount   = trialSide * trialSide
	trialArgs    = plan.AttnDV + 1
	trialArgSize = 2048 // bytes
)

// trial runs a kernel that reads the arguments before result, and writes that one.
type trial struct {
	name    string
	in, out ir.DType
	result  int
	run     func(set isa.Set, team *pool.Team, args []device.Ptr) error
}

func trials() []trial {
	byRows, byCols := plan.Matrix{Row: trialSide, Col: 1}, plan.Matrix{Row: 1, Col: trialSide}
	product := func(dtype ir.DType, a, b plan.Matrix) trial {
		k := plan.MatMul{Batch: 1, M: trialSide, N: trialSide, K: trialSide, In: dtype, Out: ir.Float32, A: a, B: b, C: byRows}
		return trial{"a product of " + dtype.String(), dtype, ir.Float32, 2, runDense(func(set isa.Set) (dense.Kernel, error) {
			return dense.NewMatMul(&k, set.Dense())
		})}
	}
	heads := plan.Heads{Position: trialSide}
	attention := runDense(func(set isa.Set) (dense.Kernel, error) {
		return dense.NewAttention(&plan.Attention{
			Batch: 1, Queries: trialSide, Keys: trialSide, Heads: 1, KVHeads: 1, Size: trialSide, DType: ir.Float32,
			Scale: 0.5, Causal: true, Q: heads, K: heads, V: heads, Out: heads,
		}, set.Dense())
	})
	return []trial{
		{"a fused loop", ir.Float32, ir.BFloat16, 1, runSoftmaxLoop},
		product(ir.Float32, byRows, byCols), product(ir.BFloat16, byCols, byRows),
		{"attention", ir.Float32, ir.Float32, plan.AttnOut, attention},
	}
}

func runDense(prepare func(isa.Set) (dense.Kernel, error)) func(isa.Set, *pool.Team, []device.Ptr) error {
	return func(set isa.Set, team *pool.Team, args []device.Ptr) error {
		k, err := prepare(set)
		if err != nil {
			return err
		}
		k.Run(team, args, 0, 0)
		return k.Close()
	}
}

func runSoftmaxLoop(set isa.Set, team *pool.Team, args []device.Ptr) error {
	var code jit.Arena
	strides := loop.Strides{Rows: []int{trialSide}, Col: 1}
	k, err := fused.Compile(&loop.Kernel{
		Rows: []int{trialSide}, Cols: trialSide,
		Args: []loop.Arg{{DType: ir.Float32, Strides: strides}, {DType: ir.BFloat16, Strides: strides, Written: true}},
		Instrs: []loop.Instr{
			{Kind: loop.Load, DType: ir.Float32},
			{Kind: loop.Compute, Op: ir.Exp, DType: ir.Float32, In: []int{0}},
			{Kind: loop.Reduce, Op: ir.Add, DType: ir.Float32, In: []int{1}},
			{Kind: loop.Compute, Op: ir.Div, DType: ir.Float32, In: []int{1, 2}},
		},
		Stores: []loop.Store{{Arg: 1, Value: 3}},
	}, set.Loops(), &code)
	if err == nil {
		k.RunAlone(args[:2], team.Scratch(0, k.ScratchBytes()))
	}
	return errors.Join(err, code.Close())
}

func compareWithPortable(set isa.Set) error {
	const bytes = trialArgs * trialArgSize
	memory, err := pages.Map(bytes)
	if err != nil {
		return err
	}
	defer pages.Unmap(memory, bytes)
	workers := pool.New(1, pool.Options{})
	defer workers.Close()
	team := workers.Acquire()
	defer team.Release()
	var args [trialArgs]device.Ptr
	for i := range args {
		args[i] = device.Ptr(memory) + device.Ptr(i*trialArgSize)
	}
	for _, t := range trials() {
		for i := range t.result * trialCount {
			routine.Write(uintptr(args[i/trialCount])+uintptr(i%trialCount*t.in.Size()), t.in, float32(i*i%29-14)/8)
		}
		var results [2][trialCount]float64
		for side, each := range []isa.Set{set, isa.Portable} {
			clear(view[byte](args[t.result], trialArgSize))
			if err := t.run(each, team, args[:]); err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
			for i := range trialCount {
				results[side][i] = float64(routine.Read(uintptr(args[t.result])+uintptr(i*t.out.Size()), t.out))
			}
		}
		for i, want := range results[1] {
			// One place of a bfloat16 is allowed for.
			if got := results[0][i]; !(math.Abs(got-want) <= 1e-4+math.Abs(want)/100) {
				return fmt.Errorf("%s gives %g where it should give %g", t.name, got, want)
			}
		}
	}
	return nil
}
