package emit

import "github.com/sherd-ml/sherd/internal/loop"

// askAhead has the L2 cache fetch a later row of a tiled group. Column sums fill the registers, so few threads fit a multiprocessor,
// and with one row each on its way they would leave the memory idle.
func (g *generator) askAhead() {
	if g.shape != tiled || g.peeled || !hasStore(g.Kernel, loop.Element) {
		return
	}
	g.line("if (U later = row + %d; later < bottom) {", 2*g.slots)
	g.line("const U row = later;")
	g.locate()
	g.bodySpan("t")
	for _, in := range g.Instrs {
		if in.Kind == loop.Load && g.Args[in.Arg].Col == 1 && g.isTouchedOnce(g.Args[in.Arg]) {
			g.line("UNROLL(n, %d) prefetch(p%d + b_at[n]);", g.depth, in.Arg)
		}
	}
	g.line("}")
}
