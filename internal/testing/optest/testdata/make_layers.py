"""Writes layers.json.gz, as make_fixtures.py does its file: ops on images, everyday layers, and second derivatives.

Run it in this folder: python make_layers.py
"""

from collections.abc import Callable
from typing import Any

import torch
from make_fixtures import BF16, I64, INF, NAN, case, floats, ints, write
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

MODES = ["nearest", "nearest-exact", "linear", "linear", "cubic", "cubic", "linear", "cubic"]
PAD_MODES = ["zeros", "reflect", "replicate", "circular"]


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, o: dict[str, Any]) -> Tensor:
    padding = "same" if o.get("Same") else o.get("Padding", 0)
    f = getattr(F, f"conv{x.dim() - 2}d")
    return f(x, weight, bias, o.get("Stride", 1), padding, o.get("Dilation", 1), o.get("Groups", 1))


def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, o: dict[str, Any]) -> Tensor:
    f = getattr(F, f"conv_transpose{x.dim() - 2}d")
    sizes = o.get("Stride", 1), o.get("Padding", 0), o.get("OutputPadding", 0)
    return f(x, weight, bias, *sizes, o.get("Groups", 1), o.get("Dilation", 1))


def max_pool(x: Tensor, o: dict[str, Any]) -> Tensor:
    f = getattr(F, f"max_pool{x.dim() - 2}d")
    return f(x, o["Size"], o.get("Stride", o["Size"]), o.get("Padding", 0), o.get("Dilation", 1), o.get("Ceil", False))


def avg_pool(x: Tensor, o: dict[str, Any]) -> Tensor:
    f = getattr(F, f"avg_pool{x.dim() - 2}d")
    return f(x, o["Size"], o.get("Stride", o["Size"]), o.get("Padding", 0), o.get("Ceil", False), "SkipPadding" not in o)


def interpolate(x: Tensor, by: int, *sizes: int) -> Tensor:
    mode = MODES[by] if by < 2 else ["", "bi", "tri"][x.dim() - 3] + MODES[by]
    return F.interpolate(x, sizes, mode=mode, align_corners=None if by < 2 else by in (3, 5), antialias=by > 5)


def images() -> None:
    for shape, weight, options in [
        ((2, 3, 6, 7), (4, 3, 3, 3), {"Padding": [1]}),
        ((1, 4, 8, 7), (6, 2, 3, 2), {"Stride": [2, 3], "Padding": [2, 0], "Dilation": [2, 1], "Groups": 2}),
        ((2, 3, 5, 5), (3, 1, 3, 3), {"Stride": [2], "Padding": [1], "Groups": 3}),
        ((1, 2, 5, 4), (3, 2, 2, 4), {"Same": True}),
        ((2, 4, 3, 3), (2, 4, 1, 1), {}),
        ((2, 2, 11), (3, 2, 4), {"Stride": [2], "Padding": [3], "Dilation": [2]}),
    ]:
        case("Conv", conv, floats(*shape), floats(*weight), floats(weight[0]), options)
    case("Conv", conv, floats(1, 3, 4, 4, dtype=BF16), floats(2, 3, 3, 3, dtype=BF16), None, {})
    for shape, weight, options in [
        ((2, 3, 3, 4), (3, 2, 2, 2), {"Stride": [2]}),
        ((1, 4, 3, 3), (4, 3, 3, 2), {"Stride": [2, 3], "Padding": [1, 0], "OutputPadding": [1, 2], "Groups": 2}),
        ((2, 2, 5), (2, 3, 3), {"Dilation": [2], "Padding": [1], "OutputPadding": [1]}),
    ]:
        bias = floats(weight[1] * options.get("Groups", 1))
        case("ConvTranspose", conv_transpose, floats(*shape), floats(*weight), bias, options)
    x, overlapping = floats(2, 2, 6, 7), {"Size": [3], "Stride": [2], "Padding": [1]}
    for options in [{"Size": [2]}, overlapping | {"Ceil": True}, {"Size": [4, 5], "Stride": [1, 2], "Padding": [2]}]:
        case("MaxPool", max_pool, x.round(), options)
        case("AvgPool", avg_pool, x, options)
    case("AvgPool", avg_pool, x, overlapping | {"SkipPadding": True, "Ceil": True})
    case("AvgPool", avg_pool, torch.tensor([[[1, INF, 2, 3, 4]]]), overlapping)
    case("MaxPool", max_pool, floats(1, 2, 9), {"Size": [3], "Stride": [1], "Padding": [1], "Dilation": [2]})
    case("MaxPool", max_pool, torch.tensor([[[-INF, -INF, 1, NAN, 2, 0]]]), {"Size": [2]})
    case("MaxPool", max_pool, floats(1, 2, 2, 4, 4, dtype=BF16), {"Size": [2]})
    for sizes in [(1, 1), (4, 3), (7, 9)]:
        case("AdaptiveAvgPool", lambda x, *n: F.adaptive_avg_pool2d(x, n), x, *sizes)
        case("AdaptiveMaxPool", lambda x, *n: F.adaptive_max_pool2d(x, n), x.round(), *sizes)
    case("AdaptiveAvgPool", F.adaptive_avg_pool1d, floats(2, 2, 29), 2)
    for by in range(6):
        case("Interpolate", interpolate, floats(1, 2, 3, 7), by, 7, 5)
    case("Interpolate", interpolate, floats(1, 1, 2), 2, 31)


