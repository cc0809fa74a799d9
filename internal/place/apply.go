package place

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// localOp is an op as this rank runs it.
type localOp struct {
	*method
	mesh    *Mesh
	op      ir.Op
	attrs   ir.Attrs
	types   []*ir.Type // of the whole operands
	results []ir.Type  // and results
}

// Apply implements engine.Layout.
func (l *Layout) Apply(in *engine.Context, op ir.Op, a *ir.Attrs, operands []*engine.Value) ([]*engine.Value, func(*ir.Backward)) {
	c := l.mesh.on(in)
	if op == ir.Attention {
		if s := c.sharingOf(a, operands); s.copies > 0 {
			out, _ := ir.Infer(op, a, typesOf(operands))
			return []*engine.Value{c.withSharedHeads(a, operands, s), value(c.Full(out[1].DType, out[1].Shape, 0))}, nil
		}
		if spare := c.spareHeads(a, operands[0]); spare > 0 {
			return c.withSpareHeads(a, operands, spare), nil
		}
		c.repeatKeys(operands)
	}
	types, now := typesOf(operands), make([]*Layout, len(operands))
	for i, v := range operands {
		c.compare(v)
		now[i] = c.layoutOf(v)
	}
	out, _ := ir.Infer(op, a, types) // the engine has checked them
	o := &localOp{c.methodFor(op, a, types, now, out), c.Mesh, op, *a, types, out}
	o.localiseAttrs()
	if !c.Taping() && o.endsPass() {
		c.compareSeen()
	}
	if o.across && op == ir.CrossEntropy {
		return c.crossEntropy(o, operands[0], operands[1]), nil
	}
	results := make([]*engine.Value, len(out))
	c.NoGrad(func() {
		for i, local := range c.run(o, c.before(o, ir.Feeds).bring(operands, o.in)) {
			results[i] = c.finish(local, o, i)
		}
	})
	if o.inGrads == nil {
		return results, nil
	}
	session := in.Session()
	return results, func(g *ir.Backward) { o.mesh.on(session.Context()).gradients(o, g) }
}

func typesOf(values []*engine.Value) []*ir.Type {
	types := make([]*ir.Type, len(values))
	for i, v := range values {
		types[i] = v.Type()
	}
	return types
}

// before returns the context that moves an op's operands, whose moves have a flag if the op is a product.
func (c context) before(o *localOp, flag ir.Flags) context {
	c.flags = flag.If(o.op == ir.MatMul || o.op == ir.GroupedMatMul || isFP8Product(o.op))
	return c
}

// localiseAttrs changes the attributes that speak of whole tensors.
func (o *localOp) localiseAttrs() {
	switch a := &o.attrs; {
	case o.op.Def().Attrs&ir.AttrDType != 0:
		a.DType = o.out[0].stores(a.DType)
	case o.op.Def().Attrs&ir.AttrShape != 0:
		a.Shape = o.mesh.localShape(o.out[0].cuts, &a.Shape)
	case o.op == ir.Slice && !a.Has(ir.FixesSize):
		own := o.mesh.own(o.in[0].cuts, &o.types[0].Shape, a.Axis)
		a.Start, a.End = own.Below(a.Start), own.Below(a.End)
	}
}

// bring returns this rank's parts of operands in some layouts. Terms are added up once, for all their readers. The tape saves
// a part that has only changed its axis as it now is, and one that has grown as it was, to gather it again.
func (c context) bring(operands []*engine.Value, layouts []*Layout) []ir.Val {
	parts := make([]ir.Val, len(operands))
	for i, v := range operands {
		from, to := c.layoutOf(v), layouts[i]
		parts[i] = c.partIn(v, to)
		adds, turns, grows := false, false, false
		for dim, k := range from.cuts {
			next := to.cuts[dim]
			adds = adds || k.kind == terms && next.kind != terms
			turns = turns || k.kind == pieces && !k.equal(next)
			grows = grows || k.kind == pieces && next.kind != pieces
		}
		switch {
		case adds && !grows:
			c.Become(v, c.join(parts[i], v.Type(), to))
		case turns && !grows && !from.firm:
			operands[i] = c.Moved(v, c.join(parts[i], v.Type(), to))
		}
	}
	return parts
}

// run applies the op to this rank's parts.
func (c context) run(o *localOp, in []ir.Val) []ir.Val {
	switch {
	case o.sharesMaxima():
		return slices.Clone(c.agreeing(o).Multi(o.op, o.attrs, in...))
	case !o.across:
		return slices.Clone(c.Multi(o.op, o.attrs, in...))
	case o.op == ir.Gather:
		index, isOwn := c.ownIndex(o, in[1], o.attrs.Axis)
		return []ir.Val{c.Mask(isOwn, c.With(ir.Gather, o.attrs, in[0], index))}
	}
	return slices.Clone(c.drawing(o).Multi(o.op, o.attrs, in...))
}

// finish makes a result of the local op one of the whole. No maximum is left for later, and nor is a sum that is one number:
// a rank may want to read its loss alone.
func (c context) finish(local ir.Val, o *localOp, result int) *engine.Value {
	of, from, to := &o.results[result], o.out[result], o.out[result]
	if result == 0 {
		to = o.final
	}
	for dim, k := range to.cuts {
		if k.kind == terms && (k.by != ir.RankSum || of.Elements() == 1) {
			to = to.with(dim, cut{})
		}
	}
	return c.join(c.move(c.Cast(local, from.stores(of.DType)), &of.Shape, from.cuts, to.cuts), of, to)
}

// gradients applies the op's rule to the parts that the op ran on. By the chain rule, a part of an operand gets its part of the
// gradient, and an operand that every rank used whole gets a term from each.
func (c context) gradients(o *localOp, g *ir.Backward) {
	c.compareSeen()
	parts := func(values []ir.Val, layouts []*Layout, flag ir.Flags) []ir.Val {
		local := make([]ir.Val, len(values))
		for i, v := range values {
			if v != nil {
				local[i] = c.before(o, flag).partIn(value(v), layouts[i])
			}
		}
		return local
	}
	for i, grad := range g.Grads {
		if grad != nil {
			g.Grads[i] = c.varyingAs(value(grad), &o.results[i].Shape)
		}
	}
	local := &ir.Backward{
		Builder: g.Builder, Attrs: &o.attrs, Want: slices.Clone(g.Want), Results: make([]ir.Val, len(g.Results)),
		Grads: parts(g.Grads, o.outGrads, ir.Feeds), In: parts(g.In, o.in, ir.Again), Out: parts(g.Out, o.out, ir.Again),
	}
	for i, t := range g.Types {
		local.Types = append(local.Types, &ir.Type{DType: t.DType, Shape: c.localShape(o.in[i].cuts, &t.Shape)})
		if g.Needs(i) {
			local.Want[i] = o.inGrads[i].stores(g.Want[i])
		}
	}
	switch {
	case o.sharesMaxima():
		local.Builder = c.agreeing(o)
	case !o.across:
	case o.op == ir.Gather:
		index, isOwn := c.ownIndex(o, local.In[1], o.attrs.Axis)
		local.In[1], local.Grads[0] = index, c.Mask(isOwn, local.Grads[0])
	default:
		local.Builder = c.drawing(o)
	}
	o.op.Def().Grad(local)
	for i, grad := range local.Results {
		if grad != nil && g.Needs(i) {
			g.Results[i] = c.join(grad, &ir.Type{DType: g.Want[i], Shape: g.Types[i].Shape}, o.inGrads[i])
		}
	}
}
