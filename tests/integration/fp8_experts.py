"""A mixture with NVFP4 experts in its first block, and FP8 ones in its second."""

import torch

from tests.integration.checkpoints import edited, write_original, write_quantized
from weight_tools.rewrite.from_nvfp4 import convert_checkpoint

FP8_EXPERTS = "model.layers.1.mlp.experts"


def write_tiled(work):
    """ModelOpt's format, with one layer's experts in FP8 and a scale for each 128 x 128 tile."""
    generator = torch.Generator().manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 2}
    floats = write_original(work / "floats", "qwen3_moe", **sizes)
    ours = write_quantized(floats, work / "ours", [FP8_EXPERTS])
    convert_checkpoint(str(ours), work / "tiled", "modelopt")
    (work / "tiled" / "hf_quant_config.json").unlink()
    with edited(work / "tiled", work / "tiled") as (tensors, config):
        layers = [name.rpartition(".")[0] for name in tensors if name.endswith("weight_scale")]
        recipes = {layer: {"quant_algo": "W4A16_NVFP4"} for layer in layers}
        recipes[FP8_EXPERTS] = {"quant_algo": "FP8_PB_WO"}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": recipes}
        config["quantization_config"] = {"quant_method": "modelopt", **settings}
        for name in [name for name in tensors if name.startswith(FP8_EXPERTS)]:
            rows, columns = tensors[name].shape
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            scales = torch.rand(rows // 128, 1, columns // 128, 1, generator=generator)
            tensors[f"{name}_scale"] = (1 + scales) / 100
    return work / "tiled"


def with_scales_as_vllm_loads_them(tiled, folder, shaped):
    with edited(tiled, folder) as (tensors, _):
        for name in [n for n in tensors if n.startswith(FP8_EXPERTS) and n.endswith("_scale")]:
            tensors[f"{name}_inv"] = shaped(tensors.pop(name).squeeze((1, 3)))
    return folder
