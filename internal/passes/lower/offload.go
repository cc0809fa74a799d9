package lower

import (
	"cmp"
	"slices"
	"sort"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/loop"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Offloading rewrites a finished plan. Buffers of the arena and lasting inputs leave the device between their uses, until the
// rest fits. The kernels and their order stay as they are, and so does every bit of the results.

// Movable is an input of a graph that may lie in the host's memory between runs.
type Movable struct {
	Input        int
	Bytes, Takes int64 // its size, and that of its memory
	IsAway       bool  // it must
}

// Offload is what Result.Offloaded needs to know.
type Offload struct {
	Movable []Movable
	// Seconds has the estimated time of each step, and SecondsPerByte that of a transfer.
	Seconds        []float64
	SecondsPerByte float64
}

// leastMoved is the size below which a buffer is not worth a transfer.
const leastMoved = 4 << 10

// tenant is a buffer of the arena, or a movable input.
type tenant struct {
	Buffer
	input *Movable // or nil
	uses  []use
	// gaps[i] comes before uses[i], and the last after them all. Those at both ends are open for an input that is away.
	gaps []gap
	// inPlace marks a table that only gathers read. They take their few rows from wherever it lies.
	inPlace bool
	home    buffer // in the host's arena
}

// use is a step that touches a tenant. A collective does so until its wait, which is end.
type use struct {
	step, end int
	written   bool
	stay      *stay
}

// gap is the steps from..to. While it is open, its tenant is not on the device.
type gap struct {
	from, to int
	open     bool
}

// stay is a time that a tenant spends in the arena, with no gap open.
type stay struct {
	buffer
	of                *tenant
	firstUse, lastUse int // steps
	fetched, stored   bool
}

type offloader struct {
	*Result
	Offload
	tenants []*tenant
	owners  [][]*tenant // by step, for each argument and then the workspace
	clock   []float64   // when each step starts, and the last ends
	live    []int64     // by step, the bytes on the device
}

// Offloaded returns a plan whose arena, with the inputs that it keeps, is as near to room as it can get. With no room, all
// that can leave the device does.
func (r *Result) Offloaded(o Offload, room int64) *Result {
	f := &offloader{Result: r, Offload: o, clock: make([]float64, 1, len(r.Plan.Steps)+1), live: make([]int64, len(r.Plan.Steps))}
	for i, seconds := range o.Seconds {
		f.clock = append(f.clock, f.clock[i]+seconds)
	}
	f.findTenants()
	f.openGaps(room - room/8) // the rest is for what is on its way
	f.startEarly(room)
	return f.rewrite()
}

// findTenants notes who owns each argument. A plan has only addresses, so it follows which buffers are alive.
func (f *offloader) findTenants() {
	steps := f.Plan.Steps
	born, inputs := make([][]*tenant, len(steps)), map[int]*tenant{}
	for _, b := range f.Buffers {
		t := &tenant{Buffer: b}
		f.tenants, born[b.First] = append(f.tenants, t), append(born[b.First], t)
	}
	for i, m := range f.Movable {
		t := &tenant{Buffer: Buffer{Bytes: m.Takes, Last: len(steps) - 1}, input: &f.Movable[i], inPlace: true}
		f.tenants, inputs[plan.FirstInputBase+m.Input] = append(f.tenants, t), t
	}
	var alive []*tenant // by offset
	after := func(offset int64) int {
		return sort.Search(len(alive), func(i int) bool { return alive[i].Offset > offset })
	}
	for i, end := range f.Plan.Ends() {
		alive = slices.DeleteFunc(alive, func(t *tenant) bool { return t.Last < i })
		for _, t := range born[i] {
			alive = slices.Insert(alive, after(t.Offset), t)
		}
		owners := make([]*tenant, len(steps[i].Args)+1)
		for j, arg := range append(slices.Clip(steps[i].Args), steps[i].Workspace) {
			t := inputs[arg.Base]
			if arg.Base == plan.ArenaBase && arg.Low != arg.High {
				t = alive[after(arg.Low)-1]
			}
			if t == nil {
				continue
			}
			if len(t.uses) == 0 || t.uses[len(t.uses)-1].step != i {
				t.uses = append(t.uses, use{step: i, end: end})
			}
			own := &t.uses[len(t.uses)-1]
			owners[j], own.written, t.inPlace = t, own.written || arg.Written, t.inPlace && isTable(steps[i].Kernel, j)
		}
		f.owners = append(f.owners, owners)
	}
	for _, t := range f.tenants {
		if t.inPlace {
			t.uses = nil
		}
		from := t.First
		for _, u := range t.uses {
			t.gaps, from = append(t.gaps, gap{from: from, to: u.step - 1}), max(from, u.end+1)
		}
		t.gaps = append(t.gaps, gap{from: from, to: t.Last})
		f.add(t.First, t.Last, t.Bytes)
	}
}

func isTable(kernel plan.Kernel, arg int) bool {
	k, isLoop := kernel.(*plan.Loop)
	return isLoop && slices.ContainsFunc(k.Instrs, func(in loop.Instr) bool { return in.Kind == loop.Gather && in.Arg == arg })
}

func (f *offloader) add(from, to int, bytes int64) {
	for step := from; step <= to; step++ {
		f.live[step] += bytes
	}
}

// open takes a tenant off the device for a gap. An input that leaves it at all also lies on the host between runs.
func (f *offloader) open(t *tenant, index int) {
	indices := []int{index}
	if t.input != nil {
		indices = append(indices, 0, len(t.gaps)-1)
	}
	for _, i := range indices {
		if g := &t.gaps[i]; !g.open {
			g.open = true
			f.add(g.from, g.to, -t.Bytes)
		}
	}
}

// openGaps lowers the peak to a target, each time by the longest gap that spans it, which also lowers the most other steps.
func (f *offloader) openGaps(target int64) {
	type offer struct {
		*tenant
		index   int
		seconds float64
	}
	var offers []offer
	for _, t := range f.tenants {
		if t.input != nil && t.input.IsAway {
			f.open(t, 0)
		}
		length := func(i int) float64 { return f.clock[max(t.gaps[i].to+1, t.gaps[i].from)] - f.clock[t.gaps[i].from] }
		for i, g := range t.gaps {
			switch isEnd := i == 0 || i == len(t.gaps)-1; {
			case g.open || g.from > g.to:
			case t.input != nil && isEnd:
				offers = append(offers, offer{t, i, length(0) + length(len(t.gaps)-1)})
			case !isEnd && t.Bytes >= leastMoved:
				offers = append(offers, offer{t, i, length(i)})
			}
		}
	}
	slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Compare(b.seconds, a.seconds) })
	for len(f.live) > 0 {
		peak := slices.Index(f.live, slices.Max(f.live))
		best := slices.IndexFunc(offers, func(o offer) bool { g := &o.gaps[o.index]; return !g.open && g.from <= peak && peak <= g.to })
		if f.live[peak] <= target || best < 0 {
			return
		}
		f.open(offers[best].tenant, offers[best].index)
		offers = slices.Delete(offers, best, best+1)
	}
}

