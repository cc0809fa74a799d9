package engine

import (
	"cmp"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// headStart keeps a GPU busy while a call is still being recorded, by issuing the first steps of the plan that the last
// call took. They write only to an arena of their own. So if this call ends otherwise, their work is simply dropped.
type headStart struct {
	cut     *cut
	plan    *executable
	program device.Program
	steps   int
	// trigger is a record before which the trace has all that the steps read.
	trigger    *record
	inputs     []int // the numbers of the inputs among that
	slotsAt    int64 // in the arena
	slotBytes  int64
	arenaBytes int64

	mu  sync.Mutex // one call at a time gets a head start
	run device.Run
}

// secondsPerRecord is a generous figure for recording, which the first steps should outlast.
const secondsPerRecord = 0.6e-6

// ForceHeadStarts has a device that gains nothing from head starts take them too, for tests.
func (s *Session) ForceHeadStarts(on bool) { s.forceHeadStarts.Store(on) }

func (s *Session) takesHeadStarts() bool {
	_, async := s.device.(device.GPU)
	return async || s.forceHeadStarts.Load()
}

// newHeadStart returns nil if a trace has no steps that can start early.
func (s *Session) newHeadStart(entry *cachedTrace, arenaBytes int64) *headStart {
	k := entry.path[len(entry.path)-1].cut
	e, planned := k.runner.(*executable)
	breaks := slices.ContainsFunc(entry.path, func(r *record) bool { return r.cut != nil && r.cut != k })
	if !planned || breaks || k.around != nil || arenaBytes == 0 {
		return nil
	}
	e = e.latest()
	h := &headStart{cut: k, plan: e, slotsAt: alignUp(e.Plan.ArenaBytes, plan.Alignment) + alignUp(e.smallBytes, plan.Alignment)}
	spans, _ := e.Estimate(s.device.Target())
	lastID := int32(-1)
	for i, step := range e.Plan.Steps {
		// Each further step puts off the start, since it needs more of the trace.
		if !touchesOnlyScratch(&step, len(k.inputs)) || spans[i].Start > secondsPerRecord*float64(len(entry.path)) || i > len(spans)/4 {
			break
		}
		h.steps++
		for _, n := range e.Nodes[i] {
			// Kernels trust their indices, which are proved to be in range only as the op is recorded.
			if n.Op == ir.Gather || n.Op == ir.ScatterAdd || n.Op == ir.ScatterSet {
				lastID = max(lastID, k.ids[n.Origin])
			}
		}
		for _, arg := range step.Args {
			if input := arg.Base - passes.FirstInputBase; arg.Base == passes.SlotBase {
				h.slotBytes = max(h.slotBytes, arg.High)
			} else if input >= 0 && !slices.Contains(h.inputs, input) {
				h.inputs, lastID = append(h.inputs, input), max(lastID, k.inputs[input])
			}
		}
	}
	var slotBytes int64
	for _, r := range entry.path[1:] {
		if r.first > lastID && slotBytes >= h.slotBytes {
			h.trigger = r
			break
		}
		if r.op == ir.Slot {
			slotBytes = int64(r.attrs.Axis) + r.types[0].Bytes()
		}
	}
	if h.steps == 0 || h.trigger == nil {
		return nil
	}
	h.arenaBytes = max(arenaBytes, h.slotsAt+h.slotBytes)
	first := *e.Plan
	first.Steps = first.Steps[:h.steps]
	h.program, h.run.Bases = s.loadProgram(h, &first), make([]device.Ptr, first.Bases)
	return h
}

// latest is the plan that has taken e's place to fit the budget, or else e.
func (e *executable) latest() *executable {
	if e.fit == nil {
		return e
	}
	return cmp.Or(e.fit.successor.Load(), e)
}

func (h *headStart) isOutdated() bool { return h.plan != h.cut.runner.(*executable).latest() }

// room is the largest arena that the budget allows beside the tensors that exist now.
func (h *headStart) room(s *Session) int64 {
	if h.plan.fit == nil {
		return math.MaxInt64
	}
	return h.plan.fit.budget - s.memory.heldBytes() - h.plan.freshBytes
}

func touchesOnlyScratch(step *plan.Step, inputs int) bool {
	switch step.Kernel.(type) {
	case *plan.Collective, *plan.Wait, *plan.Host:
		return false
	}
	return !slices.ContainsFunc(step.Args, func(arg plan.Arg) bool {
		return arg.Base != passes.ArenaBase && (arg.Written || arg.Base >= passes.FirstInputBase+inputs)
	})
}

func (s *Session) loadProgram(owner *headStart, p *plan.Plan) device.Program {
	program, err := s.device.Load(p)
	check("compile", err)
	closed := &s.closed
	runtime.AddCleanup(owner, func(p device.Program) {
		if !closed.Load() {
			p.Close()
		}
	}, program)
	return program
}

// begin issues the steps, unless something is in the way.
func (h *headStart) begin(s *Session, t *trace) {
	onHost := func(input int) bool { return t.ready[h.cut.inputs[input]].storage.host != nil }
	room := h.room(s)
	if s.memory.observer.Load() != nil || room < h.arenaBytes || h.isOutdated() || slices.ContainsFunc(h.inputs, onHost) || !h.mu.TryLock() {
		return
	}
	defer h.mu.Unlock()
	if Catch(func() { h.issue(s, t, room) }) != nil { // the run itself may find a way, and otherwise says what is wrong
		t.abandonHeadStart()
	}
}

func (h *headStart) issue(s *Session, t *trace, room int64) {
	t.begun = begunRun{of: h.plan, arena: s.takeArena(h.arenaBytes, room), steps: h.steps}
	slots := t.begun.arena.ptr + device.Ptr(h.slotsAt)
	h.run.Bases[passes.ArenaBase], h.run.Bases[passes.SlotBase] = t.begun.arena.ptr, slots
	for _, input := range h.inputs {
		v := t.ready[h.cut.inputs[input]]
		h.run.Bases[passes.FirstInputBase+input] = v.storage.ptr
		if v.layout != nil {
			shift, _ := rebased(v.layout)
			h.run.Bases[passes.FirstInputBase+input] += device.Ptr(shift * v.of.DType.Size())
		}
	}
	if h.slotBytes > 0 {
		check("run", s.device.Write(slots, t.slots[:h.slotBytes]))
	}
	check("run", h.program.Run(&h.run, 0, h.steps))
}

// abandonHeadStart gives up the arena of steps that no run has taken over.
func (t *trace) abandonHeadStart() {
	if t.begun.arena.bytes > 0 {
		t.owner.session.returnArena(t.begun.arena)
	}
	t.begun, t.head = begunRun{}, nil
}

// predictor decides when a function's next call is likely to repeat its last.
type predictor struct {
	head atomic.Pointer[headStart]

	mu       sync.Mutex
	latest   *cachedTrace
	streak   int // calls in a row that have taken it
	patience int // how many more than one are needed; it grows with each wrong guess
	refused  *cachedTrace
}

func (p *predictor) observe(s *Session, entry *cachedTrace, arenaBytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if entry != p.latest {
		if p.head.Swap(nil) != nil {
			p.patience = 4*p.patience + 16
		}
		p.latest, p.streak = entry, 0
	}
	if h := p.head.Load(); h != nil && h.isOutdated() {
		p.head.Store(nil)
	}
	if p.streak++; p.streak <= p.patience || p.head.Load() != nil || entry == p.refused {
		return
	}
	// The call has succeeded, and must not fail for want of a head start.
	var h *headStart
	_ = Catch(func() { h = s.newHeadStart(entry, arenaBytes) })
	if p.head.Store(h); h == nil {
		p.refused = entry
	}
}
