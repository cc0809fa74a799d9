// Package hub downloads published models from the Hugging Face hub, into the cache that Python's huggingface_hub also
// uses. The HF_* environment variables choose the cache, a mirror, a token and offline use; docs/hub.md lists them.
package hub

import (
	"context"
	"log/slog"

	client "github.com/sherd-ml/sherd/internal/hub"
)

// Options adjusts Download. The zero value fetches all that a model needs, from its main branch.
type Options struct {
	// Revision is a branch, tag or commit.
	Revision string
	// NoWeights leaves out the weights, for a program that wants only the tokenizer or the config.
	NoWeights bool
	// Also names further files, such as "1_Pooling/config.json". One that the model lacks is passed over.
	Also []string
	// Progress, if not nil, is called several times a second while a file downloads, with bytes.
	Progress func(file string, done, total int64)
}

// Download returns a folder with a model's config.json, its tokenizer's files and its weights, all from one
// commit. The name is an id such as "timm/resnet18.a1_in1k", or a folder, which is returned as it is.
//
// Every rank may call it: one downloads each file while the others on its cache wait. If the hub fails, a cached copy
// serves. That and retries are logged with log/slog.
func Download(ctx context.Context, name string, opts Options) (dir string, err error) {
	wanted := client.Options{
		Weights: !opts.NoWeights, Also: opts.Also, Revision: opts.Revision,
		Warn: func(message string) { slog.WarnContext(ctx, message) },
	}
	if opts.Progress != nil {
		wanted.Progress = func(p client.Progress) { opts.Progress(p.File, p.Done, p.Total) }
	}
	return client.Resolve(ctx, name, wanted)
}
