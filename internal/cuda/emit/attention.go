package emit

import (
	_ "embed"
	"errors"
	"fmt"
	"math"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/tiles.cu
	tilesSource string
	//go:embed kernels/tiles_float.cu
	floatTilesSource string
	//go:embed kernels/tiles_warp.cu
	warpTilesSource string
	//go:embed kernels/tiles_hopper.cu
	hopperTilesSource string
	//go:embed kernels/attention.cu
	attentionSource string
	//go:embed kernels/attention_forward.cu
	forwardSource string
	//go:embed kernels/attention_backward.cu
	backwardSource string
	//go:embed kernels/attention_short.cu
	shortSource string
)

// AttentionAddresses is how many addresses an attention kernel takes: plan's positions up to the sinks, then the workspace.
// Those of Attention then take the gradient of the bias.
const AttentionAddresses = plan.AttnDV + 2

const noteBytes = 32

// AttentionWorkspace is the scratch memory that the kernels of Attention need.
func AttentionWorkspace(a *plan.Attention) int64 {
	if !a.Backward || GoesBackAtOnce(a) {
		return 0
	}
	bytes := a.Batch * (a.Heads + 1) * a.Queries * noteBytes
	if hasRoomForDraws(a) {
		bytes += a.Batch * a.Heads * ceilDiv(a.Queries, 16) * ceilDiv(a.Keys, 64) * 16 * 64 / 8
	}
	return int64(bytes)
}

// GoesBackAtOnce reports whether a gradient is so short that one block takes all of a head, in one kernel.
func GoesBackAtOnce(a *plan.Attention) bool {
	return a.Backward && a.DType == ir.BFloat16 && max(a.Queries, a.Keys) <= 64 && a.Size <= 128 && a.Heads == a.KVHeads &&
		startsAtFirstKey(a) && a.Cap == 0 && !a.HasSinks
}

// startsAtFirstKey reports whether every query's keys do, so that tiles of them are aligned.
func startsAtFirstKey(a *plan.Attention) bool { return !a.HasSpans && a.Examples == 0 && a.Window == 0 }

// hasRoomForDraws reports whether a gradient's first kernel may leave the bits of its dropout for the second. They then take no more memory
// than the queries, keys, values and outputs of a head of 64.
func hasRoomForDraws(a *plan.Attention) bool {
	return a.HasDropout && a.DType == ir.BFloat16 && a.Keys <= 4096 && startsAtFirstKey(a)
}

// handsDraws reports whether it does, which takes tiles of 64 keys.
func handsDraws(a *plan.Attention, arch Arch) bool {
	byQueries, _ := tilingOf(a, attendByQueries, arch)
	byKeys, _ := tilingOf(a, attendByKeys, arch)
	return a.Backward && hasRoomForDraws(a) && byQueries.step == 64 && byKeys.step == 64 && byKeys.warps%4 == 0 && byKeys.roles == 1
}

// Layouts lists the layouts of the tensors that a step of attention uses.
func Layouts(a *plan.Attention) []plan.Heads {
	all := []plan.Heads{a.Q, a.K, a.V, a.Out, a.DOut, a.DQ, a.DK, a.DV}
	if a.Backward {
		return all
	}
	return all[:4]
}

// RowsAligned reports whether every head's vector starts a multiple of 16 bytes from its tensor's start.
func RowsAligned(a *plan.Attention) bool {
	all := a.Size
	for _, l := range Layouts(a) {
		all |= l.Batch | l.Position | l.Head
	}
	return all*a.DType.Size()%16 == 0
}

// HasPadding reports whether the bias is one row for each example, as a padding mask is. The kernels skip the keys that it hides at the end.
func HasPadding(a *plan.Attention) bool {
	return a.HasBias && a.Bias[1] == 0 && a.Bias[2] == 0 && a.Cap == 0
}

// Attends reports whether Attention has kernels for a dtype.
func Attends(dtype ir.DType) bool { return dtype == ir.Float32 || dtype == ir.BFloat16 }

