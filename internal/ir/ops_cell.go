package ir

import "slices"

// LSTMCell and GRUCell are one position of a recurrent layer, as PyTorch orders its gates. They take the gates' terms from the input
// and from the hidden state, each [batch, gate*width], and a float32 state [batch, width]: the cell, or a GRU's hidden state.
// They give the new hidden state, an LSTM's new cell, and the open gates, all in float32.
//
// A layer records every position at each call, so one op in place of some dozens is most of what a GPU would wait for.
//
// LSTMCellGrad takes the gates, the old and the new cell, and the gradients of the results. It gives that of both terms, in
// Attrs.DType, and that of the old cell. GRUCellGrad takes the gates, the old state, the terms from that, and the gradients of the
// results. It gives one for each operand. For both, the gates' gradient is optional, since only a second derivative has one.
func init() {
	terms := func(gates int) Draw { return floats(5, gates*6) }
	opened := func(gates int) Draw { return terms(gates).in(0, 1) }
	state, narrow := floats(5, 6), Attrs{DType: BFloat16}
	cellSamples := func(gates int) func() []Sample {
		return samples(sample(Attrs{}, terms(gates), terms(gates), state), sample(Attrs{}, terms(gates).as(BFloat16), terms(gates).as(BFloat16), state))
	}
	table[LSTMCell] = Def{
		Name: "lstm_cell", Class: Composite, Dims: coupledAlongRows, Infer: inferCell(LSTMGates, 2), Decompose: lstmCell,
		AllDifferentiable: true, Uses: slices.Repeat([]Use{Operand(2) | Result(1) | Result(2)}, 3),
		Grad: func(g *Backward) {
			grads := cellGrads(g, LSTMCellGrad, g.Out[2], g.In[2], g.Out[1])
			g.Results[0], g.Results[1], g.Results[2] = grads[0], grads[0], grads[1]
		},
		Samples: cellSamples(LSTMGates),
	}
	table[LSTMCellGrad] = gradOp(Def{
		Name: "lstm_cell_grad", Class: Composite, Attrs: AttrDType, Dims: coupledAlongRows, Decompose: lstmCellGrad,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) { return []Type{{a.DType, in[0].Shape}, *in[1]}, nil },
		Samples: samples(
			sample(narrow, opened(LSTMGates), state, state, state, state),
			sample(Attrs{DType: Float32}, opened(LSTMGates), state, state, state, state, terms(LSTMGates))),
	})
	table[GRUCell] = Def{
		Name: "gru_cell", Class: Composite, Dims: coupledAlongRows, Infer: inferCell(GRUGates, 1), Decompose: gruCell,
		AllDifferentiable: true, Uses: slices.Repeat([]Use{Operand(1) | Operand(2) | Result(1)}, 3),
		Grad:    func(g *Backward) { copy(g.Results, cellGrads(g, GRUCellGrad, g.Out[1], g.In[2], g.In[1])) },
		Samples: cellSamples(GRUGates),
	}
	table[GRUCellGrad] = gradOp(Def{
		Name: "gru_cell_grad", Class: Composite, Attrs: AttrDType, Dims: coupledAlongRows, Decompose: gruCellGrad,
		Infer: func(a *Attrs, in []*Type) ([]Type, error) {
			return []Type{{a.DType, in[0].Shape}, {a.DType, in[0].Shape}, *in[1]}, nil
		},
		Samples: samples(
			sample(narrow, opened(GRUGates), state, terms(GRUGates).as(BFloat16), state),
			sample(Attrs{DType: Float32}, opened(GRUGates), state, terms(GRUGates), state, terms(GRUGates))),
	})
}

// How many gates each cell has.
const (
	LSTMGates = 4
	GRUGates  = 3
)

func inferCell(gates, states int) func(*Attrs, []*Type) ([]Type, error) {
	return func(_ *Attrs, in []*Type) ([]Type, error) {
		state := in[2]
		wide := Type{Float32, Dims(state.dims[0], gates*state.dims[1])}
		return results(append(slices.Repeat([]Type{*state}, states), wide), checkDType(in[0], floatTypes), checkDType(in[1], floatTypes),
			require(state.rank == 2 && state.DType == Float32 && in[0].Shape == wide.Shape && in[1].Shape == wide.Shape,
				"needs terms [batch, gate*width] and a float32 state [batch, width]"))
	}
}

// cellGrads applies a cell's gradient op to what was saved and to the gradients of the results.
func cellGrads(g *Backward, op Op, saved ...Val) []Val {
	operands, gates := append(make([]Val, 0, 6), saved...), len(g.Grads)-1
	for i, grad := range g.Grads {
		if grad != nil {
			operands = append(operands, grad)
		} else if i != gates {
			operands = append(operands, g.Like(g.In[2], 0))
		}
	}
	dtype := g.Types[0].DType
	if g.Types[1].DType != dtype || slices.Contains(g.Want[:2], Float32) {
		dtype = Float32
	}
	return g.Multi(op, Attrs{DType: dtype}, operands...)
}