def functions() -> None:
    x = floats(3, 4) * torch.tensor([[1.0], [0.0], [1.0]])
    for p in (1.0, 2.0, 3.0, INF):
        case("Norm", lambda x, p, axis: torch.linalg.vector_norm(x, p, axis), x, p, 1)
    case("Norm", torch.linalg.vector_norm, x, 2.0)
    case("Normalize", lambda x, axis: F.normalize(x, dim=axis), x, -1, exact=True)
    for equation, *shapes in [
        ("bqd,bkd->bqk", (2, 3, 4), (2, 5, 4)),
        ("...ij, ...jk", (2, 1, 2, 3), (4, 3, 2)),
        ("ii", (3, 3)),
        ("iji->ji", (3, 2, 3)),
        ("bA,c", (2, 3), (2,)),
        ("bn,anm,bm->ba", (2, 3), (4, 3, 2), (2, 2)),
        ("ij,ij,k...->i", (3, 1), (3, 4), (2, 2)),
        (",i->i", (), (1,)),
    ]:
        case("Einsum", torch.einsum, equation, *(floats(*shape) for shape in shapes))
    case("Einsum", torch.einsum, "ij,jk", ints(2, 3, dtype=I64), ints(3, 2, dtype=I64))

    def loss(logits: Tensor, targets: Tensor, smoothing: float, weights: list[float] | None) -> Tensor:
        weight = None if weights is None else torch.tensor(weights)
        return F.cross_entropy(logits, targets, weight, label_smoothing=smoothing)

    for targets in (torch.tensor([0, 2, -100, 2, 1]), floats(5, 3).softmax(1)):
        for smoothing, weights in [(0.1, None), (0.0, [0.5, 2, 0.1]), (0.3, [0.5, 2, 0.1])]:
            case("CrossEntropyWith", loss, floats(5, 3), targets, smoothing, weights)


def named(layer: nn.Module, *args: Tensor) -> tuple[Any, ...]:
    """The Go arguments that give a layer its parameters, by PyTorch's names."""
    names, values = zip(*((name, floats(*p.shape, low=-1, high=1)) for name, p in layer.named_parameters()), strict=True)
    return (*args, list(names), *values)


def recurrent(layer: nn.RNNBase, lengths: list[int] | None) -> None:
    def run(x: Tensor, *args: Any) -> Tensor:
        hidden, cell, _, _, names, *values = args
        packed = x if lengths is None else nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
        state = hidden if cell is None else (hidden, cell)
        y, last = functional_call(layer, dict(zip(names, values, strict=True)), (packed, state))
        if lengths is not None:
            y, _ = nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])
        return torch.cat([t.flatten() for t in (y, *(last if isinstance(last, tuple) else [last]))])

    shape = (layer.num_layers * (1 + layer.bidirectional), 3, layer.hidden_size)
    hidden = floats(*shape[:2], layer.proj_size or layer.hidden_size) if lengths else None
    cell = floats(*shape) if lengths and isinstance(layer, nn.LSTM) else None
    options = {"Layers": layer.num_layers, "Bidirectional": layer.bidirectional, "NoBias": not layer.bias}
    options |= {"Projection": layer.proj_size, "ReLU": layer.mode == "RNN_RELU"}
    given = None if lengths is None else torch.tensor(lengths)
    case(type(layer).__name__, run, *named(layer, floats(3, 3, 2), hidden, cell, given, options))


