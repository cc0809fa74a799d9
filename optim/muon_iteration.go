package optim

import (
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Each iteration maps X to a X + (b G + c G G) X, where G is X times its transpose.
const (
	muonIterations      = 5
	muonA, muonB, muonC = 3.4445, -4.7750, 2.0315
	muonLeastNorm       = 1e-7
)

// iteration makes matrices nearly orthogonal. It rounds where PyTorch does, since a gradient of low rank leaves directions in which
// the result is that rounding, magnified. A gradient from bfloat16 products has more noise of its own there. So the iteration is then
// brief: it takes fewer products, in float16, and its error is still smaller than PyTorch's. A device that would widen float16
// keeps to bfloat16, which it may multiply several times as fast.
type iteration struct {
	*engine.Context
	isBrief bool
}

func multipliesFloat16(c *engine.Context) bool {
	square := &ir.Type{DType: ir.Float16, Shape: ir.Dims(2, 2)}
	return c.Session().Device().Target().HasKernel(ir.MatMul, &ir.Attrs{}, []*ir.Type{square, square})
}

// byMatrix takes bfloat16 [count, rows, columns], whose rows are divided, and returns 16-bit floats. Neighbours of one size go together.
func (it iteration) byMatrix(x ir.Val, rows []int, gain func(rows int) float64) ir.Val {
	var parts []ir.Val
	for start := 0; len(rows) > 0; {
		equal := 1
		for equal < len(rows) && rows[equal] == rows[0] {
			equal++
		}
		part := it.Slice(x, 1, start, start+equal*rows[0])
		of := part.Type().Shape
		part = it.orthogonal(it.Reshape(part, ir.Dims(of.Dim(0)*equal, rows[0], of.Dim(2))))
		if by := gain(rows[0]); by != 1 {
			part = it.Cast(it.Scale(it.Float(part), by), part.Type().DType)
		}
		parts, start, rows = append(parts, it.Reshape(part, of)), start+of.Dim(1), rows[equal:]
	}
	if len(parts) == 1 {
		return parts[0]
	}
	return it.With(ir.Concat, ir.Attrs{Axis: 1}, parts...)
}

func (it iteration) narrow(x ir.Val) ir.Val { return it.Cast(x, ir.BFloat16) }

func (it iteration) orthogonal(x ir.Val) ir.Val {
	wide := it.Float(x)
	norm := it.Float(it.narrow(it.Do(ir.Sqrt, it.Reduce(ir.Sum, it.ReduceLast(ir.Sum, it.Mul(wide, wide)), 1, 2))))
	x = it.narrow(it.Div(wide, it.Spread(it.Do(ir.Max, norm, it.Like(norm, muonLeastNorm)), wide)))
	if !it.isBrief {
		for range muonIterations {
			square := it.polynomial(it.gram(x), ir.Float32)
			x = it.narrow(it.Add(it.Scale(it.Float(x), muonA), it.times(it.narrow(square), x, ir.Float32)))
		}
		return x
	}
	// On a long matrix, two iterations share their products with X. An error in G grows twelvefold in each, so three could diverge.
	isLong := max(x.Type().Dim(1), x.Type().Dim(2)) >= 2*min(x.Type().Dim(1), x.Type().Dim(2))
	x = it.Cast(it.Float(x), ir.Float16)
	for left := muonIterations; left > 0; left-- {
		gram := it.gram(x)
		p := it.factor(gram)
		if isLong && left > 1 { // P X has the Gram matrix P G P
			gram = it.MatMul(it.MatMul(p, gram, true, ir.Float16), p, true, ir.Float16)
			p, left = it.MatMul(it.factor(gram), p, true, ir.Float16), left-1
		}
		x = it.times(p, x, ir.Float16)
	}
	return x
}

// A tall matrix is worked on from the right, so that G is the smaller square and X is never turned.
func isTall(x ir.Val) bool { return x.Type().Dim(1) > x.Type().Dim(2) }

func (it iteration) gram(x ir.Val) ir.Val {
	if isTall(x) {
		return it.MatMul(it.Transpose(x), x, false, x.Type().DType)
	}
	return it.MatMul(x, x, true, x.Type().DType)
}

func (it iteration) times(square, x ir.Val, dtype ir.DType) ir.Val {
	if isTall(x) {
		return it.MatMul(x, square, true, dtype)
	}
	return it.MatMul(square, x, false, dtype)
}

// polynomial is b G + c G G in float32, with the product stored in a dtype.
func (it iteration) polynomial(gram ir.Val, dtype ir.DType) ir.Val {
	return it.Add(it.Scale(it.Float(gram), muonB), it.Scale(it.Float(it.MatMul(gram, gram, true, dtype)), muonC))
}

// factor is the symmetric P by which an iteration multiplies X, in float16.
func (it iteration) factor(gram ir.Val) ir.Val {
	p, shape := it.polynomial(gram, ir.Float16), gram.Type().Shape
	isDiagonal := it.Do(ir.Equal, it.Indices(shape, 1), it.Indices(shape, 2))
	return it.Cast(it.Do(ir.Select, isDiagonal, it.Shift(p, muonA), p), ir.Float16)
}
