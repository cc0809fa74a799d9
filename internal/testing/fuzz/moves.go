package fuzz

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// move is one way to grow a program from an item. It returns the zero item if it has nothing to add.
type move struct {
	name      string
	leastRank int
	apply     func(p *program, x item) item
}

var moves []move

// Some moves grow the program themselves, so the table cannot be a variable's initial value.
func init() {
	moves = []move{
		{"smooth", 0, smooth}, {"smooth", 0, smooth}, {"jump", 0, jump},
		{"binary", 0, binary}, {"binary", 0, binary}, {"binary", 0, binary}, {"binary", 0, binary},
		{"cast", 0, cast}, {"dropout", 0, func(p *program, x item) item { return item{x.Dropout(p.data.Float64() / 3), x.exact} }},
		{"reshape", 0, reshape}, {"reshape", 0, reshape}, {"permute", 2, permute}, {"broadcast", 0, broadcast},
		{"flip", 1, flip}, {"pad", 1, pad}, {"slice", 1, slice}, {"concat", 1, concat}, {"split", 1, split},
		{"reduce", 1, reduce}, {"reduce", 1, reduce}, {"centre", 1, centre}, {"along an axis", 1, alongAxis},
		{"gather", 1, gather}, {"scatter", 1, scatter}, {"matmul", 1, matMul}, {"matmul", 2, matMul},
		{"norm", 1, norm}, {"cross entropy", 1, crossEntropy}, {"attention", 2, attention},
		{"sort", 1, sorted}, {"grouped matmul", 1, groupedMatMul}, {"convolution", 2, convolution}, {"pooling", 2, pooling},
		{"hook", 0, hook}, {"break", 0, readValue}, {"state", 0, useState}, {"function", 0, function},
		{"recompute", 0, (*program).recompute},
		{"no grad", 0, within(func(p *program, f func()) { p.s.NoGrad(f) })},
		{"eagerly", 0, within(func(p *program, f func()) {
			if p.chance(3) {
				p.s.Eagerly(f)
			} else if p.narrow {
				p.s.Autocast(sherd.BFloat16, f)
			} else {
				f()
			}
		})},
	}
}

func (p *program) axis(x item) int { return p.shape.IntN(x.Rank()) }

// roomy widens float16, which large values would overflow.
func roomy(x tensor) tensor {
	if x.DType() == sherd.Float16 {
		return x.Cast(sherd.Float32)
	}
	return x
}

func smooth(p *program, x item) item {
	factor := 0.5 + p.data.Float64()/2
	choices := []func(tensor) tensor{
		tensor.Tanh, tensor.Sigmoid, tensor.GELU, tensor.GELUTanh, tensor.SiLU, tensor.Sin, tensor.Cos, tensor.Erf, tensor.Neg,
		tensor.Softplus, tensor.Detach,
		func(t tensor) tensor { return t.Tanh().Exp().MulScalar(0.5) },
		func(t tensor) tensor { return t.Square().AddScalar(1).Log() },
		func(t tensor) tensor { return t.Square().AddScalar(1).Rsqrt() },
		func(t tensor) tensor { return t.MulScalar(factor) },
		func(t tensor) tensor { return t.Sigmoid().AddScalar(0.5).PowScalar(factor) },
		func(t tensor) tensor {
			return roomy(t).MulScalar(1e15).Square().AddScalar(1e30).Sqrt().MulScalar(1e-15)
		},
		func(t tensor) tensor { return roomy(t).MulScalar(1e30).DivScalar(1e30) },
	}
	return item{choices[p.shape.IntN(len(choices))](x.Tensor), x.exact}
}

func jump(p *program, x item) item {
	if !x.exact {
		return item{}
	}
	switch y := p.like(x.Shape()); p.shape.IntN(6) {
	case 0:
		return item{x.ReLU(), true}
	case 1:
		return item{x.Abs().Clamp(0.2, 0.7), true}
	case 2:
		return item{x.MulScalar(3).Cast([]sherd.DType{sherd.Int32, sherd.Int64}[p.shape.IntN(2)]).Abs().MulScalar(0.3), true}
	case 3:
		return item{sherd.Where(x.Less(sherd.Scalar(p.s, 0.1)), y.Tensor, x.Tensor), y.exact}
	case 4:
		if y.exact {
			return item{x.Maximum(y.Tensor), true}
		}
	default:
		if x.Rank() > 0 {
			axis := p.axis(x)
			return item{x.Gather(axis, x.ArgMax(axis).Unsqueeze(axis)).Add(x.Min(axis).Unsqueeze(axis)), true}
		}
	}
	return item{}
}

