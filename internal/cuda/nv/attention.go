package nv

import "math"

// The IDs of attention's tensors. RowDots and DQSums are float32 scratch for the gradient, and need no clearing:
// one number, and Size numbers, for each query and head.
const (
	Q = iota + 1
	K
	V
	Out
	DOut
	DQ
	DK
	DV
	Stats
	RowDots
	DQSums
	Tensors
)

// Attention is softmax(Q Kᵀ Scale) V in bfloat16, or its gradient. Every address must be a multiple of 16.
type Attention struct {
	Batch, Queries, Keys, Heads, KVHeads, Size int
	Scale                                      float32
	Causal                                     bool // query i sees key j only if j <= i
	Backward                                   bool
	Strides                                    [DV + 1][3]int // by ID, over batch, head and position
}

// BuildAttention compiles a plan that needs no more than that workspace, or restores one from what Save returned.
func (dnn *CuDNN) BuildAttention(a Attention, workspace int64, saved []byte) (*Fused, error) {
	f := dnn.newFused()
	g := attentionGraph{opGraph{descriptors: &f.descriptors}, a}
	if a.Backward {
		g.backward()
	} else {
		g.forward()
	}
	f.ids, f.scalars = append(g.storedIDs, g.scalarIDs...), g.scalars
	if saved != nil {
		f.finish(attr(attrPlanJSON, typeChar, saved...), workspace)
	} else {
		f.compile(g.operations, workspace)
	}
	if f.err != nil {
		f.Destroy()
		return nil, f.err
	}
	return f, nil
}

type attentionGraph struct {
	opGraph
	Attention
}

func (g *attentionGraph) heads(id int, transposed bool) tensor {
	s := g.Strides[id]
	l := layout{[4]int{g.Batch, g.Heads, g.Queries, g.Size}, [4]int{s[0], s[1], s[2], 1}}
	if id == K || id == V || id == DK || id == DV {
		l.dims[1], l.dims[2] = g.KVHeads, g.Keys
	}
	if transposed {
		l = l.transposed()
	}
	return g.stored(id, dataBFloat16, l)
}

func (g *attentionGraph) perQuery(width int) layout {
	return dense([4]int{g.Batch, g.Heads, g.Queries, width})
}

func (g *attentionGraph) mask(scores tensor) tensor {
	if !g.Causal {
		return scores
	}
	var indices []tensor
	for _, axis := range []int{2, 3} {
		indices = append(indices, g.pointwise(g.virtual(dataInt32, scores.layout), opIndex, dataFloat, []tensor{scores},
			attr(attrPointwiseAxis, typeInt64, axis)))
	}
	seen := g.pointwise(g.virtual(dataBool, scores.layout), opAtLeast, dataBool, indices)
	return g.apply(opSelect, scores, g.scalar(float32(math.Inf(-1))), seen)
}

func (g *attentionGraph) forward() {
	square, column := g.perQuery(g.Keys), g.perQuery(1)
	scores := g.matmul(g.virtual(dataFloat, square), g.heads(Q, false), g.heads(K, true))
	scores = g.mask(g.apply(opMul, scores, g.scalar(g.Scale)))
	peak := g.reduce(g.virtual(dataFloat, column), reduceMax, scores)
	weights := g.apply(opExp, g.apply(opSub, scores, peak))
	total := g.reduce(g.virtual(dataFloat, column), reduceAdd, weights)
	g.into(g.stored(Stats, dataFloat, column), opAdd, peak, g.apply(opLog, total))
	g.matmul(g.heads(Out, false), g.into(g.virtual(dataBFloat16, square), opDiv, weights, total), g.heads(V, false))
}

func (g *attentionGraph) backward() {
	square, column := g.perQuery(g.Keys), g.perQuery(1)
	q, kT, dOut, scale := g.heads(Q, false), g.heads(K, true), g.heads(DOut, false), g.scalar(g.Scale)

	// The factor of one stands where the pattern has dropout's probability.
	dots := g.reduce(g.virtual(dataFloat, column), reduceAdd, g.apply(opMul, dOut, g.heads(Out, false)))
	dots = g.into(g.stored(RowDots, dataFloat, column), opMul, dots, g.scalar(1))

	scores := g.apply(opMul, g.matmul(g.virtual(dataFloat, square), q, kT), scale)
	weights := g.apply(opExp, g.mask(g.apply(opSub, scores, g.stored(Stats, dataFloat, column))))
	g.keyGradient(DV, weights, dOut)

	dWeights := g.matmul(g.virtual(dataFloat, square), dOut, g.heads(V, true))
	dScores := g.apply(opMul, g.apply(opMul, g.apply(opSub, dWeights, dots), weights), scale)
	g.keyGradient(DK, dScores, q)
	g.into(g.heads(DQ, false), opIdentity, g.matmul(g.stored(DQSums, dataFloat, g.perQuery(g.Size)), dScores, g.transpose(kT)))
}

// keyGradient stores xᵀy, summed over the query heads that share a key head.
func (g *attentionGraph) keyGradient(id int, x, y tensor) {
	if g.Heads == g.KVHeads {
		g.matmul(g.heads(id, false), g.transpose(x), y)
		return
	}
	perHead := g.virtual(dataBFloat16, dense([4]int{g.Batch, g.Heads, g.Keys, g.Size}))
	g.reduce(g.heads(id, false), reduceAdd, g.matmul(perHead, g.transpose(x), y))
}
