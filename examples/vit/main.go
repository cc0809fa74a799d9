// Command vit trains a vision transformer to classify images. With no arguments it trains a small one on images that it makes.
// It can also start from a published ViT, and a folder that has a folder of your images for each class:
//
//	go build ./examples/vit
//	sherd run --ranks 2 -- ./vit -model google/vit-base-patch16-224 -data photos -out tuned
//
// That folder then serves as a -model in turn, and transformers loads it as a ViTForImageClassification.
package main

import (
	"fmt"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/examples/internal/vision"
	"github.com/sherd-ml/sherd/nn"
)

func main() { vision.Main(build) }

type config struct {
	Type       string            `json:"model_type"`
	Activation string            `json:"hidden_act"`
	Side       int               `json:"image_size"`
	Patch      int               `json:"patch_size"`
	Width      int               `json:"hidden_size"`
	Inner      int               `json:"intermediate_size"`
	Layers     int               `json:"num_hidden_layers"`
	Heads      int               `json:"num_attention_heads"`
	Epsilon    float64           `json:"layer_norm_eps"`
	Labels     map[string]string `json:"id2label"`
}

func build(s *sherd.Session, folder string, classes int) (*vision.Network, error) {
	c := config{Side: 32, Patch: 8, Width: 48, Inner: 96, Layers: 2, Heads: 3, Epsilon: 1e-12}
	colours := struct {
		Mean [3]float32 `json:"image_mean"`
		Std  [3]float32 `json:"image_std"`
	}{[3]float32{0.5, 0.5, 0.5}, [3]float32{0.5, 0.5, 0.5}}
	if folder != "" {
		c = config{Activation: "gelu", Side: 224, Patch: 16, Width: 768, Inner: 3072, Layers: 12, Heads: 12, Epsilon: 1e-12} // transformers' defaults
		if err := vision.ReadJSON(folder, "config.json", &c); err != nil {
			return nil, err
		}
		if c.Type != "vit" || c.Activation != "gelu" || c.Patch < 1 {
			return nil, fmt.Errorf("the model must be a vit with gelu and patches, but is a %q with %q", c.Type, c.Activation)
		}
		if err := vision.ReadJSON(folder, "preprocessor_config.json", &colours); err != nil {
			return nil, err
		}
	}
	init, patches := sherd.TruncatedNormal(0.02, -2, 2), c.Side/c.Patch
	norm := func() *nn.LayerNorm {
		n := nn.NewLayerNorm(s, c.Width)
		n.Epsilon = c.Epsilon
		return n
	}
	linear := func(in, out int) *nn.Linear {
		return &nn.Linear{Weight: sherd.NewParam(s, init, out, in), Bias: sherd.NewParam(s, sherd.Init{}, out)}
	}
	m := &vit{
		Patches: nn.NewConv(s, 3, c.Width, []int{c.Patch, c.Patch}, sherd.ConvOptions{Stride: []int{c.Patch}}),
		Class:   sherd.NewParam(s, init, 1, 1, c.Width), Positions: sherd.NewParam(s, init, 1, 1+patches*patches, c.Width),
		Norm: norm(), Classifier: linear(c.Width, classes),
	}
	n := &vision.Network{Model: m, Side: c.Side, Mean: colours.Mean, Deviation: colours.Std, Head: "classifier", Known: len(c.Labels), Describe: describe}
	for range c.Layers {
		w := c.Width
		l := &layer{norm(), norm(), linear(w, w), linear(w, w), linear(w, w), linear(w, w), linear(w, c.Inner), linear(c.Inner, w), c.Heads}
		m.Layers, n.Blocks = append(m.Layers, l), append(n.Blocks, l)
	}
	return n, nil
}

func describe(config map[string]any, classes []string) {
	names, numbers := map[int]string{}, map[string]int{}
	for i, class := range classes {
		names[i], numbers[class] = class, i
	}
	config["id2label"], config["label2id"], config["dtype"] = names, numbers, "float32"
	delete(config, "num_labels")
}

type vit struct {
	Patches    *nn.Conv      `sherd:"vit.embeddings.patch_embeddings.projection"`
	Class      *sherd.Param  `sherd:"vit.embeddings.cls_token"`
	Positions  *sherd.Param  `sherd:"vit.embeddings.position_embeddings"`
	Layers     nn.Sequential `sherd:"vit.encoder.layer"`
	Norm       *nn.LayerNorm `sherd:"vit.layernorm"`
	Classifier *nn.Linear
}

func (m *vit) Forward(images *sherd.Tensor) *sherd.Tensor {
	x := m.Patches.Forward(images)
	batch, width := x.Dim(0), x.Dim(1)
	x = sherd.Concat(1, m.Class.Tensor().Broadcast(batch, 1, width), x.Reshape(batch, width, -1).Transpose(1, 2))
	return m.Classifier.Forward(m.Norm.Forward(m.Layers.Forward(x.Add(m.Positions.Tensor())).At(1, 0)))
}

type layer struct {
	Before *nn.LayerNorm `sherd:"layernorm_before"`
	After  *nn.LayerNorm `sherd:"layernorm_after"`
	Query  *nn.Linear    `sherd:"attention.attention.query"`
	Key    *nn.Linear    `sherd:"attention.attention.key"`
	Value  *nn.Linear    `sherd:"attention.attention.value"`
	Out    *nn.Linear    `sherd:"attention.output.dense"`
	Up     *nn.Linear    `sherd:"intermediate.dense"`
	Down   *nn.Linear    `sherd:"output.dense"`
	heads  int
}

func (l *layer) Forward(x *sherd.Tensor) *sherd.Tensor {
	normed := l.Before.Forward(x)
	heads := func(of *nn.Linear) *sherd.Tensor { return of.Forward(normed).Reshape(x.Dim(0), x.Dim(1), l.heads, -1) }
	x = x.Add(l.Out.Forward(nn.Attention(heads(l.Query), heads(l.Key), heads(l.Value), nn.AttentionOptions{}).Reshape(x.Shape()...)))
	return x.Add(l.Down.Forward(l.Up.Forward(l.After.Forward(x)).GELU()))
}
