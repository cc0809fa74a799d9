package fuzz

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// A wild program computes on every dtype, and on NaN, infinities, signed zeros, subnormal and huge numbers. No tolerance
// suits such values, so it is built to have one right answer on any device: its ops are those that IEEE 754 rounds
// exactly, and whatever is summed, forward or backward, is first moved onto a grid where sums are exact in any order.
// The result of any other op is compared roughly, and not used again.

var wildMoves = []move{
	{"unary", 0, wildUnary}, {"unary", 0, wildUnary}, {"scalar", 0, wildScalar}, {"scalar", 0, wildScalar},
	{"binary", 0, wildBinary}, {"binary", 0, wildBinary}, {"binary", 0, wildBinary}, {"binary", 0, wildBinary},
	{"cast", 0, func(p *program, x item) item { return item{x.Cast(p.dtype()), true} }},
	{"reshape", 0, reshape}, {"permute", 2, permute}, {"flip", 1, flip}, {"pad", 1, pad}, {"concat", 1, concat},
	{"slice", 1, summingBackward(slice)}, {"broadcast", 0, summingBackward(broadcast)}, {"gather", 1, summingBackward(gather)},
	{"halves", 1, wildHalves}, {"scatter", 1, wildScatter}, {"reduce", 1, wildReduce}, {"reduce", 1, wildReduce},
	{"matmul", 1, wildMatMul}, {"rough", 0, rough}, {"rough rows", 1, roughRows},
	{"sort", 1, sorted}, {"grouped matmul", 1, groupedMatMul}, {"convolution", 2, convolution}, {"pooling", 2, pooling},
	{"break", 0, func(p *program, x item) item {
		if p.chance(4) {
			x.Bools()
		}
		return item{}
	}},
}

var (
	inf           = math.Inf(1)
	specialFloats = []float64{
		3e-8, 1e-6, 2049, 65504, 65520, // for float16
		0, 1, 2, 0.5, 2.5, 0.1, 257, 1e-45, 1e-40, 1.2e-38, 1e-20, 88, 1<<24 - 1, 1 << 31, 1 << 63, 3e19, math.MaxFloat32, inf, math.NaN(),
	}
	specialInts = []int64{0, 1, 2, 100, 257, 46341, 1<<24 + 1, math.MaxInt32, 1 << 31, 1 << 32, 1<<53 + 1, math.MaxInt64}
)

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// drawWild makes special values common, or else so rare that a long row may have one or none.
func drawWild[T float64 | int64](random *rand.Rand, n int, special []T) []T {
	values, oneIn := make([]T, n), oneOf(random, 1, 3, n+1)
	for i := range values {
		values[i] = T(random.NormFloat64() * 4)
		if random.IntN(oneIn) == 0 {
			values[i] = oneOf(random, special...) * oneOf[T](random, 1, -1)
		}
	}
	return values
}

func (p *program) dtype() sherd.DType {
	dtype := oneOf(p.shape, sherd.Float32, sherd.Float32, sherd.BFloat16, sherd.BFloat16, sherd.Int32, sherd.Int64, sherd.Bool)
	if dtype == sherd.BFloat16 && p.half && (!p.narrow || p.chance(2)) {
		return sherd.Float16
	}
	if dtype == sherd.BFloat16 && !p.narrow {
		return sherd.Float32
	}
	return dtype
}

func (p *program) wildInput(dtype sherd.DType, dims []int) *sherd.Tensor {
	switch kind := p.shape.IntN(10); {
	case kind == 0: // constants invite rewrites
		return sherd.Zeros(p.s, dtype, dims...)
	case kind == 1:
		return sherd.Ones(p.s, dtype, dims...)
	case kind == 2:
		return sherd.Arange(p.s, count(dims)).Reshape(dims...).Cast(dtype)
	case dtype.IsFloat():
		return fromData(p, drawWild(p.data, count(dims), specialFloats), dims).Cast(dtype)
	}
	return fromData(p, drawWild(p.data, count(dims), specialInts), dims).Cast(dtype)
}

// onGrid moves finite floats to the nearest quarter within 8, and lets the gradient through.
func onGrid(x *sherd.Tensor) *sherd.Tensor {
	if !x.DType().IsFloat() {
		return x
	}
	return sherd.Function{
		Forward: func(in []*sherd.Tensor) (out, saved []*sherd.Tensor) {
			return []*sherd.Tensor{sherd.Where(in[0].IsFinite(), in[0].Clamp(-8, 8).MulScalar(4).Round().MulScalar(0.25), in[0])}, nil
		},
		Backward: func(_, grads []*sherd.Tensor) []*sherd.Tensor { return grads },
	}.Apply(x)[0]
}

// gradOnGrid prepares the result of an op whose gradient is a sum.
func gradOnGrid(y *sherd.Tensor) *sherd.Tensor {
	if y.NeedsGrad() {
		y.OnGrad(onGrid)
	}
	return y
}

