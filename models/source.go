package models

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/hub"
)

// Source is a model that has been found, but not built.
type Source struct {
	// Config may be changed before Load: its dropout, say, or its Vocab. That of pretrained weights can only grow, by rows
	// that start as the mean of the others.
	Config Config
	// Dir is the folder that may hold the model's tokenizer. It is empty for a preset.
	Dir string
	// Pretrained is false for a preset or a bare config.json, whose weights are fresh.
	Pretrained bool
	// DType is what a pretrained model's config.json says its weights are stored as, such as "bfloat16", or empty.
	// For quantised weights it is a type that holds them exactly.
	DType string
	// Adapter is nil unless OpenOptions named one. Config then has the vocabulary and the tying that it needs.
	Adapter *Adapter

	revision  string
	origin    string // the hub id, or the folder's absolute path
	noWeights bool
	vocab     int      // of the stored weights
	classes   []string // likewise
}

// OpenOptions configure Open. The callbacks run on the caller's goroutine, and may be nil.
type OpenOptions struct {
	// NoWeights downloads no weights, and makes Load give fresh ones. It suits planning and tokenizing.
	NoWeights bool
	// Revision is the branch, tag or commit of a hub id. The default is main.
	Revision string
	// Adapter is the folder or hub id of a peft adapter, which Load adds to the model. The model's name may then be empty,
	// for the one that the adapter's config names.
	Adapter string
	// Progress hears how many bytes of a file have been downloaded.
	Progress func(file string, done, total int64)
	// Warn hears of retries, waits, names with a second meaning, and fields of config.json that have no effect.
	Warn func(message string)
}

// Open finds a model by a preset's name, the path of a config.json or of a Hugging Face folder, or a hub id. A name that
// could be two of these is refused: preset:NAME, ./NAME and hf://NAME each have one meaning.
func Open(ctx context.Context, name string, opts OpenOptions) (*Source, error) {
	if opts.Warn == nil {
		opts.Warn = func(string) {}
	}
	if opts.Adapter != "" {
		return openAdapted(ctx, name, opts)
	}
	if hub.IsPreset(name, PresetNames()) {
		return openPreset(name, opts)
	}
	if _, err := os.Stat(name); err != nil && filepath.Ext(name) == ".json" {
		return nil, err
	}
	id, err := hub.Locate(name, opts.Warn)
	if err != nil {
		return nil, err
	}
	if id != "" {
		return openHub(ctx, id, opts)
	}
	if stat, err := os.Stat(name); err != nil || !stat.IsDir() {
		return openConfig(name, opts)
	}
	path, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	opts.Revision = ""
	return openFolder(name, path, opts)
}

func openPreset(name string, opts OpenOptions) (*Source, error) {
	bare, forced := strings.CutPrefix(name, hub.PresetScheme)
	p, err := findPreset(bare)
	switch {
	case err != nil:
		return nil, err
	case forced:
	case exists(name, configName):
		return nil, fmt.Errorf("%s is a preset, with fresh weights, and also a model's folder here; write %s%[1]s or ./%[1]s", name, hub.PresetScheme)
	case exists(filepath.Join(name, "model"), configName): // no error, since a run that is named after its preset must resume
		opts.Warn(fmt.Sprintf("%s means the preset, with fresh weights; for the trained model, write %s", name, filepath.Join(name, "model")))
	case p.namesake != "" && !opts.NoWeights:
		opts.Warn(fmt.Sprintf("%s means the preset, with fresh weights; for the published model, write %s", name, p.namesake))
	}
	return &Source{Config: p.config}, nil
}

func openConfig(path string, opts OpenOptions) (*Source, error) {
	switch strings.ToLower(filepath.Ext(path)) {
	case ".safetensors", ".bin", ".pt", ".pth":
		return nil, fmt.Errorf("%s holds only weights; give its folder", path)
	case ".gguf":
		return nil, fmt.Errorf("%s is GGUF, which sherd writes but does not read; give the model that it was made from", path)
	}
	c, err := readConfig(path, opts.Warn)
	if err != nil {
		return nil, err
	}
	dir := filepath.Dir(path)
	if !opts.NoWeights && filepath.Base(path) == configName && checkHasWeights(dir) == nil {
		opts.Warn(fmt.Sprintf("%s means fresh weights; for those beside it, give the folder %s", path, dir))
	}
	return &Source{Config: c, Dir: dir}, nil
}

