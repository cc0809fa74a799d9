package cuda

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

func expectAll(t *testing.T, got []float32, want float32) {
	t.Helper()
	if i := slices.IndexFunc(got, func(x float32) bool { return x != want }); i >= 0 {
		t.Fatalf("element %d is %v, want %v", i, got[i], want)
	}
}

func (d *testGPU) fillRow(t *testing.T, p device.Ptr, value float32) {
	t.Helper()
	must(t, d.Write(p, bytesOf(slices.Repeat([]float32{value}, rowFloats))))
}

// The plan computes (x+3)w+4 on 8×8 matrices, with x, w and the result in bases 1, 2 and 4.
func TestGraphsFollowTheirBases(t *testing.T) {
	d := openGPU(t, false)
	p := d.load(t, planOf(5,
		addStep([2]int{0, 0}, [2]int{1, 0}, 1), addStep([2]int{0, 0}, [2]int{0, 0}, 2),
		productStep([3]int{0, 2, 3}, 8, 8, 8, ir.Float32, ir.Float32, 0, 1), addStep([2]int{4, 0}, [2]int{3, 0}, 4)))
	const runs = 300
	memory := allocate(t, d, 3*runs*4*rowFloats)
	row := func(i int) device.Ptr { return memory + device.Ptr(i*4*rowFloats) }
	for w := range 12 {
		d.fillRow(t, row(2+w), float32(w))
	}
	rng, want := rand.New(rand.NewPCG(1, 2)), []float32{}
	for i := range runs {
		// No run is awaited, so that graphs change and are destroyed while they are in flight.
		w := rng.IntN(1 + i/25)
		d.fillRow(t, row(runs+i), float32(i))
		p.runAll(t, &device.Run{Bases: []device.Ptr{row(0), row(runs + i), row(2 + w), row(1), row(2*runs + i)}})
		want = append(want, float32((i+3)*8*w+4))
		if i == 20 && len(p.segments[0].stretches[0].captured) != 1 {
			t.Fatalf("moving an input and an output made %d graphs", len(p.segments[0].stretches[0].captured))
		}
		if i == 100 {
			must(t, d.locked(func() error { p.dropGraphs(); return nil }))
		}
	}
	for i := range runs {
		expectAll(t, read[float32](t, d, row(2*runs+i), rowFloats), want[i])
	}
	d.expectSilence(t)
}

func TestBatchesKeepResults(t *testing.T) {
	d, rng := openGPU(t, false), rand.New(rand.NewPCG(3, 4))
	steps, moves := randomMoves(rng, 400)
	p, memory := d.load(t, planOf(3, steps...)), allocate(t, d, 3*movedRows*4*rowFloats)
	for _, places := range [][3]int{{0, movedRows, 2 * movedRows}, {0, movedRows, movedRows + 3}, {0, 0, 0}} {
		run, want := new(device.Run), make([]float32, 3*movedRows)
		for _, place := range places {
			run.Bases = append(run.Bases, memory+device.Ptr(place*4*rowFloats))
		}
		must(t, d.Write(memory, make([]byte, len(want)*4*rowFloats)))
		for range 3 {
			p.runAll(t, run)
			for _, m := range moves {
				m.apply(want, places)
			}
		}
		for i, row := range slices.Collect(slices.Chunk(read[float32](t, d, memory, len(want)*rowFloats), rowFloats)) {
			expectAll(t, row, want[i])
		}
	}
	d.expectSilence(t)
}

// copier is a group of one.
type copier struct {
	device.Comm
	driver  *nv.Driver
	calls   int
	failure error
}

func (c *copier) Err() error { return c.failure }

func (c *copier) Confirm() error { return c.failure }

func (c *copier) Run(_ *plan.Collective, args []device.Ptr, stream uintptr) error {
	c.calls++
	return c.driver.Copy(uintptr(args[0]), uintptr(args[1]), 4*rowFloats, nv.Stream(stream))
}

