package emit

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// sharedTraffic is several times a large card's L2 cache. Past it, too little of a kernel's data could be found there.
const sharedTraffic = 320e6

// sharesCache reports whether a kernel is to pass data through the L2 cache from the product before it to the one after.
// Products go up the rows, so its blocks go down: they begin with what was written last, and end with what is read first.
// It also marks as passing the data that neither product needs. One long row, such as an update, only loses by that.
func (n *nest) sharesCache() bool {
	bytes := 0
	for _, a := range n.Args {
		if n.isTouchedOnce(a) {
			bytes += a.DType.Size() * n.NumRows() * n.Cols
		}
	}
	return len(n.Rows) > 0 && bytes <= sharedTraffic
}

func (n *nest) isTouchedOnce(a loop.Arg) bool { return a.Col != 0 && !slices.Contains(a.Rows, 0) }

// isPassingLoad reports whether the cache should give up a fetch's lines first.
func (g *generator) isPassingLoad(in loop.Instr) bool {
	return g.sharesCache() && in.Kind == loop.Load && g.shape != streamed && g.isTouchedOnce(g.Args[in.Arg])
}

// isPassingStore is the same for a result. Beside a narrow one, which a product reads, a float32 one waits longer.
func (g *generator) isPassingStore(arg int) bool {
	isNarrowResult := func(a loop.Arg) bool { return a.Written && ir.IsNarrow(a.DType) }
	if g.fetched != nil { // the product's operands must stay
		return true
	}
	return g.sharesCache() && g.Args[arg].DType == ir.Float32 && slices.ContainsFunc(g.Args, isNarrowResult)
}
