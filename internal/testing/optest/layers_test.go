package optest

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

type tensor = sherd.Tensor

// adopt gives a layer the parameters that have the names of its own, wherever it holds those in fields.
func adopt(layer any, names []string, params []*sherd.Param) {
	own, given := nn.NamedParams(layer), map[*sherd.Param]*sherd.Param{}
	for _, p := range own {
		i := slices.Index(names, p.Name)
		if i < 0 || len(own) != len(names) || !slices.Equal(p.Value.Shape(), params[i].Shape()) {
			panic(fmt.Sprintf("%s %v is not among PyTorch's %v", p.Name, p.Value.Shape(), names))
		}
		given[p.Value] = params[i]
	}
	for _, m := range nn.NamedModules(layer) {
		for _, field := range reflect.ValueOf(m.Value).Elem().Fields() {
			if field.Type() == reflect.TypeFor[*sherd.Param]() {
				field.Set(reflect.ValueOf(given[field.Interface().(*sherd.Param)]))
			}
		}
	}
}

type recurrentLayer interface {
	Run(x, lengths *tensor, first nn.RecurrentState) (*tensor, nn.RecurrentState)
}

func recurrentFixture(build func(*sherd.Session, nn.RecurrentOptions) (recurrentLayer, map[string]*sherd.Param)) any {
	return func(x, hidden, cell, lengths *tensor, opts nn.RecurrentOptions, names []string, params ...*sherd.Param) *tensor {
		layer, weights := build(x.Session(), opts)
		adopt(layer, names, params)
		for i, name := range names {
			weights[name] = params[i]
		}
		y, last := layer.Run(x, lengths, nn.RecurrentState{Hidden: hidden, Cell: cell})
		all := sherd.Concat(0, y.Reshape(-1), last.Hidden.Reshape(-1))
		if last.Cell == nil {
			return all
		}
		return sherd.Concat(0, all, last.Cell.Reshape(-1))
	}
}

// critics are differentiated twice.
var critics = map[string]func(x *tensor, w *sherd.Param) *tensor{
	"products": func(x *tensor, w *sherd.Param) *tensor {
		return nn.Project(x.MatMul(w.Tensor()).GELU(), w.Tensor()).SiLU().Tanh()
	},
	"softmax": func(x *tensor, w *sherd.Param) *tensor { return x.Mul(w.Tensor()).Softmax(1).Mul(x.LogSoftmax(1)) },
	"layer norm": func(x *tensor, w *sherd.Param) *tensor {
		return (&nn.LayerNorm{Weight: w, Bias: w, Epsilon: 1e-5}).Forward(x).Add((&nn.RMSNorm{Weight: w, Epsilon: 1e-5}).Forward(x))
	},
	"cross entropy": func(x *tensor, w *sherd.Param) *tensor {
		return nn.CrossEntropy(x.Mul(w.Tensor()), sherd.From(x.Session(), []int{1, nn.Ignore, 3}))
	},
	"attention": func(x *tensor, w *sherd.Param) *tensor {
		k := x.Mul(w.Tensor())
		return nn.Attention(x, k, k.Add(x), nn.AttentionOptions{Causal: true})
	},
	"conv": func(x *tensor, w *sherd.Param) *tensor {
		return x.Conv(w.Tensor(), nil, sherd.ConvOptions{Stride: []int{2}, Padding: []int{1}}).Sin().ConvTranspose(w.Tensor(), nil, sherd.ConvOptions{})
	},
	"pool": func(x *tensor, w *sherd.Param) *tensor {
		halves := sherd.PoolOptions{Size: []int{2}}
		return x.Mul(w.Tensor()).MaxPool(halves).Sin().AvgPool(halves).Interpolate(sherd.Linear, 3)
	},
	"image norms": func(x *tensor, w *sherd.Param) *tensor {
		n := nn.NewImageBatchNorm(x.Session(), 4)
		n.Weight, n.Bias = w, w
		return (&nn.GroupNorm{Weight: w, Groups: 2, Epsilon: 1e-5}).Forward(n.Forward(x).Sin())
	},
	"lookups": func(x *tensor, w *sherd.Param) *tensor {
		return x.Mul(w.Tensor()).Take(0, sherd.From(x.Session(), []int{0, 2, 0})).CumSum(1).Normalize(1).Max(0)
	},
	"recomputed": func(x *tensor, w *sherd.Param) *tensor {
		return nn.Recompute(x.Session(), func() *tensor { return x.MatMul(w.Tensor()).GELU().Exp() })
	},
}

