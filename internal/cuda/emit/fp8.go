package emit

import (
	_ "embed"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
)

// FirstFP8 is the oldest kind of card that converts and multiplies FP8.
const FirstFP8 Arch = 89

//go:embed kernels/transpose.cu
var transposeSource string

// Transposed describes a matrix of FP8 that is copied for a product; see kernels/transpose.cu. Pitch is a multiple of 128.
type Transposed struct {
	DType             ir.DType
	Rows, Cols, Pitch int
	Scaled, RowsVary  bool
}

// Transpose returns a launch that takes the matrix, the copy, the terms' scales and the greatest of those.
func Transpose(m Transposed) Launch {
	const side = 128
	var t text
	t.transposer(m)
	t.line("KERNEL(256, 4) %s(const Code* a, Code* b, const float* terms, const float* most, i64 rows) { transpose(a, b, terms, most, rows); }", entry)
	launch := Launch{Function: newFunction("transpose", t.String(), 0, 1), Threads: 256, TakesTurn: true}
	return followCount(launch, m.Rows, m.RowsVary, func(rows int) int { return ceilDiv(rows, side) * ceilDiv(m.Cols, side) })
}

func (t *text) transposer(m Transposed) {
	t.line("typedef %s Code;", storedType(m.DType))
	t.line("constexpr i64 COLS = %d, PITCH = %d;", m.Cols, m.Pitch)
	t.line("constexpr bool SCALED = %t;", m.Scaled)
	t.WriteString(transposeSource)
}

// roundOnce has each store of some dtypes take a value from before its rounding, which for FP8 takes two conversions.
func roundOnce(k *loop.Kernel, chosen func(ir.DType) bool) {
	for i, s := range k.Stores {
		if in := k.Instrs[s.Value]; in.Kind == loop.Round && chosen(in.Precision) && in.Precision == k.Args[s.Arg].DType {
			k.Stores[i].Value = in.In[0]
		}
	}
}

// onlyScalesFP8 reports whether a row's maximum is of the sizes of values that are scaled into FP8, and is not itself stored. No
// comparison then expects to find it again among them.
func (n *nest) onlyScalesFP8(maximum int) bool {
	sizes := n.Instrs[n.Instrs[maximum].In[0]]
	for sizes.Kind == loop.Compute && sizes.Op == ir.Max {
		sizes = n.Instrs[sizes.In[0]]
	}
	isScaled := func(s loop.Store) bool {
		in := n.Instrs[s.Value]
		return ir.IsFP8(n.Args[s.Arg].DType) && in.Op == ir.Mul && in.In[0] == sizes.In[0]
	}
	return sizes.Op == ir.Abs && slices.ContainsFunc(n.Stores, isScaled) &&
		!slices.ContainsFunc(n.Stores, func(s loop.Store) bool { return s.Value == maximum })
}
