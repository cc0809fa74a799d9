package main

import (
	"log"
	"math/rand/v2"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

const (
	window = 6 // the samples that one feature looks at
	width  = 32
	batch  = 64
)

// model finds features in each window of a signal, and classifies their means.
type model struct {
	Features nn.Sequential
	Norm     *nn.BatchNorm
	Head     *nn.Linear
}

func newModel(s *sherd.Session) *model {
	gelu := nn.Func((*sherd.Tensor).GELU)
	return &model{
		Features: nn.Sequential{nn.NewLinear(s, window, width), gelu, nn.NewLinear(s, width, width), gelu},
		Norm:     nn.NewBatchNorm(s, width),
		Head:     nn.NewLinear(s, width, len(shapes)),
	}
}

// Forward maps signals [batch, samples] to logits [batch, classes].
func (m *model) Forward(signals *sherd.Tensor) *sherd.Tensor {
	s := signals.Session()
	places := sherd.Arange(s, samples-window+1).Unsqueeze(1).Add(sherd.Arange(s, window))
	features := m.Features.Forward(signals.Take(1, places))
	return m.Head.Forward(m.Norm.Forward(features.Mean(1)))
}

// train compiles the whole step as one graph. Every batch is new, so its accuracy is that on unseen signals.
func train(s *sherd.Session, steps int) (*model, error) {
	m, step, random := newModel(s), s.Compile(sherd.FullGraph()), rand.New(rand.NewPCG(1, 1))
	opt, schedule := optim.NewAdamW(nn.Params(m)), optim.Cosine(0.02, 0, steps)
	for i := range steps {
		signals, classes := waves(random, batch)
		opt.LR = schedule(i)
		results, err := step.RunAll(func() []*sherd.Tensor {
			logits, targets := m.Forward(sherd.From(s, signals, batch, samples)), sherd.From(s, classes)
			loss := nn.CrossEntropy(logits, targets)
			loss.Backward()
			opt.Step()
			return []*sherd.Tensor{loss, logits.ArgMax(1).Equal(targets).Mean()}
		})
		if err != nil {
			return nil, err
		}
		if i%100 == 0 || i == steps-1 {
			log.Printf("step %4d  loss %.3f  accuracy %3.0f%%", i, results[0].Item(), 100*results[1].Item())
		}
	}
	return m, nil
}
