package plan

import (
	"cmp"
	"fmt"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// Kernel is one of *Loop, *MatMul, *Grouped, *Conv, *Sort, *Attention, *DeltaRule, *Scatter, *Scan, *Collective, *Wait and *Host.
// Strides count elements, and no size is zero.
type Kernel interface{ Name() string }

// Loop is a fused loop nest. The step's arguments are the kernel's.
type Loop struct{ loop.Kernel }

// Matrix is the layout of a batch of matrices. Either Col is 1 and Row is at least the number of columns, or Row is 1
// and Col is at least the number of rows. Batch may be zero in an operand.
type Matrix struct{ Batch, Row, Col int }

// MatMul computes C[M,N] = A[M,K] B[K,N] for each of Batch matrices, summing in float32. Its arguments are A, B and C.
//
// If In is FP8, that is A's dtype, B is Float8E4M3, and there is one dense matrix of each. Unless both lie along K, the terms'
// scales and the greatest of those are two more arguments; see ir.ScaledMatMul.
type MatMul struct {
	Batch, M, N, K int
	In, Out        ir.DType // float32 to float32, or bfloat16 to either
	A, B, C        Matrix   // C.Col is 1
	Accumulate     bool     // add to what C holds
	Varies         Extent   // Rows, Depth or Batch, if any
	// InPanels says that B has no strides, and is a dense [panel, K, PanelCols]. It is only for a target that asks for it.
	InPanels bool
}

// PanelCols is the number of a matrix's columns in a panel.
const PanelCols = 16

// Heads is the layout of a [batch, position, head, size] tensor whose last dimension is dense.
type Heads struct{ Batch, Position, Head int }

// Attention is softmax(Q Kᵀ Scale + bias) V, or its gradient. It never stores the square of scores.
// Query head h reads key head h/(Heads/KVHeads). A query that sees no key gives zeros, a Stats of -Inf and no gradient.
type Attention struct {
	Batch, Queries, Keys, Heads, KVHeads, Size int
	DType                                      ir.DType
	Scale                                      float32
	Causal                                     bool // query i sees key j only if j <= i+Keys-Queries
	HasSpans, HasBias, HasDropout              bool
	Backward                                   bool
	Q, K, V, Out, DOut, DQ, DK, DV             Heads
	Bias                                       [4]int // strides over [batch, head, query, key]; any may be zero
	// Window, if not zero, lets a causal query see only that many keys, the last being its own.
	Window int
	// Examples, if not zero, is the number of examples that lie end to end in the positions and see only their own keys.
	// Any may be empty. Then Batch is 1, Queries is Keys, and there are no spans.
	Examples int
	Varies   Extent // Positions or Batch, if any
	// ValueSize, if not zero, is the size of the heads of V, Out and their gradients, which is otherwise Size.
	ValueSize int
	// Cap, if not zero, turns each scaled score x into Cap tanh(x/Cap), before the bias.
	Cap float32
	// HasSinks adds a score to each softmax, which has no value and is counted in Stats.
	HasSinks bool
	// BiasGrad has a gradient write AttnDBias too. It has no Cap.
	BiasGrad bool
}

// SizeOf is the size of the heads of an argument.
func (a *Attention) SizeOf(arg int) int {
	if arg == AttnV || arg == AttnOut || arg == AttnDOut || arg == AttnDV {
		return cmp.Or(a.ValueSize, a.Size)
	}
	return a.Size
}

// StatsAt is the index of a query's element of AttnStats. Packed examples keep a position's heads together, as cuDNN does.
func (a *Attention) StatsAt(batch, head, query int) int {
	if a.Examples > 0 {
		return query*a.Heads + head
	}
	return (batch*a.Heads+head)*a.Queries + query
}

// The positions of an Attention step's arguments. Forward writes Out and Stats and has no arguments past AttnRate
// but any sinks. Backward reads them, and overwrites DQ, DK and DV.
const (
	AttnQ = iota
	AttnK
	AttnV
	AttnOut
	// AttnStats is float32, indexed by StatsAt: the log of the sum of exponentials of the scores. Beside large scores it
	// has lost that sum to rounding, so a gradient must not rely on it alone.
	AttnStats
	// AttnSpans is dense int32 [batch, query, 2]: the query sees only keys in [first, end), clamped to [0, Keys].
	// With Examples it is their offsets instead: Examples+1 positions that rise from 0 to Queries.
	AttnSpans
	AttnBias // float32, added to the scaled scores; may hold -Inf
	// AttnSeeds is dense int32 [batch, query, head, 2]. Key j's probability is dropped if
	// ir.UniformAt(j-first, seed0, seed1) < rate, and otherwise divided by 1-rate; first is the first key that the query sees.
	AttnSeeds
	AttnRate // one float32 in [0, 1)
	AttnDOut
	AttnDQ
	AttnDK
	AttnDV
	AttnSinks // dense float32 [head]
	AttnDBias // dense [batch, head, query, key] of DType
)

// Scatter updates a dense [Outer, Size, Inner] array in place: for each (o, i, n) with i < Count, in order of i,
// it adds or stores source[o,i,n] at [o, index[o,i,n], n]. Its arguments are the array, the index and the source.
// Indices are int32, in range, and may repeat. An index with an inner stride of zero moves whole rows.
type Scatter struct {
	Outer, Size, Count, Inner int
	DType                     ir.DType // float32, int32 or int64 when adding; any when storing
	Add                       bool
	Greatest                  bool // a float32 is stored only over a lesser one. NaN is the greatest, and -0 is below 0
	Index, Source             [3]int
	Varies                    Extent // Positions or Batch, if any
}

// Scan writes the running sums along the middle of a dense [Outer, Size, Inner] array of float32, int32 or int64.
// Its arguments are the source and the result. Its size never varies: it runs to the bound, over whatever dead rows hold.
type Scan struct {
	Outer, Size, Inner int
	DType              ir.DType
}

// Collective starts once every earlier compute step is done, and every earlier collective of its lane.
// It moves several dense tensors at once; its arguments are each part's destination and then its source.
// A destination may be its source if the op's pattern is InPlace.
type Collective struct {
	Op     ir.Op
	Reduce Reduction
	Root   int // where only one rank sends, that rank within the group
	Group  int // an index into the run's groups; it is not compared between ranks
	Parts  []Part
	// Rows serves a Counted pattern, whose one part is a row, and whose third argument is the counts. It has how many rows
	// the source and the destination hold, which is not compared between ranks.
	Rows [2]int
	Way  Way
	Lane Lane
	// After has the collectives of other lanes that must be done too, with all that those must follow.
	After Progress
}

// Args is the number of a step's arguments.
func (c *Collective) Args() int {
	if c.Op.Pattern().Counted {
		return 3
	}
	return 2 * len(c.Parts)
}

// Check refuses an op that is no collective, which must never run as some other.
func (c *Collective) Check() error {
	if !c.Op.IsCollective() || c.Lane >= Lanes {
		return fmt.Errorf("op %d in lane %d is not a collective", c.Op, c.Lane)
	}
	return nil
}

// ShareBytes is the size of one share of each part.
func (c *Collective) ShareBytes() (bytes int64) {
	for _, part := range c.Parts {
		bytes += int64(part.Count) * int64(part.DType.Size())
	}
	return bytes
}

// Reduction is how a collective combines the ranks' values.
type Reduction = ir.Reduction

// Part is one tensor of a collective.
type Part struct {
	DType ir.DType
	Count int    // elements in a share, which is what one rank gets from another
	Label string // such as the parameter's name, if there is any; ranks must agree on it
}

// Wait holds later compute steps until the collective at step Start, and so every earlier one of its lane, is done.
// A plan waits for all its collectives before it ends.
type Wait struct{ Start int }

// Host marks a call of Go code. The engine makes the call; a device is never asked to run this step.
type Host struct{ Call int }

// Name implements Kernel.
func (*Loop) Name() string { return "loop" }

// Name implements Kernel.
func (*MatMul) Name() string { return "matmul" }

// Name implements Kernel.
func (a *Attention) Name() string {
	if a.Backward {
		return "attention_grad"
	}
	return "attention"
}

// Name implements Kernel.
func (*Scatter) Name() string { return "scatter" }

// Name implements Kernel.
func (*Scan) Name() string { return "scan" }

// Name implements Kernel.
func (c *Collective) Name() string { return [...]string{c.Op.String(), "to_host", "from_host"}[c.Way] }

// Name implements Kernel.
func (*Wait) Name() string { return "wait" }

// Name implements Kernel.
func (*Host) Name() string { return "host" }
