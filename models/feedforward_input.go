package models

import (
	"math"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// layerInputs gives each block a small vector for each token: a lookup of its own, plus a projection of the usual one.
type layerInputs struct {
	table      *nn.Embedding `sherd:"table"`      // the vectors of all blocks side by side
	projection *nn.Linear    `sherd:"projection"` // likewise
	adapter    *adapter      `sherd:"adapter"`    // of that, or nil
	norm       nn.Module     `sherd:"norm"`
	width      int
	// storedVocab is the rows that the files have of the table.
	storedVocab int
}

func (b *builder) layerInputs(vocab, width int) *layerInputs {
	c, base := b.config, b.config.family().files.base
	vectors := sherd.NewParam(b.session, sherd.Normal(c.InitDeviation), vocab, c.Layers*width)
	projectionName := base + "per_layer_model_projection.weight"
	l := &layerInputs{
		table:      &nn.Embedding{Weight: b.named(base+"embed_tokens_per_layer.weight", vectors)},
		projection: &nn.Linear{Weight: b.table(projectionName, c.Layers*width)},
		norm:       b.norm(base+"per_layer_projection_norm", width),
		width:      width,
	}
	b.names.tables = append(b.names.tables, table{name: projectionName, weight: l.projection.Weight, adapter: &l.adapter})
	return l
}

// forward returns [row, position, width] for each block. x is the start of the residual stream.
func (l *layerInputs) forward(m *Model, ids, x *sherd.Tensor, p *pass) []*sherd.Tensor {
	rows, length := x.Dim(0), x.Dim(1)
	projected := nn.Call(l.projection, x).Cast(sherd.Float32)
	if l.adapter != nil {
		projected = projected.Add(l.adapter.change(x, p))
	}
	projected = projected.DivScalar(math.Sqrt(float64(x.Dim(2))))
	projected = nn.Call(l.norm, projected.Reshape(rows, length, -1, l.width)).Reshape(rows, length, -1)
	all := projected.Add(m.lookUp(l.table, ids).MulScalar(math.Sqrt(float64(l.width)))).MulScalar(math.Sqrt(0.5))
	return all.Split(2, slices.Repeat([]int{l.width}, m.config.Layers)...)
}

// layerInput ends a block. It adds the block's own input, if the model has such, and then scales the stream.
type layerInput struct {
	gate  *projection  `sherd:"input_gate"` // these three may be nil
	out   *projection  `sherd:"input_out"`
	norm  nn.Module    `sherd:"input_norm"`
	scale *sherd.Param `sherd:"scale"`

	layer      int
	activation func(*sherd.Tensor) *sherd.Tensor
}

func (l layerInput) forward(x *sherd.Tensor, p *pass) *sherd.Tensor {
	if l.gate != nil {
		input := p.layerInputs[l.layer]
		if x.Rank() < input.Rank() {
			input = p.keepScored(input)
		}
		x = x.Add(nn.Call(l.norm, l.out.call(l.activation(l.gate.call(x, p)).Mul(input), p)))
	}
	return x.Mul(l.scale.Tensor())
}
