package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

// applied is an op that has been recorded or run. Nothing changes its attributes or its site afterwards.
type applied struct {
	op      ir.Op
	attrs   *ir.Attrs
	site    *ir.Site // nil in eager mode
	results []Value
	rule    func(*ir.Backward) // if not nil, it stands in for the op's gradient rule
}

// Emit implements ir.Emitter.
func (c *Context) Emit(op ir.Op, a *ir.Attrs, in, out []ir.Val) []ir.Val {
	var few [10]*Value
	operands := slices.Grow(few[:0], len(in))
	for _, v := range in {
		operands = append(operands, v.(*Value))
	}
	results := c.apply(op, a, operands...)
	for i := range results {
		out = append(out, &results[i])
	}
	return out
}

// apply records or runs an op, and tapes it.
func (c *Context) apply(op ir.Op, a *ir.Attrs, in ...*Value) []Value {
	all, varies, inParts := lineage(0), a.Shape.Varies(), false
	for _, v := range in {
		if v.session != c.session || v.gone != present || v.trace != nil && v.trace != c.trace || v.Tag != nil {
			c.Use(op.String(), v)
		}
		all, varies, inParts = all|v.lineage, varies || v.of.Varies(), inParts || v.part != nil
	}
	standsIn := c.Stager != nil && c.standsIn(in)
	if varies && !c.canVary(op, a, in, inParts || standsIn) {
		return c.applyOtherwise(op, *a, slices.Clone(in))
	}
	if standsIn {
		return c.applyElsewhere(op, a, in)
	}
	if w := c.session.watcher.Load(); w != nil {
		(*w).CheckOp(c)
	}
	var done applied
	if inParts {
		done = c.applyInParts(op, *a, in)
		if done.results[0].node != nil { // it is taped already
			return done.results
		}
	} else if c.Recording() {
		r, results := c.trace.apply(c, op, a, in)
		done.op, done.attrs, done.site, done.results = op, r.Attrs, r.Site, results
		if varies {
			done.attrs = c.trace.counts.TrueAttrs(done.attrs)
		}
	} else {
		done = c.runEagerly(op, a, in, nil)
		for i := range done.results {
			c.own(&done.results[i])
		}
	}
	if len(done.results) == 0 {
		return nil
	}
	if c.Stager != nil {
		for i := range done.results {
			c.follow(&done.results[i], in...)
		}
	}
	result := &done.results[0]
	result.lineage = all
	if all >= ofMean || a.Ranks != nil {
		c.descend(op, result, in, all)
	}
	if result.of.DType.IsInt() {
		result.indexRange = c.inferRange(&done, in)
	}
	if op.IsView() || op == ir.Cast {
		x := in[0]
		result.origin, result.version = x.origin, x.version
		result.float32Grad = ir.IsNarrow(result.of.DType) && (x.float32Grad || x.origin != nil)
	}
	if c.region != nil || len(in) > 0 && in[0].recipe != nil {
		c.writeRecipe(&done, in)
	}
	if !c.noGrad {
		c.tape(&done, in)
	}
	return done.results
}

func typesOf(values []*Value) []*ir.Type {
	types := make([]*ir.Type, len(values))
	for i, v := range values {
		types[i] = v.of
	}
	return types
}

// infer returns the types of an op's results, and fails with the user's line if the operands do not suit it.
func (c *Context) infer(op ir.Op, a *ir.Attrs, in []*Value) []ir.Type {
	out, err := ir.Infer(op, a, typesOf(in))
	if err != nil {
		c.FailOn(op.String(), in, "%w", err)
	}
	return out
}

// Check fails as applying the op would, if the operands do not suit it.
func (c *Context) Check(op ir.Op, a *ir.Attrs, in []ir.Val) {
	operands := make([]*Value, len(in))
	for i, v := range in {
		operands[i] = v.(*Value)
		if v.Type().Varies() { // the op would pin it, not fail
			fixed := *operands[i]
			fixed.of, operands[i] = new(v.Type().Fixed()), &fixed
		}
	}
	c.infer(op, a, operands)
}

// Convert is the builder's Cast, except that it reads a parameter's own narrow copy instead of making another.
func (c *Context) Convert(v *Value, dtype ir.DType) *Value {
	if v.of.DType == dtype {
		return v
	}
	p := v.origin
	isStored := p != nil && v.of == p.variable.of && v.recipe == nil && v.version == c.versionOf(&p.variable.Cell)
	if isStored && ir.IsNarrow(dtype) && ir.Trains(dtype) && !c.IsElsewhere() {
		c.Use("cast", v)
		var narrow *Value
		c.Unstaged(func() { narrow = c.narrowed(p, dtype) })
		c.follow(narrow, v)
		narrow.origin, narrow.version, narrow.float32Grad = p, v.version, true
		if !c.noGrad {
			c.Attach(narrow, v.node, v.result)
		}
		return narrow
	}
	return c.Cast(v, dtype).(*Value)
}

// For returns the context for an op on the operands, none of which may be nil.
func For(op string, operands ...*Value) *Context {
	for _, v := range operands {
		if v == nil || v.session == nil {
			fault.Fail(op, "a tensor is nil, or was not made by a session")
		}
	}
	return operands[0].session.Context()
}

// Guard calls f and returns its *Error. Within a compiled call the error passes on to that call, which must fail whole.
func (s *Session) Guard(f func()) error {
	if c := s.boundContext(); c != nil && c.trace != nil {
		f()
		return nil
	}
	return fault.Catch(f)
}
