package dense

import (
	"cmp"
	"math"
	"slices"
	"sort"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/plan"
)

const (
	// finishKeys is the number of keys whose gradients one task adds up.
	finishKeys = 128
	// mostParts is the number of tasks beyond which no key head is shared going backward.
	mostParts = 32
)

// attentionJob is one run of attention. Jobs are reused, so that a run allocates nothing.
type attentionJob struct {
	*attention
	team      *pool.Team
	args      [plan.AttnDBias + 1]uintptr
	workspace uintptr

	rowParts        int       // of each row of a batch
	examples        []example // those that are not empty, if they are packed
	tasks, finishes int
	// Tasks are dealt in turn to this many workers, so that all begin with the first ones. With one, each worker takes
	// consecutive tasks.
	hands            int
	body, finishBody func(worker, task int)
}

// sequence is queries and the keys that they may see: a row of a batch, or a packed example.
type sequence struct {
	batch, start, queries, keys int
	parts                       int // the tasks that share each key head
	// If there are several, each sums its gradients in a plane of the workspace, from this offset on.
	sumsAt int
}

// example is a packed sequence. Its tasks follow those of the examples before it.
type example struct {
	sequence
	cost               int // of one key head, in scores
	taskEnd, finishEnd int
}

// assignment is the work of one task.
type assignment struct {
	sequence
	keyHead, part int
}

// Run implements Kernel.
func (a *attention) Run(team *pool.Team, args []device.Ptr, workspace device.Ptr, live int) {
	j := a.jobs.Get().(*attentionJob)
	for i, p := range args {
		j.args[i] = uintptr(p)
	}
	j.team, j.workspace, j.hands, j.tasks, j.finishes = team, uintptr(workspace), 1, 0, 0
	var scores int
	if a.Examples > 0 {
		scores = j.shareExamples(live)
	} else {
		scores = j.shareRows(live)
	}
	if tasks := alignUp(j.tasks, j.hands); a.Heads*scores*a.Size < taskWork/2 {
		for task := range tasks {
			j.runTask(0, task)
		}
	} else {
		team.For(tasks, j.body)
	}
	team.For(j.finishes, j.finishBody)
	j.team = nil
	a.jobs.Put(j)
}

// shareRows cuts a batch into tasks, and returns the number of one head's scores.
func (j *attentionJob) shareRows(live int) (scores int) {
	batch, bands := j.Batch, bands(&j.Attention, j.Queries)
	if j.Varies == plan.Batch {
		batch = live
	}
	heads := batch * j.KVHeads
	switch {
	case j.Backward && batch == j.Batch:
		j.rowParts = j.gradientParts
	case j.Backward:
		j.rowParts = gradientParts(heads, bands)
	case heads%j.team.Size() != 0:
		j.rowParts = min(bands, ceilDiv(4*j.team.Size(), heads))
	default:
		j.rowParts = 1
	}
	j.tasks = heads * j.rowParts
	if j.Backward && j.rowParts > 1 {
		j.finishes = heads * ceilDiv(j.Keys, finishKeys)
	}
	return batch * max(j.Queries, tileRows) * j.Keys
}

// shareExamples is shareRows for packed examples. Each is cut as it would be in a batch of its like that costs as much
// as all of them do, so that long ones do not hold the others up.
func (j *attentionJob) shareExamples(live int) (scores int) {
	scores = j.readExamples(live)
	sumsAt := 0
	for i := range j.examples {
		e := &j.examples[i]
		heads, bands := j.KVHeads*scores/e.cost, bands(&j.Attention, e.queries)
		switch room := 2 * sumBytes(e.keys, widestHead(&j.Attention)); {
		case j.Backward && sumsAt+room <= j.planeBytes:
			e.parts = min(gradientParts(heads, bands), j.gradientParts)
			if e.parts > 1 {
				e.sumsAt, sumsAt = sumsAt, sumsAt+room
			}
		case !j.Backward && j.team.Size() > 1:
			e.parts = min(bands, ceilDiv(8*j.team.Size(), heads))
		}
	}
	if j.Backward {
		// These tasks cannot be cut to suit the team, so the longest go first.
		slices.SortFunc(j.examples, func(a, b example) int { return cmp.Compare(b.cost*a.parts, a.cost*b.parts) })
		j.hands = j.team.Size()
	}
	for i := range j.examples {
		e := &j.examples[i]
		j.tasks += j.KVHeads * e.parts
		if j.Backward && e.parts > 1 {
			j.finishes += j.KVHeads * ceilDiv(e.keys, finishKeys)
		}
		e.taskEnd, e.finishEnd = j.tasks, j.finishes
	}
	return scores
}

