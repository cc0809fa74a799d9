// Package models has the language models that sherd trains, in the families that [Family] lists. It builds them from a
// preset or a Hugging Face model, adds LoRA adapters, generates tokens, and exports folders that transformers loads.
package models

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
)

// Config describes a model. Start from [Preset], [ReadConfig] or [Open], and change what you need.
// A setting that the family's config.json cannot hold is an error, since an export would then be another model.
type Config struct {
	Family Family
	Vocab  int // rows of the embedding
	Width  int // of the residual stream
	Layers int
	// Each of KVHeads serves an equal group of the Heads.
	Heads, KVHeads, HeadSize int
	Hidden                   int // the width inside a block's MLP
	// MaxPositions is the longest sequence that the model was made for. It is a hard limit for a family that learns
	// a vector for each position, and for the rotary kind "dynamic".
	MaxPositions int

	// Activation is "silu", "relu", "gelu", "gelu_new" for GELU with tanh, or another name of transformers', such as "relu2".
	Activation string
	Epsilon    float64 // of the norms
	Tied       bool    // the embedding is also the output layer
	// AttentionBias and MLPBias add biases, in a family that may or may not have them.
	AttentionBias, MLPBias bool
	Rotary                 Rotary // zero in a family that learns its positions
	// Windows says for each layer how many of the latest tokens a token sees. Nil, or 0, means all.
	Windows []int
	// UnscaledScores and ScoresByLayer leave out the division of attention scores by the root of HeadSize,
	// and divide them by the layer's number.
	UnscaledScores, ScoresByLayer bool

	// The dropout rates. Of these, the config.json of most families holds only the last.
	EmbeddingDropout, ResidualDropout, AttentionDropout float64
	InitDeviation                                       float64 // of fresh weights

	// Classifier, if not nil, replaces the output layer. Given to pretrained weights with other classes or none, it starts fresh.
	Classifier *Classifier
	// EndTokens end a generation.
	EndTokens []int32

	// own is the struct of the family's own settings, and kept has them as they were read.
	own  any
	kept map[string]json.RawMessage
	// kinds is layer_types, in a family with several kinds of mixer.
	kinds []string
	// slidingRotary, if not zero, replaces Rotary in the layers that have a window.
	slidingRotary Rotary

	preset       bool
	wrapping     *wrapping // nil unless the model is a part of a multimodal one
	quantization quantization
	storedAs     string // the dtype that config.json declares
	// padding, if not nil, is the token whose lookups give the embedding no gradient, as pad_token_id does in transformers.
	padding *int32
	// The fields of config.json and generation_config.json that an export passes on. They are never changed.
	carried, generation map[string]json.RawMessage
}

// SetDropout sets each rate that the model has: on embeddings and residual branches in a preset, and otherwise
// those that the family's config.json holds.
func (c *Config) SetDropout(rate float64) {
	if c.preset || c.family().dropsStream {
		c.EmbeddingDropout, c.ResidualDropout = rate, rate
	}
	if c.family().dropsResults {
		c.ResidualDropout = rate
	}
	if !c.preset {
		c.AttentionDropout = rate
	}
}

// MaxLength is the most tokens that a sequence may have, or 0 if there is no limit.
func (c Config) MaxLength() int {
	if c.family().files.positions != "" || c.Rotary.Kind == rotaryDynamic || c.slidingRotary.Kind == rotaryDynamic {
		return c.MaxPositions
	}
	return 0
}

func (c Config) clone() Config {
	c.Windows, c.EndTokens = slices.Clone(c.Windows), slices.Clone(c.EndTokens)
	c.Rotary, c.Classifier = c.Rotary.clone(), c.Classifier.clone()
	return c
}

// Limits far above any real model, so that a wrong file is refused before anything is built.
const (
	mostLayers   = 1 << 12
	mostWidth    = 1 << 20
	mostEntries  = 1 << 24
	mostPosition = 1 << 30
)

