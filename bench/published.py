"""Compares the predictions of `sherd plan` with other frameworks' published runs, as a table for docs/planning.md.

    python bench/published.py [--sherd PROGRAM] [TEXT ...]

Each TEXT picks the runs whose row of published.csv has it. All of them take about seven minutes of one core.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from pathlib import Path

LEAST, MOST = 0.75, 1.35


def decoder(
    family: str, vocabulary: int, width: int, hidden: int, layers: int, heads: int, kv_heads: int, **more: object
) -> dict[str, object]:
    return {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 262144,
        **more,
    }


def mpt(width: int, layers: int, heads: int, positions: int = 2048) -> dict[str, object]:
    """MPT has the blocks of GPT-2."""
    sizes = {"vocab_size": 50368, "n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": positions}
    return {"model_type": "gpt2", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, **sizes}


QWEN_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
MOONLIGHT_EXPERTS = {
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
MODELS = {
    "Llama 8B": decoder("llama", 128256, 4096, 14336, 32, 32, 8),
    "Llama 70B": decoder("llama", 128256, 8192, 28672, 80, 64, 8),
    "Llama 405B": decoder("llama", 128256, 16384, 53248, 126, 128, 8),
    "Qwen2.5 0.5B": decoder("qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "Qwen2.5 1.5B": decoder("qwen2", 151936, 1536, 8960, 28, 12, 2, tie_word_embeddings=True),
    "Qwen2.5 3B": decoder("qwen2", 151936, 2048, 11008, 36, 16, 2, tie_word_embeddings=True),
    "Qwen2.5 7B": decoder("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Qwen2.5 32B": decoder("qwen2", 152064, 5120, 27648, 64, 40, 8),
    "Qwen3 30B-A3B": decoder("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, moe_intermediate_size=768, **QWEN_EXPERTS),
    "Qwen3 235B-A22B": decoder("qwen3_moe", 151936, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **QWEN_EXPERTS),
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "Moonlight 16B-A3B": decoder("deepseek_v3", 163840, 2048, 11264, 27, 16, 16, q_lora_rank=None, **MOONLIGHT_EXPERTS),
    "gpt-oss 120B": {"model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128},
    "gpt-oss 20B": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "MPT 1B": mpt(2048, 24, 16),
    "MPT 7B": mpt(4096, 32, 32),
    "MPT 7B for 64k": mpt(4096, 32, 32, 65536),
    "MPT 13B": mpt(5120, 40, 40, 4096),
    "MPT 70B": mpt(8192, 80, 64),
}


def ratio(sherd: str, run: dict[str, str]) -> str:
    """Returns the predicted speed over the published one, in bold if it misses the aim, or else why there is no plan."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(MODELS[run["model"]]))
        command = [sherd, "plan", "--json", "--model", str(config), "--hardware", run["hardware"], *run["flags"].split()]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        return f"**{result.stderr.strip().splitlines()[-1]}**"
    plan = json.loads(result.stdout)
    value = plan["tokens_per_s"] / plan["world"] / float(run["tokens_per_s_per_card"])
    return f"{value:.2f}" if LEAST <= value <= MOST else f"**{value:.2f}**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sherd", default="sherd", help="the command")
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    args = parser.parse_args()
    print("| Run | Flags | Published | Ratio |\n| --- | --- | --- | --- |")
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        for run in csv.DictReader(file):
            if args.texts and not any(text in ",".join(run.values()) for text in args.texts):
                continue
            card = "" if run["hardware"] == "h100" else f" on `{run['hardware']}`"
            speed = f"{float(run['tokens_per_s_per_card']):,.0f}"
            print(
                f"| {run['framework']}, {run['model']}{card} | `{run['flags']}` | {speed} | {ratio(args.sherd, run)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
