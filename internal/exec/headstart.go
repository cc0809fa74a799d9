package exec

import (
	"math"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
)

// HeadStart keeps a GPU or an idle core busy while a call is still being recorded, by issuing the first steps of the plan
// that the last call took. They write only to an arena of their own. So if this call ends otherwise, their work is
// simply dropped.
type HeadStart struct {
	loaded, plan *Executable // as it was first loaded, and as it is now
	program      device.Program
	background   device.Background // the program, if an idle core is to run it
	// legs are ever longer prefixes. A core follows the recording through them; a GPU has only one.
	legs       []prefix
	arenaBytes int64
	// asideSteps, if not zero, are so short that the core does them all: moving their data to other cores would cost more than it gains.
	asideSteps int

	mu  sync.Mutex // one call at a time gets a head start
	run device.Run
	// The small results of a run that is left to the core, and their place.
	results *memory.Results
	small   device.Ptr
}

// prefix is a plan's first steps, and what they need of the recording.
type prefix struct {
	steps     int
	inputs    []int // the numbers of the inputs that they read
	slotBytes int64
	records   int // so many have all of that
}

// Recording says how many of a call's records it takes to have an input, a node of the captured graph, a count, or
// so many bytes of slots.
type Recording struct {
	Records            int
	Input, Node, Count func(number int) int
	Slots              func(bytes int64) int
}

// secondsPerRecord is a generous figure for recording, which the first steps should outlast.
const secondsPerRecord = 0.6e-6

// HeadStart returns nil if the plan has no steps that can start early, or if its inputs may move meanwhile.
// arenaBytes is that of its last run.
func (e *Executable) HeadStart(recording Recording, arenaBytes int64) *HeadStart {
	x, h := e.x, &HeadStart{loaded: e, plan: e.latest()}
	_, onCore := h.plan.program.(device.Background)
	onCore = onCore && !x.ForceHeadStarts.Load()
	if arenaBytes == 0 || x.Memory.Offloads() || !x.Device.IsGPU() && !onCore && !x.ForceHeadStarts.Load() {
		return nil
	}
	prefixes := h.prefixes(recording, onCore)
	if len(prefixes) == 0 {
		return nil
	}
	longest := prefixes[len(prefixes)-1]
	if onCore {
		h.legs = earlierLegs(prefixes)
	}
	h.legs, h.arenaBytes = append(h.legs, longest), max(arenaBytes, h.plan.slotsAt()+longest.slotBytes)
	h.run.Bases, h.run.Counts = make([]device.Ptr, h.plan.Plan.Bases), make([]int, len(h.plan.Lengths))
	if onCore {
		h.program, h.background = h.plan.program, h.plan.program.(device.Background)
		return h
	}
	first := *h.plan.Plan
	first.Steps = first.Steps[:longest.steps]
	h.program = loadProgram(x.Device, h, &first)
	return h
}

// fewestRecords are those whose recording repays handing work to another core.
const fewestRecords = 64

// earlierLegs picks the prefixes that a core can run before the longest has its records.
func earlierLegs(prefixes []prefix) (legs []prefix) {
	const mostLegs, shortestLeg = 32, 12 // records, which take as long as a few trips between two cores
	last := prefixes[len(prefixes)-1].records
	gap, from := max(shortestLeg, last/mostLegs), -last
	for i, p := range prefixes[:len(prefixes)-1] {
		if next := prefixes[i+1].records; next > p.records && p.records >= from+gap {
			legs, from = append(legs, p), p.records
		}
	}
	return legs
}

