#!/usr/bin/env python3
"""Time sherd beside PyTorch and JAX in one run, and print a Markdown table.

    python bench/compare.py                      every row for the CPU
    python bench/compare.py --device cuda        every row for the GPU
    python bench/compare.py small:bfloat16 small:float32:2
    python bench/compare.py --models             every model that is no decoder; it takes --device too
    python bench/compare.py --device cuda --finetune                every fine-tuning job
    python bench/compare.py --device cuda --finetune moe llama1b:16
    python bench/compare.py --device cuda llama1b+muon:bfloat16 llama1b+fp8:bfloat16 --finetune dpo

Run it with a Python that has torch, and jax if you want that peer. A row is WORKLOAD[+muon|+fp8]:DTYPE[:RANKS];
FP8 needs torchao.
The workloads are those of workloads.py, the MODELS of bench/models, and "odd", a user's own model with odd sizes.
A fine-tuning row is JOB[:LORA_RANK], and needs transformers, accelerate, peft and liger-kernel too, and for DPO trl.
Each program starts with empty caches, so its first step includes all its compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from compare_finetunes import HEADER, compare_finetunes, parse_finetune
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
ROWS = {
    "cpu": "micro:float32 small:float32 small:bfloat16 gpt2:float32 gpt2:bfloat16 smol:float32 smol:bfloat16 "
    "small:float32:2 odd:float32",
    "cuda": "small:bfloat16 gpt2:bfloat16 smol:bfloat16 llama1b:bfloat16 llama1b+muon:bfloat16 llama1b+fp8:bfloat16",
}
# The flags that sherd and PyTorch both take for each.
VARIANTS = {"": [], "muon": ["--optimizer", "muon"], "fp8": ["--fp8"]}
MODELS = ("resnet50", "unet", "convnext", "critic", "vit", "bert", "lstm", "graph", "recommender")
PEERS = {"cpu": "eager,compile,jax", "cuda": "compile,reduce-overhead,jax"}
STEPS = {"micro": 500, "small": 20, "odd": 20}
CACHES = ("SHERD_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
HELD_TO_AVX2 = {
    "SHERD_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


@dataclass(frozen=True)
class Row:
    workload: str
    dtype: str
    ranks: int
    variant: str = ""


@dataclass(frozen=True)
class Result:
    step_ms: float
    first_step_s: float
    peak_mib: int | None


def parse_row(text: str) -> Row:
    workload, dtype, ranks = (*text.split(":", 2), "", "")[:3]
    workload, _, variant = workload.partition("+")
    known = workload in (*WORKLOADS, *MODELS, "odd") and variant in VARIANTS
    if not known or dtype not in ("float32", "bfloat16") or not (ranks or "1").isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not WORKLOAD[+muon|+fp8]:float32|bfloat16[:RANKS]; see workloads.py")
    if variant and (workload not in WORKLOADS or ranks not in ("", "1")):
        raise argparse.ArgumentTypeError(f"{text!r}: +{variant} is timed only on one rank, and on a language model")
    return Row(workload, dtype, int(ranks or "1"), variant)


def command_for(program: str, row: Row, args: argparse.Namespace) -> list[str] | None:
    steps = args.steps or (30 if args.device == "cuda" else STEPS.get(row.workload, 5))
    common = [row.workload, "--dtype", row.dtype, "--steps", str(steps), *VARIANTS[row.variant]]
    if row.workload in (*MODELS, "odd"):
        folder, options = "odd", [*common[1:], "--device", args.device]
        if row.workload in MODELS:
            folder, options = "models", [*options, "--threads", "1" if args.cpu_time else "0", row.workload]
        if program in ("jax", "sherd-eager") or row.ranks > 1:
            return None
        if program == "sherd":
            built = args.programs and [os.path.join(args.programs, folder)]
            return [*(built or ["go", "run", "-C", str(HERE), f"./{folder}"]), *options]
        return [sys.executable, str(HERE / f"{folder}_step.py"), *options, "--mode", program]
    if program.startswith("sherd"):
        stance = "force_eager" if program == "sherd-eager" else "default"
        options = ["--device", args.device, "--ranks", str(row.ranks), "--stance", stance, "--json"]
        return [args.sherd, "bench", *common, *options]
    if program == "jax":
        return [args.jax_python, str(HERE / "jax_step.py"), *common] if row.ranks == 1 and not row.variant else None
    script = [str(HERE / "torch_step.py"), *common, "--device", args.device, "--mode", program]
    if row.ranks == 1:
        return [sys.executable, *script]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", str(row.ranks), "--master-addr", "127.0.0.1"]
    return [sys.executable, *launch, *script, "--parallel", "fsdp"]


def environment(args: argparse.Namespace, program: str, caches: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    env["JAX_PLATFORMS"] = args.device
    # With conda's PyTorch, Inductor's vector code cannot find this library, so it silently writes scalar code instead.
    if (sleef := Path(sys.base_prefix, "lib", "libsleef.so")).exists() and not program.startswith("sherd"):
        env["LD_PRELOAD"] = f"{sleef} {env.get('LD_PRELOAD', '')}"
    if args.avx2:
        env |= HELD_TO_AVX2
    return env | {name: os.path.join(caches, program, name) for name in CACHES}


def measure(program: str, row: Row, args: argparse.Namespace, caches: str) -> Result | None:
    command = command_for(program, row, args)
    if command is None:
        return None
    done = subprocess.run(command, env=environment(args, program, caches), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(f"{program} failed on {row}:", *done.stderr.splitlines()[-5:], sep="\n  ", file=sys.stderr)
        return None
    line = done.stdout.splitlines()[-1]
    print(program, line, file=sys.stderr, flush=True)
    fields = json.loads(line)
    return Result(fields["cpu_ms" if args.cpu_time else "step_ms"], fields["first_step_s"], fields.get("peak_mib"))


def measure_in_turns(programs: list[str], row: Row, args: argparse.Namespace) -> dict[str, Result]:
    """Keep each program's best step over the rounds, and its first step and peak from the first, cold one."""
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as caches:
        for name in programs * args.rounds:
            if result := measure(name, row, args, caches):
                first = results.get(name, result)
                results[name] = replace(first, step_ms=min(first.step_ms, result.step_ms))
    return results


