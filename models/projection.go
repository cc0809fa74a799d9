package models

import (
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/operand"
	"github.com/sherd-ml/sherd/nn"
)

// projection is a linear layer, some of whose rows may have adapters.
type projection struct {
	nn.Linear
	adapters []*adapter `sherd:"adapters"` // in the order of their rows
}

// adapter adds scale * b a to some rows of a weight.
type adapter struct {
	a       *sherd.Param `sherd:"a"` // [rank, in]
	b       *sherd.Param `sherd:"b"` // [rows, rank]
	dropout nn.Dropout
	first   int // the first of those rows
	scale   float64
}

// change is what the adapter adds to the product of x and the whole weight.
func (a *adapter) change(x *sherd.Tensor, p *pass) *sherd.Tensor {
	return nn.Project(nn.Project(p.drop(&a.dropout, x), a.a.Tensor()).MulScalar(a.scale), a.b.Tensor())
}

// call adds the adapters' results as one tensor, which the compiler has the layer's own product start from.
func (l *projection) call(x *sherd.Tensor, p *pass) *sherd.Tensor {
	return nn.CallFunc(l, x, func(x *sherd.Tensor) *sherd.Tensor {
		y := l.Forward(x)
		if len(l.adapters) == 0 {
			return y
		}
		return y.Add(l.changes(x, y, p)).Cast(y.DType())
	})
}

// changes returns the adapters' results side by side in the shape of y, with zeros for the rows that have none.
func (l *projection) changes(x, y *sherd.Tensor, p *pass) *sherd.Tensor {
	var parts []*sherd.Tensor
	done := 0
	zerosUpTo := func(end int, dtype sherd.DType) {
		if like := bridge.Value(y); end > done {
			parts = append(parts, bridge.Tensor(engine.For("linear", like).Full(dtype, like.Type().With(-1, end-done), 0)))
		}
	}
	for i, low := range l.lowered(x, p) {
		a := l.adapters[i]
		change := nn.Project(low, a.b.Tensor())
		zerosUpTo(a.first, change.DType())
		parts, done = append(parts, change), a.first+change.Dim(-1)
	}
	zerosUpTo(y.Dim(-1), parts[0].DType())
	if len(parts) == 1 {
		return parts[0]
	}
	return sherd.Concat(-1, parts...)
}

// lowered returns scale * a x for each adapter. One product serves them all, unless they differ in rank or scale, or
// each drops its own elements of x.
func (l *projection) lowered(x *sherd.Tensor, p *pass) (lows []*sherd.Tensor) {
	first := l.adapters[0]
	differs := func(a *adapter) bool { return a.scale != first.scale || a.a.Shape()[0] != first.a.Shape()[0] }
	if len(l.adapters) == 1 || p.rate(&first.dropout) > 0 || slices.ContainsFunc(l.adapters, differs) {
		for _, a := range l.adapters {
			lows = append(lows, nn.Project(p.drop(&a.dropout, x), a.a.Tensor()).MulScalar(a.scale))
		}
		return lows
	}
	var weights []*engine.Value
	for _, a := range l.adapters {
		weights = append(weights, bridge.Value(a.a.Tensor()))
	}
	joined := bridge.Tensor(operand.JoinWeights(engine.For("linear", bridge.Value(x)), bridge.Value(x), weights...))
	ranks := slices.Repeat([]int{joined.Dim(0) / len(weights)}, len(weights))
	return nn.Project(x, joined).MulScalar(first.scale).Split(-1, ranks...)
}
