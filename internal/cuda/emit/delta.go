package emit

import (
	_ "embed"
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

//go:embed kernels/delta.cu
var deltaSource string

// goesByChunks reports whether the delta rule runs on tensor cores. They would round float32, a warp has no room for the
// state of larger keys, and a few tokens, as generation has, need only one kernel.
func goesByChunks(d *plan.DeltaRule) bool {
	return d.DType == ir.BFloat16 && d.KeySize <= 256 && d.Positions >= 16
}

// DeltaWorkspace lays out the scratch memory that the kernels of DeltaRule need. It returns the offsets of its parts, and its size.
func DeltaWorkspace(d *plan.DeltaRule) (offsets []int, bytes int) {
	if !goesByChunks(d) {
		return []int{0}, tokensWorkspace(d)
	}
	for _, part := range chunksWorkspace(d) {
		offsets, bytes = append(offsets, bytes), bytes+ceilDiv(part, plan.Alignment)*plan.Alignment
	}
	return offsets, bytes
}

// DeltaRule returns the kernels of a step, whose tensors of heads all start at multiples of 16 bytes if aligned is set. They take
// the step's addresses, and then those of the workspace's parts. Of the sizes, only those of the heads are compiled in.
func DeltaRule(d *plan.DeltaRule, aligned bool, arch Arch) []Launch {
	if goesByChunks(d) {
		return deltaByChunks(d, aligned, arch)
	}
	return deltaByTokens(d)
}

// deltaKernel is a function body of some source, and how to launch it.
type deltaKernel struct {
	body, source                      string
	threads, together, shared, effort int // together is how many blocks a multiprocessor should have registers for
	blocks                            func(live *plan.DeltaRule) int
}

func deltaLaunch(d *plan.DeltaRule, k deltaKernel) Launch {
	var t text
	t.line("typedef %s T;", storedType(d.DType))
	t.line("constexpr int THREADS = %d, KEY = %d, VALUE = %d;", k.threads, d.KeySize, d.ValueSize)
	t.line("constexpr bool STARTS = %t, STATE = %t, BACKWARD = %t;", d.HasStarts, d.HasState, d.Backward)
	t.line("constexpr float SCALE = %.8ef;", 1/math.Sqrt(float64(d.KeySize)))
	t.WriteString(deltaSource + k.source)
	t.line("KERNEL(THREADS, %d) %s(const Problem p) { take_turn(), %s(p); }", k.together, entry, k.body)
	sized := func(at *plan.DeltaRule) (int, []uint64) {
		words := []uint64{uint64(at.Batch), uint64(at.Positions), uint64(at.Heads), uint64(at.KeyHeads)}
		for _, l := range []plan.Heads{at.Q, at.K, at.V, at.Out} {
			words = append(words, uint64(l.Batch), uint64(l.Position), uint64(l.Head))
		}
		return k.blocks(at), words
	}
	l := Launch{Function: newFunction("delta_"+k.body, t.String(), k.shared, k.effort), Threads: k.threads, TakesTurn: true}
	return followKernel(l, d, sized)
}