func (c Config) check() error {
	family, known := families[c.Family]
	if !known {
		return fmt.Errorf("the family %q is not implemented; there are %s", c.Family, familyNames())
	}
	for _, check := range []func(Config) error{
		Config.checkSizes, Config.checkOwn, Config.checkFeatures, family.check, Config.checkNumbers, Config.checkLayers, Config.checkClassifier,
	} {
		if check == nil {
			continue
		}
		if err := check(c); err != nil {
			return err
		}
	}
	return nil
}

func (c Config) mayHave(setting string) bool { return slices.Contains(c.family().settings, setting) }

func (c Config) checkSizes() error {
	for _, size := range []struct {
		name        string
		value, most int
	}{
		{"vocabulary", c.Vocab, mostEntries}, {"width", c.Width, mostWidth}, {"number of layers", c.Layers, mostLayers},
		{"number of heads", c.Heads, mostLayers}, {"number of key-value heads", c.KVHeads, mostLayers},
		{"head size", c.HeadSize, mostLayers}, {"MLP's width", c.Hidden, mostWidth},
		{"number of positions", c.MaxPositions, mostPosition},
	} {
		if size.value < 1 || size.value > size.most {
			return fmt.Errorf("the %s is %d, but must be from 1 to %d", size.name, size.value, size.most)
		}
	}
	if c.Heads%c.KVHeads != 0 {
		return fmt.Errorf("%d heads do not divide among %d key-value heads", c.Heads, c.KVHeads)
	}
	return nil
}

func (c Config) checkNumbers() error {
	for _, rate := range []float64{c.EmbeddingDropout, c.ResidualDropout, c.AttentionDropout} {
		if err := checkRate(rate); err != nil {
			return err
		}
	}
	if !positive(c.Epsilon) {
		return fmt.Errorf("the norms' epsilon is %v, but must be above zero", c.Epsilon)
	}
	if c.InitDeviation != 0 && !positive(c.InitDeviation) {
		return fmt.Errorf("the deviation of fresh weights is %v, but must be zero or more", c.InitDeviation)
	}
	return nil
}

func (c Config) checkLayers() error {
	for layer := range c.Layers {
		each := c.ofLayer(layer)
		err := each.checkSizes()
		if err == nil && c.mayHave("Rotary") && (each.Rotary != Rotary{} || c.Rotary == Rotary{}) {
			err = each.Rotary.check(each.HeadSize)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkFeatures refuses what the family's config.json cannot say, since an export would then be another model.
func (c Config) checkFeatures() error {
	if activations[c.Activation] == nil {
		return fmt.Errorf("the activation %q is not implemented", c.Activation)
	}
	for _, feature := range []struct {
		name string
		set  bool
	}{
		{"AttentionBias", c.AttentionBias}, {"MLPBias", c.MLPBias}, {"Rotary", c.Rotary != Rotary{}}, {"Windows", c.Windows != nil},
		{"Rotary.Part", c.Rotary.Part != 0 && c.Rotary.Kind != rotaryProportional},
		{"UnscaledScores", c.UnscaledScores}, {"ScoresByLayer", c.ScoresByLayer},
	} {
		if feature.set && !c.mayHave(feature.name) {
			return fmt.Errorf("the family %s has no setting %s", c.Family, feature.name)
		}
	}
	if c.Windows == nil {
		return nil
	}
	if len(c.Windows) != c.Layers {
		return fmt.Errorf("there are %d attention windows for %d layers", len(c.Windows), c.Layers)
	}
	widest := slices.Max(c.Windows)
	if widest > mostPosition || slices.ContainsFunc(c.Windows, func(w int) bool { return w < 0 || w != 0 && w != widest }) {
		return fmt.Errorf("the attention windows %v must each be 0 or one same size, up to %d", c.Windows, mostPosition)
	}
	return nil
}

func checkRate(rate float64) error {
	if !(rate >= 0 && rate < 1) {
		return fmt.Errorf("the dropout rate %v is outside [0, 1)", rate)
	}
	return nil
}

func positive(x float64) bool { return x > 0 && !math.IsInf(x, 0) }
