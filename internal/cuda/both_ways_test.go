package cuda

import (
	"fmt"
	"math"
	"testing"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// lowRank is the two gradients of a thin layer. Its matrices lie in the arena, with the rows that vary in wider ones.
type lowRank struct {
	rows, cols, rank int
	accumulates      bool
}

func (l lowRank) plan() *plan.Plan {
	end, wide, thin := 0, l.cols+64, 3*l.rank
	place := func(bytes int, written bool) plan.Arg {
		end += roundUp(bytes, plan.Alignment)
		return span(plan.ArenaBase, end-roundUp(bytes, plan.Alignment), bytes, written)
	}
	x, u, v := place(2*l.rows*wide, false), place(2*l.cols*l.rank, false), place(2*l.rows*thin, false)
	dense, apart := plan.Matrix{Row: l.rank, Col: 1}, plan.Matrix{Row: thin, Col: 1}
	p := planOf(1, plan.Step{Args: []plan.Arg{x, u, place(2*l.rows*thin, true)}, Kernel: &plan.MatMul{
		Batch: 1, M: l.rows, K: l.cols, N: l.rank, In: ir.BFloat16, Out: ir.BFloat16, Varies: plan.Rows, A: plan.Matrix{Row: wide, Col: 1}, B: dense, C: apart,
	}}, plan.Step{Args: []plan.Arg{x, v, place(4*l.cols*l.rank, true)}, Kernel: &plan.MatMul{
		Batch: 1, M: l.cols, K: l.rows, N: l.rank, In: ir.BFloat16, Out: ir.Float32, Varies: plan.Depth, A: plan.Matrix{Row: 1, Col: wide}, B: apart, C: dense,
		Accumulate: l.accumulates,
	}})
	p.ArenaBytes = int64(end)
	return p
}

var lowRanks = []lowRank{{4500, 1024, 16, false}, {2100, 4104, 8, true}, {3000, 14336, 16, false}, {3000, 1800, 24, true}}

func TestBothGradientsOfAThinLayerShareAPass(t *testing.T) {
	for _, l := range lowRanks {
		p := l.plan()
		for _, isShared := range []bool{true, false} {
			steps, err := lowerPlan(p, 90, false, nil)
			must(t, err)
			if got := len(steps[0]) == 0; got != isShared {
				t.Errorf("%v: the pass is shared: %t", l, got)
			}
			p.Steps[1].Args[1] = p.Steps[0].Args[2] // the second now needs the first
		}
	}
}

func TestASharedPassEqualsItsProducts(t *testing.T) {
	d, apart := openGPU(t, false), openGPU(t, true)
	for _, l := range lowRanks {
		p := l.plan()
		programs, first, second := []*program{d.load(t, p), apart.load(t, p)}, p.Steps[0].Args, p.Steps[1].Args
		for _, live := range []int{l.rows, 2, l.rows/3 + 1} {
			var thin, sums [2][]uint16
			for i, on := range []*testGPU{d, apart} {
				arena := noise(t, on, ir.BFloat16, int(p.ArenaBytes/2), -1, 1)
				for _, a := range []plan.Arg{first[0], second[1]} {
					if dead := (a.High - a.Low) / int64(l.rows) * int64(l.rows-live); dead > 0 {
						must(t, on.Copy(arena+device.Ptr(a.High-dead), noise(t, on, ir.BFloat16, int(dead/2), math.NaN(), math.NaN()), dead))
					}
				}
				programs[i].runAll(t, &device.Run{Bases: []device.Ptr{arena}, Counts: []int{live}})
				thin[i] = read[uint16](t, on, arena+device.Ptr(first[2].Offset), 3*l.rows*l.rank)
				sums[i] = rounded(read[float32](t, on, arena+device.Ptr(second[2].Offset), l.cols*l.rank))
			}
			expectAlike(t, fmt.Sprintf("%v at %d rows", l, live), thin[0], thin[1], 3*l.rank)
			expectAlike(t, fmt.Sprintf("%v, transposed, at %d rows", l, live), sums[0], sums[1], l.rank)
		}
	}
}

func rounded(floats []float32) (narrow []uint16) {
	for _, x := range floats {
		narrow = append(narrow, ir.ToBFloat16(x))
	}
	return narrow
}
