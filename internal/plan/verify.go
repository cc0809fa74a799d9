package plan

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
)

// Verify checks that every kernel is well formed, that arguments stay in the arena, and that no step touches memory that
// a collective in flight is using, unless it is a collective that follows that one.
func (p *Plan) Verify() error {
	var started, inFlight [Lanes][]int
	used := newTraffic(p)
	checked := map[Kernel]bool{}
	for i, step := range p.Steps {
		for arg := range step.Touches {
			if arg.Base >= p.Bases || arg.Low < 0 || arg.Base == ArenaBase && arg.High > p.ArenaBytes {
				return fmt.Errorf("step %d (%s) reaches outside its memory", i, step.Kernel.Name())
			}
		}
		if extent, bound := Varying(step.Kernel); extent != Fixed && bound == 0 {
			return fmt.Errorf("step %d (%s) varies in a size that cannot", i, step.Kernel.Name())
		}
		follows := func(int) bool { return false }
		switch k := step.Kernel.(type) {
		case *Collective:
			for lane, count := range k.After {
				if count > len(started[lane]) {
					return fmt.Errorf("step %d (%s) follows a collective that has not started", i, k.Name())
				}
			}
			follows = func(start int) bool {
				lane := p.LaneOf(start)
				return lane == k.Lane || lane < RankLanes && k.After[lane] > 0 && start <= started[lane][k.After[lane]-1]
			}
			started[k.Lane], inFlight[k.Lane] = append(started[k.Lane], i), append(inFlight[k.Lane], i)
		case *Wait:
			lane := slices.IndexFunc(inFlight[:], func(own []int) bool { return slices.Contains(own, k.Start) })
			if lane < 0 {
				return fmt.Errorf("step %d waits for step %d, which is not a collective in flight", i, k.Start)
			}
			for own := &inFlight[lane]; len(*own) > 0 && (*own)[0] <= k.Start; *own = (*own)[1:] {
				used.set((*own)[0], false)
			}
		case *Loop:
			if !checked[k] {
				if err := k.Verify(); err != nil {
					return fmt.Errorf("step %d: %w", i, err)
				}
				checked[k] = true
			}
		}
		for arg := range step.Touches {
			if start := used.conflict(arg, follows); start >= 0 {
				return fmt.Errorf("step %d (%s) races with the %s at step %d", i, step.Kernel.Name(), p.Steps[start].Kernel.Name(), start)
			}
		}
		used.set(i, true)
	}
	if left := slices.Concat(inFlight[:]...); len(left) > 0 {
		return fmt.Errorf("nothing waits for the collective at step %d", left[0])
	}
	return nil
}

// traffic indexes the arguments of a plan's collectives, since those in flight may have thousands.
type traffic struct {
	args   []stepArg     // by base, and then by Low
	places map[int][]int // in args, by step
	// reach is a binary tree over args: node i has the halves 2i and 2i+1. It holds the highest High of those in flight.
	reach []int64
}

type stepArg struct {
	Arg
	step int
}

func (a stepArg) compare(b Arg) int { return cmp.Or(a.Base-b.Base, cmp.Compare(a.Low, b.Low)) }

func newTraffic(p *Plan) *traffic {
	t := &traffic{places: map[int][]int{}}
	for i, step := range p.Steps {
		if _, is := step.Kernel.(*Collective); is {
			for arg := range step.Touches {
				t.args = append(t.args, stepArg{arg, i})
			}
		}
	}
	slices.SortStableFunc(t.args, func(a, b stepArg) int { return a.compare(b.Arg) })
	for place, arg := range t.args {
		t.places[arg.step] = append(t.places[arg.step], place)
	}
	t.reach = make([]int64, 2<<bits.Len(uint(len(t.args))))
	return t
}

func (t *traffic) set(step int, inFlight bool) {
	for _, place := range t.places[step] {
		node := len(t.reach)/2 + place
		t.reach[node] = 0
		if inFlight {
			t.reach[node] = t.args[place].High
		}
		for node /= 2; node > 0; node /= 2 {
			t.reach[node] = max(t.reach[2*node], t.reach[2*node+1])
		}
	}
}

// conflict returns a collective in flight that conflicts with an argument, and that its step does not follow, or -1.
func (t *traffic) conflict(arg Arg, follows func(step int) bool) int {
	from, _ := slices.BinarySearchFunc(t.args, Arg{Base: arg.Base}, stepArg.compare)
	to, _ := slices.BinarySearchFunc(t.args, Arg{Base: arg.Base, Low: arg.High}, stepArg.compare)
	var within func(node, low, high int) int
	within = func(node, low, high int) int {
		switch middle := (low + high) / 2; {
		case high <= from || to <= low || t.reach[node] <= arg.Low:
		case high-low > 1:
			return max(within(2*node, low, middle), within(2*node+1, middle, high))
		case arg.ConflictsWith(t.args[low].Arg) && !follows(t.args[low].step):
			return t.args[low].step
		}
		return -1
	}
	return within(1, 0, len(t.reach)/2)
}