// prefixes takes steps for as long as they pay. Each further one may put off the start, by needing more records.
func (h *HeadStart) prefixes(recording Recording, onCore bool) (prefixes []prefix) {
	const (
		shortestShare = 50 // recording must be at least this fraction of a core's plan
		longestShare  = 16 // the whole team waits for a core's last step, so that is at most this fraction of recording
	)
	e := h.plan
	spans, total := e.Estimate(e.x.Device.Target())
	seconds := secondsPerRecord * float64(recording.Records)
	if onCore && (recording.Records < fewestRecords || total > shortestShare*seconds) {
		return nil
	}
	for onCore && total < seconds && h.asideSteps < len(spans) && computes(&e.Plan.Steps[h.asideSteps]) {
		h.asideSteps++
	}
	longer := prefix{records: 1}
	for i, span := range spans {
		if !touchesOnlyScratch(&e.Plan.Steps[i], e.inputs) || span.Start > seconds {
			break
		}
		longer.addStep(e, recording)
		tooMany := i > len(spans)/4
		if onCore {
			tooMany = h.asideSteps == 0 && span.End-span.Start > seconds/longestShare
		}
		if tooMany || longer.records == recording.Records {
			break
		}
		prefixes = append(prefixes, longer)
	}
	return prefixes
}

// addStep takes in the plan's next step, and waits for as many records as that needs.
func (p *prefix) addStep(e *Executable, recording Recording) {
	for _, n := range e.Nodes[p.steps] {
		// Kernels trust their indices, which are proved to be in range only as the op is recorded.
		if n.Op == ir.Gather || n.Op.IsScatter() {
			p.records = max(p.records, recording.Node(n.Origin))
		}
	}
	step := &e.Plan.Steps[p.steps]
	if extent, _ := plan.Varying(step.Kernel); extent != plan.Fixed {
		p.records = max(p.records, recording.Count(e.Lengths[step.Count].Count))
	}
	for _, arg := range step.Args {
		if input := arg.Base - plan.FirstInputBase; arg.Base == plan.SlotBase && arg.High > p.slotBytes {
			p.slotBytes, p.records = arg.High, max(p.records, recording.Slots(arg.High))
		} else if input >= 0 && !slices.Contains(p.inputs, input) {
			p.inputs, p.records = append(p.inputs, input), max(p.records, recording.Input(input))
		}
	}
	p.steps++
}

func computes(step *plan.Step) bool {
	switch step.Kernel.(type) {
	case *plan.Collective, *plan.Wait, *plan.Host:
		return false
	}
	return true
}

func touchesOnlyScratch(step *plan.Step, inputs int) bool {
	return computes(step) && !slices.ContainsFunc(step.Args, func(arg plan.Arg) bool {
		return arg.Base != plan.ArenaBase && (arg.Written || arg.Base >= plan.FirstInputBase+inputs)
	})
}

// Records says, for each leg, how many records a call must have repeated before Begin.
func (h *HeadStart) Records() (records []int) {
	for _, leg := range h.legs {
		records = append(records, leg.records)
	}
	return records
}

// IsOutdated reports whether the graph has been planned again since, to fit the budget.
func (h *HeadStart) IsOutdated() bool { return h.plan != h.loaded.latest() }

// room is the largest arena that the budget allows beside the tensors that exist now.
func (h *HeadStart) room() int64 {
	if h.plan.fit == nil {
		return math.MaxInt64
	}
	return h.plan.fit.budget - h.plan.x.Memory.HeldBytes() - h.plan.freshBytes
}

// Begin issues the steps up to the end of a leg and notes them in begun, unless something is in the way. It never fails: the
// run itself may find a way, and otherwise says what is wrong.
func (h *HeadStart) Begin(begun *Begun, leg int, input func(number int) Buffer, slots []byte, counts ir.Counts) {
	p, room := &h.legs[leg], int64(0)
	onHost := func(number int) bool { return input(number).Storage.Host != nil }
	if slices.ContainsFunc(p.inputs[begun.inputs:], onHost) {
		return
	}
	if begun.working == nil {
		h.plan.x.Device.CatchUp() // the last call's run may still have the lock
		room = h.room()
		// If there is an arena already, no core was idle for the last leg.
		if begun.of != nil || h.plan.x.observer.Load() != nil || room < h.arenaBytes || h.IsOutdated() || !h.mu.TryLock() {
			return
		}
	}
	h.plan.setCounts(&h.run, counts)
	err := fault.Catch(func() { h.issue(begun, p, input, slots, room) })
	if begun.working == nil {
		h.mu.Unlock()
	}
	if err != nil {
		begun.Abandon()
	}
}

