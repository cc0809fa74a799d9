// Command curve is sherd's half of bench/loss_curve.py. It trains a model on the batches that standard input gives,
// one JSON object on each line, and prints each loss.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

type batch struct {
	LR   float64
	Rows [][]int32
}

func main() {
	device, model := flag.String("device", "cuda", "cpu or cuda"), flag.String("model", "", "a Hugging Face folder")
	flag.Parse()
	if err := run(*device, *model); err != nil {
		log.Fatal(err)
	}
}

func run(device, dir string) error {
	s, err := sherd.NewSession(sherd.Options{Device: device})
	if err != nil {
		return err
	}
	defer s.Close()
	world, err := dist.Join(s, dist.Options{})
	if err != nil {
		return err
	}
	defer world.Close()
	source, err := models.Open(context.Background(), dir, models.OpenOptions{})
	if err != nil {
		return err
	}
	m, err := source.Load(s)
	if err != nil {
		return err
	}
	if err := dist.Shard(m, world, dist.Policy{Compute: sherd.BFloat16}); err != nil {
		return err
	}
	params := nn.Params(m)
	opt, step := optim.NewAdamW(params), s.Compile(sherd.FullGraph())
	opt.Beta2 = 0.95
	for input := json.NewDecoder(os.Stdin); ; {
		var b batch
		if err := input.Decode(&b); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil || len(b.Rows) == 0 {
			return errors.Join(errors.New("a batch needs rows of tokens"), err)
		}
		opt.LR = b.LR
		loss, err := step.Run(func() *sherd.Tensor {
			length := len(b.Rows[0])
			tokens := sherd.From(s, slices.Concat(b.Rows...), len(b.Rows), length)
			loss := nn.CrossEntropy(m.Forward(models.Input{IDs: tokens.Slice(1, 0, length-1)}), tokens.Slice(1, 1, length))
			loss.Backward()
			optim.ClipNorm(params, 1)
			opt.Step()
			return loss
		})
		if err != nil {
			return err
		}
		fmt.Println(loss.Item())
	}
}
