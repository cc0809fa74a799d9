"""Writes fp8.json.gz: PyTorch's casts to float8, and a linear layer whose roundings they do.

Run it in this folder: python make_fp8.py
"""

import make_fixtures as base
import torch
from make_fixtures import cases
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    most = torch.finfo(dtype).max
    return x.float().clamp(-most, most).to(dtype).double()


def by_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = 464 if dtype == E4M3 else 57344
    scales = (x.double().abs().amax(1, keepdim=True) / limit).log2().ceil().clamp(min=-96).exp2()
    return rounded(x.double() / scales, dtype), scales


def record(call: str, args: list[Tensor], results: list[Tensor]) -> None:
    cases.append({"call": call, "args": [base.encode(x) for x in args], "results": [base.encode(x.float()) for x in results]})


def casts() -> None:
    for name, dtype in (("float8_e4m3", E4M3), ("float8_e5m2", E5M2)):
        levels = torch.arange(128, dtype=torch.uint8).view(dtype).float()
        levels = levels[levels.isfinite()]
        ties = (levels[1:] + levels[:-1]) / 2
        beside = [ties.nextafter(torch.tensor(end)) for end in (0.0, torch.inf)]
        x = torch.cat([levels, ties, *beside, torch.tensor([1e-45, 464, 465, 61440, 1e30, torch.inf, torch.nan])])
        x = torch.cat([x, -x])
        record(name, [x], [rounded(x, dtype)])


def draw(rows: int, columns: int, spread: float) -> Tensor:
    """Rows and elements of very different sizes, so that some underflow, and a row of zeros."""
    x = torch.randn(rows, columns) * (spread * torch.randn(rows, 1) + 2 * torch.randn(rows, columns)).exp()
    x[3] = 0
    return x.bfloat16()


def linear() -> None:
    x, w, dy = draw(21, 48, 4), draw(32, 48, 3), draw(21, 32, 4)
    (qx, sx), (qw, sw), (qy, sy) = by_rows(x, E4M3), by_rows(w, E4M3), by_rows(dy, E5M2)
    y = (qx * sx) @ (qw * sw).T
    dx = (qy * sy) @ (rounded(qw * sw / sw.max(), E4M3) * sw.max())
    terms = sx * sy
    dw = (rounded(qy * terms / terms.max(), E5M2) * terms.max()).T @ qx
    record("linear", [x, w, dy], [y, dx, dw, dy.double().T @ x.double()])


if __name__ == "__main__":
    torch.manual_seed(0)
    casts()
    linear()
    base.write("fp8.json.gz")
