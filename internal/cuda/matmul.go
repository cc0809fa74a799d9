package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// operand is A, B or C of a product, as it is stored.
type operand struct {
	nv.Operand
	count, rows, cols int // count is 1 if the batch shares the matrix
	varying           int // which of those three varies, or -1
}

func operandsOf(k *plan.MatMul) [3]operand {
	stored := func(m plan.Matrix, dtype ir.DType, rows, cols int, rowsAre, colsAre plan.Extent) operand {
		o := operand{nv.Operand{DType: dtype, Pitch: m.Row, Next: m.Batch}, k.Batch, rows, cols, -1}
		if m.Col != 1 || m.Row < cols && rows > 1 {
			o.Transposed, o.Pitch, o.rows, o.cols = true, m.Col, cols, rows
			rowsAre, colsAre = colsAre, rowsAre
		}
		if o.rows == 1 {
			o.Pitch = roundUp(o.cols, 8)
		}
		if k.Batch == 1 || m.Batch == 0 {
			o.count, o.Next = 1, 0
		}
		if k.Varies != plan.Fixed && (k.Varies != plan.Batch || o.count > 1) {
			o.varying = slices.Index([]plan.Extent{plan.Batch, rowsAre, colsAre}, k.Varies)
		}
		return o
	}
	return [3]operand{
		stored(k.A, k.In, k.M, k.K, plan.Rows, plan.Depth),
		stored(k.B, k.In, k.K, k.N, plan.Depth, plan.Fixed),
		stored(k.C, k.Out, k.M, k.N, plan.Rows, plan.Fixed),
	}
}

// bytes is the distance from the first element to past the last.
func (o operand) bytes() int {
	return ((o.count-1)*o.Next + (o.rows-1)*o.Pitch + o.cols) * o.DType.Size()
}

// isLarge reports whether a product gains enough from the fastest kernels to pay for more launches.
func isLarge(k *plan.MatMul) bool {
	return ir.IsNarrow(k.In) && min(k.M, k.N, k.K) >= 64 && k.Batch*k.M*k.N*k.K >= 1<<30
}

// repacked returns the layout of a padded copy, if the operand needs one: cuBLASLt's fast kernels take only rows that
// start at multiples of 16 bytes.
func (o operand) repacked(k *plan.MatMul) (padded operand, needed bool) {
	needed = isLarge(k) && (o.Pitch|o.Next)*o.DType.Size()%16 != 0
	o.Pitch = roundUp(o.cols, 64)
	if o.count > 1 {
		o.Next = o.rows * o.Pitch
	}
	return o, needed
}

func repackWorkspace(k *plan.MatMul) (bytes int64) {
	for _, o := range operandsOf(k) {
		if padded, needed := o.repacked(k); needed {
			bytes += int64(roundUp(padded.bytes(), plan.Alignment))
		}
	}
	return bytes
}

func (l *lowering) matMul(k *plan.MatMul, at [3]address, workspace address) []action {
	operands := operandsOf(k)
	var before, after []action
	for i, o := range operands {
		padded, needed := o.repacked(k)
		if !needed {
			continue
		}
		if i < 2 || k.Accumulate {
			before = append(before, l.copyMatrices(o, at[i], padded, workspace))
		}
		if i == 2 {
			after = append(after, l.copyMatrices(padded, workspace, o, at[i]))
		}
		operands[i], at[i], workspace = padded, workspace, workspace.plus(roundUp(padded.bytes(), plan.Alignment))
	}
	whole := piece{productShape{Product: nv.Product{Batch: k.Batch, M: k.M, N: k.N, K: k.K, Accumulate: k.Accumulate}, varies: k.Varies}, operands, at}
	if band := whole.band(); band > 0 {
		return slices.Concat(before, l.symmetric(whole, band), after)
	}
	for _, p := range whole.cut(isLarge(k)) {
		before = append(before, p.action())
	}
	return append(before, after...)
}

func (l *lowering) copyMatrices(from operand, source address, to operand, destination address) action {
	// Only a loop's first dimension may vary.
	arranged := func(dims ...int) ([]int, int) {
		first := max(from.varying, 0)
		dims[0], dims[first] = dims[first], dims[0]
		return dims[:2], dims[2]
	}
	arg := func(o operand, at address) loop.Arg {
		rows, col := arranged(o.Next, o.Pitch, 1)
		return loop.Arg{Strides: loop.Strides{Rows: rows, Col: col}, Aligned: at.alignment() == 16}
	}
	grid := loop.Kernel{RowsVary: from.varying >= 0}
	grid.Rows, grid.Cols = arranged(from.count, from.rows, from.cols)
	launch := emit.Copy(from.DType, grid, arg(from, source), arg(to, destination), l.arch)
	return launchesOf(l.share(launch), source, destination)[0]
}

// piece is a block of a product, for one call of cuBLASLt.
type piece struct {
	productShape
	operands [3]operand
	at       [3]address
}

// skip moves the start of an operand on by some of its rows or columns.
func (p *piece) skip(operand int, alongRows bool, n int) {
	o := p.operands[operand]
	if alongRows != o.Transposed {
		n *= o.Pitch
	}
	p.at[operand] = p.at[operand].plus(n * o.DType.Size())
}

const mostMatrices = 1 << 15 // a batch is a dimension of cuBLASLt's grids

// cut splits a long batch. If trim is set, it also cuts every stored row at a multiple of 8 elements: with any other
// length, cuBLASLt takes kernels that are up to seven times slower, however the rows are aligned. A size that
// varies is not trimmed: it counts the stored rows in every product that the compiler makes.
func (p piece) cut(trim bool) []piece {
	main, rest := p, p
	switch {
	case p.Batch > mostMatrices:
		main.Batch, rest.Batch = mostMatrices, p.Batch-mostMatrices
		if p.varies == plan.Batch {
			rest.skipped += mostMatrices
		}
		for i, o := range p.operands {
			rest.at[i] = p.at[i].plus(mostMatrices * o.Next * o.DType.Size())
		}
	case trim && p.K%8 != 0 && p.varies != plan.Depth && (!p.operands[0].Transposed || p.operands[1].Transposed):
		// The few terms go first, since their sum is small. A narrow result still rounds twice: when adding to one, some
		// of cuBLASLt's kernels round the product first.
		main.K, rest.K, main.Accumulate = p.K&^7, p.K%8, true
		rest.skip(0, false, main.K)
		rest.skip(1, true, main.K)
		return append(rest.cut(false), main.cut(true)...)
	case trim && p.N%8 != 0:
		main.N, rest.N = p.N&^7, p.N%8
		rest.skip(1, false, main.N)
		rest.skip(2, false, main.N)
	case trim && p.M%8 != 0 && p.varies != plan.Rows && p.operands[0].Transposed:
		main.M, rest.M = p.M&^7, p.M%8
		rest.skip(0, true, main.M)
		rest.skip(2, true, main.M)
	default:
		return []piece{p}
	}
	return append(main.cut(trim), rest.cut(trim && p.Batch > mostMatrices)...)
}

func (p piece) action() action {
	wanted := &product{productShape: p.productShape}
	for i, to := range []*nv.Operand{&wanted.A, &wanted.B, &wanted.C} {
		o := p.operands[i]
		*to = o.Operand
		to.Alignment = p.at[i].alignment()
		for _, stride := range []int{o.Pitch, o.Next} {
			to.Alignment = min(to.Alignment, null.plus(stride*o.DType.Size()).alignment())
		}
		wanted.bytes[i] = o.bytes()
	}
	return action{product: wanted, addresses: p.at[:]}
}
