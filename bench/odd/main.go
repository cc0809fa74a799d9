// Command odd times a model as a user would write it, with odd sizes and an activation that sherd has no op for.
// bench/odd_step.py is the same model in PyTorch.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

const rows, width, hidden, classes, layers = 1021, 333, 1111, 77, 4

type block struct {
	Norm     *nn.LayerNorm
	Up, Down *nn.Linear
}

func (b *block) Forward(x *sherd.Tensor) *sherd.Tensor {
	h := b.Up.Forward(b.Norm.Forward(x))
	return x.Add(b.Down.Forward(h.Mul(h.Softplus().Tanh())))
}

func main() {
	device, dtype := flag.String("device", "cpu", "cpu or cuda"), flag.String("dtype", "float32", "float32 or bfloat16")
	steps := flag.Int("steps", 20, "timed steps, after three to warm up")
	flag.Parse()
	compute, known := map[string]sherd.DType{"float32": sherd.Float32, "bfloat16": sherd.BFloat16}[*dtype]
	if !known || *steps < 1 {
		log.Fatal("-dtype must be float32 or bfloat16, and -steps positive")
	}
	if err := run(*device, compute, *steps); err != nil {
		log.Fatal(err)
	}
}

func run(device string, compute sherd.DType, steps int) error {
	s, err := sherd.NewSession(sherd.Options{Device: device})
	if err != nil {
		return err
	}
	defer s.Close()
	var model nn.Sequential
	for range layers {
		model = append(model, &block{nn.NewLayerNorm(s, width), nn.NewLinear(s, width, hidden), nn.NewLinear(s, hidden, width)})
	}
	model = append(model, nn.NewLinear(s, width, classes))
	params := nn.Params(model)
	opt, step := optim.NewAdamW(params), s.Compile(sherd.FullGraph())
	opt.LR = 1e-4

	x, y := make([]float32, rows*width), make([]int, rows)
	var seconds []float64
	for range 3 + steps {
		for i := range x {
			x[i], y[i/width] = float32(rand.NormFloat64()), rand.IntN(classes)
		}
		start := time.Now()
		loss, err := step.Run(func() (loss *sherd.Tensor) {
			s.Autocast(compute, func() { loss = nn.CrossEntropy(model.Forward(sherd.From(s, x, rows, width)), sherd.From(s, y)) })
			loss.Backward()
			optim.ClipNorm(params, 1)
			opt.Step()
			return loss
		})
		if err != nil {
			return err
		}
		loss.Item()
		seconds = append(seconds, time.Since(start).Seconds())
	}
	timed := slices.Sorted(slices.Values(seconds[3:]))
	return json.NewEncoder(os.Stdout).Encode(map[string]float64{"first_step_s": seconds[0], "step_ms": 1e3 * timed[steps/2]})
}
