package engine

import (
	"math"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Bounds is what the host knows of an integer tensor's elements.
func (v *Value) Bounds() ir.Range {
	if v.indexRange == nil {
		return ir.AnyOf(v.of.DType)
	}
	return *v.indexRange
}

// inferRange applies the range rule of an op with an integer result.
func (c *Context) inferRange(done *applied, in []*Value) *ir.Range {
	c.bounded = c.bounded[:0]
	for _, v := range in {
		c.bounded = append(c.bounded, ir.Bounded{Type: v.of, Range: v.Bounds()})
	}
	dtype := done.results[0].of.DType
	switch r := ir.InferRange(done.op, done.attrs, c.bounded, dtype); {
	case r == ir.AnyOf(dtype):
		return nil
	case len(in) > 0 && in[0].indexRange != nil && r == *in[0].indexRange:
		return in[0].indexRange
	default:
		return new(r)
	}
}

// Bounded records that an op's result is a count or a position, in [0, size) by construction.
func (v *Value) Bounded(size int) *Value {
	v.indexRange = &ir.Range{High: int64(size - 1), Counted: true}
	return v
}

// Between records that an op's result lies in [low, high] by construction.
func (v *Value) Between(low, high int) *Value {
	v.indexRange = &ir.Range{Low: int64(low), High: int64(high)}
	return v
}

// RemainderOf records that an op's result has the sign of a divisor, and is smaller. The rules of single ops cannot tell.
func (v *Value) RemainderOf(divisor *Value) *Value {
	if divisor.IsWithin(1, math.MaxInt32) {
		v.indexRange = &ir.Range{High: divisor.indexRange.High - 1}
	}
	return v
}

// IsWithin reports whether the host can prove that every element of an integer tensor lies in [low, high].
func (v *Value) IsWithin(low, high int64) bool {
	return v.indexRange != nil && v.indexRange.Within(low, high)
}

// HostRange is the exact range of the integers that a HostFunc has been given.
func (v *Value) HostRange() ir.Range { return exec.RangeOf(v.of.DType, v.storage.Host) }
