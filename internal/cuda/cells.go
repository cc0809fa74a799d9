package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/emit"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A cell is a position of an unrolled recurrence, forwards or backwards: a small product, and an elementwise loop that reads it. Each
// waits for the one before, so its time is mostly the start and end of kernels. So the two steps are linked.

// fewestCells must share their kernels and their weight, to repay compiling for them.
const fewestCells = 8

// cellOf returns nil unless a product and a loop have the sizes of a cell. Its Parts are not yet known.
func cellOf(kernel, next plan.Kernel) *emit.Cell {
	k, multiplies := kernel.(*plan.MatMul)
	l, isLoop := next.(*plan.Loop)
	if !multiplies || !isLoop || !suitsTiles(k) || k.Accumulate || k.M*k.N > emit.LargestCell {
		return nil
	}
	cols := l.NumRows() * l.Cols / k.M
	if cols == 0 || cols%8 != 0 || k.N%cols != 0 || k.N/cols > emit.MostCellParts {
		return nil
	}
	c := &emit.Cell{
		M: k.M, N: k.N, K: k.K, APitch: k.A.Row, BPitch: max(k.B.Row, k.B.Col), Pitch: k.C.Row,
		Varies: k.Varies == plan.Rows, BByRows: k.B.Col == 1, Loop: regridded(k, l, cols),
	}
	if c.Loop == nil || !c.Fits() {
		return nil
	}
	return c
}

// partsRead says which part of a product each argument of the next step reads. It is nil unless that step can run on each tile
// as soon as it is there.
func partsRead(c *emit.Cell, product, step *plan.Step) []int {
	operands, result := product.Args[:2], product.Args[2]
	if liveSizeOf(step) != liveSizeOf(product) || result.Base != plan.ArenaBase ||
		slices.ContainsFunc(product.Args, func(a plan.Arg) bool { return a.Offset%16 != 0 }) {
		return nil
	}
	parts, partBytes := make([]int, len(c.Loop.Args)), int64(c.Loop.Cols*ir.BFloat16.Size())
	for i, a := range c.Loop.Args {
		at := step.Args[i]
		parts[i] = -1
		if a.Written && slices.ContainsFunc(operands, func(operand plan.Arg) bool { return mayConflict(operand, at) }) {
			return nil
		}
		if !at.ConflictsWith(result) {
			continue
		}
		offset := at.Offset - result.Offset
		isGathered := slices.ContainsFunc(c.Loop.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather && in.Arg == i })
		if a.DType != ir.BFloat16 || a.Col != 1 || a.Rows[0] != c.Pitch && c.M > 1 || isGathered ||
			offset < 0 || offset%partBytes != 0 || int(offset/partBytes) >= c.N/c.Loop.Cols {
			return nil
		}
		if !a.Written {
			parts[i] = int(offset / partBytes)
		}
	}
	if slices.Max(parts) < 0 {
		return nil
	}
	return parts
}

// useCells replaces the two actions of each cell by one, in its last step.
func (l *lowering) useCells(p *plan.Plan, steps [][]action) {
	type recurrence struct {
		product, loop plan.Kernel
		weight        address
	}
	places := map[recurrence][]int{}
	for i := 0; i+1 < len(p.Steps); i++ {
		if step := &p.Steps[i]; isProduct(*step) && isAlone(steps[i]) && isAlone(steps[i+1]) {
			r := recurrence{step.Kernel, p.Steps[i+1].Kernel, addressOf(step.Args[1])}
			places[r] = append(places[r], i)
		}
	}
	for r, positions := range places {
		if len(positions) < fewestCells {
			continue
		}
		cell, emitted := cellOf(r.product, r.loop), map[string][]*kernel{}
		if cell == nil {
			continue
		}
		for _, i := range positions {
			product, last := &p.Steps[i], &p.Steps[i+1]
			cell.Parts = partsRead(cell, product, last)
			if cell.Parts == nil {
				continue
			}
			key := fmt.Sprint(cell.Parts)
			if emitted[key] == nil {
				emitted[key] = l.share(cell.Launch())
			}
			both := &linked{first: i, main: i, last: i + 1, args: slices.Concat(product.Args, last.Args[:len(cell.Parts)])}
			both.replace(p, steps, emitted[key])
		}
	}
}

// isAlone reports whether a step is one action, and is linked with no other.
func isAlone(actions []action) bool { return len(actions) == 1 && actions[0].linked == nil }
