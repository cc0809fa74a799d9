package cuda

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/plan"
)

// lookahead is how many steps on a result may still be in the L2 cache.
const lookahead = 3

// orderSteps lists some steps in the order in which to issue them. Of two independent products in a row, such as a layer's
// two gradients, the one whose result is read next goes last, so that the other does not drive that from the cache.
func orderSteps(p *plan.Plan, from, to int, aliases map[int]address) (order []int) {
	touches := func(i int) []plan.Arg {
		all, _ := touchesOf(&p.Steps[i], aliases)
		return all
	}
	isWantedFirst := func(first, second []plan.Arg, after int) bool {
		for i := after + 1; i < min(after+1+lookahead, to); i++ {
			if next := touches(i); feeds(first, next) || feeds(second, next) {
				return !feeds(second, next)
			}
		}
		return false
	}
	for i := from; i < to; i++ {
		if i+1 < to && isProductPair(p, i) {
			if first, second := touches(i), touches(i+1); !anyPair(first, second, plan.Arg.ConflictsWith) && isWantedFirst(first, second, i+1) {
				order = append(order, i+1, i)
				i++
				continue
			}
		}
		order = append(order, i)
	}
	return order
}

// isProductPair reports whether step i and the next are both products.
func isProductPair(p *plan.Plan, i int) bool {
	return i+1 < len(p.Steps) && isProduct(p.Steps[i]) && isProduct(p.Steps[i+1])
}

func isProduct(step plan.Step) bool {
	_, is := step.Kernel.(*plan.MatMul)
	return is
}

func feeds(earlier, later []plan.Arg) bool {
	return anyPair(earlier, later, func(a, b plan.Arg) bool { return a.Written && !b.Written && a.ConflictsWith(b) })
}

func anyPair(these, those []plan.Arg, holds func(a, b plan.Arg) bool) bool {
	return slices.ContainsFunc(these, func(a plan.Arg) bool {
		return slices.ContainsFunc(those, func(b plan.Arg) bool { return holds(a, b) })
	})
}
