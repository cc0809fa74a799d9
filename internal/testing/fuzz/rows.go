package fuzz

import (
	"slices"

	"github.com/sherd-ml/sherd"
)

// In a program with rows, the first input has a count of them that changes from step to step, and so has each later input
// with an axis of that length. Its reference is the same program on fixed sizes.

// HasRows reports whether the program of a seed has a count of rows.
func HasRows(seed uint64) bool { return seed%7 < 3 }

// bound is at times long enough for sums in stages.
func (p *program) bound() int { return []int{41, 41, 41, 2053}[p.seed/7%4] }

// beginRows sets a step's count, and returns the shape of its first input.
func (p *program) beginRows(step int, dims []int) []int {
	if !HasRows(p.seed) {
		return dims
	}
	bound := p.bound()
	p.count = []int{19, bound, 1 + int(p.seed/28%2), 23, 19}[step+int(p.seed/56%2)]
	if p.varying {
		p.rows = p.s.Rows(p.count, bound)
	}
	if count(dims)*bound > largest/4 {
		dims = []int{3}
	}
	return slices.Concat([]int{1}[:p.seed/112%2], []int{p.count}, dims[:min(len(dims), 3)])
}

// rowsAxis is the axis of a shape that is as long as the count, or -1. A tensor takes the memory of its bound, so wide ones stay fixed.
func (p *program) rowsAxis(dims []int) int {
	if p.count < 2 || count(dims)/p.count*p.bound() > 40*largest {
		return -1
	}
	return slices.Index(dims, p.count)
}

// fromData makes an input, whose rows vary if it has any.
func fromData[T sherd.Element](p *program, data []T, dims []int) *sherd.Tensor {
	axis := p.rowsAxis(dims)
	if axis < 0 {
		return sherd.From(p.s, data).Reshape(dims...)
	}
	upright := slices.Clone(dims)
	upright[0], upright[axis] = dims[axis], dims[0]
	if p.varying {
		return sherd.FromRows(p.rows, data, upright[1:]...).Transpose(0, axis)
	}
	return sherd.From(p.s, data, upright...).Transpose(0, axis)
}

// withGradient adds a parameter to each row of an input.
func (p *program) withGradient(x item) item {
	bias := p.param(x.Shape()[1+p.seed/112%2:])
	if p.wild {
		return item{gradOnGrid(x.Cast(sherd.Float32).Add(bias.Tensor)), true}
	}
	return item{x.Add(bias.Tensor), bias.exact}
}
