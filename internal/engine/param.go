package engine

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
)

// Param is a variable that takes a gradient.
type Param struct {
	variable  Variable
	ordinal   uint32
	name      string
	frozen    bool
	ofLeaf    bool // it only holds the gradient of a result of Leaf
	hooks     Hooks[func()]
	hooked    []hookedRead // under the variable's lock
	hasHooked atomic.Bool
	Guard     Guard // may be nil

	// narrow is a copy in the first narrow dtype that a model computes with it in, made on first use. A compiled update
	// writes it too, which saves a pass over memory.
	narrow     Cell
	narrowType atomic.Uint32 // an ir.DType, which is Invalid while there is no copy
	// Reading is set before the parameter is first used.
	Reading Reading
	// MomentBlock, if not zero, is the run of a row that 8-bit moments will need on one rank.
	MomentBlock int
	quantized   *Quantized
	// FP8, if not zero, has the flags of the products in FP8 by which layers multiply with it while they train.
	FP8 ir.Flags

	// Holding is what package shard knows of the parameter's place in a pipeline. IsElsewhere says that other ranks hold it.
	Holding     any
	IsElsewhere bool

	// Split, if not nil, is how package shard has cut the first axis; see SetSplit.
	Split     any
	mark      Mark
	placement Placement
	// grad is for the part that this rank stores. unreduced is whole, and not yet combined with other ranks'.
	grad, unreduced Cell
	Rows            Rows // nil unless its rows are looked up sparsely
	hadGrad         bool // on one rank
	hadUnreduced    bool
	age             gradAge

	// During a backward pass: how many reads are still to come, and the sum of the others' gradients.
	Reads int
	Sum   *Value
}

// Rows is the part of a gradient that package sparse keeps as a list of rows.
type Rows interface {
	Has(c *Context) bool
	Drop(c *Context)
	// AddedTo returns the sum of the rows and the rest of the gradient, which may be nil.
	AddedTo(c *Context, p *Param, whole *Value) *Value
}

// IsSparse reports whether the parameter has Rows.
func (p *Param) IsSparse() bool { return p.Rows != nil }

// Outline has the whole parameter's type and name, for an error, and no data.
func (p *Param) Outline() *Value {
	return &Value{of: &ir.Type{DType: p.variable.of.DType, Shape: p.variable.extent.Whole}, session: p.Session(), origin: p}
}

// Reading says how a model that computes in a narrow dtype reads a parameter.
type Reading uint8

// The ways to read.
const (
	ReadCopy    Reading = iota // from its narrow copy
	ReadCast                   // through a cast in each call, which takes memory only while it is in use
	ReadExactly                // as it is stored
)

// NewParam returns a parameter of zeros.
func (s *Session) NewParam(t ir.Type) *Param {
	fault.Check("new parameter", t.Check())
	if !t.DType.IsFloat() {
		fault.Fail("new parameter", "%s is not a float type", t)
	}
	p := &Param{ordinal: s.params.Add(1) - 1}
	p.variable.session, p.variable.of, p.variable.extent, p.variable.changed = s, &t, memory.Extent{Whole: t.Shape, Count: t.Elements()}, p.dropCopies
	p.variable.role, p.narrow.role, p.grad.role, p.unreduced.role = memory.WeightRole, memory.WeightRole, memory.GradientRole, memory.GradientRole
	return p
}

// Var is the parameter's stored part as a variable.
func (p *Param) Var() *Variable { return &p.variable }

// Session is the parameter's session.
func (p *Param) Session() *Session { return p.variable.session }

// Name is the parameter's path in the largest model that it has been found in.
func (p *Param) Name() string {
	if p.name == "" {
		return fmt.Sprintf("parameter#%d", p.ordinal)
	}
	return p.name
}

// Found notes a path at which a walk over a model found the parameter first.
func (p *Param) Found(path string) {
	if p.name == "" || strings.HasSuffix(path, "."+p.name) {
		p.name = path
	}
}

func (p *Param) layer() string { return p.name[:max(strings.LastIndexByte(p.name, '.'), 0)] }

// Frozen reports whether the parameter takes no gradient.
func (p *Param) Frozen() bool { return p.frozen }

// SetFrozen changes that for later reads.
func (p *Param) SetFrozen(frozen bool) {
	if !frozen {
		p.refuseQuantized("unfreeze")
	}
	p.frozen = frozen
}

