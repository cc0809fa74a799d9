"""Writes torch.json: what PyTorch's optimizers and schedules do on a small problem. Run it with no arguments."""

import json
import math
from pathlib import Path

import torch
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

SHAPES = {"matrix": [5, 3], "vector": [4], "scalar": [], "sometimes": [2, 2], "never": [3]}
STEPS = 6
GROUP = {"names": ["vector", "scalar"], "lr_scale": 0.25, "weight_decay": 0.0}
# A setting given as a list changes with the step. The steps in "skip" are left out, as by a false StepIf.
CASES = {
    "sgd": {"kind": "sgd", "settings": {"lr": 0.1}},
    "sgd with decay": {"kind": "sgd", "settings": {"lr": 0.1, "weight_decay": 0.2}},
    "momentum": {"kind": "sgd", "settings": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}},
    "nesterov": {"kind": "sgd", "settings": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1}, "nesterov": True},
    "momentum that starts and pauses": {"kind": "sgd", "settings": {"lr": 0.1, "momentum": [0, 0.9, 0.9, 0, 0.5, 0.5]}},
    "sgd with a group, clipping and skips": {
        "kind": "sgd",
        "settings": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
        "group": GROUP,
        "clip": 3.0,
        "skip": [0, 3],
    },
    "adamw": {"kind": "adamw", "settings": {}},
    "adamw with changing settings": {
        "kind": "adamw",
        "settings": {
            "lr": [0.1, 0.0, 1.0, 0.05, 0.02, 0.01],
            "beta1": [0.9, 0.9, 0.5, 0.0, 0.8, 0.8],
            "beta2": [0.95, 0.99, 0.0, 0.9, 0.9, 0.9],
            "eps": [1e-8, 1e-8, 1e-3, 1e-3, 0.1, 1e-8],
            "weight_decay": [0.1, 0.1, 0.0, 0.3, 0.1, 0.1],
        },
    },
    "adamw with betas near one": {"kind": "adamw", "settings": {"lr": 0.1, "beta1": 0.9999, "beta2": 0.999999}},
    "adamw with a group, clipping and skips": {
        "kind": "adamw",
        "settings": {"lr": 0.1, "beta2": 0.95, "weight_decay": 0.1},
        "group": GROUP,
        "clip": 3.0,
        "skip": [0, 3],
    },
    "adam": {"kind": "adam", "settings": {"lr": 0.1, "weight_decay": 0.5}, "group": GROUP},
    "rmsprop": {
        "kind": "rmsprop",
        "settings": {"lr": 0.05, "alpha": 0.9, "eps": 0.01, "momentum": 0.5, "weight_decay": 0.1},
        "group": GROUP,
        "skip": [3],
    },
}
KINDS = {"sgd": SGD, "adamw": AdamW, "adam": Adam, "rmsprop": RMSprop}


def is_used(name, step):
    return step in (2, 3, 5) if name == "sometimes" else name != "never"


def flat(tensors):
    return {name: [float(f"{x:.8g}") for x in t.flatten().tolist()] for name, t in tensors.items()}


def configure(optimizer, case, step):
    now = {key: value[step] if isinstance(value, list) else value for key, value in case["settings"].items()}
    if case["kind"] == "adamw":
        now["betas"] = (float(now.pop("beta1", 0.9)), float(now.pop("beta2", 0.999)))
    for group in optimizer.param_groups:
        group.update(now)
    for group in optimizer.param_groups[1:]:
        group.update(lr=now["lr"] * GROUP["lr_scale"], weight_decay=GROUP["weight_decay"])


def train(case, start, targets):
    params = {name: t.clone().requires_grad_() for name, t in start.items()}
    apart = case.get("group", {}).get("names", [])
    groups = [[p for name, p in params.items() if name not in apart], [params[name] for name in apart]]
    groups = [{"params": group} for group in groups if group]
    optimizer = KINDS[case["kind"]](groups)
    for group in optimizer.param_groups:
        group["nesterov"] = case.get("nesterov", False)
    for step in range(STEPS):
        configure(optimizer, case, step)
        terms = [(p - targets[step][name]).square().sum() for name, p in params.items() if is_used(name, step)]
        (sum(terms) / (1 + step % 3 * 2)).backward()
        norm = torch.nn.utils.clip_grad_norm_(params.values(), case.get("clip", math.inf))
        if step not in case.get("skip", []):
            optimizer.step()
        optimizer.zero_grad()
        yield {"norm": norm.item(), "weights": flat(params)}


def rates(lr, make, steps):
    optimizer = SGD([torch.zeros(1, requires_grad=True)], lr=lr)
    scheduler = make(optimizer)
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def warm_cosine(o):
    parts = [lr_scheduler.LinearLR(o, 0.25, 1, 3), lr_scheduler.CosineAnnealingLR(o, 8, 0.01)]
    return lr_scheduler.SequentialLR(o, parts, [4])


def main():
    torch.manual_seed(0)

    def draw():
        return {name: (torch.randn(shape) * 64).round().double() / 64 for name, shape in SHAPES.items()}

    start, targets = draw(), [draw() for _ in range(STEPS)]
    fixture = {
        "shapes": SHAPES,
        "start": flat(start),
        "targets": [{k: v for k, v in flat(t).items() if is_used(k, step)} for step, t in enumerate(targets)],
        "cases": {
            name: {
                **case,
                "settings": {k: v if isinstance(v, list) else [v] * STEPS for k, v in case["settings"].items()},
                "steps": list(train(case, start, targets)),
            }
            for name, case in CASES.items()
        },
        "schedules": {
            "linear": list(rates(0.5, lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 6), 10)),
            "cosine": list(rates(0.5, lambda o: lr_scheduler.CosineAnnealingLR(o, 8, 0.01), 9)),
            "step decay": list(rates(0.5, lambda o: lr_scheduler.StepLR(o, 3, 0.1), 10)),
            "warm-up": list(rates(0.5, warm_cosine, 13)),
        },
    }
    Path(__file__).with_name("torch.json").write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