func (opts OpenOptions) fetching() hub.Options {
	fetch := hub.Options{Revision: opts.Revision, Warn: opts.Warn}
	if opts.Progress != nil {
		fetch.Progress = func(p hub.Progress) { opts.Progress(p.File, p.Done, p.Total) }
	}
	return fetch
}

func openHub(ctx context.Context, id string, opts OpenOptions) (*Source, error) {
	fetch := opts.fetching()
	dir, err := hub.Resolve(ctx, hub.Scheme+id, fetch)
	if err != nil && ctx.Err() == nil && !strings.Contains(id, "/") {
		err = fmt.Errorf("%w; the presets are %s", err, strings.Join(PresetNames(), ", "))
	}
	if err != nil {
		return nil, err
	}
	// A model that we cannot run is refused before its weights are downloaded.
	bare := opts
	bare.NoWeights = true
	src, err := openFolder(dir, id, bare)
	if err != nil || opts.NoWeights {
		return src, err
	}
	fetch.Weights = true
	if src.Config.wrapping != nil {
		fetch.Also = processorNames
	}
	if dir, err = hub.Resolve(ctx, hub.Scheme+id, fetch); err != nil {
		return nil, err
	}
	if dir != src.Dir { // the branch has moved meanwhile
		return openFolder(dir, id, opts)
	}
	src.noWeights = false
	src.Config.settleTying(dir, opts.Warn)
	return src, nil
}

func openFolder(dir, origin string, opts OpenOptions) (*Source, error) {
	c, err := readConfig(filepath.Join(dir, configName), opts.Warn)
	switch {
	case errors.Is(err, fs.ErrNotExist) && exists(dir, adapterConfigName):
		return nil, fmt.Errorf("%s holds an adapter alone; give it as the adapter, or give the folder of the merged model", dir)
	case errors.Is(err, fs.ErrNotExist) && exists(filepath.Join(dir, "model"), configName):
		return nil, fmt.Errorf("%s is not a model's folder, but %s is", dir, filepath.Join(dir, "model"))
	case errors.Is(err, fs.ErrNotExist) && exists(dir, "manifest.json"):
		return nil, fmt.Errorf("%s is not a model's folder: it has no %s; sherd export makes a model of a checkpoint", dir, configName)
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s is not a model's folder: it has no %s", dir, configName)
	case err != nil:
		return nil, err
	case exists(dir, adapterConfigName):
		return nil, fmt.Errorf("%s holds a model and an adapter, which transformers would add to it; merge them, or move %s away", dir, adapterConfigName)
	}
	if err := c.addGeneration(filepath.Join(dir, generationName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if !opts.NoWeights {
		if err := checkHasWeights(dir); err != nil {
			return nil, err
		}
		c.settleTying(dir, opts.Warn)
	}
	src := &Source{Config: c, Dir: dir, Pretrained: true, DType: c.quantization.exactType(c.storedAs), origin: origin, revision: opts.Revision, noWeights: opts.NoWeights, vocab: c.Vocab}
	if c.Classifier != nil {
		src.classes = slices.Clone(c.Classifier.Classes)
	}
	return src, nil
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

// Load builds the model, and checks the names, shapes and types of the stored tensors. It reads their values when they
// are first used, so a rank that shards the model reads only its own part.
func (src *Source) Load(s *sherd.Session) (*Model, error) {
	m, err := New(s, src.Config)
	if err != nil {
		return nil, err
	}
	m.origin, m.revision, m.storedVocab = src.origin, src.revision, cmp.Or(src.vocab, src.Config.Vocab)
	m.freshScore = m.score != nil && !slices.Equal(src.Config.Classifier.Classes, src.classes)
	loadBase := func() error {
		if !src.Pretrained || src.noWeights {
			return nil
		}
		return m.loadWeights(src.Dir)
	}
	if src.Adapter != nil {
		err = src.Adapter.load(m, loadBase)
	} else {
		err = loadBase()
	}
	if err != nil {
		return nil, err
	}
	return m, nil
}
