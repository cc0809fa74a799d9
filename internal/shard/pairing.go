package shard

import (
	"hash/crc32"
	"slices"

	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/sparse"
)

// Only a mean over the ranks' batch is weighed. A mean within one example is a whole term of the loss, on whichever rank it
// is. It shows itself by a Go loop: one place in the program makes several means, each of rows that no other has.
// A loop over micro-batches looks the same, so where nothing else tells the two apart and it matters, the pass is refused.

// What a rank says of each of its means.
const (
	meanCount = iota
	meanResults
	meanSpan
	meanFields
)

// What a mean is known to span. One rank's higher claim overrules the others'.
const (
	spansUnknown = iota
	spansExample
	spansEither
	spansBatch
)

// describeMeans appends the fields of each mean.
func (a *agreement) describeMeans(own []int, nodes []*engine.Node) []int {
	looped := meansInLoops(a.means)
	var averaged map[*engine.Node]bool
	if len(looped) > 0 {
		averaged = feeding(nodes, func(n *engine.Node) bool { return meanOf(n) != nil })
	}
	for _, n := range a.means {
		m, span := meanOf(n), spansUnknown
		switch {
		case m.examples > 1:
			span = spansBatch
		case !looped[n]:
		case m.examples == 1 || m.results > 1 || averaged[n]:
			span = spansExample
		default:
			span = spansEither
		}
		own = append(own, m.count, m.results, span)
	}
	return own
}

// meansInLoops finds the means that a loop has made of separate rows. Those of a loop over layers, heads or steps in time
// share their rows with each other.
func meansInLoops(means []*engine.Node) map[*engine.Node]bool {
	if len(means) < 2 {
		return nil
	}
	loops, found := map[ir.Site][]*engine.Node{}, map[*engine.Node]bool{}
	for _, n := range means {
		place := *n.Site
		place.Module = ""
		loops[place] = append(loops[place], n)
	}
	for _, loop := range loops {
		if len(loop) > 1 && !shareRows(loop) {
			for _, n := range loop {
				found[n] = true
			}
		}
	}
	return found
}

// shareRows reports whether any two of the nodes follow from one activation, through no op that picks rows of it.
func shareRows(nodes []*engine.Node) bool {
	reachedBy := map[*engine.Node]*engine.Node{}
	for _, start := range nodes {
		for pending := []*engine.Node{start}; len(pending) > 0; {
			n := pending[len(pending)-1]
			pending = pending[:len(pending)-1]
			if other := reachedBy[n]; other != nil {
				if other != start && !isWeight(n) {
					return true
				}
				continue
			}
			reachedBy[n] = start
			for i := range n.Operands {
				if operand, of := n.Operand(i); operand != nil && !picksRows(n, of) {
					pending = append(pending, operand)
				}
			}
		}
	}
	return false
}

// isWeight reports whether a node's result is a parameter, or a view or a cast of one.
func isWeight(n *engine.Node) bool {
	for n.Param == nil {
		if op := n.Op; n.Operands == 0 || !op.IsView() && op != ir.Cast {
			return n.Operands == 0
		}
		n, _ = n.Operand(0)
	}
	return !sparse.IsLookup(n)
}

// picksRows reports whether a node takes some of the rows of an operand.
func picksRows(n *engine.Node, of *ir.Type) bool {
	op, a := n.Op, n.Attrs
	if op != ir.Slice && op != ir.Gather {
		return false
	}
	before := of.Axes(0, a.Axis)
	return before.Elements() == 1
}

// pairMeans finds each mean's fellows on the other ranks, and has it weighed unless their counts are known to be equal.
// Means pair up in order. If ranks have unequally many, those on the same line of the program do, and the rest stay terms
// of their own rank's loss.
func (a *agreement) pairMeans(c context, openings [][]int) {
	lines := make([][]int, len(openings))
	for rank, opening := range openings {
		lines[rank] = make([]int, len(opening[saysMeans:])/meanFields)
	}
	unequallyMany := slices.ContainsFunc(lines, func(other []int) bool { return len(other) != len(a.means) })
	if unequallyMany {
		var own []int
		for _, n := range a.means {
			own = append(own, int(crc32.ChecksumIEEE([]byte(n.Site.Line()))))
		}
		lines = a.team.exchange(c, "the means of a backward pass", own)
	}
	paired := make([]int, len(lines)) // on each rank, how many lie before the next candidate
	for _, line := range lines[0] {
		next := slices.Clone(paired)
		var fellows [][]int
		for rank := range lines {
			i := slices.Index(lines[rank][paired[rank]:], line)
			if i < 0 {
				break
			}
			fellows = append(fellows, openings[rank][saysMeans+(paired[rank]+i)*meanFields:])
			next[rank] += i + 1
		}
		if len(fellows) < len(lines) {
			continue
		}
		paired = next
		// Ranks whose loops differ in length do not share out each turn's batch.
		if mayDiffer, span := judge(fellows); mayDiffer && span != spansExample && (span != spansEither || !unequallyMany) {
			m := meanOf(a.means[paired[a.team.rank()]-1])
			m.over, m.isUnclear = a.team, span == spansEither
		}
	}
}

// judge sums up what the ranks have said of one mean: whether their counts may differ, and what it spans.
func judge(fellows [][]int) (mayDiffer bool, span int) {
	for _, m := range fellows {
		if m[meanResults] != fellows[0][meanResults] {
			return false, span
		}
		mayDiffer = mayDiffer || m[meanCount] != fellows[0][meanCount] || m[meanCount] == countedOnDevice
		span = max(span, m[meanSpan])
	}
	return mayDiffer, span
}

// feedingCollectives has the nodes of a backward pass whose results go into a collective, directly or not.
func feedingCollectives(nodes []*engine.Node) map[*engine.Node]bool {
	first := slices.IndexFunc(nodes, func(n *engine.Node) bool { return n.Ranks() != nil })
	if first < 0 || !slices.ContainsFunc(nodes, func(n *engine.Node) bool { return meanOf(n) != nil && meanOf(n).results > 1 }) {
		return nil
	}
	return feeding(nodes[first:], func(n *engine.Node) bool { return n.Ranks() != nil })
}

// feeding has the nodes whose results go, directly or not, into one of a kind. The nodes are in the order of a backward pass.
func feeding(nodes []*engine.Node, isKind func(*engine.Node) bool) map[*engine.Node]bool {
	found := map[*engine.Node]bool{}
	for _, n := range nodes {
		if isKind(n) || found[n] {
			for i := range n.Operands {
				operand, _ := n.Operand(i)
				found[operand] = true
			}
		}
	}
	return found
}