// SetDType changes the dtype in which the parameter is stored.
// For one that is quantised, or its codes or scales, that is the dtype to which it is widened.
func (p *Param) SetDType(dtype ir.DType) {
	if p.quantized != nil {
		p = p.quantized.Of
	}
	p.variable.refuseInTrace("convert")
	if !dtype.IsFloat() || p.Stores().placement != nil {
		fault.Fail("convert", "%s can be stored only as floats, and only before it is distributed", p.Name())
	}
	if dtype != p.variable.of.DType && p.variable.filled.Load() {
		c := p.variable.session.Context()
		converted := &c.runEagerly(ir.Cast, &ir.Attrs{DType: dtype}, []*Value{p.variable.value}, nil).results[0]
		c.replace(&p.variable.Cell, converted)
		converted.Drop()
	}
	p.variable.of = &ir.Type{DType: dtype, Shape: p.variable.of.Shape}
	p.variable.noteChange()
}

// OnGrad registers a function that runs whenever a backward pass has finished the parameter's gradient.
func (p *Param) OnGrad(f func()) (remove func()) { return p.hooks.Add(f) }

// HasHooks reports whether there is any.
func (p *Param) HasHooks() bool { return len(p.hooks) > 0 }

// RunHooks runs them.
func (p *Param) RunHooks() {
	for _, hook := range p.hooks {
		(*hook)()
	}
}

// HadGrad reports whether a backward pass has ever given the parameter a gradient on this rank alone.
func (p *Param) HadGrad() bool { return p.hadGrad }

// Hooks is a list of functions that can be removed one by one.
type Hooks[F any] []*F

// Add returns what removes the function again.
func (l *Hooks[F]) Add(f F) (remove func()) {
	*l = append(*l, &f)
	return func() { *l = slices.DeleteFunc(slices.Clone(*l), func(other *F) bool { return other == &f }) }
}

// dropCopies forgets what was derived from the parameter's old value.
func (p *Param) dropCopies() {
	p.narrow.value.Drop()
	p.narrow.value = nil
	p.narrowType.Store(uint32(ir.Invalid))
	if p.placement != nil {
		p.placement.Changed(nil)
	}
}

// copyType is the dtype of the narrow copy, or Invalid.
func (p *Param) copyType() ir.DType { return ir.DType(p.narrowType.Load()) }

// narrowed is the stored part in a narrow dtype, with no gradient.
func (c *Context) narrowed(p *Param, dtype ir.DType) *Value {
	if c.deferredBy != nil {
		c.refuseLateUse(&p.variable.Cell, false)
	}
	switch {
	case p.variable.of.DType == dtype:
		return c.Get(&p.variable)
	case p.copyType() == ir.Invalid && p.Reading == ReadCopy:
		p.variable.Materialise()
		p.makeCopy(c, dtype)
	}
	if p.copyType() != dtype {
		return c.Cast(c.Get(&p.variable), dtype).(*Value)
	}
	if state := c.pendingWrite(&p.variable.Cell); state != nil && c.pendingWrite(&p.narrow) == nil {
		c.storeCopy(p, state.value)
	}
	return c.Load(&p.narrow)
}

// makeCopy gives the parameter a narrow copy of the value that it had before any compiled call's writes.
func (p *Param) makeCopy(c *Context, dtype ir.DType) {
	p.variable.mu.Lock()
	defer p.variable.mu.Unlock()
	if p.copyType() == ir.Invalid {
		p.narrow.value = &c.runEagerly(ir.Cast, &ir.Attrs{DType: dtype}, []*Value{p.variable.value}, nil).results[0]
		c.session.memory.MakeLasting(p.narrow.value.storage, memory.WeightRole, c.session.budget)
		c.session.memory.Label(p.narrow.value.storage, memory.WeightRole)
		p.narrowType.Store(uint32(dtype))
	}
}

func (c *Context) storeCopy(p *Param, from *Value) {
	c.NoGrad(func() { c.Store(&p.narrow, c.Cast(from, p.copyType()).(*Value)) })
}

// Stored is the part that this rank stores, with no gradient, for a model that computes in a dtype.
func (c *Context) Stored(p *Param, compute ir.DType) *Value {
	if ir.IsNarrow(compute) && p.Reading != ReadExactly {
		return c.narrowed(p, compute)
	}
	return c.Get(&p.variable)
}

// SetParam gives the part that this rank stores a new value.
func (c *Context) SetParam(p *Param, to *Value) {
	if p.IsQuantized() {
		p.refuseQuantized("set")
	}
	c.Set(&p.variable, to)
	if c.trace == nil {
		return
	}
	if p.copyType() != ir.Invalid {
		c.storeCopy(p, c.Whole(c.Pin("set", to)))
	}
	if p.placement != nil {
		p.placement.Changed(c)
	}
}

