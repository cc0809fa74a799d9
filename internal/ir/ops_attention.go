package ir

import (
	"errors"
	"math"
)

// AttentionOperands is the operands of Attention or AttentionGrad, by name. Optional ones are absent when zero.
// See plan.Attention for their meaning.
type AttentionOperands[T any] struct {
	Q, K, V          T // [batch, position, head, size]; V may have a size of its own
	Sinks            T // float32 [head]
	Spans            T // int32 [batch, query, 2]
	Offsets          T // int32 [examples+1], in place of Spans
	Bias             T // float32 [batch, head, query, key]
	Seeds, Rate      T // int32 [batch, query, head, 2] and a float32
	Out, Stats, DOut T // AttentionGrad only
}

// attentionFlags also say which optional operands follow q, k and v.
const attentionFlags = Causal | WithSinks | WithSpans | WithExamples | WithBias | WithDropout

const sinksOperand = 3

// NameAttentionOperands names the operands of Attention or AttentionGrad.
func NameAttentionOperands[T any](a *Attrs, in []T) AttentionOperands[T] {
	o := AttentionOperands[T]{Q: in[0], K: in[1], V: in[2]}
	in = in[3:]
	if a.Has(WithSinks) {
		o.Sinks, in = in[0], in[1:]
	}
	if a.Has(WithSpans) {
		o.Spans, in = in[0], in[1:]
	}
	if a.Has(WithExamples) {
		o.Offsets, in = in[0], in[1:]
	}
	if a.Has(WithBias) {
		o.Bias, in = in[0], in[1:]
	}
	if a.Has(WithDropout) {
		o.Seeds, o.Rate, in = in[0], in[1], in[2:]
	}
	if len(in) > 0 {
		o.Out, o.Stats, o.DOut = in[0], in[1], in[2]
	}
	return o
}

func inferAttention(a *Attrs, in []*Type) ([]Type, error) {
	o := NameAttentionOperands(a, in)
	q, k := o.Q, o.K
	if q.rank != 4 || k.rank != 4 || o.V.rank != 4 {
		return nil, errors.New("queries, keys and values must be [batch, position, head, size]")
	}
	batch, queries, heads := q.dims[0], q.dims[1], q.dims[2]
	return results([]Type{{q.DType, q.With(3, o.V.dims[3])}, {Float32, statsShape(a, q)}}, checkDType(q, floatTypes),
		require(a.Window == 0 || a.Window > 0 && a.Has(Causal), "a window must be positive, and needs causal attention"),
		require(o.Offsets == nil || batch == 1 && queries == k.dims[1], "packed examples take a batch of one, with a key for each query"),
		require(o.Offsets == nil || o.Spans == nil, "packed examples take no spans"),
		require(o.Offsets == nil || o.Offsets.DType == Int32 && o.Offsets.rank == 1 && o.Offsets.dims[0] > 1, "misshapen offsets"),
		require(k.With(3, 1) == o.V.With(3, 1), "keys and values may differ only in the size of a head"),
		require(k.DType == q.DType && o.V.DType == q.DType, "keys and values must have the queries' dtype"),
		require(a.Float >= 0 && a.Float <= math.MaxFloat32, "a soft cap must be positive and finite"),
		require(o.Sinks == nil || *o.Sinks == Type{Float32, Dims(heads)}, "there must be one sink for each query head"),
		require(k.dims[0] == batch && k.dims[3] == q.dims[3], "queries and keys differ in batch or head size"),
		require(heads%k.dims[2] == 0, "the query heads must be a multiple of the key heads"),
		require(o.Spans == nil || *o.Spans == Type{Int32, Dims(batch, queries, 2)}, "spans must be int32 [batch, query, 2]"),
		require(o.Bias == nil || *o.Bias == Type{Float32, Dims(batch, heads, queries, k.dims[1])},
			"the mask must stretch to [batch, head, query, key]"),
		require(o.Seeds == nil || *o.Seeds == Type{Int32, Dims(batch, queries, heads, 2)}, "misshapen dropout seeds"))
}