func TestGraphsTakeTurnsWithCollectives(t *testing.T) {
	d := openGPU(t, false)
	collective := plan.Step{
		Kernel: &plan.Collective{Op: ir.AllReduce, Parts: []plan.Part{{DType: ir.Float32, Count: rowFloats}}},
		Args:   []plan.Arg{span(0, 4*rowFloats, 4*rowFloats, true), span(0, 0, 4*rowFloats, false)},
	}
	four := func(step plan.Step) []plan.Step { return slices.Repeat([]plan.Step{step}, fewestCaptured) }
	p := d.load(t, planOf(2, slices.Concat(
		four(addStep([2]int{0, 0}, [2]int{1, 0}, 1)), []plan.Step{collective},
		four(addStep([2]int{0, 2}, [2]int{1, 0}, 2)), []plan.Step{{Kernel: &plan.Wait{Start: 4}}},
		four(addStep([2]int{1, 0}, [2]int{0, 1}, 3)))...))
	group := &copier{driver: d.driver}
	run := &device.Run{Bases: []device.Ptr{allocate(t, d, 3*4*rowFloats), allocate(t, d, 4*rowFloats)}, Groups: []device.Comm{group}}
	d.fillRow(t, run.Bases[1], 0)
	for range 10 {
		p.runAll(t, run)
	}
	if graphs := len(p.segments[0].stretches[0].captured); group.calls != 10 || graphs != 1 {
		t.Errorf("ten runs called the transport %d times, and made %d graphs of what comes before it", group.calls, graphs)
	}
	run.Timings = make([]device.Timing, len(p.steps))
	p.runAll(t, run)
	if before, moved, after := run.Timings[3], run.Timings[4], run.Timings[10]; before.End > moved.Start || moved.End > after.End {
		t.Errorf("the timings are out of order: %v", run.Timings)
	}
	expectAll(t, read[float32](t, d, run.Bases[1], rowFloats), 44)
	group.failure, run.Timings = errors.New("a rank died"), nil
	if err := p.Run(run, 0, len(p.steps)); !errors.Is(err, group.failure) {
		t.Errorf("a run after a failure gave %v", err)
	}
	if err := d.Read(make([]byte, 4), run.Bases[1], d.Mark()); !errors.Is(err, group.failure) || !errors.Is(d.Sync(), group.failure) {
		t.Errorf("after a failure a read gave %v, and a wait %v", err, d.Sync())
	}
	group.failure = nil
	d.expectSilence(t)
}

func TestCallsDoNotWaitForLaterWork(t *testing.T) {
	const n = 8192
	d := openGPU(t, true)
	slow := productStep([3]int{1, 1, 2}, n, n, n, ir.Float32, ir.Float32, 0, 1)
	p := d.load(t, planOf(4, slow, slow, slow, addStep([2]int{3, 0}, [2]int{3, 0}, 1)))
	rows := allocate(t, d, 16*4*rowFloats)
	run := &device.Run{Bases: []device.Ptr{0, noise(t, d, ir.Float32, n*n, -1, 1), allocate(t, d, 4*n*n), rows}}
	p.runAll(t, run)
	p.runAll(t, run)
	d.fillRow(t, rows, 5)
	read[float32](t, d, rows, 1)

	mark := d.Mark()
	var first device.Mark
	for i := range 4 {
		run.Bases[3] += 4 * rowFloats
		d.fillRow(t, run.Bases[3], float32(i))
		p.runAll(t, run)
		if i == 0 {
			first = d.Mark()
		}
	}
	early := make([]float32, rowFloats)
	must(t, d.Read(bytesOf(early), rows, mark))
	must(t, d.locked(func() error {
		event, err := d.marks.event(d.driver, d.live.compute, first)
		if !d.driver.Pending(event) {
			t.Error("Write, Run or Read waited for a run of three large products")
		}
		return err
	}))
	expectAll(t, early, 5)
	expectAll(t, read[float32](t, d, run.Bases[3], rowFloats), 4)
}

