package dense

import (
	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/plan"
)

// lookahead holds the rows that a task will soon need. A head's rows lie far apart, so the processor's own prefetcher
// does not find them; instead each product of a strip fetches a few rows of one argument, taking them in turn.
type lookahead struct {
	turn int
	rows [plan.AttnDV + 1]struct {
		next uintptr
		left int
	}
}

var (
	forwardTurns  = []int{plan.AttnQ, plan.AttnOut, plan.AttnK, plan.AttnV}
	backwardTurns = []int{plan.AttnQ, plan.AttnDOut, plan.AttnDQ, plan.AttnK, plan.AttnV}
)

// expect notes some rows of a sequence, from a position in it.
func (t *attentionTask) expect(arg int, in *sequence, position, head, rows int) {
	r := &t.ahead.rows[arg]
	r.next, r.left = t.rowAt(arg, in.batch, in.start+position, head), rows
}

// expectTask notes what a later task will pack, and where this one will leave its gradients.
func (t *attentionTask) expectTask(later *assignment) {
	if !t.fetches || t.groupRows > tileRows && t.keys > 4*t.cachedKeys {
		return // long keys would leave even the last-level cache before their turn
	}
	t.expect(plan.AttnK, &later.sequence, 0, later.keyHead, later.keys)
	t.expect(plan.AttnV, &later.sequence, 0, later.keyHead, later.keys)
	if t.parts == 1 {
		t.expect(plan.AttnDK, &t.sequence, 0, t.keyHead, t.keys)
		t.expect(plan.AttnDV, &t.sequence, 0, t.keyHead, t.keys)
	}
}

func (t *attentionTask) expectBand(work *assignment, b queryBand) {
	if !t.fetches {
		return
	}
	for _, arg := range [...]int{plan.AttnQ, plan.AttnOut, plan.AttnDOut, plan.AttnDQ} {
		t.expect(arg, &work.sequence, b.query, b.head, min(bandRows, work.queries-b.query))
	}
}

// fetchNext chooses what a strip's product fetches. Each argument has a turn at least every other strip.
func (t *attentionTask) fetchNext(f *routine.Fetch) {
	if !t.fetches {
		return
	}
	turns := forwardTurns
	if t.Backward {
		turns = backwardTurns
	}
	t.ahead.turn++
	if t.ahead.turn >= len(turns) {
		t.ahead.turn = 0
	}
	t.fetchRows(f, turns[t.ahead.turn], 2*tileRows)
}

// fetchGradients chooses what is fetched while a band adds to the gradients of the keys, or of the values.
func (t *attentionTask) fetchGradients(f *routine.Fetch, values bool) {
	if values {
		t.fetchRows(f, plan.AttnDV, bandRows)
	} else {
		t.fetchRows(f, plan.AttnDK, bandRows)
	}
}

func (t *attentionTask) fetchRows(f *routine.Fetch, arg, rows int) {
	r := &t.ahead.rows[arg]
	*f = t.lines[arg].from(r.next, min(rows, r.left))
	r.next, r.left = at(r.next, rows*t.heads[arg].Position*t.DType.Size()), r.left-rows
}
