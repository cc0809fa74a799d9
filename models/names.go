package models

import (
	"slices"

	"github.com/sherd-ml/sherd"
)

const headName = "lm_head.weight"

// rowRange is some rows of a parameter.
type rowRange struct {
	param       *sherd.Param
	first, rows int
}

func allRows(p *sherd.Param) rowRange {
	r, shape := rowRange{p, 0, 1}, p.Shape()
	for _, n := range shape[:max(len(shape)-1, 1)] {
		r.rows *= n
	}
	return r
}

// width is the number of elements in a row: the last axis, or 1 in a vector.
func (r rowRange) width() int {
	if shape := r.param.Shape(); len(shape) > 1 {
		return shape[len(shape)-1]
	}
	return 1
}

// fileTensor is some rows of a parameter as transformers names and stores them.
type fileTensor struct {
	name string
	rowRange
	transposed bool     // they are stored as [in, out]
	adapter    *adapter // to be merged in, or nil
	// dims, if not nil, is the shape of the file's tensor, in which the rows begin at the element at.
	dims  []int
	at    int
	exact bool // an export does not round it
}

func (t fileTensor) shape() []int {
	switch {
	case t.dims != nil:
		return t.dims
	case len(t.param.Shape()) == 1:
		return []int{t.rows}
	case t.transposed:
		return []int{t.width(), t.rows}
	}
	return []int{t.rows, t.width()}
}

// A form is one way to store a whole parameter.
type form []fileTensor

// fileLayer is a linear layer as transformers knows it: some rows of one of ours.
type fileLayer struct {
	name        string
	of          *projection
	first, rows int
}

func (l fileLayer) adapter() *adapter {
	for _, a := range l.of.adapters {
		if a.first == l.first {
			return a
		}
	}
	return nil
}

// fileNames covers every parameter but the adapters', in the order in which they were made.
type fileNames struct {
	params  [][]form    // those outside projections, each with the form to export first
	layers  []fileLayer // the segments of every block's projections
	experts []expertLayer
	tables  []table
}

// fileTensors lists what a model's file holds.
func (m *Model) fileTensors() (tensors []fileTensor) {
	adapters := map[*sherd.Param]*adapter{}
	for _, l := range m.names.experts {
		adapters[l.weight] = *l.adapter()
	}
	for _, t := range slices.Backward(m.names.tables) { // so that a tied embedding gets its own
		adapters[t.weight] = *t.adapter
	}
	for _, forms := range m.names.params {
		for _, t := range forms[0] {
			t.adapter = adapters[t.param]
			tensors = append(tensors, t)
		}
	}
	if m.config.Tied && !m.mergedConfig().Tied {
		tensors = append(tensors, fileTensor{name: headName, rowRange: allRows(m.tokens.Weight), adapter: m.headAdapter})
	}
	transposed := m.config.family().files.transposed
	for _, l := range m.names.layers {
		tensors = append(tensors, fileTensor{
			name: l.name + ".weight", rowRange: rowRange{l.of.Weight, l.first, l.rows}, transposed: transposed, adapter: l.adapter(),
		})
		if l.of.Bias != nil {
			tensors = append(tensors, fileTensor{name: l.name + ".bias", rowRange: rowRange{l.of.Bias, l.first, l.rows}})
		}
	}
	return tensors
}
