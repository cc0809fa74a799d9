package shard

import (
	"fmt"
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
	// Owner is the public group.
	Owner interface {
		Exchange(label string, message []byte) ([][]byte, error)
	}

	// Members has their ranks in the job.
	Members []int

	teams []*team // those whose first group it is

	mu      sync.Mutex
	ranks   map[ranksKey]*ir.Ranks
	unnamed []*Unit        // in the order of their making
	names   map[string]int // how many parameters have had each name
}

func (g *Group) adopt(u *Unit) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unnamed = append(g.unnamed, u)
}

// nameUnits fixes the labels of new units at their first collective, by when the whole model has named them. Ranks tell
// parameters apart by label alone, so no two may share one, and none may change when a rank walks a larger model.
func (g *Group) nameUnits() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.names == nil {
		g.names = map[string]int{}
	}
	for _, u := range g.unnamed {
		for _, p := range u.params {
			label := p.Name()
			g.names[label]++
			if g.names[label] > 1 {
				label = fmt.Sprintf("%s#%d", label, g.names[label])
			}
			u.labels = append(u.labels, label)
		}
	}
	g.unnamed = nil
}

// InJob serves the compiler and package simulate, which tell by it what links a group has.
func (g *Group) InJob() []int { return g.Members }

// Transport implements exec.Group.
func (g *Group) Transport() device.Comm { return g.Comm }

// Fail implements exec.Group.
func (g *Group) Fail(err error) {
	if g.Abort != nil {
		g.Abort(err)
	}
}

type ranksKey struct {
	purpose ir.Purpose
	labels  string
}

// Ranks is the attribute of a collective on the group.
func (g *Group) Ranks(purpose ir.Purpose, labels ...string) *ir.Ranks {
	key := ranksKey{purpose, strings.Join(labels, "\x00")}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ranks[key] == nil {
		if g.ranks == nil {
			g.ranks = map[ranksKey]*ir.Ranks{}
		}
		g.ranks[key] = &ir.Ranks{Comm: g, Size: g.Comm.Size(), Purpose: purpose, Labels: labels}
	}
	return g.ranks[key]
}
