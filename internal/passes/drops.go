package passes

import (
	"cmp"
	"math"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// drop is a value to compute again, and the peak that is expected with it and all drops before it.
type drop struct {
	value *ir.Value
	peak  int64
	// seconds is the time that it adds.
	seconds float64
}

// life is when a value is in memory, in epochs: until forward, and until last too. A dropped value is absent from
// after forward until needed.
type life struct {
	forward, needed, last int
	dropped               bool
}

const never = math.MaxInt32

// dropper follows what dropping values does to a plan's memory, without making a plan for each choice.
type dropper struct {
	regathers
	target *plan.Target
	epochs []int
	lives  [][]life // by node ID and result
	memory *profile

	// The effects of the drop being tried.
	undo    []undoLife
	changes []change
	seconds float64
	visits  int
	visited []visit // by node ID
	trial   int
}

type undoLife struct {
	at  *life
	was life
}

// change adds bytes from one epoch to another, both included.
type change struct {
	from, to int
	bytes    int64
}

type visit struct{ trial, epoch int }

// mostVisits bounds the nodes that one drop may reach.
const mostVisits = 600

// rankDrops orders a graph's saved values so that each lowers the peak of its plan for the least time for a byte. That
// puts pointwise results and norms first, and products and attention last. It leaves out those that take priceLimit seconds or more.
func rankDrops(g *ir.Graph, planned *Result, opts *Options, priceLimit float64) (drops []drop) {
	d, candidates := newDropper(g, planned, opts.Target)
	type offer struct {
		value *ir.Value
		price float64
	}
	for found := -1; found < len(drops); {
		found = len(drops)
		var offers []offer
		peak, _ := d.memory.peak()
		for _, v := range candidates {
			if price := d.try(v, peak); price < priceLimit {
				offers = append(offers, offer{v, price})
			}
			d.revert()
			*opts.effort += 1 + d.visits
		}
		// Among equals the earliest comes first, since it frees its memory for longest.
		slices.SortStableFunc(offers, func(a, b offer) int { return cmp.Compare(a.price, b.price) })
		// Each drop changes the others' prices, so a round takes only those near the first that it takes.
		limit := math.Inf(1)
		for _, o := range offers {
			if o.price > limit {
				break
			}
			if d.try(o.value, peak) > min(limit, 1.25*o.price) || !d.commit() {
				d.revert()
				continue
			}
			var bytes int64
			peak, bytes = d.memory.peak()
			limit, drops = min(limit, 1.25*o.price), append(drops, drop{o.value, bytes, d.seconds})
		}
	}
	for last := len(drops) - 1; last > 0 && drops[last].peak == drops[last-1].peak; last-- {
		drops = drops[:last] // it freed nothing in the end
	}
	return drops
}

// newDropper also lists the values that the backward pass reads and could compute again.
func newDropper(g *ir.Graph, planned *Result, target *plan.Target) (d *dropper, candidates []*ir.Value) {
	d = &dropper{regathers: findRegathers(g), target: target, lives: make([][]life, len(g.Nodes)), visited: make([]visit, len(g.Nodes))}
	var end int
	d.epochs, end = epochsOf(g)
	for id, n := range g.Nodes {
		now := d.epochs[id]
		d.lives[id] = slices.Repeat([]life{{forward: now, needed: never}}, len(n.Out))
		if isTransparent(n) {
			continue
		}
		for _, v := range n.In {
			if l := d.lifeOf(storedValue(v)); isLate(n) {
				l.needed, l.last = min(l.needed, now), now
			} else {
				l.forward = now
			}
		}
	}
	for _, out := range g.Outputs {
		*d.lifeOf(storedValue(out.Value)) = life{forward: end - 1, needed: end - 1, last: end - 1}
	}
	for _, n := range g.Nodes {
		for _, v := range n.Out {
			if canRepeat(n) && d.lifeOf(v).needed != never {
				candidates = append(candidates, v)
			}
		}
	}
	memory := make([]int64, end)
	now := 0
	for i, bytes := range planned.Live() {
		at := now
		if nodes := planned.Nodes[i]; len(nodes) == 1 && lower.IsOwnStep(nodes[0]) && !isLoop(planned.Plan.Steps[i].Kernel) {
			at, now = now+1, now+2
		}
		at = min(at, end-1)
		memory[at] = max(memory[at], bytes)
	}
	// What is live through an epoch without a kernel is at most what is live on either side.
	for at := 2; at < end-1; at += 2 {
		if memory[at] == 0 {
			memory[at] = min(memory[at-1], memory[at+1])
		}
	}
	d.memory = newProfile(memory)
	return d, candidates
}

func isLoop(k plan.Kernel) bool {
	_, ok := k.(*plan.Loop)
	return ok
}

func (d *dropper) lifeOf(v *ir.Value) *life { return &d.lives[v.Node.ID][v.Index] }

// try drops a value, for commit or revert to follow. It returns the seconds for each byte that this frees at an epoch.
func (d *dropper) try(v *ir.Value, epoch int) float64 {
	d.undo, d.changes, d.seconds, d.visits = d.undo[:0], d.changes[:0], 0, 0
	d.trial++
	l := d.lifeOf(v)
	if l.dropped || l.forward >= epoch || l.needed <= epoch {
		return math.Inf(1)
	}
	d.edit(l).dropped = true
	d.changes = append(d.changes, change{l.forward + 1, l.needed - 1, -v.Of.Bytes()})
	d.pay(Work{Bytes: v.Of.Bytes()})
	d.repeat(v.Node, l.needed, true)
	var freed int64
	for _, c := range d.changes {
		if c.from <= epoch && epoch <= c.to {
			freed -= c.bytes
		}
	}
	if freed <= 0 || d.visits > mostVisits {
		return math.Inf(1)
	}
	// A kernel costs as much as this much traffic, however small it is.
	d.pay(Work{Bytes: int64(d.target.BytesPerSecond * 2e-6)})
	return d.seconds / float64(freed)
}

// edit returns a life for the drop being tried to change, and keeps it for revert.
func (d *dropper) edit(l *life) *life {
	d.undo = append(d.undo, undoLife{l, *l})
	return l
}

func (d *dropper) pay(w Work) { d.seconds += w.seconds(d.target) }

// repeat has a node run at an epoch of the backward pass. If it already does so later, that is no new work.
func (d *dropper) repeat(n *ir.Node, epoch int, isNew bool) {
	here := visit{d.trial, epoch}
	if d.visited[n.ID] == here || d.visits > mostVisits {
		return
	}
	d.visited[n.ID] = here
	d.visits++
	if isNew {
		d.pay(arithmeticOf(n))
	}
	for _, operand := range n.In {
		v := d.latest(storedValue(operand), d.epochs, epoch)
		l := d.lifeOf(v)
		isKept := l.needed != never || !canRepeat(v.Node)
		if isNew && !lower.IsVirtual(v) && (isKept || lower.IsOwnStep(v.Node)) {
			d.pay(Work{Bytes: min(v.Of.Bytes(), int64(operand.Of.Elements()*v.Of.DType.Size()))})
		}
		switch {
		case v.Node.Op.IsSource():
		case isKept:
			d.need(v, epoch)
		case lower.IsOwnStep(v.Node):
			*d.edit(l) = life{forward: l.forward, needed: epoch, last: epoch, dropped: true}
			d.changes = append(d.changes, change{epoch, epoch, v.Of.Bytes()})
			d.repeat(v.Node, epoch, true)
		default:
			d.repeat(v.Node, epoch, isNew)
		}
	}
}

// need has a value in memory at an epoch.
func (d *dropper) need(v *ir.Value, epoch int) {
	l := d.edit(d.lifeOf(v))
	was := *l
	l.needed, l.last = min(l.needed, epoch), max(l.last, epoch)
	if end := max(was.forward, was.last); epoch > end {
		d.changes = append(d.changes, change{end + 1, epoch, v.Of.Bytes()})
	}
	if l.dropped && epoch < was.needed {
		d.changes = append(d.changes, change{epoch, was.needed - 1, v.Of.Bytes()})
		d.repeat(v.Node, epoch, false)
	}
}

// revert undoes the drop that was tried.
func (d *dropper) revert() {
	for _, u := range slices.Backward(d.undo) {
		*u.at = u.was
	}
	d.undo = d.undo[:0]
}

// commit keeps the drop that was tried, unless it makes a new peak above the old.
func (d *dropper) commit() bool {
	_, before := d.memory.peak()
	apply := func(sign int64) {
		for _, c := range d.changes {
			d.memory.add(c.from, c.to, sign*c.bytes)
		}
	}
	apply(1)
	if _, after := d.memory.peak(); after > before {
		apply(-1)
		return false
	}
	d.undo = d.undo[:0]
	return true
}
