package models

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/sherd-ml/sherd/internal/ir"
)

// Qwen35 is the text model of Qwen3.5: gated DeltaNet in most layers, and attention with a gated output in the others.
const Qwen35 Family = "qwen3_5_text"

const linearAttention = "linear_attention"

type qwen35Settings struct {
	deltaSizes
	// These deal the rotary pairs out to time, height and width. Text has one position for all three, so they change nothing.
	Sections    []int `json:"rope.mrope_section"`
	Interleaved bool  `json:"rope.mrope_interleaved"`
}

// deltaSizesOf serves any family whose own settings embed deltaSizes.
func deltaSizesOf(c Config) deltaSizes {
	return c.own.(interface{ ofDeltaNet() deltaSizes }).ofDeltaNet()
}

func (s deltaSizes) ofDeltaNet() deltaSizes { return s }

// qwen35Defaults are the fields that its variants share.
const qwen35Defaults = `"vocab_size": 248320, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
	"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
	"linear_num_value_heads": 32, "num_attention_heads": 16`

func init() { families[Qwen35] = qwen35Family() }

func qwen35Family() family {
	files := standardFiles
	files.unused = func(_ Config, name string) bool { return strings.HasPrefix(name, "mtp.") }
	return family{
		architecture: "Qwen3_5ForCausalLM",
		classifier:   "Qwen3_5TextForSequenceClassification",
		defaults:     `{"intermediate_size": 12288, "num_key_value_heads": 4, ` + qwen35Defaults + `}`,
		own:          qwen35Settings{},
		kinds:        []string{linearAttention, fullAttention},
		inert:        "full_attention_interval mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings",
		fixed:        map[string][]string{"attn_output_gate": {"true"}, "output_gate_type": {`"swish"`, `"silu"`}},
		version5:     true,
		read: func(c *Config, f *fields) {
			c.takeStandard(f, standardSizes{})
			c.takeBiases(f)
			interval := peek(f, "full_attention_interval", 4)
			if interval < 1 {
				f.fail("full_attention_interval", "is %d, but must be at least 1", interval)
			}
			c.takeKinds(f, func(layer int) string {
				if (layer+1)%max(interval, 1) == 0 {
					return fullAttention
				}
				return linearAttention
			})
		},
		write:    func(c Config) object { return c.standardJSON(c.biasesJSON()) },
		settings: []string{"Rotary", "Rotary.Part", "AttentionBias"},
		check:    func(c Config) error { return deltaSizesOf(c).check() },
		files:    files,
		norm:     offsetNorm,
		block: func(b *builder) *Block {
			return b.preNormBlock().with(b.qwen35Mixer(), b.standardMLP("mlp", b.config.Hidden, false))
		},
	}
}

func (s deltaSizes) check() error {
	err := cmp.Or(checkSize("linear_conv_kernel_dim", s.Taps, ir.MaxTaps),
		checkSize("linear_num_key_heads", s.KeyHeads, mostLayers), checkSize("linear_num_value_heads", s.ValueHeads, mostLayers),
		checkSize("linear_key_head_dim", s.KeySize, ir.MaxDeltaHead), checkSize("linear_value_head_dim", s.ValueSize, ir.MaxDeltaHead))
	if err == nil && s.ValueHeads%s.KeyHeads != 0 {
		return fmt.Errorf("linear_num_value_heads is %d, which is no multiple of linear_num_key_heads, %d", s.ValueHeads, s.KeyHeads)
	}
	return err
}

func (b *builder) qwen35Mixer() mixer {
	c := b.config
	if c.kinds[b.layer] == linearAttention {
		return b.deltaNet("linear_attn", deltaSizesOf(c))
	}
	w, queries, keys := weights{c.InitDeviation, c.AttentionBias}, c.Heads*c.HeadSize, c.KVHeads*c.HeadSize
	a := b.attention(1,
		b.projection(c.Width, w, segment{"self_attn.q_proj", 2 * queries}, segment{"self_attn.k_proj", keys}, segment{"self_attn.v_proj", keys}),
		b.projection(queries, w, segment{"self_attn.o_proj", c.Width}))
	a.gated = true
	return a.withNorms(b.norm("self_attn.q_norm", c.HeadSize), b.norm("self_attn.k_norm", c.HeadSize))
}

func init() { ggufFamilies[Qwen35] = qwen35GGUF("qwen35") }

func qwen35GGUF(architecture string) ggufFamily {
	return ggufFamily{
		architecture: architecture, offsetNorms: true, partialRotary: true, biases: "ssm_dt", more: describeQwen35,
		names: map[string]string{
			"post_attention_layernorm": "post_attention_norm", "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
			"linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha", "linear_attn.conv1d": "ssm_conv1d",
			"linear_attn.A_log": "ssm_a", "linear_attn.dt": "ssm_dt", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
		},
	}
}

func describeQwen35(g *ggufModel) {
	s, interval := deltaSizesOf(g.Config), slices.Index(g.kinds, fullAttention)+1
	for layer, kind := range g.kinds {
		if interval < 2 || (kind == fullAttention) != ((layer+1)%interval == 0) {
			g.refuse("layer_types in which full_attention is not each nth, after linear_attention")
		}
	}
	if s.KeySize != s.ValueSize || s.Taps < 2 {
		g.refuse("a linear_key_head_dim other than linear_value_head_dim, or a linear_conv_kernel_dim of 1")
	}
	pairs := int32(g.Rotary.pairs(g.HeadSize))
	g.set("rope.dimension_sections", []int32{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0})
	g.set("full_attention_interval", interval)
	g.set("ssm.conv_kernel", s.Taps)
	g.set("ssm.state_size", s.KeySize)
	g.set("ssm.group_count", s.KeyHeads)
	g.set("ssm.time_step_rank", s.ValueHeads)
	g.set("ssm.inner_size", s.ValueHeads*s.ValueSize)

	// A key head serves a run of value heads here, and each KeyHeads-th one there.
	dealt := func(before, size int) []int {
		return indices(before+s.ValueHeads*size, func(place int) int {
			if place < before {
				return place
			}
			head := (place - before) / size
			return place + (head%s.KeyHeads*(s.ValueHeads/s.KeyHeads)+head/s.KeyHeads-head)*size
		})
	}
	g.each("attn_qkv ssm_conv1d", func(t *ggufTensor) { t.Rows = dealt(2*s.KeyHeads*s.KeySize, s.ValueSize) })
	g.each("attn_gate", func(t *ggufTensor) { t.Rows = dealt(0, s.ValueSize) })
	g.each("ssm_beta ssm_alpha ssm_a ssm_dt", func(t *ggufTensor) { t.Rows = dealt(0, 1) })
	g.each("ssm_out", func(t *ggufTensor) { t.Columns = dealt(0, s.ValueSize) })
	g.each("ssm_a", func(t *ggufTensor) {
		t.ending, t.Change = "", func(_ int, x float32) float32 { return -float32(math.Exp(float64(x))) }
	})
}
