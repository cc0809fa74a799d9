"""Compares the predictions of `sherd plan` with other frameworks' published runs, as a table for docs/planning.md.

    python bench/published.py [--sherd PROGRAM] [TEXT ...]

Each TEXT picks the runs whose row of published.csv has it. All of them take about four minutes of one core.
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


def mpt(width: int, layers: int, heads: int) -> dict[str, object]:
    """MPT has the blocks of GPT-2."""
    sizes = {"vocab_size": 50368, "n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": 2048}
    return {"model_type": "gpt2", "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, **sizes}


QWEN_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
MODELS = {
    "Llama 8B": decoder("llama", 128256, 4096, 14336, 32, 32, 8),
    "Llama 70B": decoder("llama", 128256, 8192, 28672, 80, 64, 8),
    "Llama 405B": decoder("llama", 128256, 16384, 53248, 126, 128, 8),
    "Qwen2.5 1.5B": decoder("qwen2", 151936, 1536, 8960, 28, 12, 2, tie_word_embeddings=True),
    "Qwen2.5 3B": decoder("qwen2", 151936, 2048, 11008, 36, 16, 2, tie_word_embeddings=True),
    "Qwen2.5 32B": decoder("qwen2", 152064, 5120, 27648, 64, 40, 8),
    "Qwen3 30B-A3B": decoder("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, moe_intermediate_size=768, **QWEN_EXPERTS),
    "Qwen3 235B-A22B": decoder("qwen3_moe", 151936, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **QWEN_EXPERTS),
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
    "gpt-oss 20B": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "MPT 1B": mpt(2048, 24, 16),
    "MPT 7B": mpt(4096, 32, 32),
    "MPT 70B": mpt(8192, 80, 64),
}


def ratio(sherd: str, run: dict[str, str], hardware: str) -> str:
    """Returns the predicted speed over the published one, in bold if it misses the aim, or else why there is no plan."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(MODELS[run["model"]]))
        command = [sherd, "plan", "--json", "--model", str(config), "--hardware", hardware, *run["flags"].split()]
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
    print("| Run | Flags | Published | Ratio | On its own card |\n| --- | --- | --- | --- | --- |")
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        for run in csv.DictReader(file):
            if args.texts and not any(text in ",".join(run.values()) for text in args.texts):
                continue
            plain = ratio(args.sherd, run, run["hardware"].removesuffix("-500w"))
            own = ratio(args.sherd, run, run["hardware"]) if run["hardware"].endswith("-500w") else ""
            name = f"{run['framework']}, {run['model']}" + (" on H200" if run["hardware"] == "h200" else "")
            print(f"| {name} | `{run['flags']}` | {float(run['tokens_per_s_per_card']):,.0f} | {plain} | {own} |", flush=True)


if __name__ == "__main__":
    main()
