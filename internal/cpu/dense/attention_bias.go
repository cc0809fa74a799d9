package dense

import "github.com/sherd-ml/sherd/internal/plan"

// writeBiasGrad gives the queries of a strip their rows of the bias's gradient, which is that of their scores without the scale.
func (t *attentionTask) writeBiasGrad(g *group, first, rows int) {
	for i := first; i < first+rows; i++ {
		query, seen := t.start+g.query+i, t.visible(g.query+i)
		row := view[float32](at(t.args[plan.AttnDBias], ((t.batch*t.Heads+g.head)*t.Queries+query)*t.Keys*wordBytes), t.Keys)
		if seen.count() == 0 {
			clear(row)
			continue
		}
		clear(row[:t.start+seen.first])
		clear(row[t.start+seen.end:])
		row, unscale := row[t.start+seen.first:][:seen.count()], 1/t.Scale
		for j, x := range view[float32](at(t.scoresOf(g, i, seen.first), t.softmax.GradientsAt), len(row)) {
			row[j] = x * unscale
		}
	}
}
