"""Writes the folder bitsandbytes: matrices with their codes and scales, and small models as transformers saves them quantised.

With the arguments BASE ADAPTER MERGED it instead checks that peft, on a base in NF4, computes what the merged export does.
"""

import shutil
import sys
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, LlamaConfig, PreTrainedModel

OUT = Path(__file__).parent / "quantized"  # under the package's own name, scripts beside it would import it
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
FORMS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4_double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4_as_bfloat16": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}


def load(folder: Path | str, form: str) -> PreTrainedModel:
    config = BitsAndBytesConfig(**FORMS[form])
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32, device_map="cpu")


def matrices() -> None:
    levels = bnb.get_4bit_type("nf4", device="cpu")
    middles = (levels[:-1] + levels[1:]) / 2
    ties = torch.cat(
        [middles, middles.nextafter(torch.tensor(1.0)), middles.nextafter(torch.tensor(-1.0)), levels, torch.zeros(3)]
    )
    tensors = {}
    cases = {"even": torch.randn(8, 128).bfloat16().float(), "spanning": torch.randn(5, 96), "odd": torch.randn(7, 19)}
    for name, x in (cases | {"ties": torch.stack([ties, ties * 0.3, ties * 1e30])}).items():
        codes, state = bnb.quantize_4bit(x, quant_type="nf4")
        tensors |= {name: x, name + ".nf4.codes": torch.stack([codes >> 4, codes & 15], 1).flatten()[: x.numel()].float()}
        tensors[name + ".nf4.scales"] = state.absmax
        codes, scales, _ = bnb.int8_vectorwise_quant(x)
        tensors |= {name + ".int8.codes": codes.float(), name + ".int8.scales": scales}
    save_file(tensors, OUT / "matrices.safetensors")


def models() -> None:
    sizes = {"vocab_size": 16, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    llama = LlamaConfig(
        hidden_size=32, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    gpt2 = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=8, **sizes)
    logits = {}
    for name, config, forms in (("llama", llama, FORMS), ("gpt2", gpt2, ["nf4"])):
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(OUT / name)
        for form in forms:
            model = load(OUT / name, form)
            model.save_pretrained(OUT / f"{name}_{form}")
            for layer in model.modules():  # as plain layers, since bitsandbytes' products round their inputs too
                weight = getattr(layer, "weight", None)
                if hasattr(weight, "quant_state"):
                    plain = bnb.dequantize_4bit(weight.data, weight.quant_state)
                elif hasattr(weight, "SCB"):
                    plain = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
                else:
                    continue
                layer.forward = lambda x, plain=plain, bias=layer.bias: torch.nn.functional.linear(x, plain, bias)
            logits[f"{name}_{form}"] = model.eval()(IDS).logits.detach()
    save_file(logits, OUT / "logits.safetensors")
    for spare in OUT.glob("*/generation_config.json"):
        spare.unlink()


def check(base: str, adapter: str, merged: str) -> None:
    tuned = PeftModel.from_pretrained(load(base, "nf4"), adapter).train()  # in which bitsandbytes keeps to float32
    torch.testing.assert_close(tuned(IDS).logits, AutoModelForCausalLM.from_pretrained(merged)(IDS).logits, atol=1e-4, rtol=1e-4)


if len(sys.argv) > 1:
    check(*sys.argv[1:])
else:
    torch.manual_seed(0)
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    matrices()
    models()
