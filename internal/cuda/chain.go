package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A chain is some steps in a row that one kernel of ours runs: a deep product, the thin ones whose results it starts from, and an
// elementwise loop that reads it. The thin results are then never stored, and the loop's traffic hides behind the arithmetic.
type chain struct {
	emit.Product
	linked
}

// linked is some steps in a row that run as one, when the last would.
type linked struct {
	first, main, last int        // steps; a profile gives main the time of all
	args              []plan.Arg // as the kernels take them
}

// replace gives the last step some kernels, and leaves the others no actions.
func (k *linked) replace(p *plan.Plan, steps [][]action, kernels []*kernel) {
	clear(steps[k.first:k.last])
	steps[k.last] = launchesOf(kernels, addressesOf(k.args)...)
	for i := range kernels {
		a := &steps[k.last][i]
		a.steps, a.size, a.linked = []int{k.last}, liveSizeOf(&p.Steps[k.last]), k
	}
}

const (
	mostThinTerms = 8
	deepestThin   = 256
	// deepToShare is the depth from which a product gains by sharing its last wave even beside a loop, which leaves it few registers.
	deepToShare = 4096
)

// canChain reports whether our kernel can take a product as a term.
func canChain(k *plan.MatMul) bool { return k.M >= 2*emit.HalfTile && suitsTiles(k) }

// suitsTiles reports whether the bulk copy engine and the tensor cores can work on a product.
func suitsTiles(k *plan.MatMul) bool {
	return k.In == ir.BFloat16 && k.Out == ir.BFloat16 && k.Batch == 1 && (k.Varies == plan.Fixed || k.Varies == plan.Rows) &&
		max(k.M, k.N, k.K) < 1<<30 && k.A.Col == 1 && min(k.K, k.N) > 1 &&
		(k.A.Row|max(k.B.Row, k.B.Col)|k.C.Row|k.N)%8 == 0
}

// joins reports whether a kernel and the next may turn out to be in one chain.
func joins(kernel, next plan.Kernel) bool {
	k, is := kernel.(*plan.MatMul)
	if cellOf(kernel, next) != nil || shallowOf(kernel, next) != nil || finishesTotals(kernel, next) {
		return true
	}
	if !is || !canChain(k) {
		return false
	}
	switch next := next.(type) {
	case *plan.MatMul:
		return k.K <= deepestThin && next.M == k.M && next.C.Row == k.C.Row && canChain(next) && (next.Accumulate || next.K <= deepestThin)
	case *plan.Loop:
		return k.K >= emit.LeastDepth && onRowsOf(k, next) != nil
	}
	return false
}

// onRowsOf returns an elementwise loop with the rows of a product, and all its columns or half. It is nil if there is no such form.
func onRowsOf(k *plan.MatMul, l *plan.Loop) *loop.Kernel {
	cols := l.NumRows() * l.Cols / k.M
	if cols != k.N && (2*cols != k.N || cols%emit.HalfTile != 0) {
		return nil
	}
	return regridded(k, l, cols)
}

// regridded is onRowsOf for any number of columns.
func regridded(k *plan.MatMul, l *plan.Loop, cols int) *loop.Kernel {
	if cols*k.M != l.NumRows()*l.Cols || len(l.Rows) >= ir.MaxRank ||
		l.RowsVary != (k.Varies == plan.Rows) || l.RowsVary && l.Rows[0] != k.M ||
		slices.ContainsFunc(l.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Reduce }) ||
		slices.ContainsFunc(l.Stores, func(s loop.Store) bool { return s.Kind != loop.Element }) {
		return nil
	}
	even, shape := true, ir.Dims(append(slices.Clone(l.Rows), l.Cols)...)
	regrid := func(s *loop.Strides) {
		layout, strides := ir.Layout{Shape: shape}, make([]int, 2)
		copy(layout.Strides[:], s.Rows)
		layout.Strides[len(l.Rows)] = s.Col
		even = even && layout.StridesFor([]int{k.M, cols}, strides)
		*s = loop.Strides{Rows: strides[:1], Col: strides[1]}
	}
	turned := &loop.Kernel{Rows: []int{k.M}, Cols: cols, Args: slices.Clone(l.Args), Instrs: slices.Clone(l.Instrs), Stores: l.Stores}
	for i := range turned.Args {
		a := &turned.Args[i]
		regrid(&a.Strides)
		even = even && (a.Col == 0 || a.Col == 1 && a.Aligned && a.Rows[0]%8 == 0)
	}
	for i := range turned.Instrs {
		if in := &turned.Instrs[i]; in.Kind == loop.Index {
			regrid(&in.Strides)
		}
	}
	if !even {
		return nil
	}
	return turned
}

