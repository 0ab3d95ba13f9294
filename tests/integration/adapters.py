"""Random LoRA adapters in PEFT's format, written without PEFT."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests.integration.checkpoints import dequantized_model
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.storage.source import Source

RANK, ALPHA = 4, 8


class Adapted(NamedTuple):
    adapter: Path | None
    model: torch.nn.Module  # the dequantized one, with the adapter merged


def unadapted(quantized):
    return Adapted(None, dequantized_model(quantized))


def write_adapter(quantized, folder, targets=(".experts.",), seed=0):
    """Changes each quantized layer with one of `targets` in its name. Experts are held singly."""
    checkpoint = Checkpoint.open(Source.find(str(quantized)))
    generator = torch.Generator().manual_seed(seed)
    tensors, changes = {}, {}
    for layer in checkpoint.layers:
        if any(target in layer for target in targets):
            rows, columns = checkpoint.dequantize(layer).shape
            shapes = (RANK, columns), (rows, RANK)
            a, b = ((torch.randn(*shape, generator=generator) / 8).bfloat16() for shape in shapes)
            tensors[f"base_model.model.{layer}.lora_A.weight"] = a
            tensors[f"base_model.model.{layer}.lora_B.weight"] = b
            changes[layer] = ALPHA / RANK * b.float() @ a.float()
    leaves = sorted({layer.rpartition(".")[2] for layer in changes})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": leaves}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return Adapted(folder, dequantized_model(quantized, changes))
