package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
)

// settleLayouts adds a copy wherever a node cannot read its operand as it lies. A copy is a cast to the same dtype,
// and often fuses with the work before it. Afterwards:
//   - strides express every view;
//   - each part of a concatenation, and each tensor that a node updates in place, has no other use;
//   - each output is all of a computed value, and no other output is the same.
func settleLayouts(g *ir.Graph, opts *Options) *ir.Graph {
	s := &settler{rewriter: newRewriter(g), views: lower.NewViews(g, opts.Target), uses: countUses(g), copies: map[*ir.Value]*ir.Value{}}
	outputsOf := make([][]int, len(g.Nodes))
	for i, out := range g.Outputs {
		outputsOf[out.Value.Node.ID] = append(outputsOf[out.Value.Node.ID], i)
	}
	outputs, taken := make([]ir.Output, len(g.Outputs)), map[*ir.Value]bool{}
	s.placed = map[*ir.Value]*ir.Value{}
	s.farStride, s.readOften = opts.Target.FarStride, readOften(g)
	early := earlyParts(g, s.uses)
	for _, n := range g.Nodes {
		s.settle(n)
		if part := early[n]; part != nil {
			s.settle(part.Node)
			s.placed[part] = s.copy(s.value(part))
		}
		for _, i := range outputsOf[n.ID] {
			v := s.value(g.Outputs[i].Value)
			base, isWhole := s.views.Base(v)
			if !isWhole || base.Node.Op.IsSource() || taken[base] {
				v = s.copy(v)
				base = v
			}
			outputs[i], taken[base] = ir.Output{Value: v, Over: g.Outputs[i].Over}, true
		}
	}
	s.graph.Outputs = outputs
	s.graph.Prune()
	return s.graph
}

type settler struct {
	*rewriter
	views  *lower.Views
	uses   useCounts
	copies map[*ir.Value]*ir.Value // those that readers share
	placed map[*ir.Value]*ir.Value // by an old part of a concatenation, the copy that it has already
	// An old value that is read often is copied if its rows are scattered.
	readOften map[*ir.Value]bool
	farStride int
}

// settle adds an old node, after any reshapes that lead to it, unless it is there.
func (s *settler) settle(n *ir.Node) {
	if s.replaced[n.ID] != nil {
		return
	}
	if n.Op == ir.Reshape {
		s.settle(n.In[0].Node)
	}
	s.current = n
	s.replaced[n.ID] = s.add(n.Op, &n.Attrs, s.settledOperands(n)...)
	if out := s.replaced[n.ID]; len(out) == 1 && s.readOften[n.Out[0]] && s.views.IsScattered(out[0], s.farStride) {
		s.replaced[n.ID] = s.add(ir.Barrier, &ir.Attrs{}, s.copy(out[0])) // or the copy would fuse with its readers
	}
}

// readOften finds the permutations that are stretched severalfold, as a table of biases is over a batch, or whose long rows are
// reduced, as in a loss on transposed scores. A kernel that reduces takes one row at a time, and uses little of what it fetches.
func readOften(g *ir.Graph) map[*ir.Value]bool {
	const fewestRepeats, longRow = 4, 2048
	often := map[*ir.Value]bool{}
	for _, n := range g.Nodes {
		isStretched := n.Op == ir.Broadcast && n.Out[0].Of.Elements() >= fewestRepeats*n.In[0].Of.Elements()
		if !isStretched && (!lower.IsReduction(n) || n.Attrs.Axis != n.In[0].Of.Rank()-1 || n.In[0].Of.Dim(-1) < longRow) {
			continue
		}
		v := n.In[0]
		for v.Is(ir.Reshape) || lower.IsWidening(v.Node) {
			v = v.Node.In[0]
		}
		often[v] = v.Is(ir.Permute)
	}
	return often
}

// earlyParts finds, by the ops that make them, the parts of rows whose concatenation comes only after a step of its own. There
// their copies could not fuse with those ops. The gradient of a projection that is split has such parts, and so has a U-Net.
func earlyParts(g *ir.Graph, uses useCounts) map[*ir.Node]*ir.Value {
	early, lastStep := map[*ir.Node]*ir.Value{}, 0
	for _, n := range g.Nodes {
		if lower.IsOwnStep(n) {
			lastStep = n.ID
		}
		if n.Op != ir.Concat || n.Out[0].Of.Span(0, n.Attrs.Axis) == 1 {
			continue
		}
		for _, part := range n.In {
			made := uses.sole(part)
			if made == nil && joinsChannels(n) {
				for made = part; made.Is(ir.Reshape); {
					made = made.Node.In[0]
				}
			}
			if made != nil && made.Node.Op.IsElementwise() && made.Node.ID < lastStep {
				early[made.Node] = part
			}
		}
	}
	return early
}

// copy returns a value in memory of its own. That is dense, but for a varying axis, which comes first in it.
func (s *settler) copy(v *ir.Value) *ir.Value {
	if v.Of.IsTurned() {
		to, back := v.Of.Uprighting()
		return s.permuted(s.copy(s.permuted(v, to)), back)
	}
	return s.add(ir.Cast, &ir.Attrs{DType: v.Of.DType}, v)[0]
}

// settledOperands returns what became of an old node's operands, or copies of those that it cannot take.
func (s *settler) settledOperands(n *ir.Node) []*ir.Value {
	in, start := s.operands(n), 0
	for i, v := range in {
		switch {
		case n.Op == ir.Concat:
			end := start + v.Of.Dim(n.Attrs.Axis)
			if placed := s.placed[n.In[i]]; placed != nil {
				in[i] = placed
				delete(s.placed, n.In[i])
			} else if result := s.uses.sole(n.In[i]); result == nil || !lower.CanWriteInto(result, n, lower.Segment{Start: start, End: end}) {
				in[i] = s.copy(v)
			}
			start = end
		case i == lower.UpdatedOperand(n):
			in[i] = s.copy(v)
		case s.views.CanRead(n, i, v):
		case n.Op == ir.MatMul && isTranspose(v) && !v.Of.Varies(): // a product reads either way, and a copy that turns is slow
			in[i] = s.Transpose(s.sharedCopy(v.Node.In[0])).(*ir.Value)
		default:
			in[i] = s.sharedCopy(v)
		}
	}
	return in
}

func (s *settler) sharedCopy(v *ir.Value) *ir.Value {
	if s.copies[v] == nil {
		s.copies[v] = s.copy(v)
	}
	return s.copies[v]
}