// trip is a transfer at one end of an open gap.
type trip struct {
	*tenant
	gap     *gap
	isFetch bool
	step    int     // that the transfer comes before, if it is a fetch, or else after
	wanted  float64 // when a fetch would have to start, or a store would end, for no step to wait
}

// startEarly shortens the open gaps, as far as there is room, so that transfers run beside the steps. One that is then left with
// no step closes.
func (f *offloader) startEarly(room int64) {
	const slack = 1.5 // for the link's other work, and for the error of the estimates
	var trips []trip
	for _, t := range f.tenants {
		written := false
		for i, u := range t.uses {
			if t.gaps[i].open {
				trips, written = append(trips, trip{tenant: t, gap: &t.gaps[i], isFetch: true, step: u.step}), false
			}
			written = written || u.written
			if next := &t.gaps[i+1]; next.open && written {
				trips = append(trips, trip{tenant: t, gap: next, step: next.from - 1})
			}
		}
	}
	slices.SortStableFunc(trips, func(a, b trip) int { return a.step - b.step })
	// Transfers queue, so stores end later than each would alone, and fetches must start earlier.
	stored, fetched := 0.0, f.clock[len(f.live)]
	for i := range trips {
		if t := &trips[i]; !t.isFetch {
			stored = max(stored, f.clock[t.step+1]) + slack*f.SecondsPerByte*float64(t.Bytes)
			t.wanted = stored
		}
		if t := &trips[len(trips)-1-i]; t.isFetch {
			fetched = min(fetched, f.clock[t.step]) - slack*f.SecondsPerByte*float64(t.Bytes)
			t.wanted = fetched
		}
	}
	// Where room is short, as in an update, a stay must not keep it from those that lie nearer. So fetches take it in their order,
	// and stores then in the reverse. Otherwise the first stores would hold it to the end, and the later ones overlap no fetch.
	stores := slices.DeleteFunc(slices.Clone(trips), func(t trip) bool { return t.isFetch })
	slices.Reverse(stores)
	for _, t := range append(slices.DeleteFunc(trips, func(t trip) bool { return !t.isFetch }), stores...) {
		g := t.gap
		for t.isFetch && g.from <= g.to && f.clock[g.to+1] > t.wanted && f.live[g.to]+t.Bytes <= room {
			f.live[g.to] += t.Bytes
			g.to--
		}
		for !t.isFetch && g.from <= g.to && f.clock[g.from] < t.wanted && f.live[g.from]+t.Bytes <= room {
			f.live[g.from] += t.Bytes
			g.from++
		}
		g.open = g.from <= g.to || g == &t.gaps[0] || g == &t.gaps[len(t.gaps)-1]
	}
}