// statsShape is that of attention's second result. Packed examples keep a position's heads together.
func statsShape(a *Attrs, q *Type) Shape {
	if a.Has(WithExamples) {
		return Dims(q.dims[:3]...)
	}
	return Dims(q.dims[0], q.dims[2], q.dims[1])
}

// attentionDims serves Attention and its gradient. A causal or packed query's keys depend on its position, so
// those are coupled.
func attentionDims(a *Attrs, in, _ []*Type) DimRule {
	const batch, queries, keys, heads, size, valueSize = 0, 1, 2, 3, 4, 5
	likeQ, likeK, stats := []int{batch, queries, heads, size}, []int{batch, keys, heads, size}, []int{batch, heads, queries}
	if a.Has(WithExamples) {
		stats = likeQ[:3]
	}
	likeOut, likeV := []int{batch, queries, heads, valueSize}, []int{batch, keys, heads, valueSize}
	operands, results := [][]int{likeQ, likeK, likeV}, [][]int{likeOut, stats}
	if a.Has(WithSinks) {
		operands = append(operands, []int{heads})
	}
	if a.Has(WithSpans) {
		operands = append(operands, []int{batch, queries})
	}
	if a.Has(WithExamples) {
		operands = append(operands, nil)
	}
	if a.Has(WithBias) {
		operands = append(operands, []int{batch, heads, queries, keys})
	}
	if a.Has(WithDropout) {
		operands = append(operands, []int{batch, queries, heads}, nil)
	}
	cuts := []Cut{batch: Parallel, queries: Parallel, keys: Coupled, heads: Parallel, size: Coupled, valueSize: Coupled}
	if len(in) > len(operands) {
		operands, results, cuts[queries] = append(operands, likeOut, stats, likeOut), [][]int{likeQ, likeK, likeV}, Summed
	}
	if a.Has(BiasGrad) {
		results = append(results, []int{batch, heads, queries, keys})
	}
	if a.Has(Causal | WithExamples) {
		cuts[queries] = Coupled
	}
	return labelled(cuts, operands, results)
}

// squareAttention is attention with its square of scores written out, on float32 [batch, head, position, size].
type squareAttention struct {
	*Builder
	AttentionOperands[Val]
	q, k, v, scores Val
	draw            Val // dropout's random numbers, if any
	squashed        Val // the tanh within a soft cap, if any
	scale           float64
}

func newSquareAttention(b *Builder, a *Attrs, in []Val) *squareAttention {
	s := &squareAttention{Builder: b, AttentionOperands: NameAttentionOperands(a, in)}
	s.scale = 1 / math.Sqrt(float64(s.Q.Type().dims[3]))
	s.q, s.k, s.v = s.byHead(s.Q), s.byHead(s.K), s.byHead(s.V)
	s.scores = b.Scale(b.MatMul(s.q, s.k, true, Float32), s.scale)
	shape := s.scores.Type().Shape
	if a.Float != 0 {
		s.squashed = b.Do(Tanh, b.Scale(s.scores, 1/a.Float))
		s.scores = b.Scale(s.squashed, a.Float)
	}
	if s.Bias != nil {
		s.scores = b.Add(s.scores, s.Bias)
	}
	key := b.Indices(shape, 3)
	keepWhere := func(seen Val) { s.scores = b.Do(Select, seen, s.scores, b.Like(s.scores, math.Inf(-1))) }
	first := b.Like(key, 0) // of the keys that the query sees
	keepFrom := func(start Val) {
		keepWhere(b.Do(LessEqual, start, key))
		first = b.Do(Max, first, start)
	}
	if a.Has(Causal) {
		last := b.Shift(b.Indices(shape, 2), float64(shape.dims[3]-shape.dims[2]))
		keepWhere(b.Do(LessEqual, key, last))
		if a.Window > 0 {
			keepFrom(b.Shift(last, float64(1-a.Window)))
		}
	}
	if s.Spans != nil {
		bound := func(i int) Val {
			return b.Broadcast(b.Reshape(b.Slice(s.Spans, 2, i, i+1), Dims(shape.dims[0], 1, shape.dims[2], 1)), shape)
		}
		keepFrom(bound(0))
		keepWhere(b.Do(Less, key, bound(1)))
	}
	if s.Offsets != nil {
		starts := s.exampleStarts()
		own := b.Broadcast(starts, shape)
		keepFrom(own)
		keepWhere(b.Do(LessEqual, b.Broadcast(b.Transpose(starts), shape), own))
	}
	if s.Seeds != nil {
		seed := func(i int) Val { return b.Broadcast(b.Swap(b.Slice(s.Seeds, 3, i, i+1), 1, 2), shape) }
		s.draw = uniformAt(b, b.Sub(key, first), seed(0), seed(1))
	}
	return s
}

