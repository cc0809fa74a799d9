package autograd

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// gradientWalk is a backward pass whose ops are taped like any others, so that its results have gradients in turn. It changes no
// parameter and frees nothing. What a node has saved has no tape of its own, so each value is tied again to where it came from.
type gradientWalk struct {
	*engine.Context
	inRules *ir.Builder // it applies ops through Emit
	root    *engine.Value
	leads   map[*engine.Node]bool // its gradient reaches one that is wanted
	grads   map[engine.Edge]*engine.Value
	forOp   ir.Op // the op whose rule is running
}

const gradientsOp = "gradients"

// Gradients returns the gradient of the sum of root's elements with respect to each of the wanted tensors.
func Gradients(c *engine.Context, root *engine.Value, wanted []*engine.Value) []*engine.Value {
	for _, v := range append([]*engine.Value{root}, wanted...) {
		c.Use(gradientsOp, v)
		if v.Node() == nil {
			c.FailOn(gradientsOp, []*engine.Value{v}, "no gradient flows back from the tensor; call RequireGrad on an input before its first use")
		}
	}
	if c.Stager != nil || c.InBackward() || c.InCheckpoint() {
		c.FailOn(gradientsOp, []*engine.Value{root}, "they cannot be taken within a pipeline, a backward pass or a recomputed region")
	}
	return c.Scoped(func() (results []*engine.Value) {
		w := &gradientWalk{Context: c, root: root, leads: map[*engine.Node]bool{}, grads: map[engine.Edge]*engine.Value{}}
		w.inRules = &ir.Builder{Emitter: w}
		nodes := w.plan(wanted)
		defer func() {
			for _, n := range nodes {
				n.DropReplayed()
			}
		}()
		slices.Reverse(nodes)
		c.WithAutocast(ir.Invalid, func() {
			w.deliver(root.Edge(), c.Full(root.Edge().DType, root.Type().Shape, 1))
			for _, n := range nodes {
				if w.leads[n] {
					w.visit(n)
				}
			}
		})
		for _, v := range wanted {
			grad := w.grads[engine.Edge{Node: v.Node(), Result: v.Edge().Result}]
			if grad == nil {
				c.FailOn(gradientsOp, []*engine.Value{root, v}, "the first tensor does not depend on the second; each Param.Tensor is a tensor of its own")
			}
			results = append(results, c.With(ir.Reshape, ir.Attrs{Shape: grad.Type().Shape}, grad).(*engine.Value))
		}
		return results
	})
}

// plan lists the nodes behind the root in the program's order, and finds those on the way to a wanted tensor.
func (w *gradientWalk) plan(wanted []*engine.Value) []*engine.Node {
	nodes, _ := w.Session().Reachable([]*engine.Value{w.root}, 0, 0)
	slices.SortFunc(nodes, func(x, y *engine.Node) int { return cmp.Compare(x.Sequence, y.Sequence) })
	first := ^uint64(0)
	for _, v := range wanted {
		w.leads[v.Node()], first = true, min(first, v.Node().Sequence)
	}
	isFreed := func(e engine.Edge) bool { return e.Node != nil && e.Node.Released }
	freed := w.root.Node().Released
	for _, n := range nodes {
		freed = freed || n.Sequence > first && slices.ContainsFunc(n.Edges, isFreed)
		if w.passesOn(n) {
			w.leads[n] = true
		}
	}
	if freed {
		w.FailOn(gradientsOp, []*engine.Value{w.root}, "what the forward pass saved has been freed, by a backward pass or at the end of its scope")
	}
	return nodes
}

func (w *gradientWalk) passesOn(n *engine.Node) bool {
	return slices.ContainsFunc(n.Edges[:n.Operands], func(e engine.Edge) bool { return w.leads[e.Node] })
}

func (w *gradientWalk) deliver(to engine.Edge, grad ir.Val) {
	if grad.Type().Varies() && !to.Of.Varies() {
		grad = w.Pin("a gradient", grad.(*engine.Value))
	}
	grad = w.Cast(grad, to.DType)
	key := engine.Edge{Node: to.Node, Result: to.Result}
	if old := w.grads[key]; old != nil && old.Type().DType != to.DType {
		grad = w.Add(w.Float(old), w.Float(grad))
	} else if old != nil {
		grad = w.Add(old, grad)
	}
	w.grads[key] = grad.(*engine.Value)
}

// visit runs a node's hooks, and passes its gradients on. Every later node has been visited.
func (w *gradientWalk) visit(n *engine.Node) {
	for _, hook := range n.Hooks {
		key := engine.Edge{Node: n, Result: hook.Result}
		if grad := w.grads[key]; grad != nil {
			changed := cmp.Or(hook.F(grad), grad)
			if !changed.Type().SameSize(&grad.Type().Shape) {
				w.FailOn("gradient hook", []*engine.Value{grad}, "the hook returned %s", changed.Type())
			}
			w.grads[key] = w.Cast(changed, grad.Type().DType).(*engine.Value)
		}
	}
	grads := make([]*engine.Value, n.Outputs)
	for i := range grads {
		grads[i] = w.grads[engine.Edge{Node: n, Result: int32(i)}]
	}
	if !w.passesOn(n) || !slices.ContainsFunc(grads, func(v *engine.Value) bool { return v != nil }) {
		return
	}
	if n.Stale != nil {
		w.FailOn(gradientsOp, []*engine.Value{w.root}, "the forward pass used a tensor that was read from %s before that last changed", n.Stale.Name())
	}
	w.At(n.Site, func() {
		results := grads // a leaf passes its gradient on as it is
		w.forOp = n.Op
		switch {
		case n.Backward != nil:
			results = w.ofFunction(n, grads)
		case n.Param == nil:
			results = w.ofOp(n, grads)
		}
		for i, e := range n.Edges[:n.Operands] {
			if w.leads[e.Node] && results[i] != nil {
				w.deliver(e, results[i])
			}
		}
	})
}

