package cuda

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/testing/testenv"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// testGPU is a device, and what it has said through Notify.
type testGPU struct {
	*gpu
	mutex   sync.Mutex
	notices []string
}

func openGPU(t testing.TB, deterministic bool) *testGPU {
	t.Helper()
	d := new(testGPU)
	opened, err := Open(Options{Deterministic: deterministic, Notify: func(notice string) {
		d.mutex.Lock()
		defer d.mutex.Unlock()
		d.notices = append(d.notices, notice)
	}})
	if errors.Is(err, ErrMissing) {
		testenv.MissingGPU(t, err)
	}
	must(t, err)
	d.gpu = opened.(*gpu)
	t.Cleanup(func() { must(t, d.Close()) })
	return d
}

func (d *testGPU) expectSilence(t testing.TB) {
	t.Helper()
	if len(d.notices) > 0 {
		t.Errorf("the device took slower paths: %q", d.notices)
	}
}

func allocate(t testing.TB, d device.Device, bytes int64) device.Ptr {
	t.Helper()
	p, err := d.Alloc(bytes)
	must(t, err)
	t.Cleanup(func() { d.Free(p, bytes) })
	return p
}

func (d *testGPU) load(t testing.TB, p *plan.Plan) *program {
	t.Helper()
	loaded, err := d.Load(p)
	must(t, err)
	t.Cleanup(loaded.Close)
	return loaded.(*program)
}

// loadWithoutCuDNN is load with our own kernels for all attention and convolutions.
func (d *testGPU) loadWithoutCuDNN(t testing.TB, p *plan.Plan) *program {
	t.Helper()
	var steps [][]action
	must(t, d.Do(func() (err error) {
		steps, err = d.prepareWith(p, nil)
		return err
	}))
	return d.newProgram(p, steps)
}

// loadGeneral is load with the kernels that every card has, for a plan without products.
func (d *testGPU) loadGeneral(t testing.TB, p *plan.Plan) *program {
	t.Helper()
	steps, err := lowerPlan(p, 86, false, nil)
	must(t, err)
	must(t, d.Do(func() error { return d.loadKernels(kernelsOf(steps)) }))
	return d.newProgram(p, steps)
}

func (p *program) runAll(t testing.TB, run *device.Run) {
	t.Helper()
	must(t, p.Run(run, 0, len(p.steps)))
}

func bytesOf[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(values[0])))
}

func read[T any](t testing.TB, d device.Device, p device.Ptr, count int) []T {
	t.Helper()
	values := make([]T, count)
	must(t, d.Read(bytesOf(values), p, d.Mark()))
	return values
}

// noise allocates numbers in [low, high), which repeat after an odd period.
func noise(t testing.TB, d device.Device, dtype ir.DType, count int, low, high float64) device.Ptr {
	t.Helper()
	rng, words := rand.New(rand.NewPCG(uint64(count), 1)), make([]uint32, 100_003)
	draw := func() float32 { return float32(low + (high-low)*rng.Float64()) }
	for i := range words {
		switch dtype {
		case ir.BFloat16:
			words[i] = uint32(ir.ToBFloat16(draw()))<<16 | uint32(ir.ToBFloat16(draw()))
		case ir.Float8E4M3:
			for range 4 {
				words[i] = words[i]<<8 | uint32(ir.E4M3Form.ToFP8(draw()))
			}
		case ir.Float32:
			words[i] = math.Float32bits(draw())
		default:
			words[i] = uint32(draw())
		}
	}
	bytes := int64(count * dtype.Size())
	p, filled := allocate(t, d, bytes), min(bytes, int64(4*len(words)))
	must(t, d.Write(p, bytesOf(words)[:filled]))
	for ; filled < bytes; filled *= 2 {
		must(t, d.Copy(p+device.Ptr(filled), p, min(filled, bytes-filled)))
	}
	return p
}

func span(base, offset, bytes int, written bool) plan.Arg {
	return plan.Arg{Base: base, Offset: int64(offset), Low: int64(offset), High: int64(offset + bytes), Written: written}
}

// planOf gives the steps their workspace, at the start of the arena.
func planOf(bases int, steps ...plan.Step) *plan.Plan {
	p := &plan.Plan{Steps: steps, Bases: bases}
	for i, step := range steps {
		bytes := workspace(step.Kernel)
		steps[i].Workspace, p.ArenaBytes = span(0, 0, int(bytes), true), max(p.ArenaBytes, bytes)
	}
	return p
}

const rowFloats = 64

// addStep sets one row of floats to another plus a term. A row is named by its base and its number there.
func addStep(to, from [2]int, term float64) plan.Step {
	arg := loop.Arg{DType: ir.Float32, Strides: loop.Strides{Col: 1}, Aligned: true}
	k := loop.Kernel{Cols: rowFloats, Args: []loop.Arg{arg, arg}, Stores: []loop.Store{{Arg: 1, Value: 2}}, Instrs: []loop.Instr{
		{Kind: loop.Load, DType: ir.Float32},
		{Kind: loop.Const, DType: ir.Float32, Value: term},
		{Kind: loop.Compute, Op: ir.Add, DType: ir.Float32, In: []int{0, 1}},
	}}
	k.Args[1].Written = true
	return plan.Step{Kernel: &plan.Loop{Kernel: k}, Args: []plan.Arg{
		span(from[0], from[1]*4*rowFloats, 4*rowFloats, false), span(to[0], to[1]*4*rowFloats, 4*rowFloats, true),
	}}
}

