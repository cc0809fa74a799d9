"""Write tiny random checkpoints into checkpoints/, each with what transformers computes from it.

Usage: make_fixtures.py [NAME...]. With no name it writes them all.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from check_exports import load
from families import CASES as FAMILIES
from families import VOCAB, config_of
from oracle import random_model, save_gradients
from safetensors.torch import load_file, save_file

GPT2 = {"model_type": "gpt2", "n_embd": 12, "n_layer": 2, "n_head": 3, "n_positions": 40}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
# Grouped heads that are together wider than the model, with enough pairs for every band of a rotary blend.
GROUPED = LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}


@dataclass
class Case:
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32
    # Keep config.json as it is given here, in the form of transformers 4 with most fields left to their defaults.
    version4: bool = False
    save: dict[str, Any] = field(default_factory=dict)


CASES = {
    "gpt2": Case(GPT2),
    "gpt2-old": Case(GPT2 | {"n_ctx": 40, "summary_type": "cls_index"}, torch.float16, version4=True),
    "gpt2-variants": Case(
        GPT2
        | {"n_inner": 7, "activation_function": "relu", "tie_word_embeddings": False, "layer_norm_epsilon": 0.01}
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    ),
    "llama": Case(LLAMA | {"pad_token_id": 3}, save={"max_shard_size": "4KB"}),
    "llama-biases": Case(
        LLAMA
        | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 1}
        | {"rms_norm_eps": 0.01, "rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        torch.float16,
        version4=True,
    ),
    "llama-dynamic": Case(LLAMA | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3": Case(
        GROUPED | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0} | LLAMA3},
        torch.bfloat16,
    ),
    "llama3-old": Case(
        GROUPED | {"rope_theta": 300.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}, torch.bfloat16, version4=True
    ),
    "mistral": Case(GROUPED | {"model_type": "mistral", "sliding_window": 5, "pad_token_id": 3}, torch.bfloat16),
    "mistral-mixed": Case(
        LLAMA
        | {"model_type": "mistral", "num_key_value_heads": 1, "head_dim": 4, "rope_theta": 40.0}
        | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        torch.bfloat16,
        version4=True,
    ),
    "qwen2": Case(
        LLAMA
        | {"model_type": "qwen2", "num_key_value_heads": 1, "sliding_window": 4, "use_sliding_window": False}
        | {"max_window_layers": 0, "rope_theta": 30.0, "rope_scaling": {"type": "yarn"} | YARN},
        torch.bfloat16,
        version4=True,
    ),
    "qwen2-window": Case(
        LLAMA
        | {"model_type": "qwen2", "num_key_value_heads": 2}
        | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    ),
    "qwen3": Case(GROUPED | {"model_type": "qwen3", "tie_word_embeddings": True, "pad_token_id": 0}, torch.bfloat16),
    "qwen3-yarn": Case(
        GROUPED
        | {"model_type": "qwen3", "attention_bias": True}
        | {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 20.0, "beta_fast": 2.0, "beta_slow": 0.5}
            | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
            | YARN
        },
        torch.bfloat16,
    ),
}
CASES = {name: Case(config_of(name, 0), torch.bfloat16) for name in FAMILIES if "text_config" not in config_of(name, 0)} | CASES
# Gemma norms what each layer adds. At these widths that magnifies rounding up to fortyfold, unless epsilon outweighs a small
# result. With whole matrices, transformers' own gradients in bfloat16 are off by up to 36%, and with these by about 1%.
SHRUNK = {"gemma2": 0.5, "gemma3_text": 0.25, "gemma4_text": 0.25, "gemma4_experts": 0.25}


def write_checkpoint(folder: Path, case: Case) -> None:
    fields = case.config | {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": None}
    model = random_model(fields)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "embed" not in name:
            weight.data.mul_(SHRUNK.get(folder.name, 1))
    model.to(case.dtype).save_pretrained(folder, **case.save)
    (folder / "generation_config.json").unlink()
    if case.version4:
        (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def add_quirks(folder: Path) -> None:
    """Store two checkpoints as published ones are: bare names with masks, and a tied weight twice."""
    path = folder / "model.safetensors"
    if folder.name == "gpt2-old":
        tensors = {name.removeprefix("transformer."): t for name, t in load_file(path).items()}
        save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}, path, {"format": "pt"})
    if folder.name == "qwen3":
        tensors = load_file(path)
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path, {"format": "pt"})


def write_expected(folder: Path) -> None:
    model = load(folder)
    ids = torch.randint(VOCAB, (2, 20))
    ids[0, 5], ids[1, 2] = 3, 0  # the pad tokens
    out = model(ids, labels=ids)
    out.loss.backward()
    with tempfile.TemporaryDirectory() as scratch:
        save_gradients(model, Path(scratch))
        shutil.copyfile(Path(scratch) / "model.safetensors", folder / "gradients.safetensors")
    text = ids[:1, :5]
    for _ in range(12):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], dim=1)
    results = {"ids": ids.float(), "logits": out.logits.detach(), "greedy": text[0, 5:].float()}
    save_file(results, folder / "results.safetensors")


def main() -> None:
    for name in sys.argv[1:] or CASES:
        folder = Path(__file__).parent / "checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(0)
        write_checkpoint(folder, CASES[name])
        add_quirks(folder)
        write_expected(folder)


if __name__ == "__main__":
    main()
