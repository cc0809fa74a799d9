package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// bothWaysOf reports whether a step multiplies a large matrix by a thin one, and the next does so with its transpose, as the gradients
// of a low-rank layer do. Reading that matrix is nearly all their work. It returns the arguments as the kernels take them.
func bothWaysOf(first, second *plan.Step) (b emit.BothWays, args []plan.Arg, ok bool) {
	const fewestPoints, mostRank = 1 << 22, 32
	p, isProduct := first.Kernel.(*plan.MatMul)
	q, isAnother := second.Kernel.(*plan.MatMul)
	if !isProduct || !isAnother || !canChain(p) || p.Accumulate || p.M*p.K < fewestPoints || p.K%8 != 0 || p.N > mostRank ||
		q.In != p.In || q.Out != ir.Float32 || q.Batch != 1 || q.M != p.K || q.K != p.M || q.N != p.N ||
		liveSizeOf(first) != liveSizeOf(second) || q.Varies != plan.Fixed && q.Varies != plan.Depth ||
		q.A.Row != 1 || q.A.Col != p.A.Row || first.Args[0] != second.Args[0] {
		return b, nil, false
	}
	b = emit.BothWays{Rows: p.M, Cols: p.K, Rank: p.N, Varies: p.Varies == plan.Rows, Accumulate: q.Accumulate}
	args = []plan.Arg{first.Args[0], first.Args[1], second.Args[1], first.Args[2], second.Args[2]}
	for i, m := range []plan.Matrix{p.A, p.B, q.B, p.C, q.C} {
		b.Pitches[i] = m.Row
		if m.Col != 1 || m.Row%8 != 0 || args[i].Offset%16 != 0 {
			return b, nil, false
		}
	}
	needsFirst := slices.ContainsFunc(second.Args, func(a plan.Arg) bool { return mayConflict(a, first.Args[2]) })
	return b, args, b.Fits() && !needsFirst
}

// useBothWays replaces the actions of each such pair of steps.
func (l *lowering) useBothWays(p *plan.Plan, steps [][]action) {
	emitted := map[emit.BothWays][]*kernel{}
	isFree := func(actions []action) bool { return len(actions) > 0 && actions[0].linked == nil }
	for i := 1; i < len(steps); i++ {
		b, args, ok := bothWaysOf(&p.Steps[i-1], &p.Steps[i])
		if !ok || !isFree(steps[i-1]) || !isFree(steps[i]) {
			continue
		}
		if emitted[b] == nil {
			emitted[b] = l.share(b.Launches()...)
		}
		(&linked{first: i - 1, main: i - 1, last: i, args: args}).replace(p, steps, emitted[b])
	}
}