// productStep multiplies dense matrices in three bases. Bit 0 of transposed is for A, and bit 1 for B.
// Every stored row is padded to a multiple of unit.
func productStep(bases [3]int, m, n, k int, in, out ir.DType, transposed, unit int) plan.Step {
	kernel := &plan.MatMul{Batch: 1, M: m, N: n, K: k, In: in, Out: out}
	step := plan.Step{Kernel: kernel}
	for i, matrix := range []*plan.Matrix{&kernel.A, &kernel.B, &kernel.C} {
		rows, cols := []int{m, k, m}[i], []int{k, n, n}[i]
		*matrix = plan.Matrix{Row: roundUp(cols, unit), Col: 1}
		if transposed>>i&1 != 0 {
			*matrix = plan.Matrix{Row: 1, Col: roundUp(rows, unit)}
		}
		elements := (rows-1)*matrix.Row + (cols-1)*matrix.Col + 1
		step.Args = append(step.Args, span(bases[i], 0, elements*[]ir.DType{in, in, out}[i].Size(), i == 2))
	}
	return step
}

// modelAttention is attention and its gradient as a model runs them: on one projection of queries, keys and values.
type modelAttention struct {
	batch, length, heads, kvHeads, size int
	causal                              bool
	window                              int
	offsets                             []int32 // of packed examples
}

func causalAttention(batch, length, heads, kvHeads, size int) modelAttention {
	return modelAttention{batch: batch, length: length, heads: heads, kvHeads: kvHeads, size: size, causal: true}
}

// packedAttention has count examples of log-normal lengths, and then empty ones up to room.
func packedAttention(count, room, median, longest, heads, kvHeads, size int) modelAttention {
	a, rng := causalAttention(1, 0, heads, kvHeads, size), rand.New(rand.NewPCG(uint64(count), 2))
	a.offsets = []int32{0}
	for i := range room {
		if i < count {
			a.length += min(longest, 1+int(float64(median)*math.Exp(0.8*rng.NormFloat64())))
		}
		a.offsets = append(a.offsets, int32(a.length))
	}
	return a
}

func (a modelAttention) within(window int) modelAttention {
	a.window = window
	return a
}

func (a modelAttention) twoWay() modelAttention {
	a.causal = false
	return a
}

func (a modelAttention) String() string {
	return fmt.Sprintf("%dx%d_%don%dx%d_window%d_%dexamples_%t", a.batch, a.length, a.heads, a.kvHeads, a.size, a.window,
		max(len(a.offsets)-1, 0), a.causal)
}

// The bases of a modelAttention.
const (
	baseQKV = 1 + iota
	baseOut
	baseStats
	baseDOut
	baseDQKV
	baseOffsets
)

func (a modelAttention) elements(base int) int {
	return a.batch * a.length * map[int]int{
		baseQKV: (a.heads + 2*a.kvHeads) * a.size, baseDQKV: (a.heads + 2*a.kvHeads) * a.size,
		baseOut: a.heads * a.size, baseDOut: a.heads * a.size, baseStats: a.heads,
	}[base]
}

func (a modelAttention) plan() *plan.Plan {
	layout := func(heads int) plan.Heads {
		return plan.Heads{Batch: a.length * heads * a.size, Position: heads * a.size, Head: a.size}
	}
	packed, out := layout(a.heads+2*a.kvHeads), layout(a.heads)
	forward := plan.Attention{
		Batch: a.batch, Queries: a.length, Keys: a.length, Heads: a.heads, KVHeads: a.kvHeads, Size: a.size, DType: ir.BFloat16,
		Scale: float32(1 / math.Sqrt(float64(a.size))), Causal: a.causal, Q: packed, K: packed, V: packed, Out: out,
		Window: a.window, Examples: max(len(a.offsets)-1, 0),
	}
	backward := forward
	backward.Backward, backward.DOut, backward.DQ, backward.DK, backward.DV = true, out, packed, packed, packed
	parts := func(base int) (args []plan.Arg) {
		for _, head := range []int{0, a.heads, a.heads + a.kvHeads} {
			args = append(args, span(base, 2*head*a.size, 2*(a.elements(base)-head*a.size), base == baseDQKV))
		}
		return args
	}
	args := func(written bool) []plan.Arg {
		return append(parts(baseQKV), span(baseOut, 0, 2*a.elements(baseOut), written),
			span(baseStats, 0, 4*a.elements(baseStats), written), span(baseOffsets, 0, 4*len(a.offsets), false), plan.Arg{}, plan.Arg{}, plan.Arg{})
	}
	gradientArgs := append(append(args(false), span(baseDOut, 0, 2*a.elements(baseDOut), false)), parts(baseDQKV)...)
	return planOf(baseOffsets+1, plan.Step{Kernel: &forward, Args: args(true)}, plan.Step{Kernel: &backward, Args: gradientArgs})
}

// newRun fills the outputs with noise too, so that one that is not written shows.
func (a modelAttention) newRun(t testing.TB, d *testGPU) *device.Run {
	run := &device.Run{Bases: []device.Ptr{noise(t, d, ir.Float32, int(a.plan().ArenaBytes/4), math.NaN(), math.NaN())}}
	for base := baseQKV; base <= baseDQKV; base++ {
		dtype := ir.BFloat16
		if base == baseStats {
			dtype = ir.Float32
		}
		run.Bases = append(run.Bases, noise(t, d, dtype, a.elements(base), -2, 2))
	}
	offsets := bytesOf(append(a.offsets, 0))
	run.Bases = append(run.Bases, allocate(t, d, int64(len(offsets))))
	must(t, d.Write(run.Bases[baseOffsets], offsets))
	return run
}
