package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// emit gives every buffer its address, and writes the plan.
func (p *program) emit() *Result {
	shared := kernelSet{}
	arena := slices.DeleteFunc(p.findLifetimes(), func(b *buffer) bool { return b.base != plan.ArenaBase })
	workspaces := make([]*buffer, len(p.steps))
	for i, s := range p.steps {
		s.kernel = shared.intern(s.kernel)
		if bytes := p.target.Workspace(s.kernel); bytes > 0 {
			workspaces[i] = &buffer{bytes: bytes, first: i, last: i, busy: s.done}
			arena = append(arena, workspaces[i])
		}
	}
	result := &Result{Plan: &plan.Plan{Bases: p.bases, ArenaBytes: packArena(arena, p.effort)}, Graph: p.graph, Groups: p.groups}
	for _, b := range arena {
		result.Buffers = append(result.Buffers, Buffer{b.offset, b.bytes, b.first, b.busy, b.values})
	}
	for _, b := range p.outputs {
		result.Outputs = append(result.Outputs, b.resolved().base)
	}
	numbers, counts := map[*step]int{}, map[ir.Length]int{}
	for i, s := range p.steps {
		numbers[s] = i
		emitted := plan.Step{Kernel: s.kernel, Args: make([]plan.Arg, len(s.args)), Aside: s.aside}
		if s.length != (ir.Length{}) {
			if _, known := counts[s.length]; !known {
				counts[s.length], result.Lengths = len(counts), append(result.Lengths, s.length)
			}
			emitted.Count = counts[s.length]
		}
		if s.awaited != nil {
			emitted.Kernel = &plan.Wait{Start: numbers[s.awaited]}
		}
		for j, a := range s.args {
			emitted.Args[j] = a.address()
			emitted.Args[j].IsLast = a.buffer != nil && a.buffer.base == plan.ArenaBase && a.buffer.last == i
		}
		if b := workspaces[i]; b != nil {
			emitted.Workspace = plan.Arg{Offset: b.offset, Low: b.offset, High: b.offset + b.bytes, Written: true}
		}
		result.Plan.Steps, result.Nodes = append(result.Plan.Steps, emitted), append(result.Nodes, s.nodes)
	}
	return result
}

// address is the argument in the finished plan. Its buffer must be resolved and placed.
func (a *access) address() plan.Arg {
	if a.buffer == nil {
		return plan.Arg{}
	}
	at := func(element int) int64 { return a.buffer.offset + int64(element)*int64(a.dtype.Size()) }
	low, high := a.Bounds()
	return plan.Arg{Base: a.buffer.base, Offset: at(a.Offset), Low: at(low), High: at(high), Written: a.written}
}

// kernelSet has one pointer for each distinct compute kernel.
type kernelSet map[any]plan.Kernel

// intern returns the first kernel that was equal to this one. Collectives and host calls are never shared.
func (set kernelSet) intern(kernel plan.Kernel) plan.Kernel {
	var key any
	switch k := kernel.(type) {
	case *plan.Loop:
		key = k.Key()
	case *plan.MatMul:
		key = *k
	case *plan.Attention:
		key = *k
	case *plan.Grouped:
		key = *k
	case *plan.Conv:
		key = *k
	case *plan.Sort:
		key = *k
	case *plan.DeltaRule:
		key = *k
	case *plan.Scatter:
		key = *k
	case *plan.Scan:
		key = *k
	default:
		return kernel
	}
	if set[key] == nil {
		set[key] = kernel
	}
	return set[key]
}
