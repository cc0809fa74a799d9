"""Train a model folder with transformers and PyTorch, and print what sherd train and sherd eval should match.

    reference.py BASE EXAMPLES STEPS LR TUNED OUT

Every step takes all the examples, one at a time. OUT gets the weights after the last. TUNED is sherd's own result.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder: str) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{folder}: {report}")
    return model


def mean_loss(model: Any, rows: list[dict[str, list[int]]]) -> torch.Tensor:
    losses = []
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(row["labels"][1:])
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != -100])
    return torch.cat(losses).mean()


def main() -> None:
    base, examples, steps, lr, tuned, out = sys.argv[1:]
    rows = [json.loads(line) for line in Path(examples).read_text().splitlines()]
    model = load(base)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=float(lr), betas=(0.9, 0.95), eps=1e-8)
    losses, norms = [], []
    for _ in range(int(steps)):
        loss = mean_loss(model, rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    ids = AutoTokenizer.from_pretrained(tuned)("hi")["input_ids"]
    print(json.dumps({"losses": losses, "norms": norms, "tuned": mean_loss(load(tuned), rows).item(), "ids": ids}))


if __name__ == "__main__":
    main()
