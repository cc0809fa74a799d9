package simulate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/passes"
	"github.com/sherd-ml/sherd/internal/plan"
)

// Rank is the runs of one rank of a job. It stands for all that do the same at the same time, such as those of its stage.
type Rank struct {
	ID   int
	Runs []Run
}

// Use is what a rank does with its time.
type Use int

// The uses. The last four are waits.
const (
	Products Use = iota
	Attending
	OtherKernels
	Recomputing
	Weights     // for gathered weights and reduced gradients
	Activations // for the ranks that split layers, sequences or experts
	Stages      // for the other ranks of a pipeline
	Offloaded   // for tensors on their way to or from the host
	uses
)

func (u Use) String() string {
	return [uses]string{
		"products", "attention", "other kernels", "recomputing", "waiting for weights and gradients", "waiting for activations",
		"waiting for other stages", "waiting for the host's memory",
	}[u]
}

// Times is seconds by use.
type Times [uses]float64

// Total is the seconds of all uses.
func (t Times) Total() (seconds float64) {
	for _, each := range t {
		seconds += each
	}
	return seconds
}

// Add adds a multiple of other times.
func (t *Times) Add(other Times, factor float64) {
	for use, seconds := range other {
		t[use] += factor * seconds
	}
}

// Timeline is when a rank's steps run.
type Timeline struct {
	Rank
	Spans [][]passes.Span // by run and step, in seconds from the start of the first run
	Times Times
}

// Simulation is the ranks of a job on some hardware.
type Simulation struct {
	*Hardware
	// StageRanks is how many ranks in a row make one rank of a pipeline. Zero is no pipeline.
	StageRanks int
	// Filled, if not nil, gives the share of their room that rows fill whose count is known only when they travel in a group.
	Filled func(Group) float64
	// Grouped, unless zero, is likewise the share of a grouped product's rows that lie in its groups.
	Grouped float64
	// Free, if not nil, names the collectives that take no time.
	Free func(*ir.Ranks) bool
	// Observe, if not nil, is told what each step adds to its rank's time. For a wait, the step is that of the collective.
	Observe func(run Run, step int, use Use, seconds float64)
}

// collective is one that a rank has started.
type collective struct {
	run, step int
	use       Use
	issued    float64
	Journey
	follows []*collective // the last of each lane that must end first
	meeting *meeting      // nil unless other simulated ranks take part
	span    *passes.Span  // nil until it is placed
}

// meeting is a collective of several simulated ranks. It starts when the last has reached it.
type meeting struct {
	missing int
	start   float64
}

// peers is what the simulation knows of a group.
type peers struct {
	Group
	key       string // the same on all members
	simulated int
	crosses   bool // it joins stages
}

// walker takes one rank through its steps.
type walker struct {
	Timeline
	run, step int
	clock     float64 // of the compute stream
	lanes     [plan.Lanes]lane
	groups    map[any]*peers
	met       map[string]int
}

// Run lays some ranks out. A collective among them starts when all have reached it, and holds each one's lane
// until then. Any other starts as soon as its lane is free.
func (s Simulation) Run(ranks ...Rank) ([]Timeline, error) {
	walkers, meetings := make([]*walker, len(ranks)), map[string][]*meeting{}
	for i, rank := range ranks {
		walkers[i] = &walker{Timeline: Timeline{Rank: rank}, groups: map[any]*peers{}, met: map[string]int{}}
		for _, run := range rank.Runs {
			walkers[i].Spans = append(walkers[i].Spans, make([]passes.Span, len(run.Plan.Steps)))
		}
	}
	for unfinished := true; unfinished; {
		moved := false
		unfinished = false
		for _, w := range walkers {
			for w.place() || w.run < len(w.Runs) && s.advance(w, ranks, meetings) {
				moved = true
			}
			unfinished = unfinished || w.run < len(w.Runs)
		}
		if unfinished && !moved {
			return nil, errors.New("compiler fault: the simulated ranks wait for each other")
		}
	}
	timelines := make([]Timeline, len(ranks))
	for i, w := range walkers {
		timelines[i] = w.Timeline
	}
	return timelines, nil
}

