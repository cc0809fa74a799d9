package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// alias lets results take the memory of operands that are no longer needed, and puts each output where it belongs.
func (p *program) alias() {
	p.findLifetimes()
	end := len(p.steps)
	for i, b := range p.outputs {
		b.last, b.busy = end, end
		if p.graph.Outputs[i].Over == ir.Fresh {
			b.base, p.bases = p.bases, p.bases+1
		}
	}
	// Copies go first, so that a chain of updates in place reaches back to the input that it began with.
	p.reuseDyingBuffers((*step).isCopy)
	p.overwriteInputs()
	p.reuseDyingBuffers(func(*step) bool { return true })
	p.steps = slices.DeleteFunc(p.steps, func(s *step) bool {
		return s.isCopy() && s.args[0].buffer.resolved() == s.args[1].buffer.resolved() && s.args[0].Offset == s.args[1].Offset
	})
	for i, out := range p.graph.Outputs {
		if out.Over != ir.Fresh && p.outputs[i].resolved() != p.inputs[out.Over] {
			p.addCopy(p.inputs[out.Over], p.outputs[i], out.Value)
			p.outputs[i] = p.inputs[out.Over]
		}
	}
}

// isCopy reports whether the step only moves elements to the same places in another buffer.
func (s *step) isCopy() bool {
	k, ok := s.kernel.(*plan.Loop)
	return ok && len(k.Instrs) == 1 && k.Instrs[0].Kind == loop.Load && len(k.Args) == 2 && k.Group == 0 &&
		k.Args[0].DType == k.Args[1].DType && sameStrides(k.Args[0].Strides, k.Args[1].Strides)
}

// absorb makes another buffer a later life of b.
func (b *buffer) absorb(other *buffer) {
	if b.base == plan.ArenaBase {
		b.base = other.base
	}
	if other.first < b.first {
		b.firstArgs = other.firstArgs
	}
	if other.last > b.last {
		b.lastArgs = nil
	}
	if other.last >= b.last {
		b.lastArgs = append(b.lastArgs, other.lastArgs...)
	}
	b.first, b.last, b.busy = min(b.first, other.first), max(b.last, other.last), max(b.busy, other.busy)
	b.values, other.into = append(b.values, other.values...), b
}

// reuseDyingBuffers has the eligible steps write their results over operands of the same size that nothing needs later.
func (p *program) reuseDyingBuffers(eligible func(*step) bool) {
	for i, s := range p.steps {
		if !eligible(s) {
			continue
		}
		for w, result := range s.args {
			to := result.buffer.resolved()
			if !result.written || to.first != i || to.base >= plan.FirstInputBase && to.base < plan.FirstInputBase+len(p.inputs) {
				continue
			}
			operands := s.args
			if s.collective() != nil { // it may have thousands of parts, and each can overwrite only its own source
				operands = s.args[w+1 : w+2]
			}
			*p.effort += len(operands)
			for _, operand := range operands {
				from := operand.buffer.resolved()
				if from != nil && from.base == plan.ArenaBase && from.first < i && from.bytes == to.bytes && p.canOverwrite(i, from, to) {
					from.absorb(to)
					break
				}
			}
		}
	}
}

// overwriteInputs computes each update straight into its input, if the old value is not needed by then.
func (p *program) overwriteInputs() {
	lastCheck := -1
	for i, s := range p.steps {
		if _, host := s.kernel.(*plan.Host); host && s.nodes[0].Attrs.Has(ir.IsCheck) {
			lastCheck = i
		}
	}
	for i, out := range p.graph.Outputs {
		if out.Over == ir.Fresh {
			continue
		}
		input, update := p.inputs[out.Over], p.outputs[i].resolved()
		if update.first > lastCheck && (input.busy < update.first || p.canOverwrite(update.first, input, update)) {
			input.absorb(update)
		}
	}
}

// canOverwrite reports whether a step is the last to use one buffer, and may write into the same memory another
// that it is the first to use.
func (p *program) canOverwrite(index int, from, to *buffer) bool {
	s := p.steps[index]
	if from.last != index || s.collective() == nil && from.busy != index {
		return false
	}
	for _, r := range from.lastArgs {
		for _, w := range to.firstArgs {
			if s.args[r].written || !s.writesWhereItReads(w, r) {
				return false
			}
		}
	}
	return true
}

// writesWhereItReads reports whether each element of argument w is written only after the same of argument r was last read.
// That also holds if they are different columns of the same rows, as the halves of a gated layer's gradient are.
func (s *step) writesWhereItReads(w, r int) bool {
	shift := s.args[w].Offset - s.args[r].Offset
	if s.args[w].dtype.Size() != s.args[r].dtype.Size() {
		return false
	}
	switch k := s.kernel.(type) {
	case *plan.Collective:
		return shift == 0 && r == w+1 && k.Op.Pattern().InPlace()
	case *plan.Loop:
		return sameStrides(k.Args[w].Strides, k.Args[r].Strides) && (shift == 0 || liesBeside(&k.Kernel, k.Args[w].Strides, shift)) &&
			!slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather && in.Arg == r }) &&
			!slices.ContainsFunc(k.Stores, func(store loop.Store) bool { return store.Kind != loop.Element && store.Arg == w })
	}
	return false
}

// liesBeside reports whether a kernel's dense rows, once shifted by some elements, lie wholly in the gaps between them.
func liesBeside(k *loop.Kernel, s loop.Strides, shift int) bool {
	if s.Col != 1 || len(s.Rows) == 0 {
		return false
	}
	pitch, shift := slices.Min(s.Rows), max(shift, -shift)
	return k.Cols <= shift && shift+k.Cols <= pitch && !slices.ContainsFunc(s.Rows, func(stride int) bool { return stride%pitch != 0 })
}