// narrower is a shape that broadcasts to x's.
func (p *program) narrower(dims []int) []int {
	if p.chance(2) {
		return dims
	}
	dims = slices.Clone(dims[p.shape.IntN(len(dims)+1):])
	for i := range dims {
		if p.chance(3) {
			dims[i] = 1
		}
	}
	return dims
}

func binary(p *program, x item) item {
	y := p.like(p.narrower(x.Shape()))
	if p.chance(2) {
		x, y = y, x
	}
	var z *sherd.Tensor
	switch p.shape.IntN(5) {
	case 0, 1:
		z = x.Add(y.Tensor)
	case 2:
		z = x.Sub(y.Tensor)
	case 3:
		z = x.Mul(y.Tanh())
	default:
		z = x.Div(y.Square().AddScalar(1))
	}
	return item{z, x.exact && y.exact}
}

func cast(p *program, x item) item {
	if p.half && x.DType() != sherd.Float16 && (!p.narrow || p.chance(2)) {
		return item{x.Cast(sherd.Float16), x.exact}
	}
	if !p.narrow || x.DType() == sherd.BFloat16 {
		return item{x.Cast(sherd.Float32), x.exact}
	}
	return item{x.Cast(sherd.BFloat16), x.exact}
}

func reshape(p *program, x item) item {
	var dims []int
	rest := x.Len()
	for range p.shape.IntN(4) {
		d := 1 + p.shape.IntN(min(rest, 24))
		for rest%d != 0 {
			d--
		}
		dims, rest = append(dims, d), rest/d
	}
	return item{x.Reshape(slices.Insert(dims, p.shape.IntN(len(dims)+1), rest)...), x.exact}
}

func flip(p *program, x item) item { return item{x.Flip(p.axis(x)), x.exact} }

func pad(p *program, x item) item {
	return item{x.Pad(p.axis(x), p.shape.IntN(3), p.shape.IntN(3)), x.exact}
}

func permute(p *program, x item) item { return item{x.Permute(p.shape.Perm(x.Rank())...), x.exact} }

func broadcast(p *program, x item) item {
	axis := p.shape.IntN(x.Rank() + 1)
	return item{x.Unsqueeze(axis).Broadcast(slices.Insert(x.Shape(), axis, min(p.dim(), 6))...), x.exact}
}

func slice(p *program, x item) item {
	axis := p.axis(x)
	length := 1 + p.shape.IntN(x.Dim(axis))
	if p.chance(3) {
		return item{x.Window(axis, p.data.IntN(x.Dim(axis)-length+1), length), x.exact}
	}
	start := p.shape.IntN(x.Dim(axis) - length + 1)
	return item{x.Slice(axis, start, start+length), x.exact}
}

func concat(p *program, x item) item {
	axis, dims := p.axis(x), x.Shape()
	if p.chance(2) {
		dims[axis] = min(p.dim(), 5)
	}
	y := p.like(dims)
	parts := []*sherd.Tensor{x.Tensor, y.Tensor, x.Tensor}[p.shape.IntN(2):][:2]
	if p.chance(3) {
		parts = []*sherd.Tensor{x.Tensor, y.Tensor, x.Tensor}
	}
	return item{sherd.Concat(axis, parts...), x.exact && y.exact}
}

// split is the shape of a gated layer, whose halves' gradients are joined.
func split(p *program, x item) item {
	axis := p.axis(x)
	half := x.Dim(axis) / 2
	if half == 0 {
		return item{}
	}
	return item{x.Slice(axis, 0, half).SiLU().Mul(x.Slice(axis, x.Dim(axis)-half, x.Dim(axis)).Tanh()), x.exact}
}

func reduce(p *program, x item) item {
	axes := p.shape.Perm(x.Rank())[:1+p.shape.IntN(x.Rank())]
	switch p.shape.IntN(4) {
	case 0:
		return item{x.LogSumExp(axes...).MulScalar(0.2), false}
	case 1:
		return item{x.Tanh().Var(axes...), false}
	case 2:
		if x.exact {
			return item{x.Max(axes...), true}
		}
	}
	return item{x.Mean(axes...), false}
}

