// Command resnet trains a residual network to classify images. With no arguments it trains a small one on images that it makes.
// It can also start from one of timm's ResNets, and a folder that has a folder of your images for each class:
//
//	go build ./examples/resnet
//	sherd run --ranks 2 -- ./resnet -model timm/resnet18.a1_in1k -data photos -out tuned
//
// That folder then serves as a -model in turn. Its config.json names the classes, and timm's load_state_dict takes its weights.
package main

import (
	"fmt"
	"math"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/examples/internal/vision"
	"github.com/sherd-ml/sherd/nn"
)

func main() { vision.Main(build) }

// design is the blocks in each stage, and whether they are bottlenecks.
type design struct {
	blocks     []int
	bottleneck bool
}

var designs = map[string]design{
	"resnet18": {[]int{2, 2, 2, 2}, false}, "resnet34": {[]int{3, 4, 6, 3}, false},
	"resnet50": {[]int{3, 4, 6, 3}, true}, "resnet101": {[]int{3, 4, 23, 3}, true}, "resnet152": {[]int{3, 8, 36, 3}, true},
}

func build(s *sherd.Session, folder string, classes int) (*vision.Network, error) {
	n := &vision.Network{Side: 32, Mean: [3]float32{0.5, 0.5, 0.5}, Deviation: [3]float32{0.25, 0.25, 0.25}, Head: "fc"}
	n.Describe = func(config map[string]any, classes []string) {
		config["num_classes"], config["label_names"] = len(classes), classes
	}
	plan, width := design{blocks: []int{1, 1}}, 16
	if folder != "" {
		var config struct {
			Architecture string
			Classes      int `json:"num_classes"`
			Images       struct {
				Size      [3]int `json:"input_size"`
				Mean, Std [3]float32
			} `json:"pretrained_cfg"`
		}
		if err := vision.ReadJSON(folder, "config.json", &config); err != nil {
			return nil, err
		}
		plan, width = designs[config.Architecture], 64
		n.Side, n.Mean, n.Deviation, n.Known = config.Images.Size[1], config.Images.Mean, config.Images.Std, config.Classes
		if plan.blocks == nil || n.Side < 1 || min(n.Deviation[0], n.Deviation[1], n.Deviation[2]) <= 0 {
			return nil, fmt.Errorf("the model must be timm's resnet18, 34, 50, 101 or 152 with its pretrained_cfg, but its architecture is %q", config.Architecture)
		}
	}
	m := &resnet{Conv1: newConv(s, 3, width, 7, 2), BN1: nn.NewImageBatchNorm(s, width), Stages: map[string]nn.Sequential{}}
	channels := width
	for stage, count := range plan.blocks {
		for i := range count {
			stride := 1
			if stage > 0 && i == 0 {
				stride = 2
			}
			var b *block
			b, channels = newBlock(s, channels, width<<stage, stride, plan.bottleneck)
			m.Stages[stageName(stage)], n.Blocks = append(m.Stages[stageName(stage)], b), append(n.Blocks, b)
		}
	}
	m.FC, n.Model = nn.NewLinear(s, channels, classes), m
	return n, nil
}

// A test puts smooth functions in the place of these.
var activate, pool = (*sherd.Tensor).ReLU, (*sherd.Tensor).MaxPool

type resnet struct {
	Conv1  *nn.Conv
	BN1    *nn.ImageBatchNorm
	Stages map[string]nn.Sequential `sherd:""`
	FC     *nn.Linear
}

func stageName(stage int) string { return fmt.Sprint("layer", stage+1) }

func (m *resnet) Forward(x *sherd.Tensor) *sherd.Tensor {
	x = pool(activate(m.BN1.Forward(m.Conv1.Forward(x))), sherd.PoolOptions{Size: []int{3}, Stride: []int{2}, Padding: []int{1}})
	for stage := range len(m.Stages) {
		x = m.Stages[stageName(stage)].Forward(x)
	}
	return m.FC.Forward(x.Mean(2, 3))
}

type block struct {
	Conv1, Conv2, Conv3 *nn.Conv // only a bottleneck has the third
	BN1, BN2, BN3       *nn.ImageBatchNorm
	Downsample          nn.Sequential // empty if the input has the result's shape
}

func newConv(s *sherd.Session, in, out, size, stride int) *nn.Conv {
	return &nn.Conv{
		Weight:  sherd.NewParam(s, sherd.ScaledNormal(math.Sqrt2, sherd.FanOut), out, in, size, size),
		Options: sherd.ConvOptions{Stride: []int{stride}, Padding: []int{size / 2}},
	}
}

func newBlock(s *sherd.Session, in, width, stride int, bottleneck bool) (b *block, out int) {
	b, out = &block{BN1: nn.NewImageBatchNorm(s, width), BN2: nn.NewImageBatchNorm(s, width)}, width
	if bottleneck {
		out = 4 * width
		b.Conv1, b.Conv2 = newConv(s, in, width, 1, 1), newConv(s, width, width, 3, stride)
		b.Conv3, b.BN3 = newConv(s, width, out, 1, 1), nn.NewImageBatchNorm(s, out)
	} else {
		b.Conv1, b.Conv2 = newConv(s, in, width, 3, stride), newConv(s, width, width, 3, 1)
	}
	if stride > 1 || in != out {
		b.Downsample = nn.Sequential{newConv(s, in, out, 1, stride), nn.NewImageBatchNorm(s, out)}
	}
	return b, out
}

func (b *block) Forward(x *sherd.Tensor) *sherd.Tensor {
	y := b.BN2.Forward(b.Conv2.Forward(activate(b.BN1.Forward(b.Conv1.Forward(x)))))
	if b.Conv3 != nil {
		y = b.BN3.Forward(b.Conv3.Forward(activate(y)))
	}
	return activate(y.Add(b.Downsample.Forward(x)))
}
