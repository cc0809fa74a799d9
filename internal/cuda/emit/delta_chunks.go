package emit

import (
	_ "embed"
	"fmt"

	"github.com/sherd-ml/sherd/internal/plan"
)

var (
	//go:embed kernels/fragments.cu
	fragmentsSource string
	//go:embed kernels/delta_chunks.cu
	deltaChunksSource string
	//go:embed kernels/delta_list.cu
	deltaListSource string
	//go:embed kernels/delta_solve.cu
	deltaSolveSource string
	//go:embed kernels/delta_carry.cu
	deltaCarrySource string
	//go:embed kernels/delta_gradients.cu
	deltaGradientsSource string
)

const (
	deltaChunk = 64
	// shortExample sizes the grids, since only the card knows how many examples there are. With more, blocks take several.
	shortExample = 256
)

// evenParts pads a head to whole panels, and cuts it into equal parts of one or two.
func evenParts(size int) (part, padded int) {
	panels := ceilDiv(size, 64)
	return 128 - panels%2*64, 64 * panels
}

// chunksWorkspace has the bytes of each part, in the order of the kernels' Workspace.
func chunksWorkspace(d *plan.DeltaRule) []int {
	const run = 16
	tokens, lack, states := d.Batch*d.Positions, 0, 0
	if d.Backward {
		_, keys := evenParts(d.KeySize)
		_, values := evenParts(d.ValueSize)
		slots := tokens/deltaChunk + 1
		if d.HasState {
			slots += d.Batch
		}
		lack, states = 2*tokens*d.Heads*d.ValueSize, 2*slots*d.Heads*keys*values
	}
	return []int{8, run * tokens, run * tokens, 16 * tokens * d.Heads, 4 * deltaChunk * tokens * d.Heads, lack, states, states}
}

func deltaByChunks(d *plan.DeltaRule, aligned bool, arch Arch) []Launch {
	pass, keys := evenParts(d.KeySize)
	columns, values := evenParts(d.ValueSize)
	all := d.KeySize | d.ValueSize
	for _, l := range []plan.Heads{d.Q, d.K, d.V, d.Out} {
		all |= l.Batch | l.Position | l.Head
	}
	common := fmt.Sprintf("constexpr int KEYS = %d, VALUES = %d;\nconstexpr bool WIDE = %t;\n", keys, values, aligned && all%8 == 0) +
		fragmentsSource + deltaChunksSource
	tile := func(width int) int { return 2 * deltaChunk * width }
	const alignment = 1024
	room := arch.sharedBytes() - alignment
	examples := func(at *plan.DeltaRule) int {
		if at.HasStarts {
			return at.Batch * ceilDiv(at.Positions, shortExample)
		}
		return at.Batch
	}
	byChunk := func(at *plan.DeltaRule) int {
		return (at.Batch*((at.Positions-1)/deltaChunk) + examples(at)) * at.Heads
	}

	carried := func() int { return 2*tile(keys) + tile(columns) + tile(2*deltaChunk) + 16*deltaChunk }
	if carried() > room {
		columns = 64
	}
	stages, directions := min(2, room/carried()), 1
	if d.Backward {
		directions = 2
	}
	launches := []Launch{
		deltaLaunch(d, deltaKernel{
			body: "list", source: common + deltaListSource, threads: 1024, together: 1, effort: 2, blocks: func(*plan.DeltaRule) int { return 1 },
		}),
		deltaLaunch(d, deltaKernel{
			body: "solve", source: common + deltaSolveSource, threads: 128, together: 5, effort: 6, blocks: byChunk,
			shared: alignment + 2*tile(max(keys, 2*deltaChunk)),
		}),
		deltaLaunch(d, deltaKernel{
			body: "carry", source: fmt.Sprintf("constexpr int STAGES = %d;\nconstexpr bool HOPPER = %t;\n", stages, arch == 90) +
				common + hopperWith(d.DType, 64) + deltaCarrySource,
			threads: 2 * columns, together: 1, effort: 10 * directions, shared: alignment + stages*carried(),
			blocks: func(at *plan.DeltaRule) int { return examples(at) * at.Heads * values / columns * directions },
		}),
	}
	if !d.Backward {
		return launches
	}
	const slice = 64
	held := func(stages int) int { return 2*tile(pass) + tile(2*deltaChunk) + stages*(3*tile(slice)+4*slice*pass) }
	if held(1) > room {
		pass = 64
	}
	stages = min(values/slice, 2)
	if held(stages) > room-4<<10 { // for the static arrays
		stages = 1
	}
	return append(launches, deltaLaunch(d, deltaKernel{
		body: "gradients", source: fmt.Sprintf("constexpr int PASS = %d, STAGES = %d;\n", pass, stages) + common + deltaGradientsSource,
		threads: 256, together: 1, effort: 12, shared: alignment + held(stages),
		blocks: func(at *plan.DeltaRule) int {
			// A block overlaps its chunks, so it takes about four once there are enough blocks for a large card.
			all := byChunk(at) / at.Heads
			return min(all, max(all/4, ceilDiv(256, at.Heads))) * at.Heads
		},
	}))
}