func summingBackward(apply func(*program, item) item) func(*program, item) item {
	return func(p *program, x item) item { return item{gradOnGrid(apply(p, x).Tensor), true} }
}

// number converts bools, which many ops refuse.
func number(x *sherd.Tensor) *sherd.Tensor {
	if x.DType() == sherd.Bool {
		return x.Cast(sherd.Int32)
	}
	return x
}

// small keeps integers from the overflows that are errors.
func small(x *sherd.Tensor) *sherd.Tensor {
	if x.DType().IsInt() {
		return x.Clamp(-1000, 1000)
	}
	return x
}

// factor prepares an operand of a product or a quotient of floats. A GPU may round those of float32 differently in a
// kernel that also reads bfloat16.
func (p *program) factor(x *sherd.Tensor) *sherd.Tensor {
	switch {
	case p.narrow:
		return x.Cast(sherd.BFloat16)
	case p.chance(2):
		return x.Cast(sherd.Float32)
	}
	return x
}

// unsigned makes -0 into +0, for ops that may give either.
func unsigned(x *sherd.Tensor) *sherd.Tensor {
	if x.DType().IsFloat() {
		return x.AddScalar(0)
	}
	return x
}

type tensor = *sherd.Tensor

func wildUnary(p *program, x item) item {
	if !p.narrow && p.chance(8) {
		return item{x.Sqrt(), true}
	}
	f := oneOf(p.shape, tensor.Neg, tensor.Neg, tensor.Abs, tensor.Sign, tensor.Floor, tensor.Ceil, tensor.Round, tensor.ReLU,
		tensor.IsNaN, tensor.IsFinite, tensor.Detach)
	return item{f(number(x.Tensor)), true}
}

func wildScalar(p *program, x item) item {
	// Whether a number is whole decides dtypes, and so the program's shape.
	numbers := drawWild(p.shape, 2, specialFloats)
	if p.chance(2) {
		numbers[0] = math.Round(numbers[0])
	}
	operand := small(x.Tensor)
	if !x.DType().IsFloat() && math.Abs(numbers[0]) > 1e6 && math.Abs(numbers[0]) < 1e19 {
		operand, numbers[0] = operand.Cast(sherd.Int64), math.Mod(numbers[0], 1<<40)
	}
	switch p.shape.IntN(5) {
	case 0:
		return item{x.Clamp(numbers[0], numbers[1]), true}
	case 1:
		return item{p.factor(operand).MulScalar(numbers[0]), true}
	case 2:
		if !p.narrow {
			return item{oneOf(p.shape, tensor.DivScalar, tensor.LeakyReLU)(x.Tensor, numbers[0]), true}
		}
	}
	return item{operand.AddScalar(numbers[0]), true}
}

// partner is an operand that broadcasts to x. One that has a gradient is stretched already.
func (p *program) partner(x item) *sherd.Tensor {
	switch y := p.like(p.narrower(x.Shape())).Tensor; {
	case p.chance(5):
		return sherd.Scalar(p.s, drawWild(p.shape, 1, specialInts)[0])
	case y.NeedsGrad() && y.Len() < x.Len():
		return gradOnGrid(y.Broadcast(x.Shape()...))
	case y.Rank() == 0:
		return small(y)
	default:
		return y
	}
}

func wildBinary(p *program, x item) item {
	a, b := x.Tensor, p.partner(x)
	if p.chance(2) {
		a, b = b, a
	}
	whole := !a.DType().IsFloat() && !b.DType().IsFloat()
	switch kind := p.shape.IntN(8); {
	case kind == 0:
		return item{oneOf(p.shape, tensor.Equal, tensor.NotEqual, tensor.Less, tensor.GreaterEqual)(a, b), true}
	case kind == 1:
		return item{sherd.Where(p.like(x.Shape()).Cast(sherd.Bool), a, b), true}
	case kind == 2:
		return item{oneOf(p.shape, tensor.Maximum, tensor.Minimum)(a, b), true}
	case kind < 5 && whole:
		return item{oneOf(p.shape, tensor.Mul, tensor.And, tensor.Or, tensor.Xor, tensor.Quo, tensor.Mod, tensor.Pow)(number(a), number(b)), true}
	case kind < 5:
		return item{oneOf(p.shape, tensor.Mul, tensor.Div)(p.factor(a), p.factor(b)), true}
	case kind == 5:
		return item{number(a).Sub(number(b)), true}
	}
	return item{a.Add(b), true}
}

// wildHalves adds padded slices, as the gradients of slices do.
func wildHalves(p *program, x item) item {
	axis := p.axis(x)
	n := x.Dim(axis)
	if n == 1 {
		return item{}
	}
	end := 1 + p.shape.IntN(n-1)
	start := end + p.shape.IntN(n-end)
	return item{x.Slice(axis, 0, end).Pad(axis, 0, n-end).Add(x.Slice(axis, start, n).Pad(axis, start, 0)), true}
}

