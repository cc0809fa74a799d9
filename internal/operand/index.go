// Package operand checks and prepares the operands of ops for the public packages. Functions fail as package fault says.
package operand

import (
	"errors"
	"fmt"
	"math"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Index returns an index into an axis of table as int32, sure to be in range. One that is not fails the op: at once
// if that is known, and otherwise when the graph runs, before it changes any variable. With allowIgnore, for a loss,
// Ignore passes too and nothing is clamped.
func Index(c *engine.Context, op string, table, index *engine.Value, size int, allowIgnore bool) *engine.Value {
	operands := []*engine.Value{table, index}
	if !index.Type().DType.IsInt() || size > math.MaxInt32 {
		c.FailOn(op, operands, "indices must be integers, into an axis of less than 2^31")
	}
	complaint := func(r ir.Range) error {
		bad := int64(ir.Ignore)
		switch {
		case r.High >= int64(size):
			bad = r.High
		case r.Low < 0:
			bad = r.Low
		case allowIgnore || !r.Ignores:
			return nil
		}
		return fmt.Errorf("index %d is outside 0 to %d", bad, size-1)
	}
	known := index.Bounds()
	err := complaint(known)
	if err == nil {
		return c.Cast(index, ir.Int32).(*engine.Value)
	}
	if known.Exact && (!allowIgnore || known.Low != ir.Ignore) { // arithmetic counts Ignore as any other number
		c.FailOn(op, operands, "%w", err)
	}
	tableType, indexType := table.Type(), index.Type()
	c.Within(func() {
		c.Path = c.LayerOf(table)
		c.CallHost(&engine.HostFunc{Name: op, IsCheck: true, Run: func(in []*engine.Value) (*engine.Value, error) {
			if err := complaint(in[0].HostRange()); err != nil {
				return nil, fmt.Errorf("%w, with %s and %s", err, tableType, indexType)
			}
			return nil, nil
		}}, index)
	})
	narrow := c.Cast(index, ir.Int32)
	if allowIgnore {
		return narrow.(*engine.Value)
	}
	clamped := c.Do(ir.Max, narrow, c.Like(narrow, 0))
	if tableType.Varies() { // the size may follow the count, which must be no constant of the graph
		return c.Do(ir.Min, clamped, c.Broadcast(c.Scalar(ir.Int32, float64(size-1)), indexType.Shape)).(*engine.Value)
	}
	return c.Do(ir.Min, clamped, c.Like(narrow, float64(size-1))).(*engine.Value)
}

// Require fails an op unless all of some Bools hold: when the graph runs, before it changes any variable.
func Require(c *engine.Context, op string, holds *engine.Value, complaint string) {
	c.CallHost(&engine.HostFunc{Name: op, IsCheck: true, Run: func(in []*engine.Value) (*engine.Value, error) {
		if in[0].HostRange().Low == 0 {
			return nil, errors.New(complaint)
		}
		return nil, nil
	}}, c.Cast(holds, ir.Int32).(*engine.Value))
}

// Fits guards an op on integers that is right only for elements in [low, high]. It is false if one is known to lie outside.
// Where the host cannot tell it is true, and such an element fails the op when the graph runs, before any variable changes.
func Fits(c *engine.Context, op string, v *engine.Value, low, high int64) bool {
	if within := v.IsWithin(low, high); within || v.Bounds().Exact {
		return within
	}
	c.CallHost(&engine.HostFunc{Name: op, IsCheck: true, Run: func(in []*engine.Value) (*engine.Value, error) {
		if in[0].HostRange().Within(low, high) {
			return nil, nil
		}
		return nil, fmt.Errorf("an element outside %d to %d overflows the result; cast the tensor to a wider dtype first", low, high)
	}}, v)
	return true
}
