package nv

import "math"

// The IDs of attention's tensors. Those from RowDots to DVByHead are scratch for the gradient, and need no clearing.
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
	RowDots  // float32, laid out as Stats
	DQSums   // float32: dense, or laid out as DQ if Packed
	DKByHead // if Packed and grouped, bfloat16 for each query head, laid out as DK with positions a group's size further apart
	DVByHead
	QueryLengths // if Padded, an int32 for each element of the batch
	KeyLengths
	// Offsets+id, for an id from Q to Stats, is int64 if Packed: the element at which each example starts, and then the end.
	Offsets
	Tensors = Offsets + Stats + 1
)

// Attention is softmax(Q Kᵀ Scale) V in bfloat16, or its gradient. Every address must be a multiple of 16.
type Attention struct {
	Batch, Queries, Keys, Heads, KVHeads, Size int
	Scale                                      float32
	Causal                                     bool // query i sees key j only if j <= i
	Window                                     int  // if not zero, it does only if j > i-Window
	Backward                                   bool
	// Packed makes the batch's elements examples that lie end to end. Queries and Keys then bound their lengths.
	Packed  bool
	Strides [Stats + 1][3]int // by ID, over batch, head and position
}

// Padded reports whether the plan reads lengths. Up to release 9.15.0, a gradient over a number of keys that is not a
// multiple of 128 is right only with them.
func (a Attention) Padded() bool { return a.Packed || a.Backward && a.Keys%128 != 0 }

// BuildAttention compiles a plan that needs no more than that workspace, or restores one from what Save returned.
func (h Handle) BuildAttention(a Attention, workspace int64, saved []byte) (*Fused, error) {
	f := h.newFused(nil)
	g := attentionGraph{opGraph: opGraph{descriptors: &f.descriptors}, Attention: a, release: h.Release()}
	g.declareLengths()
	if a.Backward {
		g.backward()
	} else {
		g.forward()
	}
	f.ids, f.scalars = append(g.storedIDs, g.scalarIDs...), g.scalars
	if saved != nil {
		f.finish(attr(attrPlanJSON, typeChar, saved...), workspace)
	} else {
		f.compile(f.graphOf(h, g.operations...), workspace)
	}
	return f.orError()
}

// attentionGraph writes the patterns that cuDNN's engines match. An equivalent graph may match none, or a slow one.
type attentionGraph struct {
	opGraph
	Attention
	release                  int
	queryLengths, keyLengths tensor
	offsets                  [Stats + 1]descriptor
}

func (g *attentionGraph) declareLengths() {
	if g.Padded() {
		g.queryLengths = g.stored(QueryLengths, dataInt32, dense([4]int{g.Batch, 1, 1, 1}))
		g.keyLengths = g.stored(KeyLengths, dataInt32, dense([4]int{g.Batch, 1, 1, 1}))
	}
}

// layoutOf is that of a tensor from Q to Stats.
func (g *attentionGraph) layoutOf(id int) layout {
	if g.Packed && g.offsets[id] == 0 {
		g.offsets[id] = g.stored(Offsets+id, dataInt64, dense([4]int{g.Batch + 1, 1, 1, 1})).descriptor
	}
	s := g.Strides[id]
	l := layout{[4]int{g.Batch, g.Heads, g.Queries, g.Size}, [4]int{s[0], s[1], s[2], 1}, g.offsets[id]}
	switch id {
	case K, V, DK, DV:
		l.dims[1], l.dims[2] = g.KVHeads, g.Keys
	case Stats:
		l.dims[3] = 1
	}
	return l
}

func (g *attentionGraph) heads(id int) tensor { return g.stored(id, dataBFloat16, g.layoutOf(id)) }

func (g *attentionGraph) transposedHeads(id int) tensor {
	return g.stored(id, dataBFloat16, g.layoutOf(id).transposed())
}

func (g *attentionGraph) perQuery(width int) layout {
	return dense([4]int{g.Batch, g.Heads, g.Queries, width})
}

// sized tells a product which of its sizes count queries and keys.
func (g *attentionGraph) sized(queries, keys int) []attribute {
	if !g.Padded() {
		return nil
	}
	return []attribute{link(queries, g.queryLengths.descriptor), link(keys, g.keyLengths.descriptor)}
}

// pairs multiplies each query's row of x by each key's column of yT.
func (g *attentionGraph) pairs(x, yT tensor) tensor {
	return g.matmul(g.virtual(dataFloat, g.perQuery(g.Keys)), x, yT, g.sized(attrMatmulM, attrMatmulN)...)
}

// indices gives each score's query and key.
func (g *attentionGraph) indices(scores tensor, data int32) (query, key tensor) {
	along := func(axis int) tensor {
		return g.pointwise(g.virtual(data, scores.layout), opIndex, data, []tensor{scores}, attr(attrPointwiseAxis, typeInt64, axis))
	}
	return along(2), along(3)
}

