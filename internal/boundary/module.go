// Package boundary has what happens where a user's module is entered and left: its hooks, its checkpointing and the gathering of
// its parameters. It also finds the calls that skip a boundary. Functions fail as package fault says.
package boundary

import (
	"reflect"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/host/weakmap"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Module is what a session knows of one of a user's structs.
type Module struct {
	Path       string
	Unit       engine.Unit // nil unless the module has been distributed
	Checkpoint bool
	Keeps      func(ir.Op, *engine.Value) bool // with Checkpoint, as in an engine.Context
	before     engine.Hooks[func(in *engine.Value) *engine.Value]
	after      engine.Hooks[func(in, out *engine.Value) *engine.Value]
	kind       string

	guarded   []*engine.Param
	forwards  []string // the names of its Forward method, as stack frames have them
	isWatched atomic.Bool
}

// table finds a Module by a user's pointer. It does not keep the user's struct alive, or a model that has been
// dropped would hold its parameters until the session closed.
type table struct {
	weakmap.Map[Module]
	session *engine.Session           // set once anything is watched
	mu      sync.Mutex                // held to change what is watched
	watched atomic.Pointer[[]*Module] // nil if there is none; see Watch
}

// Found notes a path at which a walk over a model found the module.
func (m *Module) Found(path string) {
	if path != "" && (m.Path == "" || strings.HasSuffix(path, "."+m.Path)) {
		m.Path = path
	}
}

// Name is the module's path, or else its type.
func (m *Module) Name() string {
	if m.Path == "" {
		return m.kind
	}
	return m.Path
}

// Before registers a function that sees the module's input, and may return another.
func (m *Module) Before(f func(in *engine.Value) *engine.Value) (remove func()) {
	return m.before.Add(f)
}

// After registers a function that sees the module's input and output, and may return another output.
func (m *Module) After(f func(in, out *engine.Value) *engine.Value) (remove func()) {
	return m.after.Add(f)
}

// need names what would be lost if the module were bypassed, if anything.
func (m *Module) need() string {
	switch {
	case m.Checkpoint:
		return "activation checkpointing"
	case len(m.before)+len(m.after) > 0:
		return "a forward hook"
	case m.Unit != nil && m.Unit.NeedsBoundary():
		return "its own sharding"
	}
	return ""
}

// Require fails if a module that needs its boundary runs outside it. A layer calls it if it has no parameter,
// or a tied one, since no read would tell.
func Require(c *engine.Context, key any) {
	if m := Find(c.Session(), key); m != nil && m.isBypassed(c) {
		refuseBypass(c, "forward", m)
	}
}

func refuseBypass(c *engine.Context, op string, m *Module) {
	c.FailOn(op, nil, "%s has %s, so it must be called through nn.Call", m.Name(), m.need())
}

// Of returns the record for a pointer that is not nil, and makes it if need be.
func Of(s *engine.Session, pointer any) *Module {
	modules := engine.Attached[table](s)
	return modules.Add(pointer, &Module{kind: reflect.TypeOf(pointer).String()}, modules.unwatch)
}

// Find returns the record for a pointer, or nil.
func Find(s *engine.Session, pointer any) *Module { return engine.Attached[table](s).Get(pointer) }

// entry is a Call that is running. The innermost is the context's Entered.
type entry struct {
	module   *Module  // may be nil
	forwards []string // the names of its Forward method, while any module is watched
	loan     *engine.Loan
	outer    *entry
}

// entered finds the innermost entry that suits, or nil.
func entered(c *engine.Context, suits func(*entry) bool) *entry {
	e, _ := c.Entered.(*entry)
	for e != nil && !suits(e) {
		e = e.outer
	}
	return e
}

// EnteredLoan returns the innermost loan of a running module whose lender suits, or nil.
func EnteredLoan(c *engine.Context, suits func(engine.Lender) bool) *engine.Loan {
	if e := entered(c, func(e *entry) bool { return e.loan != nil && suits(e.loan.Lender) }); e != nil {
		return e.loan
	}
	return nil
}

// isBypassed exempts optimizers and gradient hooks, which may look at any parameter.
func (m *Module) isBypassed(c *engine.Context) bool {
	return m.need() != "" && entered(c, func(e *entry) bool { return e.module == m }) == nil && c.InForward()
}

// Follower is an engine.Stager that hears of modules.
type Follower interface {
	Enter(m *Module)
	Leave(m *Module)
}

// Call runs a module's forward pass within its boundary: hooks, gathered parameters and checkpointing.
func Call(c *engine.Context, key any, x *engine.Value, forward func(*engine.Value) *engine.Value) (y *engine.Value) {
	modules := engine.Attached[table](c.Session())
	m := modules.Get(key)
	if m == nil && modules.watched.Load() == nil {
		return forward(x)
	}
	c.Within(func() {
		e := &entry{module: m, forwards: modules.noteCall(key, m)}
		e.outer, _ = c.Entered.(*entry)
		c.Entered = e
		if m == nil {
			y = forward(x)
			return
		}
		c.Path = m.Path
		if follower, ok := c.Stager.(Follower); ok {
			follower.Enter(m)
			defer follower.Leave(m)
		}
		for _, hook := range m.before {
			if changed := (*hook)(x); changed != nil {
				x = changed
			}
		}
		if m.Unit != nil && !c.IsElsewhere() {
			c.Unstaged(func() { e.loan = m.Unit.Enter(c) })
			if e.loan != nil && !e.loan.OpenEnded {
				defer func() { e.loan.End(y) }()
			}
		}
		if m.Checkpoint {
			c.Keeps = m.Keeps
			y = c.Checkpoint(func() []*engine.Value { return []*engine.Value{forward(x)} })[0]
		} else {
			y = forward(x)
		}
		if e.loan != nil && !c.IsElsewhere() {
			y = m.Unit.Leave(c, e.loan, y)
			c.HoldBoundary(y)
		}
		for _, hook := range m.after {
			if changed := (*hook)(x, y); changed != nil {
				y = changed
			}
		}
	})
	return y
}