// stays divides a tenant's uses at its open gaps. An input that is kept has none.
func (t *tenant) stays() (stays []*stay) {
	if t.input != nil && !t.gaps[0].open {
		return nil
	}
	var now *stay
	for i := range t.uses {
		u, before, after := &t.uses[i], t.gaps[i], t.gaps[i+1]
		if now == nil {
			now = &stay{buffer: buffer{bytes: t.Bytes, first: before.to + 1}, of: t, firstUse: u.step, fetched: before.open}
			stays = append(stays, now)
		}
		u.stay, now.lastUse, now.busy, now.stored = now, max(now.lastUse, u.end), after.from-1, now.stored || u.written
		if after.open {
			now = nil
		}
	}
	if now != nil { // nothing reads it later
		now.stored = false
	}
	return stays
}

// rewrite packs both arenas, and writes the plan with its transfers.
func (f *offloader) rewrite() *Result {
	r := *f.Result
	r.Plan, r.Nodes, r.Buffers = &plan.Plan{Bases: f.Plan.Bases + 1}, nil, nil
	var stays []*stay
	var onDevice, onHost []*buffer
	for _, t := range f.tenants {
		own := t.stays()
		for _, s := range own {
			onDevice = append(onDevice, &s.buffer)
		}
		stays = append(stays, own...)
		switch {
		case t.input != nil && t.gaps[0].open:
			r.Away = append(r.Away, t.input.Input)
		case t.input != nil:
			r.KeptBytes += t.Bytes
		case len(own) > 1:
			t.home = buffer{bytes: t.Bytes, first: own[0].lastUse, busy: own[len(own)-1].firstUse}
			onHost = append(onHost, &t.home)
		}
	}
	r.Plan.ArenaBytes, r.Plan.HostBytes = packArena(onDevice, new(int)), packArena(onHost, new(int))

	// Around each old step come the fetches that start, the wait for what it reads, its stores, and the wait for those that are due.
	type events struct{ fetch, need, store, end []*stay }
	at := make([]events, len(f.live))
	slices.SortStableFunc(stays, func(a, b *stay) int { return a.firstUse - b.firstUse })
	for _, s := range stays {
		if s.fetched {
			at[s.first].fetch, at[s.firstUse].need = append(at[s.first].fetch, s), append(at[s.firstUse].need, s)
		}
		if s.stored {
			at[s.lastUse].store, at[s.busy].end = append(at[s.lastUse].store, s), append(at[s.busy].end, s)
		}
	}
	w := planWriter{Result: &r, started: map[*stay]int{}}
	renumbered, starts := make([]int, len(at)), make([]int, len(at)+1)
	for i, e := range at {
		w.transfer(e.fetch, plan.FromHost, f.Nodes[i])
		w.await(e.need)
		renumbered[i] = len(r.Plan.Steps)
		if wait, isWait := f.Plan.Steps[i].Kernel.(*plan.Wait); isWait {
			w.waitFor(renumbered[wait.Start])
		} else {
			w.add(f.moved(i), f.Nodes[i])
		}
		w.transfer(e.store, plan.ToHost, f.Nodes[i])
		w.await(e.end)
		starts[i+1] = len(r.Plan.Steps)
	}
	for _, s := range stays {
		r.Buffers = append(r.Buffers, Buffer{s.offset, s.bytes, starts[s.first], starts[s.busy+1] - 1, s.of.Values})
	}
	return &r
}