func (g *attentionGraph) condition(mode int32, x, y tensor) tensor {
	return g.pointwise(g.virtual(dataBool, x.layout), mode, dataBool, []tensor{x, y})
}

func (g *attentionGraph) keepWhere(seen, scores tensor) tensor {
	hidden := float32(math.Inf(-1))
	if g.release < 91000 { // what NVIDIA's frontend gives those releases
		hidden = -math.MaxFloat32
	}
	return g.apply(opSelect, scores, g.scalar(hidden), seen)
}

func (g *attentionGraph) maskPadding(scores tensor) tensor {
	if !g.Padded() {
		return scores
	}
	query, key := g.indices(scores, dataInt32)
	return g.keepWhere(g.condition(opAnd, g.condition(opBelow, query, g.queryLengths), g.condition(opBelow, key, g.keyLengths)), scores)
}

func (g *attentionGraph) maskBand(scores tensor) tensor {
	if g.Causal {
		query, key := g.indices(scores, dataInt32)
		scores = g.keepWhere(g.condition(opAtLeast, query, key), scores)
	}
	if g.Window > 0 {
		query, key := g.indices(scores, dataFloat)
		scores = g.keepWhere(g.condition(opAbove, g.apply(opAdd, key, g.scalar(float32(g.Window))), query), scores)
	}
	return scores
}

func (g *attentionGraph) forward() {
	square, column := g.perQuery(g.Keys), g.perQuery(1)
	scores := g.maskBand(g.maskPadding(g.apply(opMul, g.pairs(g.heads(Q), g.transposedHeads(K)), g.scalar(g.Scale))))
	peak := g.reduce(g.virtual(dataFloat, column), reduceMax, scores)
	weights := g.apply(opExp, g.apply(opSub, scores, peak))
	total := g.reduce(g.virtual(dataFloat, column), reduceAdd, weights)
	g.into(g.stored(Stats, dataFloat, g.layoutOf(Stats)), opAdd, peak, g.apply(opLog, total))
	g.matmul(g.heads(Out), g.into(g.virtual(dataBFloat16, square), opDiv, weights, total), g.heads(V), g.sized(attrMatmulM, attrMatmulK)...)
}

func (g *attentionGraph) backward() {
	q, kT, dOut, scale := g.heads(Q), g.transposedHeads(K), g.heads(DOut), g.scalar(g.Scale)

	// The factor of one stands where the pattern has dropout's probability.
	dots := g.reduce(g.virtual(dataFloat, g.perQuery(1)), reduceAdd, g.apply(opMul, dOut, g.heads(Out)))
	dots = g.into(g.stored(RowDots, dataFloat, g.layoutOf(Stats)), opMul, dots, g.scalar(1))

	scores := g.apply(opSub, g.maskPadding(g.apply(opMul, g.pairs(q, kT), scale)), g.stored(Stats, dataFloat, g.layoutOf(Stats)))
	if g.release < 91000 { // NVIDIA's frontend works round a fault of those releases so
		scores = g.maskPadding(scores)
	}
	weights := g.apply(opExp, g.maskBand(scores))
	g.keyGradient(DV, DVByHead, weights, dOut)

	dScores := g.apply(opMul, g.apply(opMul, g.apply(opSub, g.pairs(dOut, g.transposedHeads(V)), dots), weights), scale)
	g.keyGradient(DK, DKByHead, dScores, q)
	sums := g.perQuery(g.Size)
	if g.Packed {
		sums = g.layoutOf(DQ)
	}
	g.into(g.heads(DQ), opIdentity, g.matmul(g.stored(DQSums, dataFloat, sums), dScores, g.transpose(kT), g.sized(attrMatmulM, attrMatmulK)...))
}

// keyGradient stores xᵀy, summed over the query heads that share a key head.
func (g *attentionGraph) keyGradient(id, byHeadID int, x, y tensor) {
	var byHead tensor
	switch group := g.Heads / g.KVHeads; {
	case group == 1:
		byHead = g.heads(id)
	case g.Packed: // cuDNN multiplies the offsets by the group's size itself
		l := g.layoutOf(id)
		l.dims[1], l.strides[0], l.strides[2] = g.Heads, group*l.strides[0], group*l.strides[2]
		byHead = g.stored(byHeadID, dataBFloat16, l)
	default:
		byHead = g.virtual(dataBFloat16, dense([4]int{g.Batch, g.Heads, g.Keys, g.Size}))
	}
	g.matmul(byHead, g.transpose(x), y, g.sized(attrMatmulK, attrMatmulM)...)
	if g.Heads != g.KVHeads {
		g.reduce(g.heads(id), reduceAdd, byHead)
	}
}
