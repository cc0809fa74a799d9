package fused

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cpu/vec"
	"github.com/sherd-ml/sherd/internal/loop"
)

// mostCopies is how many vectors a loop takes at once, so that their chains of operations overlap.
const mostCopies = 4

// longestBody bounds the operations of all the copies together.
const longestBody = 512

// spareSpills is how far the copies of a long chain may outgrow the registers.
const spareSpills = 4

// generator writes a kernel's loops. Blocks (block.go) write what is inside them.
type generator struct {
	*vec.Target
	*vec.Graph
	*schedule
	out     vec.Emitter
	kernel  *loop.Kernel
	homes   []vec.Place // of each value that outlives its block; for a cached one, the start of its row
	homed   []bool
	escapes []bool // a value that does not vary along the row is needed outside its block
	bytes   int    // of scratch
	block   block
}

func newGenerator(k *loop.Kernel, graph *vec.Graph, target *vec.Target) *generator {
	g := &generator{Target: target, Graph: graph, out: target.NewEmitter(graph), kernel: k}
	stored := func(stores []int) (values []int) {
		for _, store := range stores {
			values = append(values, g.Ops[store].In[0])
		}
		return values
	}
	var aims []int
	if s := g.Scatter; s != nil {
		aims = []int{s.Index, s.Lot}
	}
	g.schedule = newSchedule(k, g.Nodes, stored(g.PointStores), append(stored(g.RowStores), aims...))
	g.homes, g.homed = make([]vec.Place, len(g.Ops)), make([]bool, len(g.Ops))
	g.findEscapes()
	for _, v := range aims {
		g.escapes[v] = true
	}
	g.reserve(8 * g.CursorWord(len(g.Cursors)))
	g.block.generator = g
	return g
}

func (g *generator) findEscapes() {
	g.escapes = make([]bool, len(g.Ops))
	for v, n := range g.Nodes {
		for _, operand := range n.In {
			g.escapes[operand] = g.escapes[operand] || g.Nodes[operand].Fact != n.Fact || g.Ops[v].Op == vec.Store
		}
	}
}

func (g *generator) reserve(bytes int) vec.Place {
	at := vec.Place{Area: vec.Scratch, At: g.bytes}
	g.bytes += roundUp(bytes, 64)
	return at
}

// home is where a constant, a cached value or a value of the whole row is kept.
func (g *generator) home(v int) vec.Place {
	switch op := &g.Ops[v]; {
	case g.homed[v]:
	case op.Op == vec.Constant:
		g.homes[v] = g.repeated(uint32(op.Bits), uint32(op.Bits>>32))
	case op.Op == vec.Table:
		g.homes[v] = g.out.Constant(g.Tables[op.Imm])
	case g.cached[v]:
		g.homes[v] = g.reserve(4 * roundUp(g.kernel.Cols, g.Lanes))
	default:
		g.homes[v] = g.reserve(4 * g.Lanes)
	}
	g.homed[v] = true
	return g.homes[v]
}

func (g *generator) repeated(words ...uint32) vec.Place {
	return g.out.Constant(slices.Repeat(words, g.Lanes/len(words)))
}

func (g *generator) emitKernel() {
	g.emitUniform(g.once)
	g.emitPass(&g.columns, nil, nil)
	g.out.EachRow(g.emitRow)
}

func (g *generator) emitRow() {
	for i := range g.passes {
		p := &g.passes[i]
		var stores []int
		if i == len(g.passes)-1 {
			stores = g.PointStores
		}
		g.emitUniform(p.before)
		if pass := func() { g.emitPass(p, stores, g.prefetches(i)) }; g.Scatter != nil {
			g.emitScatter(pass)
		} else {
			pass()
		}
	}
	g.emitUniform(g.RowStores)
}

func (g *generator) emitUniform(values []int) {
	values = slices.DeleteFunc(slices.Clone(values), func(v int) bool { return g.Ops[v].IsConstant() })
	g.block.emit(&body{values: values}, 1, 1)
}

// emitPass writes one trip along the row: an unrolled loop, a loop of single vectors, and a partial vector.
func (g *generator) emitPass(p *pass, stores []int, ahead []prefetch) {
	b := &body{values: g.order(p, stores), ahead: ahead}
	if len(b.values) == 0 {
		return
	}
	lanes, cols := g.Lanes, g.kernel.Cols
	live := g.mostLive(b.values)
	demand, copies := live+len(p.reduces), mostCopies
	for copies > 1 && (copies*demand > g.Registers-2 || copies*lanes > cols || copies*len(b.values) > longestBody) {
		copies /= 2
	}
	g.startTotals(b, p.reduces, copies)
	deep := g.deepCopies(b.values, live)
	isDeep := deep > copies
	if cols >= 2*copies*lanes && !isDeep {
		g.pin(b, g.Registers-b.taken-copies*live-3)
	}
	g.out.StartRow()
	// A long chain leaves the processor idle, which costs more than the few values that further copies push into memory.
	wide := 2 * copies
	overlaps := !isDeep && wide <= mostCopies && wide*live <= g.Registers+spareSpills && wide*len(b.values) <= longestBody &&
		cols >= wide*lanes && g.isChain(b.values)
	if isDeep {
		g.emitLoop(b, deep)
	} else if overlaps {
		g.emitLoop(b, wide)
	}
	if copies > 1 && (!overlaps || len(g.passes) == 1 || cols%(wide*lanes) >= copies*lanes) {
		g.emitLoop(b, copies)
	}
	// Without reductions a tile may end after any vector.
	if cols >= lanes && (copies == 1 || len(g.passes) == 1 || cols%(copies*lanes) >= lanes) {
		g.emitLoop(b, 1)
	}
	if tail := cols % lanes; tail > 0 {
		g.out.IfAnyLeft(func() { g.block.emit(b, 1, tail) })
	}
	g.finishTotals(b, p.reduces)
}

// deepCopies is how many vectors a large kernel with a long body, such as an activation's gradient, takes at once if registers are few.
// Waiting costs it more than keeping most values in memory does. For other kernels it is zero.
func (g *generator) deepCopies(values []int, live int) int {
	const shortestBody, fewestPoints = 44, 1 << 16
	k := g.kernel
	if g.Registers >= 32 || len(g.passes) > 1 || len(values) < shortestBody || live > g.Registers/2 || k.NumRows()*k.Cols < fewestPoints {
		return 0
	}
	for _, copies := range []int{2 * mostCopies, mostCopies} {
		if copies*len(values) <= longestBody && copies*g.Lanes <= k.Cols && (copies == mostCopies || g.isChain(values)) {
			return copies
		}
	}
	return 0
}

func (g *generator) emitLoop(b *body, copies int) {
	step := copies * g.Lanes
	g.out.WhileLeft(step, func() {
		g.block.emit(b, copies, g.Lanes)
		g.out.Advance(step)
		g.endStretch(b)
	})
}
