"""Writes what two published models give in PyTorch, before and after three steps. It needs timm and transformers.

Run it in this folder: python make_published.py
"""

import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import ViTForImageClassification


def images(count: int) -> Tensor:
    at = torch.arange(count * 3 * 224 * 224, dtype=torch.float64)
    return ((at * at * 1e-6).sin() + (at * 0.01).cos()).float().reshape(count, 3, 224, 224)


def rounded(x: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in x.flatten().tolist()]


def record(model: nn.Module, logits: Callable[[Tensor], Tensor], stored: Callable[[], dict[str, Tensor]], count: int) -> Any:
    x, classes = images(count), torch.arange(count) * 300
    start = {key: value.double().clone() for key, value in stored().items()}
    model.eval()
    before = logits(x[:1]).detach()
    model.train()
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), []
    for _ in range(3):
        loss = nn.functional.cross_entropy(logits(x), classes, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    changes = {}
    for key, value in stored().items():
        change = (value.double() - start[key]).flatten()
        changes[key] = rounded(torch.stack([change.norm(), change @ torch.arange(len(change)).double().sin()]))
    return {"Images": count, "Logits": rounded(before), "Losses": losses, "Changes": changes}


def resnet() -> Any:
    """Rounding moves some inputs across a ReLU's corner. So this also measures how far float32 strays from float64."""
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    precise = copy.deepcopy(model).double()
    usual, exact = record(model, model, model.state_dict, 3), record(precise, lambda x: precise(x.double()), precise.state_dict, 3)
    pairs = [(usual["Changes"][key], change) for key, change in exact["Changes"].items()]
    return exact | {"Logits": usual["Logits"], "Stray": max(max(abs(x[0] - y[0]), abs(x[1] - y[1])) / y[0] for x, y in pairs)}


def smooth_resnet() -> Any:
    """The same weights in a network with no corners."""
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, act_layer="gelu")
    model.maxpool = nn.AvgPool2d(3, 2, 1)
    return record(model, model, model.state_dict, 3)


def vit() -> Any:
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    def saved() -> dict[str, Tensor]:
        """Files have other names than the model."""
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return {key: value.clone() for key, value in load_file(f"{folder}/model.safetensors").items()}

    return record(model, lambda x: model(x).logits, saved, 2)


if __name__ == "__main__":
    for make in (resnet, smooth_resnet, vit):
        Path(f"{make.__name__}.json").write_text(json.dumps(make()))
