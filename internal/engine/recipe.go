package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// recipe says how the backward pass can get a value again, so that it need not be saved. It replays ops and calls no
// user code, so hooks fire once and random draws repeat.
type recipe struct {
	op    ir.Op // ir.NoOp fetches the loan
	attrs *ir.Attrs
	site  *ir.Site
	in    []*Value // as save returns them
	// loan is set if the value is borrowed, or a view or a cast of one.
	loan    *Loan
	always  bool // the value is a widened parameter, or a view or a cast of one, which is never saved
	holder  *Node
	results []*Value // while the backward pass is within the holder
}

// writeRecipe gives an op's results a recipe, if it is in a checkpointed region or only views a gathered parameter.
func (c *Context) writeRecipe(done *applied, in []*Value) {
	var r *recipe
	switch op := done.op; {
	case (op.IsView() || op == ir.Cast) && in[0].recipe != nil && in[0].recipe.loan != nil:
		r = &recipe{in: []*Value{in[0].recipeOnly()}, loan: in[0].recipe.loan, holder: in[0].recipe.holder}
		r.loan.adopt(&done.results[0])
	case (op.IsView() || op == ir.Cast) && in[0].recipe != nil && in[0].recipe.always:
		r = &recipe{in: []*Value{in[0].recipeOnly()}, always: true, holder: in[0].recipe.holder}
	case c.region != nil && !c.noGrad && (!op.IsCollective() || c.repeats) && (c.Keeps == nil || !c.Keeps(op, &done.results[0])):
		r = &recipe{in: make([]*Value, len(in)), holder: c.region}
		for i, v := range in {
			r.in[i] = c.save(c.region, v)
			if r.in[i].recipe == nil {
				c.region.Saved = append(c.region.Saved, r.in[i])
			}
		}
	default:
		return
	}
	r.op, r.attrs, r.site = done.op, done.attrs, done.site
	for i := range done.results {
		done.results[i].recipe, done.results[i].portion = r, int32(i)
	}
}

// recipeOnly is a handle that has only v's recipe.
func (v *Value) recipeOnly() *Value {
	return &Value{of: v.of, session: v.session, part: v.part, recipe: v.recipe, portion: v.portion, origin: v.origin, version: v.version}
}

// save returns what a node keeps of v for the backward pass.
func (c *Context) save(n *Node, v *Value) *Value {
	if p := v.origin; p != nil && v.node == nil && v.version != c.versionOf(&p.variable.Cell) {
		return v.Hold() // an old value that takes no gradient is plain data
	}
	r := v.recipe
	if r != nil && (r.always || r.loan != nil && r.loan.fetchAgain || r.loan == nil && r.holder == c.region) {
		if r.holder != n && !slices.ContainsFunc(n.Edges[n.Operands:], func(e Edge) bool { return e.Node == r.holder }) {
			n.Edges = append(n.Edges, Edge{Node: r.holder})
		}
		return v.recipeOnly()
	}
	var saved *Value
	if v.trace != nil && n != c.region { // only n reaches it, and that lies in the trace's memory too
		saved = v.holdIn(&v.trace.saved.Take(1)[0])
	} else {
		saved = v.Hold()
	}
	saved.origin, saved.version = v.origin, v.version
	return saved
}

// Unpack returns a saved value's data.
func (c *Context) Unpack(saved *Value) *Value {
	if p := saved.origin; p != nil && c.versionOf(&p.variable.Cell) != saved.version {
		c.FailOn("read a saved tensor", nil, "%s has changed since the forward pass", p.Name())
	}
	r := saved.recipe
	if r == nil {
		return saved
	}
	if r.results == nil {
		r.results = c.replay(r)
		r.holder.replayed = append(r.holder.replayed, r)
	}
	if r.op == ir.NoOp && saved.part != nil { // a loan has this rank's piece of a parameter
		return c.Join(r.results[saved.portion], saved.of.Shape, saved.part.layout)
	}
	return r.results[saved.portion]
}

// replay rebuilds values that autograd did not save, by repeating r's op or fetch. It runs no user's code. The caller
// drops the results.
func (c *Context) replay(r *recipe) (results []*Value) {
	if r.op == ir.NoOp {
		return r.loan.Lender.Fetch(c)
	}
	in := make([]*Value, len(r.in))
	for i, saved := range r.in {
		// The barrier keeps the compiler from finding that the forward pass has already done this.
		in[i] = c.Unpack(saved)
		if saved.recipe == nil {
			in[i] = &c.apply(ir.Barrier, &ir.Attrs{}, in[i])[0]
		}
	}
	site, phase := c.site, c.phase
	c.phase = ir.Recompute
	if r.site != nil {
		c.site = r.site
	}
	replayed := c.apply(r.op, r.attrs, in...)
	c.site, c.phase = site, phase
	for i := range replayed {
		results = append(results, replayed[i].Hold())
	}
	return results
}

// DropReplayed frees what the backward pass has computed again within a holder.
func (n *Node) DropReplayed() {
	for _, r := range n.replayed {
		for _, v := range r.results {
			v.Drop()
		}
		r.results = nil
	}
	n.replayed = nil
}

// Checkpoint calls f and saves only what it reads from outside. The backward pass computes the rest again.
func (c *Context) Checkpoint(f func() []*Value) []*Value {
	if c.noGrad || c.region != nil {
		return f()
	}
	holder := c.newHolder()
	return c.Scoped(func() []*Value {
		c.region = holder
		return f()
	})
}

// Repeating calls f, whose collectives a checkpointed region repeats, as it does other ops, and does not save. The backward pass of
// every member must need their results at the same point.
func (c *Context) Repeating(f func()) { c.Within(func() { c.repeats = true; f() }) }

// InCheckpoint reports whether the goroutine is within Checkpoint.
func (c *Context) InCheckpoint() bool { return c.region != nil }
