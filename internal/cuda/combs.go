package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// comb says that an argument has only the first width bytes of each period, as a part of a stack along a later axis does.
// The zero value says nothing.
type comb struct{ period, width int64 }

// combOf describes a step's touch number i, if it is such a result of a loop.
func combOf(step *plan.Step, i int, touched plan.Arg) comb {
	k, isLoop := step.Kernel.(*plan.Loop)
	if !isLoop || len(k.Rows) != 1 || i >= len(k.Args) || !k.Args[i].Written || k.Args[i].Col != 1 || k.Args[i].Rows[0] <= k.Cols ||
		slices.ContainsFunc(k.Stores, func(s loop.Store) bool { return s.Kind != loop.Element }) {
		return comb{}
	}
	size := int64(k.Args[i].DType.Size())
	c := comb{int64(k.Args[i].Rows[0]) * size, int64(k.Cols) * size}
	if touched.High-touched.Low != int64(k.Rows[0]-1)*c.period+c.width {
		return comb{}
	}
	return c
}

// misses reports whether an equal comb that starts so many bytes away shares none with this one.
func (c comb) misses(other comb, apart int64) bool {
	if c != other || c.period == 0 {
		return false
	}
	apart = max(apart, -apart) % c.period
	return apart >= c.width && c.period-apart >= c.width
}
