package fuzz

import (
	"math"

	"github.com/sherd-ml/sherd"
)

// These moves serve both kinds of program: sorts, grouped products, convolutions and poolings.

func sorted(p *program, x item) item {
	if !x.exact || x.DType() == sherd.Bool {
		return item{}
	}
	axis := p.axis(x)
	if p.chance(2) {
		values, _ := x.TopK(axis, 1+p.shape.IntN(min(x.Dim(axis), 8)))
		return item{values, true}
	}
	values, indices := x.Sort(axis, p.chance(2))
	if p.chance(3) {
		return item{indices.DivScalar(math.Exp2(math.Ceil(math.Log2(float64(x.Dim(axis)))))), true}
	}
	return item{values, true}
}

// product applies an op whose results are sums of so many products of x with a new operand.
func (p *program) product(x tensor, dims []int, terms int, op func(x, y tensor) tensor) item {
	y := p.like(dims).Tensor
	if !p.wild {
		return item{op(x.MulScalar(1/math.Sqrt(float64(terms))), y), false}
	}
	// A kernel may multiply padding by zeros, so only finite numbers have one right answer.
	finite := func(t tensor) tensor {
		if !t.DType().IsFloat() {
			t = t.Cast(sherd.Float32)
		}
		return onGrid(sherd.Where(t.IsFinite(), t, sherd.Zeros(p.s, t.DType())))
	}
	result := op(finite(x), finite(y))
	if result.NeedsGrad() {
		result.OnGrad(finite)
	}
	return item{unsigned(result), true}
}

const largestProduct = 4000

func groupedMatMul(p *program, x item) item {
	inner, outer, sizes := x.Dim(-1), p.dim(), make([]int32, 1+p.shape.IntN(4))
	if x.Len() > largestProduct || inner > 200 {
		return item{}
	}
	rest := int32(x.Len() / inner)
	for i := range sizes { // some groups are empty, and some rows in none
		sizes[i] = p.data.Int32N(rest + 1)
		rest -= sizes[i]
	}
	return p.product(x.Reshape(-1, inner), []int{len(sizes), inner, outer}, inner, func(rows, matrices tensor) tensor {
		return rows.GroupedMatMul(matrices, sherd.From(p.s, sizes))
	})
}

// image is x as a batch of images, or nil.
func image(x item) tensor {
	switch {
	case x.Len() > largestProduct || x.Rank() > 4:
		return nil
	case x.Rank() == 2:
		return x.Unsqueeze(1)
	}
	return x.Tensor
}

func convolution(p *program, x item) item {
	in := image(x)
	if in == nil {
		return item{}
	}
	channels, outputs := in.Dim(1), oneOf(p.shape, 1, 2, 5, 8)
	opts := sherd.ConvOptions{Stride: []int{1 + p.shape.IntN(2)}, Dilation: []int{1 + p.shape.IntN(2)}, Groups: 1}
	if p.chance(3) {
		opts.Groups = channels
	}
	var taps []int
	for range in.Rank() - 2 {
		taps = append(taps, 1+p.shape.IntN(3))
		opts.Padding = append(opts.Padding, (opts.Dilation[0]*(taps[len(taps)-1]-1)+1)/2)
	}
	op, dims := tensor.Conv, []int{outputs * opts.Groups, channels / opts.Groups}
	if p.chance(3) {
		op, dims, opts.Padding = tensor.ConvTranspose, []int{channels, outputs}, nil
	}
	return p.product(in, append(dims, taps...), channels/opts.Groups*count(taps), func(x, weight tensor) tensor { return op(x, weight, nil, opts) })
}

func pooling(p *program, x item) item {
	in := image(x)
	if in == nil || !in.DType().IsFloat() {
		return item{}
	}
	opts := sherd.PoolOptions{Size: []int{2 + p.shape.IntN(2)}, Stride: []int{1 + p.shape.IntN(2)}, Padding: []int{1}, Ceil: p.chance(2)}
	switch {
	case p.wild:
		return item{unsigned(gradOnGrid(in.MaxPool(opts))), true}
	case x.exact && p.chance(2):
		return item{in.MaxPool(opts), true}
	}
	return item{in.AvgPool(opts), false}
}
