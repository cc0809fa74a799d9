package engine

import (
	"strings"
	"sync"

	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
)

// Group is this rank's end of a group of ranks.
type Group struct {
	Comm device.Comm
	// Abort, if not nil, fails the job when this rank cannot finish the collectives that it has announced.
	Abort func(error)

	mu    sync.Mutex
	ranks map[string]*ir.Ranks
}

func (g *Group) abort(err error) {
	if g.Abort != nil {
		g.Abort(err)
	}
}

// Ranks is the attribute of a collective on the group. Only those of parameters have labels.
func (g *Group) Ranks(labels []string) *ir.Ranks {
	key := strings.Join(labels, "\x00")
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ranks[key] == nil {
		if g.ranks == nil {
			g.ranks = map[string]*ir.Ranks{}
		}
		g.ranks[key] = &ir.Ranks{Comm: g, Size: g.Comm.Size(), Labels: labels}
	}
	return g.ranks[key]
}
