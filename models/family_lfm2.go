package models

import (
	"errors"
	"fmt"
	"slices"

	"github.com/sherd-ml/sherd/internal/ir"
)

// LFM2 has gated short convolutions in place of attention in some layers.
const LFM2 Family = "lfm2"

const convLayer = "conv"

type lfmSettings struct {
	Taps int  `json:"conv_L_cache"`
	Bias bool `json:"conv_bias"`
}

func init() {
	files := standardFiles
	files.norm = "embedding_norm"
	families[LFM2] = family{
		architecture: "Lfm2ForCausalLM",
		classifier:   noClassifier,
		defaults: `{"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
			"max_position_embeddings": 128000, "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3,
			"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}`,
		own:   lfmSettings{},
		kinds: []string{convLayer, fullAttention},
		inert: "block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_xavier_init conv_dim conv_dim_out " +
			"conv_use_xavier_init num_heads block_multiple_of block_ffn_dim_multiplier",
		fixed: map[string][]string{"block_use_swiglu": {"true"}, "use_pos_enc": {"true"}},
		read:  (*Config).takeLFM2,
		write: func(c Config) object {
			// Some loaders read one name of the MLP's width, and some the other.
			o := c.standardJSON(object{"norm_eps": float(c.Epsilon), "block_ff_dim": c.Hidden, "block_auto_adjust_ff_dim": false})
			for _, name := range foreignToLFM2 {
				delete(o, name)
			}
			return o
		},
		settings: []string{"Rotary"},
		check: func(c Config) error {
			switch {
			case c.Activation != "silu":
				return errors.New("the family lfm2 has no activation but silu")
			case c.AttentionDropout != 0:
				return errors.New("the family lfm2 has no dropout, so its rate must be 0")
			}
			return checkSize("conv_L_cache", own[lfmSettings](c).Taps, ir.MaxTaps)
		},
		files: files,
		norm:  rmsNorm,
		block: lfmBlock,
	}
}

// foreignToLFM2 are the standard fields that transformers does not read in this family.
var foreignToLFM2 = []string{"hidden_act", "rms_norm_eps", "attention_dropout"}

func (c *Config) takeLFM2(f *fields) {
	for _, name := range foreignToLFM2 {
		f.passOver(name)
	}
	c.takeStandard(f, standardSizes{})
	c.Epsilon, c.Tied, c.Hidden = take(f, "norm_eps", 1e-5), take(f, "tie_embedding", c.Tied), f.size("block_ff_dim", c.Hidden)
	if take(f, "block_auto_adjust_ff_dim", true) {
		c.Hidden = 2 * c.Hidden / 3
		if unit := peek(f, "block_multiple_of", 0); unit < 1 || unit > mostWidth {
			f.fail("block_multiple_of", "is %s, but must be from 1 to %d", f.quote("block_multiple_of"), mostWidth)
		} else if f.has("block_ffn_dim_multiplier") {
			scaled := min(max(peek(f, "block_ffn_dim_multiplier", 1.0)*float64(c.Hidden), 0), 2*mostWidth)
			c.Hidden = (int(scaled) + unit - 1) / unit * unit
		}
	}
	attending := take(f, "full_attn_idxs", []int(nil))
	c.takeKinds(f, func(layer int) string {
		if attending == nil || slices.Contains(attending, layer) {
			return fullAttention
		}
		return convLayer
	})
}

func lfmBlock(b *builder) *Block {
	c, plain := b.config, weights{deviation: b.config.InitDeviation}
	block := &Block{mixerNorm: b.norm("operator_norm", c.Width), feedForwardNorm: b.norm("ffn_norm", c.Width)}
	if s := own[lfmSettings](c); c.kinds[b.layer] == convLayer {
		w := weights{c.InitDeviation, s.Bias}
		block.mixer = gatedConv{
			in:   b.projection(c.Width, w, segment{"conv.in_proj", 3 * c.Width}),
			conv: b.causalConv("conv.conv", c.Width, s.Taps, s.Bias),
			out:  b.projection(c.Width, w, segment{"conv.out_proj", c.Width}),
		}
	} else {
		queries, keys := c.Heads*c.HeadSize, c.KVHeads*c.HeadSize
		block.mixer = b.attention(1,
			b.projection(c.Width, plain, segment{"self_attn.q_proj", queries}, segment{"self_attn.k_proj", keys}, segment{"self_attn.v_proj", keys}),
			b.projection(queries, plain, segment{"self_attn.out_proj", c.Width}),
		).withNorms(b.norm("self_attn.q_layernorm", c.HeadSize), b.norm("self_attn.k_layernorm", c.HeadSize))
	}
	block.feedForward = b.mlp(
		b.projection(c.Width, plain, segment{"feed_forward.w1", c.Hidden}, segment{"feed_forward.w3", c.Hidden}),
		b.projection(c.Hidden, plain, segment{"feed_forward.w2", c.Width}))
	return block
}

// checkSize holds one of a family's own settings within 1 and a limit.
func checkSize(name string, value, most int) error {
	if value < 1 || value > most {
		return fmt.Errorf("%s is %d, but must be from 1 to %d", name, value, most)
	}
	return nil
}

func init() {
	ggufFamilies[LFM2] = ggufFamily{
		architecture: "lfm2", headsFillWidth: true, more: describeLFM2,
		names: map[string]string{
			"embedding_norm": "token_embd_norm", "operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output",
			"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm",
			"conv.in_proj": "shortconv.in_proj", "conv.conv": "shortconv.conv", "conv.out_proj": "shortconv.out_proj",
			"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
		},
	}
}

func describeLFM2(g *ggufModel) {
	taps := own[lfmSettings](g.Config).Taps
	if taps < 2 {
		g.refuse("a conv_L_cache of 1")
	}
	if !slices.Contains(g.kinds, convLayer) || !slices.Contains(g.kinds, fullAttention) {
		g.refuse("layer_types of only one kind")
	}
	g.set("shortconv.l_cache", taps)
	g.setEach("attention.head_count_kv", func(c Config, layer int) int {
		if g.kinds[layer] == convLayer {
			return 0
		}
		return c.KVHeads
	})
}
