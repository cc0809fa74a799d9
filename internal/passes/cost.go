package passes

import (
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Work is what a step does.
type Work struct {
	FLOPs  float64 // of products and attention only
	Narrow bool    // they are in bfloat16
	Bytes  int64   // read and written; for a collective, sent by one rank of a ring
}

// linkSlowdown is how much slower than memory the link between ranks is taken to be.
const linkSlowdown = 10

// IsCollective reports whether a step runs in a lane.
func IsCollective(s *plan.Step) bool {
	_, ok := s.Kernel.(*plan.Collective)
	return ok
}

// Work counts what a step does, at the bound if its size varies.
func (r *Result) Work(step int) Work { return r.workOf(step, r.Plan.Steps[step].Kernel) }

// WorkAt is Work for a run with these counts.
func (r *Result) WorkAt(step int, counts []int) Work {
	s := &r.Plan.Steps[step]
	extent, bound := plan.Varying(s.Kernel)
	if extent == plan.Fixed {
		return r.Work(step)
	}
	live := counts[s.Count]
	if live == 0 {
		return Work{}
	}
	kernel, share := plan.At(s.Kernel, live), float64(live)/float64(bound)
	w := r.workOf(step, kernel)
	switch k := kernel.(type) {
	case *plan.MatMul:
		w.FLOPs = 2 * float64(k.Batch) * float64(k.M) * float64(k.N) * float64(k.K)
		w.Bytes = int64(k.Batch) * int64((k.M+k.N)*k.K*k.In.Size()+k.M*k.N*k.Out.Size())
	case *plan.Grouped:
		w.FLOPs *= share
	case *plan.DeltaRule, *plan.Conv:
		w.FLOPs, w.Bytes = w.FLOPs*share, int64(float64(w.Bytes)*share)
	case *plan.Attention:
		w.FLOPs, w.Bytes = w.FLOPs*share, int64(float64(w.Bytes)*share)
		if extent == plan.Positions && k.Window == 0 {
			w.FLOPs *= share
		}
	}
	return w
}

// workOf is Work with a loop or a scatter of another size in the step's place.
func (r *Result) workOf(step int, kernel plan.Kernel) (w Work) {
	s := &r.Plan.Steps[step]
	switch k := kernel.(type) {
	case *plan.Collective:
		if k.Way != 0 {
			return Work{Bytes: k.ShareBytes()}
		}
		return Work{Bytes: bytesSent(k, r.Groups[k.Group].Size)}
	case *plan.Loop:
		for _, arg := range k.Args {
			w.Bytes += touchedElements(k, arg.Rows, arg.Col, arg.Written) * int64(arg.DType.Size())
		}
		if len(k.Stores) == 1 && k.Stores[0].Kind == loop.Scatter {
			w.Bytes += 2 * int64(k.NumRows()) * int64(k.Cols) * int64(ir.Float32.Size())
		}
		return w
	case *plan.Scatter:
		return Work{Bytes: 3 * int64(k.Outer) * int64(k.Count) * int64(k.Inner) * int64(k.DType.Size())}
	case *plan.MatMul, *plan.Grouped, *plan.Conv, *plan.DeltaRule, *plan.Attention:
		w = arithmeticOf(r.Nodes[step][0])
	}
	for _, arg := range s.Args {
		w.Bytes += arg.High - arg.Low
	}
	return w
}

// touchedElements counts the distinct elements of a loop kernel's argument.
func touchedElements(k *plan.Loop, rows []int, col int, written bool) int64 {
	elements := int64(1)
	for i, stride := range rows {
		if stride != 0 {
			elements *= int64(k.Rows[i])
		}
	}
	switch {
	case col != 0:
		return elements * int64(k.Cols)
	case written && elements == 1 && k.Group > 0:
		return int64(k.NumGroups()) * int64(k.Cols)
	}
	return elements
}

// arithmeticOf counts the operations of a product or of attention, at the bound of a size that varies. Other ops count none.
func arithmeticOf(n *ir.Node) Work {
	if n.Op == ir.DeltaRule || n.Op == ir.DeltaRuleGrad {
		products := 3.0 // with the state, in float32
		if n.Op == ir.DeltaRuleGrad {
			products = 8
		}
		return Work{FLOPs: 2 * products * float64(n.In[2].Of.Elements()) * float64(n.In[1].Of.Dim(3))}
	}
	if n.Op.IsConvolution() {
		return Work{FLOPs: 2 * plan.ConvOf(n.Op, &n.Attrs, ir.TypesOf(n.In)).Terms(), Narrow: ir.IsNarrow(n.In[0].Of.DType)}
	}
	if !isProduct(n) && n.Op != ir.Attention && n.Op != ir.AttentionGrad {
		return Work{}
	}
	first := &n.In[0].Of
	w := Work{FLOPs: 2 * float64(first.Elements()), Narrow: ir.IsNarrow(first.DType)}
	if isProduct(n) {
		w.FLOPs *= float64(n.Out[0].Of.Dim(-1))
		return w
	}
	values := float64(n.In[2].Of.Dim(3)) / float64(first.Dim(3)) // the cost of a product with them, beside one with the keys
	products, keys := 1+values, float64(n.In[1].Of.Dim(1))
	if n.Op == ir.AttentionGrad {
		products = 3 + 2*values
	}
	if n.Attrs.Has(ir.Causal) {
		keys -= min(float64(first.Dim(1)-1), keys) / 2
	}
	if n.Attrs.Window > 0 {
		keys = min(keys, float64(n.Attrs.Window))
	}
	w.FLOPs *= products * keys
	return w
}

func bytesSent(c *plan.Collective, ranks int) int64 {
	share, others := c.ShareBytes(), int64(ranks-1)
	switch p := c.Op.Pattern(); {
	case p.Counted: // if all rows go, evenly
		return share * int64(c.Rows[0]) * others / int64(ranks)
	case p.Keeps == ir.OfRoot:
		return share * min(others, 1)
	case p.Keeps == ir.Reduced && !p.Splits: // a reduce-scatter of its slices, and an all-gather
		return 2 * share * others / int64(ranks)
	}
	return share * others
}

func (w Work) seconds(t *plan.Target) float64 {
	rate := t.Float32FLOPs
	if w.Narrow {
		rate = t.NarrowFLOPs
	}
	traffic := float64(w.Bytes) / t.BytesPerSecond
	if w.FLOPs > 0 { // arithmetic hides some of the traffic
		traffic /= 2
	}
	return w.FLOPs/rate + traffic
}

// Span is when a step would run, in seconds.
type Span struct{ Start, End float64 }

// Estimate lays the steps out on their streams at the target's nominal rates, and returns when the last one ends.
func (r *Result) Estimate(t *plan.Target) (spans []Span, seconds float64) {
	spans = make([]Span, len(r.Plan.Steps))
	var computed float64
	var ends [plan.Lanes][]float64
	for i, s := range r.Plan.Steps {
		switch k := s.Kernel.(type) {
		case *plan.Collective:
			start, slowdown := computed, float64(linkSlowdown)
			for lane, count := range k.Follows(len(ends[k.Lane])) {
				start = max(start, ends[lane][count-1])
			}
			if k.Way != 0 {
				slowdown = hostSlowdown
			}
			spans[i] = Span{start, start + slowdown*r.Work(i).seconds(t)}
			ends[k.Lane] = append(ends[k.Lane], spans[i].End)
			continue
		case *plan.Wait:
			spans[i] = Span{computed, max(computed, spans[k.Start].End)}
		default:
			spans[i] = Span{computed, computed + r.Work(i).seconds(t)}
		}
		computed = spans[i].End
	}
	return spans, computed
}

// Live is the bytes of the arena that are in use at each step.
func (r *Result) Live() []int64 {
	live := make([]int64, len(r.Plan.Steps)+1)
	for _, b := range r.Buffers {
		live[b.First] += b.Bytes
		live[min(b.Last+1, len(r.Plan.Steps))] -= b.Bytes
	}
	for i := 1; i < len(live); i++ {
		live[i] += live[i-1]
	}
	return live[:len(r.Plan.Steps)]
}

// Operations counts those of an op's products or attention.
func Operations(op ir.Op, a *ir.Attrs, in []*ir.Type, out []ir.Type) float64 {
	n := &ir.Node{Op: op, Attrs: *a}
	for _, t := range in {
		n.In = append(n.In, &ir.Value{Of: *t})
	}
	for _, t := range out {
		n.Out = append(n.Out, &ir.Value{Of: t})
	}
	return arithmeticOf(n).FLOPs
}
