package models

import (
	"cmp"
	"maps"
)

// Qwen35MoE is Qwen35 with experts, and a shared one behind a gate, in place of each MLP.
const Qwen35MoE Family = "qwen3_5_moe_text"

type qwen35MoESettings struct {
	qwen35Settings
	Count         int     `json:"num_experts"`
	Active        int     `json:"num_experts_per_tok"`
	Hidden        int     `json:"moe_intermediate_size"`
	Balances      bool    `json:"output_router_logits"`
	BalanceWeight float64 `json:"router_aux_loss_coef"`
}

func (s qwen35MoESettings) experts(Config) Experts {
	return routedSettings{Count: &s.Count, Active: s.Active, Balances: s.Balances, BalanceWeight: s.BalanceWeight}.withHidden(s.Hidden)
}

func init() {
	dense := qwen35Family()
	f := dense
	f.architecture, f.classifier, f.own = "Qwen3_5MoeForCausalLM", noClassifier, qwen35MoESettings{}
	f.defaults = `{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
		"moe_intermediate_size": 512, "router_aux_loss_coef": 0.001, ` + qwen35Defaults + `}`
	f.fixed = map[string][]string{"norm_topk_prob": {"true"}, "decoder_sparse_step": {"1"}}
	maps.Copy(f.fixed, dense.fixed)
	f.read = func(c *Config, file *fields) {
		file.left["intermediate_size"] = []byte("1") // it has no such MLP, so Hidden is the shared expert's
		dense.read(c, file)
		c.Hidden = file.size("shared_expert_intermediate_size", 512)
	}
	f.write = func(c Config) object {
		o := dense.write(c)
		o["shared_expert_intermediate_size"] = c.Hidden
		delete(o, "intermediate_size")
		return o
	}
	f.check = func(c Config) error { return cmp.Or(dense.check(c), c.checkExperts()) }
	f.block = func(b *builder) *Block {
		c, block, mixer, router := b.config, b.preNormBlock(), b.qwen35Mixer(), b.router("mlp.gate")
		router.Normalize = true
		m := b.mixture(router, standardExpertFiles)
		m.shared = b.standardMLP("mlp.shared_expert", c.Hidden, false)
		m.sharedGate = b.projection(c.Width, weights{deviation: c.InitDeviation}, segment{"mlp.shared_expert_gate", 1})
		return block.with(mixer, m)
	}
	families[Qwen35MoE] = f
}

func init() {
	f := qwen35GGUF("qwen35moe")
	maps.Copy(f.names, map[string]string{
		"mlp.shared_expert.gate_proj": "ffn_gate_shexp", "mlp.shared_expert.up_proj": "ffn_up_shexp",
		"mlp.shared_expert.down_proj": "ffn_down_shexp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
	})
	f.more = func(g *ggufModel) {
		describeQwen35(g)
		g.set("expert_shared_feed_forward_length", g.Hidden)
		g.each("ffn_gate_inp_shexp", func(t *ggufTensor) { t.vector = true })
	}
	ggufFamilies[Qwen35MoE] = f
}
