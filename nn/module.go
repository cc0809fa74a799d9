package nn

import (
	"fmt"
	"reflect"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/boundary"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
)

func value(t *sherd.Tensor) *engine.Value { return bridge.Value(t) }
func tensor(v ir.Val) *sherd.Tensor       { return bridge.Tensor(v.(*engine.Value)) }

// Module is a part of a model with one input and one output.
type Module interface {
	Forward(x *sherd.Tensor) *sherd.Tensor
}

// Call runs m.Forward within m's boundary, where its hooks, its checkpointing and its own sharding take effect.
// Running a module that has any of them outside its boundary, or reading its parameters there, is an error.
func Call(m Module, x *sherd.Tensor) *sherd.Tensor {
	if v := reflect.ValueOf(m); m == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		fault.Fail("call", "the module is nil")
	}
	return CallFunc(m, x, m.Forward)
}

// CallFunc is Call for a module, given by its pointer, whose forward pass takes more than x.
func CallFunc(module any, x *sherd.Tensor, forward func(x *sherd.Tensor) *sherd.Tensor) *sherd.Tensor {
	fault.NeedFunc("call", forward != nil)
	return bridge.Tensor(boundary.Call(engine.For("call", value(x)), module, value(x), func(x *engine.Value) *engine.Value {
		return value(forward(bridge.Tensor(x)))
	}))
}

// Sequential calls modules one after another.
type Sequential []Module

// Forward implements Module.
func (modules Sequential) Forward(x *sherd.Tensor) *sherd.Tensor {
	for i, m := range modules {
		c := engine.For("call", value(x))
		place := boundary.Find(c.Session(), &modules[i])
		if place == nil {
			x = Call(m, x)
			continue
		}
		c.Within(func() {
			c.Path = place.Path
			x = Call(m, x)
		})
	}
	return x
}

// Func is a function as a module, such as Func((*sherd.Tensor).ReLU). Params cannot see what it has captured.
type Func func(x *sherd.Tensor) *sherd.Tensor

// Forward implements Module.
func (f Func) Forward(x *sherd.Tensor) *sherd.Tensor { return f(x) }

func sessionOf(op string, s *sherd.Session) *engine.Session {
	if s == nil {
		fault.Fail(op, "the session is nil")
	}
	return bridge.Session(s)
}

// configure returns the session's record of a module, whose boundary is now needed.
func configure(op string, s *sherd.Session, module any) *boundary.Module {
	if v := reflect.ValueOf(module); v.Kind() != reflect.Pointer || v.IsNil() {
		fault.Fail(op, "a module is given by a pointer, not by %T", module)
	} else if v.Type().Elem().Size() == 0 {
		fault.Fail(op, "Go may give every %T the same address, so they cannot be told apart; give the struct a field", module)
	}
	m := boundary.Of(sessionOf(op, s), module)
	for _, p := range Params(module) {
		if p.Session() != s {
			fault.Fail(op, "%s belongs to another session", m.Name())
		}
		m.Guard(bridge.Param(p))
	}
	if reflect.TypeOf(module).Elem().PkgPath() != reflect.TypeFor[Linear]().PkgPath() { // our layers see to it themselves
		boundary.Watch(sessionOf(op, s), module)
	}
	return m
}

// BeforeForward registers a hook that sees a module's input on each Call. A result other than nil replaces the input.
func BeforeForward(s *sherd.Session, module any, hook func(x *sherd.Tensor) *sherd.Tensor) (remove func()) {
	if hook == nil {
		fault.Fail("register a hook", "the hook is nil")
	}
	return configure("register a hook", s, module).Before(func(x *engine.Value) *engine.Value {
		return value(hook(bridge.Tensor(x)))
	})
}

// AfterForward registers a hook that sees a module's input and output on each Call. A result other than nil replaces
// the output.
func AfterForward(s *sherd.Session, module any, hook func(x, y *sherd.Tensor) *sherd.Tensor) (remove func()) {
	if hook == nil {
		fault.Fail("register a hook", "the hook is nil")
	}
	return configure("register a hook", s, module).After(func(x, y *engine.Value) *engine.Value {
		return value(hook(bridge.Tensor(x), bridge.Tensor(y)))
	})
}

// Checkpoint has each Call of a module save only its inputs, and the backward pass compute the rest again. The module's
// Go code is not run again, so hooks fire once and dropout repeats its mask.
func Checkpoint(s *sherd.Session, module any) error {
	var m *boundary.Module
	if err := sherd.Try(func() { m = configure("checkpoint", s, module) }); err != nil {
		return err
	}
	if m.Checkpoint {
		return fmt.Errorf("checkpoint: %s is checkpointed already", m.Name())
	}
	m.Checkpoint = true
	return nil
}

// Recompute checkpoints one call of f. In eager mode it is also a scope: only the result outlives it.
func Recompute(s *sherd.Session, f func() *sherd.Tensor) *sherd.Tensor {
	fault.NeedFunc("recompute", f != nil)
	results := sessionOf("recompute", s).Context().Checkpoint(func() []*engine.Value { return []*engine.Value{value(f())} })
	return bridge.Tensor(results[0])
}

// SetTraining switches every module in a model that has a method SetTraining(bool), such as Dropout.
func SetTraining(model any, training bool) {
	for _, m := range NamedModules(model) {
		if switchable, ok := m.Value.(interface{ SetTraining(bool) }); ok {
			switchable.SetTraining(training)
		}
	}
}
