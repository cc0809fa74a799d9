package lower

import (
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
	"github.com/sherd-ml/sherd/internal/plan"
)

// A product first copies its right operand into panels, which for few rows is a good part of its time. A recurrence multiplies
// by the same weight at every position, so there one copy serves them all.

// panelRun is products that follow each other closely, with one right operand.
type panelRun struct {
	products []*step
	last     int
}

type panelKey struct {
	offset, depth, cols int
	strides             plan.Matrix
}

// repays reports whether the run saves more than the copy costs. A product of very few rows reads its operand in place, and saves less.
func (r *panelRun) repays() bool {
	const fewestProducts, fewestRows = 8, 5
	return len(r.products) >= 4*fewestProducts || len(r.products) >= fewestProducts && r.products[0].kernel.(*plan.MatMul).M >= fewestRows
}

func takesPanels(k *plan.MatMul) bool {
	const mostRows, fewestElements, mostElements = 128, 1 << 12, 1 << 24
	return k.In == ir.Float32 && k.Batch == 1 && !k.Accumulate && k.A.Col == 1 && (k.Varies == plan.Fixed || k.Varies == plan.Rows) &&
		k.M <= mostRows && k.N >= plan.PanelCols && fewestElements <= k.N*k.K && k.N*k.K <= mostElements
}

// sharePanels gives each long run its copy. Runs end at a gap, so few copies live at once.
func (p *program) sharePanels() {
	const longestGap = 64
	open, starts := map[*buffer]map[panelKey]*panelRun{}, map[*step]*panelRun{}
	for i, s := range p.steps {
		if k, ok := s.kernel.(*plan.MatMul); ok && takesPanels(k) {
			b, key := s.args[1].buffer, panelKey{s.args[1].Offset, k.K, k.N, k.B}
			if open[b] == nil {
				open[b] = map[panelKey]*panelRun{}
			}
			run := open[b][key]
			if run == nil || i-run.last > longestGap {
				run = new(panelRun)
				open[b][key], starts[s] = run, run
			}
			run.products, run.last = append(run.products, s), i
		}
		for _, a := range s.args {
			if a.written {
				delete(open, a.buffer)
			}
		}
	}
	steps := slices.Clone(p.steps)
	p.steps = p.steps[:0]
	for _, s := range steps {
		if run := starts[s]; run != nil && run.repays() {
			panels := p.copyToPanels(s)
			for _, product := range run.products {
				k := product.kernel.(*plan.MatMul)
				k.B, k.InPanels, product.args[1] = plan.Matrix{}, true, panels
			}
		}
		p.steps = append(p.steps, s)
	}
}

// copyToPanels adds a loop for the full panels of a product's right operand, and one for a narrower last.
func (p *program) copyToPanels(product *step) access {
	const width = plan.PanelCols
	k, source := product.kernel.(*plan.MatMul), product.args[1]
	all := ir.Type{DType: ir.Float32, Shape: ir.Dims((k.N+width-1)/width, k.K, width)}
	panels := access{buffer: &buffer{bytes: all.Bytes()}, Layout: ir.Dense(all.Shape), dtype: all.DType}
	add := func(first, count, cols int) {
		if count*cols == 0 {
			return
		}
		b, from, to := p.newLoopBuilder([]int{count, k.K, cols}), source, panels
		from.Shape, from.Strides, from.Offset = ir.Dims(b.dims...), [ir.MaxRank]int{width * k.B.Col, k.B.Row, k.B.Col}, from.Offset+first*width*k.B.Col
		to.Shape, to.Offset, to.written = from.Shape, first*k.K*width, true
		b.store(to, b.load(from))
		p.addLoop(b, product.nodes)
	}
	add(0, k.N/width, width)
	add(k.N/width, 1, k.N%width)
	return panels
}
