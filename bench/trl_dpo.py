#!/usr/bin/env python3
"""Train with TRL's DPOTrainer at its fastest, on the files of `torch_finetune.py make`. compare.py runs this beside `sherd train`.

    trl_dpo.py run dpo DIR --out RUN --mode compile    writes RUN/metrics.jsonl and RUN/model

The reference's log-probabilities are computed beforehand, so no second model is held. All activations are kept, AdamW is fused, and
on a GPU the products are in bfloat16 beside float32 master weights. Pairs of like lengths go together, which spares most padding.
Attention is FlashAttention, and the mode compile takes each block by itself. The metrics are as those of torch_finetune.py.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl import DPOConfig, DPOTrainer
from workloads import JOBS


class Report(hf.TrainerCallback):
    """Write a line for the first step, and one for each epoch."""

    def __init__(self, path: Path, tokens: int) -> None:
        self.path, self.tokens, self.start = path, tokens, 0.0

    def write(self, epoch: int, state: hf.TrainerState) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        loss = next((log["loss"] for log in reversed(state.log_history) if "loss" in log), None)
        line = {"epoch": epoch, "loss": loss, "input_tokens": self.tokens, "step_ms": 1e3 * (time.perf_counter() - self.start), "peak_bytes": peak}
        with open(self.path, "a") as file:
            print(json.dumps(line), file=file)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, _: Any, state: hf.TrainerState, *__: Any, **___: Any) -> None:
        if state.global_step == 1:
            self.write(0, state)

    def on_epoch_end(self, _: Any, state: hf.TrainerState, *__: Any, **___: Any) -> None:
        self.write(round(state.epoch or 0), state)


class TrainerOnIDs(DPOTrainer):
    """Take rows of ids as they are."""

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def load(args: argparse.Namespace) -> Any:
    """TRL pads on the right, so causal attention needs no mask, and gets none under a name that transformers does not know."""
    hf.AttentionInterface.register("unmasked", sdpa_attention_forward)
    torch.backends.cuda.enable_cudnn_sdp(False)  # which would build a plan for each length
    dtype = torch.bfloat16 if args.lora and args.device == "cuda" else torch.float32
    return hf.AutoModelForCausalLM.from_pretrained(args.dir / "model", dtype=dtype, attn_implementation="unmasked")


def trainer_for(model: Any, args: argparse.Namespace) -> DPOTrainer:
    job, on_gpu = JOBS[args.job], args.device == "cuda"
    rows = [json.loads(line) for line in (args.dir / "rows.jsonl").read_text().splitlines()]
    # As sherd counts them: each sequence has its prompt, and its last token is no input.
    tokens = sum(2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"]) - 2 for row in rows)
    for row in rows:
        row["length"] = len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
    config = DPOConfig(
        output_dir=str(args.out),
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        per_device_train_batch_size=job.batch // args.passes,
        gradient_accumulation_steps=args.passes,
        max_length=None,
        train_sampling_strategy="group_by_length",
        remove_unused_columns=False,
        pad_to_multiple_of=8,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        use_liger_kernel=args.mode == "liger",
        logging_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = None
    if args.lora:
        import peft

        adapters = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
    padding = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"pad": 0}, "pad")), pad_token="pad", eos_token="pad")
    args.out.mkdir(exist_ok=True)
    report = Report(args.out / "metrics.jsonl", tokens)
    return TrainerOnIDs(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=padding, callbacks=[report], peft_config=adapters)


def run(args: argparse.Namespace) -> None:
    model = load(args)
    trainer = trainer_for(model, args)
    if args.mode == "compile":
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    trainer.train()
    (trainer.model.merge_and_unload() if args.lora else model).bfloat16().save_pretrained(args.out / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["run"])
    parser.add_argument("job", choices=[name for name, job in JOBS.items() if job.pairs])
    parser.add_argument("dir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--mode", default="eager", choices=["eager", "liger", "compile"])
    parser.add_argument("--passes", type=int, default=1, help="micro-batches in an update; smaller ones have less padding")
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=5e-5)
    run(parser.parse_args())
