package models

import (
	"cmp"
	"fmt"
	"slices"
)

// Qwen3MoE is Qwen3 with experts in place of some or all of its MLPs.
const Qwen3MoE Family = "qwen3_moe"

type qwen3MoESettings struct {
	routedSettings
	Hidden    int  `json:"moe_intermediate_size"`
	Normalize bool `json:"norm_topk_prob"`
	// Every Step-th layer has experts, unless it is among the Dense.
	Step  int   `json:"decoder_sparse_step"`
	Dense []int `json:"mlp_only_layers"`
}

func (s qwen3MoESettings) hasExperts(layer int) bool {
	return *s.Count != 0 && (layer+1)%max(s.Step, 1) == 0 && !slices.Contains(s.Dense, layer)
}

func (s qwen3MoESettings) experts(c Config) Experts {
	for layer := range c.Layers {
		if s.hasExperts(layer) {
			return s.withHidden(s.Hidden)
		}
	}
	return Experts{}
}

func init() {
	families[Qwen3MoE] = family{
		architecture: "Qwen3MoeForCausalLM",
		defaults: `{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
			"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096, "decoder_sparse_step": 1,
			"moe_intermediate_size": 768, "num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}`,
		own:   qwen3MoESettings{},
		inert: "max_window_layers",
		fixed: map[string][]string{"use_qk_norm": {"true"}},
		read: func(c *Config, f *fields) {
			c.takeStandard(f, standardSizes{})
			c.AttentionBias = take(f, "attention_bias", false)
			if !take(f, "use_sliding_window", false) {
				delete(f.left, "sliding_window")
			}
			c.takeOneWindow(f)
			s := own[qwen3MoESettings](*c)
			s.settleCount(f, 128)
			c.own = s
		},
		write: func(c Config) object {
			return c.standardJSON(c.oneWindowJSON(), object{"attention_bias": c.AttentionBias, "use_sliding_window": c.window(0) > 0})
		},
		settings: []string{"Rotary", "Windows", "AttentionBias"},
		check: func(c Config) error {
			if step := own[qwen3MoESettings](c).Step; step < 1 {
				return fmt.Errorf("decoder_sparse_step is %d, but must be at least 1", step)
			}
			if c.Experts() == (Experts{}) {
				return c.checkOneWindow()
			}
			return cmp.Or(c.checkOneWindow(), c.checkExperts())
		},
		files: standardFiles,
		norm:  rmsNorm,
		block: func(b *builder) *Block {
			c, s, block := b.config, own[qwen3MoESettings](b.config), b.preNormBlock()
			a := b.standardAttention(biases{qkv: c.AttentionBias, out: c.AttentionBias})
			a = a.withNorms(b.norm("self_attn.q_norm", c.HeadSize), b.norm("self_attn.k_norm", c.HeadSize))
			if !s.hasExperts(b.layer) {
				return block.with(a, b.standardMLP("mlp", c.Hidden, false))
			}
			router := b.router("mlp.gate")
			router.Normalize = s.Normalize
			return block.with(a, b.mixture(router, standardExpertFiles))
		},
	}
}

func init() {
	ggufFamilies[Qwen3MoE] = ggufFamily{architecture: "qwen3moe", more: describeQwen3MoE}
}

func describeQwen3MoE(g *ggufModel) {
	s := own[qwen3MoESettings](g.Config)
	for layer := range g.Layers {
		if !s.hasExperts(layer) {
			g.refuse("layers that have no experts, as from mlp_only_layers or decoder_sparse_step")
		}
	}
	if !s.Normalize {
		g.refuse("norm_topk_prob false")
	}
}