func centre(p *program, x item) item {
	axis := p.axis(x)
	return item{x.Sub(x.Sin().Mean(axis).Unsqueeze(axis)), false}
}

func alongAxis(p *program, x item) item {
	switch axis := p.axis(x); p.shape.IntN(3) {
	case 0:
		return item{x.Softmax(axis), false}
	case 1:
		return item{x.LogSoftmax(axis).MulScalar(0.2), false}
	default:
		return item{x.CumSum(axis).MulScalar(1 / float64(x.Dim(axis))), false}
	}
}

func (p *program) indices(below int, dims []int) *sherd.Tensor {
	values := make([]int32, count(dims))
	for i := range values {
		values[i] = p.data.Int32N(int32(below))
	}
	index := fromData(p, values, dims)
	switch p.shape.IntN(5) {
	case 0:
		return index.Cast(sherd.Int64)
	case 1: // the host no longer knows its range
		return index.Abs()
	}
	return index
}

func (p *program) indexAlong(x item, axis int) *sherd.Tensor {
	dims := x.Shape()
	for i := range dims {
		if p.chance(3) {
			dims[i] = 1
		}
	}
	dims[axis] = min(p.dim(), 6)
	return p.indices(x.Dim(axis), dims)
}

func gather(p *program, x item) item {
	axis := p.axis(x)
	if p.chance(2) {
		return item{x.Take(axis, p.indices(x.Dim(axis), []int{2, 3}[:p.shape.IntN(3)])), x.exact}
	}
	return item{x.Gather(axis, p.indexAlong(x, axis)), x.exact}
}

func scatter(p *program, x item) item {
	axis := p.axis(x)
	index, dims := p.indexAlong(x, axis), x.Shape()
	dims[axis] = index.Dim(axis)
	source := p.like(p.narrower(dims))
	if p.chance(2) {
		return item{x.Scatter(axis, index, source.Tensor), x.exact && source.exact}
	}
	return item{x.ScatterAdd(axis, index, source.MulScalar(0.3)), false}
}

func matMul(p *program, x item) item {
	inner, outer := x.Dim(-1), p.dim()
	if p.narrow && p.chance(4) {
		outer = 131
	}
	if inner > 1000 || x.Len()/inner*outer > largest {
		return item{}
	}
	scaled := x.Tensor
	if inner > 4 {
		scaled = x.MulScalar(1 / math.Sqrt(float64(inner)))
	}
	switch p.shape.IntN(4) {
	case 0:
		return item{scaled.MatMul(p.like([]int{inner, outer}).Tensor), false}
	case 1:
		if x.Rank() > 1 {
			return item{scaled.MatMul(p.like(append(p.narrower(x.Shape()[:x.Rank()-2]), outer, inner)).Transpose(-1, -2)), false}
		}
	case 2:
		return item{nn.Project(scaled, p.param([]int{outer, inner}).Tensor).Add(nn.Project(scaled, p.like([]int{outer, inner}).Tensor)), false}
	}
	return item{nn.Project(scaled, p.param([]int{outer, inner}).Tensor), false}
}

// layerParam is the first parameter of a shape.
func (p *program) layerParam(dims ...int) *sherd.Param {
	p.param(dims)
	return p.params[slices.IndexFunc(p.params, func(each *sherd.Param) bool { return slices.Equal(each.Shape(), dims) })]
}

func norm(p *program, x item) item {
	weight := p.layerParam(x.Dim(-1))
	if p.chance(2) {
		return item{(&nn.RMSNorm{Weight: weight, Epsilon: 0.3}).Forward(x.Tensor), false}
	}
	if p.chance(3) {
		return item{(&nn.LayerNorm{Weight: weight, Epsilon: 0.3e30}).Forward(roomy(x.Tensor).MulScalar(1e15)), false}
	}
	return item{(&nn.LayerNorm{Weight: weight, Bias: p.layerParam(x.Dim(-1)), Epsilon: 0.3}).Forward(x.Tensor), false}
}

