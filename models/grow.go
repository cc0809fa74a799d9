package models

import "sync"

// allowGrowth lets the files lack the rows of the embeddings and the head by which the config's vocabulary was raised.
func (m *Model) allowGrowth(t *stored) {
	rows := t.rows
	switch {
	case t.param == m.tokens.Weight || t.name == headName:
		rows = m.storedVocab
	case m.layerInputs != nil && t.param == m.layerInputs.table.Weight:
		rows = m.layerInputs.storedVocab
	}
	if rows < t.rows {
		t.rows, t.dims, t.grown = rows, []int{rows, t.width}, true
	}
}

// fillGrown returns the fill of a parameter whose new rows are the mean of the stored ones, as in transformers. New tokens then
// take little probability from the others.
func (t *stored) fillGrown(dir string) func(dst []float32, offset int) error {
	mean := sync.OnceValues(func() ([]float32, error) {
		const rowsAtOnce = 256
		sums, rows := make([]float64, t.width), make([]float32, rowsAtOnce*t.width)
		for first := 0; first < t.rows; first += rowsAtOnce {
			rows = rows[:min(rowsAtOnce, t.rows-first)*t.width]
			if err := t.fill(rows, first*t.width); err != nil {
				return nil, err
			}
			for i, x := range rows {
				sums[i%t.width] += float64(x)
			}
		}
		row := make([]float32, t.width)
		for i, sum := range sums {
			row[i] = float32(sum / float64(t.rows))
		}
		return row, nil
	})
	return func(dst []float32, offset int) error {
		for i := max(t.rows*t.width-offset, 0); i < len(dst); i++ {
			row, err := mean()
			if err != nil {
				return err
			}
			dst[i] = row[(offset+i)%t.width]
		}
		return eachShare(dir, []*stored{t}, offset, len(dst), func(t *stored, from, to, first int) error { return t.fill(dst[from:to], first) })
	}
}