// moved is an old step with the addresses that its tenants now have.
func (f *offloader) moved(index int) plan.Step {
	s := f.Plan.Steps[index]
	args := append(slices.Clip(s.Args), s.Workspace)
	for j, t := range f.owners[index] {
		if t == nil || t.inPlace {
			continue
		}
		now := t.uses[sort.Search(len(t.uses), func(i int) bool { return t.uses[i].step >= index })].stay
		if a := &args[j]; now != nil {
			shift := now.offset - t.Offset
			a.Base, a.Offset, a.Low, a.High = plan.ArenaBase, a.Offset+shift, a.Low+shift, a.High+shift
		}
	}
	s.Args, s.Workspace = args[:len(s.Args)], args[len(s.Args)]
	return s
}

// planWriter appends steps. A wait covers all that came before it in a lane.
type planWriter struct {
	*Result
	started map[*stay]int   // the step of its last transfer
	ended   [plan.Lanes]int // the step after the last that has been waited for
}

func (w *planWriter) add(s plan.Step, nodes []*ir.Node) {
	w.Plan.Steps, w.Nodes = append(w.Plan.Steps, s), append(w.Nodes, nodes)
}

// transfer takes the nodes of the step beside it, by which reports place it.
func (w *planWriter) transfer(stays []*stay, way plan.Way, beside []*ir.Node) {
	for _, s := range stays {
		bytes := s.bytes
		if s.of.input != nil {
			bytes = s.of.input.Bytes
		}
		span := func(base int, offset int64) plan.Arg {
			return plan.Arg{Base: base, Offset: offset, Low: offset, High: offset + bytes}
		}
		to, from := span(plan.ArenaBase, s.offset), span(w.Plan.HostBase(), s.of.home.offset)
		if input := s.of.input; input != nil {
			from = span(plan.FirstInputBase+input.Input, 0)
		}
		if way == plan.ToHost {
			to, from = from, to
		}
		to.Written, w.started[s] = true, len(w.Plan.Steps)
		w.add(plan.Step{Kernel: plan.NewTransfer(way, len(w.Groups), bytes), Args: []plan.Arg{to, from}}, beside)
	}
}

func (w *planWriter) await(stays []*stay) {
	latestFirst := func(a, b *stay) int { return w.started[b] - w.started[a] }
	for _, s := range slices.SortedFunc(slices.Values(stays), latestFirst) {
		w.waitFor(w.started[s])
	}
}

func (w *planWriter) waitFor(step int) {
	if ended := &w.ended[w.Plan.LaneOf(step)]; step >= *ended {
		*ended = step + 1
		w.add(plan.Step{Kernel: &plan.Wait{Start: step}}, nil)
	}
}