def layers() -> None:
    for kind in (nn.LSTM, nn.GRU):
        recurrent(kind(2, 3, 2, batch_first=True, bidirectional=True), [2, 3, 1])
        recurrent(kind(2, 3, bias=False, batch_first=True), None)
    for width in (None, 4, 3):
        layer = nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True)

        def attend(x: Tensor, memory: Tensor | None, seen: Tensor, names: list[str], *values: Tensor) -> Tensor:
            memory = x if memory is None else memory
            return functional_call(layer, dict(zip(names, values, strict=True)), (x, memory, memory, ~seen))[0]  # noqa: B023

        seen = torch.tensor([[True, True, False], [True, True, True]])
        memory = floats(2, 3, width) if width else None
        case("MultiheadAttention", attend, *named(layer, floats(2, 2 if width else 3, 4), memory, seen))
    for shape, groups in [((2, 6, 3, 2), 2), ((2, 4, 5), 4), ((3, 6), 1)]:
        case("GroupNorm", F.group_norm, floats(*shape) + 3, groups, floats(shape[1]), floats(shape[1]))

    def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        stats = torch.zeros(len(bias)), torch.ones(len(bias))
        trained = F.batch_norm(x, *stats, weight, bias, True)
        return [trained, F.batch_norm(x, *stats, weight, bias), *stats, torch.tensor(1)]

    for shape in [(2, 3, 2, 2), (4, 3), (2, 1, 520)]:
        case("ImageBatchNorm", batch_norm, floats(*shape) + 3, floats(shape[1]), floats(shape[1]))

    def block(x: Tensor, w: Tensor) -> Tensor:
        y = F.conv2d(x, w, padding=1)
        y = torch.cat([F.silu(y) + x, y.flip(3)], 1)[:, 1:4, 1:]
        y = y * y.mean((2, 3), True).sigmoid() - y.amax(1, True) + y.sum(0) / y.square().sum((0, 1, 2))
        return y.flatten(1)

    case("ImageArithmetic", block, floats(2, 2, 4, 3), floats(2, 2, 3, 3))


def attention(x: Tensor, w: Tensor) -> Tensor:
    q, k = x.transpose(1, 2), (x * w).transpose(1, 2)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, k + q, is_causal=True).transpose(1, 2)


def penalties() -> None:
    critics: list[tuple[str, Callable[[Tensor, Tensor], Tensor], tuple[int, ...], tuple[int, ...]]] = [
        ("products", lambda x, w: F.silu(F.gelu(x @ w) @ w.T).tanh(), (3, 4), (4, 2)),
        ("softmax", lambda x, w: (x * w).softmax(1) * x.log_softmax(1), (3, 4), (4,)),
        ("layer norm", lambda x, w: F.layer_norm(x, (4,), w, w) + F.rms_norm(x, (4,), w, 1e-5), (3, 4), (4,)),
        ("cross entropy", lambda x, w: F.cross_entropy(x * w, torch.tensor([1, -100, 3])), (3, 4), (4,)),
        ("attention", attention, (2, 3, 2, 4), (4,)),
        ("conv", lambda x, w: F.conv_transpose2d(F.conv2d(x, w, None, 2, 1).sin(), w), (2, 2, 4, 5), (3, 2, 3, 3)),
        ("pool", lambda x, w: interpolate(F.avg_pool2d(F.max_pool2d(x * w, 2).sin(), 2), 2, 3, 3), (1, 2, 4, 8), (8,)),
        ("image norms", lambda x, w: F.group_norm(F.batch_norm(x, None, None, w, w, True).sin(), 2, w), (2, 4, 3), (4,)),
        ("lookups", lambda x, w: F.normalize((x * w)[[0, 2, 0]].cumsum(1)).amax(0), (3, 4), (4,)),
        ("recomputed", lambda x, w: F.gelu(x @ w).exp(), (3, 4), (4, 2)),
    ]
    for name, critic, shape, weight in critics:

        def penalty(_: str, x: Tensor, w: Tensor) -> Tensor:
            (slope,) = torch.autograd.grad(critic(x, w).sin().sum(), x, create_graph=True)  # noqa: B023
            return slope

        case("Penalty", penalty, name, floats(*shape, low=-1, high=1), floats(*weight, low=-1, high=1))


def padded(x: Tensor, weight: Tensor, _: None, o: dict[str, Any]) -> Tensor:
    settings = o.get("Stride", 1), "same" if o.get("Same") else o["Padding"], o.get("Dilation", 1)
    kind = getattr(nn, f"Conv{x.dim() - 2}d")
    layer = kind(x.shape[1], len(weight), weight.shape[2:], *settings, bias=False, padding_mode=PAD_MODES[o["PadMode"]])
    return functional_call(layer, {"weight": weight}, x)


