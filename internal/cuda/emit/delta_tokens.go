package emit

import (
	_ "embed"

	"github.com/sherd-ml/sherd/internal/plan"
)

//go:embed kernels/delta_tokens.cu
var deltaTokensSource string

const (
	deltaThreads = 128
	deltaWindow  = 256 // tokens, in which the examples that start go to one block
	deltaAnchor  = 128 // tokens, after which the decay's gradient is taken afresh
)

func tokensWorkspace(d *plan.DeltaRule) int {
	if !d.Backward {
		return 0
	}
	return 4 * d.Batch * d.Heads * (d.Positions*(3*d.ValueSize+d.KeySize) + d.Positions/deltaAnchor*d.KeySize*d.ValueSize)
}

func deltaByTokens(d *plan.DeltaRule) []Launch {
	launch := func(body string, byColumns bool) Launch {
		size, lines := d.ValueSize, d.KeySize
		if byColumns {
			size, lines = lines, size
		}
		lanes := max(ceilPower(ceilDiv(size, 32)), 4)
		per := ceilDiv(size, 4*lanes) * 4
		var t text
		t.line("constexpr int WINDOW = %d, ANCHOR = %d;", deltaWindow, deltaAnchor)
		t.line("constexpr int SIZE = %d, LANES = %d, PER = %d, TILE = %d;", size, lanes, per, min(16, 2048/(lanes*per)))
		t.line("constexpr bool BY_COLUMNS = %t;", byColumns)
		return deltaLaunch(d, deltaKernel{body: body, source: t.String() + deltaTokensSource, threads: deltaThreads, together: 1, effort: 4,
			blocks: func(at *plan.DeltaRule) int {
				blocks := at.Batch * at.Heads * ceilDiv(lines, deltaThreads/lanes)
				if body == "gates" {
					return ceilDiv(at.Batch*at.Positions*at.Heads, deltaThreads/32)
				} else if at.HasStarts {
					blocks *= ceilDiv(at.Positions, deltaWindow)
				}
				return blocks
			}})
	}
	if !d.Backward {
		return []Launch{launch("by_columns", true)}
	}
	return []Launch{launch("by_columns", true), launch("by_rows", false), launch("gates", true)}
}
