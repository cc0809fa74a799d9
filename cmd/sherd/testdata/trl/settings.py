"""What the scripts beside this one have in common."""

from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# TRL takes the rows in their order, computes in float32 on the CPU, logs each step and writes nothing.
PLAIN: dict[str, Any] = {
    "train_sampling_strategy": "sequential",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
