package engine

import "github.com/sherd-ml/sherd/internal/ir"

// A graph runs only the gathers that its results need. So where some ranks read a traced value and others store no part
// of it, all must seem to read it, or their collectives would differ.

// awaitAlike is called on every rank before such reads. Where ops run at once, it breaks the graph for all the values.
func (c *Context) awaitAlike(values ...*Value) {
	if c.trace != nil && c.paused && len(values) > 0 {
		c.force("an op runs eagerly", values...)
	}
}

// dependingOn returns v, in a graph as a result of other values of its dtype too.
func (c *Context) dependingOn(v ir.Val, others ...*Value) ir.Val {
	if !c.Recording() || len(others) == 0 {
		return v
	}
	first := func(x *Value) ir.Val { return c.Reshape(c.Slice(c.flatten(x), 0, 0, 1), ir.Shape{}) }
	sum := first(others[0])
	for _, other := range others[1:] {
		sum = c.Add(sum, first(other))
	}
	return c.Do(ir.Select, c.Spread(c.Scalar(ir.Bool, 0), v), c.Spread(sum, v), v)
}
