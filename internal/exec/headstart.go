package exec

import (
	"math"
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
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
	steps        int               // that may start early
	// legs are the numbers of records at which a call goes on with those. A core follows the recording; a GPU has only one leg.
	legs       []int
	arenaBytes int64
	// asideSteps, if not zero, are so short that the core does them all: moving their data to other cores would cost more than it gains.
	asideSteps int

	mu    sync.Mutex // one call at a time gets a head start
	run   device.Run
	needs []need // of those steps, in the order of their records
	// The small results of a run that is left to the core, and their place.
	results *memory.Results
	small   device.Ptr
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
	h.chooseSteps(recording, onCore)
	if h.steps == 0 {
		return nil
	}
	h.chooseLegs(onCore)
	h.arenaBytes = arenaBytes
	for _, n := range h.needs {
		h.arenaBytes = max(h.arenaBytes, h.plan.slotsAt()+int64(n.high))
	}
	h.run.Bases, h.run.Counts = make([]device.Ptr, h.plan.Plan.Bases), make([]int, len(h.plan.Lengths))
	if onCore {
		h.program, h.background = h.plan.program, h.plan.program.(device.Background)
		return h
	}
	first := *h.plan.Plan
	first.Steps = first.Steps[:h.steps]
	h.program = loadProgram(x.Device, h, &first)
	return h
}

// fewestRecords are those whose recording repays handing work to another core.
const fewestRecords = 64

// chooseLegs spreads a core's legs over the needs, from the first that its first step cannot do without.
func (h *HeadStart) chooseLegs(onCore bool) {
	const mostLegs, shortestLeg = 32, 12 // records, which take as long as a few trips between two cores
	first, last := 1, 1
	for _, n := range h.needs {
		last = n.records
		if n.step == 0 && n.input < 0 && !n.isFloat {
			first = n.records
		}
	}
	for _, n := range h.needs {
		if onCore && n.records >= first && n.records < last {
			h.legs, first = append(h.legs, n.records), n.records+max(shortestLeg, last/mostLegs)
		}
	}
	h.legs = append(h.legs, last)
}

// chooseSteps takes steps for as long as they pay. Each further one may put off the start, by needing more records.
func (h *HeadStart) chooseSteps(recording Recording, onCore bool) {
	const (
		shortestShare = 50 // recording must be at least this fraction of a core's plan
		longestShare  = 16 // the whole team waits for a core's last step, so that is at most this fraction of recording
	)
	e := h.plan
	spans, total := e.Estimate(e.x.Device.Target())
	seconds := secondsPerRecord * float64(recording.Records)
	if onCore && (recording.Records < fewestRecords || total > shortestShare*seconds) {
		return
	}
	for onCore && total < seconds && h.asideSteps < len(spans) && computes(&e.Plan.Steps[h.asideSteps]) {
		h.asideSteps++
	}
	seen := map[subject]bool{}
	for i, span := range spans {
		if !touchesOnlyScratch(&e.Plan.Steps[i], e.inputs) || span.Start > seconds {
			break
		}
		needs := e.needsOf(i, recording, seen)
		tooMany := i > len(spans)/4
		if onCore {
			tooMany = h.asideSteps == 0 && span.End-span.Start > seconds/longestShare
		}
		if tooMany || slices.ContainsFunc(needs, func(n need) bool { return n.records == recording.Records }) {
			break
		}
		h.steps, h.needs = i+1, append(h.needs, needs...)
	}
	slices.SortStableFunc(h.needs, func(a, b need) int { return a.records - b.records })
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
func (h *HeadStart) Records() []int { return h.legs }

// IsOutdated reports whether the graph has been planned again since, to fit the budget.
func (h *HeadStart) IsOutdated() bool { return h.plan != h.loaded.latest() }

// room is the largest arena that the budget allows beside the tensors that exist now.
func (h *HeadStart) room() int64 {
	if h.plan.fit == nil {
		return math.MaxInt64
	}
	return h.plan.fit.budget - h.plan.x.Memory.HeldBytes() - h.plan.freshBytes
}
