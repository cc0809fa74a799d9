#!/usr/bin/env python3
"""Time one PyTorch training step on the benchmark workloads and print one JSON line.

The step is forward, mean cross-entropy, backward, gradient clipping at 1.0 and fused AdamW,
on random tokens, with float32 master weights. This is PyTorch at its best: SDPA attention,
the loss inside the compiled region, and a vocabulary padded to a multiple of 64.

    torch_step.py small --mode compile
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 torch_step.py small --parallel fsdp
"""

import argparse
import json
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from workloads import WORKLOADS, Workload


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w = w
        self.llama = w.family == "llama"
        norm = nn.RMSNorm if self.llama else nn.LayerNorm
        self.head = w.dim // w.heads
        self.norm1, self.norm2 = norm(w.dim, eps=1e-5), norm(w.dim, eps=1e-5)
        self.qkv = nn.Linear(w.dim, (w.heads + 2 * w.kv_heads) * self.head, bias=not self.llama)
        self.out = nn.Linear(w.dim, w.dim, bias=not self.llama)
        self.up = nn.Linear(w.dim, w.hidden * (2 if self.llama else 1), bias=not self.llama)
        self.down = nn.Linear(w.hidden, w.dim, bias=not self.llama)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        w = self.w
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = qkv.split([w.heads, w.kv_heads, w.kv_heads], dim=1)
        if self.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=w.heads != w.kv_heads)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = self.up(self.norm2(x))
        if self.llama:
            gate, value = h.chunk(2, dim=-1)
            return x + self.down(F.silu(gate) * value)
        return x + self.down(F.gelu(h, approximate="tanh"))


class Model(nn.Module):
    def __init__(self, w: Workload, length: int) -> None:
        super().__init__()
        llama = w.family == "llama"
        self.embed = nn.Embedding(w.vocab, w.dim)
        self.position = None if llama else nn.Embedding(max(length, 1024), w.dim)
        self.blocks = nn.ModuleList(Block(w) for _ in range(w.layers))
        self.norm = (nn.RMSNorm if llama else nn.LayerNorm)(w.dim, eps=1e-5)
        head = w.dim // w.heads
        angle = torch.outer(torch.arange(length).float(), 10000 ** (-torch.arange(0, head, 2) / head))
        self.register_buffer("cos", angle.cos(), persistent=False)
        self.register_buffer("sin", angle.sin(), persistent=False)
        for p in self.parameters():
            if p.dim() > 1:
                nn.init.normal_(p, std=0.02)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        if self.position is not None:
            x = x + self.position.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = F.linear(self.norm(x), self.embed.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def parallelize(model: Model, how: str, device: str, bf16: bool) -> nn.Module:
    if how == "none":
        return model
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


class MuonBesideAdamW:
    """Give Muon the blocks' matrices, as views that divide the fused ones as transformers does."""

    def __init__(self, model: Model, w: Workload) -> None:
        self.model = model
        self.rows: dict[torch.Tensor, list[int]] = {}
        for block in model.blocks:
            self.rows |= {layer.weight: [len(layer.weight)] for layer in (block.qkv, block.out, block.up, block.down)}
            if block.llama:
                self.rows[block.qkv.weight] = [heads * block.head for heads in (w.heads, w.kv_heads, w.kv_heads)]
                self.rows[block.up.weight] = [w.hidden, w.hidden]
        self.views = [view for p, rows in self.rows.items() for view in p.detach().split(rows)]
        self.muon = torch.optim.Muon(self.views, lr=1e-4, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW([p for p in model.parameters() if p not in self.rows], lr=1e-4, fused=True)

    def step(self) -> None:
        for view, grad in zip(self.views, (grad for p, rows in self.rows.items() for grad in p.grad.split(rows)), strict=True):
            view.grad = grad
        self.muon.step()
        self.adamw.step()

    def zero_grad(self) -> None:
        self.muon.zero_grad()
        self.model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--mode", default="eager", choices=["eager", "compile", "reduce-overhead", "max-autotune"])
    parser.add_argument("--parallel", default="none", choices=["none", "ddp", "fsdp"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--optimizer", default="adamw", choices=["adamw", "muon"])
    parser.add_argument("--fp8", action="store_true", help="torchao's float8 products in the blocks, with one scale for each tensor")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    w = WORKLOADS[args.workload]
    cuda, bf16 = args.device == "cuda", args.dtype == "bfloat16"
    batch, length = w.gpu_batch if cuda else w.cpu_batch
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.manual_seed(0)
    with torch.device(args.device):
        plain = Model(w, length)
    params = sum(p.numel() for p in plain.parameters())
    if args.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(plain)
    model = parallelize(plain, args.parallel, args.device, bf16)
    optimizer = MuonBesideAdamW(plain, w) if args.optimizer == "muon" else torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if args.mode != "eager":
        mode = None if args.mode == "compile" else args.mode
        # FSDP2's hooks break the graph, so its users compile block by block.
        for unit in plain.blocks if args.parallel == "fsdp" else [model]:
            unit.compile(mode=mode)

    times = []
    for _ in range(args.steps + 3):
        tokens = torch.randint(w.vocab, (batch, length + 1), device=args.device)
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=bf16 and args.parallel != "fsdp"):
            loss = model(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        times.append(time.perf_counter() - start)

    world = dist.get_world_size() if dist.is_initialized() else 1
    step = statistics.median(times[3:])
    peak = torch.cuda.max_memory_allocated() if cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if int(os.environ.get("RANK", "0")) == 0:
        print(json.dumps({
            **vars(args), "torch": torch.__version__, "world": world, "params": params,
            "first_step_s": round(times[0], 3), "step_ms": round(step * 1e3, 3),
            "tokens_per_s": round(world * batch * length / step), "peak_mib": peak >> 20,
            "loss": round(last_loss, 3),
        }))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