// chainsOf finds the chains that pay, by their last steps. The steps must have been checked.
func chainsOf(p *plan.Plan) map[int]*chain {
	chains := map[int]*chain{}
	for i, step := range p.Steps {
		k, is := step.Kernel.(*plan.MatMul)
		if !is || k.K < emit.LeastDepth || !canChain(k) {
			continue
		}
		c := &chain{linked: linked{first: i, main: i, last: i}}
		c.Product = emit.Product{M: k.M, N: k.N, Pitch: k.C.Row, Varies: k.Varies == plan.Rows, BByRows: k.B.Col == 1}
		if !c.addTerms(p) {
			continue
		}
		c.args = append(c.args, step.Args[2])
		if i+1 < len(p.Steps) && (c.Varies || len(c.Terms) > 1 || !onlyAddsBias(&step, &p.Steps[i+1])) {
			c.addLoop(&step, &p.Steps[i+1])
		}
		c.Shares = c.Loop == nil || k.K >= deepToShare
		if c.pays() {
			chains[c.last] = c
		}
	}
	return chains
}

// addTerms goes back from the main product until it has all that wrote its result. It reports whether those are terms.
func (c *chain) addTerms(p *plan.Plan) bool {
	main := &p.Steps[c.main]
	result := main.Args[2]
	var begun []emit.Term // those that add to nothing
	for unwritten := c.N; ; c.first-- {
		step := &p.Steps[c.first]
		k, is := step.Kernel.(*plan.MatMul)
		if !is || !canChain(k) || k.M != c.M || k.C.Row != c.Pitch || k.B.Col == 1 != c.BByRows || step != main && k.K > deepestThin ||
			liveSizeOf(step) != liveSizeOf(main) || step.Args[2].Base != result.Base ||
			slices.ContainsFunc(step.Args, func(a plan.Arg) bool { return a.Offset%16 != 0 || !a.Written && mayConflict(a, result) }) {
			return false
		}
		first := int(step.Args[2].Offset-result.Offset) / k.Out.Size()
		term := emit.Term{Depth: k.K, First: first, End: first + k.N, APitch: k.A.Row, BPitch: max(k.B.Row, k.B.Col)}
		if first < 0 || term.End > c.N || slices.ContainsFunc(begun, func(t emit.Term) bool { return t.First < term.End && first < t.End }) {
			return false
		}
		c.Terms, c.args = append(c.Terms, term), append(c.args, step.Args[:2]...)
		if !k.Accumulate {
			begun, unwritten = append(begun, term), unwritten-k.N
		}
		if unwritten == 0 || c.first == 0 || len(c.Terms) > mostThinTerms {
			return unwritten == 0
		}
	}
}

// mayConflict allows for bases that turn out to share memory, which the arena never does.
func mayConflict(read, written plan.Arg) bool {
	return read.ConflictsWith(written) || read.Base != plan.ArenaBase && written.Base != plan.ArenaBase
}

