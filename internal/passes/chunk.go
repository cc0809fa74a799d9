package passes

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// chunkLogits makes logits in chunks of rows. Each chunk's loss, its gradient and the products that read that follow at
// once, so nothing is computed twice and only one chunk exists at a time. Varying rows are cut at their
// bound, and a run skips the chunks past its count.
func chunkLogits(g *ir.Graph, opts *Options) *ir.Graph {
	if opts.choice.chunks < 2 {
		return g
	}
	g = splitSlicedLogits(g)
	if opts.choice.repeatLogits {
		g = repeatLogits(g)
	}
	// Each rewrite renumbers the nodes, and adds a product for each chunk. Those keep the origin of the whole.
	type name struct {
		origin int
		late   bool
	}
	done := map[name]bool{}
	for range mostLogits {
		products := slices.DeleteFunc(logitProducts(g), func(n *ir.Node) bool { return done[name{n.Origin, isLate(n)}] })
		if len(products) == 0 {
			break
		}
		product := largestOf(products)
		done[name{product.Origin, isLate(product)}] = true
		l := findLogits(g, product)
		if l == nil {
			continue
		}
		for _, op := range l.members {
			if op != nil && op.Op == ir.MatMul {
				done[name{op.Origin, isLate(op.Node)}] = true
			}
		}
		size := chunkRows(l.rows, opts.choice.chunks)
		if wave := opts.Target.WaveRows; opts.choice.lean && size < wave && 2*size > wave && l.rows > wave {
			size = wave
		}
		for l.varies() && (size == 1 || l.rows%size == 1) { // an axis of 1 cannot vary
			size++
		}
		g, opts.choice.chunksMade = l.inChunks(g, size), max(opts.choice.chunksMade, (l.rows+size-1)/size)
	}
	return g
}

// mostLogits bounds the products that are chunked, the largest first, since each takes a pass over the graph.
const mostLogits = 64

func bySize(a, b *ir.Node) int { return cmp.Compare(a.Out[0].Of.Bytes(), b.Out[0].Of.Bytes()) }

// largestOf returns the first of the largest products.
func largestOf(products []*ir.Node) *ir.Node { return slices.MaxFunc(products, bySize) }

// repeatLogits serves a loss whose gradient depends on its value. The backward pass gets logits of its own, so that
// each pass can work in chunks.
func repeatLogits(g *ir.Graph) *ir.Graph {
	repeated := map[*ir.Value]bool{}
	products := slices.DeleteFunc(logitProducts(g), isLate)
	slices.SortStableFunc(products, func(a, b *ir.Node) int { return bySize(b, a) })
	for _, product := range products[:min(len(products), mostLogits/2)] {
		if findLogits(g, product) != nil {
			continue
		}
		repeated[product.Out[0]] = true
		for _, n := range g.Nodes[product.ID+1:] {
			if !isLate(n) && slices.ContainsFunc(n.In, func(v *ir.Value) bool { return repeated[v] }) && keepsRows(n) {
				repeated[n.Out[0]] = true
			}
		}
	}
	if len(repeated) == 0 {
		return g
	}
	isRepeated := func(v *ir.Value) bool { return repeated[v] }
	return computeAgain(g, isRepeated, isRepeated)
}

// chunkRows keeps the rows of a chunk a multiple of the products' tiles where it can.
func chunkRows(rows, chunks int) int {
	size := (rows + chunks - 1) / chunks
	for _, tile := range []int{128, 16} {
		if size >= 4*tile {
			return (size + tile - 1) / tile * tile
		}
	}
	return size
}

// chunker writes the chunks of one set of logits.
type chunker struct {
	*rewriter
	*logits
	start, end int
	pieces     map[*ir.Value][]ir.Val // a member's result in each chunk so far
	liveRows   ir.Val                 // their number, once hasRows has needed it
}

// inChunks rewrites the graph so that all members run on one chunk of rows before any runs on the next.
func (l *logits) inChunks(g *ir.Graph, size int) *ir.Graph {
	// The members move together: after whatever they need, and before whatever needs them.
	members := slices.DeleteFunc(slices.Clone(l.members), func(op *rowOp) bool { return op == nil })
	const before, among, after = 0, 1, 2
	position := func(n *ir.Node) int {
		switch {
		case l.members[n.ID] != nil:
			return among
		case n.ID > members[len(members)-1].ID || l.later[n.ID]:
			return after
		}
		return before
	}
	order := slices.Clone(g.Nodes)
	slices.SortStableFunc(order, func(a, b *ir.Node) int { return position(a) - position(b) })
	c := &chunker{rewriter: newRewriter(g), logits: l, pieces: map[*ir.Value][]ir.Val{}}
	return c.rewrite(order, func(n *ir.Node) []*ir.Value {
		if position(n) != among {
			return c.keep(n)
		}
		for ; c.start < l.rows; c.start = c.end {
			c.end = min(c.start+size, l.rows)
			for _, op := range members {
				c.addChunk(op)
			}
		}
		c.current = n
		return c.wholeResults(l.members[n.ID])
	})
}

