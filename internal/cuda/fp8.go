package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// cuBLASLt multiplies FP8 only where both operands lie along the depth. That and the result's columns must be multiples of this.
const fp8Unit = 16

// CheckFP8 refuses a card that has none.
func (d *gpu) CheckFP8() error { return checkFP8(d.card.Name, d.arch()) }

func checkFP8(card string, arch emit.Arch) error {
	if arch < emit.FirstFP8 {
		return fmt.Errorf("%s is sm_%d, and FP8 needs sm_%d (Ada, Hopper) or later", card, arch, emit.FirstFP8)
	}
	return nil
}

// usesFP8 reports whether a kernel needs a card that has it.
func usesFP8(kernel plan.Kernel) bool {
	switch k := kernel.(type) {
	case *plan.Loop:
		return slices.ContainsFunc(k.DTypes(), ir.IsFP8)
	case *plan.MatMul:
		return ir.IsFP8(k.In)
	case *plan.Grouped:
		return ir.IsFP8(k.In)
	}
	return false
}

// multipliesFP8 reports whether an ir.ScaledMatMul has a kernel. Any number of rows will do, since a transposed copy pads them.
// The others, which a mesh may leave of a weight, take the same codes in bfloat16.
func multipliesFP8(a *ir.Attrs, in []*ir.Type) bool {
	return ir.IsFP8(in[0].DType) && (in[0].Dim(1)|in[1].Dim(1))%fp8Unit == 0 && (in[1].Dim(0)%fp8Unit == 0 || a.Has(ir.TransposeLeft))
}

// transposedCopies describes those that A and B need. One that needs none has no dtype.
func transposedCopies(k *plan.MatMul) (copies [2]emit.Transposed) {
	const line = 128 // rows that start at one load faster
	copyOf := func(dtype ir.DType, cols int, scaled bool) emit.Transposed {
		return emit.Transposed{DType: dtype, Rows: k.K, Cols: cols, Pitch: roundUp(k.K, line), Scaled: scaled, RowsVary: k.Varies == plan.Depth}
	}
	if k.A.Col != 1 || k.K == 1 { // a single row is also a column
		copies[0] = copyOf(k.In, k.M, true)
	}
	if k.B.Col == 1 {
		copies[1] = copyOf(ir.Float8E4M3, k.N, copies[0].DType == ir.Invalid)
	}
	return copies
}

func fp8Workspace(k *plan.MatMul) (bytes int64) {
	for _, m := range transposedCopies(k) {
		bytes += int64(roundUp(m.Cols*m.Pitch, plan.Alignment))
	}
	return bytes
}

// fp8MatMul takes all the addresses of the step.
func (l *lowering) fp8MatMul(k *plan.MatMul, args []address, workspace address) (actions []action) {
	at, pitches := [3]address(args), [2]int{k.K, k.K}
	for i, m := range slices.Backward(new(transposedCopies(k))[:]) { // the gradient is the larger, and so ends in the cache
		if m.DType != ir.Invalid {
			actions = append(actions, launchesOf(l.share(emit.Transpose(m)), at[i], workspace, args[3], args[4])...)
			at[i], pitches[i], workspace = workspace, m.Pitch, workspace.plus(roundUp(m.Cols*m.Pitch, plan.Alignment))
		}
	}
	stored := func(dtype ir.DType, transposed bool, rows, pitch int) operand {
		return operand{Operand: nv.Operand{DType: dtype, Transposed: transposed, Pitch: pitch}, count: 1, rows: rows, cols: pitch}
	}
	sumsTokens := transposedCopies(k)[0].Scaled
	fast := k.K <= emit.DeepestFastSum && !sumsTokens
	product := piece{
		productShape{Product: nv.Product{Batch: 1, M: k.M, N: k.N, K: roundUp(k.K, fp8Unit), Accumulate: k.Accumulate, FastSums: fast}, varies: k.Varies},
		[3]operand{stored(k.In, false, k.M, pitches[0]), stored(ir.Float8E4M3, true, k.N, pitches[1]), stored(k.Out, false, k.M, k.C.Row)}, at,
	}.action()
	product.addresses = append(product.addresses, null)
	if sumsTokens {
		product.addresses[3] = args[4]
	}
	return append(actions, product)
}