// advance takes a step, unless it is a wait for ranks that have not yet come.
func (s Simulation) advance(w *walker, ranks []Rank, meetings map[string][]*meeting) bool {
	run := w.Runs[w.run]
	if w.step == len(run.Plan.Steps) {
		w.spend(OtherKernels, s.CallMicros*micro)
		w.run, w.step, w.lanes = w.run+1, 0, [plan.Lanes]lane{}
		return true
	}
	start := w.clock
	switch k := run.Plan.Steps[w.step].Kernel.(type) {
	case *plan.Collective:
		s.start(w, k, ranks, meetings)
		w.step++
		return true
	case *plan.Wait:
		if !s.wait(w, k.Start) {
			return false
		}
	default:
		s.charge(w, w.step, useOf(run, w.step), s.kernel(run, w.step))
	}
	w.Spans[w.run][w.step] = passes.Span{Start: start, End: w.clock}
	w.step++
	return true
}

func (w *walker) spend(use Use, seconds float64) {
	w.clock += seconds
	w.Times[use] += seconds
}

func (s Simulation) charge(w *walker, step int, use Use, seconds float64) {
	w.spend(use, seconds)
	if s.Observe != nil {
		s.Observe(w.Runs[w.run], step, use, seconds)
	}
}

func useOf(run Run, step int) Use {
	if nodes := run.Nodes[step]; len(nodes) > 0 && !slices.ContainsFunc(nodes, func(n *ir.Node) bool { return n.Site == nil || n.Site.Phase != ir.Recompute }) {
		return Recomputing
	}
	switch run.Plan.Steps[step].Kernel.(type) {
	case *plan.MatMul, *plan.Grouped:
		return Products
	case *plan.Attention, *plan.DeltaRule:
		return Attending
	}
	return OtherKernels
}

// start puts a collective in its lane. What it takes from the kernels beside it is charged at once, and so
// costs nothing more if the rank only waits for it.
func (s Simulation) start(w *walker, k *plan.Collective, ranks []Rank, meetings map[string][]*meeting) {
	run := w.Runs[w.run]
	if k.Way != 0 {
		seconds := s.KernelMicros*micro + float64(k.ShareBytes())/cmp.Or(s.OffloadBytesPerSecond, usualOffloadRate)
		s.queue(w, k, &collective{run: w.run, step: w.step, use: Offloaded, Journey: Journey{Seconds: seconds}})
		return
	}
	of := run.Nodes[w.step][0].Attrs.Ranks
	g := w.groups[of.Comm]
	if g == nil {
		g = s.peersOf(of, ranks)
		w.groups[of.Comm] = g
	}
	c := &collective{run: w.run, step: w.step, use: Activations}
	if g.crosses {
		c.use = Stages
	} else if of.Purpose != ir.Activations {
		c.use = Weights
	}
	if k.Op.Pattern().Counted && s.Device != "cpu" { // the host reads the counts first
		s.charge(w, w.step, c.use, s.CallMicros*micro)
	}
	if s.Free == nil || !s.Free(of) {
		c.Journey = s.Journey(k.Op, s.bytesSent(run, w.step, g.Group), g.Group)
	}
	if g.simulated > 1 {
		if w.met[g.key] == len(meetings[g.key]) {
			meetings[g.key] = append(meetings[g.key], &meeting{missing: g.simulated})
		}
		c.meeting = meetings[g.key][w.met[g.key]]
		w.met[g.key]++
	}
	s.queue(w, k, c)
	s.charge(w, w.step, c.use, s.LinkOf(g.Group).Contention*c.Seconds)
}

func (s Simulation) peersOf(of *ir.Ranks, ranks []Rank) *peers {
	members := of.Comm.(interface{ InJob() []int }).InJob()
	g := &peers{Group: s.GroupOf(members), key: fmt.Sprint(members)}
	for _, rank := range ranks {
		if slices.Contains(members, rank.ID) {
			g.simulated++
		}
	}
	g.crosses = s.StageRanks > 0 && slices.Min(members)/s.StageRanks != slices.Max(members)/s.StageRanks
	return g
}
