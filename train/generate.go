package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/tokenizer"
)

// GenerateOptions configure Generate.
type GenerateOptions struct {
	Setup
	ModelOptions
	Prompt string
	// Chat makes the prompt a user's turn in the model's chat template, after System if that is not empty.
	Chat   bool
	System string
	// MaxTokens is the most tokens to make. Zero is 200, or 1024 with Chat, and stays within the length that the model was
	// trained on.
	MaxTokens int
	// These are as in models.GenerateOptions. Seed also decides fresh weights.
	Temperature, TopP float64
	Seed              uint64
	Monitor           Monitor
}

// Validate checks the options for a number of ranks, without looking at the machine.
func (o GenerateOptions) Validate(ranks int) error {
	if o.System != "" && !o.Chat {
		return errors.New("--system needs --chat")
	}
	if o.isAuto() {
		return errors.New("--parallel auto chooses for a batch, so generate does not take it")
	}
	return cmp.Or(o.requireModel(), o.refuseFP8(), o.Setup.Validate(ranks), o.validateCluster(), within("max-tokens", o.MaxTokens, 0, maxCount),
		notNegative("temperature", o.Temperature), within("top-p", o.TopP, 0, 1))
}

// Generate writes the continuation of a prompt as it is made, on rank 0.
func Generate(ctx context.Context, opts GenerateOptions, out io.Writer) error {
	if err := opts.Validate(jobSize()); err != nil {
		return err
	}
	return withJob(ctx, "generate "+opts.Model, opts.Setup, opts.Seed, opts.Monitor.guarded(), func(j *job) error {
		if !j.leads() {
			out = io.Discard
		}
		return generate(ctx, j, opts, out)
	})
}

func generate(ctx context.Context, j *job, opts GenerateOptions, out io.Writer) error {
	m, err := j.openFinished(ctx, opts.ModelOptions)
	if err != nil {
		return err
	}
	if m.Tokenizer == nil {
		return fmt.Errorf("%w; --tokenizer names another", m.NoTokenizer)
	}
	prompt, err := m.encodePrompt(opts)
	if err != nil {
		return err
	}
	length, err := j.generatedLength(m, opts, len(prompt))
	if err != nil {
		return err
	}
	t, err := New(j.world, Recipe{Setup: j.Setup, Source: m.Source})
	if err != nil {
		return err
	}
	stop := m.endTokens()
	if opts.Chat {
		stop = m.stopTokens()
	}
	decoder, made := m.Tokenizer.NewDecoder(prompt), 0
	for id, err := range t.Model.Generate(ctx, prompt, models.GenerateOptions{
		MaxTokens: length, Temperature: opts.Temperature, TopP: opts.TopP, Seed: opts.Seed, Stop: stop,
		Vocab: m.Tokenizer.VocabSize(), Compiled: t.sampling, Group: j.world,
	}) {
		if err == nil {
			_, err = io.WriteString(out, decoder.Next(id))
		}
		if err != nil {
			return err
		}
		made++
	}
	_, err = io.WriteString(out, decoder.Flush())
	if opts.Chat && opts.MaxTokens == 0 && made == length {
		j.monitor.warnf("the answer has not ended after %d tokens; --max-tokens allows more", made)
	}
	return err
}

// generatedLength settles --max-tokens. Only a number that was given may lead past the trained length.
func (j *job) generatedLength(m *model, opts GenerateOptions, prompt int) (int, error) {
	const forText, forChat = 200, 1024
	length, room := opts.MaxTokens, m.usable()-prompt+1
	if length == 0 {
		length = forText
		if opts.Chat {
			length = forChat
		}
		if room < 1 {
			return 0, fmt.Errorf("the prompt has %d tokens, but the model was trained on at most %d; shorten it%s",
				prompt, m.usable(), m.ifItTakesMore(m.usable(), ", or go past that with --max-tokens"))
		}
		if room < forText {
			j.monitor.notef("the model was trained on %d tokens, which leaves room for %d after the prompt", m.usable(), room)
		}
		return min(length, room), nil
	}
	if most := m.Config.MaxLength(); most >= prompt && length > most-prompt+1 {
		length = most - prompt + 1
		j.monitor.warnf("the model takes %d tokens, which leaves room for %d after the prompt", most, length)
	}
	if m.Pretrained && length > room {
		j.monitor.warnf("--max-tokens %d leads past the %d tokens that the model was trained on", opts.MaxTokens, m.usable())
	}
	return length, nil
}

func (m *model) encodePrompt(opts GenerateOptions) ([]int32, error) {
	if opts.Chat {
		var messages []tokenizer.Message
		if opts.System != "" {
			messages = append(messages, tokenizer.Message{Role: "system", Content: opts.System})
		}
		return m.Tokenizer.EncodeChatPrompt(append(messages, tokenizer.Message{Role: "user", Content: opts.Prompt}))
	}
	if ids := m.Tokenizer.EncodePrompt(opts.Prompt); len(ids) > 0 {
		return ids, nil
	}
	return m.endTokens(), nil // which is what a document follows
}
