package models

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"github.com/sherd-ml/sherd"
)

// Gemma4 is Gemma3 with plain norms, larger heads in the layers without a window, and an embedding for each layer. Its last layers may
// borrow their keys and values from earlier ones, and its MLPs may have experts beside them.
const Gemma4 Family = "gemma4_text"

type gemma4Settings struct {
	LogitCap *float64 `json:"final_logit_softcapping" want:"positive"`
	// Bidirectional may be "vision", which changes nothing for text.
	Bidirectional string `json:"use_bidirectional_attention"`

	// ByLayer, if present, replaces the next two, which are for the layers without a window.
	ByLayer       map[string]map[string]int `json:"per_layer_config"`
	FullHeadSize  int                       `json:"global_head_dim"`
	FullKVHeads   int                       `json:"num_global_key_value_heads"` // only with KeysAreValues
	KeysAreValues bool                      `json:"attention_k_eq_v"`           // in the layers without a window

	Borrowers     int  `json:"num_kv_shared_layers"`
	WideBorrowers bool `json:"use_double_wide_mlp"`

	InputVocab int `json:"vocab_size_per_layer_input"`
	InputWidth int `json:"hidden_size_per_layer_input"` // 0 for no such embeddings

	HasExperts   bool `json:"enable_moe_block"`
	Experts      int  `json:"num_experts"`
	Chosen       int  `json:"top_k_experts"`
	ExpertHidden int  `json:"moe_intermediate_size"`

	byNumber map[int]map[string]int // ByLayer, whose keys may have leading zeros
	vocab    int                    // as config.json has it
}

// inputVocab grows with the vocabulary.
func (s gemma4Settings) inputVocab(c Config) int {
	if c.Vocab > s.vocab {
		return max(s.InputVocab, c.Vocab)
	}
	return s.InputVocab
}

func init() {
	files := standardFiles
	files.unused = isBorrowersOwn
	families[Gemma4] = family{
		architecture: "Gemma4ForCausalLM",
		classifier:   noClassifier,
		defaults: `{"vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072, "global_head_dim": 512,
			"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256, "rope_parameters": {"sliding_attention": {},
			"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}, ` + gemmaDefaults + `}`,
		own:      gemma4Settings{},
		inert:    "cache_implementation expert_intermediate_size",
		version5: true,
		read:     readGemma4,
		write: func(c Config) object {
			o := c.gemmaJSON()
			o["vocab_size_per_layer_input"] = own[gemma4Settings](c).inputVocab(c)
			return o
		},
		settings: []string{"Rotary", "Windows", "AttentionBias"},
		check:    checkGemma4,
		files:    files,
		norm:     rmsNorm,
		vary:     varyGemma4,
		block:    gemma4Block,
		finish: func(b *builder, m *Model) {
			s := own[gemma4Settings](b.config)
			finishGemma(m, s.LogitCap)
			if s.InputWidth > 0 {
				m.layerInputs = b.layerInputs(s.inputVocab(b.config), s.InputWidth)
				m.layerInputs.storedVocab = s.InputVocab
			}
		},
	}
}

func readGemma4(c *Config, f *fields) {
	c.takeGemma(f)
	c.takeWindows(f, takeWindowSize(f, 512), allButEvery(6))
	if c.Windows != nil {
		c.Windows[len(c.Windows)-1] = 0 // whatever layer_types says
	}
	if f.has("rope_scaling") {
		f.refuse("rope_scaling")
	}
	c.takeRotaryByKind(f, 1e6, 1e4)
	s := own[gemma4Settings](*c)
	if c.kept["per_layer_config"] != nil {
		s.byNumber = map[int]map[string]int{}
		delete(c.kept, "global_head_dim")
	}
	for _, key := range slices.Sorted(maps.Keys(s.ByLayer)) {
		layer, err := strconv.Atoi(key)
		if err != nil || layer < 0 || layer >= c.Layers {
			f.fail("per_layer_config", "has %q, which is not the number of a layer", key)
		}
		for _, name := range slices.Sorted(maps.Keys(s.ByLayer[key])) {
			if name != "head_dim" && name != "num_key_value_heads" || s.ByLayer[key][name] < 1 {
				f.fail("per_layer_config", "sets %s to %d, which is not implemented", name, s.ByLayer[key][name])
			}
		}
		s.byNumber[layer] = s.ByLayer[key]
	}
	s.vocab = c.Vocab
	c.own = s
}