// addLoop takes in the step after the main product, if that is a loop that can run on each tile as soon as it is there.
func (c *chain) addLoop(main, step *plan.Step) {
	l, is := step.Kernel.(*plan.Loop)
	if !is || liveSizeOf(step) != liveSizeOf(main) {
		return
	}
	k, result := onRowsOf(main.Kernel.(*plan.MatMul), l), main.Args[2]
	if k == nil || !emit.CanFinish(k, c.Terms[0].Depth, c.N) {
		return
	}
	readsC := make([]bool, len(k.Args))
	for i, a := range k.Args {
		at := step.Args[i]
		if a.Written && slices.ContainsFunc(c.args[:len(c.args)-1], func(operand plan.Arg) bool { return mayConflict(operand, at) }) {
			return
		}
		if !mayConflict(at, result) {
			continue
		}
		column := int(at.Offset-result.Offset) / ir.BFloat16.Size()
		isGathered := slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather && in.Arg == i })
		if at.Base != result.Base || a.DType.Size() != ir.BFloat16.Size() || a.Col != 1 || a.Rows[0] != c.Pitch || isGathered ||
			column != 0 && column != c.N-k.Cols {
			return
		}
		readsC[i] = !a.Written
	}
	if slices.Contains(readsC, true) {
		c.Loop, c.ReadsC, c.args, c.last = k, readsC, append(c.args, step.Args[:len(k.Args)]...), c.main+1
	}
}

// pays weighs the traffic that a chain hides against what it loses to cuBLASLt, which has tiles of many sizes. A deep product whose
// size varies gains even alone.
func (c *chain) pays() bool {
	const (
		clusters = 66   // of a large card
		slowdown = 0.04 // at a whole number of waves
		// One that shares its last wave loses so much depth in each tile. cuBLASLt loses that share in the last wave of a size that varies.
		lostDepth, theirIdle = 130, 0.045
	)
	bytes := 0
	for _, t := range c.Terms[1:] {
		bytes += c.M * (t.End - t.First) * ir.BFloat16.Size()
	}
	if c.Loop != nil {
		for _, a := range c.Loop.Args {
			if a.Col != 0 && a.Rows[0] != 0 {
				bytes += c.M * c.Loop.Cols * a.DType.Size()
			}
		}
	}
	waves, t := float64(c.Tiles(c.M))/clusters, Target()
	idle := float64(ceilDiv(c.Tiles(c.M), clusters)) - waves
	if c.Varies {
		idle = 0.5
	}
	seconds := 2 * float64(c.M) * float64(c.N) * float64(c.Terms[0].Depth) / t.NarrowFLOPs
	loss, fewestWaves := slowdown+idle/waves, 3.0
	if c.Shares && c.Varies {
		loss, fewestWaves = lostDepth/float64(c.Terms[0].Depth)-theirIdle+c.Overhang(), 2
		if c.Terms[0].Depth >= 8*deepToShare { // its pieces alone can fill the card
			fewestWaves = 1
		}
	}
	return waves >= fewestWaves && float64(bytes)/t.BytesPerSecond > seconds*loss
}

// useChains replaces the actions of each chain by one, in its last step.
func (l *lowering) useChains(p *plan.Plan, steps [][]action) {
	emitted := map[string][]*kernel{}
	for last, c := range chainsOf(p) {
		key := fmt.Sprintf("%p %p %v %v", p.Steps[c.main].Kernel, p.Steps[last].Kernel, c.Terms, c.ReadsC)
		if emitted[key] == nil {
			emitted[key] = l.share(c.Launch())
		}
		c.replace(p, steps, emitted[key])
	}
}

// withLinks returns a plan for ordering steps, in which the last of some linked steps touches all that they do.
func withLinks(p *plan.Plan, steps [][]action) *plan.Plan {
	joined := *p
	joined.Steps = slices.Clone(p.Steps)
	for i, actions := range steps {
		if len(actions) == 0 {
			joined.Steps[i].Args = nil
		} else if c := actions[0].linked; c != nil {
			joined.Steps[i].Args = c.args
		}
	}
	return &joined
}