// ReadParam is the whole parameter as the model sees it. Its gradient flows to the parameter.
func (c *Context) ReadParam(p *Param) *Value {
	if p.IsQuantized() {
		return c.dequantized(p.quantized)
	}
	if c.Stager != nil {
		return c.Stager.Read(c, p)
	}
	if p.IsElsewhere {
		c.FailOn("read "+p.Name(), nil, "another stage of a pipeline holds it; call the model through the pipeline's Forward or "+
			"Backward, or gather it with dist.Whole")
	}
	c.CheckRead(p)
	if c.deferredBy != nil {
		c.refuseLateUse(&p.variable.Cell, false)
	}
	var v *Value
	if p.placement != nil {
		v = p.placement.Read(c)
	} else {
		v = c.Get(&p.variable)
	}
	if v.recipe == nil && v.of.DType == p.variable.of.DType {
		v.of = p.variable.of // by which Convert knows the parameter itself from a view
	}
	if p.mark != nil && p.mark.Layout() != nil {
		v.asPartOf(p.mark.Shape(), p.mark.Layout())
	}
	v.origin, v.version, v.float32Grad = p, c.versionOf(&p.variable.Cell), ir.IsNarrow(v.of.DType)
	if !c.noGrad && !p.frozen {
		c.attachLeaf(v, p)
	}
	return v
}

// Leaf returns v's data as a tensor whose gradient flows to a new parameter, which holds nothing else, and on to
// wherever v's does.
func (c *Context) Leaf(v *Value) *Value {
	if !v.of.DType.IsFloat() {
		c.FailOn("require a gradient", []*Value{v}, "only floats have gradients")
	}
	c.Use("require a gradient", v)
	leaf, p := c.Share(v), &Param{ofLeaf: true}
	p.variable.session, p.variable.of = c.session, v.of
	if v.node == nil || v.node.Released {
		c.attachLeaf(leaf, p)
	} else {
		n := c.NewNode(1, 0)
		n.Param, n.Outputs, n.Site, leaf.float32Grad = p, 1, c.Here([]*Value{v}), v.float32Grad
		c.link(n, 0, v)
		c.Attach(leaf, n, 0)
	}
	if leaf.trace != nil {
		leaf.trace.leaves = append(leaf.trace.leaves, leaf)
	}
	return c.follow(leaf)
}

// LeafParam is the parameter that takes a leaf's gradient, or nil.
func (v *Value) LeafParam() *Param {
	if v.node == nil {
		return nil
	}
	return v.node.Param
}

// Settle reduces what NoSync has left of a gradient, and runs the hooks that have waited for that.
func (c *Context) Settle(p *Param) {
	if p.placement != nil {
		p.placement.Settle(c)
	}
}

// Grad is the float32 gradient of the part that this rank stores, or nil. It settles it first.
func (c *Context) Grad(p *Param) *Value {
	c.Settle(p)
	if c.hasRows(p) {
		return p.Rows.AddedTo(c, p, c.Load(&p.grad))
	}
	return c.Load(&p.grad)
}

// HasGrad reports whether Grad would return a gradient.
func (c *Context) HasGrad(p *Param) bool {
	c.Settle(p)
	return c.HasReducedGrad(p)
}

// HasReducedGrad is HasGrad for what has been settled already.
func (c *Context) HasReducedGrad(p *Param) bool { return c.HasWholeGrad(p) || c.hasRows(p) }

// HasWholeGrad is HasReducedGrad without any Rows.
func (c *Context) HasWholeGrad(p *Param) bool { return c.Current(&p.grad) != nil }

func (c *Context) hasRows(p *Param) bool { return p.Rows != nil && p.Rows.Has(c) }

// SetGrad replaces the gradient. nil makes it absent.
func (c *Context) SetGrad(p *Param, to *Value) {
	if to != nil {
		c.Use("set a gradient", to)
		c.RefuseStaged("set a gradient", to)
		if to.of.DType != ir.Float32 || !to.of.SameSize(&p.variable.of.Shape) {
			c.FailOn("set a gradient", []*Value{to}, "that of %s must be float32%s", p.Name(), p.variable.of.Shape)
		}
		to = c.Whole(c.Pin("set a gradient", to))
	}
	if to == nil {
		p.age = gradAge{}
	}
	if to != nil || c.Current(&p.grad) != nil {
		c.Store(&p.grad, to)
	}
	if c.Unreduced(p) != nil {
		c.Store(&p.unreduced, nil)
	}
	if p.Rows != nil {
		p.Rows.Drop(c)
	}
}

// Describe says what must be alike on all ranks for them to hold the same parameter. Replicas get the first one's values,
// but the shards of a parameter must all come from one source.
func (p *Param) Describe(sharded bool) string {
	values := ""
	switch {
	case sharded && p.variable.HasValue():
		values = " with values"
	case sharded:
		values = fmt.Sprintf(" to be filled as number %d", p.ordinal)
	}
	if p.quantized != nil {
		values += " of " + p.quantized.Format.String()
	}
	return fmt.Sprintf("%s %s%s, frozen %t", p.Name(), p.variable.of, values, p.frozen)
}