// The host has issued all three spans before the card ends the first, and reads them afterwards.
func TestStopwatchesTimeTheirOwnWork(t *testing.T) {
	const n = 8192
	d := openGPU(t, true)
	slow := productStep([3]int{1, 1, 2}, n, n, n, ir.Float32, ir.Float32, 0, 1)
	p := d.load(t, planOf(3, slow))
	run := &device.Run{Bases: []device.Ptr{0, noise(t, d, ir.Float32, n*n, -1, 1), allocate(t, d, 4*n*n)}}
	p.runAll(t, run)
	var watches []device.Stopwatch
	for _, runs := range []int{8, 0, 8} {
		w := d.NewStopwatch()
		for range runs {
			p.runAll(t, run)
		}
		w.Stop()
		watches = append(watches, w)
	}
	must(t, d.Sync())
	var took [3]time.Duration
	for i, w := range watches {
		var err error
		took[i], err = w.Read()
		must(t, err)
	}
	if took[1] >= min(took[0], took[2]) {
		t.Errorf("eight large products, nothing, and eight more took %v", took)
	}
}

func TestOldMarksStillWait(t *testing.T) {
	d := openGPU(t, false)
	rows := allocate(t, d, 1000*4*rowFloats)
	var marks []device.Mark
	for i := range 1000 {
		d.fillRow(t, rows+device.Ptr(i*4*rowFloats), float32(i))
		marks = append(marks, d.Mark())
	}
	for i, mark := range marks {
		got := make([]float32, rowFloats)
		must(t, d.Read(bytesOf(got), rows+device.Ptr(i*4*rowFloats), mark))
		expectAll(t, got, float32(i))
	}
}

func TestUnorderedScatterAddsEverything(t *testing.T) {
	const size, count, inner = 50, 3000, 40
	d, rng := openGPU(t, false), rand.New(rand.NewPCG(5, 6))
	indices, source, want := make([]int32, count), make([]float32, count*inner), make([]float32, size*inner)
	for i := range indices {
		indices[i] = rng.Int32N(size)
		for n := range inner {
			source[i*inner+n] = float32(rng.IntN(9))
			want[int(indices[i])*inner+n] += source[i*inner+n]
		}
	}
	step, run := plan.Step{Kernel: &plan.Scatter{
		Outer: 1, Size: size, Count: count, Inner: inner, DType: ir.Float32, Add: true, Index: [3]int{0, 1, 0}, Source: [3]int{0, inner, 1},
	}}, new(device.Run)
	for base, content := range [][]byte{make([]byte, 4*len(want)), bytesOf(indices), bytesOf(source)} {
		step.Args, run.Bases = append(step.Args, span(base, 0, len(content), base == 0)), append(run.Bases, allocate(t, d, int64(len(content))))
		must(t, d.Write(run.Bases[base], content))
	}
	d.load(t, planOf(3, step)).runAll(t, run)
	if !slices.Equal(read[float32](t, d, run.Bases[0], len(want)), want) {
		t.Error("the sums are wrong")
	}
}

func TestOutOfMemorySaysWhatWasNeeded(t *testing.T) {
	d := openGPU(t, false)
	_, err := d.Alloc(d.card.Bytes)
	if err == nil || !strings.Contains(err.Error(), formatBytes(d.card.Bytes)+" more is needed") {
		t.Errorf("allocating the whole card gave %v", err)
	}
	allocate(t, d, 1<<20)
}

func TestClosedDeviceRefusesWork(t *testing.T) {
	d := openGPU(t, false)
	p := d.load(t, planOf(1, addStep([2]int{0, 0}, [2]int{0, 0}, 1)))
	run := &device.Run{Bases: []device.Ptr{allocate(t, d, 4*rowFloats)}}
	must(t, d.Close())
	if err := p.Run(run, 0, 1); !errors.Is(err, errClosed) {
		t.Errorf("a run gave %v", err)
	}
}

