"""Writes files with torch.save, and in torch/want.safetensors the tensors that they hold."""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

OUT = Path(__file__).parent / "torch"


def main() -> None:
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 2), torch.nn.BatchNorm2d(2)).to(memory_format=torch.channels_last)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    base, tagged = torch.randn(5, 7), torch.nn.Parameter(torch.randn(2))
    tagged.note = "an attribute"
    views = {
        "whole": base,
        "turned": base.T,
        "rows": base[2:4],
        "part": base[1::2, 2:5],
        "repeated": torch.arange(3).expand(2, 3),
        "empty": base[:0],
        "half": base.half(),
        "brain": base.bfloat16().T,
        "double": base[0].double(),
        "bools": base > 0,
        "tagged": tagged,
    }
    contents = {
        "state": model.state_dict(),
        "module": model,
        "views": views,
        "nested": {-7: [None, (base[4, 6],)]},
        "others": [argparse.Namespace(lr=0.1), np.float32(1), np.ones(2), 2**70, b"\xff", {1}, torch.float16, print],
    }
    want = {f"{key}.{name}": t for key in ("state", "module") for name, t in model.state_dict().items()}
    want |= {f"views.{name}": t for name, t in views.items()} | {"nested.-7.1.0": base[4, 6]}
    torch.save(contents, OUT / "stream.pth", _use_new_zipfile_serialization=False)
    torch.save(contents, OUT / "archive.pth")
    torch.save(contents, OUT / "protocol5.pth", pickle_protocol=5)
    save_file({name: t.detach().contiguous().clone() for name, t in want.items()}, OUT / "want.safetensors")
    torch.save({"codes": torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn)}, OUT / "fp8.pth")
    torch.save({"graph": torch.eye(2).to_sparse()}, OUT / "sparse.pth")


if __name__ == "__main__":
    main()
