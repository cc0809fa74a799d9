// Package quantize stores frozen parameters in the formats of package quant. Functions fail as package fault says.
package quantize

import (
	"fmt"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/quant"
)

// Weights counts those that a parameter of a model stands for. Codes count for the whole of theirs, and scales for none.
func Weights(p *engine.Param) int64 {
	shape := p.Var().Extent().Full()
	if q := p.Quantized(); q != nil && p == q.Scales {
		return 0
	} else if q != nil {
		shape = q.Shape
	}
	return int64(shape.Elements())
}

// Grain is the length at whose multiples a mesh can cut an axis.
func Grain(p *engine.Param, axis int) int {
	whole := p.Var().Extent().Full()
	switch {
	case p.IsQuantized():
		return p.Quantized().Grain(axis)
	case axis == whole.Rank()-1:
		return max(p.MomentBlock, 1)
	}
	return 1
}

// Freeze has a matrix, or a stack of them, take no gradient, and stores it in a format. starts is as in quant.Layout. Values that the
// parameter already has are quantised now, and others as they are first used.
func Freeze(p *engine.Param, format quant.Format, starts []int) {
	const op = "quantise"
	v, c := p.Var(), p.Session().Context()
	switch {
	case format != quant.NF4 && format != quant.Int8:
		fault.Fail(op, "%s is neither NF4 nor Int8", format)
	case p.Quantized() != nil:
		fault.Fail(op, "%s is quantised already", p.Name())
	case p.Placement() != nil || p.Mark() != nil || p.Split != nil || p.Holding != nil || c.InCompiledCall():
		fault.Fail(op, "%s can be quantised only before it is distributed, and outside any compiled call", p.Name())
	case v.Type().Rank() < 2:
		fault.Fail(op, "%s is %s, and no matrix", p.Name(), v.Type())
	}
	q := &engine.Quantized{Layout: quant.Layout{Format: format, Shape: v.Type().Shape, Starts: starts}, Of: p}
	q.Codes, q.Scales = q.NewPart(q.CodesType()), q.NewPart(q.ScalesType())
	Defer(q, v.Values())
	if v.HasValue() {
		fault.Check(op, c.Session().Sync())
		q.Codes.Var().Materialise()
		q.Scales.Var().Materialise()
	}
	q.Adopt()
}

// Defer is Variable.Defer for the weights that the codes and scales stand for.
func Defer(q *engine.Quantized, fill memory.Fill) {
	if fill == nil {
		fill = func(dst []float32, _ int) error { clear(dst); return nil }
	}
	e := quant.NewEncoder(&q.Layout, fill)
	named := func(err error) error {
		if err != nil {
			return fmt.Errorf("%s: %w", q.Of.Name(), err)
		}
		return nil
	}
	q.Scales.Var().Defer(func(dst []float32, offset int) error { return named(e.Scales(dst, offset)) })
	q.Codes.Var().DeferTo(memory.Words(func(dst []uint32, offset int) error { return named(e.Codes(dst, offset)) }))
}
