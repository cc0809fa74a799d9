package nn

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/operand"
)

// Dispatch lays tokens out for their experts: a row for each token and each of its choices, sorted by expert and then by token.
// There are as many rows whatever the choices, so no token is dropped and nothing compiles again. [Experts] uses one; make your
// own for experts of another kind.
type Dispatch struct {
	sizes   *sherd.Tensor // [expert]
	experts *sherd.Tensor // [token, choice]
	places  *sherd.Tensor // [token, choice]: the row of each
	choices *sherd.Tensor // [row]: the inverse of places
	// fetch, if the tokens have come from several ranks, brings their values in the same way.
	fetch func(values *sherd.Tensor) *sherd.Tensor
}

// NewDispatch takes integers [token, choice], each the number of one of so many experts.
func NewDispatch(chosen *sherd.Tensor, experts int) *Dispatch {
	c := engine.For("dispatch", value(chosen))
	if chosen.Rank() != 2 || experts < 1 {
		c.FailOn("dispatch", []*engine.Value{value(chosen)}, "it needs choices [token, choice] among 1 expert or more, not %d", experts)
	}
	return newDispatch(operand.Index(c, "dispatch", value(sherd.Arange(chosen.Session(), experts)), value(chosen), experts, false), experts, false)
}

// newDispatch takes int32 choices that are in range. With orNone, the number experts chooses none. Such rows come last, and are
// in no group.
func newDispatch(own *engine.Value, experts int, orNone bool) *Dispatch {
	c, chosen, kinds, named := engine.For("dispatch", own), tensor(own), experts, ir.Val(own)
	if orNone {
		kinds, named = experts+1, c.Do(ir.Min, own, c.Like(own, float64(experts-1)))
	}
	// A counting sort: a row comes after those of lower experts, of earlier tokens, and of the same token's earlier choices.
	times := timesChosen(c, own, kinds)
	sizes := c.Reduce(ir.Sum, times, 0, 1)
	starts := c.Sub(c.With(ir.CumSum, ir.Attrs{Axis: 1}, sizes), sizes)
	firsts := c.Add(c.Sub(c.Do(ir.CumSum, times), times), c.Spread(starts, times))
	pairs := followedBy(own.Type().Shape, chosen.Dim(1))
	others := c.Broadcast(c.Reshape(own, pairs.With(1, 1)), pairs)
	repeats := c.Do(ir.And, c.Do(ir.Equal, others, c.SpreadLeading(own, pairs)), c.Do(ir.Less, c.Indices(pairs, 2), c.Indices(pairs, 1)))
	places := c.Add(c.With(ir.Gather, ir.Attrs{Axis: 1}, firsts, own), c.Reshape(c.ReduceLast(ir.Sum, c.Cast(repeats, ir.Int32)), own.Type().Shape))
	rows := chosen.Len()
	below := func(v ir.Val, end int) *sherd.Tensor { return tensor(v.(*engine.Value).Bounded(end)) }
	return &Dispatch{
		sizes: below(c.Reshape(c.Slice(sizes, 1, 0, experts), ir.Dims(experts)), rows+1), experts: tensor(named), places: below(places, rows),
		choices: below(c.InversePermutation(c.Reshape(places, ir.Dims(rows)), 0), rows),
	}
}

// keep leaves only the first rows, the last of which must be in no group. It then stands for all the later ones.
func (d *Dispatch) keep(rows int) {
	c, places := engine.For("dispatch", value(d.places)), value(d.places)
	d.places, d.choices = tensor(c.Do(ir.Min, places, c.Like(places, float64(rows-1))).(*engine.Value).Bounded(rows)), d.choices.Slice(0, 0, rows)
}

// timesChosen counts how often each token has chosen each expert, as int32 [token, expert].
func timesChosen(c *engine.Context, chosen ir.Val, experts int) ir.Val {
	return c.With(ir.ScatterAdd, ir.Attrs{Axis: 1}, c.Full(ir.Int32, chosen.Type().With(1, experts), 0), chosen, c.Like(chosen, 1))
}

// Sizes is each expert's number of rows, for [sherd.Tensor.GroupedMatMul].
func (d *Dispatch) Sizes() *sherd.Tensor { return d.sizes }

// Spread turns x [token, width] into [row, width].
func (d *Dispatch) Spread(x *sherd.Tensor) *sherd.Tensor {
	d.check("spread", x, d.places.Dim(0))
	return withGradient(takeRows(x, d.tokens()), x, d.places, sumRows)
}

