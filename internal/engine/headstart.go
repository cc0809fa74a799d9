package engine

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sherd-ml/sherd/internal/exec"
	"github.com/sherd-ml/sherd/internal/fault"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/recording"
)

// headStart is the first steps of a cached trace's plan, each leg of which a call begins once it has repeated the trace up to a trigger.
type headStart struct {
	*exec.HeadStart
	cut      *cut
	triggers []*record // and nil after the last
}

// newHeadStart returns nil if a trace has no steps that can start early.
func newHeadStart(path recording.Path[cut], arenaBytes int64) *headStart {
	k := path.Last().Cut
	p, isPlanned := k.runner.(*exec.Executable)
	if !isPlanned || k.around != nil || slices.ContainsFunc(path, func(r *record) bool { return r.Cut != nil && r.Cut != k }) {
		return nil
	}
	upTo := func(id int32) int { return path.PlaceOf(id) + 1 }
	h := p.HeadStart(exec.Recording{
		Records: len(path),
		Input:   func(number int) int { return upTo(k.Inputs[number]) },
		Node:    func(id int) int { return upTo(k.IDs[id]) },
		Count: func(number int) int {
			hasCount := func(r *record) bool { return r.Attrs.Shape.Varies() && r.Attrs.Shape.Length().Count == number }
			return cmp.Or(1+slices.IndexFunc(path, hasCount), len(path))
		},
		Slots: func(bytes int64) int {
			covers := func(r *record) bool { return r.Op == ir.Slot && int64(r.Attrs.Offset)+r.Types[0].Bytes() >= bytes }
			return cmp.Or(1+slices.IndexFunc(path, covers), len(path))
		},
	}, arenaBytes)
	if h == nil {
		return nil
	}
	var triggers []*record
	for _, records := range h.Records() {
		triggers = append(triggers, path[records])
	}
	return &headStart{h, k, append(triggers, nil)}
}

func (t *trace) beginHeadStart() {
	h := t.head
	h.Begin(&t.begun, t.leg, func(number int) exec.Buffer { return t.ready[h.cut.Inputs[number]].buffer(&t.counts) }, t.slots, t.counts)
	t.leg++
}

func (t *trace) abandonHeadStart() {
	t.begun.Abandon()
	t.head, t.leg = nil, 0
}

// yieldHeadStart makes the arena of the calling goroutine's head start idle. A call may turn out to need the room, as
// when an optimizer makes its state after many calls that only accumulate gradients.
func (s *Session) yieldHeadStart() {
	if t := s.Context().trace; t != nil {
		t.abandonHeadStart()
	}
}

// predictor decides when a function's next call is likely to repeat its last.
type predictor struct {
	head atomic.Pointer[headStart]

	mu       sync.Mutex
	latest   *cachedTrace
	streak   int // calls in a row that have taken it
	patience int // how many more than one are needed; it grows with each wrong guess
	refused  *cachedTrace
}

// observe notes the trace that a call has taken.
func (p *predictor) observe(entry *cachedTrace, arenaBytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if entry != p.latest {
		if p.head.Swap(nil) != nil {
			p.patience = 4*p.patience + 16
		}
		p.latest, p.streak = entry, 0
	}
	if h := p.head.Load(); h != nil && h.IsOutdated() {
		p.head.Store(nil)
	}
	p.streak++
	if p.streak <= p.patience || p.head.Load() != nil || entry == p.refused {
		return
	}
	// The call has succeeded, and must not fail for want of a head start.
	var h *headStart
	_ = fault.Catch(func() { h = newHeadStart(entry.path, arenaBytes) })
	p.head.Store(h)
	if h == nil {
		p.refused = entry
	}
}
