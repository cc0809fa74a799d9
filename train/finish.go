package train

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/models"
)

// finish exports the model, and has it write a sample.
func (r *run) finish(ctx context.Context) (Result, error) {
	result := Result{Steps: r.state.Step, Model: filepath.Join(r.opts.Out, modelFolder)}
	export := models.ExportOptions{Group: r.world, DType: r.opts.ExportDType}
	if err := r.export(result.Model, func(dir string) error { return r.trainer.Model.Export(dir, export) }); err != nil {
		return result, err
	}
	if r.opts.LoRA.Rank > 0 {
		result.Adapter = filepath.Join(r.opts.Out, adapterFolder)
		if err := r.export(result.Adapter, func(dir string) error { return r.trainer.Model.ExportAdapter(dir, export) }); err != nil {
			return result, err
		}
	}
	if r.history != nil {
		result.Loss, result.ValLoss = r.history.curve.latest(), r.valLoss
		if result.Loss != nil {
			result.Curve = filepath.Join(r.opts.Out, curveFile)
		}
	}
	if r.model.Tokenizer == nil {
		r.monitor.warnf("%s is without a tokenizer: %v", result.Model, r.model.NoTokenizer)
		return result, nil
	}
	var err error
	if result.Prompt, result.Sample, err = r.sample(ctx); err != nil && ctx.Err() == nil {
		r.monitor.warnf("the sample ended early: %v", err)
	}
	return result, nil
}

// export has the first rank replace a folder, while the others only send their parts.
func (r *run) export(dir string, write func(dir string) error) error {
	if !r.leads() {
		return write(dir)
	}
	return replaceFolder(dir, func(partial string) error {
		if err := write(partial); err != nil || r.model.Tokenizer == nil {
			return err
		}
		return r.model.Tokenizer.Save(partial)
	})
}

func (r *run) drawCurve() error {
	if len(r.history.curve.training) == 0 {
		return nil
	}
	title := fmt.Sprintf("Loss of %s", filepath.Base(r.opts.Model))
	return os.WriteFile(filepath.Join(r.opts.Out, curveFile), r.history.curve.svg(title), 0o666)
}

// sample continues the first item of the validation data, or else of the training data.
func (r *run) sample(ctx context.Context) (prompt, text string, err error) {
	ids, err := openingOf(cmp.Or(r.validation, r.set))
	tok, length := r.model.Tokenizer, r.sampleLength(len(ids))
	if err != nil || length == 0 {
		return "", "", err
	}
	var out strings.Builder
	decoder := tok.NewDecoder(ids)
	for id, failure := range r.trainer.Model.Generate(ctx, ids, models.GenerateOptions{
		MaxTokens: length, Temperature: 0.7, TopP: 0.95, Seed: r.opts.Seed, Stop: r.model.stopTokens(), Vocab: tok.VocabSize(),
		Compiled: r.trainer.sampling, Group: r.world,
	}) {
		if err = failure; err == nil {
			out.WriteString(decoder.Next(id))
		}
	}
	return tok.Decode(ids), out.String() + decoder.Flush(), err
}

func (r *run) sampleLength(prompt int) int {
	length := 48
	if r.model.Tokenizer.VocabSize() < 1000 { // a token is about a byte
		length = 200
	}
	if !r.model.Pretrained { // it has never seen a later position
		length = min(length, r.opts.Data.Seq-prompt+1)
	}
	length = *cmp.Or(r.opts.SampleTokens, &length)
	if most := r.model.Config.MaxLength(); most > 0 {
		return min(length, most-prompt+1)
	}
	return length
}

// openingOf returns the first item up to its first target, or its first few tokens if those are all targets.
func openingOf(set *data.Dataset) ([]int32, error) {
	const few = 12
	for update, err := range set.InOrder(data.Batching{Batch: 1}) {
		if err != nil {
			return nil, err
		}
		item := update.MicroBatches[0]
		first := slices.IndexFunc(item.Targets, func(target int32) bool { return target != data.NoTarget })
		if first == 0 {
			return item.Inputs[:min(few, (update.Targets+1)/2)], nil
		}
		return item.Inputs[:first+1], nil
	}
	return nil, nil
}
