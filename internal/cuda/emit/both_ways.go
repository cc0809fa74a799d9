package emit

import _ "embed"

//go:embed kernels/both_ways.cu
var bothWaysSource string

// BothWays is P = X U in bfloat16 and Q = Xᵀ V in float32, for a bfloat16 X[Rows,Cols] and thin U and V. The rows of all five start
// at multiples of 16 bytes, and Rank and Cols are multiples of 8.
type BothWays struct {
	Rows, Cols, Rank int
	Pitches          [5]int // of X, U, V, P and Q
	Varies           bool   // Rows does
	Accumulate       bool   // into Q
}

const (
	bothWaysSide   = 128 // of a tile
	bothWaysBlocks = 132 // one for each multiprocessor of a large card
)

func (b BothWays) padded() int { return 16 * ceilDiv(b.Rank, 16) }

// across is how many tiles wide a strip is. It weighs a block's work against the terms that all blocks leave, and is zero if
// those cannot fit in scratch memory.
func (b BothWays) across() (best int) {
	const mostSums = 128 // of a thread
	least := 0
	for across := 2; across*b.padded() <= mostSums; across++ {
		strips := ceilDiv(b.Cols, across*bothWaysSide)
		groups := max(bothWaysBlocks/strips, 1)
		terms := 4 * b.padded() * (strips*b.Rows + groups*b.Cols)
		cost := 2*across*bothWaysSide*ceilDiv(b.Rows, groups)*max(bothWaysBlocks, strips) + 2*terms
		if terms <= ScratchBytes && (best == 0 || cost < least) {
			best, least = across, cost
		}
	}
	return best
}

// Fits reports whether Launches has kernels.
func (b BothWays) Fits() bool { return b.across() > 0 }

// Launches returns two kernels for sm_90, which take X, U, V, P and Q. Only the second writes P and Q, and it reads none of the others.
func (b BothWays) Launches() []Launch {
	const threads, mostStages, alignment = 256, 5, 1024
	stageBytes := 2 * bothWaysSide * (bothWaysSide + 2*(b.padded()+8))
	stages, strips := min((Arch(90).sharedBytes()-alignment)/stageBytes, mostStages), ceilDiv(b.Cols, b.across()*bothWaysSide)
	launch := func(body string, shared, effort int, blocks func(rows, groups int) int) Launch {
		var t text
		t.line("constexpr int COLS = %d, RANK = %d, PADDED = %d, ACROSS = %d, STAGES = %d;", b.Cols, b.Rank, b.padded(), b.across(), stages)
		for i, pitch := range b.Pitches {
			t.line("constexpr i64 %c_PITCH = %d;", "XUVPQ"[i], pitch)
		}
		t.line("constexpr bool ACCUMULATE = %t;", b.Accumulate)
		t.WriteString(fragmentsSource + bothWaysSource)
		t.line("KERNEL(THREADS, 1) %s(const Problem p) { take_turn(), %s(p); }", entry, body)
		l := Launch{Function: newFunction("both_ways_"+body, t.String(), shared, effort), Threads: threads, TakesTurn: true, TakesScratch: true}
		l.follow(b.Rows, b.Varies, func(rows int) (int, []uint64) {
			groupRows := max(ceilDiv(rows, max(bothWaysBlocks/strips, 1)), bothWaysSide)
			return blocks(rows, ceilDiv(rows, groupRows)), []uint64{uint64(rows), uint64(groupRows)}
		})
		return l
	}
	return []Launch{
		launch("terms", alignment+stages*stageBytes, 4, func(_, groups int) int { return groups * strips }),
		launch("totals", 0, 1, func(rows, _ int) int { return ceilDiv((b.Cols+rows)*b.Rank, threads) }),
	}
}
