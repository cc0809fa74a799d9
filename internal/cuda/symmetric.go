package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A matrix times its own transpose is symmetric. cuBLASLt has no call for that, so it makes bands of rows from the diagonal on,
// and a kernel mirrors them. Four bands take five eighths of the arithmetic.

const (
	mostBands      = 4
	fewestBandRows = 512
	bandTile       = 256
	// The square that a band has on the diagonal must fill a card, and the work that is spared must outweigh the mirroring.
	fewestBandElements = 1 << 21
	leastBandDepth     = 1024
)

// band returns the rows of a band, or zero for a product that is best made whole.
func (p piece) band() int {
	a, b, c := p.operands[0], p.operands[1], p.operands[2]
	b.Transposed = !b.Transposed
	if a != b || p.at[0] != p.at[1] || c.Transposed || p.Accumulate || p.varies != plan.Fixed || p.K < leastBandDepth || p.Batch > mostMatrices ||
		(p.M|p.K|c.Pitch|c.Next)%8 != 0 || p.at[2].alignment() < 16 {
		return 0
	}
	for bands := mostBands; bands > 1; bands /= 2 {
		if rows := roundUp(ceilDiv(p.M, bands), bandTile); rows >= fewestBandRows && p.Batch*rows*rows >= fewestBandElements {
			return rows
		}
	}
	return 0
}

func (l *lowering) symmetric(whole piece, band int) (actions []action) {
	c := whole.operands[2]
	for start := 0; start < whole.M; start += band {
		p := whole
		p.M, p.N = min(band, whole.M-start), whole.M-start
		p.skip(0, true, start)
		p.skip(1, false, start)
		p.skip(2, true, start)
		p.skip(2, false, start)
		actions = append(actions, p.action())
	}
	return append(actions, launchesOf(l.share(emit.Mirror(c.DType, whole.Batch, whole.M, c.Pitch, c.Next, band)), whole.at[2])...)
}