// latest is a member's result in the last chunk so far.
func (c *chunker) latest(v *ir.Value) *ir.Value { return c.pieces[v][len(c.pieces[v])-1].(*ir.Value) }

// chunkOf is what the present chunk reads of an operand.
func (c *chunker) chunkOf(v *ir.Value, rows rowAxes) *ir.Value {
	switch {
	case c.members[v.Node.ID] != nil:
		return c.latest(v)
	case !rows.exist():
		return c.value(v)
	}
	lined := c.Reshape(c.value(v), rows.with(c.rows, v.Of.Shape))
	if c.varies() {
		return c.With(ir.Slice, ir.Attrs{Flags: ir.Piecewise, Axis: rows.to - 1, Start: c.start, End: c.end}, lined).(*ir.Value)
	}
	return c.Slice(lined, rows.to-1, c.start, c.end).(*ir.Value)
}

// sumsProducts reports whether a member is a product whose depth is the rows.
func (op *rowOp) sumsProducts() bool { return op.Op == ir.MatMul && op.cut == ir.Summed }

// addChunk runs a member on the present chunk. A result that has no rows takes in the chunks so far.
func (c *chunker) addChunk(op *rowOp) {
	c.current = op.Node
	attrs, in := op.Attrs, make([]*ir.Value, len(op.In))
	for i, v := range op.In {
		in[i] = c.chunkOf(v, op.in[i])
	}
	if op.Op.Def().Attrs&ir.AttrShape != 0 {
		lined := attrs.Shape.Rearranged(op.out[0].with(c.rows, attrs.Shape))
		attrs.Shape = lined.Piece(op.out[0].to-1, c.start, c.end)
	}
	if op.sumsProducts() {
		in, attrs.DType = in[:2], ir.Float32 // the sum is rounded once, as the whole product's was
		if c.start > 0 {
			in = append(in, c.latest(op.Out[0]))
		}
	}
	for i, result := range c.add(op.Op, &attrs, in...) {
		var piece ir.Val = result
		if !op.out[i].exist() && c.start > 0 && !op.sumsProducts() {
			piece = c.Do(map[ir.Cut]ir.Op{ir.Summed: ir.Add, ir.Maxed: ir.Max}[op.cut], c.latest(op.Out[i]), result)
			if c.varies() { // an empty chunk writes nothing, which suits only a sum that is updated in place
				piece = c.Do(ir.Select, c.Spread(c.hasRows(), piece), piece, c.latest(op.Out[i]))
			}
		}
		c.pieces[op.Out[i]] = append(c.pieces[op.Out[i]], piece)
	}
}

// hasRows tells whether the present chunk of varying rows has any that are live.
func (c *chunker) hasRows() ir.Val {
	if c.liveRows == nil {
		c.liveRows = c.SumTo(c.Full(ir.Int32, c.product.Out[0].Of.Axes(0, 1), 1), ir.Shape{})
	}
	return c.Do(ir.Less, c.Like(c.liveRows, float64(c.start)), c.liveRows)
}

// joined concatenates the chunks of a result.
func (c *chunker) joined(pieces []ir.Val, axis int) ir.Val {
	if first := pieces[0].Type(); first.IsTurned() {
		to, back := first.Uprighting()
		upright := asValues(pieces)
		for i, piece := range upright {
			upright[i] = c.permuted(piece, to)
		}
		return c.permuted(c.joined(asVals(upright), 0).(*ir.Value), back)
	}
	return c.With(ir.Concat, ir.Attrs{Flags: ir.Piecewise.If(c.varies()), Axis: axis}, pieces...)
}

// wholeResults puts a member's results together. Those that nothing reads whole are pruned.
func (c *chunker) wholeResults(op *rowOp) []*ir.Value {
	results := make([]ir.Val, len(op.Out))
	for i, v := range op.Out {
		if rows := op.out[i]; rows.exist() {
			results[i] = c.Reshape(c.joined(c.pieces[v], rows.to-1), v.Of.Shape)
		} else {
			results[i] = c.Cast(c.latest(v), v.Of.DType)
		}
	}
	if op.sumsProducts() && len(op.In) > 2 { // last, since a large total would round each chunk's share
		results[0] = c.Add(c.value(op.In[2]), results[0])
	}
	return asValues(results)
}
