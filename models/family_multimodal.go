package models

// wrappers are the multimodal models whose text model loads, by their model_type.
var wrappers = map[string]wrapper{
	"gemma3": {
		architecture: "Gemma3ForConditionalGeneration", text: Gemma3, tied: true,
		passedOver: "final_logit_softcapping",
	},
	"gemma4": {
		architecture: "Gemma4ForConditionalGeneration", text: Gemma4, tied: true,
		placeholders: map[string]int{"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884},
	},
	"mistral3": {
		architecture: "Mistral3ForConditionalGeneration", text: Mistral, others: []Family{Ministral3}, tied: true,
		passedOver: "layer_types",
		absent: `{"hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40, "head_dim": 128, "vocab_size": 131072,
			"rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": null, "tie_word_embeddings": true}`,
	},
	"qwen3_5":     {architecture: "Qwen3_5ForConditionalGeneration", text: Qwen35},
	"qwen3_5_moe": {architecture: "Qwen3_5MoeForConditionalGeneration", text: "qwen3_5_moe_text"},
}