func init() {
	maps.Copy(functions, map[string]any{
		"Einsum": sherd.Einsum,
		"CrossEntropyWith": func(logits, targets *tensor, smoothing float64, weights []float32) *tensor {
			opts := nn.CrossEntropyOptions{Smoothing: smoothing}
			if weights != nil {
				opts.Weights = sherd.From(logits.Session(), weights)
			}
			return nn.CrossEntropyWith(logits, targets, opts)
		},
		"LSTM": recurrentFixture(func(s *sherd.Session, opts nn.RecurrentOptions) (recurrentLayer, map[string]*sherd.Param) {
			l := nn.NewLSTM(s, 2, 3, opts)
			return l, l.Weights
		}),
		"RNN": recurrentFixture(func(s *sherd.Session, opts nn.RecurrentOptions) (recurrentLayer, map[string]*sherd.Param) {
			l := nn.NewRNN(s, 2, 3, opts)
			return l, l.Weights
		}),
		"GRU": recurrentFixture(func(s *sherd.Session, opts nn.RecurrentOptions) (recurrentLayer, map[string]*sherd.Param) {
			l := nn.NewGRU(s, 2, 3, opts)
			return l, l.Weights
		}),
		"MultiheadAttention": func(x, memory, seen *tensor, names []string, params ...*sherd.Param) *tensor {
			if memory == nil {
				memory = x
			}
			l := nn.NewCrossAttention(x.Session(), 4, 2, memory.Dim(2), memory.Dim(2))
			adopt(l, names, params)
			return l.Attend(x, memory, memory, nn.AttentionOptions{Mask: seen.Reshape(2, 1, 1, -1)})
		},
		"TransformerLayer": func(x, memory, seen *tensor, names []string, params ...*sherd.Param) *tensor {
			opts, padding := nn.TransformerOptions{Decoder: true}, nn.AttentionOptions{Mask: seen.Reshape(2, 1, 1, -1)}
			if memory == nil {
				opts = nn.TransformerOptions{NormFirst: true, Activation: (*tensor).GELU}
			}
			l := nn.NewTransformerLayer(x.Session(), 4, 2, 3, opts)
			adopt(l, names, params)
			if memory == nil {
				return l.Encode(x, padding)
			}
			return l.Decode(x, memory, nn.AttentionOptions{Causal: true}, padding)
		},
		"CTC":   nn.CTC,
		"PReLU": func(x *tensor, slopes *sherd.Param) *tensor { return (&nn.PReLU{Weight: slopes}).Forward(x) },
		"PaddedEmbedding": func(table *sherd.Param, ids *tensor) *tensor {
			e := nn.NewPaddedEmbedding(ids.Session(), 3, 2, 1)
			e.Weight = table
			return e.Forward(ids)
		},
		"BareNorms": func(x *tensor) *tensor {
			batch := nn.NewImageBatchNorm(x.Session(), 3)
			batch.Weight, batch.Bias = nil, nil
			y := (&nn.GroupNorm{Groups: 3, Epsilon: 1e-5}).Forward(x).Add(batch.Forward(x))
			return y.Add((&nn.LayerNorm{Epsilon: 1e-5}).Forward(x)).Add((&nn.RMSNorm{Epsilon: 1e-5}).Forward(x))
		},
		"GroupNorm": func(x *tensor, groups int, weight, bias *sherd.Param) *tensor {
			n := nn.NewGroupNorm(x.Session(), groups, x.Dim(1))
			n.Weight, n.Bias = weight, bias
			return n.Forward(x)
		},
		"ImageBatchNorm": func(x *tensor, weight, bias *sherd.Param) []*tensor {
			n := nn.NewImageBatchNorm(x.Session(), x.Dim(1))
			n.Weight, n.Bias = weight, bias
			trained := n.Forward(x)
			nn.SetTraining(n, false)
			return []*tensor{trained, n.Forward(x), n.RunningMean.Tensor(), n.RunningVar.Tensor(), n.NumBatchesTracked.Tensor()}
		},
		// The compiler runs these ops with the channels last.
		"ImageArithmetic": func(x, w *tensor) *tensor {
			y := x.Conv(w, nil, sherd.ConvOptions{Same: true})
			y = sherd.Concat(1, y.SiLU().Add(x), y.Flip(3)).Slice(1, 1, 4).Slice(2, 1, 4)
			y = y.Mul(y.Mean(2, 3).Sigmoid().Reshape(2, 3, 1, 1)).Sub(y.Max(1).Unsqueeze(1)).Add(y.Sum(0).Div(y.Square().Sum(0, 1, 2)))
			return y.Reshape(2, -1)
		},
		"Penalty": func(critic string, x *tensor, w *sherd.Param) *tensor {
			return critics[critic](x, w).Sin().Gradients(x)[0]
		},
	})
}

func TestLayersMatchPyTorch(t *testing.T) {
	matchPyTorch(t, readFixtures(t, "layers"), quickBackends()...)
}