func wildScatter(p *program, x item) item {
	axis := p.axis(x)
	index, dims := p.indexAlong(x, axis), x.Shape()
	dims[axis] = index.Dim(axis)
	source := p.like(dims).Cast(x.DType())
	switch {
	case x.DType() == sherd.Bool || p.chance(2):
		return item{x.Scatter(axis, index, source), true}
	case p.chance(2):
		return item{x.Add(sherd.Zeros(p.s, x.DType(), x.Shape()...).ScatterAdd(axis, index, onGrid(source))), true}
	}
	return item{onGrid(x.Tensor).ScatterAdd(axis, index, onGrid(source)), true}
}

func wildReduce(p *program, x item) item {
	axes := p.shape.Perm(x.Rank())[:1+p.shape.IntN(x.Rank())]
	switch kind := p.shape.IntN(7); {
	case kind == 0:
		return item{oneOf(p.shape, tensor.ArgMax, tensor.ArgMin)(x.Tensor, axes[0]), true}
	case kind == 1:
		return item{oneOf(p.shape, tensor.Any, tensor.All)(x.Tensor, axes...), true}
	case kind == 2 && p.narrow: // the gradient divides
		return item{unsigned(x.Detach().Max(axes...)), true}
	case kind == 2:
		return item{unsigned(oneOf(p.shape, tensor.Max, tensor.Min)(x.Tensor, axes...)), true}
	case kind == 3:
		return item{gradOnGrid(onGrid(x.Tensor).CumSum(axes[0])), true}
	case kind == 4 && !p.narrow:
		return item{onGrid(x.Cast(sherd.Float32)).Mean(axes...), true}
	}
	return item{onGrid(x.Tensor).Sum(axes...), true}
}

func wildMatMul(p *program, x item) item {
	const longestExact = 1 << 14
	outer := p.dim()
	if x.Len() > longestExact || x.Len()/x.Dim(-1)*outer > largest || x.Dim(-1)*outer > largest {
		return item{}
	}
	operand := func(y item) *sherd.Tensor {
		if !y.DType().IsFloat() {
			return onGrid(y.Cast(sherd.Float32))
		}
		return onGrid(y.Tensor)
	}
	y := gradOnGrid(nn.Project(operand(x), operand(p.like([]int{outer, x.Dim(-1)}))))
	if p.chance(2) {
		y = y.Add(p.like(y.Shape()).Tensor)
	}
	return item{unsigned(y), true}
}

// showRoughly makes a result of a value whose last bits depend on the device, or on the order of a sum.
func (p *program) showRoughly(y *sherd.Tensor) item {
	p.rough = append(p.rough, y.Detach())
	return item{}
}

func rough(p *program, x item) item {
	if p.chance(5) {
		return p.showRoughly(x.Cast(sherd.Float32).Pow(p.partner(x)))
	}
	f := oneOf(p.shape, tensor.Exp, tensor.Expm1, tensor.Log, tensor.Log1p, tensor.Sqrt, tensor.Rsqrt, tensor.Sin, tensor.Cos,
		tensor.Tanh, tensor.Erf, tensor.Sigmoid, tensor.GELU, tensor.GELUTanh, tensor.SiLU, tensor.Softplus)
	return p.showRoughly(f(x.Tensor))
}

func roughRows(p *program, x item) item {
	y, axis := x.Tensor, p.axis(x)
	if !y.DType().IsFloat() {
		y = y.Cast(sherd.Float32)
	}
	switch p.shape.IntN(6) {
	case 0:
		return p.showRoughly(oneOf(p.shape, tensor.Softmax, tensor.LogSoftmax)(y, axis))
	case 1:
		return p.showRoughly(y.LogSumExp(axis))
	case 2:
		return p.showRoughly(nn.CrossEntropies(y, p.indices(y.Dim(-1), slices.Clip(y.Shape()[:y.Rank()-1]))))
	case 3:
		return p.showRoughly(onGrid(y).Var(axis))
	case 4:
		return p.showRoughly((&nn.RMSNorm{Weight: p.layerParam(y.Dim(-1)), Epsilon: 0.3}).Forward(onGrid(y)))
	}
	return p.showRoughly(nn.NewLayerNorm(p.s, y.Dim(-1)).Forward(onGrid(y)))
}

// wildLoss shows many values, and gives some of them wild gradients. The loss itself is of no interest.
func (p *program) wildLoss() *sherd.Tensor {
	loss := p.pool[1].Sum()
	for i, x := range p.pool {
		if i < len(p.pool)-1 && p.chance(2) { // values that are not shown can be fused away
			continue
		}
		p.extras = append(p.extras, x.Detach())
		if x.NeedsGrad() && !p.chance(3) {
			loss = loss.Add(x.Mul(p.wildInput(x.DType(), x.Shape())).Sum())
		}
	}
	p.extras = append(p.extras, p.rough...)
	return loss
}
