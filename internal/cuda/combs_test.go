package cuda

import (
	"testing"

	"github.com/sherd-ml/sherd/internal/plan"
)

func TestWritesOfInterleavedRowsShareALaunch(t *testing.T) {
	const rows, period = 5, 4 * rowFloats
	for apart, want := range map[int]int{rowFloats: 1, 3 * rowFloats: 1, rowFloats - 4: 2, period: 2, period + 8: 2, period - 4: 2} {
		first := addStep([2]int{2, 0}, [2]int{1, 0}, 1)
		k := first.Kernel.(*plan.Loop)
		k.Rows, k.Args[0].Rows, k.Args[1].Rows = []int{rows}, []int{0}, []int{period}
		at := func(offset int) plan.Step {
			return plan.Step{Kernel: k, Args: []plan.Arg{first.Args[0], span(2, 4*offset, 4*((rows-1)*period+rowFloats), true)}}
		}
		p := planOf(3, at(0), at(apart))
		steps, err := lowerPlan(p, 90, false, nil)
		must(t, err)
		if got := len(batchSteps(p, steps, 0, 2, nil, isBatched)); got != want {
			t.Errorf("rows %d apart take %d launches", apart, got)
		}
	}
}
