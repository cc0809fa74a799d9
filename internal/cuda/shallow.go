package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A narrow model's products take little longer than writing their results, which a loop then reads and writes again. So a
// shallow product is linked with that loop, and its result is not stored.

// deepestShallow is the depth past which cuBLASLt and a loop of its own are as quick.
const deepestShallow = 320

// shallowOf returns nil unless a product and a loop have sizes at which that pays. It is not yet known where the loop reads.
func shallowOf(kernel, next plan.Kernel) *emit.Shallow {
	k, multiplies := kernel.(*plan.MatMul)
	l, isLoop := next.(*plan.Loop)
	if !multiplies || !isLoop || k.In != ir.BFloat16 || k.Out != ir.BFloat16 || k.Batch != 1 || k.Accumulate || k.K > deepestShallow ||
		k.Varies != plan.Fixed && k.Varies != plan.Rows || k.M >= 1<<30 || k.A.Col != 1 || (k.A.Row|k.C.Row|k.N)%8 != 0 {
		return nil
	}
	s := &emit.Shallow{
		M: k.M, N: k.N, K: k.K, APitch: k.A.Row, BPitch: k.B.Col, Pitch: k.C.Row, Varies: k.Varies == plan.Rows, Loop: withColumnsOf(k, l),
	}
	if k.B.Col == 1 {
		s.BByRows, s.BPitch = true, k.B.Row
	}
	if s.Loop == nil || !s.Fits() {
		return nil
	}
	return s
}

// withColumnsOf returns a loop with its rows cut to the length of a product's, if it works point by point on aligned runs, but for
// sums of whole columns. Otherwise it is nil.
func withColumnsOf(k *plan.MatMul, l *plan.Loop) *loop.Kernel {
	isOther := func(s loop.Store) bool {
		isSum := s.Kind == loop.Column && s.Op == ir.Add && l.Args[s.Arg].DType == ir.Float32 && l.Pooled && l.Cols == k.N
		return s.Kind != loop.Element && !isSum
	}
	isUnsuited := func(in loop.Instr) bool { return in.Kind == loop.Reduce || in.DType == ir.Int64 }
	isUneven := func(a loop.Arg) bool {
		return a.Col != 0 && (a.Col != 1 || !a.Aligned || slices.ContainsFunc(a.Rows, func(stride int) bool { return stride%8 != 0 }))
	}
	if l.NumRows()*l.Cols != k.M*k.N || l.Cols%k.N != 0 || len(l.Rows) >= ir.MaxRank-1 || l.RowsVary != (k.Varies == plan.Rows) || l.RowsVary && l.Rows[0] != k.M ||
		slices.ContainsFunc(l.Stores, isOther) || slices.ContainsFunc(l.Instrs, isUnsuited) || slices.ContainsFunc(l.Args, isUneven) {
		return nil
	}
	cut := l.Kernel
	if l.Cols == k.N {
		return &cut
	}
	cut.Rows, cut.Cols, cut.Args, cut.Instrs = append(slices.Clone(l.Rows), l.Cols/k.N), k.N, slices.Clone(l.Args), slices.Clone(l.Instrs)
	addRows := func(s *loop.Strides) {
		s.Rows = slices.Concat(s.Rows, make([]int, len(l.Rows)-len(s.Rows)), []int{s.Col * k.N})
	}
	for i := range cut.Args {
		addRows(&cut.Args[i].Strides)
	}
	for i, in := range cut.Instrs {
		if in.Kind == loop.Index {
			addRows(&cut.Instrs[i].Strides)
		}
	}
	return &cut
}

// findC notes where the next step reads a product. It reports whether that step can run on each tile as soon as it is there.
func findC(s *emit.Shallow, product, step *plan.Step) bool {
	operands, result := product.Args[:2], product.Args[2]
	if liveSizeOf(step) != liveSizeOf(product) || result.Base != plan.ArenaBase ||
		slices.ContainsFunc(product.Args, func(a plan.Arg) bool { return a.Offset%16 != 0 }) {
		return false
	}
	s.ReadsC, s.StoresC = make([]bool, len(s.Loop.Args)), true
	for i, a := range s.Loop.Args {
		at := step.Args[i]
		if a.Written && slices.ContainsFunc(operands, func(operand plan.Arg) bool { return mayConflict(operand, at) }) {
			return false
		}
		if !at.ConflictsWith(result) {
			continue
		}
		isGathered := slices.ContainsFunc(s.Loop.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather && in.Arg == i })
		if at.Offset != result.Offset || a.DType != ir.BFloat16 || isGathered || !hasPitch(s.Loop.Rows, a.Strides, s.Pitch) {
			return false
		}
		s.ReadsC[i], s.StoresC = !a.Written, s.StoresC && !a.Written && !at.IsLast
	}
	return slices.Contains(s.ReadsC, true)
}

// hasPitch reports whether some strides make a grid's rows those of a matrix.
func hasPitch(rows []int, s loop.Strides, pitch int) bool {
	for d, size := range slices.Backward(rows) {
		if size > 1 && s.Rows[d] != pitch {
			return false
		}
		pitch *= size
	}
	return s.Col == 1
}

// useShallows replaces the actions of each shallow product and its loop by one, in the loop's step.
func (l *lowering) useShallows(p *plan.Plan, steps [][]action) {
	emitted := map[string][]*kernel{}
	for i := 0; i+1 < len(p.Steps); i++ {
		product, last := &p.Steps[i], &p.Steps[i+1]
		if len(steps[i]) == 0 || steps[i][0].linked != nil || !isAlone(steps[i+1]) {
			continue
		}
		s := shallowOf(product.Kernel, last.Kernel)
		if s == nil || !findC(s, product, last) {
			continue
		}
		key := fmt.Sprintf("%p %p %v %v", product.Kernel, last.Kernel, s.ReadsC, s.StoresC)
		if emitted[key] == nil {
			emitted[key] = l.share(s.Launch())
		}
		both := &linked{first: i, main: i, last: i + 1, args: slices.Concat(product.Args, last.Args[:len(s.ReadsC)])}
		both.replace(p, steps, emitted[key])
	}
}
