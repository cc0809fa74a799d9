package models

import (
	"fmt"
	"math"

	"github.com/sherd-ml/sherd"
)

// GPTOSS has sinks in its attention, a window in every other layer, and experts with biases and a clamped activation.
const GPTOSS Family = "gpt_oss"

type gptOSSSettings struct{ routedSettings }

func (s gptOSSSettings) experts(c Config) Experts { return s.withHidden(c.Hidden) }

// gptOSSLimit clamps the experts' activation.
const gptOSSLimit = 7.0

func init() {
	families[GPTOSS] = family{
		architecture: "GptOssForCausalLM",
		defaults: `{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
			"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
			"num_experts_per_tok": 4, "router_aux_loss_coef": 0.001, "rope_theta": 150000.0, "rope_parameters": {"rope_type": "yarn",
			"factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": false, "original_max_position_embeddings": 4096}}`,
		own:   gptOSSSettings{},
		inert: "experts_per_token initial_context_length",
		fixed: map[string][]string{"swiglu_limit": {fmt.Sprint(gptOSSLimit)}},
		read: func(c *Config, f *fields) {
			delete(f.left, "hidden_act") // it has only its own
			c.takeStandard(f, standardSizes{})
			c.AttentionBias = take(f, "attention_bias", true)
			c.takeWindows(f, takeWindowSize(f, 128), allButEvery(2))
			s := own[gptOSSSettings](*c)
			s.settleCount(f, 128)
			c.own = s
		},
		write: func(c Config) object {
			o := c.standardJSON(c.windowsJSON(), object{"attention_bias": c.AttentionBias})
			if c.Rotary.Kind == "" { // for which null would mean its usual kind
				o["rope_scaling"] = object{"rope_type": "default"}
			}
			return o
		},
		settings: []string{"Rotary", "Windows", "AttentionBias"},
		check: func(c Config) error {
			if c.Activation != "silu" {
				return fmt.Errorf("the family %s has no setting Activation", c.Family)
			}
			return c.checkExperts()
		},
		files: standardFiles,
		norm:  rmsNorm,
		block: gptOSSBlock,
	}
}

func init() {
	ggufFamilies[GPTOSS] = ggufFamily{
		architecture: "gpt-oss", needsHead: true, windows: periodicWindows, alternatingGates: true,
		names:  map[string]string{"post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks", "mlp.router": "ffn_gate_inp"},
		biases: qkvBiases + "attn_output ffn_gate_inp ffn_gate_up_exps ffn_down_exps",
		more: func(g *ggufModel) {
			if !g.AttentionBias {
				g.refuse("attention_bias false")
			}
		},
	}
}

func gptOSSBlock(b *builder) *Block {
	c, count, block := b.config, b.config.Experts().Count, b.preNormBlock()
	param := func(name string, init sherd.Init, dims ...int) *sherd.Param {
		return b.named(name, sherd.NewParam(b.session, init, dims...))
	}
	a := b.standardAttention(biases{qkv: c.AttentionBias, out: c.AttentionBias})
	a.sinks = param("self_attn.sinks", sherd.Normal(c.InitDeviation), c.Heads)
	router := b.router("mlp.router")
	router.Bias, router.Normalize = param("mlp.router.bias", sherd.Normal(c.InitDeviation), count), true
	m := b.mixture(router, expertFiles{name: "mlp.experts", transposed: true})
	m.experts.UpBias = param("mlp.experts.gate_up_proj_bias", sherd.Init{}, count, 2*c.Hidden)
	m.experts.DownBias = param("mlp.experts.down_proj_bias", sherd.Init{}, count, c.Width)
	m.experts.Activation, m.experts.interleaved = gptOSSActivation, true
	return block.with(a, m)
}

// gptOSSActivation takes rows in which gates and values alternate.
func gptOSSActivation(h *sherd.Tensor) *sherd.Tensor {
	const steepness = 1.702
	pairs := h.Reshape(h.Dim(0), -1, 2)
	gate, value := pairs.At(2, 0).Cast(sherd.Float32), pairs.At(2, 1).Cast(sherd.Float32)
	gate = gate.Clamp(math.Inf(-1), gptOSSLimit)
	return gate.Mul(gate.MulScalar(steepness).Sigmoid()).Mul(value.Clamp(-gptOSSLimit, gptOSSLimit).AddScalar(1))
}
