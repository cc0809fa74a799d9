"""Fine-tune a published chat model for twenty steps with TRL's SFTTrainer, whole and with LoRA, and record the results.

Usage: make.py SHERD, where SHERD is the command, which gives the adapters their starting values. It writes chats.jsonl and
results.json beside itself. TRL takes the chats in their order, two in each step.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from settings import MODEL, PLAIN
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

HERE = Path(__file__).parent
STEPS, BATCH = 20, 2
WATCHED = ["model.norm.weight", "model.layers.0.self_attn.v_proj.weight", "model.layers.29.mlp.down_proj.weight"]

# This is the model's own template for a chat with a system message, with the marks by which TRL finds the answers.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)

# Each run has sherd's flags, and what they are in TRL. TRL's defaults for AdamW are not sherd's.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "full": (
        "--lr 5e-5 --schedule linear --warmup-ratio 0.1 --adam-beta2 0.999 --weight-decay 0.01",
        {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 0.1, "weight_decay": 0.01},
    ),
    "lora": (
        "--lora 8 --lr 5e-4 --schedule wsd --warmup 3 --decay-ratio 0.25 --adam-beta1 0.8 --adam-beta2 0.99 --adam-epsilon 1e-7 --weight-decay 0",
        {
            "learning_rate": 5e-4,
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": 5},
            "warmup_steps": 3,
            "adam_beta1": 0.8,
            "adam_beta2": 0.99,
            "adam_epsilon": 1e-7,
        },
    ),
}


def make_chats() -> list[dict[str, Any]]:
    draw, chats = random.Random(0), []
    things = ["otter", "kettle", "comet", "violin", "lantern", "glacier", "beetle", "harbour"]
    for number in range(STEPS * BATCH):
        thing, other = draw.sample(things, 2)
        turns = [(f"Where is {thing} {number}?", draw.choice([f"Beside the {other}.", f"A {other} took it north, long ago.", "Gone."]))]
        if number % 5 == 0:
            turns.append(("Sure?", f"Yes, ask the {thing}."))
        messages = [{"role": "system", "content": "Be brief."}]
        for question, answer in turns:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        chats.append({"messages": messages})
    return chats


def run(name: str, chats: list[dict[str, Any]], folder: str) -> dict[str, Any]:
    flags, settings = RUNS[name]
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat in chats:
        own = tokenizer.apply_chat_template(chat["messages"], tokenize=False)
        assert own == tokenizer.apply_chat_template(chat["messages"], tokenize=False, chat_template=TEMPLATE)
    tokenizer.chat_template = TEMPLATE
    if name == "lora":
        start = f"train --device cpu --model {MODEL} --lora 8 --lr 0 --steps 1 --batch 1 --sample-tokens 0 --out {folder}/start --data"
        subprocess.run([sys.argv[1], *start.split(), HERE / "chats.jsonl"], check=True)
        model = PeftModel.from_pretrained(model, f"{folder}/start/adapter", is_trainable=True)
    config = SFTConfig(
        output_dir=folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        assistant_only_loss=True,
        **PLAIN,
        **settings,
    )
    trainer = SFTTrainer(model=model, args=config, train_dataset=Dataset.from_list(chats), processing_class=tokenizer)
    trainer.train()
    weights = (model.merge_and_unload() if name == "lora" else model).state_dict()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {
        "flags": flags,
        "steps": [{"lr": log["learning_rate"]} | {key: log[key] for key in ["loss", "grad_norm", "mean_token_accuracy"]} for log in logs],
        "weights": {key: [round(x, 9) for x in weights[key].flatten()[:32].tolist()] for key in WATCHED},
    }


def main() -> None:
    chats = make_chats()
    (HERE / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    with tempfile.TemporaryDirectory() as folder:
        results = {name: run(name, chats, folder) for name in RUNS}
    (HERE / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
