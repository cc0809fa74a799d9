"""Writes, for TestPackedGradientsOnAGPUAreThoseOfEachExample, a random model and its gradients in each folder that has a given.json.

That file has the config, the rank of any adapters, and the examples, which run one by one. gradients.safetensors is from float32, and rounding.json has how far
each gradient strays from that under PyTorch's own autocast to bfloat16, as a share of its norm.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import save_file


def gradients(model: torch.nn.Module, examples: list[list[int]], narrow: bool) -> dict[str, torch.Tensor]:
    model.zero_grad()
    for example in examples:
        ids = torch.tensor([example], device=model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=narrow):
            logits = model(ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:], reduction="sum").backward()
    return {name.replace(".default", ""): p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length
    for path in sorted(Path(sys.argv[1]).glob("*/given.json")):
        given = json.loads(path.read_text())
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**given["config"]))
        model.save_pretrained(path.parent / "model")
        if given["rank"]:
            model = peft.get_peft_model(model, peft.LoraConfig(r=given["rank"], target_modules="all-linear", init_lora_weights=False))
            model.save_pretrained(path.parent / "adapter")
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        exact, rounded = (gradients(model, given["examples"], narrow) for narrow in (False, True))
        save_file(exact, path.parent / "gradients.safetensors")
        rounding = {name: float((rounded[name] - grad).norm() / grad.norm()) for name, grad in exact.items()}
        (path.parent / "rounding.json").write_text(json.dumps(rounding))


if __name__ == "__main__":
    main()