func crossEntropy(p *program, x item) item {
	targets := p.indices(x.Dim(-1), x.Shape()[:x.Rank()-1])
	if p.chance(2) {
		ignored := sherd.Full(p.s, sherd.Int32, nn.Ignore)
		return item{nn.CrossEntropy(x.Tensor, sherd.Where(targets.Equal(sherd.Zeros(p.s, sherd.Int32)), ignored, targets)).MulScalar(0.3), false}
	}
	return item{nn.CrossEntropies(x.Tensor, targets).MulScalar(0.3), false}
}

func attention(p *program, x item) item {
	if x.Len() > 2000 || x.Dim(-1) > 64 {
		return item{}
	}
	q := x.Reshape(-1, x.Dim(-2), 1, x.Dim(-1))
	if x.Rank() == 4 {
		q = x.Tensor
	}
	kv := p.like([]int{q.Dim(0), q.Dim(1) + p.shape.IntN(2), 2, q.Dim(3)}).Split(2, 1, 1)
	opts := nn.AttentionOptions{Causal: p.chance(2)}
	if p.chance(3) {
		opts.Mask = p.like([]int{q.Dim(1), kv[0].Dim(1)}).Tensor
	}
	if p.chance(4) {
		opts.Dropout = 0.2
	}
	if q.Dim(3)%2 == 0 && p.chance(2) {
		q = nn.NewRotary(sherd.Arange(p.s, q.Dim(1)), nn.RotaryFrequencies(q.Dim(3), 100)).Forward(q)
	}
	return item{nn.Attention(q, kv[0], kv[1], opts), false}
}

func hook(p *program, x item) item {
	if !x.NeedsGrad() {
		return item{}
	}
	factor, reads, queues := 1+p.data.Float64(), p.chance(4), p.chance(4)
	x.OnGrad(func(grad *sherd.Tensor) *sherd.Tensor {
		p.events++
		if queues {
			p.s.AfterBackward(func() { p.events += 1000 })
		}
		if reads {
			return grad.MulScalar(factor / (1 + grad.Abs().Mean().Item()))
		}
		return grad.MulScalar(factor)
	})
	return item{}
}

func readValue(p *program, x item) item {
	switch p.shape.IntN(4) {
	case 0:
		x.Peek(func(*sherd.Tensor) { p.events++ })
	case 1:
		if first := x.Floats()[0]; x.exact && first > 0 {
			return item{x.Sin(), true}
		} else if x.exact {
			return item{x.Neg(), true}
		}
	case 2:
		return item{p.pick().MulScalar(math.Cos(x.Mean().Item())), false}
	}
	return item{}
}

func useState(p *program, x item) item {
	state, other := p.state(x.Shape()), p.state(x.Shape())
	old := state.Tensor()
	switch p.shape.IntN(4) {
	case 0:
		state.Set(x.Cast(sherd.Float32))
	case 1:
		state.Set(other.Tensor().AddScalar(0.1))
		other.Set(old)
	case 2:
		if x.Rank() > 0 {
			state.Set(old.Flip(0).WithWindow(0, p.data.IntN(x.Dim(0)), x.Slice(0, 0, 1)))
		}
	default:
		state.Set(old.MulScalar(0.5).Add(x.MulScalar(0.5)).Cast(sherd.Float32))
	}
	if p.chance(2) {
		old = state.Tensor()
	}
	return item{old.Add(x.Tensor), false}
}

func function(p *program, x item) item {
	sine := sherd.GoFunc{
		Type: func(in []sherd.Type) (sherd.Type, error) {
			return sherd.Type{DType: sherd.Float32, Shape: in[0].Shape}, nil
		},
		Run: func(in []*sherd.Tensor) (*sherd.Tensor, error) {
			values := in[0].Floats()
			for i, v := range values {
				values[i] = float32(math.Sin(float64(v)))
			}
			return sherd.From(p.s, values).Reshape(in[0].Shape()...), nil
		},
	}
	inGo := p.chance(2)
	sine.Pure = x.Len()%2 == 0
	return item{sherd.Function{
		Forward: func(in []*sherd.Tensor) (out, saved []*sherd.Tensor) {
			if inGo {
				return []*sherd.Tensor{sine.Apply(in[0])}, in
			}
			return []*sherd.Tensor{in[0].Sin()}, in
		},
		Backward: func(saved, grads []*sherd.Tensor) []*sherd.Tensor {
			return []*sherd.Tensor{grads[0].Mul(saved[0].Cos())}
		},
	}.Apply(x.Tensor)[0], x.exact}
}
