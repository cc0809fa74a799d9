"""Take a few steps of TRL's DPOTrainer on a published chat model, and record them in dpo.json beside this file.

TRL takes the pairs in their order, two in each step. It tokenizes conversations and text in two ways, and one data set can have only
one, so each half is prepared by a trainer of its own.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, concatenate_datasets
from settings import MODEL, PLAIN
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

FLAGS = "--objective dpo --batch 2 --steps 4 --lr 1e-5 --schedule constant --adam-beta2 0.999 --weight-decay 0"
NAMES = {"loss": "loss", "grad_norm": "grad_norm", "rewards/chosen": "chosen_reward", "rewards/rejected": "rejected_reward", "rewards/margins": "margin"}
PAIRS = [
    ("Name a fruit.", "A pear.", "No."),
    ("Where is Oslo?", "In Norway, by the sea.", "In Peru."),
    ("Name a tree.", "An oak.", "No, I will not."),
    ("Say hello.", "Hello!", "Hello!"),
    ("The sky is", " blue.", " green and square."),
    ("Two and two make ", "four.", "five."),
    ("Name a bird.\n", "A wren.", "No."),
    ("Oslo lies in Nor", "way.", "mandy."),
]


def turns(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def main() -> None:
    system = turns("system", "Be brief.")
    chats = [{"prompt": system + turns("user", p), "chosen": turns("assistant", c), "rejected": turns("assistant", r)} for p, c, r in PAIRS[:4]]
    texts = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS[4:]]
    model, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            output_dir=folder,
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            **PLAIN,
        )
        common: dict[str, Any] = {"model": model, "ref_model": reference, "args": config, "processing_class": AutoTokenizer.from_pretrained(MODEL)}
        trainers = [DPOTrainer(train_dataset=Dataset.from_list(rows), **common) for rows in [chats, texts]]
        trainer = trainers[0]
        trainer.train_dataset = concatenate_datasets([each.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]) for each in trainers])
        trainer.train()
    steps = [{ours: log[theirs] for theirs, ours in NAMES.items()} for log in trainer.state.log_history if "loss" in log]
    (Path(__file__).parent / "dpo.json").write_text(json.dumps({"flags": FLAGS, "rows": chats + texts, "steps": steps}) + "\n")


if __name__ == "__main__":
    main()
