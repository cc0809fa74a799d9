package engine

import (
	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/host/scratch"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
	"github.com/sherd-ml/sherd/internal/recording"
	"github.com/sherd-ml/sherd/internal/rng"
)

type record = recording.Node[cut]

// MaxOps bounds the ops of one compiled call.
const MaxOps = 1 << 21

// trace is one call of a compiled function.
type trace struct {
	owner *Compiled
	path  recording.Path[cut] // from the trie's root
	known int                 // how much of the path is in the trie; the rest joins it if the call succeeds
	eager bool                // graphs that are not cached run op by op, and do not join the trie
	dry   bool                // the call is only sketched, and no graph of it may run
	ran   int                 // how much of the path has had its effects
	ids   []int32             // scratch for an op's operands
	attrs ir.Attrs            // and for its attributes, if they vary

	shared recording.Shared // by the records that this call makes
	counts ir.Counts
	pinned string // says where the call first pinned a size, if it has

	head  *headStart // that of the call which this one is expected to repeat
	leg   int        // the next of its legs
	begun exec.Begun
	call  call // of the last graph

	ready     []*Value                      // by id: inputs, and what breaks have exported
	inputs    scratch.Index[memory.Storage] // the first input on each storage
	views     map[inputKey]int32            // the others
	slots     []byte
	functions []*HostFunc
	cells     []cellState
	cellIndex scratch.Index[Cell]
	terms     []term         // what has been added to gradients
	loans     map[Unit]*Loan // see CallLoans
	once      map[any]*Value // see Once
	kept      []*Value
	scope     scope
	undo      []func() // reverts state on the host, if the call fails
	failure   error    // a failure that could not be raised where it happened
	draws     rng.Journal
	spare     lists

	// What a break must know in order that all ranks gather alike after it; see carryLoans.
	lent       []*Loan
	forced     []int32
	boundaries []*Value

	leaves []*Value // traced results of Leaf

	// Handles may outlive the call, so the memory of values is new each time. That of hidden values, which no user's code
	// gets to see, is used again: most are of that kind, and new memory is most of the cost of recording.
	values, hidden scratch.Slab[Value]
	hiding         bool // new values are hidden

	// The tape's memory is used again too, if the call has finished and left no way to reach it.
	nodes                   scratch.Slab[Node]
	edges                   scratch.Slab[Edge]
	lists                   scratch.Slab[*Value]
	saved                   scratch.Slab[Value] // the handles that its nodes hold
	finished, tapeIsReached bool
}

type inputKey struct {
	storage *memory.Storage
	layout  ir.Layout
	shape   ir.Shape // says what varies
}

func keyOfView(v *Value) inputKey { return inputKey{v.storage, v.placement(), v.of.Shape} }

// missed reports whether the call has left the trie.
func (t *trace) missed() bool { return t.known < len(t.path) }

// advance follows the trie by one record. If there is none, it starts a new one, which the caller completes.
func (t *trace) advance(c *Context, op ir.Op, a *ir.Attrs, in []int32, layout *ir.Layout, operands []*Value) (r *record, hit bool) {
	last := t.path.Last()
	r = last.Find(op, a, in, layout)
	if r != nil {
		t.path = append(t.path, r)
		t.known++
		if t.head != nil && t.head.triggers[t.leg] == r {
			t.beginHeadStart()
		}
		return r, true
	}
	if len(t.path) > MaxOps {
		c.FailOn(op.String(), nil, "a compiled call has more than %d ops", MaxOps)
	}
	r = &record{Record: t.shared.NewRecord(op, a, in, layout, int32(len(t.ready)), c.Here(operands))}
	if op != ir.NoOp {
		r.Types = t.shared.Types(c.infer(op, t.counts.TrueAttrs(r.Attrs), operands), &t.counts)
	}
	if !t.missed() {
		t.owner.diverge(c, t, last, r)
	}
	t.path = append(t.path, r)
	return r, false
}

// apply records an op, and returns its record and traced handles of its results.
func (t *trace) apply(c *Context, op ir.Op, a *ir.Attrs, in []*Value) (*record, []Value) {
	ids := t.idsOf(c, in)
	if a.Shape.Varies() {
		a = t.inGraph(c, a)
	}
	r, _ := t.advance(c, op, a, ids, nil, in)
	results := t.newValues(len(r.Types))
	for i := range results {
		v := &results[i]
		v.of, v.session, v.trace, v.id = t.counts.TrueType(&r.Types[i]), c.session, t, r.First+int32(i)
		t.ready = append(t.ready, nil)
	}
	return r, results
}

// idsOf returns the ids of an op's operands. They are good until the next call.
func (t *trace) idsOf(c *Context, in []*Value) []int32 {
	t.ids = t.ids[:0]
	for _, v := range in {
		id := v.id
		if v.trace == nil { // most operands are traced, and need no call
			id = t.idOf(c, v)
		}
		t.ids = append(t.ids, id)
	}
	return t.ids
}

