package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// program is a list of steps on buffers that have no addresses yet.
type program struct {
	graph    *ir.Graph
	target   *plan.Target
	views    *Views
	effort   *int
	steps    []*step
	groups   []*ir.Ranks
	inputs   []*buffer
	outputs  []*buffer
	bases    int
	slots    *buffer
	numbered map[instrKey]int // the instructions of the loop kernel that is being written
	homes    map[*ir.Value]*buffer
	hosts    map[*ir.Value]source // for a value that lies in another's memory, its place there
}

// buffer is memory for values, one after another.
type buffer struct {
	bytes  int64
	base   int // plan.ArenaBase, unless the caller supplies the memory
	offset int64
	values []*ir.Value
	into   *buffer // the buffer that this one has become
	// first and last are the steps that use it. A collective uses it until its wait, which is busy.
	first, last, busy int
	// firstArgs and lastArgs are its places among the arguments of those two steps.
	firstArgs, lastArgs []int
}

// resolved is the buffer that b has become, or nil if b is.
func (b *buffer) resolved() *buffer {
	for b != nil && b.into != nil {
		b = b.into
	}
	return b
}

// access is an argument of a step. Its buffer is nil if the argument is absent.
type access struct {
	buffer *buffer
	ir.Layout
	dtype   ir.DType
	written bool
}

type step struct {
	kernel plan.Kernel
	length ir.Length // of the kernel's size that varies, if one does
	args   []access
	nodes  []*ir.Node
	// finishesSums marks the second stage of sums down columns.
	finishesSums bool
	aside        bool  // see plan.Step
	awaited      *step // for a wait, its collective
	done         int   // for a collective, the first step that waits for it; otherwise the last that may run together with it
}

// newProgram prepares for a graph's steps. It decides which values lie in another's memory.
func newProgram(g *ir.Graph, opts *Options) *program {
	p := &program{
		graph: g, target: opts.Target, effort: opts.Effort, views: NewViews(g, opts.Target), bases: plan.FirstInputBase + g.Inputs,
		slots: &buffer{base: plan.SlotBase}, homes: map[*ir.Value]*buffer{}, hosts: map[*ir.Value]source{},
		numbered: map[instrKey]int{},
	}
	for i := range g.Inputs {
		p.inputs = append(p.inputs, &buffer{base: plan.FirstInputBase + i})
	}
	for _, n := range g.Nodes {
		if i := UpdatedOperand(n); i >= 0 {
			p.hosts[n.In[i]] = p.views.of(n.Out[0])
		} else if n.Op == ir.Concat {
			for _, part := range Segments(n.Out[0]) {
				written, layout := p.views.of(part.Value).base, partLayout(n, part)
				layout, _ = layout.Reshaped(written.Of.Shape)
				p.hosts[written] = source{base: n.Out[0], Layout: layout}
			}
		}
	}
	for _, out := range g.Outputs {
		p.outputs = append(p.outputs, p.write(p.views.of(out.Value).base).buffer)
	}
	return p
}

// addSteps adds the kernels of groups, in their order.
func (p *program) addSteps(groups []*group) error {
	feeders := map[*member]*group{}
	for _, group := range groups {
		if first := group.members[0]; IsFusible(first.Node) {
			if scatter := p.scatterFedBy(group); scatter != nil {
				feeders[scatter] = group
			} else {
				p.lowerLoop(group)
			}
		} else if feeder := feeders[first]; feeder != nil {
			p.lowerScatterLoop(feeder, first)
		} else if IsOwnStep(first.Node) {
			if err := p.lowerLibrary(first); err != nil {
				return err
			}
		}
	}
	return nil
}

// postponeSecondStages runs the small kernels that finish column sums side by side, when the first of them is needed.
// A GPU then makes one launch of the equal ones. Most are the gradients of biases, which only the optimizer reads.
func (p *program) postponeSecondStages() {
	const mostPostponed = 64
	var steps, postponed []*step
	unfinished := map[*buffer]bool{}
	for _, s := range p.steps {
		if len(postponed) == mostPostponed || slices.ContainsFunc(s.args, func(a access) bool { return unfinished[a.buffer] }) {
			steps, postponed = append(steps, postponed...), nil
			clear(unfinished)
		}
		if !s.finishesSums {
			steps = append(steps, s)
			continue
		}
		postponed = append(postponed, s)
		for _, a := range s.args {
			unfinished[a.buffer] = true
		}
	}
	p.steps = append(steps, postponed...)
}

// placeOf is where a computed value is written.
func (p *program) placeOf(v *ir.Value) source {
	if place, ok := p.hosts[v]; ok {
		return place
	}
	return p.views.of(v)
}

func (p *program) write(v *ir.Value) access {
	a := p.read(p.placeOf(v))
	a.written = true
	return a
}

// read returns the argument for a place in memory. A computed value gets its buffer when it is first named.
func (p *program) read(from source) access {
	v := from.base
	a := access{buffer: p.homes[v], Layout: from.Layout, dtype: v.Of.DType}
	switch {
	case v.Is(ir.Input):
		a.buffer = p.inputs[v.Node.Attrs.Input]
	case v.Is(ir.Slot):
		a.buffer, a.Offset = p.slots, a.Offset+v.Node.Attrs.Offset/a.dtype.Size()
	case a.buffer == nil:
		whole := p.views.layoutOf(v)
		_, end := whole.Bounds()
		a.buffer = &buffer{bytes: int64(end) * int64(a.dtype.Size()), values: []*ir.Value{v}}
		p.homes[v] = a.buffer
	}
	return a
}

// loopArg describes an access to a loop kernel.
func (a *access) loopArg(strides loop.Strides) loop.Arg {
	return loop.Arg{DType: a.dtype, Strides: strides, Written: a.written, Aligned: a.Offset*a.dtype.Size()%16 == 0}
}
