package dist

import (
	"slices"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// labeller adds to the collectives of placed tensors a label that ranks must agree on. A graph's own labels would mark
// them as parameters', which the compiler drops and buckets. So a graph carries the label's number in place of the
// root, which only a broadcast has.
type labeller struct {
	device.Comm
	mu      sync.Mutex
	labels  []string
	numbers map[string]int
}

func newLabeller(c device.Comm) *labeller { return &labeller{Comm: c, numbers: map[string]int{}} }

// number is positive, and the same for equal labels.
func (l *labeller) number(label string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.numbers[label] == 0 {
		l.labels = append(l.labels, label)
		l.numbers[label] = len(l.labels)
	}
	return l.numbers[label]
}

func isNumbered(c *plan.Collective) bool { return c.Op != ir.BroadcastFrom && c.Root != 0 }

// labelled returns a copy if it changes anything, since plans are shared.
func (l *labeller) labelled(c *plan.Collective) *plan.Collective {
	if !isNumbered(c) {
		return c
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	named := *c
	named.Root, named.Parts = 0, slices.Clone(c.Parts)
	named.Parts[0].Label = l.labels[c.Root-1]
	return &named
}

func (l *labeller) Announce(next []*plan.Collective) error {
	if slices.ContainsFunc(next, isNumbered) {
		next = slices.Clone(next)
		for i, c := range next {
			next[i] = l.labelled(c)
		}
	}
	return l.Comm.Announce(next)
}

func (l *labeller) Run(c *plan.Collective, args []device.Ptr, stream uintptr) error {
	return l.Comm.Run(l.labelled(c), args, stream)
}
