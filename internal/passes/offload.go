package passes

import (
	"cmp"
	"math"
	"slices"
	"strconv"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes/lower"
	"github.com/sherd-ml/sherd/internal/plan"
)

// hostSlowdown is how much slower than its own memory a device's link to the host is taken to be, as PCIe 5 is for an H100.
const hostSlowdown = 70

// offloading is search for a device that may use the host's memory. Options.Room is then for the arena and the movable inputs
// together. Transfers make up whatever recomputing leaves, so it weighs a few amounts of that. Other chunks of logits would
// change the last bits, and come only if nothing else fits.
func (f *fitter) offloading(usual *candidate) (*candidate, error) {
	var movable int64
	for _, m := range f.opts.Movable {
		movable += m.Takes
	}
	if usual.Plan.ArenaBytes+movable <= f.opts.Room && !slices.ContainsFunc(f.opts.Movable, func(m lower.Movable) bool { return m.IsAway }) {
		return usual, nil
	}
	best, least := f.quickestOffloaded(usual)
	if variants := f.variants(usual.choice); best == nil && len(variants) > 0 {
		var frugal int64
		best, frugal = f.quickestOffloaded(cmp.Or(f.build(variants[len(variants)-1]), usual))
		least = min(least, frugal)
	}
	if best == nil {
		return nil, &RoomError{least, *f.opts.effort}
	}
	return best, nil
}

// quickestOffloaded returns nil if nothing fits, and then a room that would do.
func (f *fitter) quickestOffloaded(base *candidate) (best *candidate, least int64) {
	least = math.MaxInt64
	try := func(drops []drop) {
		c := f.droppingExactly(base, drops)
		if c == nil {
			return
		}
		c = f.offloaded(c)
		bytes := c.Plan.ArenaBytes + c.KeptBytes
		least = min(least, bytes)
		if bytes <= f.opts.Room && (best == nil || c.seconds < best.seconds*worthAPlan) {
			best = c
		}
	}
	try(nil)
	if best != nil && best.seconds*worthAPlan <= base.seconds { // the transfers are hidden
		return best, least
	}
	// The drops that cost less than sending their bytes there and back, those that would do without, and all.
	drops, peak := f.dropsOf(base), slices.Max(base.Live())
	cheap, enough := 0, len(drops)
	for i, d := range drops {
		if cheap == i && d.seconds <= (Work{Bytes: d.value.Of.Bytes()}).seconds(f.opts.Target)*hostSlowdown/8 {
			cheap++
		}
		if peak <= f.opts.Room-f.opts.Room/4 {
			enough = min(enough, i)
		}
		peak = d.peak
	}
	for _, count := range slices.Compact(slices.Sorted(slices.Values([]int{cheap, enough, len(drops)}))) {
		if count > 0 {
			try(drops[:count])
		}
	}
	return best, least
}

// droppingExactly is dropping for a plan that keeps every bit. On a GPU the order of a sum depends on what else its kernel does, so
// those kernels must stay as they are. Where one does not, it tries again without the drops from there to the next.
func (f *fitter) droppingExactly(base *candidate, drops []drop) *candidate {
	const tries = 3
	for range tries {
		c := f.dropping(base, drops)
		if c == nil {
			return nil
		}
		unmatched, spared := map[string]int{}, map[int]bool{}
		for i := range c.Plan.Steps {
			unmatched[sumKey(c, i)]++
		}
		changed := false
		for i, nodes := range base.Nodes {
			if key := sumKey(base, i); key != "" {
				unmatched[key]--
				changed = unmatched[key] < 0
			}
			for _, n := range nodes {
				if changed {
					spared[n.Origin] = true
				}
			}
		}
		if len(spared) == 0 {
			return c
		}
		drops = slices.DeleteFunc(slices.Clone(drops), func(d drop) bool { return spared[d.value.Node.Origin] })
	}
	return nil
}

// sumKey identifies a step's kernel and its place if that is a loop which adds up floats, and is otherwise empty.
func sumKey(c *candidate, step int) string {
	k, isLoop := c.Plan.Steps[step].Kernel.(*plan.Loop)
	sum := slices.IndexFunc(c.Nodes[step], func(n *ir.Node) bool { return n.Op == ir.Sum && n.Out[0].Of.DType.IsFloat() })
	if !isLoop || sum < 0 {
		return ""
	}
	return strconv.Itoa(c.Nodes[step][sum].Origin) + " " + k.Key()
}

// newSites are those of the nodes that a pass has added.
func newSites(before, after *ir.Graph) map[*ir.Site]bool {
	sites := map[*ir.Site]bool{}
	for _, n := range after.Nodes {
		sites[n.Site] = true
	}
	for _, n := range before.Nodes {
		delete(sites, n.Site)
	}
	return sites
}

// offloaded adds transfers to a plan. Gaps in the arena show only once it is packed, so each try corrects the aim for the next. Whether
// any fits is for the plan that sends all it can, which does not depend on the room. A try may pack into less by luck, but a run that
// holds a few bytes more than its rehearsal would not have the same luck.
func (f *fitter) offloaded(base *candidate) *candidate {
	const tries = 5
	t := f.opts.Target
	o := lower.Offload{Movable: f.opts.Movable, SecondsPerByte: hostSlowdown / t.BytesPerSecond}
	for i := range base.Plan.Steps {
		seconds := 0.0
		if !IsCollective(&base.Plan.Steps[i]) {
			seconds = base.Work(i).seconds(t)
		}
		o.Seconds = append(o.Seconds, seconds)
	}
	c := &candidate{Result: &Result{Savings: base.Savings}, choice: base.choice, kept: base.kept, final: base.final}
	excessOf := func(r *lower.Result) int64 { return r.Plan.ArenaBytes + r.KeptBytes - f.opts.Room }
	c.Result.Result = base.Offloaded(o, 0)
	for try, aim := 1, f.opts.Room; excessOf(c.Result.Result) <= 0 && try <= tries && aim > 0; try++ {
		aimed := &Result{Result: base.Offloaded(o, aim)}
		excess := excessOf(aimed.Result)
		if excess <= 0 {
			c.Result.Result = aimed.Result
		}
		if excess <= 0 || slices.Max(aimed.Live())+aimed.KeptBytes > f.opts.Room {
			break
		}
		aim -= int64(try) * max(excess, f.opts.Room/64)
	}
	_, c.seconds = c.Estimate(t)
	return c
}
