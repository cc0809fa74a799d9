package models

import (
	"context"
	"errors"
	"iter"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/dist"
)

var errPending = errors.New("models: not written yet")

// Source is a model that has been found, but not built.
type Source struct {
	// Config may be changed before Load: its dropout, say, or the Vocab of a model without weights.
	Config Config
	// Dir is the folder that may hold the model's tokenizer. It is empty for a preset.
	Dir string
	// Pretrained is false for a preset or a bare config.json, whose weights are fresh.
	Pretrained bool
}

// OpenOptions configure Open. The callbacks run on the caller's goroutine, and may be nil.
type OpenOptions struct {
	// NoWeights downloads no weights, and makes Load give fresh ones. It suits planning and tokenizing.
	NoWeights bool
	// Revision is the branch, tag or commit of a hub id. The default is main.
	Revision string
	// Progress hears how many bytes of a file have been downloaded.
	Progress func(file string, done, total int64)
	// Warn hears of retries and waits.
	Warn func(message string)
}

// Open finds a model by a preset's name, the path of a config.json or of a Hugging Face folder, or a hub id.
func Open(ctx context.Context, name string, opts OpenOptions) (*Source, error) {
	c, err := Preset(name)
	return &Source{Config: c}, err
}

// Load builds the model. Its weights are read when first used, so a rank that shards it reads only its own part.
func (src *Source) Load(s *sherd.Session) (*Model, error) { return New(s, src.Config) }

// ReadConfig reads a config.json.
func ReadConfig(path string) (Config, error) { return Config{}, errPending }

// ExportOptions configure Export and ExportAdapter.
type ExportOptions struct {
	// Group is all ranks of a distributed model. Each of them makes the call, and the first writes the files.
	Group *dist.Group
	// DType is "float32", the default, "bfloat16" or "float16".
	DType string
}

// Export writes a folder that transformers loads, with any adapters merged. Add the tokenizer with its own Save.
func (m *Model) Export(dir string, opts ExportOptions) error { return errPending }

// ExportAdapter writes the adapters as a folder that peft loads.
func (m *Model) ExportAdapter(dir string, opts ExportOptions) error { return errPending }

// LoRA configures low-rank adapters.
type LoRA struct {
	Rank int
	// Alpha over Rank multiplies an adapter's output. The default is twice Rank.
	Alpha   float64
	Dropout float64 // on an adapter's input
	// Targets names layers as peft does, such as "q_proj" or "mlp.c_proj". The default is every linear layer of the blocks.
	Targets []string
	// BaseDType, if BFloat16, stores the frozen weights in half the memory. Their products then run in bfloat16.
	BaseDType sherd.DType
}

// AddLoRA freezes the model and adds adapters. Call it before the model is distributed.
func (m *Model) AddLoRA(lora LoRA) error { return errPending }

// GenerateOptions configure Generate.
type GenerateOptions struct {
	MaxTokens int
	// Temperature divides the logits. Zero always picks the likeliest token.
	Temperature float64
	// TopP draws only among the fewest likeliest tokens whose probabilities add up to it. Zero means 1.
	TopP float64
	Seed uint64
	// Stop lists tokens that end the text, beside the config's EndTokens.
	Stop []int32
	// Vocab, if not zero, keeps out the ids from there on, which a padded embedding has but its tokenizer lacks.
	Vocab int
	// DType, if BFloat16, runs the products in it.
	DType sherd.DType
	// Group is all ranks of a sharded model. Each of them makes the call and gets the same tokens; if one stops, all do.
	Group *dist.Group
}

// Generate yields the tokens that follow a prompt, without the one that ends the text. An error is the last item.
func (m *Model) Generate(ctx context.Context, prompt []int32, opts GenerateOptions) iter.Seq2[int32, error] {
	return func(yield func(int32, error) bool) { yield(0, errPending) }
}

type cache struct{}

func (c *cache) extend(layer int, k, v *sherd.Tensor) (keys, values *sherd.Tensor) { return k, v }
