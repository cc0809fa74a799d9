package padding

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// rule returns the layout of the op's first result, if the op has a rule. The layout is nil if padding would reach live
// elements.
func (p *proof) rule() (_ layout, exists bool) {
	n, in := p.y, p.in
	switch n.Op {
	case ir.Input, ir.Slot, ir.Const, ir.Iota:
		return p.source(), true
	case ir.Reshape, ir.Broadcast, ir.Permute, ir.Slice, ir.Flip:
		return p.view(), true
	case ir.Sum, ir.ReduceMax:
		from, to := n.Attrs.Reduced()
		p.require(p.isWhole(0, from, to))
		return slices.Concat(in[0][:from], p.result()[from:to], in[0][to:]), true
	case ir.Softmax, ir.Norm, ir.ArgSort:
		p.require(p.isWhole(0, len(in[0])-1, len(in[0])))
		return p.merge(len(in[0])-1, in[0]), true
	case ir.CrossEntropy:
		p.require(p.isWhole(0, 1, 2))
		return layout{p.agree(in[0][0], in[1][0])}, true
	case ir.CumSum, ir.Concat, ir.Gather, ir.ScatterAdd, ir.ScatterSet, ir.ScatterMax:
		return p.alongAxis(n.Attrs.Axis), true
	case ir.MatMul:
		return p.product(), true
	case ir.FP8MatMul: // a forward pass scales each row alone
		p.require(n.Attrs.Has(ir.TransposeRight))
		return p.product(), true
	case ir.Conv, ir.ConvTransposed:
		p.require(p.isWhole(0, 1, 4) && p.isWhole(1, 0, 4) && n.Attrs.Stencil == p.x.Attrs.Stencil)
		return p.result().with(0, in[0][0]), true
	case ir.Rotary:
		l := p.merge(3, in[0])
		for operand := 1; operand <= 2; operand++ {
			l[1] = p.agree(l[1], in[operand][1])
			if n.In[operand].Of.Dim(0) > 1 {
				l[0] = p.agree(l[0], in[operand][0])
			}
		}
		p.require(p.isWhole(0, 3, 4))
		return l, true
	case ir.LSTMCell, ir.GRUCell:
		p.require(p.isWhole(2, 1, 2))
		l := p.merge(1, in...)
		if n.Op == ir.LSTMCell {
			p.layouts[n.Out[1]] = l
		}
		return l, true
	case ir.CausalConv, ir.DeltaRule:
		if !n.Attrs.Has(ir.WithState) {
			return p.recurrence(), true
		}
	case ir.Attention:
		return p.attention(), true
	case ir.Sigmoid, ir.GELU, ir.SiLU, ir.Pow, ir.Barrier:
		return p.merge(-1, in...), true
	}
	if n.Op.IsElementwise() {
		return p.merge(-1, in...), true
	}
	return nil, false
}

func (p *proof) source() layout {
	exact, padded := &p.x.Out[0].Of, &p.y.Out[0].Of
	switch p.y.Op {
	case ir.Const:
		return make(layout, padded.Rank())
	case ir.Iota:
		p.require(slices.Concat(p.result()...).simplest().isLeading())
	case ir.Input:
		p.require(p.exact.Sources[p.x] == p.padded.Sources[p.y])
	default:
		want, got := p.exact.Sources[p.x].(string), p.padded.Sources[p.y].(string)
		within, size := ir.Layout{Shape: exact.Shape, Strides: ir.Dense(padded.Shape).Strides}, exact.DType.Size()
		row := exact.Span(max(exact.Rank()-1, 0), exact.Rank())
		for start := 0; start < exact.Elements(); start += row {
			p.require(want[start*size:][:row*size] == got[within.At(start)*size:][:row*size])
		}
	}
	return p.result()
}

