package engine

import (
	"errors"
	"fmt"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// HostFunc is Go code that runs within a graph. A fake session never calls it.
type HostFunc struct {
	Name   string
	Result ir.Type // with no DType, there is no result, and the function always runs
	// IsCheck has the function run before the graph overwrites any variable.
	IsCheck bool
	// Run gets copies of the operands on the Go heap, which it may keep.
	Run func(in []*Value) (*Value, error)

	site *ir.Site
}

// CallHost applies a Go function. No gradient flows through it.
func (c *Context) CallHost(f *HostFunc, in ...*Value) *Value {
	for _, v := range in {
		c.use(f.Name, v)
	}
	a := ir.Attrs{DType: f.Result.DType, Ints: f.Result.Shape, Flag: f.IsCheck}
	var results []Value
	if t := c.trace; c.Recording() {
		a.Axis, t.functions = len(t.functions), append(t.functions, f)
		done := t.apply(c, ir.HostCall, &a, in)
		results, f.site = done.results, done.site
	} else {
		results = c.runEagerly(ir.HostCall, &a, in, f).results
	}
	if len(results) == 0 {
		return nil
	}
	return c.own(&results[0])
}

func (c *Context) runHostStep(f *HostFunc, n *ir.Node, args []plan.Arg, bases []device.Ptr) {
	s := c.session
	if s.IsFake() {
		return
	}
	address := func(i int) device.Ptr { return bases[args[i].Base] + device.Ptr(args[i].Offset) }
	in := make([]*Value, len(n.In))
	for i, v := range n.In {
		in[i] = &Value{of: &v.Of, session: s, storage: &storage{host: make([]byte, v.Of.Bytes())}}
		check(f.Name, s.device.Read(in[i].storage.host, address(i), s.device.Mark()))
	}
	var err error
	c.aside(func() {
		var result *Value
		switch result, err = f.Run(in); {
		case err != nil || len(n.Out) == 0:
		case result == nil:
			err = errors.New("the function returned no tensor")
		case *result.of != f.Result:
			err = fmt.Errorf("the function returned %s, but its type rule says %s", result.of, f.Result)
		default:
			data := make([]byte, f.Result.Bytes())
			c.Read(result, data)
			err = s.device.Write(address(len(in)), data)
		}
	})
	var placed *Error
	switch {
	case errors.As(err, &placed):
		panic(placed)
	case err != nil && f.site != nil:
		panic(errorAt(f.site, f.Name, err))
	case err != nil:
		panic(errorAt(c.here(nil), f.Name, err))
	}
}
