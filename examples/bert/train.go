package main

import (
	"cmp"
	"errors"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
	"github.com/sherd-ml/sherd/tokenizer"
)

// train returns the loss of each step, over all ranks.
func train(world *dist.Group, set settings) (losses []float64, err error) {
	pairs := makePairs(3200)
	if set.data != "" {
		if pairs, err = readPairs(set.data); err != nil {
			return nil, err
		}
	}
	t, err := newTrainer(world, set)
	if err == nil && set.out != "" { // better to fail now than after the training
		err = os.MkdirAll(set.out, 0o777)
	}
	if err != nil {
		return nil, err
	}
	loader, err := data.NewLoader(len(pairs), func(i int, _ *rand.Rand) ([]tokenizer.Encoding, error) { return t.encodePair(pairs[i]) },
		data.LoaderOptions{Batch: min(max(set.batch, world.Size()), len(pairs)), Rank: world.Rank(), Ranks: world.Size(), DropLast: true})
	if err != nil {
		return nil, err
	}
	steps, lr := cmp.Or(set.steps, loader.StepsPerEpoch()), cmp.Or(set.lr, 2e-5)
	if set.model == "" {
		lr = cmp.Or(set.lr, 2e-3)
	}
	schedule := optim.Warmup(steps/10, optim.Linear(lr, 0, steps-steps/10))
	for b, err := range loader.Batches(0, steps) {
		if err != nil {
			return nil, err
		}
		loss, err := t.step(b, schedule(b.Step))
		if err != nil {
			return nil, err
		}
		losses = append(losses, loss)
		if world.Rank() == 0 && b.Step%10 == 0 {
			log.Printf("step %d of %d: loss %.4f", b.Step, steps, loss)
		}
	}
	if set.out != "" {
		return losses, t.save(set.out, world)
	}
	return losses, nil
}

type trainer struct {
	*encoder
	world    *dist.Group
	opt      *optim.AdamW
	compiled *sherd.Compiled
}

func newTrainer(world *dist.Group, set settings) (*trainer, error) {
	e, err := open(world.Session(), set)
	if err != nil {
		return nil, err
	}
	for _, l := range e.Layers {
		if err := dist.Shard(l, world, dist.Policy{}); err != nil {
			return nil, err
		}
	}
	if err := dist.Shard(e.bert, world, dist.Policy{}); err != nil {
		return nil, err
	}
	t := &trainer{e, world, optim.NewAdamW(nn.Params(e.bert)), world.Session().Compile(sherd.FullGraph())}
	t.opt.Epsilon = 1e-6 // as BERT was trained
	return t, e.loadWeights()
}

func (e *encoder) encodePair(p pair) ([]tokenizer.Encoding, error) {
	anchor, first := e.encode(p.Anchor)
	positive, second := e.encode(p.Positive)
	return []tokenizer.Encoding{anchor, positive}, errors.Join(first, second)
}

// step has each anchor pick its own positive among those of all ranks.
func (t *trainer) step(b *data.Loaded[[]tokenizer.Encoding], lr float64) (float64, error) {
	const sharpness = 20
	s, texts, rowIDs := t.world.Session(), slices.Concat(b.Items...), []int32{}
	for _, row := range b.RowIDs {
		rowIDs = append(rowIDs, 2*row, 2*row+1)
	}
	// With the same ids and length, a text gets the same dropout on any number of ranks.
	lengths, err := t.world.Exchange("the length of rows", []byte(strconv.Itoa(t.rowLength(texts))))
	if err != nil {
		return 0, err
	}
	length := 0
	for _, each := range lengths {
		n, _ := strconv.Atoi(string(each))
		length = max(length, n)
	}
	t.opt.LR = lr
	loss, err := t.compiled.Run(func() *sherd.Tensor {
		var vectors *sherd.Tensor
		s.WithRowIDs(sherd.From(s, rowIDs), func() { vectors = t.embed(batch(s, texts, length)).Reshape(len(b.Items), -1) })
		width := t.config.Width
		positives, _ := t.world.AllGatherRows(vectors.Slice(1, width, 2*width))
		loss := nn.CrossEntropy(nn.Project(vectors.Slice(1, 0, width), positives).MulScalar(sharpness), sherd.From(s, b.RowIDs))
		loss.Backward()
		optim.ClipNorm(nn.Params(t.bert), 1)
		t.opt.Step()
		return t.world.AllReduce(loss.Detach().MulScalar(b.Weight), dist.Mean)
	})
	if err != nil {
		return 0, err
	}
	return loss.Item(), nil
}
