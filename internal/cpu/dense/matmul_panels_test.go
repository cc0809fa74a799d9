package dense

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/isa"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

func TestMatMulInPanels(t *testing.T) {
	const width, nan = plan.PanelCols, 0x7fc00000
	targets, team := []*routine.Target{{Lanes: 16, Registers: 32, TileCols: 64}}, newTeam(t, 4)
	for _, set := range isa.Supported() {
		targets = append(targets, set.Dense())
	}
	for _, c := range []struct{ m, n, k, live int }{{5, 16, 7, 5}, {32, 150, 400, 32}, {35, 83, 90, 23}} {
		k := &plan.MatMul{
			Batch: 1, M: c.m, N: c.n, K: c.k, In: ir.Float32, Out: ir.Float32, InPanels: true,
			A: plan.Matrix{Row: c.k, Col: 1}, C: plan.Matrix{Row: c.n, Col: 1},
		}
		if c.live < c.m {
			k.Varies = plan.Rows
		}
		random := rand.New(rand.NewPCG(1, 2))
		a, want := make([]float32, c.m*c.k), make([]float32, c.m*c.n)
		b := slices.Repeat([]float32{math.Float32frombits(nan)}, alignUp(c.n, width)*c.k)
		for i := range a {
			a[i] = float32(random.IntN(9) - 4) // every sum is exact
		}
		for i := range c.n * c.k {
			col, depth, x := i/c.k, i%c.k, float32(random.IntN(9)-4)
			b[(col/width*c.k+depth)*width+col%width] = x
			for row := range c.live {
				want[row*c.n+col] += a[row*c.k+depth] * x
			}
		}
		for _, target := range targets {
			kernel, err := NewMatMul(k, target)
			if err != nil {
				t.Fatal(err)
			}
			memory := slices.Concat(a, b, make([]float32, len(want)))
			place := func(i int) device.Ptr { return device.Ptr(unsafe.Pointer(&memory[i])) }
			kernel.Run(team, []device.Ptr{place(0), place(len(a)), place(len(a) + len(b))}, 0, c.live)
			runtime.KeepAlive(memory)
			if err := kernel.Close(); err != nil || !slices.Equal(memory[len(a)+len(b):], want) {
				t.Errorf("%+v with %d lanes: the result differs; %v", c, target.Lanes, err)
			}
		}
	}
}
