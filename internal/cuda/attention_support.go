package cuda

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// isBrief reports whether attention is so little work that building a plan in cuDNN, a second or so, would never pay.
func isBrief(k *plan.Attention) bool {
	return k.Queries < 64 || k.Batch*k.Heads*k.Queries*k.Keys < 1<<21
}

// isOurs reports whether cuDNN is not asked. Our kernels are faster on one tile, and with a padding mask. Its own dropout would depend on the
// layout of ranks, and given ours as a tensor it takes twice as long as they do. Under a mask of large numbers its gradient loses the sum of the weights.
func isOurs(k *plan.Attention) bool {
	return k.DType == ir.BFloat16 && (k.HasDropout || k.HasBias || max(k.Queries, k.Keys) <= 64)
}

// runsPacked reports whether a step takes our kernels for packed examples with grouped heads. cuDNN's are faster on long examples, but
// make more passes over memory, and their gradient does not repeat.
func runsPacked(k *plan.Attention, addresses []address, arch emit.Arch, deterministic bool) bool {
	const longestUsual = 3072
	if arch != 90 || !emit.AttendsPacked(k) || isBrief(k) || k.Heads == k.KVHeads || !areAligned(addresses, nv.DV) {
		return false
	}
	return min(k.Queries/k.Examples, cmp.Or(k.Window, k.Queries)) <= longestUsual || k.Backward && deterministic
}

// declined says why we do not ask cuDNN, or is empty.
func declined(k *plan.Attention) string {
	switch {
	case k.DType != ir.BFloat16:
		return "in " + k.DType.String()
	case k.Varies == plan.Batch && k.Heads*k.Queries%4 != 0: // the statistics of some portions would be unaligned
		return "of an odd length, over a batch that varies,"
	case k.HasSpans:
		return "within spans"
	case k.HasBias:
		return "with a bias or mask"
	case k.Cap != 0:
		return "with a soft cap"
	case k.HasDropout:
		return "with dropout"
	case k.Causal && k.Queries != k.Keys:
		return "that is causal over unequal numbers of queries and keys"
	case k.Size%8 != 0 || k.Size > 256 || k.Examples > 0 && k.Size%16 != 0:
		return fmt.Sprint("with heads of size ", k.Size)
	case k.Backward && k.Size > 128 && problemOf(k).Padded(): // cuDNN 9.14 leaves some keys out, and reports nothing
		return fmt.Sprintf("with heads of size %d, in the gradient of packed examples or of an odd length,", k.Size)
	case !emit.RowsAligned(k) || slices.ContainsFunc(emit.Layouts(k), func(l plan.Heads) bool { return !isPlain(k, l) }):
		return "on a broadcast, unaligned or very large view"
	case k.Examples > 0 && slices.ContainsFunc(emit.Layouts(k), func(l plan.Heads) bool { return l.Head != k.Size }):
		return "of packed examples whose heads do not lie side by side"
	}
	return ""
}

func isPlain(k *plan.Attention, l plan.Heads) bool {
	reach := k.Batch*l.Batch + max(k.Queries, k.Keys)*l.Position + k.Heads*l.Head
	return (l.Batch > 0 || k.Batch == 1) && l.Position > 0 && (l.Head > 0 || k.Heads == 1) && reach < 1<<31
}

// declinedOn is declined for one kind of card. NVIDIA's frontend keeps packed statistics from the kernels of Ampere's
// style, which the cards from sm_120 on use too.
func declinedOn(k *plan.Attention, arch emit.Arch) string {
	if k.Examples > 0 && (arch < 90 || arch >= 120) {
		return fmt.Sprint("of packed examples on sm_", arch)
	}
	return declined(k)
}

// releaseLimit keeps attention away from releases of cuDNN that would compute it wrongly, and report nothing.
type releaseLimit struct {
	from, to int // inclusive
	covers   func(*plan.Attention) bool
	outcome  string
}

// The facts are from the checks in NVIDIA's cudnn-frontend and TransformerEngine.
var releaseLimits = []releaseLimit{
	// The gradient needs its accumulator cleared, and offsets do not work with grouped heads or windows.
	{0, 90599, func(k *plan.Attention) bool { return k.Backward || k.Examples > 0 || k.Window > 0 || k.Size > 128 },
		"releases before 9.6 serve only plain forward attention"},
	{91000, 91001, func(*plan.Attention) bool { return true }, "releases 9.10.0 and 9.10.1 have faults in attention, and are not used"},
}

// limitOf returns what a release of cuDNN is not trusted with, or nil.
func limitOf(release int) *releaseLimit {
	for i, limit := range releaseLimits {
		if limit.from <= release && release <= limit.to {
			return &releaseLimits[i]
		}
	}
	return nil
}