def volumes_and_padding() -> None:
    options: dict[str, Any] = {"Stride": [2, 1, 2], "Padding": [2, 1, 0], "Dilation": [2, 1, 1], "Groups": 2}
    case("Conv", conv, floats(2, 4, 5, 2, 3), floats(6, 2, 3, 2, 2), floats(6), options)
    options = options | {"OutputPadding": [1, 0, 1]}
    case("ConvTranspose", conv_transpose, floats(2, 4, 3, 3, 2), floats(4, 3, 3, 2, 1), floats(6), options)
    case("Conv", padded, floats(2, 1, 4, 5), floats(2, 1, 3, 4), None, {"Same": True, "PadMode": 1})
    case("Conv", padded, floats(1, 2, 6), floats(2, 2, 3), None, {"Stride": [4], "Padding": [2], "PadMode": 3})
    for mode in (1, 2, 3):
        case("PadWith", lambda x, mode, _, *n: F.pad(x, n, PAD_MODES[mode]), floats(2, 4), mode, -1, 3, 2)


def activations() -> None:
    x = torch.tensor([-90, -4, -3, -1, -1e-4, 0, 0.5, 3, 6, 7, 90])
    simple: dict[str, Callable[[Tensor], Tensor]] = {
        "ReLU6": F.relu6,
        "HardSigmoid": F.hardsigmoid,
        "HardSwish": F.hardswish,
        "Mish": F.mish,
    }
    for name, f in simple.items():
        case(name, f, x)
    case("ELU", F.elu, x, 0.7)
    case("PReLU", F.prelu, floats(2, 3, 2).round(), floats(3))
    case("PReLU", F.prelu, floats(5), floats(1))


def more_layers() -> None:
    def greatest(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
        return x.scatter_reduce(axis, index.expand_as(source), source, "amax")

    case("ScatterMax", greatest, floats(4, 2).round(), 0, ints(9, 1, low=0, high=3, dtype=I64), floats(9, 2).round())
    case("ScatterMax", greatest, torch.full((2, 3), -INF), -1, ints(2, 7, low=0, high=3, dtype=I64), floats(2, 7))
    case("PaddedEmbedding", lambda table, ids: F.embedding(ids, table, 1), floats(3, 2), torch.tensor([[1, 0], [2, 1]]))

    def bare(x: Tensor) -> Tensor:
        normed = F.instance_norm(x) + F.batch_norm(x, None, None, training=True)
        return normed + F.layer_norm(x, (4,)) + F.rms_norm(x, (4,), eps=1e-5)

    case("BareNorms", bare, floats(2, 3, 4))

    def ctc(logits: Tensor, targets: Tensor, lengths: Tensor | None, blank: int) -> Tensor:
        lengths = torch.full((len(logits),), logits.shape[1]) if lengths is None else lengths
        logs, real = logits.log_softmax(2).transpose(0, 1), targets >= 0
        return F.ctc_loss(logs, targets[real], lengths, real.sum(1), blank, zero_infinity=True)

    labels = torch.tensor([[1, 1, 2], [-100, 3, 1], [-100, -100, -100], [2, 2, 2]])
    case("CTC", ctc, floats(4, 5, 4), labels, torch.tensor([5, 3, 2, 4]), 0)
    case("CTC", ctc, floats(2, 3, 3), torch.tensor([[0], [1]]), None, 2)

    for kind, first in [(nn.TransformerEncoderLayer, True), (nn.TransformerDecoderLayer, False)]:
        layer = kind(4, 2, 3, 0.0, F.gelu if first else F.relu, batch_first=True, norm_first=first)

        def run(x: Tensor, memory: Tensor | None, seen: Tensor, names: list[str], *values: Tensor) -> Tensor:
            later = torch.ones(2, 2).triu(1).bool()
            args = (x, None, ~seen) if memory is None else (x, memory, later, None, None, ~seen)
            return functional_call(layer, dict(zip(names, values, strict=True)), args)  # noqa: B023

        seen = torch.tensor([[True, True, False], [True, True, True]])
        x, memory = (floats(2, 3, 4), None) if first else (floats(2, 2, 4), floats(2, 3, 4))
        case("TransformerLayer", run, *named(layer, x, memory, seen))


def variations() -> None:
    recurrent(nn.RNN(2, 3, 2, batch_first=True, bidirectional=True), [2, 3, 1])
    recurrent(nn.RNN(2, 3, nonlinearity="relu", bias=False, batch_first=True), None)
    recurrent(nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, proj_size=2), [3, 1, 2])
    for by in (6, 7):
        case("Interpolate", interpolate, floats(1, 2, 3, 11), by, 7, 4)
        case("Interpolate", interpolate, floats(1, 1, 2, 23), by, 1, 3)
    x = torch.tensor([1e-30, 1e-3, 0.4, 0.99, 1, 1.01, 3, 1e4, 1e15, INF])
    case("Atan", torch.atan, torch.cat([x, -x, torch.tensor([0, NAN])]))


if __name__ == "__main__":
    torch.manual_seed(0)
    images()
    functions()
    layers()
    penalties()
    volumes_and_padding()
    activations()
    more_layers()
    variations()
    write("layers.json.gz")