// Attention returns the kernels of a step, whose tensors all start at multiples of 16 bytes if aligned is set. Its bias
// starts at a multiple of 8 if biasAligned is. Of the sizes, only that of a head is compiled in.
func Attention(a *plan.Attention, aligned, biasAligned bool, arch Arch) ([]Launch, error) {
	if !Attends(a.DType) {
		return nil, fmt.Errorf("a GPU has no attention in %s", a.DType)
	}
	if a.SizeOf(plan.AttnV) != a.Size || a.HasSinks && !a.Backward {
		return nil, errors.New("on a GPU, forward attention with sinks and values of another size must be decomposed")
	}
	bodies, source := []string{attendForward}, forwardSource
	if GoesBackAtOnce(a) {
		bodies, source = []string{attendAtOnce}, shortSource
	} else if a.Backward {
		bodies, source = []string{attendByQueries, attendByKeys}, backwardSource
	}
	var launches []Launch
	for _, body := range bodies {
		s, fits := tilingOf(a, body, arch)
		if !fits {
			return nil, fmt.Errorf("attention with %s heads of size %d does not fit this GPU's shared memory", a.DType, a.Size)
		}
		products := warpTilesSource
		if a.DType == ir.Float32 {
			products = floatTilesSource
		} else if s.panels {
			products = hopperWith(a.DType, 16, 32, 48, 64, 128) + hopperTilesSource
		}
		var t text
		t.line("typedef %s T;", storedType(a.DType))
		t.line("constexpr int SIZE = %d, D = %d, WARPS = %d, ROLES = %d, STEP = %d, PARTS = %d;", a.Size, s.padded, s.warps, s.roles, s.step, s.parts)
		t.line("constexpr bool WIDE = %t, PANELS = %t, SPANS = %t, PACKED = %t, BIAS = %t, DROPOUT = %t, SINKS = %t, RISES = %t;",
			aligned && RowsAligned(a), s.panels, a.HasSpans, a.Examples > 0, a.HasBias, a.HasDropout, a.HasSinks, a.Scale > 0)
		t.line("constexpr bool PADDING = %t, SHORT = %t, HANDS = %t;", HasPadding(a), a.HasDropout && a.Keys <= 1<<16, handsDraws(a, arch))
		dense := a.HasBias && !HasPadding(a) && a.Bias[3] == 1
		t.line("constexpr bool DENSE_BIAS = %t, PAIRED_BIAS = %t, BIAS_GRAD = %t, WIDE_SLOPES = %t;",
			dense, dense && biasAligned && startsAtFirstKey(a) && (a.Keys|a.Bias[0]|a.Bias[1]|a.Bias[2])%2 == 0,
			s.writesSlopes, s.writesSlopes && aligned && startsAtFirstKey(a) && a.Keys%8 == 0)
		t.line("constexpr float CAP = %.8ef;", float64(a.Cap))
		t.WriteString(fragmentsSource + tilesSource + products + attentionSource + source)
		t.line("KERNEL(THREADS, %d) %s(const Problem p) { take_turn(), %s(p); }", s.together, entry, body)
		sized := func(at *plan.Attention) (int, []uint64) {
			if body == attendByKeys {
				return at.Batch * at.KVHeads * ceilDiv(at.Keys, 16*s.warps) * s.parts, attentionSizes(at)
			}
			return at.Batch * at.Heads * ceilDiv(at.Queries, 16*s.warps) * s.parts, attentionSizes(at)
		}
		l := Launch{Function: newFunction("attention_"+body, t.String(), s.shared(a.DType, body), 10), Threads: 32 * s.warps * s.roles, TakesTurn: true}
		launches = append(launches, followKernel(l, a, sized))
	}
	return launches, nil
}

// attentionSizes is the part of the kernels' Problem that follows the addresses.
func attentionSizes(a *plan.Attention) (words []uint64) {
	put := func(numbers ...int) {
		for _, n := range numbers {
			words = append(words, uint64(n))
		}
	}
	lookahead := a.Keys
	if a.Causal {
		lookahead = a.Keys - a.Queries
	}
	put(a.Batch, a.Queries, a.Keys, a.Heads, a.KVHeads, lookahead, a.Window, a.Examples)
	for _, l := range []plan.Heads{a.Q, a.K, a.V, a.Out, a.DOut, a.DQ, a.DK, a.DV} {
		put(l.Batch, l.Position, l.Head)
	}
	put(a.Bias[:]...)
	return append(words, uint64(math.Float32bits(a.Scale)))
}