// issue takes an arena for begun unless it has one, and starts the rest of the prefix in it without waiting. The caller holds h.mu.
func (h *HeadStart) issue(begun *Begun, p *prefix, input func(number int) Buffer, slots []byte, room int64) {
	x := h.plan.x
	if begun.of == nil {
		*begun = Begun{of: h.plan, arena: x.Memory.TakeArena(h.arenaBytes, room)}
		x.fillUnused(begun.arena.Ptr, h.arenaBytes)
		h.plan.fit.enforce(x.Memory)
	}
	slotsAt := begun.arena.Ptr + device.Ptr(h.plan.slotsAt())
	change(&h.run.Bases[plan.ArenaBase], begun.arena.Ptr)
	change(&h.run.Bases[plan.SlotBase], slotsAt)
	for _, number := range p.inputs[begun.inputs:] {
		in := input(number)
		change(&h.run.Bases[plan.FirstInputBase+number], in.Storage.Ptr+in.shift())
	}
	begun.inputs = len(p.inputs)
	if end := int(p.slotBytes); end > begun.sent {
		fault.Check("run", x.Device.WriteFrom(slotsAt+device.Ptr(begun.sent), slots, begun.sent, end))
		begun.sent = end
	}
	if h.background == nil {
		fault.Check("run", x.Device.Run(h.program, &h.run, 0, p.steps))
		begun.steps = p.steps
	} else {
		h.allow(begun, p.steps)
	}
}

// change leaves alone what is as it should be, since a core may be reading it.
func change[T comparable](at *T, to T) {
	if *at != to {
		*at = to
	}
}

// allow has a core work up to a step, if one is idle. The caller holds h.mu.
func (h *HeadStart) allow(begun *Begun, to int) {
	d := h.plan.x.Device
	if begun.working != nil {
		if d.Extend(h.background, &h.run, to) {
			return
		}
		begun.steps, begun.working = h.background.Stop(&h.run), nil
	}
	if d.Start(h.background, &h.run, begun.steps, to) {
		begun.working = h
	}
}

// Finish implements device.Unfinished.
func (h *HeadStart) Finish(within func(call func() error) error) error {
	defer h.mu.Unlock()
	h.background.Await(&h.run)
	from := h.background.Stop(&h.run)
	finish := func(results []byte) error {
		return within(func() error {
			if from < h.asideSteps {
				if err := h.program.Run(&h.run, from, h.asideSteps); err != nil {
					return err
				}
			}
			return h.plan.x.Device.Device.Read(results, h.small, 0)
		})
	}
	return h.results.Deliver(finish)
}

// Begun is an arena in which a plan's first steps have been issued. The zero value has none.
type Begun struct {
	of      *Executable
	arena   memory.Block
	steps   int
	inputs  int        // how many of a prefix's are bound
	sent    int        // the bytes of slots that the arena holds
	working *HeadStart // not nil while a core may be at work on them; it is then locked
}

// stop takes the arena back from a core, however far that has come.
func (b *Begun) stop() {
	if h := b.working; h != nil {
		b.steps, b.working = h.background.Stop(&h.run), nil
		h.mu.Unlock()
	}
}

// leave has the core do the rest of a very short plan, on the addresses of a run that is ready, and returns the small results
// to come. Otherwise it stops the core and returns nil, and the run takes the steps that are left.
func (b *Begun) leave(state *runState) (results *memory.Results) {
	h := b.working
	if h == nil || h.asideSteps == 0 || state.Timings != nil {
		b.stop()
		return nil
	}
	for i, base := range state.Bases {
		change(&h.run.Bases[i], base)
	}
	for i, count := range state.Counts {
		change(&h.run.Counts[i], count)
	}
	h.allow(b, len(h.plan.Plan.Steps))
	switch {
	case b.working == nil:
		h.mu.Unlock()
	case h.asideSteps < len(h.plan.Plan.Steps):
		h.background.Await(&h.run)
		b.stop()
	default:
		results = memory.ResultsToCome(h.plan.smallBytes)
		h.results, h.small, b.working = results, state.small, nil
		h.plan.x.Device.Leave(h)
	}
	return results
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
	if b.of == e && b.arena.Bytes >= call.ArenaBytes && call.Around == nil {
		taken, *b = *b, Begun{}
	}
	b.Abandon()
	return taken
}
