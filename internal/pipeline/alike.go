package pipeline

import (
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/internal/place"
)

// Ranks that give a pipeline different rows would train one's inputs towards another's targets. Such a program does it from its
// start, so the first training and the first evaluation compare the data that the model meets first. Every run compares what the host has seen of it.

const comparedOperands = 8

// watchData returns what the rehearsals then fill in, for the caller to drop. It is nil if this run compares no values.
func (r *run) watchData() values {
	var given values
	if !r.compared[r.trains] && !r.c.Session().IsFake() {
		given = values{}
	}
	r.stages.Given = func(v *engine.Value) {
		r.watch.See(r.c, v)
		// A layer may use other constants in its own stage than elsewhere, as a norm over several ranks does.
		if given != nil && len(given) < comparedOperands && (v.IsOfRows() || v.IsDrawn()) && place.IsComparable(v) {
			given[len(given)] = v.Hold()
		}
	}
	return given
}

// compareData fails on all ranks if two have different data.
func (r *run) compareData(given values) {
	const advice = "members 0 and %d give the model different tensors, but the ranks of a pipeline compute one result together; " +
		"give them the same rows, and divide the batch along another dimension"
	if member := r.watch.Unlike(r.c, "the data of a pipeline"); member > 0 {
		r.c.FailOn(op, nil, advice, member)
	}
	if given == nil {
		return
	}
	list := make([]*engine.Value, len(given))
	for i, v := range given {
		list[i] = v
	}
	if v, member := place.FirstUnlike(r.c, r.group, "the data of a pipeline", list...); v != nil {
		r.c.FailOn(op, []*engine.Value{v}, advice, member)
	}
	r.compared[r.trains] = true
}
