"""Take a Flux through quantize, save, load, a LoRA and torch.compile. Needs diffusers and PEFT.

python examples/quantize_flux.py

The model is tiny and random, so that this runs anywhere. For a real one, start from
FluxTransformer2DModel.from_pretrained(name, subfolder="transformer", dtype=torch.bfloat16).
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict

from nvfp4_linear import NVFP4Linear, load, quantize_model, save

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tiny_flux() -> FluxTransformer2DModel:
    torch.manual_seed(0)
    return FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ).to(DEVICE)


def random_batch() -> dict[str, Any]:
    with torch.device(DEVICE):
        return {
            "hidden_states": torch.randn(4, 16, 16),
            "encoder_hidden_states": torch.randn(4, 8, 32),
            "pooled_projections": torch.randn(4, 32),
            "timestep": torch.rand(4),
            "img_ids": torch.rand(16, 3),
            "txt_ids": torch.zeros(8, 3),
        }


def dequantized_with_a_lora(model: FluxTransformer2DModel, folder: Path) -> FluxTransformer2DModel:
    """A float model with `model`'s rounded weights and a random LoRA, which is saved."""
    twin = tiny_flux()
    for name, layer in model.named_modules():
        if isinstance(layer, NVFP4Linear):
            twin.get_submodule(name).weight.data = layer.dequantize()
    twin.add_adapter(LoraConfig(target_modules=["to_q", "proj_out"], init_lora_weights=False))
    FluxPipeline.save_lora_weights(folder, get_peft_model_state_dict(twin))
    return twin


@torch.no_grad()
def main(folder: Path) -> None:
    save(quantize_model(tiny_flux()), folder / "nvfp4")

    with torch.device("meta"):
        model = FluxTransformer2DModel.from_config(
            FluxTransformer2DModel.load_config(folder / "nvfp4")
        )
    load(model, folder / "nvfp4", device=DEVICE)

    twin, batch = dequantized_with_a_lora(model, folder / "lora"), random_batch()
    expected = twin(**batch).sample
    print(f"Without the LoRA: {model(**batch).sample.dist(expected) / expected.norm():.1e}")

    lora, alphas = FluxPipeline.lora_state_dict(folder / "lora", return_alphas=True)
    model.load_lora_adapter(lora, network_alphas=alphas)
    found = torch.compile(model, fullgraph=True)(**batch).sample
    print(f"With it, compiled: {found.dist(expected) / expected.norm():.1e}")


if __name__ == "__main__":
    print("Relative distance from the dequantized model with a LoRA")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