func (p *proof) view() layout {
	n, x := p.y, p.in[0]
	l := make(layout, n.Out[0].Of.Rank())
	switch n.Op {
	case ir.Reshape:
		if slices.ContainsFunc(x, func(a axis) bool { return len(a) > 0 }) {
			return p.fixed(0).reshaped(&n.Out[0].Of.Shape)
		}
	case ir.Broadcast:
		for i, a := range x {
			if n.In[0].Of.Dim(i) > 1 {
				l[len(l)-len(x)+i] = a
				// An axis that only the exact call stretches would show other elements.
				p.require(p.x.In[0].Of.Dim(i) == p.x.Out[0].Of.Dim(len(l)-len(x)+i))
			}
		}
	case ir.Permute:
		for i, from := range n.Attrs.Order[:len(l)] {
			l[i] = x[from]
		}
	case ir.Slice:
		p.require(x[n.Attrs.Axis].isLeading())
		return p.merge(n.Attrs.Axis, x)
	default:
		p.require(p.isWhole(0, n.Attrs.Axis, n.Attrs.Axis+1))
		return x
	}
	return l
}

// alongAxis has the ops that move elements along one axis, where they find the same only if the padding comes last.
func (p *proof) alongAxis(at int) layout {
	in := p.in
	l := p.merge(at, in...)
	switch p.y.Op {
	case ir.Concat:
		for i := range len(in) - 1 {
			p.require(p.isWhole(i, at, at+1))
		}
		p.require(in[len(in)-1][at].isLeading())
		return l
	case ir.Gather:
		l = l.with(at, in[1][at])
	case ir.ScatterAdd, ir.ScatterSet, ir.ScatterMax:
		p.require(p.isWhole(1, at, at+1))
	}
	p.require(in[0][at].isLeading())
	return l
}

func (p *proof) product() layout {
	x, y, last := p.in[0], p.in[1], len(p.in[0])-1
	columns := y[last]
	if p.y.Attrs.Has(ir.TransposeRight) {
		columns = y[last-1]
	}
	p.require(p.isWhole(0, last, last+1))
	return append(p.merge(-1, x[:last-1], y[:last-1]), x[last-1], columns)
}

// recurrence may have dead rows, and dead positions after the live ones.
func (p *proof) recurrence() layout {
	l := p.result()
	for operand, in := range p.in {
		if p.y.Op == ir.CausalConv && operand == 1 { // the weight
			p.require(p.isWhole(operand, 0, 2))
			continue
		}
		l[0], l[1] = p.agree(l[0], in[0]), p.agree(l[1], in[1])
		p.require(p.isWhole(operand, 2, len(in)))
	}
	return l
}

// attention may have dead keys only if it is causal, and they come after every live query.
func (p *proof) attention() layout {
	o := ir.NameAttentionOperands(&p.y.Attrs, p.in)
	deadQueries, deadKeys := p.y.In[0].Of.Dim(1)-p.x.In[0].Of.Dim(1), p.y.In[1].Of.Dim(1)-p.x.In[1].Of.Dim(1)
	batch, queries, keys := p.agree(o.Q[0], o.K[0], o.V[0]), o.Q[1], p.agree(o.K[1], o.V[1])
	if o.Spans != nil {
		batch, queries = p.agree(batch, o.Spans[0]), p.agree(queries, o.Spans[1])
	}
	if o.Bias != nil {
		batch, queries, keys = p.agree(batch, o.Bias[0]), p.agree(queries, o.Bias[2]), p.agree(keys, o.Bias[3])
	}
	l := p.result().with(0, batch)
	if p.y.Attrs.Has(ir.Causal) {
		p.require(deadQueries == deadKeys && queries.isLeading() && keys.isLeading())
	} else {
		p.require(deadKeys == 0)
		l[1] = queries
	}
	p.require(o.Seeds == nil && o.Offsets == nil && p.isWhole(0, 2, 4) && p.isWhole(1, 2, 4) && p.isWhole(2, 2, 4))
	return l
}