// idOf is a traced value's id. A ready value becomes an input.
func (t *trace) idOf(c *Context, v *Value) int32 {
	if v.trace != nil {
		return v.id
	}
	return t.input(c, v)
}

func (t *trace) input(c *Context, v *Value) int32 {
	first, known := t.inputs.Get(v.storage)
	if known {
		if input := t.ready[first]; input.of == v.of && input.layout == v.layout || keyOfView(input) == keyOfView(v) {
			return first
		}
		if id, ok := t.views[keyOfView(v)]; ok {
			return id
		}
	}
	var layout *ir.Layout
	if v.layout != nil {
		_, rest := exec.Rebased(new(v.placementAtBound()))
		layout = &rest
	}
	t.advance(c, ir.Input, t.inGraph(c, &ir.Attrs{DType: v.of.DType, Shape: v.of.Shape}), nil, layout, nil)
	held, id := &t.hidden.Take(1)[0], int32(len(t.ready))
	held.of, held.session, held.storage, held.layout = v.of, v.session, v.storage.Retain(), v.layout
	t.ready = append(t.ready, held)
	if known {
		t.views[keyOfView(v)] = id
	} else {
		t.inputs.Add(v.storage, id)
	}
	return id
}

// newValues returns zeroed handles, which last as long as the call unless they are exported.
func (t *trace) newValues(n int) []Value {
	if t.hiding {
		return t.hidden.Take(n)
	}
	return t.values.Take(n)
}

// Hide says whether the trace's new values, if there is a trace, are hidden. It returns the setting before.
func (c *Context) Hide(hiding bool) (before bool) {
	if t := c.trace; t != nil {
		before, t.hiding = t.hiding, hiding
	}
	return before
}

// traced makes a new handle one of a value's data, in the trace.
func (t *trace) traced(c *Context, v *Value, into []Value) *Value {
	handle := &into[0]
	handle.of, handle.session, handle.trace, handle.id = v.of, v.session, t, t.idOf(c, v)
	return handle
}

// slot adds data from the host to the call.
func (t *trace) slot(c *Context, of ir.Type, data []byte) *Value {
	alignment := 16
	if len(data) > memory.LargestOnHost || of.Varies() {
		alignment = plan.Alignment
	}
	t.slots = exec.PadTo(t.slots, alignment)
	a := ir.Attrs{DType: of.DType, Shape: of.Shape, Offset: len(t.slots)}
	t.slots = scratch.Append(t.slots, data)
	if of.Varies() {
		t.slots = ir.AppendDeadRows(t.slots, &of)
	}
	_, results := t.apply(c, ir.Slot, &a, nil)
	return &results[0]
}

// OnFailure registers a function that reverts a change of state on the host, should the compiled call fail.
func (c *Context) OnFailure(undo func()) {
	if c.trace != nil {
		c.trace.undo = append(c.trace.undo, undo)
	}
}

// FailOnReturn has the compiled call, if there is one, fail with an *Error when its function returns.
func (c *Context) FailOnReturn(err error) {
	if c.trace != nil && c.trace.failure == nil {
		c.trace.failure = err
	}
}

// reset ends the call: its inputs are released, and the handles that were not exported expire.
func (t *trace) reset() {
	t.abandonHeadStart()
	for _, loan := range t.loans {
		loan.End(nil) // it has memory of its own if it was made in an eager region
	}
	clear(t.loans)
	clear(t.once)
	for _, v := range t.ready {
		v.Drop()
	}
	for _, v := range t.leaves {
		if v.trace != nil {
			v.Free()
		}
	}
	t.path, t.ready, t.functions, t.cells = scratch.Emptied(t.path), scratch.Emptied(t.ready), scratch.Emptied(t.functions), scratch.Emptied(t.cells)
	t.kept, t.undo, t.slots, t.failure = scratch.Emptied(t.kept), scratch.Emptied(t.undo), t.slots[:0], nil
	t.lent, t.forced, t.boundaries = scratch.Emptied(t.lent), nil, scratch.Emptied(t.boundaries)
	t.terms, t.leaves = scratch.Emptied(t.terms), scratch.Emptied(t.leaves)
	t.call = call{buffers: scratch.Emptied(t.call.buffers)}
	t.shared, t.counts, t.pinned = recording.Shared{}, t.counts[:0], ""
	t.inputs.Clear()
	clear(t.views)
	t.cellIndex.Clear()
	t.hidden.Recycle()
	t.values.Reset(expire)
	if t.finished && !t.tapeIsReached {
		t.nodes.Recycle()
		t.edges.Recycle()
		t.lists.Recycle()
		t.saved.Recycle()
	} else {
		t.nodes.Reset(nil)
		t.edges.Reset(nil)
		t.lists.Reset(nil)
		t.saved.Reset(expire)
	}
	t.finished, t.tapeIsReached = false, false
}

func expire(values []Value) {
	for i := range values {
		if v := &values[i]; v.trace != nil {
			v.trace, v.node, v.recipe, v.gone = nil, nil, nil, expired
		}
	}
}
