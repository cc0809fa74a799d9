"""The fine-tuning rows of compare.py: whole processes, from a model's folder and a file of examples to an exported model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from workloads import JOBS

PEER = [sys.executable, str(Path(__file__).resolve().parent / "torch_finetune.py")]
TRL = [sys.executable, str(Path(__file__).resolve().parent / "trl_dpo.py")]
ROWS = {"cpu": "tiny", "cuda": "llama1b llama1b:16 qwen600m long llama8b:16 moe qwen800m dpo"}
PEERS = {"cpu": "eager", "cuda": "compile,liger"}
# TRL pads, so its best micro-batch may be small. The number after a mode is that of the micro-batches in an update.
PEERS_ON_PAIRS = {"cpu": "eager/2", "cuda": "compile/1,compile/2,compile/4,liger/2"}
EPOCHS = 3
HEADER = ["Job", "Program", "Tokens a second", "sherd's ratio", "Peak, MiB", "First step, s", "Start to end, s"]

# Gives a program's environment, with its caches in a folder.
Environment = Callable[[str, str], dict[str, str]]


@dataclass(frozen=True)
class Finetune:
    job: str
    lora: int


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # prompts too, in the last epoch
    peak_mib: int
    first_step_s: float  # from the start of the process
    whole_s: float


def parse_finetune(text: str) -> Finetune:
    job, _, lora = text.partition(":")
    if job not in JOBS or not (lora or "0").isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not JOB[:LORA_RANK]; the jobs are {', '.join(JOBS)}")
    return Finetune(job, int(lora or "0"))


def command_for(program: str, row: Finetune, files: Path, out: Path, args: argparse.Namespace) -> list[str]:
    job = JOBS[row.job]
    common = ["--out", str(out), "--device", args.device, "--epochs", str(EPOCHS), "--lr", "5e-5"]
    common += ["--lora", str(row.lora)] if row.lora else []
    if program != "sherd" and job.pairs:
        mode, _, passes = program.partition("/")
        return [*TRL, "run", row.job, str(files), "--mode", mode, "--passes", passes or "1", *common]
    if program != "sherd":
        return [*PEER, "run", row.job, str(files), "--mode", program, *common]
    inputs = ["--model", str(files / "model"), "--data", str(files / "rows.jsonl"), "--batch", str(job.batch)]
    inputs += ["--objective", "dpo"] if job.pairs else []
    return [args.sherd, "train", *inputs, "--seq", str(job.longest), "--export-dtype", "bfloat16", "--sample-tokens", "0", *common]


def watch(process: subprocess.Popen[bytes], metrics: Path, limit: float) -> tuple[float, float, int]:
    """Wait for a process. Return the seconds to its first line of metrics and to its end, and its peak resident MiB."""
    start, first_step = time.perf_counter(), 0.0
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        now = time.perf_counter() - start
        if not first_step and metrics.exists() and metrics.stat().st_size > 0:
            first_step = now
        if ended:
            process.returncode = os.waitstatus_to_exitcode(status)
            return first_step, now, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        if now > limit:
            process.kill()
            process.wait()
            return first_step, now, 0
        time.sleep(0.01)


def measure(program: str, row: Finetune, files: Path, args: argparse.Namespace, environment: Environment) -> Result | None:
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch) / "log", "w+") as log:
        out = Path(scratch) / "run"
        command = command_for(program, row, files, out, args)
        process = subprocess.Popen(command, env=environment(program, scratch), stdout=log, stderr=log)
        first_step, whole, resident = watch(process, out / "metrics.jsonl", args.limit)
        log.seek(0)
        said = log.read().splitlines()
        if process.returncode != 0:
            print(f"{program} failed on {row} after {whole:.0f} s:", *said[-5:], sep="\n  ", file=sys.stderr)
            return None
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    last = [line for line in lines if line.get("epoch") == EPOCHS and "step_ms" in line]
    speed = 1e3 * sum(line["input_tokens"] for line in last) / sum(line["step_ms"] for line in last)
    result = Result(speed, last[-1]["peak_bytes"] >> 20 if args.device == "cuda" else resident, first_step, whole)
    notes = [line for line in said if line.startswith("note:")]
    print(program, row, result, f"last loss {last[-1]['loss']}", *notes, file=sys.stderr, flush=True)
    return result


def cells_of(result: Result | None, ours: Result | None) -> list[str]:
    if result is None:
        return ["failed", "", "", "", ""]
    ratio = f"{ours.tokens_per_s / result.tokens_per_s:.2f}x" if ours and result is not ours else ""
    return [f"{result.tokens_per_s:,.0f}", ratio, str(result.peak_mib), f"{result.first_step_s:.1f}", f"{result.whole_s:.1f}"]


def compare_finetunes(rows: list[Finetune], args: argparse.Namespace, environment: Environment) -> Iterator[list[str]]:
    """Yield a line of cells for each program on each row."""
    for job, variants in groupby(rows or map(parse_finetune, ROWS[args.device].split()), lambda row: row.job):
        programs = [*(args.peers or (PEERS_ON_PAIRS if JOBS[job].pairs else PEERS)[args.device]).split(","), "sherd"]
        with tempfile.TemporaryDirectory() as files:
            made = subprocess.run([*PEER, "make", job, files, "--device", args.device], stdout=sys.stderr, check=False)
            for row in variants:
                results = {name: None if made.returncode else measure(name, row, Path(files), args, environment) for name in programs}
                title = f"`{job}`" + (f", LoRA {row.lora}" if row.lora else "")
                for name, result in results.items():
                    yield [title, name, *cells_of(result, results["sherd"])]