func (w *gradientWalk) refuse(op, why string) {
	w.FailOn(op, nil, "it has no second derivative%s", why)
}

func (w *gradientWalk) ofOp(n *engine.Node, grads []*engine.Value) []*engine.Value {
	if n.Rule != nil || slices.ContainsFunc(n.Saved, func(v *engine.Value) bool { return v != nil && v.Layout() != nil }) {
		w.refuse(n.Op.String(), " on tensors that are cut over a mesh")
	}
	saved := func(i int, to engine.Edge) ir.Val {
		if i >= len(n.Saved) || n.Saved[i] == nil {
			return nil
		}
		v := w.Tied(n.Saved[i], to)
		return w.Cast(v, typeInRule(v.Type()).DType)
	}
	g := &ir.Backward{Builder: w.inRules, Attrs: n.Attrs, Results: make([]ir.Val, n.Operands), Grads: make([]ir.Val, n.Outputs)}
	for i, e := range n.Edges[:n.Operands] {
		want := ir.Invalid
		if w.leads[e.Node] {
			want = e.DType
		}
		g.In, g.Types, g.Want = append(g.In, saved(i, e)), append(g.Types, typeInRule(e.Of)), append(g.Want, want)
	}
	for i, grad := range grads {
		g.Out = append(g.Out, saved(n.Operands+i, engine.Edge{Node: n, Result: int32(i)}))
		if grad != nil {
			g.Grads[i] = grad
		}
	}
	if def := n.Op.Def(); hasStatistics(def, n.Outputs) { // no gradient flows through those, so they are computed again
		in := slices.DeleteFunc(slices.Clone(g.In), func(v ir.Val) bool { return v == nil })
		copy(g.Out[1:], w.decomposed(n.Op, n.Attrs, in)[1:])
	}
	n.Op.Def().Grad(g)
	results := make([]*engine.Value, n.Operands)
	for i, grad := range g.Results {
		results[i], _ = grad.(*engine.Value)
	}
	return results
}

// hasStatistics reports whether an op has further results, which only its own gradient reads.
func hasStatistics(def *ir.Def, results int) bool {
	return results > 1 && def.Class == ir.Composite && !def.AllDifferentiable
}

func (w *gradientWalk) decomposed(op ir.Op, a *ir.Attrs, in []ir.Val) []ir.Val {
	if op.Def().Decompose == nil {
		w.refuse(w.forOp.String(), "")
	}
	return op.Def().Decompose(&ir.Builder{Emitter: w}, new(*a), slices.Clone(in))
}

// Emit implements ir.Emitter. It applies the ops of a rule, and decomposes those that some gradient would not pass through.
func (w *gradientWalk) Emit(op ir.Op, a *ir.Attrs, in, out []ir.Val) []ir.Val {
	if def := op.Def(); (def.Class == ir.Composite || def.Class == ir.Library) && w.Taping() &&
		slices.ContainsFunc(in, func(v ir.Val) bool { return v.(*engine.Value).NeedsGrad() }) {
		types := make([]*ir.Type, len(in))
		for i, v := range in {
			types[i] = new(v.Type().Fixed())
		}
		if results, err := ir.Infer(op, a, types); err == nil && results[0].DType.IsFloat() && (def.Grad == nil || hasStatistics(def, len(results))) {
			return append(out, w.decomposed(op, a, in)...)
		}
	}
	return w.Context.Emit(op, a, in, out)
}

// ofFunction calls a user's rule. Only its operands and results have a tape, so it may have saved no other floats.
func (w *gradientWalk) ofFunction(n *engine.Node, grads []*engine.Value) []*engine.Value {
	if n.FirstOrder != "" {
		w.refuse(n.FirstOrder, "")
	}
	saved := make([]*engine.Value, len(n.Saved))
	for i, v := range n.Saved {
		var to engine.Edge
		switch role := n.SavedRoles[i]; {
		case role >= n.Operands:
			to = engine.Edge{Node: n, Result: int32(role - n.Operands)}
		case role >= 0:
			to = n.Edges[role]
		case v.Type().DType.IsFloat() && n.Note == nil && w.Taping():
			w.refuse("custom function", ", since it saves floats that are neither its operands nor its results")
		}
		if !v.Type().DType.IsFloat() {
			to = engine.Edge{}
		}
		saved[i] = w.Tied(v, to)
	}
	for i := range grads {
		if grads[i] == nil {
			grads[i] = w.Full(typeInRule(&n.Types[i]).DType, n.Types[i].Shape, 0).(*engine.Value)
		}
	}
	results := n.Backward(saved, grads)
	checkRule(w.Context, n, results)
	return results
}
