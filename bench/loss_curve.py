#!/usr/bin/env python3
"""Train GPT-2 in bfloat16 with transformers and with sherd, from the same weights on the same batches, and compare.

    go build -o curve ./bench/curve
    python bench/loss_curve.py --curve ./curve --text "$(go env GOROOT)/src/net" --tokenizer openai-community/gpt2
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WARMUP = 50
PEAK_LR = 2e-4


def draw_batches(args: argparse.Namespace) -> torch.Tensor:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.tokenizer)
    texts = [path.read_text(errors="replace") for path in sorted(args.text.rglob("*.go"))]
    tokens = torch.tensor([token for ids in tokenizer(texts, verbose=False)["input_ids"] for token in ids])
    starts = torch.randint(len(tokens) - args.seq, (args.steps, args.batch, 1))
    return tokens[starts + torch.arange(args.seq + 1)]


def learning_rate(step: int) -> float:
    return PEAK_LR * min(1, (step + 1) / WARMUP)


def train_with_torch(model: GPT2LMHeadModel, batches: torch.Tensor, device: str) -> list[float]:
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = []
    for step, rows in enumerate(batches.to(device)):
        optimizer.param_groups[0]["lr"] = learning_rate(step)
        with torch.autocast(device, torch.bfloat16):
            logits = model(rows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def largest_gap(name: str, losses: list[float], reference: list[float]) -> float:
    gaps = [abs(loss / wanted - 1) for loss, wanted in zip(losses, reference, strict=True)]
    worst = max(gaps)
    print(f"{name}: at most {worst:.2%} off, at step {gaps.index(worst) + 1}; {sum(gaps) / len(gaps):.2%} on average")
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--curve", required=True, help="the binary of bench/curve")
    parser.add_argument("--text", required=True, type=Path, help="a folder of Go files")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--device", default="cuda")
    for name, default in (("steps", 300), ("batch", 16), ("seq", 1024)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    torch.manual_seed(0)
    batches = draw_batches(args)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50304, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False))
    lines = (json.dumps({"LR": learning_rate(step), "Rows": rows.tolist()}) for step, rows in enumerate(batches))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        command = [args.curve, "-device", args.device, "-model", folder]
        done = subprocess.run(command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True)
    ours = [float(line) for line in done.stdout.split()]
    # PyTorch's own runs differ by rounding too, and training amplifies that.
    theirs, again = (train_with_torch(copy.deepcopy(model), batches, args.device) for _ in range(2))

    for step in (*range(0, args.steps - 1, 50), args.steps - 1):
        print(f"step {step + 1}: sherd {ours[step]:.4f}, PyTorch {theirs[step]:.4f}")
    largest_gap("PyTorch's second run", again, theirs)
    return 0 if largest_gap("sherd", ours, theirs) <= 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
