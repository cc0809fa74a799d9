#!/usr/bin/env python3
"""Fine-tune with transformers as people do it when they care for speed. compare.py runs this beside `sherd train`.

    torch_finetune.py make llama1b DIR                        writes DIR/model (random bfloat16 weights) and DIR/rows.jsonl
    torch_finetune.py run llama1b DIR --out RUN --mode liger  writes RUN/metrics.jsonl and RUN/model

Every mode packs an update's examples into one row without padding, runs FlashAttention on their lengths, makes logits only
for targets, keeps all activations, and uses fused AdamW. A full fine-tune has float32 master weights; with --lora the base
stays bfloat16. On a CPU all is float32, and attention takes the examples one by one.

The metrics have sherd's names, but a line for the first step and then one for each epoch, so that the host never waits.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from torch.nn import functional as F
from workloads import JOBS

STEPS_IN_EPOCH = 12


def make(args: argparse.Namespace) -> None:
    job = JOBS[args.job]
    config = hf.AutoConfig.for_model(**job.config)
    with torch.device(args.device):
        hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.dir / "model")
    draw = random.Random(0)
    with open(args.dir / "rows.jsonl", "w") as file:
        for _ in range(job.batch * STEPS_IN_EPOCH):
            length = min(job.longest, max(16, round(job.median * draw.lognormvariate(0, 0.8))))
            ids = [draw.randrange(config.vocab_size) for _ in range(length)]
            prompt = round(length * draw.uniform(0.1, 0.7))
            row = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
            if job.pairs:
                other = min(job.longest - prompt, max(1, round((length - prompt) * draw.lognormvariate(0, 0.4))))
                row = {"prompt_ids": ids[:prompt], "chosen_ids": ids[prompt:], "rejected_ids": draw.choices(range(config.vocab_size), k=other)}
            print(json.dumps(row), file=file)


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, cu_seq_lens_q: Tensor, max_length_q: int, **_: Any
) -> tuple[Tensor, None]:
    if not q.is_cuda:
        examples = zip(*(t.split(cu_seq_lens_q.diff().tolist(), 2) for t in (q, k, v)), strict=True)
        outs = [F.scaled_dot_product_attention(*each, is_causal=True, scale=scaling, enable_gqa=True) for each in examples]
        return torch.cat(outs, 2).transpose(1, 2), None
    q, k, v = (t[0].transpose(0, 1).bfloat16() for t in (q, k, v))
    lengths = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, scale=scaling)[0][None], None


def run_experts(self: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Use grouped bfloat16 products: with float32 weights, transformers' own code loops over the experts."""
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(self.down_proj), device=hidden.device), right=True).int()
    rows = hidden.bfloat16()[order // chosen.shape[1]]
    gate, up = torch._grouped_mm(rows, self.gate_up_proj.bfloat16().mT, ends).chunk(2, -1)
    out = torch._grouped_mm(F.silu(gate) * up, self.down_proj.bfloat16().mT, ends)
    return (out[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(hidden.dtype)


def one_by_one(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep examples apart in DeltaNet, which transformers' fallback for the fused kernels does not."""

    def apart(self: Any, hidden_states: Tensor, cu_seq_lens_q: Tensor, **_: Any) -> Tensor:
        return torch.cat([forward(self, each) for each in hidden_states.split(cu_seq_lens_q.diff().tolist(), 1)], 1)

    return apart


def use_fla(layer: Any, fuses_norm: bool) -> None:
    """Have flash-linear-attention do more than transformers asks of it, whose own convolution would cross examples.

    On Hopper it needs Triton 3.7.1 or later, and refuses to train with the one that PyTorch 2.11 brings.
    """
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    @torch.compiler.disable
    def convolve(x: Tensor, weight: Tensor, bias: None, activation: str, cu_seq_lens_q: Tensor, cu_seqlens_cpu: Tensor, **_: Any) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=cu_seq_lens_q, cu_seqlens_cpu=cu_seqlens_cpu)[0].mT

    names = vars(sys.modules[type(layer).__module__])
    names["causal_conv1d_fn"] = convolve
    # While torch.compile traces, transformers takes it for an export, and unrolls its own slow rule in the place of the kernels.
    names["torch_chunk_gated_delta_rule"] = torch.compiler.disable(names["torch_chunk_gated_delta_rule"])
    if fuses_norm:
        type(layer.norm).forward = lambda self, x, gate: rms_norm_gated(x, gate, self.weight, None, eps=self.variance_epsilon)


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def pack(rows: list[dict[str, list[int]]], device: str) -> list[Tensor]:
    """Return ids, positions, the examples' edges, the places that have a target, and those targets."""
    targets = torch.tensor([t for row in rows for t in [*row["labels"][1:], -100]])
    places = (targets != -100).nonzero()[:, 0]
    lengths = [len(row["input_ids"]) for row in rows]
    ids, positions = torch.tensor([i for row in rows for i in row["input_ids"]]), torch.cat([torch.arange(n) for n in lengths])
    edges = torch.tensor([0, *lengths]).cumsum(0)
    return [t.to(device) for t in (ids[None], positions[None], edges.int(), places, targets[places])]


def load(args: argparse.Namespace) -> Any:
    family, on_gpu = JOBS[args.job].config["model_type"], args.device == "cuda"
    hf.AttentionInterface.register("packed", attend)
    if args.mode == "liger":
        import liger_kernel.transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{family.removesuffix('_text')}")(fused_linear_cross_entropy=False)
    dtype = torch.bfloat16 if args.lora and on_gpu else torch.float32
    place = {"device_map": "cuda"} if on_gpu else {}
    model = hf.AutoModelForCausalLM.from_pretrained(args.dir / "model", dtype=dtype, attn_implementation="packed", **place)
    first = model.model.layers[0]
    if hasattr(first.mlp, "experts") and on_gpu:
        type(first.mlp.experts).forward = run_experts
    if hasattr(first, "linear_attn") and on_gpu and find_spec("fla"):
        use_fla(first.linear_attn, fuses_norm=args.mode != "compile")
    elif hasattr(first, "linear_attn"):
        type(first.linear_attn).forward = one_by_one(type(first.linear_attn).forward)
        if on_gpu:
            print("note: this is not the fastest peer without the package flash-linear-attention", file=sys.stderr)
    return model.train()


def run(args: argparse.Namespace) -> None:
    job, model, on_gpu = JOBS[args.job], load(args), args.device == "cuda"
    body, head, loss_of = model.model, model.lm_head, head_loss
    has_convolutions = hasattr(body.layers[0], "linear_attn")
    if args.lora:
        import peft

        adapters = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)  # bfloat16 adapters are its fastest form
    if args.mode == "compile":
        for layer in body.layers:
            layer.compile(dynamic=True)
        loss_of = torch.compile(head_loss, dynamic=True)
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=args.lr, betas=(0.9, 0.95), fused=True)
    rows = [json.loads(line) for line in (args.dir / "rows.jsonl").read_text().splitlines()]
    batches = [pack(rows[i : i + job.batch], args.device) for i in range(0, len(rows), job.batch)]
    edges_here = [batch[2].cpu() for batch in batches]  # so that flash-linear-attention does not wait for the card
    args.out.mkdir()

    def report(epoch: int, loss: Tensor, start: float, tokens: int) -> None:
        line = {"epoch": epoch, "loss": loss.item(), "input_tokens": tokens}  # the read waits for all that is queued
        line |= {"step_ms": 1e3 * (time.perf_counter() - start), "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0}
        with open(args.out / "metrics.jsonl", "a") as file:
            print(json.dumps(line), file=file)

    for epoch in range(1, args.epochs + 1):
        start = time.perf_counter()
        for step, (ids, positions, edges, places, targets) in enumerate(batches):
            examples = {"cu_seq_lens_q": edges, "max_length_q": job.longest} | ({"cu_seqlens_cpu": edges_here[step]} if has_convolutions else {})
            with torch.autocast(args.device, torch.bfloat16, enabled=on_gpu):
                hidden = body(ids, position_ids=positions, use_cache=False, **examples).last_hidden_state
                loss = loss_of(hidden[0, places], head.weight, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, step) == (1, 0):
                report(0, loss, start, ids.numel())
        report(epoch, loss, start, sum(len(row["input_ids"]) for row in rows))
    (model.merge_and_unload() if args.lora else model).bfloat16().save_pretrained(args.out / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["make", "run"])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="eager", choices=["eager", "liger", "compile"])
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    {"make": make, "run": run}[options.verb](options)
