package main

import (
	"cmp"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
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
	pairs, unused := makePairs(3200), []string(nil)
	if set.data != "" {
		if pairs, unused, err = readPairs(set.data, set.columns); err != nil {
			return nil, fmt.Errorf("%s: %w", set.data, err)
		}
	}
	most := 0
	for _, p := range pairs {
		most = max(most, len(p.negatives))
	}
	if world.Rank() == 0 {
		log.Printf("%d pairs with up to %d hard negatives; the first is %.60q and %.60q", len(pairs), most, pairs[0].anchor, pairs[0].positives[0])
		if unused != nil {
			log.Printf("the columns %.40q are not read; -columns picks others", unused)
		}
	}
	t, err := newTrainer(world, set)
	if err == nil && set.out != "" { // better to fail now than after the training
		err = os.MkdirAll(set.out, 0o777)
	}
	if err != nil {
		return nil, err
	}
	loader, err := data.NewLoader(len(pairs), func(i int, random *rand.Rand) (item, error) {
		return t.encodePair(pairs[i], min(most, set.negatives), random)
	}, data.LoaderOptions{Batch: min(max(set.batch, world.Size()), len(pairs)), Rank: world.Rank(), Ranks: world.Size(), DropLast: true})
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

// item is an anchor and its candidates, of which the positive is first. All items have equally many, so that few shapes are compiled.
type item struct {
	texts []tokenizer.Encoding
	bias  []float32 // for the score of each candidate: -Inf if it only fills a place
}

// encodePair draws one of the positives, and a number of the negatives.
func (e *encoder) encodePair(p pair, negatives int, random *rand.Rand) (it item, err error) {
	texts := []string{p.anchor, p.positives[random.IntN(len(p.positives))]}
	for _, i := range random.Perm(len(p.negatives))[:min(negatives, len(p.negatives))] {
		texts = append(texts, p.negatives[i])
	}
	it = item{make([]tokenizer.Encoding, 2+negatives), make([]float32, 1+negatives)}
	for i := range it.texts {
		if i >= len(texts) {
			it.texts[i], it.bias[i-1] = it.texts[0], float32(math.Inf(-1))
		} else if it.texts[i], err = e.encode(texts[i]); err != nil {
			return it, err
		}
	}
	return it, nil
}

// step has each anchor pick its own positive among the positives and negatives of all ranks.
func (t *trainer) step(b *data.Loaded[item], lr float64) (float64, error) {
	const sharpness = 20
	s, each := t.world.Session(), len(b.Items[0].texts)
	var texts []tokenizer.Encoding
	var rowIDs, targets []int
	var bias []float32
	for i, it := range b.Items {
		row := int(b.RowIDs[i])
		texts, bias, targets = append(texts, it.texts...), append(bias, it.bias...), append(targets, row*(each-1))
		for j := range each {
			rowIDs = append(rowIDs, row*each+j)
		}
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
		candidates, _ := t.world.AllGatherRows(vectors.Slice(1, width, each*width).Reshape(-1, width))
		biases, _ := t.world.AllGatherRows(sherd.From(s, bias))
		scores := nn.Project(vectors.Slice(1, 0, width), candidates).MulScalar(sharpness).Add(biases)
		loss := nn.CrossEntropy(scores, sherd.From(s, targets))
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