def cells_of(row: Row, programs: list[str], results: dict[str, Result]) -> list[str]:
    cells = [f"`{row.workload}` {row.dtype}" + (f", {row.variant}" if row.variant else "") + (f", {row.ranks} ranks" if row.ranks > 1 else "")]
    cells += [f"{results[name].step_ms:.4g}" if name in results else "" for name in programs]
    ours, compiled = results.get("sherd"), results.get("compile")
    peers = [result.step_ms for name, result in results.items() if not name.startswith("sherd")]
    cells.append(f"{min(peers) / ours.step_ms:.2f}x" if ours and peers else "")
    if ours and compiled:
        cells.append(f"{ours.first_step_s:.3g} / {compiled.first_step_s:.3g}")
        cells.append(f"{ours.peak_mib} / {compiled.peak_mib}" if ours.peak_mib else "")
    return cells


def compare_steps(args: argparse.Namespace) -> tuple[list[list[str]], bool]:
    """Return a table, and whether sherd ran in every row."""
    programs = [*(args.peers or PEERS[args.device]).split(","), "sherd"]
    table = [["Step, in ms", *programs, "Ratio to the fastest peer", "First step, s: sherd / compile", "Peak, MiB"]]
    complete = True
    for row in args.rows or map(parse_row, ROWS[args.device].split()):
        results = measure_in_turns(programs, row, args)
        complete = complete and "sherd" in results
        table.append(cells_of(row, programs, results))
    return table, complete


def show(table: list[list[str]]) -> None:
    for cells in [table[0], ["---"] * len(table[0]), *table[1:]]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=parse_row)
    parser.add_argument("--device", default="cpu", choices=ROWS)
    parser.add_argument("--peers", help="any of eager, compile, reduce-overhead, jax and sherd-eager, with commas; "
                        "for --models also eager-graph and compile-graph; to fine-tune, of eager, compile and liger")
    parser.add_argument("--finetune", nargs="*", type=parse_finetune, metavar="JOB", help="time whole fine-tuning runs, after any rows")
    parser.add_argument("--models", action="store_true", help="add a row for each of the models that are no decoders")
    parser.add_argument("--cpu-time", action="store_true", help="for those, compare the CPU time of one thread, on a busy machine")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a fine-tuning run is ended")
    parser.add_argument("--steps", type=int, help="timed steps, after three to warm up")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each program takes, on a noisy machine")
    parser.add_argument("--avx2", action="store_true", help="hold sherd and the peers to AVX2")
    parser.add_argument("--sherd", help="the binary; by default it is built from this checkout")
    parser.add_argument("--programs", metavar="FOLDER", help="where bench/models and bench/odd lie built, for a host without Go")
    parser.add_argument("--jax-python", default=sys.executable, help="the Python that has jax")
    args = parser.parse_args()
    if args.models:
        args.rows += [Row(name, "float32" if args.device == "cpu" else "bfloat16", 1) for name in MODELS]
        args.peers = args.peers or ("eager,compile" if args.device == "cpu" else "eager-graph,compile,compile-graph")
    if args.cpu_time and not (args.rows and all(row.workload in MODELS for row in args.rows)):
        parser.error("--cpu-time is only for the rows of --models")
    if args.finetune is not None and (args.peers if args.rows else args.steps or args.rounds > 1):
        parser.error("--finetune takes --peers only without rows, and --steps or --rounds only with them")

    with tempfile.TemporaryDirectory() as build:
        if args.sherd is None:
            args.sherd = os.path.join(build, "sherd")
            go_build = ["go", "build", "-o", args.sherd, "./cmd/sherd"]
            subprocess.run(go_build, cwd=HERE.parent, env=os.environ | {"CGO_ENABLED": "0"}, check=True)
        complete = True
        if args.rows or args.finetune is None:
            table, complete = compare_steps(args)
            show(table)
        if args.finetune is not None:
            table = [HEADER, *compare_finetunes(args.finetune, args, partial(environment, args))]
            complete = complete and not any(cells[1:3] == ["sherd", "failed"] for cells in table)
            show(table)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
