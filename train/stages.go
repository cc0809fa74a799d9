package train

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/nn"
)

// Under --pp, the ranks of a pipeline take the same micro-batches, several in each compiled call. The objective runs as it is,
// and what it does after the model's last block belongs to the last stage.

const (
	// With n micro-batches for each of its ranks, a pipeline is idle for about 1/n of a call. But a graph grows with n, and smaller
	// micro-batches are slower.
	usualBatchesPerRank, mostBatchesPerRank = 4, 8
	// sampleLength is that of the example by which stages are balanced, if the data's is not known.
	sampleLength = 1024
)

func (s Setup) validateStages() error {
	if s.Interleave > 1 && s.PipelineRanks <= 1 && (!s.isAuto() || s.PipelineRanks != 0) {
		return fmt.Errorf("--interleave %d needs --pp", s.Interleave)
	}
	return within("interleave", s.Interleave, 0, mostPlannedRanks)
}

// divide cuts the trainer's own model into stages, if there is a pipeline. Any other module runs in the stage that calls it.
func (t *Trainer) divide(module any) (err error) {
	r := t.recipe
	if r.PipelineRanks <= 1 || module != any(t.Model) {
		return nil
	}
	// The head may be a stage by itself.
	if stages, most := r.PipelineRanks*max(r.Interleave, 1), len(t.Model.Blocks)+1; stages > most {
		return fmt.Errorf("--pp %d with --interleave %d makes %d stages, but a model of %s and a head has at most %d",
			r.PipelineRanks, max(r.Interleave, 1), stages, count(int64(most-1), "layer"), most)
	}
	length := cmp.Or(r.seq, sampleLength)
	if most := r.Source.Config.MaxLength(); most > 0 {
		length = min(length, most)
	}
	opts := dist.PipelineOptions{Interleave: r.Interleave, Sample: func() *sherd.Tensor {
		b := t.microBatch(blank(data.Shape{Rows: 1, Length: length}, 0))
		loss := nn.CrossEntropies(b.logits(t.Model), b.targets()).Sum()
		if second := t.objective.beside; second != nil {
			t.session.NoGrad(func() { b.logits(second) })
		}
		return loss
	}}
	if mesh := t.ranks.together(); mesh != nil {
		opts.Lay = func(x *sherd.Tensor) *sherd.Tensor { // by position, as the residual stream lies
			if x.Rank() < 3 {
				return x
			}
			return mesh.Lay(x, slices.Repeat([]dist.Placement{dist.Sharded(1)}, len(mesh.Dims()))...)
		}
	}
	t.pipeline, err = dist.NewPipeline(t.Model, t.Model.Blocks, t.ranks.stages, opts)
	return err
}

// calls divides micro-batches among compiled calls.
func (t *Trainer) calls(batches []data.MicroBatch) [][]data.MicroBatch {
	return slices.Collect(slices.Chunk(batches, t.recipe.batchesInCall(len(batches))))
}

// batchesInCall is how many of an update's micro-batches a compiled call takes.
func (s Setup) batchesInCall(batches int) int {
	if s.PipelineRanks <= 1 {
		return 1
	}
	return ceilDiv(batches, ceilDiv(batches, mostBatchesPerRank*s.PipelineRanks))
}

// throughStages is forward and the backward pass for several micro-batches. It returns their sums, on every stage.
func (t *Trainer) throughStages(batches []data.MicroBatch, divisor float64, at place) (means, load *sherd.Tensor) {
	var shape []int
	all := t.pipeline.Backward(len(batches), func(i int) *sherd.Tensor {
		var parts []*sherd.Tensor
		means, load := t.forward(batches[i], divisor, at.first && at.last && len(batches) == 1, func(total *sherd.Tensor) {
			parts = append(parts, total.Reshape(1))
		})
		shape, parts = means.Shape(), append(parts, means.Reshape(-1))
		if load != nil {
			parts = append(parts, load)
		}
		return sherd.Concat(0, parts...)
	})
	end := 2 + len(t.objective.metrics)
	if end < all.Len() {
		load = all.Slice(0, end, all.Len())
	}
	return all.Slice(0, 1, end).Reshape(shape...), load
}

// sumWithoutGrad adds up the results of a forward pass on the micro-batches of a call, under NoGrad.
func (t *Trainer) sumWithoutGrad(batches []data.MicroBatch, f func(data.MicroBatch) *sherd.Tensor) (sum *sherd.Tensor) {
	if t.pipeline == nil {
		t.session.NoGrad(func() { sum = f(batches[0]) })
		return sum
	}
	return sherd.Stack(0, t.pipeline.Forward(len(batches), func(i int) *sherd.Tensor { return f(batches[i]) })...).Sum(0)
}

// inStages has a load whose micro-batch is open take one that keeps a pipeline busy. It returns that, or else zero.
func (l load) inStages(s Setup) (_ load, microBatch int) {
	if s.PipelineRanks <= 1 || l.microBatch > 0 {
		return l, 0
	}
	largest, usual := l.largest, ceilDiv(l.rows, usualBatchesPerRank*s.PipelineRanks)
	l.rows, l.largest = usual, func(ranks, microBatch int) (calls, error) { return largest(ranks, cmp.Or(microBatch, usual)) }
	return l, usual
}
