package dense

import (
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// deepProduct has a small result and a great depth, as the gradient of a narrow layer's weight has. Threads that shared out the
// result would each pack a whole operand. So they take parts of the depth, whose results in the workspace are then added in order.
type deepProduct struct {
	plan.MatMul
	parts   int
	batched Kernel
	jobs    sync.Pool
}

type deepJob struct {
	*deepProduct
	args [3]device.Ptr // of the batched product
	c    uintptr
	body func(worker, task int)
}

// deepParts is the number of equal parts, which follows from the shape alone. It is 1 for other products.
func deepParts(k *plan.MatMul) int {
	const mostElements, mostParts, leastDepth = 1 << 15, 16, 1024
	parts := 1
	if k.Batch > 1 || k.Varies != plan.Fixed || k.InPanels || k.Out != ir.Float32 || k.M*k.N > mostElements || min(k.M, k.N) <= maxDotRows {
		return parts
	}
	for parts < mostParts && k.K%(2*parts) == 0 && k.K/(2*parts) >= leastDepth {
		parts *= 2
	}
	return parts
}

// batchOfParts is the product that gives each part's result.
func batchOfParts(k plan.MatMul) *plan.MatMul {
	k.Batch = deepParts(&k)
	k.K, k.Accumulate = k.K/k.Batch, false
	k.A.Batch, k.B.Batch, k.C = k.K*k.A.Col, k.K*k.B.Row, plan.Matrix{Batch: k.M * k.N, Row: k.N, Col: 1}
	return &k
}

func deepWorkspace(k *plan.MatMul) int { return alignUp(deepParts(k)*k.M*k.N*wordBytes, lineBytes) }

func newDeepProduct(k *plan.MatMul, m machine) (*deepProduct, error) {
	batched, err := newMatMul(batchOfParts(*k), m)
	p := &deepProduct{MatMul: *k, parts: deepParts(k), batched: batched}
	p.jobs.New = func() any {
		j := &deepJob{deepProduct: p}
		j.body = j.addParts
		return j
	}
	return p, err
}

// Close implements Kernel.
func (p *deepProduct) Close() error { return p.batched.Close() }

// addedRows is the number of rows of C that one task writes.
const addedRows = 16

// Run implements Kernel.
func (p *deepProduct) Run(team *pool.Team, args []device.Ptr, workspace device.Ptr, _ int) {
	j := p.jobs.Get().(*deepJob)
	j.args, j.c = [3]device.Ptr{args[0], args[1], workspace}, uintptr(args[2])
	p.batched.Run(team, j.args[:], workspace+device.Ptr(deepWorkspace(&p.MatMul)), 0)
	team.For(ceilDiv(p.M, addedRows), j.body)
	p.jobs.Put(j)
}

func (j *deepJob) addParts(_, task int) {
	first, rows := task*addedRows, min(addedRows, j.M-task*addedRows)
	part := func(i int) []float32 {
		return view[float32](at(uintptr(j.args[2]), (i*j.M+first)*j.N*wordBytes), rows*j.N)
	}
	sums := part(0)
	for i := 1; i < j.parts; i++ {
		addTo(sums, part(i))
	}
	for i := range rows {
		if row := view[float32](at(j.c, (first+i)*j.C.Row*wordBytes), j.N); j.Accumulate {
			addTo(row, sums[i*j.N:])
		} else {
			copy(row, sums[i*j.N:])
		}
	}
}

// addTo adds as many terms as there are totals.
func addTo(totals, terms []float32) {
	for i, x := range terms[:len(totals)] {
		totals[i] += x
	}
}
