package exec

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Begun is an arena in which a plan's first steps have been issued. The zero value has none.
type Begun struct {
	of    *Executable
	arena memory.Block
	steps int // that are done, unless a core is working
	sent  int // the bytes of slots that the arena holds

	head    *HeadStart // not nil while the call has its lock, and may go on with its steps
	met     int        // how many of its needs the recording has met
	most    int        // the steps before the first whose input lies on the host
	allowed int        // a core may go up to this step
	working bool
}

// Begin issues the steps that a leg allows and notes them in begun, unless something is in the way. It never fails: the
// run itself may find a way, and otherwise says what is wrong.
func (h *HeadStart) Begin(begun *Begun, leg int, input func(number int) Buffer, slots []byte, counts ir.Counts) {
	x, room := h.plan.x, int64(0)
	if begun.head == nil {
		x.Device.CatchUp() // the last call's run may still have the lock
		room = h.room()
		if begun.of != nil || x.observer.Load() != nil || room < h.arenaBytes || h.IsOutdated() || !h.mu.TryLock() {
			return
		}
		for i := range h.needs {
			if n := &h.needs[i]; n.input >= 0 && n.records <= h.legs[leg] && (n.step == 0 || h.background == nil) && input(n.input).Storage.Host != nil {
				h.mu.Unlock()
				return
			}
		}
	}
	err := fault.Catch(func() {
		if begun.head == nil {
			h.open(begun, leg, room)
		}
		h.plan.setCounts(&h.run, counts)
		h.advance(begun, h.legs[leg], input, slots)
	})
	if err != nil && begun.of == nil {
		h.mu.Unlock()
	} else if err != nil {
		begun.Abandon()
	}
}

// open takes an arena for begun, and guesses what it can of the needs that come after its first leg. The caller holds h.mu.
func (h *HeadStart) open(begun *Begun, leg int, room int64) {
	x := h.plan.x
	arena := x.Memory.TakeArena(h.arenaBytes, room)
	*begun = Begun{of: h.plan, arena: arena, head: h, most: h.steps}
	x.fillUnused(arena.Ptr, h.arenaBytes)
	h.plan.fit.enforce(x.Memory)
	slotsAt := arena.Ptr + device.Ptr(h.plan.slotsAt())
	change(&h.run.Bases[plan.ArenaBase], arena.Ptr)
	change(&h.run.Bases[plan.SlotBase], slotsAt)
	limit := h.steps
	for i := range slices.Backward(h.needs) {
		n := &h.needs[i]
		switch {
		case n.records <= h.legs[leg] || !n.guess():
			limit = min(limit, n.step)
		case n.input >= 0:
			change(&h.run.Bases[plan.FirstInputBase+n.input], n.held.Ptr+n.shift)
		default:
			fault.Check("run", x.Device.Write(slotsAt+device.Ptr(n.low), n.data))
		}
		n.limit = limit
	}
}

// advance takes what so many records have, and starts the steps that wait for nothing more.
func (h *HeadStart) advance(begun *Begun, records int, input func(number int) Buffer, slots []byte) {
	x, end := h.plan.x, begun.sent
	for ; begun.met < len(h.needs) && h.needs[begun.met].records <= records; begun.met++ {
		n := &h.needs[begun.met]
		if !h.meet(begun, n, input, slots) {
			begun.stop()
			return
		}
		n.drop(x.Memory)
		end = max(end, n.high)
	}
	to := begun.most
	if begun.met < len(h.needs) {
		to = min(to, h.needs[begun.met].limit)
	}
	if end > begun.sent {
		fault.Check("run", x.Device.WriteFrom(h.run.Bases[plan.SlotBase]+device.Ptr(begun.sent), slots, begun.sent, end))
		begun.sent = end
	}
	if h.background == nil {
		fault.Check("run", x.Device.Run(h.program, &h.run, 0, to))
		begun.steps = to
		begun.stop()
	} else if to > begun.allowed && !h.allow(begun, to) {
		begun.stop()
	}
}

