package exec

import (
	"runtime"
	"slices"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/memory"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Call is the data of one run of a graph.
type Call struct {
	// An input that an output overwrites is written in place if its storage has at most two references: its variable's,
	// and the caller's for this run. Otherwise a tensor still shows the old value, and the update goes to a copy.
	Inputs []Buffer
	Slots  []byte
	Counts ir.Counts
	Host   Host
	// Outputs has room for each output of the graph. The caller gets a reference to each, unless the run fails.
	Outputs []Buffer
	// Around, if not nil, is given each stage of the run to perform.
	Around func(stage int, run func())
	// Begun, if not nil, may hold the plan's first steps, which the run then takes over.
	Begun *Begun
	// ArenaBytes is set by the run.
	ArenaBytes int64
}

type runState struct {
	device.Run
	staged []byte // the slots, and the inputs that lie on the host
	direct int    // so many bytes of slots come before those, and are too many to gather
	small  device.Ptr
	early  *memory.Results // once the run has taken them
}

func (e *Executable) takeState() *runState {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last := len(e.idle) - 1; last >= 0 {
		state := e.idle[last]
		e.idle = e.idle[:last]
		return state
	}
	return &runState{Run: device.Run{Bases: make([]device.Ptr, e.Plan.Bases), Groups: e.comms, Counts: make([]int, len(e.Lengths))}}
}

// Run issues the plan's steps, and may return before they are done. Several goroutines may run one plan at once.
func (e *Executable) Run(call *Call) {
	x, finished := e.x, false
	if x.Device.IsShut() {
		fault.Check("run", device.ErrClosed)
	}
	e, largestArena := e.fitted(call.Inputs)
	state := e.takeState()
	e.setCounts(&state.Run, call.Counts)
	// Past the plan's arena lie the small results, and then the data from the host.
	smallAt, stagedAt := alignUp(e.Plan.ArenaBytes, plan.Alignment), e.slotsAt()
	state.stage(x.Memory, call)
	call.ArenaBytes = stagedAt + int64(state.direct+len(state.staged))
	begun := call.Begun.takeOver(e, call)
	arena, sent := begun.arena, begun.sent
	if arena.Bytes == 0 && call.ArenaBytes > 0 {
		arena = x.Memory.TakeArena(call.ArenaBytes, largestArena)
		x.fillUnused(arena.Ptr, call.ArenaBytes)
	}
	defer func() {
		if !finished {
			begun.stop()
			_ = x.Device.Sync() // the failure that is on its way says more
			x.release(call.Outputs)
		}
		if arena.Bytes > 0 {
			x.Memory.ReturnArena(arena)
		}
	}()
	state.Bases[plan.ArenaBase], state.Bases[plan.SlotBase] = arena.Ptr, arena.Ptr+device.Ptr(stagedAt)
	if e.Plan.HostBytes > 0 {
		onHost := x.Memory.TakeHostArena(e.Plan.HostBytes)
		defer x.Memory.ReturnHostArena(onHost)
		x.fillUnused(onHost.Ptr, e.Plan.HostBytes)
		state.Bases[e.Plan.HostBase()] = onHost.Ptr
	}
	watch := x.observer.Load().begin(e, state)
	state.bindInputs(call)
	state.small, state.early = arena.Ptr+device.Ptr(smallAt), nil
	e.bindOutputs(state, call)
	if sent < state.direct {
		fault.Check("run", x.Device.WriteFrom(state.Bases[plan.SlotBase]+device.Ptr(sent), call.Slots, sent, state.direct))
	}
	if len(state.staged) > 0 {
		fault.Check("run", x.Device.Write(state.Bases[plan.SlotBase]+device.Ptr(state.direct), state.staged))
	}
	results := begun.leave(state)
	switch from := begun.steps; {
	case results != nil:
	case len(e.groups) > 0:
		e.communicate(func() { e.runStages(state, call, from) })
	default:
		e.runStages(state, call, from)
	}
	watch.end()
	e.finishOutputs(state, call, results)
	finished = true
	runtime.KeepAlive(call)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.idle = append(e.idle, state)
}

// setCounts gives a run its live sizes. For a head start, those of the counts that are yet to come stay as they are.
func (e *Executable) setCounts(run *device.Run, counts ir.Counts) {
	for i, length := range e.Lengths {
		if length.Count < len(counts) {
			change(&run.Counts[i], length.At(counts))
		}
	}
}

// slotsAt is where the data from the host lies in a run's arena.
func (e *Executable) slotsAt() int64 {
	return alignUp(e.Plan.ArenaBytes, plan.Alignment) + alignUp(e.smallBytes, plan.Alignment)
}

// stage gathers the slots and the inputs that lie on the host, and leaves the offset of each such input in its base.
func (state *runState) stage(pool *memory.Pool, call *Call) {
	const unit = 64 << 10
	state.direct = len(call.Slots) / unit * unit
	state.staged = append(state.staged[:0], call.Slots[state.direct:]...)
	for i, in := range call.Inputs {
		if in.Storage.Host != nil {
			state.staged = PadTo(state.staged, 16)
			state.Bases[plan.FirstInputBase+i] = device.Ptr(state.direct + len(state.staged))
			state.staged = append(state.staged, pool.HostBytes(in.Storage)...)
			if in.Type.Varies() && in.Layout == nil { // a scan runs to the bound
				state.staged = append(state.staged, make([]byte, max(int(in.Type.Bytes())-len(in.Storage.Host), 0))...)
			}
		}
	}
}

func (state *runState) bindInputs(call *Call) {
	for i, in := range call.Inputs {
		base := &state.Bases[plan.FirstInputBase+i]
		if in.Storage.Host != nil {
			*base += state.Bases[plan.SlotBase] + in.shift()
		} else {
			*base = in.Storage.Ptr + in.shift()
		}
	}
}

// bindOutputs gives each output its memory. An update overwrites its input, unless another tensor still shows that: then it
// goes to a copy. Small results lie in the arena until they are taken.
func (e *Executable) bindOutputs(state *runState, call *Call) {
	for i, out := range e.Graph.Outputs {
		to, base := &call.Outputs[i], &state.Bases[e.Outputs[i]]
		to.Type = &out.Value.Of
		switch {
		case e.small[i] >= 0:
			*base = state.small + device.Ptr(e.small[i])
			continue
		case out.Over == ir.Fresh:
			to.Storage = e.x.Memory.New(to.Type.Bytes())
			e.x.fillUnused(to.Storage.Ptr, to.Type.Bytes())
		case call.Inputs[out.Over].Storage.Refs() <= 2:
			to.Storage = call.Inputs[out.Over].Storage.Retain()
		default:
			to.Storage = e.x.Memory.Clone(call.Inputs[out.Over].Storage)
		}
		*base = to.Storage.Ptr
	}
}

// finishOutputs hands over the small results, which it takes unless they are given. It marks the others with the work that a read of them must wait for.
func (e *Executable) finishOutputs(state *runState, call *Call, results *memory.Results) {
	if results == nil && e.smallBytes > 0 && (state.early == nil || !e.early.areAll) {
		results = e.x.Memory.TakeResults(state.small, e.smallBytes)
	}
	mark := e.x.Device.Mark()
	for i := range call.Outputs {
		switch to, at := &call.Outputs[i], e.small[i]; {
		case at < 0:
			to.Storage.Wrote(mark)
		case state.early != nil && e.early.isEarly[i]:
			to.Storage = state.early.Part(at, to.Type.Bytes())
		default:
			to.Storage = results.Part(at, to.Type.Bytes())
		}
	}
}

// communicate announces the plan's collectives and runs it. If it fails, the other ranks must not wait for this one.
func (e *Executable) communicate(run func()) {
	err := fault.Catch(func() {
		for i, comm := range e.comms[:len(e.groups)] {
			fault.Check("collective", comm.Announce(e.announced[i]))
		}
		run()
	})
	if err != nil {
		for _, group := range e.groups {
			group.Fail(err)
		}
		panic(err)
	}
	e.x.mu.Lock()
	defer e.x.mu.Unlock()
	for _, list := range e.announced {
		for _, k := range list {
			e.x.collectives[k.Op]++
		}
	}
}

func (e *Executable) runStages(state *runState, call *Call, from int) {
	if call.Around == nil {
		if e.early.steps > 0 {
			e.runSteps(state, call, from, e.early.steps)
			state.early, from = e.x.Memory.TakeResults(state.small, e.smallBytes), max(from, e.early.steps)
		}
		e.runSteps(state, call, from, len(e.Plan.Steps))
		return
	}
	for stage, to := range e.stages {
		call.Around(stage, func() { e.runSteps(state, call, from, to) })
		from = to
	}
}

// runSteps has the device run the steps from..to-1, apart from those of Go code.
func (e *Executable) runSteps(state *runState, call *Call, from, to int) {
	first, _ := slices.BinarySearch(e.hostSteps, from)
	for _, step := range e.hostSteps[first:] {
		if step >= to {
			break
		}
		if from < step {
			fault.Check("run", e.x.Device.Run(e.program, &state.Run, from, step))
		}
		state.timeHostStep(step, func() { e.runHostStep(state, call, step) })
		from = step + 1
	}
	if from < to {
		fault.Check("run", e.x.Device.Run(e.program, &state.Run, from, to))
	}
}

// runHostStep waits for the device, calls Go code on the live rows of the step's operands, and writes back its result, if any.
func (e *Executable) runHostStep(state *runState, call *Call, step int) {
	if e.x.IsFake {
		return
	}
	d, n, args := e.x.Device, e.Nodes[step][0], e.Plan.Steps[step].Args
	address := func(i int) device.Ptr { return state.Bases[args[i].Base] + device.Ptr(args[i].Offset) }
	operands := make([][]byte, len(n.In))
	for i, v := range n.In {
		operands[i] = make([]byte, (&ir.Type{DType: v.Of.DType, Shape: call.Counts.True(&v.Of.Shape)}).Bytes())
		fault.Check("run", d.Read(operands[i], address(i), d.Mark()))
	}
	if result := call.Host.RunHost(n, operands); result != nil {
		fault.Check("run", d.Write(address(len(operands)), result))
	}
}