func checkGemma4(c Config) error {
	s := own[gemma4Settings](c)
	switch {
	case s.Bidirectional != "" && s.Bidirectional != "vision":
		return fmt.Errorf("use_bidirectional_attention is %q, which is not implemented", s.Bidirectional)
	case c.window(c.Layers-1) != 0:
		return errors.New("the last layer cannot have a window")
	case s.InputWidth < 0 || s.InputWidth > mostWidth/c.Layers || s.InputWidth > 0 && (s.InputVocab < 1 || s.InputVocab > mostEntries):
		return fmt.Errorf("hidden_size_per_layer_input is %d and vocab_size_per_layer_input %d, but must be from 0 to %d and from 1 to %d",
			s.InputWidth, s.InputVocab, mostWidth/c.Layers, mostEntries)
	case s.Borrowers < 0 || s.Borrowers >= c.Layers:
		return fmt.Errorf("num_kv_shared_layers is %d, but must be from 0 to %d", s.Borrowers, c.Layers-1)
	}
	for layer := c.Layers - s.Borrowers; layer < c.Layers; layer++ {
		lender := s.lender(c, layer)
		if lender < 0 || c.ofLayer(lender).HeadSize != c.ofLayer(layer).HeadSize {
			return fmt.Errorf("num_kv_shared_layers is %d, but no earlier layer has keys of the kind that layer %d needs", s.Borrowers, layer)
		}
	}
	if s.HasExperts {
		return c.checkExperts()
	}
	return nil
}

func (s gemma4Settings) experts(Config) Experts {
	if !s.HasExperts {
		return Experts{}
	}
	return Experts{Count: s.Experts, Active: s.Chosen, Hidden: s.ExpertHidden}
}

func (s gemma4Settings) borrows(c Config, layer int) bool { return layer >= c.Layers-s.Borrowers }

// lender is the last layer of the same kind that has keys and values of its own, or -1.
func (s gemma4Settings) lender(c Config, layer int) int {
	lender := c.Layers - s.Borrowers - 1
	for lender >= 0 && c.window(lender) != c.window(layer) {
		lender--
	}
	return lender
}

func varyGemma4(c *Config, layer int) {
	s := own[gemma4Settings](*c)
	switch {
	case s.byNumber != nil:
		c.HeadSize, c.KVHeads = cmp.Or(s.byNumber[layer]["head_dim"], c.HeadSize), cmp.Or(s.byNumber[layer]["num_key_value_heads"], c.KVHeads)
	case c.window(layer) == 0 && s.KeysAreValues:
		c.HeadSize, c.KVHeads = s.FullHeadSize, cmp.Or(s.FullKVHeads, c.KVHeads)
	case c.window(layer) == 0:
		c.HeadSize = s.FullHeadSize
	}
	if s.WideBorrowers && s.borrows(*c, layer) {
		c.Hidden *= 2
	}
}

var keyOrValueName = regexp.MustCompile(`layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.`)

// isBorrowersOwn matches the keys and values that published files hold even for the layers that borrow theirs.
func isBorrowersOwn(c Config, name string) bool {
	match := keyOrValueName.FindStringSubmatch(name)
	if match == nil {
		return false
	}
	layer, err := strconv.Atoi(match[1])
	return err == nil && layer < c.Layers && own[gemma4Settings](c).borrows(c, layer)
}

func gemma4Block(b *builder) *Block {
	c, s := b.config, own[gemma4Settings](b.config)
	block := b.gemmaBlock().with(gemma4Attention(b, s), b.standardMLP("mlp", c.Hidden, false))
	if s.HasExperts {
		block.feedForward, block.feedForwardNorm = b.expertsBesideMLP(block.feedForwardNorm, block.feedForward.(mlp)), nil
	}
	ending := layerInput{layer: b.layer, activation: activations[c.Activation], scale: b.constant("layer_scalar", sherd.Constant(1), 1)}
	if s.InputWidth > 0 {
		w := weights{deviation: c.InitDeviation}
		ending.gate = b.projection(c.Width, w, segment{"per_layer_input_gate", s.InputWidth})
		ending.out = b.projection(s.InputWidth, w, segment{"per_layer_projection", c.Width})
		ending.norm = b.norm("post_per_layer_input_norm", c.Width)
	}
	block.ending = ending
	return block
}

func gemma4Attention(b *builder, s gemma4Settings) attention {
	c := b.config
	borrows, keysAreValues := s.borrows(c, b.layer), s.KeysAreValues && c.window(b.layer) == 0
	queries, keys, w := c.Heads*c.HeadSize, c.KVHeads*c.HeadSize, weights{c.InitDeviation, c.AttentionBias}
	segments := []segment{{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}}
	switch {
	case borrows:
		segments = segments[:1]
	case keysAreValues:
		segments = segments[:2]
	}
	a := b.attention(1, b.projection(c.Width, w, segments...), b.projection(queries, w, segment{"self_attn.o_proj", c.Width}))
	a.scale, a.queryNorm = 1, b.norm("self_attn.q_norm", c.HeadSize)
	if borrows {
		a.borrows, a.lender = true, s.lender(c, b.layer)
		return a
	}
	a.keyNorm, a.valueNorm = b.norm("self_attn.k_norm", c.HeadSize), b.bareNorm()
	a.keysAreValues, a.lends = keysAreValues, s.Borrowers > 0 && s.lender(c, b.layer) == b.layer
	return a
}