// gatesOf cuts [batch, gate*width] into float32 gates.
func gatesOf(b *Builder, x Val, count int) []Val {
	gates, width := make([]Val, count), x.Type().dims[1]/count
	for i := range gates {
		gates[i] = b.Float(b.Slice(x, 1, i*width, (i+1)*width))
	}
	return gates
}

// joinGates rounds each gate, so that no float32 whole is stored.
func joinGates(b *Builder, dtype DType, gates ...Val) Val {
	rounded := make([]Val, len(gates))
	for i, gate := range gates {
		rounded[i] = b.Cast(gate, dtype)
	}
	return b.With(Concat, Attrs{Axis: 1}, rounded...)
}

func throughSigmoid(b *Builder, dy, y Val) Val { return b.Mul(dy, b.Mul(y, b.Sub(b.Like(y, 1), y))) }

func throughTanh(b *Builder, dy, y Val) Val { return b.Mul(dy, b.Sub(b.Like(y, 1), b.Mul(y, y))) }

// gateGrads returns a function that adds to a gate's gradient its part of an optional operand.
func gateGrads(b *Builder, optional []Val, count int) func(gate int, grad Val) Val {
	if len(optional) == 0 {
		return func(_ int, grad Val) Val { return grad }
	}
	more := gatesOf(b, optional[0], count)
	return func(gate int, grad Val) Val { return b.Add(grad, more[gate]) }
}

func lstmCell(b *Builder, _ *Attrs, in []Val) []Val {
	gates, own := gatesOf(b, in[0], LSTMGates), gatesOf(b, in[1], LSTMGates)
	for i := range gates {
		gates[i] = b.Add(gates[i], own[i])
		if i == 2 {
			gates[i] = b.Do(Tanh, gates[i])
		} else {
			gates[i] = sigmoid(b, gates[i])
		}
	}
	admit, keep, candidate, show := gates[0], gates[1], gates[2], gates[3]
	cell := b.Add(b.Mul(keep, in[2]), b.Mul(admit, candidate))
	return []Val{b.Mul(show, b.Do(Tanh, cell)), cell, joinGates(b, Float32, gates...)}
}

func lstmCellGrad(b *Builder, a *Attrs, in []Val) []Val {
	gates, plus := gatesOf(b, in[0], LSTMGates), gateGrads(b, in[5:], LSTMGates)
	admit, keep, candidate, show := gates[0], gates[1], gates[2], gates[3]
	old, shown, dHidden := in[1], b.Do(Tanh, in[2]), in[3]
	dCell := b.Add(in[4], throughTanh(b, b.Mul(dHidden, show), shown))
	dTerms := joinGates(b, a.DType,
		throughSigmoid(b, plus(0, b.Mul(dCell, candidate)), admit), throughSigmoid(b, plus(1, b.Mul(dCell, old)), keep),
		throughTanh(b, plus(2, b.Mul(dCell, admit)), candidate), throughSigmoid(b, plus(3, b.Mul(dHidden, shown)), show))
	return []Val{dTerms, b.Mul(dCell, keep)}
}

func gruCell(b *Builder, _ *Attrs, in []Val) []Val {
	input, own := gatesOf(b, in[0], GRUGates), gatesOf(b, in[1], GRUGates)
	reset, keep := sigmoid(b, b.Add(input[0], own[0])), sigmoid(b, b.Add(input[1], own[1]))
	candidate := b.Do(Tanh, b.Add(input[2], b.Mul(reset, own[2])))
	return []Val{b.Add(candidate, b.Mul(keep, b.Sub(in[2], candidate))), joinGates(b, Float32, reset, keep, candidate)}
}

func gruCellGrad(b *Builder, a *Attrs, in []Val) []Val {
	gates, own, plus := gatesOf(b, in[0], GRUGates), gatesOf(b, in[2], GRUGates), gateGrads(b, in[4:], GRUGates)
	reset, keep, candidate, dHidden := gates[0], gates[1], gates[2], in[3]
	dOld := b.Mul(dHidden, keep)
	dCandidate := throughTanh(b, plus(2, b.Sub(dHidden, dOld)), candidate)
	dReset := throughSigmoid(b, plus(0, b.Mul(dCandidate, own[2])), reset)
	dKeep := throughSigmoid(b, plus(1, b.Mul(dHidden, b.Sub(in[1], candidate))), keep)
	return []Val{joinGates(b, a.DType, dReset, dKeep, dCandidate), joinGates(b, a.DType, dReset, dKeep, b.Mul(dCandidate, reset)), dOld}
}
