"""FP8 sources. With scales that are powers of two, each has an exact bfloat16 twin."""

import pytest
import torch

from tests.nvfp4_linear.checkpoint.samples import settings_of
from tests.weight_tools.support import (
    CONFIG,
    contents,
    llama_tensors,
    read_settings,
    read_tensors,
    write_model,
)

NAME = "model.layers.0.mlp.down_proj.weight"
FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [32, 48]}
BY_CHANNEL = settings_of("ct_mixed")
del BY_CHANNEL["config_groups"]["group_1"]


def fp8_model(tile, suffix, as_stored=lambda scales: scales):
    """The stored tensors, and their twin."""
    stored, twin = llama_tensors(), llama_tensors()
    for name in [name for name in twin if name.endswith("_proj.weight")]:
        stored[name] = twin[name].to(torch.float8_e4m3fn)
        rows, columns = twin[name].shape
        scales = 2.0 ** torch.randint(-3, 3, (-(-rows // tile[0]), -(-columns // tile[1])))
        twin[name] = stored[name].float() * torch.kron(scales, torch.ones(tile))[:rows, :columns]
        twin[name] = twin[name].bfloat16()
        stored[(name.removesuffix(".weight") if "." in suffix else name) + suffix] = as_stored(
            scales
        )
        stored[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    return stored, twin


@pytest.mark.parametrize(
    ("settings", "tile", "suffix", "as_stored"),
    [
        (BLOCKS, (32, 48), "_scale_inv", torch.clone),
        (FP8, (99, 99), "_scale", torch.squeeze),
        ({"quant_method": "fbgemm_fp8"}, (1, 99), "_scale", torch.clone),
        (BY_CHANNEL, (1, 99), "_scale", torch.Tensor.bfloat16),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, 99), "_scale", torch.flatten),
        ({"quant_algo": "FP8_BLOCK_SCALES"}, (128, 128), "_scale_inv", lambda s: s),
        ({"quant_algo": "FP8_PB_WO"}, (128, 128), "_scale", lambda s: s[:, None, :, None]),
        (BLOCKS, (32, 48), ".scale", lambda s: s.to(torch.float8_e8m0fnu)),
        (FP8, (128, 128), "_scale_inv", torch.clone),
        ({"quant_algo": "MXFP8"}, (1, 32), "_scale", lambda s: (s.log2() + 127).byte()),
        ({"qformat_weight": "fp8_e4m3"}, (99, 99), ".qscale_weight", torch.squeeze),
        ({"quant_method": "quark"}, (1, 99), "_scale", torch.flatten),
        ({"quant_method": "mxfp8"}, (1, 32), "_scale_inv", torch.clone),
        (FP8, (64, 64), "_scale_inv", torch.clone),
    ],
)
def test_it_gives_the_same_bytes_as_its_twin(quantize, work, settings, tile, suffix, as_stored):
    stored, twin = fp8_model(tile, suffix, as_stored)
    quantize(write_model(work / "twin", twin), "--ignore", "o_proj")
    config = CONFIG | {"quantization_config": settings}
    quantize(write_model(work / "fp8", stored, config, shards=2), "--ignore", "o_proj")
    assert contents(work / "fp8-nvfp4") == contents(work / "twin-nvfp4")


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_weights_that_were_only_cast(quantize, work, dtype):
    cast = {name: tensor.to(dtype) for name, tensor in llama_tensors().items()}
    quantize(write_model(work / "cast", cast))
    quantize(write_model(work / "twin", {name: t.bfloat16() for name, t in cast.items()}))
    assert contents(work / "cast-nvfp4") == contents(work / "twin-nvfp4")


def test_fused_experts(quantize, work):
    stored, twin, moe = {}, {}, "layers.0.mlp.experts"
    for name, shape in (f"{moe}.gate_up_proj", (3, 96, 96)), (f"{moe}.down_proj", (3, 96, 48)):
        stored[name] = torch.randn(shape).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales = 2.0 ** torch.randint(4, (3, 3, shape[2] // 48))
        twin[name] = stored[name].float() * torch.kron(scales, torch.ones(1, 32, 48))
    quantize(write_model(work / "fp8", stored, CONFIG | {"quantization_config": BLOCKS}))
    quantize(write_model(work / "twin", twin))
    assert contents(work / "fp8-nvfp4") == contents(work / "twin-nvfp4")


def test_kv_scales_are_kept(quantize, work):
    stored, _ = fp8_model((99, 99), "_scale")
    stored["model.layers.0.self_attn.k_scale"] = torch.tensor([0.25]).bfloat16()
    quantize(write_model(work / "fp8", stored, CONFIG | {"quantization_config": FP8}))
    assert read_tensors(work / "fp8-nvfp4")["model.layers.0.self_attn.k_proj.k_scale"] == 0.25
    assert read_settings(work / "fp8-nvfp4")["kv_cache_scheme"]["num_bits"] == 8


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (None, f"{NAME} is FP8, but has no"),
        (torch.ones(2, 3), f"{NAME}_scale_inv is float32 [2, 3]; expected floats shaped [2, 2]"),
        (torch.ones(1, 64), f"{NAME}_scale_inv is float32 [1, 64]"),
        (torch.full((2, 2), torch.nan), f"{NAME}_scale_inv holds nan"),
    ],
)
def test_a_bad_scale_is_refused_by_name(refusal, work, scale, expected):
    stored = fp8_model((32, 48), "_scale_inv")[0] | {f"{NAME}_scale_inv": scale}
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    config = CONFIG | {"quantization_config": BLOCKS}
    assert expected in refusal(write_model(work / "fp8", stored, config))


def test_a_model_that_is_partly_nvfp4_is_sent_to_convert(refusal, sample):
    assert "weight_tools convert" in refusal(sample("ct_mixed"))
