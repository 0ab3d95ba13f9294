"""Store float layers in each way that checkpoints do, without the product's code."""

import re

import torch

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
NVFP4 = "modelopt", "compressed-tensors"
# The tile, the name of its scales, and how they are stored.
FP8 = {
    "fp8": ((4096, 4096), "weight_scale", torch.squeeze),
    "fp8 by row": ((1, 4096), "weight_scale", torch.clone),
    "fp8 by block": ((128, 128), "weight_scale_inv", torch.clone),
    "fp8 of deepseek-v4": ((128, 128), "scale", lambda scales: scales.to(E8M0)),
    "fp8 of mistral": ((4096, 4096), "qscale_weight", lambda scales: scales.bfloat16().flatten()),
    "mxfp8": ((1, 32), "weight_scale", lambda scales: scales.to(E8M0).view(torch.uint8)),
}


def encode(layer, weight, style):
    """A layer's stored tensors, and the float32 weight that they stand for."""
    weight = weight.float()
    if style in FP8:
        tile, name, as_stored = FP8[style]
        grid = [-(-size // side) for size, side in zip(weight.shape, tile, strict=True)]
        scales = 2.0 ** torch.randint(-7, -4, grid)
        rows, columns = (
            torch.arange(n) // side for n, side in zip(weight.shape, tile, strict=True)
        )
        spread = scales[rows][:, columns]
        values = (weight / spread).clamp(-448, 448).to(E4M3)
        stored, dense = {"weight": values, name: as_stored(scales)}, values.float() * spread
    elif style == "mxfp4":
        scales = (weight.unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil().exp2()
        codes, dense = _round(weight, scales.repeat_interleave(32, 1))
        stored = {"weight": codes.view(torch.int8), "scale": scales.to(E8M0)}
    else:
        global_scale = (weight.abs().max() / (6 * 448)).log2().ceil().exp2()
        scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / global_scale).to(E4M3)
        codes, dense = _round(weight, scales.float().repeat_interleave(16, 1) * global_scale)
        stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}
        if style == "compressed-tensors":
            divisor = 1 / global_scale[None]
            stored = {
                "weight_packed": codes,
                "weight_scale": scales,
                "weight_global_scale": divisor,
            }
    return {f"{layer}.{kind}": tensor for kind, tensor in stored.items()}, dense


def _round(weight, scales):
    codes = ((weight / scales)[..., None] - E2M1).abs().argmin(2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes] * scales


def stack(tensors, pattern, fuses=False):
    """Stack the single experts in `tensors`, under names such as "{parent}.experts.{leaf}".

    With `fuses`, gate and up share a tensor.
    """
    stacks = {}
    for name in sorted(tensors):
        if match := re.fullmatch(r"(.*)\.experts\.(\d)\.(\w+)\.(\w+)", name):
            parent, number, leaf, kind = match.groups()
            leaf = "gate_up_proj" if fuses and leaf != "down_proj" else leaf
            experts = stacks.setdefault(f"{pattern.format(parent=parent, leaf=leaf)}.{kind}", {})
            experts.setdefault(number, []).append(torch.atleast_1d(tensors.pop(name)))
    for name, experts in stacks.items():
        stacked = torch.stack([torch.cat(parts) for parts in experts.values()])
        tensors[name] = stacked.squeeze(1) if stacked.ndim == 2 else stacked
    return tensors
