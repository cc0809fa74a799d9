package main

import (
	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

// config is what this model reads of a config.json.
type config struct {
	Type             string  `json:"model_type"`
	Vocab            int     `json:"vocab_size"`
	Width            int     `json:"hidden_size"`
	Hidden           int     `json:"intermediate_size"`
	Layers           int     `json:"num_hidden_layers"`
	Heads            int     `json:"num_attention_heads"`
	Positions        int     `json:"max_position_embeddings"`
	Segments         int     `json:"type_vocab_size"`
	Activation       string  `json:"hidden_act"`
	PositionKind     string  `json:"position_embedding_type"`
	IsDecoder        bool    `json:"is_decoder"`
	Epsilon          float64 `json:"layer_norm_eps"`
	Dropout          float64 `json:"hidden_dropout_prob"`
	AttentionDropout float64 `json:"attention_probs_dropout_prob"`
}

// bert is transformers' BertModel without its pooler. The tags give its tensors the names that they have in its files.
type bert struct {
	Words     *nn.Embedding `sherd:"embeddings.word_embeddings"`
	Positions *nn.Embedding `sherd:"embeddings.position_embeddings"`
	Segments  *nn.Embedding `sherd:"embeddings.token_type_embeddings"`
	Norm      *nn.LayerNorm `sherd:"embeddings.LayerNorm"`
	Layers    []*layer      `sherd:"encoder.layer"`
	dropout   nn.Dropout

	takesFirst bool // a text's embedding is that of its first token
}

type layer struct {
	Query     *nn.Linear `sherd:"attention.self.query"`
	Key       *nn.Linear `sherd:"attention.self.key"`
	Value     *nn.Linear `sherd:"attention.self.value"`
	Attended  *residual  `sherd:"attention.output"`
	Up        *nn.Linear `sherd:"intermediate.dense"`
	Down      *residual  `sherd:"output"`
	heads     int
	ofWeights nn.Dropout // of attention's weights
}

// residual projects a branch, adds it to the stream, and normalises the sum.
type residual struct {
	Dense   *nn.Linear
	Norm    *nn.LayerNorm `sherd:"LayerNorm"`
	dropout nn.Dropout
}

func newBERT(s *sherd.Session, c config) *bert {
	table := func(rows int) *nn.Embedding {
		return &nn.Embedding{Weight: sherd.NewParam(s, sherd.Normal(0.02), rows, c.Width)}
	}
	norm := func() *nn.LayerNorm {
		n := nn.NewLayerNorm(s, c.Width)
		n.Epsilon = c.Epsilon
		return n
	}
	from := func(width int) *nn.Linear { return nn.NewLinear(s, width, c.Width) }
	dropout := nn.Dropout{Rate: c.Dropout}
	m := &bert{Words: table(c.Vocab), Positions: table(c.Positions), Segments: table(c.Segments), Norm: norm(), dropout: dropout}
	for range c.Layers {
		m.Layers = append(m.Layers, &layer{
			Query: from(c.Width), Key: from(c.Width), Value: from(c.Width), Attended: &residual{from(c.Width), norm(), dropout},
			Up: nn.NewLinear(s, c.Width, c.Hidden), Down: &residual{from(c.Hidden), norm(), dropout},
			heads: c.Heads, ofWeights: nn.Dropout{Rate: c.AttentionDropout},
		})
	}
	return m
}

// tokens is a batch of texts, each tensor [text, position]. The mask is true at real tokens.
type tokens struct{ ids, segments, mask *sherd.Tensor }

// Forward returns the last hidden states [text, position, width].
func (m *bert) Forward(in tokens) *sherd.Tensor {
	return nn.CallFunc(m, in.ids, func(ids *sherd.Tensor) *sherd.Tensor {
		x := m.Words.Forward(ids).Add(m.Segments.Forward(in.segments)).Add(m.Positions.Weight.Tensor().Slice(0, 0, ids.Dim(1)))
		x = m.dropout.Forward(m.Norm.Forward(x))
		keys := in.mask.Reshape(ids.Dim(0), 1, 1, -1)
		for _, l := range m.Layers {
			x = nn.CallFunc(l, x, func(x *sherd.Tensor) *sherd.Tensor { return l.forward(x, keys) })
		}
		return x
	})
}

func (l *layer) forward(x, keys *sherd.Tensor) *sherd.Tensor {
	heads := func(p *nn.Linear) *sherd.Tensor { return p.Forward(x).Reshape(x.Dim(0), x.Dim(1), l.heads, -1) }
	mixed := nn.Attention(heads(l.Query), heads(l.Key), heads(l.Value), nn.AttentionOptions{Mask: keys, Dropout: l.ofWeights.ActiveRate()})
	x = l.Attended.add(mixed.Reshape(x.Shape()...), x)
	return l.Down.add(l.Up.Forward(x).GELU(), x)
}

func (r *residual) add(branch, x *sherd.Tensor) *sherd.Tensor {
	return r.Norm.Forward(r.dropout.Forward(r.Dense.Forward(branch)).Add(x))
}

// embed averages each text's hidden states or takes the first, and scales the result to a length of 1, as sentence-transformers does.
func (m *bert) embed(in tokens) *sherd.Tensor {
	if m.takesFirst {
		return m.Forward(in).At(1, 0).Normalize(1)
	}
	return m.Forward(in).Mul(in.mask.Cast(sherd.Float32).Unsqueeze(-1)).Sum(1).Normalize(1)
}
