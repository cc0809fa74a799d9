package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// graphs holds the captured forms of a segment. Our own launches can be pointed at other bases between replays.
// The libraries' cannot, so each setting of their bases and groups needs a graph, which is captured when it recurs.
type graphs struct {
	capturable bool
	fixed      []int // the bases that libraries use
	captured   []*graph
	seenOnce   []setting
}

type setting struct {
	bases  []device.Ptr
	groups []device.Comm
}

type graph struct {
	*nv.Graph
	setting
	nodes []nv.Node // by action, for our own launches
}

const (
	fewestCaptured = 4 // actions
	mostGraphs     = 8
)

func (p *program) graphsOf(s *segment) (g graphs) {
	// A graph cannot wait for a collective outside it, nor leave one in flight.
	started, awaited := -1, -1
	for i, step := range p.plan.Steps[:s.to] {
		wait, isWait := step.Kernel.(*plan.Wait)
		if i >= s.from && (isWait && wait.Start < s.from || isCollective(step) && awaited < started && started < s.from) {
			return g
		}
		if isWait {
			awaited = max(awaited, wait.Start)
		} else if isCollective(step) {
			started = i
		}
	}
	g.capturable = len(s.actions) >= fewestCaptured && (started < s.from || awaited == started)
	for _, a := range s.actions {
		for _, at := range a.addresses {
			if a.kernel == nil && at.base >= 0 {
				g.fixed = append(g.fixed, at.base)
			}
		}
	}
	slices.Sort(g.fixed)
	g.fixed = slices.Compact(g.fixed)
	return g
}

func (s *segment) fits(known setting, run *device.Run) bool {
	return slices.Equal(known.groups, run.Groups[:s.groups]) &&
		!slices.ContainsFunc(s.fixed, func(base int) bool { return known.bases[base] != run.Bases[base] })
}

// graphFor returns a graph that is ready for the run, or nil if the run must go launch by launch.
func (p *program) graphFor(s *segment, run *device.Run) (*graph, error) {
	if !s.capturable {
		return nil, nil
	}
	d := p.gpu
	if g := moveToFront(s.captured, func(g *graph) bool { return s.fits(g.setting, run) }); g != nil {
		err := p.repoint(s, g, run.Bases)
		if err != nil {
			s.drop(d.driver)
		}
		return g, err
	}
	now := setting{slices.Clone(run.Bases[:p.plan.Bases]), slices.Clone(run.Groups[:s.groups])}
	at := slices.IndexFunc(s.seenOnce, func(known setting) bool { return s.fits(known, run) })
	if at < 0 {
		s.seenOnce = append(s.seenOnce[len(s.seenOnce)/mostGraphs:], now)
		return nil, nil
	}
	s.seenOnce = slices.Delete(s.seenOnce, at, at+1)
	g := &graph{setting: now, nodes: make([]nv.Node, len(s.actions))}
	if err := p.capture(s, g, run); err != nil {
		for _, group := range now.groups {
			if group != nil && group.Err() != nil {
				return nil, err
			}
		}
		s.capturable = false
		d.notify("graph", fmt.Sprintf("a step runs launch by launch, which is slower, because it cannot be captured: %v", err))
		return nil, nil
	}
	if len(s.captured) == mostGraphs {
		d.driver.DestroyGraph(s.captured[mostGraphs-1].Graph)
		s.captured = s.captured[:mostGraphs-1]
	}
	s.captured, d.programs[p] = slices.Insert(s.captured, 0, g), true
	return g, nil
}

func (p *program) capture(s *segment, g *graph, run *device.Run) (err error) {
	driver, on := p.gpu.driver, &p.gpu.capturing
	g.Graph, err = driver.Capture(on.compute, func() error {
		for i := range s.actions {
			if err := p.enqueue(&s.actions[i], run, on); err != nil {
				return err
			}
			if s.actions[i].kernel == nil {
				continue
			}
			nodes, err := driver.LastNodes(on.compute)
			if err != nil {
				return err
			}
			if len(nodes) != 1 {
				return fmt.Errorf("a launch left %d nodes to follow", len(nodes))
			}
			g.nodes[i] = nodes[0]
		}
		return nil
	})
	return err
}

// repoint updates the launches whose bases have moved since the graph's last run.
func (p *program) repoint(s *segment, g *graph, bases []device.Ptr) error {
	if slices.Equal(g.bases, bases[:len(g.bases)]) {
		return nil
	}
	d := p.gpu
	moved := func(at address) bool { return at.base >= 0 && g.bases[at.base] != bases[at.base] }
	for i := range s.actions {
		if a := &s.actions[i]; a.kernel != nil && slices.ContainsFunc(a.addresses, moved) {
			if err := d.driver.Relaunch(g.Graph, g.nodes[i], a.bind(d.params, bases), d.params); err != nil {
				return err
			}
		}
	}
	copy(g.bases, bases)
	return nil
}

func (g *graphs) drop(driver *nv.Driver) {
	for _, captured := range g.captured {
		driver.DestroyGraph(captured.Graph)
	}
	g.captured, g.seenOnce = nil, nil
}
