package cuda

import (
	"cmp"
	"slices"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// smallStep is the traffic under which a launch costs more than its data's leaving the L2 cache would.
const smallStep = 4 << 20

// mostWaiting bounds the batches that are held at once, since each step is compared with them all.
const mostWaiting = 256

// chooseBatched switches to their batched functions the kernels that gain from it.
func chooseBatched(p *plan.Plan, steps [][]action) {
	for _, a := range batchSteps(p, steps, 0, len(steps), nil, func(k *kernel) bool { return k.Capacity > 1 }) {
		if len(a.steps) > 1 {
			a.kernel.Function, a.kernel.batched = a.kernel.Batched, true
		}
	}
}

// batchSteps orders the actions of some steps. It holds a launch back, until a step depends on it, so that equal
// launches can join it. aliases gives the true place of each base that shares memory with another.
func batchSteps(p *plan.Plan, steps [][]action, from, to int, aliases map[int]address, eligible func(*kernel) bool) []action {
	b := batcher{touched: map[int][]touch{}}
	p = withLinks(p, steps)
	for _, i := range orderSteps(p, from, to, aliases) {
		if len(steps[i]) == 0 {
			continue
		}
		touches, small := touchesOf(&p.Steps[i], aliases)
		b.releaseConflicts(&p.Steps[i], touches)
		first := steps[i][0]
		if len(steps[i]) == 1 && first.kernel != nil && eligible(first.kernel) {
			b.hold(first, &p.Steps[i], touches, small)
			continue
		}
		_, isLoop := p.Steps[i].Kernel.(*plan.Loop)
		_, isHost := p.Steps[i].Kernel.(*plan.Host)
		b.release(func(h *held) bool { return isHost || (!isLoop || first.linked != nil) && !h.small })
		b.order = append(b.order, steps[i]...)
	}
	b.release(func(*held) bool { return true })
	return b.order
}

// batcher holds batches that are independent of each other and of everything ordered since they began.
type batcher struct {
	order   []action
	waiting []*held
	touched map[int][]touch // by base
}

type held struct {
	action
	small, released bool
}

type touch struct {
	plan.Arg
	comb comb
	by   *held
}

func touchesOf(step *plan.Step, aliases map[int]address) (touches []plan.Arg, small bool) {
	var traffic int64
	for arg := range step.Touches {
		if place, moved := aliases[arg.Base]; moved {
			arg.Base, arg.Low, arg.High = place.base, arg.Low+place.offset, arg.High+place.offset
		}
		touches, traffic = append(touches, arg), traffic+arg.High-arg.Low
	}
	return touches, traffic <= smallStep
}

func (b *batcher) releaseConflicts(step *plan.Step, touches []plan.Arg) {
	conflicting := map[*held]bool{}
	for i, t := range touches {
		b.touched[t.Base] = slices.DeleteFunc(b.touched[t.Base], func(earlier touch) bool { return earlier.by.released })
		for _, earlier := range b.touched[t.Base] {
			if t.ConflictsWith(earlier.Arg) && !earlier.comb.misses(combOf(step, i, t), t.Low-earlier.Low) {
				conflicting[earlier.by] = true
			}
		}
	}
	b.release(func(h *held) bool { return conflicting[h] })
}

func (b *batcher) release(now func(*held) bool) {
	b.waiting = slices.DeleteFunc(b.waiting, func(h *held) bool {
		h.released = now(h)
		if h.released {
			b.order = append(b.order, h.action)
		}
		return h.released
	})
}

func (b *batcher) hold(a action, step *plan.Step, touches []plan.Arg, small bool) {
	at := slices.IndexFunc(b.waiting, func(h *held) bool { return h.kernel == a.kernel && h.size == a.size })
	if at < 0 {
		at, b.waiting = len(b.waiting), append(b.waiting, &held{action: action{kernel: a.kernel, size: a.size}, small: small})
	}
	h := b.waiting[at]
	h.steps, h.addresses = append(h.steps, a.steps...), append(h.addresses, a.addresses...)
	for i, t := range touches {
		b.touched[t.Base] = append(b.touched[t.Base], touch{t, combOf(step, i, t), h})
	}
	b.release(func(h *held) bool { return len(h.steps) == h.kernel.Capacity })
	if len(b.waiting) > mostWaiting {
		oldest := b.waiting[0]
		b.release(func(h *held) bool { return h == oldest })
	}
}

// extents finds the bases of a run that share memory, which a plan does not show.
type extents []plan.Arg

func extentsOf(p *plan.Plan) extents {
	all := make(extents, p.Bases)
	for i := range p.Steps {
		touches, _ := touchesOf(&p.Steps[i], nil)
		for _, t := range touches {
			if e := all[t.Base]; e.Low != e.High {
				t.Low, t.High, t.Written = min(t.Low, e.Low), max(t.High, e.High), t.Written || e.Written
			}
			all[t.Base] = t
		}
	}
	return slices.DeleteFunc(all, func(e plan.Arg) bool { return e.Low == e.High })
}

// aliases places each base that overlaps others, of which one is written, relative to the first of them.
func (all extents) aliases(bases []device.Ptr) (aliases map[int]address) {
	start := func(e plan.Arg) int64 { return int64(bases[e.Base]) + e.Low }
	// The order is kept from run to run, where it rarely changes.
	slices.SortFunc(all, func(a, b plan.Arg) int { return cmp.Or(cmp.Compare(start(a), start(b)), a.Base-b.Base) })
	for rest := all; len(rest) > 0; {
		count, end, written := 0, start(rest[0])+1, false
		for ; count < len(rest) && start(rest[count]) < end; count++ {
			end, written = max(end, int64(bases[rest[count].Base])+rest[count].High), written || rest[count].Written
		}
		for _, e := range rest[1:count] {
			if written {
				if aliases == nil {
					aliases = map[int]address{}
				}
				aliases[e.Base] = address{rest[0].Base, int64(bases[e.Base] - bases[rest[0].Base])}
			}
		}
		rest = rest[count:]
	}
	return aliases
}