// A graph lets each kernel start early, while a run with timings puts an event between any two.
func TestGraphsMatchSeparateLaunches(t *testing.T) {
	d := openGPU(t, false)
	for _, w := range []workload{mlpChain(64, 32, 48), mlpChain(8192, 256, 704)} {
		s, result := w.compile(t)
		p, run, count := d.load(t, result.Plan), s.newRun(t, d, result), s.graph.Outputs[0].Value.Of.Elements()
		run.Timings = make([]device.Timing, len(p.steps))
		p.runAll(t, run)
		want := read[uint32](t, d, run.Bases[result.Outputs[0]], count)
		run.Timings = nil
		for i := range 30 {
			run.Bases[result.Outputs[0]] = allocate(t, d, int64(4*count))
			p.runAll(t, run)
			if !slices.Equal(read[uint32](t, d, run.Bases[result.Outputs[0]], count), want) {
				t.Fatalf("run %d of %s differs", i, w.name)
			}
		}
	}
	d.expectSilence(t)
}

func TestCapturesSurviveOtherGoroutines(t *testing.T) {
	d := openGPU(t, false)
	s, result := mlpChain(64, 32, 48).compile(t)
	p, run := d.load(t, result.Plan), s.newRun(t, d, result)
	var others sync.WaitGroup
	others.Go(func() {
		for i := range 100 {
			memory, err := d.Alloc(4 << 20)
			if err = cmp.Or(err, d.Read(make([]byte, 4), memory, d.Mark()), d.Sync()); err == nil && i%25 == 0 {
				_, err = d.Load(planOf(1, addStep([2]int{0, 0}, [2]int{0, 0}, float64(i))))
			}
			d.Free(memory, 4<<20)
			if err != nil {
				t.Error(err)
			}
		}
	})
	defer others.Wait()
	for range 100 {
		p.runAll(t, run)
		p.runAll(t, run)
		must(t, d.locked(func() error { p.dropGraphs(); return nil }))
	}
	d.expectSilence(t)
}

// The card's free memory also moves with other processes, so one quiet stretch out of several is enough.
func TestMemoryStaysFlat(t *testing.T) {
	d := openGPU(t, false)
	s, result := mlpChain(64, 32, 48).compile(t)
	p, run, outputs := d.load(t, result.Plan), s.newRun(t, d, result), allocate(t, d, 1000*4*64*32)
	var free []int64
	for range 5 {
		for i := range 1000 {
			run.Bases[result.Outputs[0]] = outputs + device.Ptr(i*4*64*32)
			must(t, d.Write(run.Bases[plan.FirstInputBase], make([]byte, 4*64*32)))
			p.runAll(t, run)
			read[float32](t, d, run.Bases[result.Outputs[0]], 1)
		}
		now, err := d.Available()
		must(t, err)
		if len(free) > 0 && now == free[len(free)-1] {
			return
		}
		free = append(free, now)
	}
	t.Errorf("the free bytes after each 1000 runs: %v", free)
}

func TestKernelsGoWithTheirLastProgram(t *testing.T) {
	d := openGPU(t, false)
	s, result := mlpChain(64, 32, 48).compile(t)
	kept, run, count := d.load(t, result.Plan), s.newRun(t, d, result), s.graph.Outputs[0].Value.Of.Elements()
	kept.runAll(t, run)
	want := read[uint32](t, d, run.Bases[result.Outputs[0]], count)
	functions, products := len(d.kernels.loaded), len(d.products.chosen)
	for _, rows := range []int{64, 65, 66, 67, 65} {
		s, result := mlpChain(rows, 32, 48).compile(t)
		p := d.load(t, result.Plan)
		p.runAll(t, s.newRun(t, d, result))
		p.Close() // with its work in flight
	}
	d.load(t, result.Plan).runAll(t, run)
	if len(d.kernels.loaded) != functions || len(d.products.chosen) != products {
		t.Errorf("%d kernels and %d products are left, want %d and %d", len(d.kernels.loaded), len(d.products.chosen), functions, products)
	}
	kept.runAll(t, run)
	if !slices.Equal(read[uint32](t, d, run.Bases[result.Outputs[0]], count), want) {
		t.Error("the result of the program that stayed has changed")
	}
}
