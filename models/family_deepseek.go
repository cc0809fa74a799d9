package models

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"strconv"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/engine"
	"github.com/sherd-ml/sherd/nn"
)

// DeepSeekV3 has latent attention, and after its first layers a shared expert beside experts in groups. Its HeadSize is the
// part of a head that has rotary positions.
const DeepSeekV3 Family = "deepseek_v3"

type deepSeekSettings struct {
	DenseLayers  int     `json:"first_k_dense_replace"`
	Count        int     `json:"n_routed_experts"`
	Shared       int     `json:"n_shared_experts"`
	Hidden       int     `json:"moe_intermediate_size"`
	Active       int     `json:"num_experts_per_tok"`
	Groups       int     `json:"n_group"`
	ActiveGroups int     `json:"topk_group"`
	Normalize    bool    `json:"norm_topk_prob"`
	Scale        float64 `json:"routed_scaling_factor" want:"positive"`

	Latent      int     `json:"kv_lora_rank"`
	QueryLatent int     `json:"q_lora_rank"` // null for none
	Plain       int     `json:"qk_nope_head_dim"`
	Value       int     `json:"v_head_dim"`
	Interleaved bool    `json:"rope_interleave"`
	ScoreGrowth float64 `json:"rope.mscale_all_dim"`
}

func (s deepSeekSettings) experts(c Config) Experts {
	if s.DenseLayers >= c.Layers {
		return Experts{}
	}
	return Experts{Count: s.Count, Active: s.Active, Hidden: s.Hidden, Groups: s.Groups, ActiveGroups: s.ActiveGroups}
}

func init() {
	files := standardFiles
	files.unused = isUnusedInDeepSeek
	families[DeepSeekV3] = family{
		architecture: "DeepseekV3ForCausalLM",
		defaults: `{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
			"num_attention_heads": 128, "max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": 1, "first_k_dense_replace": 3,
			"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "num_experts_per_tok": 8, "n_group": 8,
			"topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "q_lora_rank": 1536,
			"qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": true}`,
		own:           deepSeekSettings{},
		inert:         "aux_loss_alpha ep_size num_mtp_layers num_nextn_predict_layers seq_aux",
		fixed:         map[string][]string{"scoring_func": {`"sigmoid"`}, "topk_method": {`"noaux_tc"`}, "moe_layer_freq": {"1"}},
		hadRemoteCode: true,
		read:          readDeepSeek,
		write: func(c Config) object {
			return c.standardJSON(object{"attention_bias": c.AttentionBias, "qk_rope_head_dim": c.HeadSize})
		},
		settings: []string{"Rotary", "AttentionBias"},
		check:    checkDeepSeek,
		files:    files,
		norm:     rmsNorm,
		block:    deepSeekBlock,
	}
}

func readDeepSeek(c *Config, f *fields) {
	turned := f.size("qk_rope_head_dim", 64)
	c.takeStandard(f, standardSizes{headSize: turned})
	c.AttentionBias = take(f, "attention_bias", false)
	if c.HeadSize != turned {
		f.fail("head_dim", "is %d, but must be qk_rope_head_dim, which is %d", c.HeadSize, turned)
	}
	if whole := turned + own[deepSeekSettings](*c).Plain; take(f, "qk_head_dim", whole) != whole {
		f.fail("qk_head_dim", "must be the sum of qk_nope_head_dim and qk_rope_head_dim, which is %d", whole)
	}
	c.KVHeads = min(c.KVHeads, c.Heads) // transformers saves its default, which is for 128 heads, and does not use it
}

func checkDeepSeek(c Config) error {
	s := own[deepSeekSettings](c)
	if c.KVHeads != c.Heads {
		return fmt.Errorf("num_key_value_heads is %d, but latent attention has a key for each of the %d heads", c.KVHeads, c.Heads)
	}
	err := cmp.Or(checkSize("kv_lora_rank", s.Latent, mostWidth), checkSize("q_lora_rank", cmp.Or(s.QueryLatent, 1), mostWidth),
		checkSize("qk_nope_head_dim", s.Plain, mostLayers), checkSize("v_head_dim", s.Value, mostLayers))
	if err != nil || s.DenseLayers >= c.Layers {
		return err
	}
	if s.Groups < 1 || s.Count%s.Groups != 0 || s.ActiveGroups < 1 || s.ActiveGroups > s.Groups || s.Active > s.Count/s.Groups*s.ActiveGroups {
		err = fmt.Errorf("n_group is %d and topk_group %d, but they must divide the %d experts equally and leave a token its %d",
			s.Groups, s.ActiveGroups, s.Count, s.Active)
	}
	return cmp.Or(c.checkExperts(), err, checkSize("n_shared_experts", cmp.Or(s.Shared, 1), mostWidth/max(s.Hidden, 1)))
}

var blockName = regexp.MustCompile(`layers\.(\d+)\.(mlp\.shared_experts\.)?`)

// isUnusedInDeepSeek matches the block after the last, which predicts one more token, and the empty tensors of no shared expert.
func isUnusedInDeepSeek(c Config, name string) bool {
	match := blockName.FindStringSubmatch(name)
	if match == nil {
		return false
	}
	layer, err := strconv.Atoi(match[1])
	predicts := string(c.carried["num_nextn_predict_layers"]) != "0"
	return err == nil && layer == c.Layers && predicts || match[2] != "" && own[deepSeekSettings](c).Shared == 0
}

func deepSeekBlock(b *builder) *Block {
	c, s, block := b.config, own[deepSeekSettings](b.config), b.preNormBlock()
	a := b.latentAttention(nn.LatentSizes{
		Width: c.Width, Heads: c.Heads, Latent: s.Latent, QueryLatent: s.QueryLatent, Plain: s.Plain, Rotary: c.HeadSize, Value: s.Value,
	})
	a.interleaved = s.Interleaved
	if c.Rotary.Kind != "" && c.Rotary.Factor > 1 && s.ScoreGrowth != 0 {
		growth := 1 + 0.1*s.ScoreGrowth*math.Log(c.Rotary.Factor)
		a.scale = growth * growth / math.Sqrt(float64(s.Plain+c.HeadSize))
	}
	if b.layer < s.DenseLayers {
		return block.with(a, b.standardMLP("mlp", c.Hidden, false))
	}
	r := b.router("mlp.gate")
	r.Sigmoid, r.Normalize, r.Scale, r.Groups, r.ActiveGroups = true, s.Normalize, s.Scale, s.Groups, s.ActiveGroups
	r.Correction = b.constant("mlp.gate.e_score_correction_bias", sherd.Init{}, s.Count)
	bridge.Param(r.Correction).Reading = engine.ReadExactly
	m := b.mixture(r, standardExpertFiles)
	if s.Shared > 0 {
		m.shared = b.standardMLP("mlp.shared_experts", s.Shared*s.Hidden, false)
	}
	return block.with(a, m)
}
