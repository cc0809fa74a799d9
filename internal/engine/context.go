package engine

import (
	"github.com/sherd-ml/sherd/internal/host/goroutine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Context is one goroutine's state on a session. Its Builder applies ops.
type Context struct {
	ir.Builder
	session   *Session
	goroutine uintptr
	bound     bool // Session.Context finds it
	// These are no modes, so aside keeps them.
	inBackward, holdsGradients bool
	suspects                   []suspicion
	modes
	lists
}

// lists grow with a context's work, and mean nothing outside every scope. A trace lends its own, which have grown already.
type lists struct {
	owned   []*Value     // the tensors of the open scopes
	nodes   []*Node      // their tape
	bounded []ir.Bounded // scratch for inferRange
	rule    ir.Backward  // and for a gradient rule
}

// modes are what a nested call may change, and gets back when it ends.
type modes struct {
	trace      *trace
	paused     bool   // ops run at once, although there is a trace
	fullGraph  bool   // a graph break is an error
	inCall     bool   // within Compiled.Run, even in a stance that runs it eagerly
	deferredBy *trace // the call whose graph is running this Go code, later than eager mode would
	scopes     int
	noGrad     bool
	drawsApart bool // noGrad is the user's own, as in an evaluation, and not that of a part of training
	noSync     bool
	repeats    bool // see Repeating
	autocast   ir.DType
	stance     *Stance
	RoundsFP8  bool   // products take FP8 even under NoGrad
	Draws      any    // what package draw has in force
	Entered    any    // and package boundary
	Path       string // of the innermost module
	phase      ir.Phase
	site       *ir.Site // the forward op that new ops belong to, if they are not the user's own
	pass       Pass
	Stager     Stager // of a pipeline's function
	region     *Node  // the holder of the checkpointed region
	// Keeps, if not nil, tells by its first result an op that such a region does not repeat.
	Keeps func(ir.Op, *Value) bool
}

// Context returns the calling goroutine's context. Outside every scope and mode it is a new one.
func (s *Session) Context() *Context {
	if c := s.boundContext(); c != nil {
		return c
	}
	c := &Context{session: s, goroutine: goroutine.ID()}
	c.Emitter = c
	return c
}

func (s *Session) boundContext() *Context {
	id := goroutine.ID()
	if c := s.primary.Load(); c != nil && c.goroutine == id {
		return c
	}
	found, _ := s.contexts.Load(id)
	c, _ := found.(*Context)
	return c
}

// Session is the context's session.
func (c *Context) Session() *Session { return c.session }

// Within calls f, whose changes of the modes last until it returns, and apply to all that it calls.
func (c *Context) Within(f func()) {
	outer, s := c.modes, c.session
	defer func() { c.modes = outer }()
	if !c.bound {
		c.bound = true
		if s.primary.CompareAndSwap(nil, c) {
			defer s.primary.Store(nil)
		} else {
			s.contexts.Store(c.goroutine, c)
			defer s.contexts.Delete(c.goroutine)
		}
		defer func() { c.bound = false }()
	}
	f()
}

// aside calls user code from within a run, as if no scope or trace were open.
func (c *Context) aside(f func()) {
	outer := *c
	defer func() { *c = outer }()
	c.Builder, c.modes, c.lists = ir.Builder{Emitter: c}, modes{}, lists{}
	c.Scope(f)
}

// NoGrad calls f without taping its ops.
func (c *Context) NoGrad(f func()) { c.Within(func() { c.noGrad, c.drawsApart = true, true; f() }) }

// Update calls an optimizer's code, whose values no user's code may see.
func (c *Context) Update(f func()) {
	defer c.Hide(c.Hide(true))
	c.Within(func() { c.noGrad, c.phase = true, ir.Update; f() })
}

// NoSync calls f, whose backward passes leave their gradients unreduced.
func (c *Context) NoSync(f func()) { c.Within(func() { c.noSync = true; f() }) }

// IsNoSync reports whether the goroutine is within NoSync.
func (c *Context) IsNoSync() bool { return c.noSync }

// WithAutocast calls f with products in a dtype. ir.Invalid leaves them in their operands'.
func (c *Context) WithAutocast(dtype ir.DType, f func()) {
	c.Within(func() { c.autocast = dtype; f() })
}

// Autocast is the dtype of products, or ir.Invalid.
func (c *Context) Autocast() ir.DType { return c.autocast }

// Recording reports whether ops join a graph instead of running at once.
func (c *Context) Recording() bool { return c.trace != nil && !c.paused }

// Taping reports whether ops are taped for a backward pass.
func (c *Context) Taping() bool { return !c.noGrad }

// UpdateScope calls an optimizer's code in a scope, which only its result outlives.
func (c *Context) UpdateScope(f func() ir.Val) *Value {
	return c.Scoped(func() []*Value {
		var result *Value
		c.Update(func() { result = f().(*Value) })
		return []*Value{c.Share(result)}
	})[0]
}
