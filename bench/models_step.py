"""Time a model of bench/models in PyTorch, and print one JSON line.

This is PyTorch at its best: images with their channels last, SDPA attention, the loss inside the compiled region, and
fused AdamW. On a GPU, the next batch crosses from pinned memory beside each step, and the modes that end in "-graph" replay the
whole step as one CUDA graph.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._inductor.cpu_vec_isa import pick_vec_isa


@dataclass
class Task:
    """A model, and its loss on a batch that each step copies from the host."""

    model: nn.Module
    batch: list[Tensor]
    loss: Callable[..., Tensor]


Size = Callable[[int, int], int]  # picks the size for a CPU, or that for a GPU


class Func(nn.Module):
    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.f = f

    def forward(self, x: Tensor) -> Tensor:
        return self.f(x)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def images(batch: int, side: int) -> Tensor:
    return torch.rand(batch, 3, side, side).contiguous(memory_format=torch.channels_last)


def classifier(model: nn.Module, batch: int, side: int) -> Task:
    return Task(model, [images(batch, side), torch.randint(1000, (batch,))], lambda x, y: F.cross_entropy(model(x), y))


def normed_conv(inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = True) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True) if relu else nn.Identity())


def mean_of_image() -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def resnet50(size: Size) -> Task:
    model, inputs = nn.Sequential(normed_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)), 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for i in range(blocks):
            width, stride = 64 << stage, 2 if i == 0 and stage > 0 else 1
            shortcut = normed_conv(inputs, 4 * width, 1, stride, relu=False) if i == 0 else nn.Identity()
            last = normed_conv(width, 4 * width, 1, relu=False)
            body = nn.Sequential(normed_conv(inputs, width, 1), normed_conv(width, width, 3, stride), last)
            model.extend([Residual(body, shortcut), nn.ReLU(inplace=True)])
            inputs = 4 * width
    return classifier(model.extend([mean_of_image(), nn.Linear(inputs, 1000)]), size(8, 128), size(128, 224))


class Level(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(normed_conv(inputs, width, 3), normed_conv(width, width, 3))
        self.inner = Level(width, 2 * width, depth - 1) if depth else None
        if depth:
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.merge = nn.Sequential(normed_conv(2 * width, width, 3), normed_conv(width, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x if self.inner is None else self.merge(torch.cat([x, self.up(self.inner(F.max_pool2d(x, 2)))], 1))


def unet(size: Size) -> Task:
    batch, side, width = size(4, 16), size(96, 256), size(32, 64)
    model = nn.Sequential(Level(3, width, size(3, 4)), nn.Conv2d(width, 8, 1))
    data = [images(batch, side), torch.randint(8, (batch, side, side))]
    return Task(model, data, lambda x, y: F.cross_entropy(model(x), y))


def by_pixel(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(Func(lambda x: x.permute(0, 2, 3, 1)), *layers, Func(lambda x: x.permute(0, 3, 1, 2)))


def convnext(size: Size) -> Task:
    width = size(48, 96)
    model = nn.Sequential(nn.Conv2d(3, width, 4, 4), by_pixel(nn.LayerNorm(width)))
    for stage, blocks in enumerate([1, 1, 3, 1]):
        if stage:
            model.extend([by_pixel(nn.LayerNorm(width)), nn.Conv2d(width, 2 * width, 2, 2)])
            width *= 2
        for _ in range(blocks * size(2, 3)):
            body = nn.Sequential(nn.Conv2d(width, width, 7, 1, 3, groups=width), by_pixel(nn.LayerNorm(width), mlp(width)))
            model.append(Residual(body, nn.Identity()))
    model.extend([mean_of_image(), nn.LayerNorm(width), nn.Linear(width, 1000)])
    return classifier(model, size(8, 128), size(128, 224))


def critic(size: Size) -> Task:
    batch, side, width = size(16, 128), size(32, 64), size(32, 128)
    model = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2))
    for _ in range(2):
        model.extend([nn.Conv2d(width, 2 * width, 4, 2, 1), nn.GroupNorm(1, 2 * width), nn.LeakyReLU(0.2)])
        width *= 2
    model.extend([mean_of_image(), nn.Linear(width, 1)])

    @torch.compiler.disable  # what torch.compile has compiled has no second derivative
    def penalty(x: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (torch.linalg.vector_norm(slope, 2, (1, 2, 3)) - 1).square().mean()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return 10 * penalty(x + (y - x) * torch.rand(batch, 1, 1, 1, device=x.device)) + model(y).mean() - model(x).mean()

    return Task(model, [images(batch, side), images(batch, side)], loss)


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm2, self.mlp, self.rate = nn.LayerNorm(width), nn.LayerNorm(width), mlp(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def attend(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, mask, self.rate).transpose(1, 2).flatten(2))


class VisionTransformer(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token, self.positions = (nn.Parameter(0.02 * torch.randn(n, width)) for n in (1, 197))
        self.encoder = [EncoderLayer(width, 0) for _ in range(depth)]
        self.layers, self.head = nn.ModuleList(self.encoder), nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.token.expand(len(x), 1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1) + self.positions
        for layer in self.encoder:
            x = x + layer.attend(layer.norm1(x))
            x = x + layer.mlp(layer.norm2(x))
        return self.head(x[:, 0])


def vit(size: Size) -> Task:
    return classifier(VisionTransformer(size(256, 768), size(4, 12)), size(4, 128), 224)


def bert(size: Size) -> Task:
    width, batch, length, count = size(256, 768), size(8, 64), size(128, 384), size(8000, 30522)
    words, places, norm, head = nn.Embedding(count, width), nn.Embedding(length, width), nn.LayerNorm(width), nn.Linear(width, 2)
    layers = [EncoderLayer(width, 0.1) for _ in range(size(4, 12))]

    def loss(ids: Tensor, padding: Tensor, classes: Tensor) -> Tensor:
        positions = torch.arange(length, device=ids.device)
        x = F.dropout(norm(words(ids) + places(positions)), 0.1)
        for layer in layers:
            x = layer.norm1(x + F.dropout(layer.attend(x, positions < length - padding), 0.1))
            x = layer.norm2(x + F.dropout(layer.mlp(x), 0.1))
        return F.cross_entropy(head(x[:, 0]), classes)

    data = [torch.randint(count, (batch, length)), torch.randint(length // 2, (batch, 1, 1, 1)), torch.randint(2, (batch,))]
    return Task(nn.ModuleList([words, places, norm, head, *layers]), data, loss)


def lstm(size: Size) -> Task:
    width, shape = size(256, 1024), (size(32, 128), size(50, 100))
    table, layers, head = nn.Embedding(256, width), nn.LSTM(width, width, 2, batch_first=True), nn.Linear(width, 256)

    def loss(ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(head(layers(table(ids))[0]).flatten(0, 1), labels.flatten())

    return Task(nn.ModuleList([table, layers, head]), [torch.randint(256, shape), torch.randint(256, shape)], loss)


class Graph(nn.Module):
    def __init__(self, nodes: int, edges: int, width: int) -> None:
        super().__init__()
        self.layers, self.head = nn.ModuleList(nn.Linear(width, width) for _ in range(3)), nn.Linear(width, 16)
        self.features, self.labels = nn.Buffer(torch.rand(nodes, width)), nn.Buffer(torch.randint(16, (nodes,)))
        self.sources, self.targets = (nn.Buffer(torch.randint(nodes, (edges,))) for _ in range(2))
        self.weights = nn.Buffer(0.1 * torch.rand(edges, 1))

    def forward(self) -> Tensor:
        x: Tensor = self.features
        for layer in self.layers:
            x = layer(x).float()
            x = x.index_add(0, self.targets, x.index_select(0, self.sources) * self.weights).relu()
        return F.cross_entropy(self.head(x), self.labels)


def graph(size: Size) -> Task:
    model = Graph(size(10_000, 100_000), size(200_000, 2_000_000), size(64, 128))
    return Task(model, [], model.forward)


def recommender(size: Size) -> Task:
    rows, width, batch = size(20_000, 500_000), size(32, 64), size(2048, 16384)
    tables = [nn.Embedding(rows, width) for _ in range(16)]
    bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
    top = nn.Sequential(nn.Linear(width + 17 * 17, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1))

    def loss(dense: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        first = bottom(dense)
        vectors = torch.stack([first, *(table(ids[:, i]) for i, table in enumerate(tables))], 1)
        pairs = torch.einsum("bid,bjd->bij", vectors, vectors).flatten(1)
        return F.binary_cross_entropy_with_logits(top(torch.cat([first, pairs], 1)), clicks)

    data = [torch.rand(batch, 13), torch.randint(rows, (batch, 16)), torch.rand(batch, 1)]
    return Task(nn.ModuleList([*tables, bottom, top]), data, loss)


TASKS = {f.__name__: f for f in (resnet50, unet, convnext, critic, vit, bert, lstm, graph, recommender)}


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph, stream=torch.cuda.current_stream()):
        loss = step()

    def replay() -> Tensor:
        cuda_graph.replay()
        return loss

    return replay


def feeder(batch: list[Tensor], on_host: list[Tensor]) -> Callable[[], None]:
    """Return a function that fills the batch. On a GPU it also starts the next one's transfer, as a prefetching loader does."""
    if not any(x.is_cuda for x in batch):
        return lambda: None
    pinned, arrived, side = [x.pin_memory() for x in on_host], [x.clone() for x in batch], torch.cuda.Stream()

    def feed() -> None:
        torch.cuda.current_stream().wait_stream(side)
        for x, ready in zip(batch, arrived, strict=True):
            x.copy_(ready)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for ready, x in zip(arrived, pinned, strict=True):
                ready.copy_(x, non_blocking=True)

    return feed


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    task = TASKS[name](lambda small, large: small if args.device == "cpu" else large)
    model = task.model.to(args.device)
    for p in model.parameters():
        p.data = p.data.contiguous(memory_format=torch.channels_last) if p.dim() == 4 else p.data
    replays, mode = args.mode.endswith("-graph"), args.mode.removesuffix("-graph")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=replays)
    forward = task.loss if mode == "eager" else torch.compile(task.loss, mode=None if mode == "compile" else mode)
    batch = [x.to(args.device) for x in task.batch]
    feed = feeder(batch, task.batch)

    def train() -> Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = forward(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step: Callable[[], Tensor] = train
    times, busy = [], []
    for done in range(args.steps + 3):
        start, used = time.perf_counter(), time.process_time()
        if replays and done == 2:
            step = captured(train)
        feed()
        step().item()
        times.append(time.perf_counter() - start)
        busy.append(time.process_time() - used)
    medians = {"step_ms": 1e3 * statistics.median(times[3:]), "cpu_ms": 1e3 * statistics.median(busy[3:])}
    return {"first_step_s": times[0], **medians, "weights": sum(p.numel() for p in model.parameters())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=TASKS)
    parser.add_argument("--mode", default="eager", choices=["eager", "compile", "reduce-overhead", "eager-graph", "compile-graph"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.mode.endswith("-graph"):
        if args.device != "cuda":
            parser.error(f"{args.mode} needs --device cuda")
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    if args.device == "cpu" and args.mode != "eager" and not pick_vec_isa():
        parser.error("Inductor cannot load vector code here, and would be slow; with conda's PyTorch, put libsleef.so in LD_PRELOAD")
    torch.backends.cudnn.benchmark = True
    for name in args.models:
        print(json.dumps(measure(name, args)), flush=True)


if __name__ == "__main__":
    main()
