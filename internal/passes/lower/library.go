package lower

import (
	"fmt"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// lowerLibrary adds the step of a step of its own, whose operands are settled.
func (p *program) lowerLibrary(m *member) error {
	var in, out []access
	for i, read := range m.reads {
		if i != UpdatedOperand(m.Node) {
			in = append(in, p.read(read))
		}
	}
	for _, v := range m.Out {
		out = append(out, p.write(v))
	}
	s := &step{args: slices.Concat(in, out), nodes: []*ir.Node{m.Node}}
	switch axis := m.Attrs.Axis; m.Op {
	case ir.MatMul:
		s.kernel = matMulKernel(m.Node, in[0], in[1], out[0])
	case ir.ScaledMatMul:
		s.kernel, s.args = scaledKernel(m.Node, in[0], in[1], out[0]), slices.Concat(in[:2], out, in[2:])
	case ir.GroupedMatMul, ir.GroupedOuter, ir.ScaledGrouped:
		s.kernel, s.args = groupedKernel(m.Node, in[0], in[1], out[0]), slices.Concat(in[:2], out, in[2:])
	case ir.Conv, ir.ConvTransposed, ir.ConvWeightGrad:
		s.kernel = plan.ConvOf(m.Op, &m.Attrs, ir.TypesOf(m.In))
	case ir.ArgSort:
		s.kernel = sortKernel(m.Node)
	case ir.Attention, ir.AttentionGrad:
		s.kernel, s.args = attentionKernel(m.Node, in, out)
	case ir.DeltaRule, ir.DeltaRuleGrad:
		s.kernel, s.args = deltaKernel(m.Node, in, out)
	case ir.ScatterAdd, ir.ScatterSet, ir.ScatterMax:
		t := &m.Out[0].Of
		k := &plan.Scatter{
			Outer: t.Span(0, axis), Size: t.Dim(axis), Count: in[0].Dim(axis), Inner: t.Span(axis+1, t.Rank()),
			DType: t.DType, Add: m.Op == ir.ScatterAdd, Greatest: m.Op == ir.ScatterMax,
		}
		k.Index, _ = aroundAxis(&in[0].Layout, axis)
		k.Source, _ = aroundAxis(&in[1].Layout, axis)
		s.kernel, s.args = k, slices.Concat(out, in)
	case ir.CumSum:
		t := &m.Out[0].Of
		s.kernel = &plan.Scan{Outer: t.Span(0, axis), Size: t.Dim(axis), Inner: t.Span(axis+1, t.Rank()), DType: t.DType}
	case ir.HostCall:
		s.kernel = &plan.Host{Call: m.Attrs.Call}
	default:
		if !m.Op.IsCollective() {
			return fmt.Errorf("compiler fault: no kernel is known for %s", m.Op)
		}
		s.kernel, s.args = p.collectiveKernel(m.Node, in, out)
	}
	s.noteVarying(m.Node)
	p.steps = append(p.steps, s)
	return nil
}

// noteVarying has a node's kernel name its size that varies, if one does. The type rules allow no other than these.
func (s *step) noteVarying(n *ir.Node) {
	// vary takes the size that the axes of a value make, from the one that varies up to another.
	vary := func(extent plan.Extent, v *ir.Value, upTo int) plan.Extent {
		s.length = v.Of.Length().Times(v.Of.Span(v.Of.VaryingAxis()+1, upTo))
		return extent
	}
	ofHeads := func() plan.Extent {
		switch q := n.In[0]; q.Of.VaryingAxis() {
		case 0:
			return vary(plan.Batch, q, 1)
		case 1:
			return vary(plan.Positions, q, 2)
		}
		return plan.Fixed
	}
	switch k := s.kernel.(type) {
	case *plan.MatMul:
		switch a := n.In[0]; a.Of.VaryingAxis() {
		case -1:
		case a.Of.Rank() - 1:
			k.Varies = vary(plan.Depth, a, a.Of.Rank())
		case a.Of.Rank() - 2:
			k.Varies = vary(plan.Rows, a, a.Of.Rank()-1)
			if n.Attrs.Has(ir.TransposeLeft) {
				k.Varies = plan.Depth
			}
		default:
			k.Varies = vary(plan.Batch, a, a.Of.Rank()-2)
		}
	case *plan.Grouped:
		if rows := n.In[0]; rows.Of.Varies() {
			k.Varies = vary(k.Shared, rows, 1)
		}
	case *plan.Conv:
		if x := n.In[0]; x.Of.Varies() {
			k.Varies = vary(plan.Batch, x, 1)
		}
	case *plan.Sort:
		if x := n.In[0]; x.Of.Varies() {
			k.Varies = vary(plan.Rows, x, x.Of.Rank()-1)
		}
	case *plan.Attention:
		k.Varies = ofHeads()
	case *plan.DeltaRule:
		k.Varies = ofHeads()
	case *plan.Scatter:
		switch index, axis := n.In[1], n.Attrs.Axis; index.Of.VaryingAxis() {
		case -1:
		case axis:
			k.Varies = vary(plan.Positions, index, axis+1)
		default:
			k.Varies = vary(plan.Batch, index, axis)
		}
	}
}

// matMulKernel describes c = a·b, or c += a·b for a node with a total. The settle pass has made each readable as a matrix.
func matMulKernel(n *ir.Node, a, b, c access) *plan.MatMul {
	if rank := b.Rank(); n.Attrs.Has(ir.TransposeRight) {
		rows := b.With(-2, b.Dim(-1))
		b.Shape = rows.With(-1, b.Dim(-2))
		b.Strides[rank-2], b.Strides[rank-1] = b.Strides[rank-1], b.Strides[rank-2]
	}
	k := &plan.MatMul{
		Batch: c.Span(0, c.Rank()-2), M: c.Dim(-2), N: c.Dim(-1), K: a.Dim(-1),
		In: a.dtype, Out: c.dtype, Accumulate: len(n.In) == 3,
	}
	k.A, _ = asMatrix(&a.Layout)
	k.B, _ = asMatrix(&b.Layout)
	k.C, _ = asMatrix(&c.Layout)
	return k
}

// scaledKernel describes a product in FP8, whose operands are dense.
func scaledKernel(n *ir.Node, a, b, c access) *plan.MatMul {
	if n.Attrs.Has(ir.TransposeLeft) {
		a.Layout, _ = a.View(ir.Permute, &ir.Attrs{Order: ir.OrderOf(1, 0)})
	}
	k := matMulKernel(n, a, b, c)
	k.Accumulate = UpdatedOperand(n) >= 0
	return k
}

// attentionKernel returns the kernel, and its arguments, among which an absent operand keeps its place.
func attentionKernel(n *ir.Node, in, out []access) (*plan.Attention, []access) {
	o := ir.NameAttentionOperands(&n.Attrs, in)
	heads := func(a access) plan.Heads {
		h, _ := asHeads(&a.Layout)
		return h
	}
	k := &plan.Attention{
		Batch: o.Q.Dim(0), Queries: o.Q.Dim(1), Keys: o.K.Dim(1), Heads: o.Q.Dim(2), KVHeads: o.K.Dim(2), Size: o.Q.Dim(3),
		DType: o.Q.dtype, Scale: float32(1 / math.Sqrt(float64(o.Q.Dim(3)))), Causal: n.Attrs.Has(ir.Causal),
		HasSpans: o.Spans.buffer != nil, HasBias: o.Bias.buffer != nil, HasDropout: o.Seeds.buffer != nil,
		Backward: n.Op == ir.AttentionGrad, Q: heads(o.Q), K: heads(o.K), V: heads(o.V), Bias: [4]int(o.Bias.Strides[:4]),
	}
	k.Cap, k.HasSinks, k.BiasGrad = float32(n.Attrs.Float), n.Attrs.Has(ir.WithSinks), len(out) > 3
	if o.V.Dim(3) != k.Size {
		k.ValueSize = o.V.Dim(3)
	}
	if n.Attrs.Window < k.Keys {
		k.Window = n.Attrs.Window
	}
	if n.Attrs.Has(ir.WithExamples) {
		k.Examples, o.Spans = o.Offsets.Dim(0)-1, o.Offsets
	}
	if !k.Backward {
		o.Out, o.Stats = out[0], out[1]
	}
	k.Out = heads(o.Out)
	args := []access{o.Q, o.K, o.V, o.Out, o.Stats, o.Spans, o.Bias, o.Seeds, o.Rate}
	if k.Backward {
		k.DOut, k.DQ, k.DK, k.DV = heads(o.DOut), heads(out[0]), heads(out[1]), heads(out[2])
		args = append(append(args, o.DOut), out[:3]...)
	}
	if k.HasSinks || k.BiasGrad {
		args = append(append(args, make([]access, plan.AttnSinks-len(args))...), o.Sinks)
	}
	if k.BiasGrad {
		args = append(args, out[3])
	}
	return k, args
}

// collectiveKernel returns the kernel, and a result and an operand for each of its parts. It numbers a group that is new.
func (p *program) collectiveKernel(n *ir.Node, in, out []access) (*plan.Collective, []access) {
	ranks := n.Attrs.Ranks
	k := &plan.Collective{Op: n.Op, Reduce: n.Attrs.Reduction, Root: n.Attrs.Root}
	k.Group = slices.IndexFunc(p.groups, func(r *ir.Ranks) bool { return r.Comm == ranks.Comm })
	if k.Group < 0 {
		k.Group, p.groups = len(p.groups), append(p.groups, ranks)
	}
	var args []access
	for i := range out {
		part := plan.Part{DType: in[i].dtype, Count: in[i].Elements()}
		switch pattern := n.Op.Pattern(); {
		case pattern.Counted:
			k.Rows = [2]int{n.In[0].Of.Dim(0), n.Out[0].Of.Dim(0)}
			part.Count /= k.Rows[0]
		case pattern.Splits:
			part.Count /= ranks.Size
		}
		if ranks.Labels != nil {
			part.Label = ranks.Labels[i]
		}
		k.Parts, args = append(k.Parts, part), append(args, out[i], in[i])
	}
	return k, append(args, in[len(out):]...)
}