// readExamples lists the examples, and returns their cost. Offsets that fall or pass the end lead to no memory.
func (j *attentionJob) readExamples(live int) (cost int) {
	const queryCost = 32 // what a query takes besides its scores
	if j.Varies != plan.Positions {
		live = j.Queries
	}
	j.examples = j.examples[:0]
	start := 0
	for _, end := range view[int32](j.args[plan.AttnSpans], j.Examples+1)[1:] {
		n := min(int(end), live) - start
		if n <= 0 {
			continue
		}
		seen := n
		if j.Causal {
			seen = min(n/2, cmp.Or(j.Window, n))
		}
		e := example{sequence: sequence{start: start, queries: n, keys: n, parts: 1}, cost: n * (seen + queryCost)}
		j.examples, start, cost = append(j.examples, e), start+n, cost+e.cost
	}
	return cost
}

// assignment returns a task's work. Past the last task it has no queries and no keys.
func (j *attentionJob) assignment(task int) assignment {
	switch {
	case task >= j.tasks:
		return assignment{}
	case j.Examples == 0:
		return j.inRows(task/j.rowParts, task%j.rowParts)
	}
	e := &j.examples[sort.Search(len(j.examples), func(i int) bool { return j.examples[i].taskEnd > task })]
	task -= e.taskEnd - j.KVHeads*e.parts
	return j.inExample(e, task/e.parts, task%e.parts)
}

// finishing returns the first part of the key head whose sums a task adds up, and which chunk of its keys.
func (j *attentionJob) finishing(task int) (_ assignment, chunk int) {
	if j.Examples == 0 {
		chunks := ceilDiv(j.Keys, finishKeys)
		return j.inRows(task/chunks, 0), task % chunks
	}
	e := &j.examples[sort.Search(len(j.examples), func(i int) bool { return j.examples[i].finishEnd > task })]
	chunks := ceilDiv(e.keys, finishKeys)
	task -= e.finishEnd - j.KVHeads*chunks
	return j.inExample(e, task/chunks, 0), task % chunks
}

// inRows counts the key heads through the whole batch.
func (j *attentionJob) inRows(head, part int) assignment {
	row := sequence{batch: head / j.KVHeads, queries: j.Queries, keys: j.Keys, parts: j.rowParts, sumsAt: head * j.rowParts * j.planeBytes}
	return assignment{row, head % j.KVHeads, part}
}

func (j *attentionJob) inExample(e *example, keyHead, part int) assignment {
	work := assignment{e.sequence, keyHead, part}
	work.sumsAt += keyHead * j.gradientParts * j.planeBytes
	return work
}

// bands is the number of bands of a sequence's queries that read one key head.
func bands(k *plan.Attention, queries int) int {
	return k.Heads / k.KVHeads * ceilDiv(queries, bandRows)
}

// gradientParts is the number of tasks that share each of some key heads going backward. It fixes the order of the sums,
// so it follows from the shape alone: it wastes the least time over teams of several sizes.
func gradientParts(heads, bands int) int {
	const bandTime, partTime = 5, 3 // each part packs the keys, and clears and adds its sums
	best, bestTime := 1, math.MaxInt
	for parts := 1; parts <= min(bands/2, ceilDiv(mostParts, heads)); parts++ {
		time := 0
		for _, threads := range [...]int{2, 4, 8, 16, 32} {
			time += min(threads, 8) * ceilDiv(heads*parts, threads) * (ceilDiv(bands, parts)*bandTime + partTime)
		}
		if time < bestTime {
			best, bestTime = parts, time
		}
	}
	return best
}

// sumBytes is the size of a task's sums for the keys' gradients, or for the values'.
func sumBytes(keys, size int) int {
	return oddLines(max(keys+tileRows, alignUp(keys, amxTileSide)) * size * wordBytes)
}

// planeBytes is the room in the workspace for one part of one key head. The packed examples that are cut, which are
// fewer than mostParts, share their planes, each with padding of its own. One that finds no room stays whole.
func planeBytes(k *plan.Attention) int {
	if k.Examples == 0 {
		return 2 * sumBytes(k.Keys, widestHead(k))
	}
	const mostBytes = 64 << 20 // keeps a large bound within the strides of generated code
	padding := amxTileSide*widestHead(k)*wordBytes + 2*lineBytes
	return 2 * oddLines(min(sumBytes(k.Keys, widestHead(k))+min(k.Examples, mostParts)*padding, mostBytes))
}

// mostPlanes is the greatest number of planes that a run of the gradient uses.
func mostPlanes(k *plan.Attention) (most int) {
	batch := k.Batch
	if k.Varies == plan.Batch {
		batch = 1
	}
	for ; batch <= min(k.Batch, mostParts); batch++ {
		if parts := gradientParts(batch*k.KVHeads, bands(k, k.Queries)); parts > 1 {
			most = max(most, batch*k.KVHeads*parts)
		}
	}
	return most
}