// Collect adds up each token's rows of y [row, width], as [token, width].
func (d *Dispatch) Collect(y *sherd.Tensor) *sherd.Tensor {
	d.check("collect", y, d.choices.Len())
	return withGradient(sumRows(y, d.places), y, d.tokens(), takeRows)
}

// Sorted turns values [token, choice], such as the weights of a [Routing], into [row, 1], and [token, choice*n] into [row, n].
func (d *Dispatch) Sorted(values *sherd.Tensor) *sherd.Tensor {
	if d.fetch != nil {
		values = d.fetch(values)
	}
	d.check("sort by expert", values, d.places.Dim(0))
	values = values.Reshape(d.places.Len(), -1)
	return withGradient(takeRows(values, d.choices), values, d.places.Reshape(-1), takeRows)
}

// Project is each row times the transpose of its expert's weight, of [expert, out, in].
func (d *Dispatch) Project(rows, weight *sherd.Tensor) *sherd.Tensor {
	return d.project(rows, weight, 0)
}

// project takes the flags of inFP8.
func (d *Dispatch) project(rows, weight *sherd.Tensor, fp8 ir.Flags) *sherd.Tensor {
	c := engine.For("experts", value(rows), value(weight))
	d.check("experts", rows, d.choices.Len())
	dtype := operand.ProductType(c, "experts", value(rows), value(weight))
	op, a := ir.GroupedMatMul, ir.Attrs{DType: dtype, Flags: ir.TransposeRight}
	if fp8 != 0 {
		op, a.Flags = ir.FP8Grouped, fp8
	}
	return tensor(c.With(op, a, value(rows.Cast(dtype)), c.Convert(value(weight), dtype), value(d.sizes)))
}

// AddBias adds to each row its expert's bias, of [expert, width].
func (d *Dispatch) AddBias(rows, bias *sherd.Tensor) *sherd.Tensor {
	spread := bias.Take(0, d.experts.Reshape(-1).Take(0, d.choices)).Cast(rows.DType())
	return rows.Add(withGradient(spread, bias, d.sizes, sumGroups))
}

func (d *Dispatch) check(op string, x *sherd.Tensor, rows int) {
	if c := engine.For(op, value(x)); x.Rank() != 2 || x.Dim(0) != rows {
		c.FailOn(op, []*engine.Value{value(x)}, "it needs a matrix of %d rows", rows)
	}
}

// tokens is the token of each row.
func (d *Dispatch) tokens() *sherd.Tensor {
	c := engine.For("dispatch", value(d.choices))
	return tensor(c.Div(value(d.choices), c.Like(value(d.choices), float64(d.places.Dim(1)))))
}

func takeRows(x, rows *sherd.Tensor) *sherd.Tensor {
	return tensor(engine.For("dispatch", value(x)).TakeRows(value(x), value(rows)))
}

// sumRows adds up the rows that each row of places names. It is one pointwise kernel, which stores no term.
func sumRows(x, places *sherd.Tensor) *sherd.Tensor {
	sum := takeRows(x, places.At(1, 0)).Cast(sherd.Float32)
	for choice := 1; choice < places.Dim(1); choice++ {
		sum = sum.Add(takeRows(x, places.At(1, choice)))
	}
	return sum.Cast(x.DType())
}

// sumGroups adds up each group's rows in Float32, as a product with ones. Those are as wide as a GPU's fastest kernel needs.
func sumGroups(x, sizes *sherd.Tensor) *sherd.Tensor {
	c := engine.For("dispatch", value(x))
	ones := c.Full(x.DType(), value(x).Type().With(1, 8), 1)
	return tensor(c.With(ir.GroupedOuter, ir.Attrs{DType: ir.Float32}, ones, value(x), value(sizes))).At(1, 0)
}

// withGradient gives y, which comes from x, another gradient rule. That of a gather would be a scatter, which is slower, and
// on a GPU adds in any order.
func withGradient(y, x, index *sherd.Tensor, rule func(grad, index *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
	return sherd.Function{
		Forward:  func([]*sherd.Tensor) (out, saved []*sherd.Tensor) { return []*sherd.Tensor{y}, []*sherd.Tensor{index} },
		Backward: func(saved, grads []*sherd.Tensor) []*sherd.Tensor { return []*sherd.Tensor{rule(grads[0], saved[0])} },
	}.Apply(x)[0]
}
