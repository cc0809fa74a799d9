package emit

import (
	"cmp"
	_ "embed"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/examples.cu
	examplesSource string
	//go:embed kernels/packed.cu
	packedSource string
)

// AttendsPacked reports whether Packed has kernels for a step. They need sm_90, and tensors that start at multiples of 16 bytes.
func AttendsPacked(a *plan.Attention) bool {
	return a.Examples > 0 && a.Causal && a.DType == ir.BFloat16 && (a.Size == 64 || a.Size == 128) && a.ValueSize == 0 && a.Scale > 0 &&
		!a.HasBias && !a.HasDropout && !a.HasSinks && a.Cap == 0 && a.Queries*a.Heads < 1<<29 && RowsAligned(a) &&
		!slices.ContainsFunc(Layouts(a), func(l plan.Heads) bool { return l.Head != a.Size || l.Position < a.KVHeads*a.Size })
}

// PackedWorkspace is the size of a Survey.
func PackedWorkspace(a *plan.Attention) int64 {
	tiles, rowBytes := ceilDiv(a.Queries, 128), 8
	if a.Backward {
		rowBytes += 8 * a.Heads
	}
	return int64(32 + tiles*(4+128*rowBytes))
}

// The kinds of kernel in packed.cu.
const (
	packedForward = iota
	packedByQueries
	packedByKeys
)

// Packed returns the kernels of a step, which take the addresses that those of Attention do.
func Packed(a *plan.Attention) []Launch {
	var t text
	t.WriteString(examplesSource)
	t.line("struct Given { void* of[%d]; i64 rows, examples, window; };", AttentionAddresses)
	t.line("KERNEL(128, 1) %s(const Given p) { survey((int*)p.of[%d], p.of[%d], p.rows, p.examples, p.window); }", entry, plan.AttnSpans, AttentionAddresses-1)
	survey := Launch{Function: newFunction("survey", t.String(), 0, 1), Threads: 128, TakesTurn: true}
	survey.follow(a.Queries, a.Varies != plan.Fixed, func(rows int) (int, []uint64) {
		return ceilDiv(rows, 128), []uint64{uint64(rows), uint64(a.Examples), uint64(cmp.Or(a.Window, rows))}
	})
	if !a.Backward {
		return []Launch{survey, packedKernel(a, packedForward, []int{plan.AttnQ}, plan.AttnK, plan.AttnV, plan.AttnOut)}
	}
	return []Launch{
		survey,
		packedKernel(a, packedByQueries, []int{plan.AttnQ, plan.AttnDOut, plan.AttnOut}, plan.AttnK, plan.AttnV, plan.AttnDQ),
		packedKernel(a, packedByKeys, []int{plan.AttnK, plan.AttnV}, plan.AttnQ, plan.AttnDOut, plan.AttnDK, plan.AttnDV),
	}
}

// packedKernel takes the arguments of which a team owns a tile, and then the two that stream past and the results.
func packedKernel(a *plan.Attention, kind int, owned []int, others ...int) Launch {
	const alignmentAndGates, notesBytes = 1536, 512
	const fewestStages, mostStages = 3, 4
	// A team's softmax waits for its products, so more teams are better. Only this kernel has few enough registers for four.
	blocks, boxes := 1, 2
	if kind == packedForward && a.Size == 64 {
		blocks, boxes = 2, 1
	}
	room, sentBytes := 228<<10/blocks-1<<10, boxes*16<<10
	tile, group := 64*a.Size*a.DType.Size(), a.Heads/a.KVHeads
	desk, stage := 2*len(owned)*tile, 2*tile
	if kind == packedByKeys {
		stage += notesBytes
	}
	desks := min((room-sentBytes-alignmentAndGates-fewestStages*stage)/desk, 2)
	shared := desks*desk + sentBytes + alignmentAndGates
	stages := min((room-shared)/stage, mostStages)
	var t text
	t.line("constexpr int D = %d, HEADS = %d, GROUP = %d, KIND = %d;", a.Size, a.Heads, group, kind)
	t.line("constexpr int OWNED = %d, DESKS = %d, STAGES = %d, BLOCKS = %d, BOXES = %d;", len(owned), desks, stages, blocks, boxes)
	t.line("constexpr int ADDRESSES = %d, STATS = %d;", AttentionAddresses, plan.AttnStats)
	t.line("constexpr float SCALE = %.8ef;", a.Scale)
	t.WriteString(hopperWith(a.DType, 64, 128) + examplesSource + packedSource)
	t.line("KERNEL(384, BLOCKS) %s(const __grid_constant__ Problem p) { attend(p); }", entry)
	l := Launch{Function: newFunction("packed", t.String(), shared+stages*stage, 10), Threads: 384, TakesTurn: true, Persistent: blocks}
	layouts := map[int]plan.Heads{
		plan.AttnQ: a.Q, plan.AttnK: a.K, plan.AttnV: a.V, plan.AttnOut: a.Out, plan.AttnDOut: a.DOut, plan.AttnDQ: a.DQ, plan.AttnDK: a.DK, plan.AttnDV: a.DV,
	}
	for i, arg := range slices.Concat(owned, others) {
		heads, boxRows := a.Heads, 64
		if slices.Contains([]int{plan.AttnK, plan.AttnV, plan.AttnDK, plan.AttnDV}, arg) {
			heads = a.KVHeads
		}
		if i >= len(owned)+2 {
			boxRows = 16
		}
		l.Maps = append(l.Maps, matrixMap(arg, a.Queries, heads*a.Size, layouts[arg].Position, boxRows, a.Varies != plan.Fixed))
	}
	return followCount(l, a.Queries, a.Varies != plan.Fixed, func(rows int) int { return ceilDiv(rows, 64) * a.Heads })
}