// exampleStarts is [position, 1]: where the example that holds each position starts.
func (s *squareAttention) exampleStarts() Val {
	shape := Dims(s.Q.Type().dims[1], s.Offsets.Type().dims[0])
	offsets := s.Broadcast(s.Offsets, shape)
	return s.ReduceLast(ReduceMax, s.Mask(s.Do(LessEqual, offsets, s.Indices(shape, 0)), offsets))
}

// byHead puts heads before positions, and repeats a key head for each query head of its group.
func (s *squareAttention) byHead(x Val) Val {
	d, heads := x.Type().dims, s.Q.Type().dims[2]
	x = s.Reshape(s.Swap(s.Float(x), 1, 2), Dims(d[0], d[2], 1, d[1], d[3]))
	return s.Reshape(s.Broadcast(x, Dims(d[0], d[2], heads/d[2], d[1], d[3])), Dims(d[0], heads, d[1], d[3]))
}

// byPosition is the adjoint of byHead.
func (s *squareAttention) byPosition(x, like Val) Val {
	d, heads := like.Type().dims, s.Q.Type().dims[2]
	d[3] = x.Type().dims[3]
	x = s.Reduce(Sum, s.Reshape(x, Dims(d[0], d[2], heads/d[2], d[1], d[3])), 2, 3)
	return s.Cast(s.Swap(s.Reshape(x, Dims(d[0], d[2], d[1], d[3])), 1, 2), like.Type().DType)
}

func (s *squareAttention) dropped(x Val) Val {
	if s.draw == nil {
		return x
	}
	return drop(s.Builder, x, s.draw, s.Rate)
}

// softmax returns the probabilities, and the log of the sum of exponentials. A query that sees no key has zeros and -Inf.
func (s *squareAttention) softmax() (p, stats Val) {
	top := s.ReduceLast(ReduceMax, s.scores)
	var sinks Val
	if s.Sinks != nil {
		sinks = s.Spread(s.Reshape(s.Sinks, Dims(s.Sinks.Type().dims[0], 1, 1)), top)
		top = s.Do(Max, top, sinks)
	}
	level := finiteOrZero(s.Builder, top)
	e := s.Do(Exp, s.Sub(s.scores, s.Spread(level, s.scores)))
	total := s.ReduceLast(Sum, e)
	if sinks != nil {
		total = s.Add(total, s.Do(Exp, s.Sub(sinks, level)))
	}
	// The total is 1 or more unless the query sees no key.
	p = s.Div(e, s.Spread(s.Do(Max, total, s.Like(total, 0.5)), e))
	return p, s.Reshape(s.Add(top, s.Do(Log, total)), Dims(e.Type().dims[:3]...))
}

// SquareAttention is Attention in primitives, through which a gradient flows to every float operand.
func SquareAttention(b *Builder, a *Attrs, in []Val) []Val {
	s := newSquareAttention(b, a, in)
	p, stats := s.softmax()
	if a.Has(WithExamples) {
		stats = b.Transpose(stats)
	}
	return []Val{s.byPosition(b.MatMul(s.dropped(p), s.v, false, Float32), s.Q), stats}
}

