package cuda

import (
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// stretch is a collective, a wait, or all the launches between two of those, with their captured forms.
//
// Collectives stay out of graphs. NCCL needs all ranks to capture one together and to replay that same capture, but
// ranks may run different plans, and each finds its addresses recurring at other times.
//
// Our own launches can be pointed at other bases between replays. The libraries' cannot, so each setting of their
// bases needs a graph, which is captured when it recurs. So does each setting of the counts, which decide the calls.
type stretch struct {
	actions    []action
	capturable bool
	fixed      []int // the bases that libraries use
	sizes      []liveSize
	captured   []*graph
	seenOnce   []setting
}

// setting is what a run gives its actions.
type setting struct {
	bases  []device.Ptr
	counts []int
}

type graph struct {
	*nv.Graph
	setting
	nodes []nv.Node // by action, for our own launches that are not empty
}

const (
	fewestCaptured = 4 // actions
	mostGraphs     = 8
)

func (a action) communicates() bool { return a.kernel == nil && a.product == nil && a.fused == nil }

func stretchesOf(p *plan.Plan, actions []action, aliases map[int]address) (all []*stretch) {
	for len(actions) > 0 {
		count := slices.IndexFunc(actions, action.communicates)
		if count < 0 {
			count = len(actions)
		}
		s := &stretch{actions: actions[:max(count, 1)], capturable: count >= fewestCaptured}
		if s.capturable {
			s.actions = branched(p, s.actions, aliases)
		}
		for _, a := range s.actions {
			for _, at := range a.addresses {
				if a.kernel == nil && at.base >= 0 {
					s.fixed = append(s.fixed, at.base)
				}
			}
		}
		slices.Sort(s.fixed)
		s.fixed, s.sizes = slices.Compact(s.fixed), liveSizesOf(s.actions)
		all, actions = append(all, s), actions[len(s.actions):]
	}
	return all
}

func (p *program) runStretch(s *stretch, run *device.Run) error {
	d := p.gpu
	if g, err := p.graphFor(s, run); err != nil {
		return err
	} else if g != nil {
		return d.driver.Replay(g.Graph, d.live.compute)
	}
	for i := range s.actions {
		if err := p.enqueue(&s.actions[i], run, d.live.compute); err != nil {
			return err
		}
	}
	return nil
}

func (s *stretch) fits(known setting, run *device.Run) bool {
	return !slices.ContainsFunc(s.sizes, func(size liveSize) bool { return known.counts[size.count] != size.in(run) }) &&
		!slices.ContainsFunc(s.fixed, func(base int) bool { return known.bases[base] != run.Bases[base] })
}

// graphFor returns a graph that is ready for the run, or nil if the run must go launch by launch.
func (p *program) graphFor(s *stretch, run *device.Run) (*graph, error) {
	if !s.capturable {
		return nil, nil
	}
	d := p.gpu
	if g := moveToFront(s.captured, func(g *graph) bool { return s.fits(g.setting, run) }); g != nil {
		err := p.repoint(s, g, run)
		if err != nil {
			s.drop(d.driver)
		}
		return g, err
	}
	now := setting{slices.Clone(run.Bases[:p.plan.Bases]), slices.Clone(run.Counts)}
	at := slices.IndexFunc(s.seenOnce, func(known setting) bool { return s.fits(known, run) })
	if at < 0 {
		s.seenOnce = append(s.seenOnce[len(s.seenOnce)/mostGraphs:], now)
		return nil, nil
	}
	s.seenOnce = slices.Delete(s.seenOnce, at, at+1)
	g := &graph{setting: now, nodes: make([]nv.Node, len(s.actions))}
	if err := p.capture(s, g, run); err != nil {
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

func (p *program) capture(s *stretch, g *graph, run *device.Run) (err error) {
	driver, streams := p.gpu.driver, p.gpu.capturing
	g.Graph, err = driver.Capture(streams.trunk, func() error {
		hasForked := false
		for i := range s.actions {
			hasForked = hasForked || s.actions[i].forks
			on, err := streams.streamFor(driver, s.actions[i].branching)
			if err == nil {
				err = p.enqueue(&s.actions[i], run, on)
			}
			if err != nil {
				return err
			}
			if s.actions[i].kernel == nil || s.actions[i].size.isEmpty(run) {
				continue
			}
			nodes, err := driver.LastNodes(on)
			if err != nil {
				return err
			}
			if len(nodes) != 1 {
				return fmt.Errorf("a launch left %d nodes to follow", len(nodes))
			}
			g.nodes[i] = nodes[0]
		}
		_, err := streams.streamFor(driver, branching{joins: hasForked})
		return err
	})
	return err
}

// repoint updates the launches whose bases have moved since the graph's last run.
func (p *program) repoint(s *stretch, g *graph, run *device.Run) error {
	bases := run.Bases
	if slices.Equal(g.bases, bases[:len(g.bases)]) {
		return nil
	}
	d := p.gpu
	moved := func(at address) bool { return at.base >= 0 && g.bases[at.base] != bases[at.base] }
	for i := range s.actions {
		if a := &s.actions[i]; g.nodes[i] != 0 && slices.ContainsFunc(a.addresses, moved) {
			grid, err := a.bind(d.driver, d.params, run)
			if err == nil {
				err = d.driver.Relaunch(g.Graph, g.nodes[i], grid, d.params)
			}
			if err != nil {
				return err
			}
		}
	}
	copy(g.bases, bases)
	return nil
}

func (s *stretch) drop(driver *nv.Driver) {
	for _, captured := range s.captured {
		driver.DestroyGraph(captured.Graph)
	}
	s.captured, s.seenOnce = nil, nil
}
