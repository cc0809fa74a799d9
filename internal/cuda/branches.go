package cuda

import (
	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A graph has a side branch for work that nothing waits for yet, such as the gradient of a weight. That fills the card while the
// trunk's loops start, end, and pause for their sums. Only loops run beside it, since the libraries and our own products share the
// device's scratch. Forking and joining take some microseconds, so small steps gain nothing there.

// branching is an action's place in a graph.
type branching struct {
	aside bool // it is on the side branch
	forks bool // there, it waits for all of the trunk before it
	joins bool // on the trunk, it waits for all of the side branch
}

// brancher orders actions that all launch something.
type brancher struct {
	plan    *plan.Plan
	aliases map[int]address
	order   []action
	held    []action   // for the side branch, and not yet in order
	running []plan.Arg // what the side branch touches, unless the trunk has waited for it
}

// branched returns the actions in an order that is also right on one stream, with their places in a graph.
func branched(p *plan.Plan, actions []action, aliases map[int]address) []action {
	b := brancher{plan: p, aliases: aliases}
	for _, a := range actions {
		if p.Steps[a.steps[0]].Aside && a.linked == nil && len(a.steps) == 1 {
			b.held = append(b.held, a)
		} else {
			b.addToTrunk(a)
		}
	}
	b.release()
	return b.order
}

func (b *brancher) touches(actions ...action) (all []plan.Arg) {
	for _, a := range actions {
		var steps []plan.Step
		if a.linked != nil {
			steps = append(steps, plan.Step{Args: a.linked.args})
		}
		for _, i := range a.steps {
			steps = append(steps, b.plan.Steps[i])
		}
		for i := range steps {
			touches, _ := touchesOf(&steps[i], b.aliases)
			all = append(all, touches...)
		}
	}
	return all
}

// isLoop reports whether an action needs nothing but its arguments.
func (b *brancher) isLoop(a action) bool {
	_, is := b.plan.Steps[a.steps[0]].Kernel.(*plan.Loop)
	if a.linked != nil {
		_, is = b.plan.Steps[a.linked.first].Kernel.(*plan.Loop)
	}
	return is
}

func (b *brancher) addToTrunk(a action) {
	if len(b.held) > 0 || len(b.running) > 0 {
		touches := b.touches(a)
		if b.isLoop(a) || anyPair(b.touches(b.held...), touches, plan.Arg.ConflictsWith) {
			b.release()
		}
		if len(b.running) > 0 && (!b.isLoop(a) || anyPair(b.running, touches, plan.Arg.ConflictsWith)) {
			a.joins, b.running = true, nil
		}
	}
	b.order = append(b.order, a)
}

func (b *brancher) release() {
	for i, a := range b.held {
		a.aside, a.forks = true, i == 0
		b.order = append(b.order, a)
	}
	b.running, b.held = append(b.running, b.touches(b.held...)...), nil
}

// branches are the streams on which graphs are captured.
type branches struct {
	trunk, side nv.Stream
	event       nv.Event
}

func (b *branches) open(driver *nv.Driver) (err error) {
	if b.trunk, err = driver.NewStream(false); err != nil {
		return err
	}
	if b.side, err = driver.NewStream(false); err != nil {
		return err
	}
	b.event, err = driver.NewEvent(false)
	return err
}

// streamFor returns the stream for a place, once that waits for what it must.
func (b *branches) streamFor(driver *nv.Driver, place branching) (nv.Stream, error) {
	own, other := b.trunk, b.side
	if place.aside {
		own, other = other, own
	}
	if !place.forks && !place.joins {
		return own, nil
	}
	if err := driver.Record(b.event, other); err != nil {
		return 0, err
	}
	return own, driver.Await(own, b.event)
}

func (b *branches) close(driver *nv.Driver) {
	driver.DestroyEvent(b.event)
	driver.DestroyStream(b.side)
	driver.DestroyStream(b.trunk)
}