// meet gives the run what the call has for a need. It returns false if that was guessed wrongly.
func (h *HeadStart) meet(begun *Begun, n *need, input func(number int) Buffer, slots []byte) bool {
	if n.input < 0 {
		return h.background == nil || !n.meetSlots(slots)
	}
	in := input(n.input)
	if in.Storage.Host != nil {
		begun.most = min(begun.most, n.step)
		return !n.count(false)
	}
	if h.background != nil && n.meetInput(in) {
		return false
	}
	change(&h.run.Bases[plan.FirstInputBase+n.input], in.Storage.Ptr+in.shift())
	return true
}

// change leaves alone what is as it should be, since a core may be reading it.
func change[T comparable](at *T, to T) {
	if *at != to {
		*at = to
	}
}

// allow has a core work up to a step, and returns false if none is idle.
func (h *HeadStart) allow(begun *Begun, to int) bool {
	d := h.plan.x.Device
	begun.allowed = to
	if begun.working && d.Extend(h.background, &h.run, to) {
		return true
	}
	if begun.working {
		begun.steps = h.background.Stop(&h.run)
	}
	begun.working = d.Start(h.background, &h.run, begun.steps, to)
	return begun.working
}

// stop takes the arena back from a core, however far that has come. If a guess is still open, its work does not count.
func (b *Begun) stop() {
	h := b.head
	if h == nil {
		return
	}
	if b.working {
		b.steps = h.background.Stop(&h.run)
	}
	for i := b.met; i < len(h.needs); i++ {
		if n := &h.needs[i]; n.isGuessed {
			b.steps = 0
			n.drop(h.plan.x.Memory)
		}
	}
	b.head, b.working = nil, false
	h.mu.Unlock()
}

// leave has the core do the rest of a very short plan, on the addresses of a run that is ready, and returns the small results
// to come. Otherwise it stops the core and returns nil, and the run takes the steps that are left.
func (b *Begun) leave(state *runState) *memory.Results {
	h := b.head
	defer b.stop()
	if !b.working || h.asideSteps == 0 || state.Timings != nil || b.readsMovedInput(state) {
		return nil
	}
	for i, base := range state.Bases {
		change(&h.run.Bases[i], base)
	}
	for i, count := range state.Counts {
		change(&h.run.Counts[i], count)
	}
	if !h.allow(b, len(h.plan.Plan.Steps)) {
		return nil
	}
	if h.asideSteps < len(h.plan.Plan.Steps) {
		h.background.Await(&h.run)
		return nil
	}
	results := memory.ResultsToCome(h.plan.smallBytes)
	h.results, h.small, b.head = results, state.small, nil
	h.plan.x.Device.Leave(h)
	return results
}

// readsMovedInput reports whether the core may be reading an input that the run has elsewhere, as when an update goes to a copy.
func (b *Begun) readsMovedInput(state *runState) bool {
	for i := range b.head.needs {
		n := &b.head.needs[i]
		if base := plan.FirstInputBase + n.input; n.input >= 0 && n.step < b.allowed && b.head.run.Bases[base] != state.Bases[base] {
			return true
		}
	}
	return false
}

// Finish implements device.Unfinished.
func (h *HeadStart) Finish(within func(call func() error) error) error {
	defer h.mu.Unlock()
	h.background.Await(&h.run)
	from := h.background.Stop(&h.run)
	return h.results.Deliver(func(results []byte) error {
		return within(func() error {
			if from < h.asideSteps {
				if err := h.program.Run(&h.run, from, h.asideSteps); err != nil {
					return err
				}
			}
			return h.plan.x.Device.Device.Read(results, h.small, 0)
		})
	})
}

// Abandon gives up the arena of steps that no run has taken over.
func (b *Begun) Abandon() {
	b.stop()
	if b.arena.Bytes > 0 {
		b.of.x.Memory.ReturnArena(b.arena)
	}
	*b = Begun{}
}

// takeOver returns what has been begun, if that serves a call, and a core may still be at work on it. Otherwise it gives it up, since two
// arenas at once would break the budget.
func (b *Begun) takeOver(e *Executable, call *Call) (taken Begun) {
	if b == nil {
		return taken
	}
	if b.head != nil && b.met < len(b.head.needs) {
		b.stop()
	}
	if b.of == e && b.arena.Bytes >= call.ArenaBytes && call.Around == nil {
		taken, *b = *b, Begun{}
	}
	b.Abandon()
	return taken
}
