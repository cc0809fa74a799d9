"""Time the model of bench/odd in PyTorch, and print one JSON line."""

import argparse
import json
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH, HIDDEN, CLASSES, LAYERS = 1021, 333, 1111, 77, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.mish(self.up(self.norm(x))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="eager", choices=["eager", "compile", "reduce-overhead"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    model = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, CLASSES)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(x).float(), y)

    forward = loss_of if args.mode == "eager" else torch.compile(loss_of, mode=None if args.mode == "compile" else args.mode)
    times = []
    for _ in range(args.steps + 3):
        x, y = torch.randn(ROWS, WIDTH), torch.randint(CLASSES, (ROWS,))
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = forward(x.to(args.device), y.to(args.device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - start)
    print(json.dumps({"first_step_s": times[0], "step_ms": 1e3 * statistics.median(times[3:])}))


if __name__ == "__main__":
    main()
