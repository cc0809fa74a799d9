package engine

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Within a pipeline's function a rank computes only one stage. The values of other stages are stand-ins, which have a type and
// a tape but no data. Package pipeline says which those are, through this file.

// Stager follows one call of a pipeline's function.
type Stager interface {
	// IsElsewhere reports whether the call is in a stage that it does not compute, and Computes whether a value is in none such.
	IsElsewhere() bool
	Computes(v *Value) bool
	// StandsIn reports whether an op gives stand-ins, if some or none of its operands belong to a stage. Applied sees such an op.
	StandsIn(anyStaged bool) bool
	Applied(op ir.Op, a *ir.Attrs, in []*Value, out []ir.Type)
	// NodeOf is the node of a stand-in that takes a gradient, and has some operands.
	NodeOf(c *Context, in []*Value) *Node
	// Claim makes a new handle a value of the present stage.
	Claim(v *Value)
	// Use hears that the present stage uses a value of some stage. It may give a stand-in its data.
	Use(c *Context, op string, v *Value)
	// Read and Get take the place of the context's ReadParam and Get. Sets reports whether this rank carries out a write.
	Read(c *Context, p *Param) *Value
	Get(c *Context, v *Variable) *Value
	Sets(v *Variable) bool
}

// StageTag tells the values of a call apart.
type StageTag struct {
	Call           Stager
	Stage, Ordinal int32
}

func isStaged(v *Value) bool { return v.Tag != nil }

// IsElsewhere reports whether the goroutine is in a stage that it does not compute.
func (c *Context) IsElsewhere() bool { return c.Stager != nil && c.Stager.IsElsewhere() }

func (c *Context) standsIn(in []*Value) bool {
	return c.Stager != nil && c.Stager.StandsIn(slices.ContainsFunc(in, isStaged))
}

// follow claims a new handle that no op has made, if any of the values that it stands for belongs to a stage.
func (c *Context) follow(v *Value, sources ...*Value) *Value {
	if c.Stager != nil && (isStaged(v) || slices.ContainsFunc(sources, isStaged)) {
		c.Stager.Claim(v)
	}
	return v
}

// NewStandIn returns one of the present stage. Its node, if it takes a gradient, only says so: no pass visits it.
func (c *Context) NewStandIn(of *ir.Type, takesGrad bool) *Value {
	v := &Value{of: of, session: c.session, gone: elsewhere}
	if takesGrad {
		v.node = c.Stager.NodeOf(c, nil)
	}
	c.Stager.Claim(v)
	return v
}

// NewStandInNode has only edges.
func (c *Context) NewStandInNode(in []*Value) *Node {
	n := &Node{Sequence: c.session.sequence.Add(1), Edges: make([]Edge, len(in)), Operands: len(in)}
	for i, v := range in {
		n.Edges[i].Node = v.node
	}
	return n
}

// BecomeStandIn has a handle give up its data.
func (v *Value) BecomeStandIn() {
	v.Drop()
	v.gone, v.trace, v.layout, v.part, v.recipe, v.origin = elsewhere, nil, nil, nil, nil, nil
}

// TakeData gives a stand-in the data of another value and, if it takes a gradient, its tape. The caller drops it.
func (v *Value) TakeData(from *Value) {
	if from.storage != nil {
		from.storage.Retain()
	}
	v.storage, v.layout, v.part, v.trace, v.id = from.storage, from.layout, from.part, from.trace, from.id
	v.gone, v.result = present, 0
	if v.node != nil {
		v.node = from.node
	}
}

// FlowTo is Attach for a handle that does not outlive the compiled call.
func (v *Value) FlowTo(e Edge) { v.node, v.result = e.Node, e.Result }

// applyElsewhere gives an op's results as stand-ins.
func (c *Context) applyElsewhere(op ir.Op, a *ir.Attrs, in []*Value) []Value {
	types := c.infer(op, a, in)
	operands := slices.Clone(in) // a copy, or every op's operands would move to the heap
	c.Stager.Applied(op, a, operands, types)
	var n *Node
	if !c.noGrad && op.Def().Grad != nil && slices.ContainsFunc(in, (*Value).NeedsGrad) {
		n = c.Stager.NodeOf(c, operands)
	}
	results := make([]Value, len(types))
	for i := range results {
		v := &results[i]
		v.of, v.session, v.gone = &types[i], c.session, elsewhere
		c.Stager.Claim(v)
		if v.of.DType.IsFloat() && (i == 0 || op.IsCollective()) {
			v.node = n
		}
	}
	if len(results) > 0 && types[0].DType.IsInt() {
		results[0].indexRange = c.inferRange(&applied{op: op, attrs: a, results: results}, in)
	}
	return results
}

// Apart calls f in the middle of an op, outside any stage and any checkpointed region.
func (c *Context) Apart(f func()) {
	builder := c.Builder
	defer func() { c.Builder = builder }()
	c.Within(func() {
		c.Builder, c.Stager, c.region = ir.Builder{Emitter: c}, nil, nil
		f()
	})
}

// Unstaged calls the engine's own code, whose values belong to no stage.
func (c *Context) Unstaged(f func()) {
	s := c.Stager
	defer func() { c.Stager = s }()
	c.Stager = nil
	f()
}

// RefuseStaged fails what would need, on every rank, the data of a value that only one stage has.
func (c *Context) RefuseStaged(op string, v *Value) {
	if c.Stager != nil && v != nil && isStaged(v) {
		c.FailOn(op, []*Value{v}, "within a pipeline's function only one rank has the values of a tensor that follows from a "+
			"parameter; return it from the function")
	}
}

// IsStandIn reports whether the value has no data, since it belongs to another stage of a pipeline.
func (v *Value) IsStandIn() bool { return v.gone == elsewhere }
