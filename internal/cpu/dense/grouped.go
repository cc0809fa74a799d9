package dense

import (
	"fmt"
	"sort"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

// grouped is a prepared plan.Grouped. Each group is a run of one product whose rows or depth vary, and the tasks of all
// groups are shared out together, so a thread that has small groups helps with the large ones.
type grouped struct {
	plan.Grouped
	each *product
	jobs sync.Pool
}

// groupedJob is one run. Jobs are reused, so that a run allocates nothing.
type groupedJob struct {
	parts []groupPart
	body  func(worker, task int)
}

// groupPart is a part of C: that of a group, or one that becomes zeros.
type groupPart struct {
	productJob
	clears  bool
	endTask int
}

// NewGrouped prepares a grouped product.
func NewGrouped(k *plan.Grouped, target *routine.Target) (Kernel, error) {
	if err := checkMatMul(&k.MatMul); err != nil {
		return nil, err
	}
	if k.Shared != plan.Rows && k.Shared != plan.Depth || k.Varies != plan.Fixed && k.Varies != k.Shared {
		return nil, fmt.Errorf("grouped matmul: the groups share extent %d, and extent %d varies", k.Shared, k.Varies)
	}
	one := k.MatMul
	one.Batch, one.Varies = 1, k.Shared
	each, err := newProductWithFew(&one, hostMachine(target))
	g := &grouped{Grouped: *k, each: each}
	g.jobs.New = func() any {
		j := &groupedJob{parts: make([]groupPart, 0, g.Batch+1)}
		j.body = j.runTask
		return j
	}
	return g, err
}

// Close implements Kernel.
func (g *grouped) Close() error { return g.each.Close() }

// Run implements Kernel.
func (g *grouped) Run(team *pool.Team, args []device.Ptr, _ device.Ptr, live int) {
	whole := liveSize(&g.MatMul, live)
	total := whole.rows
	if g.Shared == plan.Depth {
		total = whole.depth
	}
	j := g.jobs.Get().(*groupedJob)
	j.parts = j.parts[:0]
	first := 0
	for group, wanted := range view[int32](uintptr(args[3]), g.Batch) {
		size := min(max(int(wanted), 0), total-first)
		switch {
		case size > 0:
			// Twice its share of the threads evens out what whole groups would leave uneven.
			j.add(g.part(team, args, group, first, size), min(ceilDiv(2*team.Size()*size, total), team.Size()))
		case g.Shared == plan.Depth && !g.Accumulate:
			j.add(g.part(team, args, group, first, 0), 0)
		}
		first += size
	}
	if g.Shared == plan.Rows && first < total && !g.Accumulate {
		j.add(g.part(team, args, 0, first, total-first), 0)
	}
	if len(j.parts) > 0 {
		team.For(j.parts[len(j.parts)-1].endTask, j.body)
	}
	g.jobs.Put(j)
}

// part is the product of a group that has a size of the shared dimension, from first on.
func (g *grouped) part(team *pool.Team, args []device.Ptr, group, first, size int) productJob {
	p := productJob{product: g.each.forLive(size), team: team, live: liveSize(&g.each.MatMul, size)}
	a, b, c := first*g.A.Row, group*g.B.Batch, first*g.C.Row
	if g.Shared == plan.Depth {
		a, b, c = first*g.A.Col, first*g.B.Row, group*g.C.Batch
	}
	p.aBase, p.bBase, p.cBase = at(uintptr(args[0]), a*g.In.Size()), at(uintptr(args[1]), b*g.In.Size()), at(uintptr(args[2]), c*g.Out.Size())
	return p
}

// add cuts a product into tasks for some threads. With none, its result becomes zeros instead.
func (j *groupedJob) add(p productJob, threads int) {
	part := groupPart{productJob: p, clears: threads == 0, endTask: 1}
	if !part.clears {
		part.split = p.chooseSplit(p.live, threads)
		part.endTask = part.down * part.across
	}
	if n := len(j.parts); n > 0 {
		part.endTask += j.parts[n-1].endTask
	}
	j.parts = append(j.parts, part)
}

func (j *groupedJob) runTask(worker, task int) {
	p := &j.parts[sort.Search(len(j.parts), func(i int) bool { return j.parts[i].endTask > task })]
	if !p.clears {
		p.runTask(worker, task-p.endTask+p.down*p.across)
		return
	}
	for row := range p.live.rows {
		clear(view[byte](at(p.cBase, row*p.c.Row), p.N*p.Out.Size()))
	}
}
