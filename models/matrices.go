package models

import (
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// Matrices has the parameters of the blocks that are weights of products, for an optimizer such as Muon. With each come the rows of
// the matrices that transformers has in its place: queries, keys and values are one parameter here, and in most families three
// there. A parameter of experts is a stack of such matrices. Adapters are among them, but for those of experts.
func (m *Model) Matrices() map[*sherd.Param][]int {
	rows := map[*sherd.Param][]int{}
	whole := func(p *sherd.Param) { rows[p] = []int{p.Shape()[len(p.Shape())-2]} }
	for _, l := range m.names.layers {
		rows[l.of.Weight] = append(rows[l.of.Weight], l.rows)
		for _, a := range l.of.adapters {
			whole(a.a)
			whole(a.b)
		}
	}
	for _, l := range m.names.experts {
		whole(l.weight)
	}
	inBlocks := map[*sherd.Param]bool{}
	for _, p := range nn.Params(m.Blocks) {
		inBlocks[p] = true
	}
	for _, forms := range m.names.params { // routers, but no filter and no stack of biases
		if t := forms[0][0]; inBlocks[t.param] && len(t.param.Shape()) == 2 && len(t.shape()) == 2 && strings.HasSuffix(t.name, ".weight") {
			whole(t.param)
		}
	}
	for _, t := range m.names.tables {
		if a := *t.adapter; a != nil && inBlocks[a.a] {
			whole(a.a)
			whole(a.b)
		}
	}
	return rows
}