func squareAttentionGrad(b *Builder, a *Attrs, in []Val) []Val {
	s := newSquareAttention(b, a, in)
	p, _ := s.softmax() // not from Stats, which loses the sum beside a large mask
	dOut := s.byHead(s.DOut)
	rowDot := b.Spread(b.ReduceLast(Sum, b.Mul(dOut, s.byHead(s.Out))), p)
	dBias := b.Mul(p, b.Sub(s.dropped(b.MatMul(dOut, s.v, true, Float32)), rowDot))
	dScores := b.Scale(dBias, s.scale)
	if t := s.squashed; t != nil {
		dScores = b.Mul(dScores, b.Sub(b.Like(t, 1), b.Mul(t, t)))
	}
	grads := []Val{
		s.byPosition(b.MatMul(dScores, s.k, false, Float32), s.Q),
		s.byPosition(b.MatMul(b.Transpose(dScores), s.q, false, Float32), s.K),
		s.byPosition(b.MatMul(b.Transpose(s.dropped(p)), dOut, false, Float32), s.V),
	}
	if a.Has(BiasGrad) {
		grads = append(grads, b.Cast(dBias, s.Q.Type().DType))
	}
	return grads
}

func inferAttentionGrad(a *Attrs, in []*Type) ([]Type, error) {
	grads := []Type{*in[0], *in[1], *in[2]}
	if a.Has(BiasGrad) && a.Has(WithBias) {
		grads = append(grads, Type{in[0].DType, NameAttentionOperands(a, in).Bias.Shape})
	}
	return grads, nil
}

func backThroughAttention(g *Backward) {
	operands := append(append(make([]Val, 0, 11), g.In...), g.Out[0], g.Out[1], g.Grads[0])
	a, bias := *g.Attrs, NameAttentionOperands(g.Attrs, []int{0, 1, 2, 3, 4, 5, 6, 7}[:len(g.In)]).Bias
	a.Flags |= BiasGrad.If(a.Has(WithBias) && g.Needs(bias))
	if g.Needs(0) || g.Needs(1) || g.Needs(2) || a.Has(BiasGrad) {
		grads := g.Multi(AttentionGrad, a, operands...)
		copy(g.Results, grads[:3])
		if a.Has(BiasGrad) {
			g.Results[bias] = g.Float(grads[3])
		}
	}
	if a.Has(WithSinks) && g.Needs(sinksOperand) {
		g.Results[sinksOperand] = sinksGrad(g.Builder, g.Attrs, NameAttentionOperands(g.Attrs, operands))
	}
}

func init() {
	q, kv := floats(2, 9, 4, 8), floats(2, 9, 2, 8)
	half, longer := floats(1, 16, 2, 16).as(BFloat16), floats(2, 13, 2, 8)
	const everything = Use(0xffff)
	table[Attention] = Def{
		Name: "attention", Class: Composite, Attrs: AttrWindow | AttrFloat, Flags: attentionFlags, Dims: attentionDims, CoupledMayVary: true,
		Infer: inferAttention, Uses: []Use{everything, everything, everything, everything, everything, everything},
		Grad: backThroughAttention, Decompose: attention,
		Samples: samples(
			sample(Attrs{Flags: Causal}, q, kv, kv),
			sample(Attrs{Flags: Causal}, half, half, half),
			sample(Attrs{Flags: Causal}, q, longer, longer),
			sample(Attrs{Flags: Causal, Window: 5}, q, longer, longer),
			sample(Attrs{Flags: WithBias}, q, longer, longer, floats(2, 4, 9, 13)),
			sample(Attrs{Flags: WithSpans | WithDropout}, q, kv, kv,
				ints(10, 2, 9, 2), ints(1<<30, 2, 9, 4, 2), floats().in(0.2, 0.4)),
			sample(Attrs{Flags: Causal | WithSinks, Float: 1.5}, q, kv, floats(2, 9, 2, 11), floats(4))),
	}
	// AttentionGrad's operands must come from a forward pass, so Attention's samples are its samples.
	table[AttentionGrad] = gradOp(Def{
		Name: "attention_grad", Class: Composite, Attrs: AttrWindow | AttrFloat, Flags: attentionFlags | BiasGrad, Dims: attentionDims, CoupledMayVary: true,
		Infer: inferAttentionGrad, Decompose: attentionGrad,
	})
}
