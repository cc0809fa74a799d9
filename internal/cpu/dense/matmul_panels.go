package dense

import (
	"fmt"
	"sync"

	"github.com/sherd-ml/sherd/internal/cpu/dense/routine"
	"github.com/sherd-ml/sherd/internal/cpu/jit"
	"github.com/sherd-ml/sherd/internal/cpu/pool"
	"github.com/sherd-ml/sherd/internal/device"
	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// panelProduct is a plan.MatMul of few rows whose B lies in panels. It packs nothing. All rows pass over a slice of a tile's
// columns, while the next is fetched.
type panelProduct struct {
	plan.MatMul
	code        jit.Arena
	jobs        sync.Pool
	first, next *tiler
	sliceDepth  int
	bandRows    int      // tiles start anew in each band, so that threads can take whole ones
	lines       lineList // of a slice
}

// Threads take bands of rows, as the loops between a recurrence's products do, so that the state stays in each one's cache. Each then
// reads all of B, which must be small enough for the third-level cache.
const panelBandRows, sharedWeightBytes = 16, 8 << 20

type panelJob struct {
	*panelProduct
	a, b, c            uintptr
	rows, down, across int
	body               func(worker, task int)
}

func newPanelProduct(k *plan.MatMul, m machine) (*panelProduct, error) {
	if k.In != ir.Float32 || k.Out != ir.Float32 || k.Batch != 1 || k.Accumulate || k.A.Col != 1 || k.Varies != plan.Fixed && k.Varies != plan.Rows {
		return nil, fmt.Errorf("matmul: only a plain product in float32 reads panels, not %+v", *k)
	}
	const step = plan.PanelCols * wordBytes
	p := &panelProduct{MatMul: *k, sliceDepth: min(k.K, alignUp(evenly(k.K, blockWords), 32))}
	p.bandRows = evenly(k.M, panelBandRows)
	p.jobs.New = func() any {
		j := &panelJob{panelProduct: p}
		j.body = j.runTask
		return j
	}
	b := newBuilder(m, max(k.A.Row, k.C.Row, k.K*plan.PanelCols)*wordBytes)
	cols := min(b.TileCols, alignUp(k.N, plan.PanelCols))
	tile := routine.Tile{
		Rows: evenly(p.bandRows, tileRows), Cols: cols, PanelBytes: k.K * step, Out: routine.Layout{DType: ir.Float32, Row: k.C.Row * wordBytes},
		B: routine.Operand{DType: ir.Float32, Side: wordBytes, Step: step},
	}
	tile.A = routine.Operand{DType: ir.Float32, Side: k.A.Row * wordBytes, Step: wordBytes, Tile: tile.Rows * k.A.Row * wordBytes}
	if b.code != nil && k.N*k.K*wordBytes > nearBytes {
		p.lines, tile.Fetches = newLineList(cols/plan.PanelCols, p.sliceDepth*step, tile.PanelBytes), true
	}
	heights := append(extent{p.bandRows, k.Varies == plan.Rows}.sizes(tile.Rows), k.M%p.bandRows)
	p.first = b.tiler(tile, heights, []int{k.N})
	if p.sliceDepth < k.K {
		tile.Addend = tile.Out
		p.next = b.tiler(tile, heights, []int{k.N})
	}
	return p, b.load(&p.code, fmt.Sprintf("matmul_panels_%dx%dx%d", k.M, k.N, k.K))
}

// Close implements Kernel.
func (p *panelProduct) Close() error { return p.code.Close() }

// Run implements Kernel.
func (p *panelProduct) Run(team *pool.Team, args []device.Ptr, _ device.Ptr, live int) {
	j := p.jobs.Get().(*panelJob)
	j.a, j.b, j.c, j.rows = uintptr(args[0]), uintptr(args[1]), uintptr(args[2]), liveSize(&p.MatMul, live).rows
	threads, bands := max(min(team.Size(), j.rows*p.N*p.K/taskWork), 1), ceilDiv(j.rows, p.bandRows)
	j.down = min(threads, bands)
	for j.down > 1 && (threads%j.down != 0 || bands%j.down != 0 || p.N*p.K*wordBytes > sharedWeightBytes) {
		j.down--
	}
	j.across = min(threads/j.down, ceilDiv(p.N, p.first.Cols))
	team.For(j.down*j.across, j.body)
	p.jobs.Put(j)
}

func (j *panelJob) runTask(_, task int) {
	width := j.first.Cols
	top, bottom := share(j.rows, j.bandRows, task/j.across, j.down)
	first, end := share(j.N, width, task%j.across, j.across)
	slice := func(k, col int) uintptr { return at(j.b, (col*j.K+k*plan.PanelCols)*wordBytes) }
	for k, t := 0, j.first; k < j.K; k, t = k+j.sliceDepth, j.next {
		for col := first; col < end; col += width {
			var ahead uintptr
			switch {
			case col+width < end:
				ahead = slice(k, col+width)
			case k+j.sliceDepth < j.K:
				ahead = slice(k+j.sliceDepth, first)
			default: // for the next position of a recurrence
				ahead = slice(0, first)
			}
			lines := j.lines.from(ahead, width/plan.PanelCols)
			for row := top; row < bottom; row += j.bandRows {
				c := at(j.c, t.Out.Offset(row, col))
				f := routine.Frame{A: at(j.a, row*t.A.Side+k*wordBytes), B: slice(k, col), C: c, Addend: c, Depth: min(j.sliceDepth, j.K-k), Fetch: lines}
				t.multiply(min(j.bandRows, bottom-row), min(width, end-col), &f)
				lines = routine.Fetch{}
			}
		}
	}
}
