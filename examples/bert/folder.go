package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/hub"
	"github.com/sherd-ml/sherd/tokenizer"
)

// encoder is a model with its tokenizer.
type encoder struct {
	*bert
	config    config
	tokenizer *tokenizer.Tokenizer
	length    int    // the most tokens of a text
	dir       string // empty for a new model
}

// open reads all but the weights, which loadWeights reads once the model has been sharded.
func open(s *sherd.Session, set settings) (e *encoder, err error) {
	e = &encoder{tokenizer: tokenizer.Bytes(), config: config{
		Type: "bert", Vocab: 257, Width: 64, Hidden: 128, Layers: 2, Heads: 4, Positions: 64, Segments: 2,
		Activation: "gelu", PositionKind: "absolute", Epsilon: 1e-12, Dropout: 0.1, AttentionDropout: 0.1,
	}}
	own := struct {
		Length int `json:"max_seq_length"`
	}{}
	if set.model != "" {
		if e.dir, err = hub.Download(context.Background(), set.model, hub.Options{Also: sentenceFiles}); err != nil {
			return nil, err
		}
		if err := e.readConfig(); err != nil {
			return nil, fmt.Errorf("the config.json of %s: %w", set.model, err)
		}
		if err := readIfThere(e.dir, lengthFile, &own); err != nil {
			return nil, err
		}
		if e.tokenizer, err = tokenizer.Load(e.dir); err != nil {
			return nil, err
		}
	}
	e.length = min(cmp.Or(set.length, max(own.Length, 0), e.config.Positions), e.config.Positions)
	if err := sherd.Try(func() { e.bert = newBERT(s, e.config) }); err != nil || e.dir == "" {
		return e, err
	}
	e.takesFirst, err = poolsFirstToken(e.dir)
	return e, err
}

func (e *encoder) readConfig() error {
	text, err := os.ReadFile(filepath.Join(e.dir, "config.json"))
	if err == nil {
		err = json.Unmarshal(text, &e.config)
	}
	if c := e.config; err == nil && (c.Type != "bert" || c.Activation != "gelu" || c.PositionKind != "absolute" || c.IsDecoder) {
		return fmt.Errorf("this program needs a bert encoder with gelu and absolute positions, not %+v", c)
	}
	return err
}

// loadWeights also takes the body of a model that has a head, and the names of the first BERTs.
func (e *encoder) loadWeights() error {
	if e.dir == "" {
		return nil
	}
	modernise := strings.NewReplacer("LayerNorm.gamma", "LayerNorm.weight", "LayerNorm.beta", "LayerNorm.bias")
	return checkpoint.Import(e.dir, e.bert, checkpoint.Cast(), checkpoint.Rename(func(name string) string {
		name = strings.TrimPrefix(name, "bert.")
		if name == "embeddings.position_ids" || !strings.HasPrefix(name, "embeddings.") && !strings.HasPrefix(name, "encoder.") {
			return ""
		}
		return modernise.Replace(name)
	}))
}

// save writes a folder that this program and transformers both load, as does sentence-transformers if it loaded the first. Every rank calls it.
func (e *encoder) save(dir string, world *dist.Group) error {
	if err := checkpoint.Export(filepath.Join(dir, "model.safetensors"), world, e.bert); err != nil || world.Rank() > 0 {
		return err
	}
	text, err := json.MarshalIndent(e.config, "", "  ")
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(filepath.Join(dir, "config.json"), text, 0o666), e.tokenizer.Save(dir), copySentenceFiles(dir, e.dir))
}

func (e *encoder) encode(text string) (tokenizer.Encoding, error) {
	return e.tokenizer.EncodeText(text, tokenizer.Truncation{MaxLength: e.length})
}

// rowLength is a power of two that holds all the texts, so that few shapes are compiled.
func (e *encoder) rowLength(texts []tokenizer.Encoding) int {
	length := 16
	for _, text := range texts {
		for length < len(text.IDs) {
			length *= 2
		}
	}
	return min(length, e.length)
}

// batch pads texts to a length.
func batch(s *sherd.Session, texts []tokenizer.Encoding, length int) tokens {
	n := len(texts)
	ids, segments, mask := make([]int32, n*length), make([]int32, n*length), make([]bool, n*length)
	for row, text := range texts {
		for i := range text.IDs {
			at := row*length + i
			ids[at], segments[at], mask[at] = text.IDs[i], text.TypeIDs[i], true
		}
	}
	return tokens{sherd.From(s, ids, n, length), sherd.From(s, segments, n, length), sherd.From(s, mask, n, length)}
}
